"""Files that another process changes during a run, and the restrictions of other file systems."""

import errno
import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sdcli import atomic_write
from sdcli.atomic_write import write_atomically
from sdcli.checkpoints import hashes
from sdcli.conversion import writer
from sdcli.errors import SdcliError
from sdcli.generation import path_guard
from sdcli.media import output_files
from sdcli.media.output_files import check_writable
from sdcli.networks.unet.model import UNet
from sdcli.runtime import weight_streaming
from tests import tiny


def inject_fault(monkeypatch, owner, name, fault, call_number=1):
    original, calls = getattr(owner, name), itertools.count(1)

    def call_with_fault(*arguments, **options):
        if next(calls) == call_number:
            fault()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call_with_fault)


def make_failing_function(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.fixture
def model(sd1):
    path = tiny.write_modified_copy(sd1, Path("../model.safetensors"), lambda _: None)
    os.utime(path, (0, 0))
    return path


@pytest.mark.parametrize("flags", [(), ("--params-backend", "disk"), ("-M", "convert", "--threads", 1)], ids=str)
@pytest.mark.parametrize("change", ["replaced", "overwritten", "deleted"])
def test_model_file_change_during_a_run_fails_the_run(sdcli, sd1, model, monkeypatch, flags, change):
    other = tiny.write_modified_copy(
        sd1, Path("../other.safetensors"), lambda tensors: [x.mul_(0.5) for x in tensors.values()]
    )
    changes = {
        "replaced": lambda: other.replace(model),
        "overwritten": lambda: model.write_bytes(other.read_bytes()),
        "deleted": model.unlink,
    }
    inject_fault(
        monkeypatch,
        *((writer.TensorWriter, "append_values") if "convert" in flags else (UNet, "__call__")),
        changes[change],
    )
    assert model.name in sdcli.expect_failure("-m", model, *tiny.QUICK_ARGUMENTS, *flags)


@pytest.mark.parametrize("flags", [(), ("--disable-prefetch",)], ids=str)
def test_transient_read_error_fails_only_one_job(sdcli, sd1, monkeypatch, flags):
    def raise_error():
        raise SdcliError("simulated read error")

    streamed = ("-m", sd1, "--params-backend", "diffusion=disk", "--prediction", "eps", *flags)
    segment_indices, enter_segment = [], weight_streaming.WeightStream._activate_segment
    monkeypatch.setattr(
        weight_streaming.WeightStream,
        "_activate_segment",
        lambda stream, segment_index: segment_indices.append(segment_index) or enter_segment(stream, segment_index),
    )
    expected = sdcli.render_image(*streamed)
    inject_fault(
        monkeypatch, weight_streaming, "read_segment", raise_error, call_number=max(segment_indices) + 2
    )  # the first segment of the second step
    Path("jobs.txt").write_text("a dog\na cat")
    outcome = sdcli(*streamed, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.txt", "-o", "%d.png")
    assert outcome.status == 1 and not Path("0.png").exists()
    assert Path("1.png").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("existing_contents", [[], [b"earlier"]])
@pytest.mark.parametrize(("name", "call_number"), [("fsync", 1), ("link", 1), ("link", 2), ("replace", 1), ("link", 3)])
def test_concurrent_writes_to_the_default_name_keep_both_images(monkeypatch, existing_contents, name, call_number):
    """The second write is injected before each system call of the first."""
    path, pending = Path("output.png"), [b"second"]
    for data in existing_contents:
        path.write_bytes(data)
    inject_fault(monkeypatch, os, name, lambda: write_atomically(path, pending.pop(), keep_existing=True), call_number)
    write_atomically(path, b"first", keep_existing=True)
    contents = [file_path.read_bytes() for file_path in Path().iterdir()]
    assert path.exists() and sorted(contents + pending) == [*existing_contents, b"first", b"second"]


def test_write_atomically_works_without_link_and_chmod(monkeypatch):
    monkeypatch.setattr(os, "link", make_failing_function(errno.EPERM))
    monkeypatch.setattr(os, "chmod", make_failing_function(errno.EPERM))
    for data in (b"1", b"2", b"3"):
        write_atomically(Path("a.png"), data, keep_existing=True)
    assert {file_path.name: file_path.read_bytes() for file_path in Path().iterdir()} == {
        "a.1.png": b"1",
        "a.2.png": b"2",
        "a.png": b"3",
    }


def test_unwritable_cache_directory_does_not_fail_generation(sdcli, sd1, monkeypatch):
    monkeypatch.setattr(hashes, "MAX_SYNCHRONOUS_BYTES", 0)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(sd1))  # under a file, not even root can create a directory
    assert [sdcli.render_image("-m", sd1)] == list(Path().iterdir())


@pytest.fixture
def windows(monkeypatch):
    for module in (atomic_write, output_files, path_guard):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(time, "sleep", lambda _: None)


def test_write_atomically_retries_a_locked_file_on_windows(windows, monkeypatch):
    inject_fault(monkeypatch, os, "replace", make_failing_function(errno.EACCES))
    write_atomically(Path("a.png"), b"first", keep_existing=False)
    monkeypatch.setattr(os, "replace", make_failing_function(errno.EACCES))
    for keep_existing in (False, True):
        with pytest.raises(SdcliError, match="cannot write"):
            write_atomically(Path("a.png"), b"second", keep_existing)
    assert [file_path.read_bytes() for file_path in Path().iterdir()] == [b"first"]


@pytest.mark.parametrize("name", ["12:30.png", "why?.png", "NUL.png", "aux/a.png", "new/a|b.png"])
def test_reserved_windows_names_are_rejected_before_loading(windows, sdcli, name):
    assert "Windows" in sdcli.expect_failure("-m", "absent", "-o", name)
    check_writable(Path("console.png").absolute())
    check_writable(Path("../a.nul.png"))


def test_output_names_are_case_insensitive_on_windows(windows, sdcli, sd1):
    Path("jobs.jsonl").write_text('{"output": "Cat.png"}\n{"output": "cat.png"}')
    assert "already the output of line 1" in sdcli("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.jsonl").err
