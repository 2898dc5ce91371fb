"""Keeps freed memory for reuse. By default glibc returns each large tensor to the kernel, which zeroes it again."""

import ctypes
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MMAP_THRESHOLD_BYTES = 32 << 20  # glibc's limit; larger blocks are few, and would fragment the heap

_glibc = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def keep_heap() -> None:
    """Make malloc serve blocks up to `MMAP_THRESHOLD_BYTES` from the heap, and keep them when they are freed."""
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        _glibc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def release_heap() -> None:
    """Return the heap's free pages to the system."""
    if _glibc:
        _glibc.malloc_trim(0)
