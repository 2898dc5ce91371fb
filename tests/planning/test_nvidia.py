"""GPU detection, with fake CUDA and NVML shared libraries. The real nvidia-ml-py calls the fake NVML."""

import sys
import uuid

import pynvml
import pytest

from sdcli.planning import nvidia
from tests.tiny import GIB

GPU_UUIDS = [uuid.UUID(int=7), uuid.UUID(int=3)]  # CUDA's order differs from NVML's
CONTEXT_BYTES = 448 << 20
SUCCESS = 0


def set_output(pointer, value):
    pointer._obj.value = value
    return SUCCESS


class FakeCudaLibrary:
    def cuInit(self, flags):
        return SUCCESS

    def cuDriverGetVersion(self, version):
        return set_output(version, 12080)

    def cuDeviceGetCount(self, count):
        return set_output(count, 2)

    def cuDeviceGet(self, device, ordinal):
        return set_output(device, ordinal)

    def cuDeviceGetName(self, name, length, device):
        name.value = b"gpu %d" % device.value

    def cuDeviceGetAttribute(self, value, attribute, device):
        return set_output(value, 7 + device.value)

    def cuDeviceTotalMem_v2(self, total_bytes, device):
        return set_output(total_bytes, 16 * GIB)

    def cuDeviceGetUuid(self, uuid_buffer, device):
        uuid_buffer.raw = GPU_UUIDS[device.value].bytes


class FakeNvmlLibrary:
    def __init__(self):
        self.init_status = SUCCESS
        self.free_bytes = {GPU_UUIDS[0]: 5 * GIB, GPU_UUIDS[1]: 20 * GIB}
        self.selected_uuid = None

    def nvmlInitWithFlags(self, flags):
        return self.init_status

    def nvmlDeviceGetHandleByUUID(self, name, handle):
        assert name.value.startswith(b"GPU-")
        self.selected_uuid = uuid.UUID(name.value.decode().removeprefix("GPU-"))
        return SUCCESS

    def nvmlDeviceGetMemoryInfo(self, handle, memory_info):
        memory_info._obj.total = 24 * GIB
        memory_info._obj.free = self.free_bytes[self.selected_uuid]
        return SUCCESS


@pytest.fixture
def nvml(monkeypatch):
    library = FakeNvmlLibrary()
    monkeypatch.setattr(nvidia, "load_cuda_driver", FakeCudaLibrary)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(pynvml, "_nvmlLib_refcount", 0)
    return library


def test_gpus_are_matched_by_uuid(nvml):
    assert nvidia.list_gpus(12) == [
        ("gpu 0", 7, 5 * GIB - CONTEXT_BYTES, False),
        ("gpu 1", 8, 16 * GIB - CONTEXT_BYTES, False),
    ]


def test_driver_older_than_torch_is_ignored(nvml, caplog):
    assert nvidia.list_gpus(13) == []
    assert "too old" in caplog.text


def test_free_memory_above_total_counts_as_zero(nvml):
    nvml.free_bytes[GPU_UUIDS[0]] = 2**64 - 1
    assert nvidia.list_gpus(12)[0].free_bytes == 0


def test_nvml_error_falls_back_to_total_memory(nvml):
    nvml.init_status = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert nvidia.list_gpus(12)[0].free_bytes == 16 * GIB - CONTEXT_BYTES


def test_missing_bindings_fall_back_to_total_memory(nvml, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvidia.list_gpus(12)[0].free_bytes == 16 * GIB - CONTEXT_BYTES


def test_missing_driver_reports_no_gpus_without_importing_bindings(monkeypatch):
    monkeypatch.setattr(nvidia, "load_cuda_driver", lambda: None)
    monkeypatch.delitem(sys.modules, "pynvml")
    assert nvidia.list_gpus(12) == []
    assert "pynvml" not in sys.modules
