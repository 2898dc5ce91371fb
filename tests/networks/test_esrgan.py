"""Tests of ESRGAN against a plain PyTorch implementation of the paper, and of tiled against untiled upscaling."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dev import synth
from sdcli.engine.upscaling import upscale_pixels
from sdcli.errors import NonFiniteError
from sdcli.kernels.reference import Kernels, to_channels_first, to_channels_last
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.networks.esrgan.model import Esrgan
from sdcli.nn.scope import Scope, TensorSource
from sdcli.specs.network_config import Workload
from tests.families.test_workspace import measure_peak_activations
from tests.networks.loading import TOLERANCE, get_load_error, load_network, on_both_kernels, read_published_config


def run_reference_esrgan(weights, config, x):
    def apply_conv(name, x):
        return F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)

    x = trunk_residual = apply_conv("conv_first", F.pixel_unshuffle(x, config.unshuffle_factor))
    for block in range(config.num_blocks):
        block_residual = x
        for name in (f"body.{block}.rdb{index}" for index in (1, 2, 3)):
            features = [x]
            for index in (1, 2, 3, 4):
                features.append(F.leaky_relu(apply_conv(f"{name}.conv{index}", torch.cat(features, 1)), 0.2))
            x = x + 0.2 * apply_conv(f"{name}.conv5", torch.cat(features, 1))
        x = block_residual + 0.2 * x
    x = trunk_residual + apply_conv("conv_body", x)
    for index in range(config.num_upsamples):
        x = F.leaky_relu(apply_conv(f"conv_up{index + 1}", F.interpolate(x, scale_factor=2)), 0.2)
    return apply_conv("conv_last", F.leaky_relu(apply_conv("conv_hr", x), 0.2))


def rename_weights(weights, rules):
    for rule in rules:
        weights = {re.sub(*rule, name): tensor for name, tensor in weights.items()}
    return weights


def convert_to_legacy_layout(weights, config):
    last_upsampler_index = 3 * config.num_upsamples
    dense_block_rule = (r"^body\.(\d+)\.rdb(\d\.conv\d)", r"model.1.sub.\1.RDB\2.0")
    layer_indices = {
        "first": 0,
        "body": f"1.sub.{config.num_blocks}",
        "up1": 3,
        "up2": 6,
        "up3": 9,
        "hr": last_upsampler_index + 2,
        "last": last_upsampler_index + 4,
    }
    return rename_weights(
        weights, [dense_block_rule, *((f"conv_{name}", f"model.{index}") for name, index in layer_indices.items())]
    )


def convert_to_bsrgan_layout(weights, config):
    names = {"^body": "RRDB_trunk", "rdb": "RDB", "conv_body": "trunk_conv", "conv_up": "upconv", "conv_hr": "HRconv"}
    return rename_weights(weights, names.items())


def convert_to_training_checkpoint(weights, config):
    return {"params": {name: torch.zeros_like(tensor) for name, tensor in weights.items()}, "params_ema": weights}


@on_both_kernels
@pytest.mark.parametrize(
    ("layout", "expected_config", "scale"),
    [
        (convert_to_training_checkpoint, EsrganConfig(1), 4),
        (convert_to_training_checkpoint, EsrganConfig(2, 8, 4, unshuffle_factor=2), 2),
        (convert_to_training_checkpoint, EsrganConfig(1, 8, 4, unshuffle_factor=4), 1),
        (convert_to_bsrgan_layout, EsrganConfig(2, 8, 4, num_upsamples=1), 2),
        (convert_to_legacy_layout, EsrganConfig(11, 8, 4), 4),
        (convert_to_legacy_layout, EsrganConfig(2, 8, 4, num_upsamples=0), 1),
        (convert_to_legacy_layout, EsrganConfig(2, 8, 4, num_upsamples=3), 8),
    ],
)
def test_esrgan_matches_reference_in_each_layout(layout, expected_config, scale, kernels):
    weights, x = synth.make_random_weights(expected_config), torch.rand(1, 3, 12, 20)
    scope, config = load_network(EsrganConfig, layout(weights, expected_config), kernels, path="upscaler.pth")
    expected = run_reference_esrgan(weights, expected_config, x)
    magnitude = expected.abs().max()  # a random network doubles its values at each block
    assert_close(
        to_channels_first(Esrgan(scope, config)(to_channels_last(x))) / magnitude, expected / magnitude, **TOLERANCE
    )
    assert (config, config.scale) == (expected_config, scale) and scope.source.is_fetch_order_valid()


def test_published_x2plus_config_is_inferred(shared):
    assert read_published_config(shared, EsrganConfig, "esrgan-x2plus") == EsrganConfig(unshuffle_factor=2)


def test_unsupported_upscaler_variant_is_named_in_error():
    assert "SRVGG" in get_load_error(EsrganConfig, {"body.0.weight": [64, 3, 3, 3]})
    grayscale_shapes = dict(EsrganConfig(1).iter_tensor_shapes()) | {"conv_first.weight": (64, 1, 3, 3)}
    assert "RGB" in get_load_error(EsrganConfig, grayscale_shapes)


def build_random_esrgan(config):
    weights = synth.make_random_weights(config)
    weights["conv_last.weight"] *= 0.3
    weights["conv_last.bias"] += 0.5
    return Esrgan(Scope(TensorSource(weights), Kernels(torch.float32)), config), weights


@pytest.mark.parametrize(
    ("unshuffle_factor", "size", "tile_count"), [(1, (70, 55), 16), (2, (139, 33), 3), (4, (1, 30), 1)]
)
def test_tiled_upscaling_matches_untiled(unshuffle_factor, size, tile_count):
    config = EsrganConfig(2, 8, 4, unshuffle_factor=unshuffle_factor)
    (model, weights), steps = build_random_esrgan(config), []
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    x = F.pad(
        to_channels_first(torch.tensor(pixels[None]) / 255),
        (0, -size[1] % unshuffle_factor, 0, -size[0] % unshuffle_factor),
        "replicate",
    )
    untiled = to_channels_last(run_reference_esrgan(weights, config, x))[
        0, : size[0] * config.scale, : size[1] * config.scale
    ]
    result = upscale_pixels(
        model, pixels, 24 if unshuffle_factor > 1 else 18, lambda count: nullcontext(lambda: steps.append(count))
    )
    assert result.shape == untiled.shape and untiled.std() > 0.03
    assert (torch.tensor(result) - 255 * untiled.clamp(0, 1)).abs().max() < 0.51
    assert steps == [tile_count] * tile_count


def test_overflow_raises_non_finite_error():
    model, weights = build_random_esrgan(EsrganConfig(1, 8, 4))
    weights["conv_hr.weight"][0] = torch.inf
    with pytest.raises(NonFiniteError):
        upscale_pixels(model, np.zeros((8, 8, 3), np.uint8), 128, lambda _: nullcontext(list))


@pytest.mark.parametrize(
    "config", [EsrganConfig(2), EsrganConfig(2, unshuffle_factor=2), EsrganConfig(2, num_upsamples=0)]
)
def test_activation_estimate_bounds_peak(config):
    side = config.get_max_tile_length(1000, 128)
    peak = measure_peak_activations(config, lambda scope, allocate: Esrgan(scope, config)(allocate(1, side, side, 3)))
    assert 1 <= config.estimate_activation_count(Workload(side, side, ())) / peak < 1.25
