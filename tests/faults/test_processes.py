"""Signals and full disks. No existing file is lost, no partial file looks complete, and the exit status is right."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import save_file

from dev import synth
from sdcli.networks.esrgan.config import EsrganConfig
from tests.families.wan.common import VIDEO_ARGUMENTS as QUICK_VIDEO
from tests.families.wan.conftest import wan  # noqa: F401
from tests.faults.process import close_terminal, limit_file_size, run_with_faults, send_signals

if sys.platform == "win32":
    pytest.skip("these signals and limits are POSIX's", allow_module_level=True)

DEMO = ("-m", "demo", "-p", "a red circle", "--steps", 2)
READ_FUNCTION, STEP_FUNCTION = "sdcli.runtime.tensor_reading.read_bytes", "sdcli.networks.unet.model.UNet.__call__"
FAULT_POINTS = [
    ("render", "sdcli.generation.service.plan_generation", 1),
    ("render", READ_FUNCTION, 3),
    ("render", STEP_FUNCTION, 2),
    ("render", "sdcli.engine.generation_engine.convert_to_images", 1),
    ("render", "os.fsync", 1),
    ("streamed", READ_FUNCTION, 200),
    ("preview", "os.fsync", 1),
    ("video", "sdcli.engine.generation_engine.convert_to_images", 1),
    ("video", "os.replace", 1),
    ("upscale", "sdcli.networks.esrgan.model.Esrgan.__call__", 1),
    ("upscale", "os.fsync", 1),
    ("convert", "sdcli.conversion.writer.TensorWriter.append_values", 20),
    ("convert", "os.fsync", 1),
]
EXISTING_FILES = dict.fromkeys(("a.png", "a.mp4", "a.gguf", "preview.png"), b"earlier")


def read_files(pattern="*"):
    return {path.name: path.read_bytes() for path in Path().glob(pattern)}


@pytest.fixture
def command(request):
    """A function from a name to the arguments of a command whose outputs already exist."""

    def prepare_upscale():
        save_file(synth.make_random_weights(EsrganConfig(1, 8, 4)), "../x4.safetensors")
        Image.effect_noise((32, 32), 50).save("../in.png")
        return "-M", "upscale", "--upscale-model", "../x4.safetensors", "-i", "../in.png", "-o", "a.png"

    for name, data in EXISTING_FILES.items():
        Path(name).write_bytes(data)
    commands = {
        "render": lambda: (*DEMO, "-o", "a.png"),
        "streamed": lambda: (*DEMO, "--params-backend", "disk", "-o", "a.png"),
        "preview": lambda: (*DEMO, "--preview", "vae", "-o", "a.png"),
        "video": lambda: (*QUICK_VIDEO, "-m", request.getfixturevalue("wan")("t2v")[1], "-o", "a.mp4"),
        "upscale": prepare_upscale,
        "convert": lambda: ("-M", "convert", "-m", "demo", "--type", "q8_0", "-o", "a.gguf"),
    }
    return lambda name: commands[name]()


@pytest.mark.parametrize(("name", "function_path", "call_number"), FAULT_POINTS)
def test_sigint_and_sigkill_preserve_existing_files_at_each_stage(command, name, function_path, call_number):
    status, out, err = run_with_faults(
        (*command(name), "--json"), (function_path, call_number, partial(send_signals, signal.SIGINT))
    )
    assert (status, json.loads(out)["error"]["message"]) == (130, "interrupted") and "Traceback" not in err
    assert read_files() == EXISTING_FILES
    status, out, _ = run_with_faults(command(name), (function_path, call_number, partial(send_signals, signal.SIGKILL)))
    assert (status, out) == (-signal.SIGKILL, "") and read_files("[!.]*") == EXISTING_FILES


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_signal_removes_temporary_files_and_lists_outputs(signal_number):
    send_signal = partial(send_signals, signal_number)
    status, out, _ = run_with_faults(
        (*DEMO, "-b", 3, "-o", "a.png", "--json"), ("os.fsync", 2, send_signal), ("os.unlink", 4, send_signal)
    )
    assert status == 128 + signal_number
    assert [output["path"] for output in json.loads(out)["outputs"]] == os.listdir() == ["a_0.png"]


def test_resume_completes_a_killed_job_file(sdcli):
    Path("../jobs.txt").write_text("a circle\na square\na triangle\n")
    jobs = (*DEMO, "--jobs", "../jobs.txt", "-o", "%d.png", "--resume")
    assert run_with_faults(jobs, ("os.replace", 2, partial(send_signals, signal.SIGKILL)))[0] == -signal.SIGKILL
    assert list(read_files("[!.]*")) == ["0.png"]
    assert "2/2 images saved, 1 already there" in sdcli.expect_success(*jobs).out


@pytest.mark.parametrize(
    ("function_path", "call_number"), [("os.link", 1), ("os.link", 2), ("os.replace", 1), ("os.link", 3)]
)
def test_sigkill_while_renaming_an_existing_output_preserves_it(function_path, call_number):
    Path("output.png").write_bytes(b"earlier")
    assert (
        run_with_faults(DEMO, (function_path, call_number, partial(send_signals, signal.SIGKILL)))[0] == -signal.SIGKILL
    )
    contents = list(read_files("[!.]*").values())
    assert b"earlier" in contents and all(data == b"earlier" or data[-8:-4] == b"IEND" for data in contents)


def test_temporary_file_of_a_killed_conversion_is_rejected_and_reported(sdcli, command):
    run_with_faults(
        command("convert"),
        ("sdcli.conversion.writer.TensorWriter.append_values", 20, partial(send_signals, signal.SIGKILL)),
    )
    [temporary_name] = read_files(".*")
    assert "not a model file" in sdcli.expect_failure("-m", temporary_name)
    assert temporary_name in sdcli.expect_success(*command("convert")).err


@pytest.mark.parametrize("name", ["render", "preview", "video", "upscale", "convert"])
def test_partial_write_fails_and_preserves_existing_files(command, name):
    function_path = "sdcli.conversion.writer.TensorWriter.append_values" if name == "convert" else "shutil.copymode"
    status, out, err = run_with_faults(
        (*command(name), "--log-level", "error"), (function_path, 1, partial(limit_file_size, 100))
    )
    assert (status, out, len(err.splitlines())) == (1, "", 1) and "cannot write" in err
    assert read_files() == EXISTING_FILES


def test_closed_terminal_does_not_fail_generation():
    assert run_with_faults(DEMO, (STEP_FUNCTION, 2, close_terminal))[0] == 0 and list(read_files()) == ["output.png"]


SUPPRESSING_IMPORT_SCRIPT = """
import signal, sys
from sdcli.__main__ import main
from sdcli.cli import main as app
from sdcli.cli.signal_handlers import guard_torch_import

def dispatch_command(*_):
    with guard_torch_import():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            pass
    print("continued")

app._dispatch_command = dispatch_command
main()
"""


@pytest.mark.parametrize(("prefix", "outcome"), [("", (143, "")), ("trap '' TERM;", (0, "continued\n"))])
def test_signal_is_deferred_during_torch_import_unless_ignored(prefix, outcome):
    shell = ["sh", "-c", f'{prefix} exec "$@"', "sh", sys.executable, "-c", SUPPRESSING_IMPORT_SCRIPT, "--version"]
    process = subprocess.run(shell, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == outcome
