"""Large photographs count toward `--max-ram`, and are decoded at a reduced size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile
from skimage import data

from dev.compare import compute_psnr
from sdcli.media import header
from sdcli.media.compare import DEFAULT_MIN_PSNR
from sdcli.media.image_io import read_image
from sdcli.media.resize import fit_image
from tests import tiny

GIB = 1 << 30
# ru_maxrss would include the parent's memory at the fork.
MEASURING_SCRIPT = """
import sys
from pathlib import Path
from sdcli.__main__ import main
try:
    main()
finally:
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0], file=sys.stderr)
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """A directory with one 48-megapixel image in several formats. The JPEG has an EXIF rotation."""
    directory, exif = tmp_path_factory.mktemp("photos"), Image.Exif()
    image = Image.fromarray(data.astronaut()).resize((8000, 6000), Image.Resampling.NEAREST)
    exif[ExifTags.Base.Orientation] = 6
    image.save(directory / "photo.jpg", exif=exif)
    image.save(directory / "progressive.jpg", progressive=True, subsampling=0)
    image.save(directory / "photo.png", compress_level=1)
    image.save(directory / "photo.webp", method=0)
    return directory


def run_with_peak_memory(*arguments):
    """Run sdcli in a subprocess, and return its exit status, JSON report and peak resident bytes."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", MEASURING_SCRIPT, *map(str, arguments), "--json"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    return process.returncode, json.loads(process.stdout), int(process.stderr.split()[-1]) * 1024


@requires_linux
@pytest.mark.parametrize(
    ("flags", "name", "expected_status"),
    [
        (("-m", "sd1", "-i"), "photo.png", 0),
        (("-m", "sd1", "--hires", "-i", "in.png", "--mask"), "photo.jpg", 0),
        (("-m", "pix2pix", "-r"), "photo.jpg", 0),
        (("-m", "sd1", "--control-net", "sd1-net", "--canny", "--control-image"), "progressive.jpg", 0),
        (("-m", "sd1", "--expect"), "photo.png", 3),
    ],
)
def test_peak_memory_does_not_exceed_the_plan(sdcli, model_zoo, photo_directory, flags, name, expected_status):
    arguments = *tiny.QUICK_ARGUMENTS, *model_zoo(*flags), photo_directory / name
    status, report, peak_bytes = run_with_peak_memory(*arguments)
    assert status == expected_status, report
    assert peak_bytes <= report["plan"]["peak_bytes"]["ram"]
    assert sdcli.expect_success(*arguments, "--max-ram", 0.8, "--dry-run", "--json").json["fits"]


@requires_linux
@pytest.mark.parametrize(("name", "flags"), [("photo.webp", ()), ("photo.png", ("--dry-run",))])
def test_an_image_that_exceeds_the_budget_is_not_decoded(sdcli, sd1, photo_directory, name, flags):
    arguments = *tiny.QUICK_ARGUMENTS, "-m", sd1, "-i", photo_directory / name
    status, report, peak_bytes = run_with_peak_memory(*arguments, "--max-ram", 0.15, *flags)
    assert status == 1 and peak_bytes < 0.15 * GIB
    assert "pass --max-ram" in report["error"]["message"]


def test_a_reference_of_another_size_is_not_decoded(sdcli, sd1, monkeypatch):
    loaded_sizes, load = set(), ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loaded_sizes.add(image.size) or load(image))
    result = sdcli(*tiny.QUICK_ARGUMENTS, "-m", sd1, "--expect", "hint.png")
    assert result.status == 3 and "hint.png is 256x128" in result.err
    assert (256, 128) not in loaded_sizes


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_decode_matches_the_full_one(monkeypatch, name, orientation):
    monkeypatch.setattr(header, "MAX_UNREDUCED_PIXELS", 0)
    exif, size = Image.Exif(), (128, 96)
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(data.astronaut()).resize((1801, 1561)).save(name, exif=exif)
    image = read_image("--init-img", name)
    reduced = image.limit_size(size).open()
    assert (np.divide(reduced.size, size) >= header.OVERSAMPLING).all() and reduced.width < image.width
    assert compute_psnr(fit_image(reduced, size, size), fit_image(image.open(), size, size)) > DEFAULT_MIN_PSNR


def test_the_budget_does_not_change_the_pixels(sdcli, sd1, photo_directory):
    flags = "-m", sd1, "-i", photo_directory / "photo.jpg"
    assert compute_psnr(sdcli.render_image(*flags, "--max-ram", 0.7), sdcli.render_image(*flags)) == float("inf")
