import numpy as np
import pytest
from PIL import Image

from sdcli.media.resize import fit_binary_mask, fit_image


def make_test_pattern(width, height):
    return (np.arange(height * width * 3).reshape(height, width, 3) ** 2 * 37 % 251).astype(np.uint8)


# Recorded from sd-cli's image loader.
@pytest.mark.parametrize(
    ("size", "requested_size", "expected_hex"),
    [
        ((23, 17), (4, 3), "9ba386ad87ab8b998490b39c9288a9929899aca591938faaa19e99a79098909c868cab93"),
        ((31, 10), (3, 3), "9992a39c9498b1ad7f9398908e8b93b07b879d86ab898ab78497a0"),
        ((9, 40), (4, 3), "c44bce8e8cb97385a873a3b1cd47c2b795a6a4bab4a87fa9a0ada8988ba0a0616b7aa98a"),
        ((3, 2), (5, 3), "0025942f3d9d525aac4f46864d386dad8ab69599bd47b2c8419a9f3e8c84ecbad2c7cad739e5e030c9b42ab997"),
        ((8, 7), (3, 3), "8d7bb192b8be6fa3bc92bb988a8d83a9918a9092797d96b7906e79"),
        ((13, 13), (7, 2), "7ac9939ad09f979d3eacae47bc94a3cf969fd8898d7ed39ea0d7a499a040abad45b68f9ec8929eca84b8"),
    ],
    ids=["downscaled", "wide", "tall", "upscaled", "one extra column", "square"],
)
def test_crop_and_resize_are_within_a_level_of_sd_cli(size, requested_size, expected_hex):
    resized = fit_image(Image.fromarray(make_test_pattern(*size)), requested_size, requested_size)
    assert resized.size == requested_size
    assert np.abs(np.asarray(resized, int).ravel() - list(bytes.fromhex(expected_hex))).max() <= 1


@pytest.mark.parametrize(("size", "requested_size"), [((210, 140), (99, 66)), ((45, 30), (105, 70))])
def test_banded_resize_equals_linear_area_average(size, requested_size):
    values = make_test_pattern(*size) / 255
    linear_values = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    for output_length in reversed(requested_size):
        linear_values = (
            linear_values.repeat(output_length, 0)
            .reshape(output_length, len(linear_values), -1, 3)
            .mean(1)
            .swapaxes(0, 1)
        )
    expected = 255 * np.where(
        linear_values <= 0.0031308, linear_values * 12.92, 1.055 * linear_values ** (1 / 2.4) - 0.055
    )
    assert (
        np.abs(
            np.asarray(fit_image(Image.fromarray(make_test_pattern(*size)), requested_size, requested_size)) - expected
        ).max()
        < 0.55
    )


def test_resize_preserves_uniform_levels():
    levels = np.arange(256, dtype=np.uint8)[None]
    assert (
        np.asarray(fit_image(Image.fromarray(levels.repeat(3, 0).repeat(3, 1)), (256, 1), (256, 1))) == levels
    ).all()


def test_rounded_size_uses_corner_aligned_nearest_neighbor():
    resized = fit_image(Image.fromarray(make_test_pattern(5, 3)), (5, 3), (8, 4))
    assert np.array_equal(resized, make_test_pattern(5, 3)[[0, 0, 1, 2]][:, [0, 0, 1, 1, 2, 3, 3, 4]])


@pytest.mark.parametrize(("size", "requested_size"), [((1, 1), (64, 8)), ((1, 500), (64, 8)), ((500, 1), (8, 64))])
def test_one_pixel_wide_image_fills_output(size, requested_size):
    assert fit_image(Image.new("RGB", size, "red"), requested_size, (64, 64)).getcolors() == [(64 * 64, (255, 0, 0))]


def test_mask_is_thresholded_on_stb_grayscale():
    pixels = np.random.default_rng(0).integers(120, 136, (60, 80, 3), np.uint8)
    assert np.array_equal(
        fit_binary_mask(Image.fromarray(pixels), (80, 60), (80, 60)), pixels @ [77, 150, 29] >> 8 >= 128
    )


def test_mask_is_downscaled_in_linear_space():
    pixels = np.zeros((10, 20), np.uint8)
    pixels[:2, :10] = pixels[:3, 10:] = 255  # mid-gray has a linear value of 0.21
    assert fit_binary_mask(Image.fromarray(pixels).convert("RGB"), (2, 1), (4, 1)).tolist() == [
        [False, False, True, True]
    ]
