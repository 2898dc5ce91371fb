"""`--mask`: which pixels it selects, and that all other pixels equal the input."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdcli.media.resize import fit_image
from tests import tiny

BOX, REGION = (29, 13, 83, 45), np.s_[13:45, 29:83]  # not aligned to latent pixels
SIZE = (128, 64)
FLAGS = ("-W", 128, "-i", "in.png")


def load_pixels(path):
    return np.asarray(Image.open(path), int)


def save_mask(outside, inside, mode="L", name="mask.png", box=BOX):
    mask = Image.new(mode, SIZE, outside)
    mask.paste(inside, box)
    mask.save(name)
    return name


def save_with_transparent_region(image, name, box=BOX):
    image = image.convert("RGBA")
    image.putalpha(Image.open(save_mask(255, 0, name=name, box=box)))
    image.save(name)
    return name


def assert_only_region_changed(path, expected, region=REGION):
    changed = (load_pixels(path) != np.asarray(expected)).any(-1)
    assert changed[region].mean() > 0.9
    changed[region] = False
    assert not changed.any()


@pytest.fixture
def render_image(sdcli, sd1):
    return lambda *flags: sdcli.render_image("-m", sd1, *FLAGS, *flags)


@pytest.mark.parametrize("flags", [(), ("--vae-tiling", "--vae-tile-size", "64x64"), ("-m", "inpaint")])
def test_only_masked_pixels_change(render_image, model_zoo, inputs, flags):
    flags = model_zoo("--mask", save_mask(0, 255), *flags)
    composited, decoded = render_image(*flags), render_image(*flags, "--mask-composite", "off")
    assert_only_region_changed(composited, inputs[0])
    assert np.array_equal(load_pixels(composited)[REGION], load_pixels(decoded)[REGION])
    assert (load_pixels(decoded) != np.asarray(inputs[0])).mean() > 0.9
    assert "Mask composite: on" in Image.open(composited).text["parameters"]
    assert "Mask composite: off" in Image.open(decoded).text["parameters"]


def test_flux_fill_keeps_unmasked_pixels(render_image, flow, inputs):
    flags = ("-m", flow("flux1-fill")[1], "--model-args", "text_length=16", "--mask", save_mask(0, 255))
    assert_only_region_changed(render_image(*flags), inputs[0])


@pytest.mark.parametrize("flags", [(), ("--hires-upscaler", "Lanczos"), ("-m", "inpaint")])
def test_hires_keeps_the_input_at_its_full_resolution(render_image, model_zoo, inputs, flags):
    path = render_image("--mask", save_mask(0, 255), "-W", 64, "-H", 32, "--hires", *model_zoo(*flags))
    size = Image.open(path).size
    assert size == SIZE or size == (128, 128)
    scale = size[1] // 64
    assert_only_region_changed(path, fit_image(inputs[0], SIZE, size), np.s_[13 * scale : 45 * scale, 29:83])


def test_result_has_the_requested_size_instead_of_the_rounded_one(render_image, inputs):
    path = render_image("--mask", save_mask(0, 255), "-W", 126, "-H", 63)
    changed = (load_pixels(path) != np.asarray(fit_image(inputs[0], (126, 63), (126, 63)))).any(-1)
    assert changed[REGION].mean() > 0.9
    changed[11:47, 27:85] = False
    assert not changed.any()


def test_mask_applies_per_job_and_to_every_seed(sdcli, sd1, inputs):
    jobs = [{"mask": save_mask(0, 255), "batch-count": 2}, {"mask": save_mask(0, 255, "L", "b.png", (0, 0, 9, 9))}]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    sdcli.expect_success(*tiny.QUICK_ARGUMENTS, "-m", sd1, *FLAGS, "--jobs", "jobs.jsonl", "-o", "%d.png")
    for index, region in enumerate([REGION, REGION, np.s_[:9, :9]]):
        assert_only_region_changed(f"{index}.png", inputs[0], region)


@pytest.mark.parametrize("level", [64, 128, 200])
def test_gray_blends_the_generated_image_with_the_input(render_image, inputs, level):
    generated = load_pixels(render_image("--mask", save_mask(0, 255)))
    expected = generated * level / 255 + np.asarray(inputs[0]) * (1 - level / 255)
    assert np.abs(load_pixels(render_image("--mask", save_mask(0, level))) - expected).max() <= 0.51


@pytest.mark.parametrize("name", ["mask.jpg", "mask.webp"])
def test_compression_ringing_is_outside_the_mask(render_image, inputs, name):
    assert_only_region_changed(render_image("--mask", save_mask(0, 255, name=name)), inputs[0])


def test_a_near_black_background_is_not_generated(render_image):
    expected = load_pixels(render_image("--mask", save_mask(0, 255)))
    assert np.array_equal(load_pixels(render_image("--mask", save_mask(5, 255)))[REGION], expected[REGION])


def test_every_mask_convention_gives_the_same_image(render_image, inputs):
    expected = load_pixels(render_image("--mask", save_mask(0, 255)))
    for flags in [
        ("--mask", save_with_transparent_region(inputs[0], "comfy.png")),
        ("--mask", "comfy.png", "-i", "comfy.png"),
        ("--mask", save_with_transparent_region(inputs[0].rotate(180), "other.png")),
        ("--mask", save_with_transparent_region(Image.new("RGB", SIZE), "black.png")),
        ("--mask", save_mask((0, 0, 0, 0), (255, 255, 255, 255), "RGBA", "strokes.png")),
        ("--mask", save_mask((255, 0), (255, 255), "LA", "gray_strokes.png")),
        ("--mask", save_mask((0, 0, 0, 255), (255, 255, 255, 255), "RGBA", "opaque.png")),
    ]:
        assert np.array_equal(load_pixels(render_image(*flags)), expected), flags


def test_transparent_region_at_edge_of_grayscale_image_is_the_mask(render_image, inputs):
    (gray := inputs[0].convert("L")).save("in.png")
    path = render_image("--mask", save_with_transparent_region(gray, "comfy.png", (0, 0, 100, 64)))
    assert_only_region_changed(path, gray.convert("RGB"), np.s_[:, :100])


def test_opaque_white_strokes_are_the_mask_for_a_white_input(render_image):
    (white := Image.new("RGB", SIZE, "white")).save("in.png")
    assert_only_region_changed(render_image("--mask", save_mask((0, 0, 0, 0), (255,) * 4, "RGBA")), white)


@pytest.mark.parametrize(
    ("outside", "inside", "flags", "expected"),
    [
        ((255, 255, 255, 255), (0, 0, 0, 0), (), "could be the mask"),
        ((0, 0, 0, 0), (0, 0, 0, 255), (), "could be the mask"),
        ((0, 0, 0, 0), (0, 0, 0, 0), (), "entirely transparent"),
        ((0, 0, 0, 255), (0, 0, 0, 255), (), "selects no pixel"),
        ((0, 0, 0, 255), (99, 99, 99, 255), ("--mask-composite", "off"), "selects no pixel"),
    ],
)
def test_an_unusable_mask_fails_before_loading(sdcli, sd1, outside, inside, flags, expected):
    message = sdcli.expect_failure(
        *tiny.QUICK_ARGUMENTS, "-m", sd1, *FLAGS, "--mask", save_mask(outside, inside, "RGBA"), *flags, "--dry-run"
    )
    assert "--mask mask.png" in message and expected in message


def test_cropped_out_or_fully_opaque_mask_is_rejected(sdcli, sd1, inputs):
    inputs[0].convert("RGBA").save("unpainted.png")
    for name in (save_mask(0, 255, box=(0, 0, 20, 64)), "unpainted.png"):
        assert "selects no pixel" in sdcli.expect_failure(
            *tiny.QUICK_ARGUMENTS, "-m", sd1, "-i", "in.png", "--mask", name
        )


def test_input_alpha_is_preserved_outside_the_mask(sdcli, sd1, model_zoo, render_image, inputs):
    image = inputs[0].convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(SIZE).point(lambda level: level * (level > 40)))
    image.save("in.png")
    path = render_image("--mask", save_mask(0, 255))
    assert_only_region_changed(path, image)
    assert (load_pixels(path)[REGION][..., 3] == 255).all()
    upscaled = load_pixels(render_image("--mask", "mask.png", *model_zoo("--upscale-model", "x2.pth")))
    assert (upscaled[0, 0, 3], upscaled[60, 100, 3]) == (0, 255)
    sdcli.expect_success(*tiny.QUICK_ARGUMENTS, "-m", sd1, *FLAGS, "--mask", "mask.png", "-o", "flat.jpg")
    assert load_pixels("flat.jpg")[0, 0].min() > 250


def test_from_image_replays_composite_off(sdcli, sd1, render_image):
    path = render_image("--mask", "mask.png", "--mask-composite", "off")
    sdcli.expect_success("--from-image", path, "-m", sd1, "-o", "again.png")
    assert np.array_equal(load_pixels("again.png"), load_pixels(path))


def test_expect_compares_alpha(sdcli, sd1, render_image, inputs):
    inputs[0].putalpha(128)
    inputs[0].save("in.png")
    path, flags = render_image("--mask", "mask.png"), (*tiny.QUICK_ARGUMENTS, "-m", sd1, *FLAGS, "--mask", "mask.png")
    Image.open(path).convert("RGB").save("opaque.png")
    assert [sdcli(*flags, "--expect", name).status for name in (path, "opaque.png")] == [0, 3]
