"""APIs that Windows and macOS lack, or that use other units there."""

import os
import platform
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sdcli.planning import hardware_probe
from sdcli.runtime import device_backends
from tests.faults.process import run_with_faults

if sys.platform != "linux":
    pytest.skip("other platforms are only simulated on Linux", allow_module_level=True)

POSIX_ONLY_NAMES = "sched_getaffinity posix_fadvise nice fork getuid pread O_TMPFILE O_NONBLOCK fchmod"


def remove_posix_apis():
    for name in POSIX_ONLY_NAMES.split():
        delattr(os, name)
    del signal.SIGHUP, signal.SIGPIPE
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "termios")))
    for name, module in list(sys.modules.items()):
        if name.startswith("sdcli.") and getattr(module, "sys", None) is sys:
            module.sys = WindowsSysProxy()
    psutil.Process.memory_info = lambda _: SimpleNamespace(peak_wset=12345, rss=12345)


class WindowsSysProxy:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def test_conversion_and_generation_work_without_posix_apis():
    windows_fault = "sdcli.__main__._prepare_streams", 1, remove_posix_apis
    assert run_with_faults(("-M", "convert", "-m", "demo", "--type", "q8_0"), windows_fault)[0] == 0
    status, out, err = run_with_faults(("-m", "output.gguf", "--steps", 1, "--json"), windows_fault)
    assert status == 0 and '"ram": 12345' in out, err


@pytest.mark.parametrize(("system", "unit"), [("darwin", 1), ("linux", 1024)])
def test_peak_bytes_fall_back_to_getrusage(monkeypatch, system, unit):
    import resource

    monkeypatch.setattr(device_backends, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(device_backends, "Path", lambda _: Path("absent" if system == "darwin" else os.devnull))
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=7))
    assert device_backends.DeviceBackend().get_peak_bytes() == 7 * unit


def test_apple_gpu_uses_the_ram_pool(monkeypatch):
    monkeypatch.setattr(hardware_probe, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert [(device.name, device.memory_pool) for device in hardware_probe.probe_machine().devices] == [
        ("mps", "ram"),
        ("cpu", "ram"),
    ]


@pytest.mark.parametrize("physical_core_count", [None, 64])
def test_core_count_is_limited_by_cpu_affinity(monkeypatch, physical_core_count):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical_core_count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(hardware_probe.cgroups, "iter_cpu_quotas", tuple)
    assert hardware_probe.count_usable_cores() == 3


@pytest.mark.parametrize("message", ["std::bad_alloc", "bad allocation"])
def test_bad_alloc_message_of_each_compiler_is_a_host_memory_error(message):
    assert device_backends.classify_memory_error(RuntimeError(message)) == "host"
