"""Crops and resizes an input image to the generation size, as sd-cli does. Sizes are (width, height)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sdcli.media.alpha import bleed_colors

Pixels = NDArray[np.uint8]
LinearValues = NDArray[np.float32]

REDUCTION_KEY = "reduction"  # in Image.info
GRAY_WEIGHTS = (77 / 256, 150 / 256, 29 / 256)  # stb's
BAND_VALUES = 1 << 20  # a large image is converted to floats in bands of rows that fit in the CPU cache


class Reduction(NamedTuple):
    """How an image that was decoded at a reduced size maps to its file, so that both get the same crop."""

    source_size: tuple[int, int]
    factor: int = 1
    padding: tuple[int, int] = (0, 0)  # source pixels that the first column and row lack


def _decode_srgb(levels: NDArray[np.floating]) -> LinearValues:
    encoded = levels / 255
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4).astype(np.float32)


SRGB_TO_LINEAR = _decode_srgb(np.arange(256.0))
# The darkest levels are 20 entries apart, so this table's rounding is within 0.05 levels of the formula's.
LINEAR_TO_SRGB = np.searchsorted(_decode_srgb(np.arange(255) + 0.5), np.linspace(0, 1, 1 << 16)).astype(np.uint8)


def encode_srgb(linear_values: LinearValues) -> Pixels:
    return LINEAR_TO_SRGB.take((linear_values * 0xFFFF + 0.5).astype(np.uint32), mode="clip")


def fit_image(image: Image.Image, requested_size: tuple[int, int], rounded_size: tuple[int, int]) -> Image.Image:
    """Center-crop and resize `image` to `requested_size`, then resize it to `rounded_size` by nearest neighbor.

    An RGBA image keeps its alpha channel.
    """
    if image.mode != "RGBA" or image.size == requested_size:
        return Image.fromarray(_fit_pixels(image, requested_size, rounded_size))
    result = fit_image(bleed_colors(image), requested_size, rounded_size)
    result.putalpha(fit_plane(image.getchannel("A"), requested_size, rounded_size))
    return result


def fit_plane(plane: Image.Image, requested_size: tuple[int, int], rounded_size: tuple[int, int]) -> Image.Image:
    """Apply `fit_image` to an L image of alpha values or weights, which are linear and not sRGB."""
    return Image.fromarray(_fit_pixels(plane, requested_size, rounded_size, is_linear=True))


def convert_to_gray(image: Image.Image) -> Image.Image:
    """Return `image` in mode L with stb's weights. The offset makes Pillow round down, as stb does."""
    return image if image.mode == "L" else image.convert("L", (*GRAY_WEIGHTS, -0.499))


def fit_binary_mask(
    image: Image.Image, requested_size: tuple[int, int], rounded_size: tuple[int, int]
) -> NDArray[np.bool_]:
    """Return an [H, W] mask that is true where the RGB or L `image` is at least mid-gray after `fit_image`."""
    return _fit_pixels(convert_to_gray(image), requested_size, rounded_size) >= 128


def resize_nearest(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resize `pixels` by nearest neighbor, sampling at pixel corners as sd-cli does; Pillow samples at centers."""
    source_height, source_width = pixels.shape[:2]
    return pixels.take(np.arange(height) * source_height // height, 0).take(np.arange(width) * source_width // width, 1)


def _fit_pixels(
    image: Image.Image, requested_size: tuple[int, int], rounded_size: tuple[int, int], is_linear: bool = False
) -> Pixels:
    pixels = np.asarray(image) if image.size == requested_size else _crop_and_resize(image, *requested_size, is_linear)
    return pixels if rounded_size == requested_size else resize_nearest(pixels, *rounded_size)


def _get_crop_box(source_size: tuple[int, int], width: int, height: int) -> tuple[int, int, int, int]:
    """Return the largest centered box in `source_size` that has the aspect ratio of `width` and `height`."""
    source_width, source_height = source_size
    # In single precision, because truncating a double would sometimes differ from sd-cli by one row or column.
    target_aspect = np.float32(width) / np.float32(height)
    source_aspect = np.float32(source_width) / np.float32(source_height)
    crop_width, crop_height = source_size
    if source_aspect > target_aspect:
        crop_width = max(1, int(np.float32(source_height) * target_aspect))
    elif source_aspect < target_aspect:
        crop_height = max(1, int(np.float32(source_width) / target_aspect))
    left, top = (source_width - crop_width) // 2, (source_height - crop_height) // 2
    if left <= 0 and top <= 0:  # one extra row or column is resampled, not cropped
        return 0, 0, source_width, source_height
    return left, top, left + crop_width, top + crop_height


def _crop_and_resize(image: Image.Image, width: int, height: int, is_linear: bool) -> Pixels:
    """Center-crop `image`, and resample it by area averaging of linear values.

    Pillow's box filter is not used because it counts whole pixels only. With `is_linear`, the levels of `image` are not
    decoded from sRGB.
    """
    source_size, factor, padding = image.info.get(REDUCTION_KEY, Reduction(image.size))
    box = np.add(_get_crop_box(source_size, width, height), padding * 2) / factor
    left, top, right, bottom = math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])
    channels = () if image.mode == "L" else (len(image.getbands()),)

    def read_rows(start: int, stop: int) -> LinearValues:
        levels = np.asarray(image.crop((left, top + start, right, top + stop)))
        return levels.astype(np.float32) if is_linear else SRGB_TO_LINEAR.take(levels)

    columns = _average_rows(read_rows, (bottom - top, right - left, *channels), box[1::2] - top, height).swapaxes(0, 1)
    linear_values = _average_rows(
        lambda start, stop: np.ascontiguousarray(columns[start:stop]), columns.shape, box[::2] - left, width
    )
    # A column at a time, because encode_srgb allocates several arrays of its argument's size.
    return np.stack(
        [np.rint(column).astype(np.uint8) if is_linear else encode_srgb(column) for column in linear_values], axis=1
    )


def _average_rows(
    read_rows: Callable[[int, int], LinearValues],
    shape: tuple[int, ...],
    span: NDArray[np.float64],
    output_row_count: int,
) -> LinearValues:
    """Resample an array of `shape` to `output_row_count` rows by area averaging.

    `span` has the start and end rows, which may be fractional. `read_rows` returns a range of the array's rows.
    """
    span_length = span[1] - span[0]
    edges = (span[0] + np.arange(output_row_count + 1) * span_length / output_row_count).clip(0, shape[0])
    band_row_count = max(1, min(32, BAND_VALUES * output_row_count // math.prod(shape)))
    averaged = np.empty((output_row_count, *shape[1:]), np.float32)
    for start in range(0, output_row_count, band_row_count):
        band_edges = edges[start : start + band_row_count + 1]
        source_start, source_stop = int(band_edges[0]), int(np.ceil(band_edges[-1]))
        coverage = (band_edges[:, None] - np.arange(source_start, source_stop)).clip(0, 1)
        weights = (np.diff(coverage, axis=0) * output_row_count / span_length).astype(np.float32)
        averaged[start : start + band_row_count] = np.tensordot(weights, read_rows(source_start, source_stop), 1)
    return averaged
