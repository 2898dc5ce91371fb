"""Tab completion in real interactive shells."""

import fcntl
import os
import pty
import select
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from dev import generated

SCRIPT_DIRECTORY = generated.ROOT / "completions"
SHELLS = {
    "bash": (["--norc", "-i"], f"source {SCRIPT_DIRECTORY}/sdcli.bash"),
    "zsh": (["-f", "-i"], f"fpath=({SCRIPT_DIRECTORY} $fpath); autoload compinit; compinit -u -D"),
    "fish": (["--no-config", "-i"], f"source {SCRIPT_DIRECTORY}/sdcli.fish"),
}
EXPECTED_COMPLETIONS = {
    "sdcli --sampling-m": "--sampling-method",
    "sdcli --scheduler ka": "karras",
    "sdcli -m my": "my model.safetensors",
    "sd-cli -s 1 --from-image my": "my image.png",
    "sdcli -m de": "demo",
    "sdcli --backend cp": "cpu",
    "sdcli --params-backend di": "disk",
}


def set_controlling_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def test_generated_files_are_current():
    for path, text in generated.generate_files().items():
        assert path.read_text("utf-8") == text, "run python -m dev.generated"


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_flags_and_values(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    for name in ("my model.safetensors", "my image.png", "my notes.md"):
        Path(name).touch()
    # A stub that logs its last argument, and forwards --list-devices to the real command.
    log_path, bin_directory = tmp_path / "log", tmp_path / "bin"
    bin_directory.mkdir()
    list_devices_line = f'[ "$1" = --list-devices ] && exec {sys.executable} -m sdcli "$1"'
    for name in ("sdcli", "sd-cli"):
        (bin_directory / name).write_text(
            f'#!/bin/sh\n{list_devices_line}\nfor last; do :; done; echo "$last" >> {log_path}\n'
        )
        (bin_directory / name).chmod(0o755)
    log_path.touch()
    options, setup = SHELLS[shell]
    environment = os.environ | {"PATH": f"{bin_directory}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    master_fd, slave_fd = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    process = subprocess.Popen(
        [shell, *options], env=environment, start_new_session=True, preexec_fn=set_controlling_terminal, **streams
    )
    terminal_output = b""
    try:
        for expected_line_count, keys in enumerate(
            [f"{setup}; sdcli ready", *(f"{partial_command}\t" for partial_command in EXPECTED_COMPLETIONS)], start=1
        ):
            os.write(master_fd, f"{keys}\r".encode())
            deadline = time.monotonic() + 15
            while len(log_path.read_text().splitlines()) < expected_line_count:
                assert time.monotonic() < deadline, terminal_output.decode(errors="replace")[-1500:]
                if select.select([master_fd], [], [], 0.02)[0]:
                    terminal_output += os.read(master_fd, 65536)
    finally:
        process.kill()
        process.wait()
        os.close(master_fd)
        os.close(slave_fd)
    assert log_path.read_text().splitlines() == ["ready", *EXPECTED_COMPLETIONS.values()]
