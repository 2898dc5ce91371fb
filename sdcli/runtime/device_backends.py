"""The host, CUDA and MPS backends. No other module calls torch's device APIs."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from sdcli.errors import InvalidRequestError
from sdcli.kernels.reference import Kernels, TensorFunction
from sdcli.planning.hardware_probe import Device
from sdcli.runtime.cuda_graphs import CudaGraphRunner
from sdcli.runtime.heap import MMAP_THRESHOLD_BYTES, release_heap
from sdcli.runtime.process_settings import disable_tf32

log = logging.getLogger(__name__)

READER_THREAD_COUNT = 8
HOST_OOM_MESSAGES = ("DefaultCPUAllocator", "bad_alloc", "bad allocation", "MPS backend out")
GPU_OOM_MESSAGES = ("out of memory", "ALLOC_FAILED")

Fence = Any  # an event in a device's command queue


class MemoryReport(NamedTuple):
    free: int
    total: int
    reserved: int

    @property
    def plausible_free_bytes(self) -> int:
        """The free bytes, clamped because drivers report stale and sometimes impossible values."""
        return 0 if self.free > self.total else max(min(self.free, self.total - self.reserved), 0)


class DeviceBackend:
    """The host backend, whose calls are synchronous. GPU backends override the operations that they enqueue."""

    device = torch.device("cpu")

    def allocate_bytes(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def copy_to_device(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def copy_to_host(self, x: Tensor) -> Tensor:
        return x.cpu()

    def get_kernel_class(self) -> type[Kernels]:
        """Return the kernel class for this device, if it is a GPU."""
        return Kernels

    def create_reader_pool(self) -> ThreadPoolExecutor | None:
        """Return a new pool of threads that may read files directly into this device's memory, if it supports that."""
        return None

    def free_reader_workspaces(self) -> None:
        """Free the workspaces of the reader threads. They must have finished on every device."""

    def capture_graph(self, function: TensorFunction) -> TensorFunction:
        return function

    def record_fence(self) -> Fence:
        """Return a fence that passes when the compute enqueued so far has finished."""

    def copy_async(self, target: Tensor, source: Tensor, after: Fence) -> Fence:
        """Start a copy that overlaps compute, once the fence `after` has passed. Any thread may call this."""
        target.copy_(source)

    def enqueue_wait(self, fence: Fence) -> None:
        """Make subsequent compute wait for `fence`."""

    def synchronize_fence(self, fence: Fence) -> None:
        """Block this thread until `fence` has passed."""

    def pin_memory(self, buffer: Tensor) -> bool:
        """Page-lock `buffer` for fast copies until memory is released. Return False if that fails."""
        return False

    def prepare_allocation(self, nbytes: int) -> None:
        """Trim the heap before allocating `nbytes`, if that is too large to reuse the heap's free memory."""
        if nbytes >= MMAP_THRESHOLD_BYTES and self.device.type == "cpu":
            release_heap()

    def set_memory_limit(self, nbytes: int) -> None:
        """Make allocations fail beyond a total of `nbytes`."""

    def get_memory_report(self) -> MemoryReport | None:
        return None

    def release_memory(self) -> None:
        """Return the memory of a finished stage to the system."""
        release_heap()

    def get_peak_bytes(self) -> int:
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        with suppress(OSError, IndexError):  # Linux's getrusage includes the peak of the process that started this one
            return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def reset_peak_bytes(self) -> None:
        """Restart the peak at the current usage. For RAM only Linux can; elsewhere it covers the process's lifetime."""
        with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")  # resets VmHWM; see proc(5)


