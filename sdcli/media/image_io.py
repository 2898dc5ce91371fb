"""Reads input images with their orientation and color profile applied.

Pillow is imported inside the functions that decode, so that `-M metadata` starts without it.
"""

from __future__ import annotations

import hashlib
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, BinaryIO

from sdcli.errors import InvalidMediaError, SdcliError
from sdcli.media.header import ImageHeader, Size

if TYPE_CHECKING:
    from PIL import Image

MAX_BYTES, READ_BYTES = 1 << 30, 1 << 20


@contextmanager
def open_image_file(name: str, piped_data: bytes | None = None) -> Iterator[BinaryIO]:
    """Yield a seekable file for the path `name`, or for stdin if it is `-`.

    `piped_data` is the content of a pipe that has already been read. Errors in the body are prefixed with `name`.
    """
    try:
        if piped_data:
            yield io.BytesIO(piped_data)
            return
        if name == "-" and sys.stdin is None:
            raise InvalidMediaError("stdin is closed")
        with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
            yield file if name != "-" and file.seekable() else io.BytesIO(_read_stream(file))
    except OSError as error:
        raise InvalidMediaError(f"{name}: {error.strerror or error}") from error
    except SdcliError as error:
        raise error.add_prefix(f"{name}: ") from error


def _read_stream(file: BinaryIO) -> bytes:
    """Return the rest of `file`. It is read in blocks, because one read would allocate its whole limit in advance."""
    buffer = io.BytesIO()
    while buffer.write(file.read(READ_BYTES)):
        _check_file_size(buffer.tell())
    return buffer.getvalue()


def _check_file_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InvalidMediaError(f"the file is too large; the limit is {MAX_BYTES >> 20} MiB")


@dataclass(frozen=True)
class InputImage:
    """A file with a valid image header. It stores no pixels, because a job file may name thousands."""

    digest: str
    flag: str = field(compare=False)
    name: str = field(compare=False)
    header: ImageHeader = field(compare=False)
    piped_data: bytes | None = field(default=None, compare=False, repr=False)  # a pipe cannot be read again
    min_size: Size | None = None  # the largest size that it is resized to; None decodes every pixel

    @property
    def width(self) -> int:
        return self.header.size[0]

    @property
    def height(self) -> int:
        return self.header.size[1]

    @property
    def peak_bytes(self) -> int:
        """The memory for `open` and for resizing its result to `min_size`."""
        return self.header.estimate_peak_bytes(self.min_size)

    def limit_size(self, *sizes: Size) -> InputImage:
        """Allow a large image to be decoded at a reduced size that still oversamples each of `sizes`."""
        return replace(self, min_size=(max(width for width, _ in sizes), max(height for _, height in sizes)))

    def open(self, background: str | None = "white", is_data: bool = False) -> Image.Image:
        """Decode to 8-bit RGB over the color `background`. With None, an image that has transparency is RGBA.

        `is_data` is for masks and control images, whose levels a PNG's gAMA, cHRM and cICP must not change.
        """
        from sdcli.media.image_decoding import decode_image

        with self.open_file() as file:
            return decode_image(file, self.header, self.min_size, background, is_data)

    @contextmanager
    def open_file(self) -> Iterator[BinaryIO]:
        with _open_flag_file(self.flag, self.name, self.piped_data) as file:
            if not self.piped_data and _compute_digest(file) != self.digest:
                raise InvalidMediaError("the file has changed since the command started")
            yield file


def read_image(flag: str, name: str) -> InputImage:
    """Hash the file and parse its header. `name` is a path, a FIFO or `-` for stdin."""
    from sdcli.media.image_decoding import read_header

    with _open_flag_file(flag, name) as file:
        if not file.read(1):
            raise InvalidMediaError("the file is empty")
        piped_data = file.getvalue() if isinstance(file, io.BytesIO) else None
        return InputImage(_compute_digest(file), flag, name, read_header(file), piped_data)


@contextmanager
def _open_flag_file(flag: str, name: str, piped_data: bytes | None = None) -> Iterator[BinaryIO]:
    """Call `open_image_file`, and prefix its errors with `flag`."""
    try:
        with open_image_file(name, piped_data) as file:
            yield file
    except SdcliError as error:
        raise error.add_prefix(f"{flag} ") from error


def _compute_digest(file: BinaryIO) -> str:
    """Return the first 10 hex digits of the SHA-256 of `file`.

    hashlib.file_digest would make a BytesIO copy its buffer, and would not stop on an endless device.
    """
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(READ_BYTES):
        digest.update(block)
        _check_file_size(file.tell())
    file.seek(0)
    return digest.hexdigest()[:10]
