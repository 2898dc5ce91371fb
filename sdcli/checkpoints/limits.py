"""Reads headers and JSON within the limits of docs/limits.md, regardless of the lengths that a file declares."""

import json
import os
from typing import Any, BinaryIO

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_TENSORS, MAX_RANK, MAX_NAME_CHARACTERS = 100_000, 8, 1000
MAX_DEPTH = 64


class LimitError(ValueError):
    """The input may be valid, but exceeds a limit that no real file reaches."""


def check_limit(max_count: int, count: int, unit: str) -> int:
    """Return `count`, or raise a LimitError that names `unit` if it exceeds `max_count`."""
    if count > max_count:
        raise LimitError(f"it has more than {max_count:,} {unit}")
    return count


class HeaderStream:
    """Reads a file from its start, and validates each length before allocating memory for it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.position = file, file.seek(0, os.SEEK_END), file.seek(0)

    def _advance_position(self, byte_count: int) -> None:
        self.position += byte_count
        if self.position > self.size:
            raise EOFError
        check_limit(MAX_HEADER_BYTES, self.position, "bytes of header")

    def read(self, byte_count: int) -> bytes:
        self._advance_position(byte_count)
        return self.file.read(byte_count)

    def skip(self, byte_count: int) -> None:
        self._advance_position(byte_count)
        self.file.seek(byte_count, os.SEEK_CUR)

    def readline(self) -> bytes:
        line = self.file.readline(MAX_HEADER_BYTES)
        self._advance_position(len(line))
        return line


def _parse_integer(digits: str) -> float:
    """Parse an integer longer than 64 bits as a float, because it would raise OverflowError in float arithmetic."""
    return int(digits) if len(digits) <= len(str(1 << 64)) else float(digits)


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Parse `text`. Raises ValueError if it is invalid or nested deeper than `MAX_DEPTH`, so callers may recurse."""
    try:
        value = json.loads(text, parse_int=_parse_integer, **options)
        containers: list[Any] = [[value]]
        for _ in range(MAX_DEPTH + 1):
            members = (
                member
                for container in containers
                for member in (container.values() if type(container) is dict else container)
            )
            if not (containers := [member for member in members if type(member) in (dict, list)]):
                return value
    except RecursionError:
        pass
    raise LimitError(f"it has more than {MAX_DEPTH} levels of nesting")
