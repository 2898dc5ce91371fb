"""Compares a generated image with the reference image of `--expect`."""

import io
import logging
import math
import statistics
from pathlib import Path
from typing import Any

from PIL import Image, ImageChops, ImageStat

from sdcli.atomic_write import write_atomically
from sdcli.media.alpha import has_transparency
from sdcli.media.image_decoding import verify_checksums
from sdcli.media.image_encoding import encode_image
from sdcli.media.image_io import InputImage, read_image
from sdcli.media.output_files import get_difference_path

log = logging.getLogger(__name__)

DEFAULT_MIN_PSNR, IDENTICAL_PSNR = 40, 200  # JSON has no infinity; one level of one pixel in 8192 squared is 131 dB
DIFFERENCE_GAIN = 8  # makes a difference of a few levels visible


def read_reference(path: Path) -> InputImage:
    """Validate the reference image at `path` without decoding it.

    Its size may differ from that of the generated image, for which memory is planned.
    """
    reference = read_image("--expect", str(path))
    with reference.open_file() as file:
        verify_checksums(file)
    return reference


def _compute_difference(generated: Image.Image, reference: InputImage) -> Image.Image:
    """Return the absolute difference in RGB, or in RGBa if either image has transparency.

    Images of different sizes differ in every pixel.
    """
    if generated.size != reference.header.size:
        return Image.new("RGB", generated.size, "white")
    images = generated, reference.open(None)
    if not any(map(has_transparency, images)):
        return ImageChops.difference(*(image.convert("RGB") for image in images))
    # Premultiplied, because the color of a transparent pixel is undefined.
    return ImageChops.difference(*(image.convert("RGBA").convert("RGBa") for image in images))


def _visualize_difference(difference: Image.Image) -> Image.Image:
    """Return `difference` as an amplified RGB image, in which a difference in alpha is gray."""
    bands = difference.split()
    colors = [ImageChops.lighter(band, bands[3]) for band in bands[:3]] if len(bands) == 4 else bands
    return Image.merge("RGB", [band.point(lambda level: level * DIFFERENCE_GAIN) for band in colors])


def compare_with_reference(data: bytes, path: Path, reference_path: Path, min_psnr: float | None) -> dict[str, Any]:
    """Return the `comparison` record of the output `path`. On a mismatch, also write a difference image.

    `data` is the encoded file, so that the comparison includes a JPEG's compression error. `min_psnr` is in dB.
    """
    required_psnr = DEFAULT_MIN_PSNR if min_psnr is None else min_psnr
    image, reference = Image.open(io.BytesIO(data)), read_reference(reference_path)
    difference = _compute_difference(image, reference)
    mean_squared_error = statistics.fmean(ImageStat.Stat(difference).sum2) / (image.width * image.height)
    psnr = 10 * math.log10(255**2 / mean_squared_error) if mean_squared_error else IDENTICAL_PSNR
    result = {"expected": str(reference_path), "psnr": round(psnr, 2), "min_psnr": required_psnr}
    if image.size != reference.header.size:
        mismatch = "is {}x{}, and {} is {}x{}".format(*image.size, reference_path, *reference.header.size)
    elif psnr < required_psnr:
        mismatch = f"is {psnr:.1f} dB from {reference_path}, under the {required_psnr:g} dB required"
    else:
        log.info("%s matches %s: %s", path, reference_path, f"{psnr:.1f} dB" if mean_squared_error else "identical")
        return result | {"passed": True}
    difference_path = get_difference_path(path)
    difference_data = encode_image(_visualize_difference(difference), difference_path, None)
    write_atomically(difference_path, difference_data, keep_existing=False)
    return result | {"passed": False, "problem": mismatch, "difference": str(difference_path)}
