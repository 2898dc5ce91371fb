"""Tests of the activation estimates against the measured peaks of full-size networks, on fake tensors."""

import re
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dev import synth
from sdcli.families.z_image.config import ZImageConfig
from sdcli.families.z_image.model import ZImage
from sdcli.kernels.reference import Kernels
from sdcli.networks.autoencoder_kl import model as vae
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.llm.config import TEMPLATE_TOKENS
from sdcli.networks.llm.model import LlmTextEncoder, QwenVisionModel
from sdcli.networks.mmdit.model import BranchInputs, MMDiT
from sdcli.networks.t5.model import T5Encoder
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.scope import Scope, TensorSource
from sdcli.specs.network_config import Workload
from tests import published
from tests.sim.meter import Meter


def measure_peak_activations(config, run_network):
    """Return the peak number of live activation values while `run_network(scope, allocate)` runs."""
    meter = Meter()

    def move_to_gpu(x):
        return meter.track_tensor(x, "gpu")

    with FakeTensorMode():
        kernels = Kernels(torch.float16, move_to_gpu)
        weights = {
            name: kernels.convert_layout(torch.empty(shape, dtype=torch.float16))
            for name, shape in config.iter_tensor_shapes()
        }
        weights |= {
            name: move_to_gpu(weight)
            for name, weight in weights.items()
            if not re.match(config.lookup_table_pattern, name)
        }
        weight_bytes = meter.live_bytes["gpu"]
        with meter:
            run_network(
                Scope(TensorSource(weights), kernels), lambda *shape: kernels.cast_to_device(torch.empty(shape))
            )
    return (meter.peak_bytes["gpu"] - weight_bytes) / 2


@pytest.mark.parametrize(
    ("family", "height", "width", "branches"), [("sd1", 64, 64, 2), ("sd1", 96, 160, 1), ("sdxl", 128, 128, 2)]
)
def test_unet_estimate_bounds_peak(family, height, width, branches):
    config = synth.FULL_SIZE[family][synth.UNET]

    def run_network(scope, allocate):
        unet = UNet(scope, config)
        context = Context([allocate(branches, 77, config.cross_attention_dim)], allocate(branches, config.vector_dim))
        unet(allocate(1, height, width, 4), allocate(1, config.model_channels), context)

    assert (
        1
        <= config.estimate_activation_count(Workload(height, width, (77,) * branches))
        / measure_peak_activations(config, run_network)
        < 1.25
    )


def test_vae_estimate_bounds_peak():
    peak = measure_peak_activations(
        synth.KL_VAE, lambda scope, allocate: vae.build_decoder(scope, synth.KL_VAE)(allocate(1, 64, 96, 4))
    )
    assert 1 <= synth.KL_VAE.estimate_activation_count(Workload(64, 96, (77,))) / peak < 1.25


def test_clip_estimate_bounds_peak():
    peak = measure_peak_activations(
        synth.CLIP_L, lambda scope, _: ClipTextModel(scope, synth.CLIP_L, 12)(torch.zeros(3, 77, dtype=torch.long))
    )
    assert 1 <= synth.CLIP_L.estimate_activation_count(Workload(64, 64, (3 * 77, 77))) / peak < 1.5


REDUCED_DEPTH = {"num_double_blocks": 2, "num_single_blocks": 2}
TRANSFORMERS = {
    "flux1": replace(published.FLUX1, **REDUCED_DEPTH),
    "chroma": replace(published.CHROMA, **REDUCED_DEPTH),
    "klein": replace(published.KLEIN_4B, **REDUCED_DEPTH),
    "sd3": replace(published.SD35_LARGE, num_double_blocks=2),
    "sd3.5-medium": replace(published.SD35_MEDIUM, num_double_blocks=3, dual_attention_layers=(0, 1)),
    "qwen-image": replace(published.QWEN_IMAGE, num_double_blocks=2),
    "z-image": replace(published.Z_IMAGE, num_layers=2, num_refiner_layers=1),
}


