"""Tests of TAESD against diffusers, and of the linear latent-to-RGB projections for previews."""

import re

import diffusers
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sdcli.families.registry import find_preview_projection
from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.taesd import model as tiny_vae
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.specs.network_config import Workload
from tests.families.test_workspace import measure_peak_activations
from tests.flow_oracles import randomize_weights
from tests.networks.loading import TOLERANCE, get_load_error, load_network, on_both_kernels


def build_reference_taesd(channels, hidden_channels=16):
    channel_options = {
        f"{submodule}_block_out_channels": (hidden_channels,) * 4 for submodule in ("encoder", "decoder")
    }
    network = diffusers.AutoencoderTiny(latent_channels=channels, **channel_options)
    # diffusers lacks the branch that TAEF2 adds before each of its coarsest blocks.
    for block in (*network.encoder.layers[11:14], *network.decoder.layers[2:5]) if channels == 32 else ():
        up_proj = nn.Conv2d(hidden_channels, 4 * hidden_channels, 1, bias=False)
        down_proj = nn.Conv2d(4 * hidden_channels, hidden_channels, 1, bias=False)
        block.pool = nn.Sequential(up_proj, nn.GroupNorm(4, 4 * hidden_channels), nn.ReLU(), down_proj)
        block.register_forward_pre_hook(lambda block, inputs: inputs[0] + block.pool(inputs[0]))
    return randomize_weights(network)


def convert_to_original_layout(tensors, submodule, prefix=""):
    matches = ((re.match(rf"{submodule}\.layers\.(\d+)(.*)", name), tensor) for name, tensor in tensors.items())
    return {
        f"{prefix}{int(match[1]) + (submodule == 'decoder')}{match[2]}": tensor for match, tensor in matches if match
    }


def convert_encoder_and_decoder(tensors, prefix):
    return convert_to_original_layout(tensors, "encoder", f"{prefix}encoder.") | convert_to_original_layout(
        tensors, "decoder", f"{prefix}decoder."
    )


LAYOUTS = {
    "diffusers": dict,
    "original": lambda tensors: convert_encoder_and_decoder(tensors, ""),
    "decoder alone": lambda tensors: convert_to_original_layout(tensors, "decoder"),
    "comfyui": lambda tensors: (
        convert_encoder_and_decoder(tensors, "taesd_")
        | {"vae_scale": torch.tensor(1.0), "vae_shift": torch.tensor(0.0)}
    ),
}


@on_both_kernels
@pytest.mark.parametrize(
    ("layout", "channels", "hidden_channels"),
    [("diffusers", 4, 64), ("diffusers", 32, 16), ("original", 16, 16), ("decoder alone", 4, 16), ("comfyui", 16, 16)],
)
def test_taesd_matches_diffusers_in_each_layout(layout, channels, hidden_channels, kernels):
    reference = build_reference_taesd(channels, hidden_channels)
    latent = 3 * torch.randn(1, channels, 3, 5)
    image = torch.rand(1, 3, 24, 40) * 2 - 1
    scope, config = load_network(TinyVaeConfig, LAYOUTS[layout](reference.state_dict()), kernels)
    assert config == TinyVaeConfig(channels, hidden_channels, layout != "decoder alone", channels == 32)
    if config.has_encoder:
        assert_close(
            to_channels_first(tiny_vae.build_encoder(scope)(to_channels_last(image))),
            reference.encode(image).latents,
            **TOLERANCE,
        )
    assert_close(
        to_channels_first(tiny_vae.build_decoder(scope)(to_channels_last(latent))),
        reference.decode(latent).sample,
        **TOLERANCE,
    )
    assert scope.source.is_fetch_order_valid()


def test_unsupported_taesd_variant_is_named_in_error():
    assert "encoder alone" in get_load_error(
        TinyVaeConfig, {"0.weight": [64, 3, 3, 3], "3.conv.4.weight": [64, 64, 3, 3]}
    )
    assert "video" in get_load_error(
        TinyVaeConfig, {"decoder.1.weight": [256, 16, 3, 3], "decoder.7.conv.weight": [8, 8, 1, 1]}
    )


def test_activation_estimate_bounds_peak():
    config = TinyVaeConfig(16)
    decoder_peak = measure_peak_activations(
        config, lambda scope, allocate: tiny_vae.build_decoder(scope)(allocate(1, 64, 96, 16))
    )
    encoder_peak = measure_peak_activations(
        config, lambda scope, allocate: tiny_vae.build_encoder(scope)(allocate(1, 512, 768, 3))
    )
    assert 1 <= config.estimate_activation_count(Workload(64, 96, ())) / max(decoder_peak, encoder_peak) < 1.25


def test_preview_projections_have_rgb_row_per_channel():
    for name, channels in {
        "sd1": 4,
        "sdxl": 4,
        "sd3": 16,
        "flux1": 16,
        "flux2": 32,
        "qwen-image": 16,
        "wan": 48,
    }.items():
        matrix, bias = map(torch.tensor, find_preview_projection(name, channels))
        assert (matrix.shape, bias.shape) == ((channels, 3), (3,)) and 0.1 < matrix.abs().max() < 1
