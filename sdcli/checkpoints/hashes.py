"""File hashes: the SHA-256 prefixes that sharing sites read, and a fast digest that detects changed weights."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sdcli.checkpoints.files import SIGNATURE_BYTES, is_safetensors
from sdcli.checkpoints.tensors import TensorRef

MODEL_HASH_DIGITS, ADAPTER_HASH_DIGITS = 10, 12
MAX_SYNCHRONOUS_BYTES = 64 << 20  # a file up to this size is hashed in full before generation
CHUNK_BYTES = 16 << 20
SAMPLE_BYTES = 1024


class CacheEntry:
    """A short text in the user's cache directory. The cache is optional, so errors are ignored."""

    def __init__(self, section: str, key: str) -> None:
        self.section, self.key = section, key

    @cached_property
    def path(self) -> Path | None:
        """The file that stores the text, or None if the user has no home directory."""
        from platformdirs import user_cache_path  # imported on first use, to keep it out of start-up

        try:
            cache_directory = user_cache_path("sdcli", appauthor=False)
        except RuntimeError:
            return None
        if not cache_directory.is_absolute():  # older versions of platformdirs return an unexpanded `~`
            return None
        return cache_directory / self.section / hashlib.sha256(os.fsencode(self.key)).hexdigest()

    def read_text(self) -> str:
        """Return the stored text, or an empty string if there is none."""
        try:
            return self.path.read_text("ascii") if self.path else ""
        except (OSError, ValueError):
            return ""

    def write_text(self, text: str) -> None:
        if self.path:
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.write_text(text, "ascii")


class FileHash:
    """A hash of `digits` hexadecimal digits. A large file's hash is cached until its size or timestamps change."""

    def __init__(self, path: Path, digits: int, variant: int | str, compute_digest: Callable[[], str]) -> None:
        file_stat = path.stat()
        self.digits, self.compute_digest = digits, compute_digest
        self.is_large = file_stat.st_size > MAX_SYNCHRONOUS_BYTES
        key = file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns, digits, variant
        self.cache_entry = CacheEntry("hashes", f"{path.resolve()} {key}")
        cached = self.cache_entry.read_text() if self.is_large else ""
        self.value = cached if len(cached) == digits else None
        self.is_started = False

    def compute_value(self) -> str:
        """Return the hash, reading the file unless it is already known."""
        if self.value is None:
            self.value = self.compute_digest()[: self.digits]
            if self.is_large:
                self.cache_entry.write_text(self.value)
        return self.value

    def start_computing(self) -> None:
        """Set `value` now for a small file, and in a low-priority thread for a large one."""
        if not self.is_large:
            self.compute_value()
        elif self.value is None and not self.is_started:
            self.is_started = True
            threading.Thread(target=self._compute_in_background, daemon=True).start()

    def _compute_in_background(self) -> None:
        if sys.platform == "linux":  # elsewhere the priority belongs to the whole process
            with suppress(OSError):
                os.nice(15)
        with suppress(OSError):
            self.compute_value()


def make_model_hash(path: Path, digits: int = MODEL_HASH_DIGITS, offset: int = 0) -> FileHash:
    """Return the first `digits` digits of the SHA-256 of `path` from byte `offset` on."""
    return FileHash(path, digits, offset, lambda: compute_sha256(path, offset))


def make_lora_hash(path: Path) -> FileHash:
    """Return A1111's LoRA hash, which omits a safetensors header so that editing metadata does not change it."""
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    offset = 8 + int.from_bytes(signature[:8], "little") if is_safetensors(signature) else 0
    return make_model_hash(path, ADAPTER_HASH_DIGITS, offset)


def compute_content_digest(path: Path, tensors: Collection[TensorRef]) -> str:
    """Return a digest of the file at `path`, which stores `tensors`, that is fast enough to wait for.

    A large file is represented by its header and by a sample from the middle of each tensor.
    """
    if not tensors or path.stat().st_size <= MAX_SYNCHRONOUS_BYTES:
        return make_model_hash(path).compute_value()
    return FileHash(path, MODEL_HASH_DIGITS, "sampled", lambda: _hash_samples(path, tensors)).compute_value()


def compute_sha256(path: Path, offset: int = 0) -> str:
    # Large chunks, because a background thread must reacquire the GIL after each.
    digest, chunk = hashlib.sha256(), memoryview(bytearray(min(CHUNK_BYTES, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while byte_count := file.readinto(chunk):
            digest.update(chunk[:byte_count])
    return digest.hexdigest()


def _hash_samples(path: Path, tensors: Collection[TensorRef]) -> str:
    spans = sorted({(tensor.offset, tensor.span_bytes) for tensor in tensors})
    digest = hashlib.sha256(str(path.stat().st_size).encode())
    with path.open("rb", buffering=0) as file:
        digest.update(file.read(min(spans[0][0], CHUNK_BYTES)))
        for offset, byte_count in spans:
            sample_bytes = min(byte_count, SAMPLE_BYTES)
            file.seek(offset + (byte_count - sample_bytes) // 2)
            digest.update(file.read(sample_bytes))
    return digest.hexdigest()
