"""Contract tests of `DeviceBackend`, on the simulated GPU and on a real one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sdcli.planning.hardware_probe import MIB, RAM
from sdcli.runtime.device_backends import classify_memory_error, open_device


@pytest.fixture
def gpu(machine):
    if machine.gpus[0].memory_pool == RAM:
        pytest.skip("this GPU has no dedicated memory")
    backend = (machine.driver or open_device)(machine.gpus[0])
    yield backend
    backend.set_memory_limit(1 << 60)
    backend.release_memory()


def test_tensor_round_trips_between_host_and_device(gpu):
    x = torch.randn(5, 3)
    assert torch.equal(gpu.copy_to_host(gpu.copy_to_device(x) * 2), x * 2)


def test_operation_on_mixed_devices_raises(gpu):
    with pytest.raises((RuntimeError, AssertionError)):
        gpu.copy_to_device(torch.ones(3)) + torch.ones(3)


@pytest.mark.parametrize("pinned", [False, True])
def test_fences_order_writes_and_reads_of_a_slot(gpu, pinned):
    slot, sums = gpu.allocate_bytes(16 * MIB), []
    sources = [torch.full((16 * MIB,), value, dtype=torch.uint8) for value in range(4)]
    assert not pinned or all(gpu.pin_memory(source) for source in sources)
    with ThreadPoolExecutor(1) as worker:
        for source in sources:
            gpu.enqueue_wait(worker.submit(gpu.copy_async, slot, source, gpu.record_fence()).result())
            sums.append(slot.sum())
    assert gpu.copy_to_host(torch.stack(sums)).tolist() == [value * 16 * MIB for value in range(4)]


def test_source_can_be_overwritten_after_fence_synchronization(gpu):
    slot, source = gpu.allocate_bytes(MIB), torch.ones(MIB, dtype=torch.uint8)
    gpu.pin_memory(source)
    gpu.synchronize_fence(gpu.copy_async(slot, source, gpu.record_fence()))
    source.zero_()
    assert gpu.copy_to_host(slot).all()


def test_memory_report_tracks_allocation_and_release(gpu):
    gpu.release_memory()
    initial_reserved = gpu.get_memory_report().reserved
    buffer = gpu.allocate_bytes(64 * MIB)
    report = gpu.get_memory_report()
    assert report.reserved >= initial_reserved + 64 * MIB and gpu.get_peak_bytes() >= 64 * MIB
    assert 0 < report.plausible_free_bytes <= report.total - report.reserved
    del buffer
    gpu.release_memory()
    assert gpu.get_memory_report().reserved == initial_reserved


def test_exceeding_the_memory_limit_raises_out_of_memory(gpu):
    gpu.release_memory()
    gpu.set_memory_limit(gpu.get_memory_report().reserved + 32 * MIB)
    with pytest.raises(RuntimeError) as exception_info:
        gpu.allocate_bytes(64 * MIB)
    assert classify_memory_error(exception_info.value) == "gpu"
