"""Tests of IP-Adapter against diffusers, and of the CLIP vision encoder against transformers."""

from functools import reduce

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from dev import synth
from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.clip_vision.model import ClipVisionModel, preprocess_image
from sdcli.networks.ip_adapter.config import IpAdapterConfig, ResamplerConfig, list_attention_blocks
from sdcli.networks.ip_adapter.model import IpAdapter
from sdcli.networks.unet.config import UNetConfig
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.specs.network_config import Workload
from tests import oracles
from tests.families.test_workspace import measure_peak_activations
from tests.flow_oracles import randomize_weights
from tests.networks.loading import TOLERANCE, get_load_error, load_network, on_both_kernels, read_published_config

SD1, SDXL = (synth.FULL_SIZE[family][synth.UNET] for family in ("sd1", "sdxl"))
OPEN_CLIP_NAMES = {
    "vision_model.": "visual.",
    "embeddings.patch_embedding": "conv1",
    "pre_layrnorm": "ln_pre",
    "post_layernorm": "ln_post",
} | synth.OPEN_CLIP_NAMES


def make_adapter_state_dict(config):
    """Return nested weights, as in upstream .bin files. Diffusers loads them strictly, which verifies the names."""
    tensors = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in synth.make_random_weights(config).items():
        submodule, _, name = name.partition(".")
        if "to_kv_ip" in name:
            tensors[submodule] |= {
                name.replace("kv", projection): half for projection, half in zip("kv", tensor.chunk(2), strict=True)
            }
        else:
            tensors[submodule][name] = tensor[None] if name == "latents" else tensor
    return tensors


@on_both_kernels
@pytest.mark.parametrize(
    ("xl", "plus", "lengths"), [(False, False, (7, 7)), (False, True, (14, 7)), (True, True, (7, 7))]
)
def test_unet_with_ip_adapter_matches_diffusers(xl, plus, lengths, kernels):
    reference = oracles.build_xl_unet(16, 6) if xl else oracles.build_unet(16)
    unet_scope, unet_config = load_network(UNetConfig, reference.state_dict(), kernels, reference.config)
    channels = tuple(list_attention_blocks(unet_config).values())
    expected_config = IpAdapterConfig(
        20, 16, 6 if plus else 4, channels, ResamplerConfig(4, 32, 128, 128) if plus else None
    )
    tensors = make_adapter_state_dict(expected_config)
    reference._load_ip_adapter_weights([tensors], low_cpu_mem_usage=False)
    for processor in reference.attn_processors.values():
        processor.scale = [0.6]
    x, timestep, images = torch.randn(1, 4, 8, 12), torch.tensor([612.37]), torch.randn(2, *[10] * plus, 20)
    texts = [torch.randn(1, length, 16) for length in lengths]
    pooled = torch.randn(2, 24)
    sizes = torch.rand(2, 6) * 1024
    expected = []
    for text, branch_pooled, branch_sizes, image in zip(texts, pooled, sizes, images, strict=True):
        added_kwargs = {
            "text_embeds": branch_pooled[None],
            "time_ids": branch_sizes[None],
            "image_embeds": [image[None, None]],
        }
        expected.append(reference(x, timestep, text, added_cond_kwargs=added_kwargs).sample)

    flat_tensors = {
        f"{submodule}.{name}": tensor
        for submodule, submodule_tensors in tensors.items()
        for name, tensor in submodule_tensors.items()
    }
    scope, config = load_network(IpAdapterConfig, flat_tensors, kernels)
    unet, vector = (
        UNet(unet_scope, unet_config),
        torch.cat([pooled, get_sinusoidal_embedding(sizes, 8).flatten(1)], dim=1),
    )
    context = Context([torch.cat(texts)] if lengths[0] == lengths[1] else texts, vector)
    context.ip_adapter_kv, context.ip_adapter_scale = IpAdapter(scope, config, unet_config)(images), 0.6
    assert_close(
        to_channels_first(unet(to_channels_last(x), unet.encode_timestep(timestep), context)),
        torch.cat(expected),
        **TOLERANCE,
    )
    assert (
        config == expected_config
        and config.is_compatible_with(unet_config)
        and not config.is_compatible_with(SD1)
        and scope.source.is_fetch_order_valid()
    )


def test_adapter_loads_from_nested_pickle():
    expected_config = IpAdapterConfig(20, 16, 4, (8, 8))
    assert (
        load_network(IpAdapterConfig, make_adapter_state_dict(expected_config), path="adapter.bin")[1]
        == expected_config
    )


