import errno
import hashlib
import html
import os
import re
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from dev.compare import compute_psnr
from sdcli import __version__
from sdcli.media.output_files import build_output_paths
from tests import tiny

PROMPT = "café <猫> & 🐈\nsecond line"


@pytest.mark.parametrize(
    ("template", "count", "first_index", "expected_names"),
    [
        ("a.png", 1, 0, "a.png"),
        ("a.JPG", 2, 0, "a_0.JPG a_1.JPG"),
        ("a", 2, 5, "a_5.png a_6.png"),
        ("a.avi", 1, 0, "a.png"),
        ("a_%03d.png", 1, 7, "a_007.png"),
        ("%d/100%%_%02d.webp", 2, 0, "0/100%_00.webp 1/100%_01.webp"),
        ("My%20docs/a.png", 1, 0, "My%20docs/a.png"),
        ("My%20docs/my%20dog%02d.png", 2, 0, "My%20docs/my%20dog00.png My%20docs/my%20dog01.png"),
        ("50%done/%d0%bf.png", 2, 0, "50%done/%d0%bf_0.png 50%done/%d0%bf_1.png"),
        ("%d_a%03db.png", 1, 4, "4_a004b.png"),
        ("100%%.png", 1, 0, "100%%.png"),
    ],
)
def test_output_template_expands_to_paths(template, count, first_index, expected_names):
    assert build_output_paths(template, count, first_index) == [Path(name) for name in expected_names.split()]


def test_png_embeds_parameters_unless_disabled(sdcli, sd1):
    with Image.open(sdcli.render_image("-m", sd1, "-p", PROMPT, "-n", "blurry")) as image:
        parameters = re.sub(r"File hashes: model=\w{10}, Generation hash: \w{16}", "HASHES", image.text["parameters"])
        assert parameters == (
            f"{PROMPT}\nNegative prompt: blurry\nSteps: 2, CFG scale: 7.000000, Eta: 1.000000, Seed: 42, Size: 64x64, "
            f"Model hash: {hashlib.sha256(sd1.read_bytes()).hexdigest()[:10]}, Model: sd1.safetensors, RNG: cuda, "
            f"Sampler: euler_a discrete, Clip skip: 1, Prediction: eps, HASHES, Version: sdcli {__version__}"
        )
    with Image.open(sdcli.render_image("-m", sd1, "--disable-image-metadata")) as image:
        assert not image.text


def test_jpeg_and_webp_match_png_pixels_and_parameters(sdcli):
    for name in ("a.png", "a.jpg", "a.webp"):
        sdcli.expect_success("-m", "demo", "--steps", 4, "-p", PROMPT, "-o", name)
    with Image.open("a.png") as png, Image.open("a.jpg") as jpeg, Image.open("a.webp") as webp:
        text = png.text["parameters"]
        assert (jpeg.format, webp.format) == ("JPEG", "WEBP")
        for image in (jpeg, webp):
            assert compute_psnr(image, png) > 25
            comment = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
            assert comment == b"UNICODE\0" + text.encode("utf-16-be")
        assert jpeg.info["comment"] == f"parameters\0{text}\0".encode()
        assert html.unescape(re.search("<sdcpp:parameters>([^<]*)", webp.info["xmp"].decode())[1]) == text


def test_default_output_keeps_existing_file_and_explicit_output_replaces_it(sdcli, sd1):
    Path("output.png").write_text("first")
    Path("output.1.png").write_text("taken")
    sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS)
    assert (Path("output.1.png").read_text(), Path("output.2.png").read_text()) == ("taken", "first")
    sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "output.png")
    assert len(list(Path().iterdir())) == 3


def test_missing_output_directories_are_created(sdcli, sd1):
    sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "new/directory/a.png")
    assert Path("new/directory/a.png").is_file()


@pytest.mark.parametrize(
    "output", ["file/a.png", "directory", "directory/", "a.mp4", "", "new/..", ".png", "x" * 300, "new/" + "x" * 300]
)
def test_an_unusable_output_fails_before_the_model_is_opened(sdcli, output):
    Path("file").touch()
    Path("directory").mkdir()
    assert "absent" not in sdcli.expect_failure("-m", "absent", "-o", output)


def test_an_input_is_never_overwritten(sdcli, sd1):
    Path("link.png").symlink_to(sd1)
    assert "input files" in sdcli.expect_failure("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "link.png")


def test_full_disk_preserves_existing_file(sdcli, sd1, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("a.png").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space left" in sdcli.expect_failure("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "a.png")
    assert Path("a.png").read_text() == "old"
