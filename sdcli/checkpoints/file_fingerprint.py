"""Detects a file that changed after its header was read. Weights are read by path, up to hours later."""

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sdcli.errors import ModelLoadError


class FileFingerprint(NamedTuple):
    """The inode is excluded because network file systems renumber it."""

    size: int
    mtime_ns: int


def read_fingerprint(file: BinaryIO) -> FileFingerprint:
    file_stat = os.fstat(file.fileno())
    return FileFingerprint(file_stat.st_size, file_stat.st_mtime_ns)


def check_unchanged(path: Path, file: BinaryIO, expected: FileFingerprint | None) -> None:
    if expected is not None and read_fingerprint(file) != expected:
        raise ModelLoadError(f"{path} has changed since the command started; run it again")
