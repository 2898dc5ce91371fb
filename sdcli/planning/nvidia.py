"""NVIDIA GPU detection, in torch's device order.

The CUDA driver API gives the order, since it honors CUDA_VISIBLE_DEVICES. NVML gives the free memory, because querying
CUDA for it would create a context, which costs time and memory on every GPU. The size of that context is estimated.
"""

import ctypes
import logging
import sys
import uuid
from ctypes import byref, c_int, c_size_t, create_string_buffer
from typing import NamedTuple

log = logging.getLogger(__name__)

CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute
MIN_FP8_COMPUTE_CAPABILITY = (8, 9)


class GpuInfo(NamedTuple):
    name: str
    compute_capability_major: int
    free_bytes: int  # after a CUDA context is created
    has_fp8: bool = False


def estimate_context_bytes(total_bytes: int) -> int:
    """Return the approximate size of a CUDA context on a GPU with `total_bytes` of memory.

    The size grows with the multiprocessor count, which correlates with memory. It is 694 MiB on an 80 GiB H100.
    """
    return (384 << 20) + total_bytes // 256


def load_cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(CUDA_LIBRARY)
    except OSError:
        return None


def list_gpus(torch_cuda_major: int) -> list[GpuInfo]:
    """Return the visible GPUs, or none if the driver is missing or older than CUDA `torch_cuda_major`."""
    cuda, version, count = load_cuda_driver(), c_int(), c_int()
    # Every call returns 0 on success.
    if cuda is None or cuda.cuInit(0) or cuda.cuDriverGetVersion(byref(version)) or cuda.cuDeviceGetCount(byref(count)):
        return []
    if version.value // 1000 < torch_cuda_major:
        log.warning("the NVIDIA driver is too old for this torch, built for CUDA %d; using the CPU", torch_cuda_major)
        return []
    return [_query_gpu(cuda, ordinal) for ordinal in range(count.value)]


def _query_gpu(cuda: ctypes.CDLL, ordinal: int) -> GpuInfo:
    device, major, minor, total_bytes = c_int(), c_int(), c_int(), c_size_t()
    name, uuid_buffer = create_string_buffer(256), create_string_buffer(16)
    cuda.cuDeviceGet(byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(byref(major), COMPUTE_CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    cuda.cuDeviceTotalMem_v2(byref(total_bytes), device)
    cuda.cuDeviceGetUuid(uuid_buffer, device)
    reported_bytes = _query_free_bytes(uuid.UUID(bytes=uuid_buffer.raw))
    # A MIG instance has the UUID of its parent GPU, so NVML can report more memory than the instance has.
    free_bytes = total_bytes.value if reported_bytes is None else min(reported_bytes, total_bytes.value)
    return GpuInfo(
        name=name.value.decode(errors="replace"),
        compute_capability_major=major.value,
        free_bytes=max(free_bytes - estimate_context_bytes(total_bytes.value), 0),
        has_fp8=(major.value, minor.value) >= MIN_FP8_COMPUTE_CAPABILITY,
    )


def _query_free_bytes(gpu_uuid: uuid.UUID) -> int | None:
    """Return the free memory of the GPU `gpu_uuid` according to NVML, or None if NVML is unavailable."""
    try:
        import pynvml  # takes 25 ms, so it is imported only after a GPU has been detected
    except ImportError:  # possible when running from a checkout
        log.info("nvidia-ml-py is not installed, so the plan assumes that all GPU memory is free")
        return None
    try:
        pynvml.nvmlInit()
        memory_info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid}"))
    except pynvml.NVMLError:
        return None
    return memory_info.free if memory_info.free <= memory_info.total else 0  # an invalid report counts as 0
