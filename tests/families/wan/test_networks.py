"""Tests of Wan's networks beyond the pipeline tests: wide convolutions, half precision, skipped blocks and memory."""

from dataclasses import replace

import pytest
import torch

from dev.wan import VAE21
from sdcli.families.model_loader import recognize_model
from sdcli.families.wan.model import BranchInputs, WanTransformer, compress_text_padding
from sdcli.families.wan.pipeline import tokenize_umt5
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import Kernels
from sdcli.kernels.weight import Weight
from sdcli.networks.wan_vae import model as wan_vae
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.models import ModelOptions
from sdcli.options.prompt import parse_prompt
from sdcli.runtime.tensor_reading import read_into
from sdcli.specs.network_config import Workload
from tests.families.test_workspace import measure_peak_activations
from tests.families.wan import oracles
from tests.families.wan.published import FLF2V, LARGE, TI2V, VACE, VAE22
from tests.sim.meter import Meter


def load_scope(part):
    tensors = {name: read_into(torch.empty(tensor.shape), tensor) for name, tensor in part.tensors.items()}
    return Scope(TensorSource(tensors), CpuKernels(torch.float32))


@pytest.mark.parametrize(
    ("build", "frames"), [(lambda: oracles.build_vae21(24), 9), (oracles.build_vae22, 13), (oracles.build_vae22, 1)]
)
@torch.inference_mode()
def test_vae_matches_diffusers(build, frames):
    """The first case has enough channels to use the Winograd kernels."""
    reference = build()
    keys = WanVaeConfig.get_key_map(weights := reference.state_dict())
    weights = {keys.map_name(name).name: tensor for name, tensor in weights.items()}
    config = WanVaeConfig.infer_config({name: tuple(tensor.shape) for name, tensor in weights.items()}, {})
    scope = Scope(
        TensorSource({name: weights[name].view(shape) for name, shape in config.iter_tensor_shapes()}),
        CpuKernels(torch.float32),
    )
    pixels = torch.rand(1, 3, frames, 32, 112) * 2 - 1
    moments = reference.encode(pixels).latent_dist.parameters
    latent = moments[:, : config.latent_channels]
    cases = (wan_vae.build_encoder, pixels, moments), (wan_vae.build_decoder, latent, reference.decode(latent).sample)
    for build_network, inputs, expected in cases:
        actual = build_network(scope, config)(inputs[0].permute(1, 2, 3, 0))
        actual = actual.clamp(-1, 1) if build_network is wan_vae.build_decoder else actual
        torch.testing.assert_close(actual, expected[0].permute(1, 2, 3, 0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [7, 8, 9, 300, 512])
def test_padding_bias_preserves_attention_weight_in_bfloat16(length):
    _, bias = compress_text_padding(torch.ones(7, 4), length)
    assert bias.bfloat16().double().exp().sum() == pytest.approx(length, rel=1e-3)


@torch.inference_mode()
def test_skipping_last_block_matches_model_without_it(wan):
    part = recognize_model(ModelOptions(model=str(wan("t2v")[1]))).parts["diffusion_model"]
    inputs = torch.randn(6, 64), torch.randn(2, 256), torch.randn(6, 8, 2)
    branch = BranchInputs(*compress_text_padding(torch.randn(3, 32), 16))
    all_blocks_output, skipped_output = WanTransformer(load_scope(part), part.config)(
        *inputs, [branch, replace(branch, skipped_layers=frozenset({2}))]
    )
    assert torch.equal(
        skipped_output, WanTransformer(load_scope(part), replace(part.config, num_layers=2))(*inputs, [branch])[0]
    )
    assert not torch.allclose(all_blocks_output, skipped_output, atol=0.01)


@pytest.mark.parametrize(
    ("config", "frames", "height", "width"),
    [(LARGE, 21, 60, 104), (FLF2V, 3, 32, 32), (VACE, 21, 60, 104), (TI2V, 8, 44, 80)],
)
def test_transformer_activation_estimate_bounds_peak(config, frames, height, width):
    config, tokens = replace(config, num_layers=1, vace_layers=config.vace_layers[:1]), frames * height * width // 4

    def run_network(scope, allocate):
        def allocate_optional(rows, columns):
            return allocate(rows, columns) if columns else None

        concat_dim, vace_dim = 4 * (config.in_channels - config.out_channels), 4 * config.vace_in_channels
        branches = [
            BranchInputs(
                allocate(512, 4096),
                allocate(1, 1, 1, 512),
                allocate_optional(514, config.image_dim),
                allocate_optional(tokens, concat_dim),
                allocate_optional(tokens, vace_dim),
            )
            for _ in range(2)
        ]
        rope_cos_sin = scope.kernels.to_device(torch.empty(tokens, 64, 2))
        WanTransformer(scope, config)(
            allocate(tokens, 4 * config.out_channels), allocate(2, 256), rope_cos_sin, branches
        )

    workload = Workload(height, width, (512, 512), latent_frames=frames)
    assert 1 <= config.estimate_activation_count(workload) / measure_peak_activations(config, run_network) < 1.25


@pytest.mark.parametrize(("config", "height", "width"), [(VAE21, 60, 104), (VAE22, 44, 80)])
def test_vae_activation_estimate_bounds_peak(config, height, width):
    decoder_peak = measure_peak_activations(
        config,
        lambda scope, allocate: wan_vae.build_decoder(scope, config)(
            allocate(3, height, width, config.latent_channels)
        ),
    )
    video_shape = 9, height * config.stride, width * config.stride, 3
    encoder_peak = measure_peak_activations(
        config, lambda scope, allocate: wan_vae.build_encoder(scope, config)(allocate(*video_shape))
    )
    assert 1 <= config.estimate_activation_count(Workload(height, width, (512,), latent_frames=3)) / decoder_peak < 1.25
    assert encoder_peak < decoder_peak


@pytest.mark.parametrize("config", [VAE21, VAE22])
def test_decoder_overhead_is_independent_of_frame_count(config):
    config = replace(config, block_out_channels=(8, 16, 32, 32), encoder_channels=(), layers_per_block=1)

    def measure_overhead(num_frames):
        weights = {name: torch.zeros(shape) for name, shape in config.iter_tensor_shapes()}
        meter, latent = Meter(), torch.zeros(num_frames, 2, 2, config.latent_channels)
        kernels = Kernels(torch.float32, lambda x: meter.track_tensor(x, "gpu"))
        scope = Scope(TensorSource({name: kernels.to_device(tensor) for name, tensor in weights.items()}), kernels)
        with meter:
            video = wan_vae.build_decoder(scope, config)(kernels.to_device(latent))
        return meter.peak_bytes["gpu"] - video.nbytes - latent.nbytes

    assert measure_overhead(4) == measure_overhead(8)


@pytest.mark.parametrize("config", [FLF2V, VACE])
def test_weights_are_listed_in_execution_order(config):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_layers": 3, "head_dim": 8, "text_dim": 4}
    config = replace(config, vace_layers=(0, 2) if config.vace_layers else (), **sizes)
    weights, fetched_names = {name: torch.zeros(shape) for name, shape in config.iter_tensor_shapes()}, []

    class RecordingSource(TensorSource):
        def load_weight(self, name):
            return Weight(weights[name].shape, lambda: fetched_names.append(name) or weights[name])

    image_inputs = {"image_embeddings": torch.zeros(514, 1280), "concat_conditioning": torch.zeros(6, 80)}
    extra_inputs = {"control": torch.zeros(6, 384)} if config.vace_layers else image_inputs
    branch = BranchInputs(*compress_text_padding(torch.zeros(3, 4), 16), **extra_inputs)
    network = WanTransformer(Scope(RecordingSource(weights), Kernels(torch.float32)), config)
    network(torch.zeros(6, 64), torch.zeros(2, 256), torch.zeros(6, 4, 2), [branch])
    assert fetched_names == [name for name, weight in weights.items() if weight.ndim > 1 and name.endswith(".weight")]


@pytest.mark.parametrize(
    ("prompt", "ids"),
    [
        ("", [1]),
        ("a red kite", [289, 4062, 273, 11744, 1]),
        (
            "色调艳丽\uff0c过曝\uff0c静态\uff01",
            [273, 1838, 8483, 181911, 30993, 275, 4915, 85615, 275, 15665, 13607, 332, 1],
        ),
        ("  two\n\tlines  ", [2816, 41831, 1]),
        ("it\u2019s “fine”", [681, 306, 281, 335, 50574, 347, 1]),
        ("cafe\u0301 Привет 🪁", [12831, 201698, 273, 3, 1]),
    ],
)
def test_token_ids_match_upstream_tokenizer(prompt, ids):
    """The expected IDs come from the upstream tokenizer file, after upstream's ftfy cleanup."""
    assert tokenize_umt5(parse_prompt(prompt), 512).ids == ids
    assert tokenize_umt5(parse_prompt(prompt), 3).ids == [*ids[:-1][:2], 1]
