"""Conversion of decoded pixels to 8-bit sRGB, by an ICC profile or by a PNG's cICP, gAMA and cHRM chunks."""

import io
import struct
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from sdcli.errors import InvalidMediaError
from sdcli.media.resize import SRGB_TO_LINEAR, LinearValues, encode_srgb

Transform = Callable[[Image.Image], Image.Image]  # to RGB
Gamut = tuple[float, ...]  # the x and y chromaticities of the white point, red, green and blue

D65 = (0.3127, 0.3290)
P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
SRGB = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
# By the code points of ITU-T H.273.
CICP_PRIMARIES: Mapping[int, Gamut] = {
    1: SRGB,
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *P3),
    12: (*D65, *P3),
}
# None is the sRGB curve, which is also used for BT.709: a frame of such a video is displayed without conversion.
CICP_EXPONENTS: Mapping[int, float | None] = {4: 2.2, 5: 2.8, 8: 1.0} | dict.fromkeys((1, 6, 13, 14, 15))
CICP_UNSPECIFIED = 2
BRADFORD_MATRIX = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
PNG_SCALE = 100_000  # of the integers in gAMA and cHRM
SRGB_EXPONENT, EXPONENT_TOLERANCE = 2.2, 0.05
MAX_SRGB_DEVIATION = 2  # in levels


def build_transform(mode: str, profile: bytes | None, png_chunks: Mapping[bytes, bytes]) -> Transform:
    """Return the transform for `mode` (L, RGB or CMYK), in the PNG specification's order of precedence."""
    transform = _build_cicp_transform(png_chunks[b"cICP"], bool(profile)) if b"cICP" in png_chunks else None
    transform = transform or (_build_icc_transform(mode, profile) if profile else None)
    if not transform and b"sRGB" not in png_chunks:
        transform = _build_gamma_transform(png_chunks)
    return transform if transform and not _is_srgb(transform, mode) else _convert_to_rgb


def convert_to_8_bits(image: Image.Image, is_32_bit: bool) -> Image.Image:
    """Scale an I or F image to L or LA. Pillow's own conversion clips at 255."""
    samples = np.asarray(image)
    if image.mode == "F":
        levels = np.rint(np.nan_to_num(samples).clip(0, 1) * 255)
    else:
        levels = samples.view(np.uint32) >> 24 if is_32_bit else samples >> 8
    gray = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return gray


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    return image.convert("RGB")


def _is_srgb(transform: Transform, mode: str) -> bool:
    """Return whether `transform` leaves a set of probe colors nearly unchanged.

    sRGB profiles differ in name and rounding, so they are detected by their effect. Applying one would only add error.
    """
    probe = Image.fromarray(np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51).convert(mode)
    deviation = np.abs(np.asarray(transform(probe), int) - np.asarray(probe.convert("RGB")))
    return bool(deviation.max() <= MAX_SRGB_DEVIATION)


def _build_icc_transform(mode: str, profile: bytes) -> Transform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB").apply
    except ImageCms.PyCMSError:  # viewers ignore a profile that is corrupt or is for another mode
        return None


def _build_cicp_transform(chunk: bytes, has_profile: bool) -> Transform | None:
    if len(chunk) != 4 or CICP_UNSPECIFIED in chunk[:2]:
        return None
    primaries, transfer, _, is_full_range = chunk
    if primaries in CICP_PRIMARIES and transfer in CICP_EXPONENTS:
        table = _build_linearization_table(CICP_EXPONENTS[transfer])
        if not is_full_range:
            table = np.interp((np.arange(256) - 16) * 255 / 219, np.arange(256), table).astype(np.float32)
        return partial(_apply_matrix, table, _build_srgb_matrix(CICP_PRIMARIES[primaries]))
    if has_profile:
        return None
    raise InvalidMediaError(
        f"the cICP color space (primaries {primaries}, transfer {transfer}) is HDR or unsupported; export it as sRGB"
    )


def _build_gamma_transform(png_chunks: Mapping[bytes, bytes]) -> Transform | None:
    gamma, gamut = int.from_bytes(png_chunks.get(b"gAMA", b"")), png_chunks.get(b"cHRM", b"")
    if not gamma:
        return None
    exponent = PNG_SCALE / gamma  # encoders write 1/2.2 for sRGB
    table = _build_linearization_table(None if abs(exponent - SRGB_EXPONENT) < EXPONENT_TOLERANCE else exponent)
    try:
        matrix = _build_srgb_matrix(tuple(value / PNG_SCALE for value in struct.unpack(">8I", gamut)))
    except (struct.error, ZeroDivisionError, np.linalg.LinAlgError):  # cHRM is absent or degenerate
        matrix = np.eye(3, dtype=np.float32)
    return partial(_apply_matrix, table, matrix)


def _build_linearization_table(exponent: float | None) -> LinearValues:
    """Return the linear value of each 8-bit level, for the gamma `exponent` or, with None, the sRGB curve."""
    return SRGB_TO_LINEAR if exponent is None else (np.linspace(0, 1, 256) ** exponent).astype(np.float32)


def _build_cone_matrix(gamut: Gamut) -> NDArray[np.float64]:
    """Return the matrix from linear RGB in `gamut` to Bradford cone responses, relative to the white point's."""
    points = zip(gamut[::2], gamut[1::2], strict=True)
    white, *primaries = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in points)
    to_xyz = np.column_stack(primaries)
    return BRADFORD_MATRIX @ (to_xyz * np.linalg.solve(to_xyz, white)) / (BRADFORD_MATRIX @ white)[:, None]


def _build_srgb_matrix(gamut: Gamut) -> LinearValues:
    return np.linalg.solve(_build_cone_matrix(SRGB), _build_cone_matrix(gamut)).astype(np.float32)


def _apply_matrix(table: LinearValues, matrix: LinearValues, image: Image.Image) -> Image.Image:
    linear_values = table[np.asarray(image.convert("RGB"))] @ matrix.T
    return Image.fromarray(encode_srgb(linear_values.clip(0, 1)))
