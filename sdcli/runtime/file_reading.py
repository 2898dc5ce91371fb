"""Reading tensor bytes from files into host or GPU memory.

Files are not memory-mapped: if a mapped file is truncated, SIGBUS terminates the process without an error message.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor

from sdcli.checkpoints.file_fingerprint import check_unchanged
from sdcli.checkpoints.tensors import TensorRef
from sdcli.errors import ModelLoadError
from sdcli.planning.placement import READ_CHUNK_BYTES

HOST = torch.device("cpu")
_thread_local = threading.local()
_read_pool = ThreadPoolExecutor(4)


def read_bytes(ref: TensorRef, start: int, out: Tensor) -> Tensor:
    """Fill and return `out` with the bytes of `ref` from offset `start`.

    A large read into host memory uses several threads, because one thread is slower than a fast disk.
    """
    if out.device != HOST or len(out) <= READ_CHUNK_BYTES:
        return _read_range(ref, start, out)
    chunks = out.split(READ_CHUNK_BYTES)
    futures = [
        _read_pool.submit(_read_range, ref, start + index * READ_CHUNK_BYTES, chunk)
        for index, chunk in enumerate(chunks)
    ]
    wait(futures)  # so that no thread is still writing to `out` when an error is raised
    for future in futures:
        future.result()
    return out


def _read_range(ref: TensorRef, start: int, out: Tensor) -> Tensor:
    """Fill `out` on the calling thread. GPU memory is filled through a thread-local pinned buffer."""
    try:
        with ref.file.open("rb") as file:
            file.seek(ref.offset + start)
            if out.device == HOST:
                byte_count = file.readinto(out.numpy().data)
            else:
                if not hasattr(_thread_local, "staging_buffer"):
                    _thread_local.staging_buffer = torch.empty(READ_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
                byte_count = 0
                for chunk in out.split(READ_CHUNK_BYTES):
                    byte_count += file.readinto(_thread_local.staging_buffer[: len(chunk)].numpy().data)
                    chunk.copy_(_thread_local.staging_buffer[: len(chunk)])
            if byte_count != len(out):
                raise ModelLoadError(
                    f"{ref.file} became shorter while it was being read: expected {len(out)} bytes, got {byte_count}"
                )
            check_unchanged(ref.file, file, ref.fingerprint)
    except OSError as error:
        raise ModelLoadError(f"cannot read {ref.file}: {error.strerror}") from error
    return out
