"""Standard streams that are closed, full, or no longer read."""

import errno
import io
import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from sdcli.cli.main import run_command
from tests import tiny

COMMAND = [sys.executable, "-m", "sdcli"]
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and its pipes")


@pytest.fixture(params=["", "1"], ids=["buffered", "unbuffered"])
def buffering(request, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", request.param)


@pytest.fixture
def closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    yield write_descriptor
    os.close(write_descriptor)


@requires_posix
@pytest.mark.parametrize(("model", "status"), [("demo", 0), ("absent", 1)])
def test_closed_stderr_does_not_change_the_exit_status(buffering, closed_pipe, model, status):
    arguments = ["-m", model, "--dry-run", "-v"]
    assert subprocess.run([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=closed_pipe).returncode == status


@requires_posix
@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_closed_stdout_exits_nonzero_without_message(buffering, closed_pipe, flag):
    process = subprocess.run([*COMMAND, flag], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (1, b"")


@requires_posix
def test_stdout_contains_only_json_when_stdin_and_stderr_are_closed():
    shell = ["sh", "-c", 'exec "$@" <&- 2>&-', "sh", *COMMAND, "-m", "demo", "-i", "-", "--json"]
    process = subprocess.run(shell, capture_output=True)
    assert process.returncode == 1 and "empty" in json.loads(process.stdout)["error"]["message"]


class PartialWriteStream(io.BytesIO):
    """Like an unbuffered pipe, it writes only a part of the data."""

    def write(self, data):
        return super().write(data[:100])


class FullDiskStream(io.StringIO):
    def write(self, _):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_image_on_stdout_is_complete_after_partial_writes(sd1, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stream := PartialWriteStream()))
    assert run_command([*map(str, ("-m", sd1, *tiny.QUICK_ARGUMENTS)), "-o", "-"], tiny.make_machine()) == 0
    assert Image.open(io.BytesIO(stream.getvalue())).convert("RGB").size == (64, 64)


def test_batch_finishes_before_a_stdout_error_is_raised(sd1, monkeypatch):
    monkeypatch.setattr(sys, "stdout", FullDiskStream())
    with pytest.raises(OSError, match="No space"):
        run_command([*map(str, ("-m", sd1, *tiny.QUICK_ARGUMENTS)), "-b", "2"], tiny.make_machine())
    assert sorted(os.listdir()) == ["output_0.png", "output_1.png"]
