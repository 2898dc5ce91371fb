"""No output replaces a file that the command reads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from dev import synth
from dev.compare import compute_psnr
from sdcli.generation.path_guard import INPUT_FIELDS
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.options.table import FLAGS
from tests.families.wan.common import VIDEO_ARGUMENTS
from tests.families.wan.conftest import wan  # noqa: F401
from tests.generation.common import DEMO_ARGUMENTS, parse_records, write_demo_copy, write_jobs
from tests.input_images import write_test_image


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(sdcli, *arguments):
    """Return the error line of a command that must leave every file intact."""
    files = read_files()
    line = sdcli.expect_failure(*arguments)
    assert read_files() == files
    return line


def test_every_file_flag_is_an_input_or_an_output():
    file_fields = {field for field, flag in FLAGS.items() if flag.takes_path and flag.metavar != "DIR"}
    assert file_fields - INPUT_FIELDS == {"output", "preview_path", "image"}


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("-i a.png -o a.png", "--init-img"),
        ("-i a.png -o a", "--init-img"),
        ("-i a.png -o missing/../a.png", "--init-img"),
        ("-i a.png -o symlink.png", "--init-img"),
        ("-i symlink.png -o a.png", "--init-img"),
        ("-i a.png -o hardlink.png", "--init-img"),
        ("-i a_1.png -b 3 -o a.png", "--init-img"),
        ("-i a_1.png -b 3 -o a_%d.png", "--init-img"),
        ("-i a_1.png --mask a.png -o a.png", "--mask"),
        ("--from-image a.png -o a.png", "--from-image"),
        ("--expect a.png -o a.png", "--expect"),
        ("--prompt-file prompt.png -o prompt.png", "--prompt-file"),
    ],
)
def test_replacing_an_input_needs_overwrite_input(sdcli, arguments, flag):
    sdcli.expect_success(*DEMO_ARGUMENTS, "-p", "a red circle", "-o", "a.png")
    write_test_image("a_1.png", 64, 64)
    Path("prompt.png").write_text("a square")
    Path("symlink.png").symlink_to("a.png")
    os.link("a.png", "hardlink.png")
    command = (*DEMO_ARGUMENTS, "-p", "a red circle", *arguments.split())
    line = assert_rejected(sdcli, *command)
    assert flag in line and "--overwrite-input" in line
    expected = sdcli.expect_success(*command, "-o", "../expected/%d.png", "--json").json["outputs"]
    outputs = sdcli.expect_success(*command, "--overwrite-input", "--json").json["outputs"]
    for output, reference in zip(outputs, expected, strict=True):
        assert compute_psnr(Path(os.path.realpath(output["path"])), Path(reference["path"])) == float("inf")


def test_overwritten_reference_is_compared_before_it_is_replaced(sdcli):
    write_test_image("a.png", 64, 64)
    assert sdcli(*DEMO_ARGUMENTS, "--expect", "a.png", "-o", "a.png", "--overwrite-input").status == 3


def test_default_output_renames_an_input_instead_of_replacing_it(sdcli):
    write_test_image("output.png", 64, 64)
    original = Path("output.png").read_bytes()
    sdcli.expect_success(*DEMO_ARGUMENTS, "-i", "output.png")
    assert Path("output.1.png").read_bytes() == original


@pytest.mark.parametrize(
    "arguments",
    [
        "-i a.png --preview proj --preview-path a.png --overwrite-input",
        "-b 3 -o b.png --preview proj --preview-path b_2.png",
        "-i b.diff.png --expect a.png -o b.png --overwrite-input",
    ],
)
def test_previews_and_difference_images_never_replace_another_file_of_the_run(sdcli, arguments):
    write_test_image("a.png", 64, 64).save("b.diff.png")
    assert "choose another name" in assert_rejected(sdcli, *DEMO_ARGUMENTS, *arguments.split())


def test_redirected_stdin_is_an_input():
    write_test_image("a.png", 64, 64)
    original = Path("a.png").read_bytes()
    with open("a.png", "rb") as stdin:
        command = [sys.executable, "-m", "sdcli", *map(str, DEMO_ARGUMENTS), "-i", "-", "-o", "a.png"]
        process = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert process.returncode == 1 and "--overwrite-input" in process.stderr
    assert Path("a.png").read_bytes() == original


def test_upscaling_and_conversion_in_place_need_overwrite_input(sdcli):
    save_file(synth.make_random_weights(EsrganConfig(1, 8, 4)), "x4.safetensors")
    write_test_image("a.png", 16, 16)
    write_demo_copy("model.safetensors")
    for command, path in (
        ("-M upscale --upscale-model x4.safetensors -i a.png -o a.png", Path("a.png")),
        ("-M convert -m model.safetensors --type f32 -o model.safetensors", Path("model.safetensors")),
    ):
        original_size = path.stat().st_size
        assert "--overwrite-input" in assert_rejected(sdcli, *command.split())
        sdcli.expect_success(*command.split(), "--overwrite-input")
        assert path.stat().st_size > 1.5 * original_size


@pytest.mark.parametrize(
    "neighbor",
    [
        '{"init-img": "my photo.png"}',
        '{"init-img": "my photo.png", "stesp": 3}',
        '{"init-img": "my photo.png", "steps": 0}',
        '{"init-img": "my photo.png", "model": "demo"}',
        '{"init-imgg": "my photo.png"}',
        '{"init-img": "my\\u0020photo.png" "seed": 1}',
        "{'init-img': 'my photo.png'}",
        "{init-img: my photo.png}",
        '{"ref-image": ["other.png", "my photo.png"], "seed": }',
    ],
)
@pytest.mark.parametrize("writer_line", [1, 2])
def test_job_never_replaces_the_input_of_another_even_a_malformed_one(sdcli, neighbor, writer_line):
    write_test_image("my photo.png", 64, 64)
    original = Path("my photo.png").read_bytes()
    lines = [neighbor]
    lines.insert(writer_line - 1, {"output": "my photo.png"})
    outcome = sdcli(*DEMO_ARGUMENTS, "--jobs", write_jobs("j.jsonl", *lines), "--overwrite-input", "--json")
    assert f"an input of line {3 - writer_line}" in parse_records(outcome)[writer_line - 1]["error"]["message"]
    assert outcome.status == 1 and Path("my photo.png").read_bytes() == original


def test_job_replaces_its_own_input_only_with_overwrite_input(sdcli):
    write_test_image("a.png", 64, 64)
    original = Path("a.png").read_bytes()
    command = (*DEMO_ARGUMENTS, "--jobs", write_jobs("j.jsonl", {"init-img": "a.png", "output": "a.png"}))
    assert sdcli(*command).status == 1 and Path("a.png").read_bytes() == original
    sdcli.expect_success(*command, "--overwrite-input")
    assert Path("a.png").read_bytes() != original


def test_preview_is_checked_against_every_job(sdcli):
    write_test_image("preview.png", 64, 64)
    jobs = write_jobs("j.jsonl", {"prompt": "a"}, {"init-img": "preview.png"})
    assert "line 2" in assert_rejected(sdcli, *DEMO_ARGUMENTS, "--jobs", jobs, "--preview", "proj")
    jobs = write_jobs("j.jsonl", {"output": "a.png"}, {"output": "p.png"})
    outcome = sdcli(*DEMO_ARGUMENTS, "--jobs", jobs, "--preview", "proj", "--preview-path", "p.png", "--json")
    assert ["error" in record for record in parse_records(outcome)] == [False, True]


def test_video_frames_never_replace_inputs_or_each_other(sdcli, wan):  # noqa: F811
    Path("frames").mkdir()
    write_test_image("frames/003.png", 64, 32)
    command = (*VIDEO_ARGUMENTS, "-m", wan("vace")[1])
    line = assert_rejected(sdcli, *command, "--control-video", "frames", "-o", "frames/%03d.png")
    assert "--control-video" in line
    original = Path("frames/003.png").read_bytes()
    jobs = (
        {"output": "frames/%03d.png"},
        {"init-img": "frames/003.png", "output": "b/%d.png"},
        {"output": "b/%01d.png"},
    )
    outcome = sdcli(*command, "--jobs", write_jobs("j.jsonl", *jobs), "--json")
    first, second, third = parse_records(outcome)
    assert "an input of line 2" in first["error"]["message"] and "error" not in second
    assert "the output of line 2" in third["error"]["message"] and Path("frames/003.png").read_bytes() == original
