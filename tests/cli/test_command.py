import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sdcli.options.table import FIELDS
from sdcli.options.unsupported import UNSUPPORTED_FLAGS
from sdcli.options.weights import ModelArgs
from tests import tiny

SMOKE_IMAGE_PATH = Path(__file__).parents[2] / ".ci/smoke.png"
IMPORT_CHECK_SCRIPT = """
import sys
from sdcli.cli.main import run_command
run_command(sys.argv[1:])
sys.exit(" ".join({"torch", "numpy", "huggingface_hub", "pydantic"} & sys.modules.keys()) or 0)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["--list-devices"],
        ["-m", "demo", "--dry-run"],
        ["-m", "absent"],
        ["-M", "inspect", "-m", "demo"],
        ["-M", "metadata", "--image", str(SMOKE_IMAGE_PATH)],
    ],
    ids=str,
)
def test_planning_commands_do_not_import_slow_libraries(arguments):
    process = subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", ["sdcli", "sd-cli"])
def test_installed_commands_render_on_an_ascii_console(name):
    command = [Path(sys.executable).with_name(name), "-m", "demo", "-p", "猫", "--steps", "2", "-o", "кот.png"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 0, process.stderr
    assert Path("кот.png").exists()


def test_help_lists_every_flag(sdcli):
    assert set(FIELDS) <= set(re.findall(r"-[\w-]+", sdcli.expect_success("--steps", "junk", "-h").out))


def test_every_sd_cli_flag_is_supported_or_listed_as_unsupported(shared):
    with (shared / "spec/sd-cli-flags.tsv").open() as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    names = {name for row in rows for cell in row[:2] for name in cell.split() if name.startswith("-")}
    assert len(names) > 169
    assert names - {"-h", "--help"} <= FIELDS.keys() | UNSUPPORTED_FLAGS
    assert not FIELDS.keys() & UNSUPPORTED_FLAGS


def test_value_may_start_with_a_dash_and_last_occurrence_takes_precedence():
    request = tiny.build_request(["-p", "--help", "-s", "1", "--seed", "-1", "-n", "--json"])
    assert (request.prompts.prompt, request.image.seed, request.run.json) == ("--help", -1, False)
    assert tiny.build_request(["--prompt-file", "a", "-p", "b"]).prompts.prompt_file is None
    assert tiny.build_request(["-p", "b", "--prompt-file", "a"]).prompts.prompt_file == Path("a")


@pytest.mark.parametrize(
    "arguments",
    [
        "--steps 2O",
        "--steps 0",
        "--steps 7.9",
        "--cfg-scale nan",
        "--seed many",
        "-W 100000",
        "-b 0",
        "--sampling-method uni_pc",
        "--rng std_default",
        "--clip-skip 50",
        "--backend cuda7",
        "--backend wheel=cpu",
        "--photo-maker a",
        "--no-such-flag",
        "stray",
        "-pcat",
        "-vp cat",
        "--photo-maker",
        "--steps",
    ],
)
def test_error_message_names_the_invalid_flag(sdcli, arguments):
    message = sdcli.expect_failure("-m", "demo", *arguments.split())
    assert arguments.split()[0].lstrip("-") in message.replace("width", "W")


def test_error_message_names_the_flag_with_a_missing_value(sdcli):
    """Older scripts pass --auto-fit without a value, because it was a boolean flag."""
    assert "--auto-fit needs a value (on|off), but --max-vram" in sdcli.expect_failure("--auto-fit", "--max-vram", 8)
    assert "'cat' is not a flag" in sdcli.expect_failure("-p", "a", "cat")


@pytest.mark.parametrize(
    "flag", ["--chroma-disable-dit-mask", "--chroma-enable-t5-mask", "--chroma-t5-mask-pad", "--qwen-image-zero-cond-t"]
)
def test_removed_flag_suggests_a_valid_replacement(sdcli, flag):
    replacement = sdcli.expect_failure(flag).partition("; use ")[2].replace("=N", "=1")
    assert tiny.build_request(replacement.split()).models.model_args != ModelArgs()


def test_results_go_to_stdout_and_progress_to_stderr(sdcli, sd1):
    result = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-o", "a.png")
    assert result.out == "save result image 0 to 'a.png' (success)\n1/1 images saved\n"
    assert re.search(r"\| 2/2 - [\d.]+(it/s|s/it)$", result.err, re.MULTILINE)
    assert "\x1b" not in result.err


def test_terminal_progress_bar_shows_remaining_time(sdcli, sd1, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"sampling.*1/2.*\d\d:\d\d", sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS).err)


def test_json_flag_reports_outputs_and_errors(sdcli, sd1):
    report = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "--json").json
    assert report["outputs"] == [{"path": "output.png", "seed": 42, "width": 64, "height": 64}]
    assert report["seconds"].keys() == {"load", "encode", "sample", "decode", "total"}
    assert report["plan"]["family"] == "sd1" and report["peak_bytes"]["ram"] > 0 and report["warnings"] == []
    for arguments in (["-m", "absent"], ["--steps", "x"], ["--no-such-flag"]):
        result = sdcli(*arguments, "--json")
        assert result.status == 1 and list(result.json["error"]) == ["message"]


def test_failed_batch_reports_completed_outputs(sdcli, sd1, monkeypatch):
    fsync_stubs = iter([lambda: None, lambda: os.close(-1)])
    monkeypatch.setattr(os, "fsync", lambda _: next(fsync_stubs)())
    result = sdcli("-m", sd1, *tiny.QUICK_ARGUMENTS, "-b", 2, "-o", "a.png", "--json")
    assert result.status == 1 and "a_1.png" in result.json["error"]["message"]
    assert [output["path"] for output in result.json["outputs"]] == os.listdir() == ["a_0.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), (">/dev/full", 1)])
def test_unwritable_stdout_prints_no_traceback(redirection, status):
    process = subprocess.run(
        f"{sys.executable} -m sdcli --version --json {redirection}", shell=True, capture_output=True
    )
    assert process.returncode == status and len(process.stderr.splitlines()) == status


def test_control_characters_in_error_messages_are_escaped(sdcli):
    assert r"\x1b[2J\n[bold]" in sdcli.expect_failure("-m", "\x1b[2J\n[bold]")


def test_verbose_shows_the_traceback(sdcli):
    assert "Traceback" in sdcli("-m", "absent", "-v").err
