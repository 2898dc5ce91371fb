"""Upscaling with circular padding equals the center tile of the upscaled, tiled image."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from dev.compare import compute_psnr, load_pixels
from sdcli.engine import generation_engine, latent_codec
from sdcli.engine.resampling import interpolate_latent, resize_image
from sdcli.engine.upscaling import upscale_pixels
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.options.upscale import LATENT_UPSCALERS
from tests.networks.test_esrgan import build_random_esrgan

parametrize_circular_padding = pytest.mark.parametrize("circular_padding", [(True, True), (True, False), (False, True)])


def upscale_tiled_and_crop(upscale_image, image, circular_padding):
    """Tile `image` three times along each circular axis, upscale it without padding, and return the center tile."""
    repeat_counts = [3 if is_circular else 1 for is_circular in circular_padding]
    upscaled = np.asarray(upscale_image(np.tile(image, (*repeat_counts, 1))))
    return np.split(np.split(upscaled, repeat_counts[0])[repeat_counts[0] // 2], repeat_counts[1], axis=1)[
        repeat_counts[1] // 2
    ]


def make_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@parametrize_circular_padding
@pytest.mark.parametrize(("unshuffle", "tile_size"), [(1, 8), (1, 128), (2, 8)])
def test_circular_esrgan_matches_center_of_tiled_image(circular_padding, unshuffle, tile_size):
    config = EsrganConfig(1, 8, 4, unshuffle_factor=unshuffle)
    (model, _), input_shapes = build_random_esrgan(config), []
    conv_first, model.conv_first = model.conv_first, lambda x: input_shapes.append(x.shape[1:3]) or conv_first(x)

    def upscale_image(image, *arguments):
        return upscale_pixels(model, image, tile_size, lambda _: nullcontext(list), *arguments).astype(int)

    image = make_noise_image(20 * unshuffle, 18 * unshuffle)
    actual = upscale_image(image, circular_padding)
    assert all(
        side * unshuffle <= config.get_max_tile_length(len(image), tile_size)
        for shape in input_shapes
        for side in shape
    )
    assert (
        np.abs(actual - upscale_tiled_and_crop(upscale_image, image, circular_padding)).max()
        <= 1
        < np.abs(actual - upscale_image(image)).max()
    )


@parametrize_circular_padding
def test_circular_lanczos_matches_center_of_tiled_image(circular_padding):
    def upscale_image(image, *arguments):
        height, width, _ = image.shape
        return np.asarray(resize_image(Image.fromarray(image), width * 3 // 2, height * 2, "Lanczos", *arguments), int)

    assert (
        np.abs(
            upscale_image(make_noise_image(5, 8), circular_padding)
            - upscale_tiled_and_crop(upscale_image, make_noise_image(5, 8), circular_padding)
        ).max()
        <= 1
    )


@pytest.mark.parametrize("upscaler", LATENT_UPSCALERS)
@pytest.mark.parametrize("axis", [1, 2])
def test_circular_latent_interpolation_commutes_with_roll(upscaler, axis):
    def upscale_latent(latent):
        return interpolate_latent(latent, 12, 18, upscaler, (axis == 1, axis == 2))

    latent = torch.randn(1, 8, 12, 4)
    assert_close(upscale_latent(latent.roll(2, axis)), upscale_latent(latent).roll(3, axis), atol=1e-4, rtol=0)


def test_circular_flag_applies_to_every_upscaler(sdcli, model_zoo, monkeypatch):
    flags, padding_arguments = model_zoo("-m", "sd1", "--circularx"), []
    original = load_pixels(sdcli.render_image(*flags)).astype(np.uint8)

    def upscale_image(image):
        Image.fromarray(image).save("copies.png")
        sdcli.expect_success(
            *model_zoo("-M", "upscale", "--upscale-model", "x2.pth", "-i", "copies.png", "-o", "large.png")
        )
        return load_pixels("large.png").astype(np.uint8)

    expected = Image.fromarray(upscale_tiled_and_crop(upscale_image, original, (False, True)))
    assert compute_psnr(sdcli.render_image(*flags, *model_zoo("--upscale-model", "x2.pth")), expected) > 60
    Image.fromarray(original).save("plain.png")
    sdcli.expect_success(
        *model_zoo("-M", "upscale", "--upscale-model", "x2.pth", "-i", "plain.png", "--circularx", "-o", "alone.png")
    )
    assert compute_psnr(Path("alone.png"), expected) > 60

    monkeypatch.setattr(
        latent_codec,
        "interpolate_latent",
        lambda *arguments: padding_arguments.append(arguments[-1]) or interpolate_latent(*arguments),
    )
    monkeypatch.setattr(
        generation_engine,
        "resize_image",
        lambda *arguments: padding_arguments.append(arguments[-1]) or resize_image(*arguments),
    )
    for upscaler in ("Latent", "Lanczos"):
        sdcli.render_image(*flags, "--hires", "--hires-steps", 1, "--hires-upscaler", upscaler)
    assert padding_arguments == [(False, True)] * 2