def test_attention_block_order_matches_published_adapters():
    sd1, sdxl = list(list_attention_blocks(SD1)), list(list_attention_blocks(SDXL))
    assert (len(sd1), sd1[6], sd1[-1]) == (16, "output_blocks.3.1.transformer_blocks.0", sdxl[60])
    assert (len(sdxl), sdxl[60]) == (70, "middle_block.1.transformer_blocks.0")


@pytest.mark.parametrize(
    "name",
    ["ip_adapter.0.to_q_lora.down.weight", "image_proj.perceiver_resampler.proj_in.weight", "image_proj.proj.0.bias"],
)
def test_face_id_adapter_is_named_in_error(name):
    assert "FaceID" in get_load_error(IpAdapterConfig, {name: [4, 4], "ip_adapter.1.to_k_ip.weight": [8, 8]})


def convert_to_open_clip_layout(tensors):
    converted = {"visual.proj": tensors.pop("visual_projection.weight").T, "positional_embedding": torch.zeros(77, 8)}
    for name, tensor in tensors.items():
        if "q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{projection}_proj")] for projection in "qkv"])
        if "k_proj" not in name and "v_proj" not in name:
            name = name.replace("q_proj", "qkv_proj")
            converted[reduce(lambda name, pair: name.replace(*pair), OPEN_CLIP_NAMES.items(), name)] = tensor
    return converted


@on_both_kernels
@pytest.mark.parametrize(
    ("convert_layout", "activation"), [(dict, "quick_gelu"), (convert_to_open_clip_layout, "gelu")]
)
def test_clip_vision_matches_transformers(convert_layout, activation, kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"image_size": 42, "patch_size": 14, "projection_dim": 20, "hidden_act": activation}
    reference = randomize_weights(transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**sizes)))
    pixels = torch.randn(2, 3, 42, 42)
    reference_output = reference(pixels, output_hidden_states=True)
    scope, config = load_network(ClipVisionConfig, convert_layout(reference.state_dict()), kernels, sizes)
    for pooled, expected in ((True, reference_output.image_embeds), (False, reference_output.hidden_states[-2])):
        assert_close(ClipVisionModel(scope, config, pooled)(to_channels_last(pixels)), expected, **TOLERANCE)
    assert config.image_size == 42 and scope.source.is_fetch_order_valid()


def test_published_clip_vision_config_is_inferred(shared):
    config = read_published_config(shared, ClipVisionConfig, "clip-l-full-with-vision")
    assert config == ClipVisionConfig(1024, 24, 16, 4096, quick_gelu=True, projection_dim=768)
    assert IpAdapterConfig(768, 768, 4, ()).accepts_vision_encoder(config) and not IpAdapterConfig(
        1024, 768, 4, ()
    ).accepts_vision_encoder(config)


@pytest.mark.parametrize("size", [(448, 672), (672, 448), (112, 112)])
def test_preprocessing_matches_transformers_with_nearest_filter(size):
    """Uniform 2x2 blocks give the same result under any nearest-neighbor rounding rule."""
    pixels = (
        np.random.default_rng(0).integers(0, 256, (size[0] // 2, size[1] // 2, 3), np.uint8).repeat(2, 0).repeat(2, 1)
    )
    processor = transformers.CLIPImageProcessor(resample=Image.Resampling.NEAREST)
    assert_close(
        to_channels_first(preprocess_image(pixels, 224)),
        processor(pixels, return_tensors="pt").pixel_values,
        **TOLERANCE,
    )


def test_preprocessing_returns_square_for_any_aspect_ratio():
    shapes = {preprocess_image(np.zeros((height, 90, 3), np.uint8), 28).shape for height in range(1, 200)}
    assert shapes == {(1, 28, 28, 3)}


def test_activation_estimates_bound_peaks():
    vision, workload = ClipVisionConfig(1280, 3, 16, 5120, quick_gelu=True), Workload(64, 64, (77, 77))
    peak = measure_peak_activations(
        vision, lambda scope, allocate: ClipVisionModel(scope, vision, False)(allocate(1, 224, 224, 3))
    )
    assert 1 <= vision.estimate_activation_count(workload) / peak < 1.5
    plus = IpAdapterConfig(
        1280, 2048, 16, tuple(list_attention_blocks(SDXL).values()), ResamplerConfig(4, 1280, 1280, 5120)
    )
    peak = measure_peak_activations(plus, lambda scope, allocate: IpAdapter(scope, plus, SDXL)(allocate(2, 577, 1280)))
    assert 1 <= plus.estimate_activation_count(workload) / peak < 2