@pytest.mark.parametrize(("side", "branches"), [(128, 2), (32, 1)])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformer_estimate_bounds_peak(name, side, branches):
    config, num_image_tokens = TRANSFORMERS[name], side * side // 4
    is_mmdit = not isinstance(config, ZImageConfig)

    def run_network(scope, allocate):
        def make_branch():
            rope_cos_sin = (
                scope.kernels.to_device(torch.empty(512 + num_image_tokens, config.head_dim // 2, 2))
                if config.rope_axes_dims
                else None
            )
            vector = allocate(1, config.vector_dim) if is_mmdit else None
            positions = None if config.rope_axes_dims else allocate(num_image_tokens, config.hidden_size)
            return BranchInputs(
                allocate(512, config.text_dim), rope_cos_sin, vector, allocate(1, 256), position_embedding=positions
            )

        network = (MMDiT if is_mmdit else ZImage)(scope, config)
        network(
            allocate(num_image_tokens, config.out_dim),
            scope.kernels.cast_to_device(network.encode_timestep(500)),
            [make_branch() for _ in range(branches)],
        )

    peak = measure_peak_activations(config, run_network)
    assert (
        peak
        <= config.estimate_activation_count(Workload(side, side, (512,) * branches))
        < max(1.3 * peak, peak + (16 << 20))
    )


def test_t5_estimate_bounds_peak():
    config = replace(published.T5_XXL, num_layers=2)
    peak = measure_peak_activations(
        config, lambda scope, _: T5Encoder(scope, config)(torch.zeros(512, dtype=torch.long))
    )
    assert 1 <= config.estimate_activation_count(Workload(64, 64, (512,))) / peak < 1.5


@pytest.mark.parametrize(
    ("config", "hidden_state_indices"),
    [(published.QWEN3_4B, (1, 2, 3)), (published.MISTRAL, (1, 2, 3)), (published.QWEN25_7B, ())],
)
def test_language_model_estimate_bounds_peak(config, hidden_state_indices):
    config, num_tokens = replace(config, num_layers=3, hidden_state_indices=hidden_state_indices), 512 + TEMPLATE_TOKENS
    peak = measure_peak_activations(
        config,
        lambda scope, _: LlmTextEncoder(scope, config)(
            torch.empty(num_tokens, config.hidden_size), slice(0, num_tokens)
        ),
    )
    assert 1 <= config.estimate_activation_count(Workload(64, 64, (512,))) / peak < 1.5


def test_vision_encoder_estimate_bounds_peak():
    """Uses real tensors, because the window lengths are computed from tensor values."""
    config, meter = replace(published.VISION, num_layers=2, full_attention_layers=(1,)), Meter()
    kernels = Kernels(torch.bfloat16, lambda x: meter.track_tensor(x, "gpu"))
    weights = {name: kernels.cast_to_device(torch.zeros(shape)) for name, shape in config.iter_tensor_shapes()}
    weight_bytes = meter.live_bytes["gpu"]
    with meter:
        QwenVisionModel(Scope(TensorSource(weights), kernels), config)(torch.zeros(112, 168, 3))
    assert (
        1
        <= config.estimate_activation_count(Workload(64, 64, (512,), vision_patches=8 * 12))
        / ((meter.peak_bytes["gpu"] - weight_bytes) / 2)
        < 1.5
    )


@pytest.mark.parametrize("config", [published.AE, published.WAN_VAE], ids=["kl", "wan"])
@pytest.mark.parametrize("decodes", [True, False])
def test_sixteen_channel_vae_estimate_bounds_peak(config, decodes):
    build, shape = (vae.build_decoder, (1, 64, 96, 16)) if decodes else (vae.build_encoder, (1, 512, 768, 3))
    peak = measure_peak_activations(config, lambda scope, allocate: build(scope, config)(allocate(*shape)))
    ratio = (
        config.estimate_activation_count(Workload(64, 96, (77,), encoded_sizes=() if decodes else ((64, 96),))) / peak
    )
    assert ratio >= 1 and (ratio < 1.25 or not decodes)  # the encoder uses the decoder's estimate
