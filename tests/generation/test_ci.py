"""Presets, comparisons and pipes."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from dev.compare import compute_psnr, load_pixels
from tests import tiny

IDENTICAL_PSNR = float("inf")
SDCLI = [sys.executable, "-m", "sdcli"]


def test_command_line_overrides_a_preset(sdcli, sd1):
    preset = (
        f"model = '{sd1}'\r\nprompt-file = 'absent'\r\nseed = 1\r\ncfg_scale = 3.5\r\nfa = true\r\nbackend = ['cpu']"
    )
    Path("p.toml").write_bytes(preset.encode("utf-8-sig"))
    assert (
        compute_psnr(
            sdcli.render_image("-s", 2, "--preset", "p.toml"),
            sdcli.render_image("-m", sd1, "-s", 2, "--cfg-scale", 3.5),
        )
        == IDENTICAL_PSNR
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("steps = ", "line 1"),
        ("stepz = 1", "did you mean 'steps'"),
        ("steps = 1.5", "an integer"),
        ("prompt = true", "a string or a number"),
        ("[steps]", "a string or a number"),
        ("preset = 'p.toml'", "cannot name another"),
        ("photo-maker = 1", "--photo-maker is not supported"),
        ("a = " + "[" * 5000, "recursion"),
    ],
)
def test_invalid_preset_is_rejected_with_its_file_name(sdcli, text, expected_message):
    Path("p.toml").write_text(f"{text}\n")
    line = sdcli.expect_failure("--preset", "p.toml")
    assert "p.toml" in line and expected_message in line


def test_expect_reports_psnr_and_exits_3_on_a_mismatch(sdcli, sd1):
    reference, flags = sdcli.render_image("-m", sd1), ("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "a.png", "--json")
    assert sdcli.expect_success(*flags, "--expect", reference).json["outputs"][0]["comparison"]["passed"]
    assert not Path("a.diff.png").exists()
    mismatch_outcome = sdcli(*flags, "--expect", reference, "-s", 1)
    measured_psnr = mismatch_outcome.json["outputs"][0]["comparison"]["psnr"]
    assert mismatch_outcome.status == 3 and measured_psnr == pytest.approx(
        compute_psnr(Path("a.png"), reference), abs=0.01
    )
    assert "a.diff.png" in mismatch_outcome.json["error"]["message"] and load_pixels(Path("a.diff.png")).any()
    sdcli.expect_success(*flags, "--expect", reference, "-s", 1, "--min-psnr", measured_psnr - 0.1)
    assert sdcli(*flags, "--expect", reference, "-W", 128, "--min-psnr", 0).status == 3
    Path("j.txt").write_text("a cat\na dog")
    assert sdcli(*flags, "--expect", reference, "--jobs", "j.txt").status == 3


def test_expect_validates_its_reference_first_and_never_replaces_it(sdcli, sd1):
    reference = sdcli.render_image("-m", sd1)
    assert "absent.png" in sdcli.expect_failure("-m", sd1, "--expect", "absent.png")
    assert "--expect" in sdcli.expect_failure("-m", sd1, "--expect", sd1)
    assert "input files" in sdcli.expect_failure("-m", sd1, "--expect", reference, "-o", reference)
    assert "one image" in sdcli.expect_failure("-m", sd1, "--expect", reference, "-b", 2)
    assert "--expect" in sdcli.expect_failure("-m", sd1, "--min-psnr", 30)


def test_images_are_read_from_stdin_and_written_to_stdout(sdcli):
    data = subprocess.run(
        [*SDCLI, "-m", "demo", "--steps", "2", "-p", "a circle", "-o", "-"], capture_output=True, check=True
    ).stdout
    assert data.endswith(b"IEND\xaeB`\x82") and Image.open(io.BytesIO(data)).size == (128, 128) and not os.listdir()
    assert subprocess.run([*SDCLI, "--from-image", "-", "-o", "-"], input=data, capture_output=True).stdout == data
    assert (
        b"a circle"
        in subprocess.run([*SDCLI, "-M", "metadata", "--image", "-"], input=data, capture_output=True).stdout
    )
    assert "one image" in sdcli.expect_failure("-m", "demo", "-o", "-", "-b", 2)
    assert "stdout" in sdcli("-m", "demo", "-o", "-", "--json").json["error"]["message"]