class CudaBackend(DeviceBackend):
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        # Created once: torch assigns 32 streams round-robin, so a later one could alias the copy stream.
        self.copy_stream, self.capture_stream = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
        self.pinned_buffers: list[Tensor] = []
        disable_tf32()

    def get_kernel_class(self) -> type[Kernels]:
        return _select_cuda_kernels(self.device)

    def create_reader_pool(self) -> ThreadPoolExecutor:
        # A new thread starts on the first GPU, and would open a context there.
        return ThreadPoolExecutor(READER_THREAD_COUNT, "sdcli-read", torch.cuda.set_device, (self.device,))

    def free_reader_workspaces(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()  # each thread that ran a matmul has allocated one

    def capture_graph(self, function: TensorFunction) -> TensorFunction:
        return CudaGraphRunner(function, self.capture_stream)

    def record_fence(self) -> Fence:
        return torch.cuda.current_stream(self.device).record_event()

    def copy_async(self, target: Tensor, source: Tensor, after: Fence) -> Fence:
        torch.cuda.set_device(self.device)  # a new thread starts on the first GPU, and would open a context there
        self.copy_stream.wait_event(after)
        with torch.cuda.stream(self.copy_stream):
            target.copy_(source, non_blocking=True)
        return self.copy_stream.record_event()

    def enqueue_wait(self, fence: Fence) -> None:
        torch.cuda.current_stream(self.device).wait_event(fence)

    def synchronize_fence(self, fence: Fence) -> None:
        fence.synchronize()

    def pin_memory(self, buffer: Tensor) -> bool:
        # In place, because torch's own pinned allocator rounds sizes up to powers of two.
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                with suppress(RuntimeError):  # the next launch reports the failure again, and so clears it
                    torch.ones(1, device=self.device)
                return False
        self.pinned_buffers.append(buffer)
        return True

    def set_memory_limit(self, nbytes: int) -> None:
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0), self.device)

    def get_memory_report(self) -> MemoryReport:
        return MemoryReport(*torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device))

    def release_memory(self) -> None:
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device):  # or the call would open a context on the first GPU
            while self.pinned_buffers:
                torch.cuda.cudart().cudaHostUnregister(self.pinned_buffers[-1].data_ptr())
                self.pinned_buffers.pop()
        torch.cuda.empty_cache()
        super().release_memory()

    def get_peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def reset_peak_bytes(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)


@cache
def _select_cuda_kernels(device: torch.device) -> type[Kernels]:
    """Triton may be absent, or lack the C compiler or the cache directory that it needs. Only a launch detects that."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Kernels
    try:
        from sdcli.kernels.cuda.backend import CudaKernels

        CudaKernels(torch.float16).apply_activation(torch.zeros(1, 16, dtype=torch.float16, device=device), gated=False)
    except Exception as error:
        log.info("continuing without the Triton kernels, which is slower: %s", str(error).partition("\n")[0])
        return Kernels
    return CudaKernels


class MpsBackend(DeviceBackend):
    """Apple's GPU has one queue, which only one thread may use, so a copy is deferred until it is waited for."""

    device = torch.device("mps")

    def copy_async(self, target: Tensor, source: Tensor, after: Fence) -> Fence:
        return target, source

    def enqueue_wait(self, fence: Fence) -> None:
        fence[0].copy_(fence[1])

    def release_memory(self) -> None:
        torch.mps.empty_cache()


def open_device(device: Device) -> DeviceBackend:
    if not device.is_gpu:
        return DeviceBackend()
    if not (torch.backends.mps if device.name == "mps" else torch.cuda).is_available():
        raise InvalidRequestError(
            f"this build of torch cannot use {device.name}; install one that can, or pass --backend cpu"
        )
    return MpsBackend() if device.name == "mps" else CudaBackend(int(device.name.removeprefix("cuda")))


def classify_memory_error(error: BaseException) -> str | None:
    """Return "host" or "gpu" for an out-of-memory `error`, else None. Only CUDA has a specific exception class."""
    message = str(error)
    if isinstance(error, MemoryError) or any(fragment in message for fragment in HOST_OOM_MESSAGES):
        return "host"
    if isinstance(error, torch.OutOfMemoryError) or any(fragment in message for fragment in GPU_OOM_MESSAGES):
        return "gpu"
    return None
