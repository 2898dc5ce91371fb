"""Writes files atomically: data goes to a temporary file, which gets the target's name only when it is complete."""

import itertools
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sdcli.errors import OutputError

log = logging.getLogger(__name__)

TEMPORARY_NAME_FORMAT = ".sdcli-{}.tmp"
RENAME_RETRY_DELAYS = (0.1, 0.2, 0.4, 0.8, 1.6)  # in seconds


@contextmanager
def open_atomically(path: Path, keep_existing: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` if the body succeeds, and is deleted otherwise.

    With `keep_existing`, a file at `path` is renamed to the first unused `STEM.N.SUFFIX` instead of being replaced.
    """
    target_path = Path(os.path.realpath(path))  # replaces a symlink's target, not the symlink
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with _create_temporary_path(target_path.parent) as temporary_path:
            with temporary_path.open("xb") as file:
                with suppress(OSError):  # the target may not exist, and some file systems have no permission bits
                    shutil.copymode(target_path, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_existing:
                _rename_with_backup(temporary_path, target_path)
            else:
                _rename_with_retries(temporary_path, target_path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def write_atomically(path: Path, data: bytes, keep_existing: bool) -> None:
    """Write `data` to `path` with `open_atomically`."""
    with open_atomically(path, keep_existing) as file:
        file.write(data)


def probe_directory(directory: Path) -> None:
    """Create and delete a file in `directory`, or in its nearest existing ancestor. Raise OSError if that fails."""
    with _create_temporary_path(_find_existing_ancestor(directory)) as probe_path:
        probe_path.touch(exist_ok=False)


def get_free_disk_bytes(path: Path) -> int:
    """Return the free space of the file system that a file at `path` would be written to."""
    return shutil.disk_usage(_find_existing_ancestor(Path(os.path.realpath(path)).parent)).free


def list_temporary_files(path: Path) -> list[Path]:
    """Return the temporary files of interrupted or running writes in the directory of `path`."""
    return sorted(Path(os.path.realpath(path)).parent.glob(TEMPORARY_NAME_FORMAT.format("*")))


def _find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` if it exists, or else its nearest ancestor that does."""
    return next(ancestor for ancestor in (directory, *directory.parents) if ancestor.exists())


@contextmanager
def _create_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield a random path in `directory`, and delete any file at that path on exit."""
    path = directory / TEMPORARY_NAME_FORMAT.format(secrets.token_hex(8))
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def _rename_with_retries(source_path: Path, target_path: Path) -> None:
    """Rename a file. On Windows, retry while a viewer or a virus scanner has either file open, which is brief."""
    for delay in RENAME_RETRY_DELAYS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(source_path, target_path)
        time.sleep(delay)
    os.replace(source_path, target_path)


def _try_reserve_path(path: Path, source_path: Path) -> bool:
    """Create `path` as a hard link to `source_path`, or as an empty file. Return False if `path` exists.

    Creation is exclusive, so only one of several concurrent processes succeeds.
    """
    try:
        try:
            os.link(source_path, path)
        except OSError:  # FAT and some network file systems have no hard links
            path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _rename_with_backup(source_path: Path, target_path: Path) -> None:
    """Give `source_path` the name `target_path`, after renaming any existing file to a numbered backup.

    No file is lost if other processes write the same target concurrently, or if this one is killed at any point.
    """
    stem, suffix = target_path.stem, target_path.suffix
    backup_paths = (target_path.with_name(f"{stem}.{index}{suffix}") for index in itertools.count(1))
    while not _try_reserve_path(target_path, source_path):
        backup_path = next(path for path in backup_paths if _try_reserve_path(path, source_path))
        try:
            _rename_with_retries(target_path, backup_path)
        except OSError as error:
            backup_path.unlink()
            if not isinstance(error, FileNotFoundError):  # which means that another process has just renamed it
                raise
        else:
            log.info("renamed the existing %s to %s", target_path.name, backup_path.name)
    if source_path.stat().st_nlink == 1:  # an empty file reserves `target_path`, not a hard link
        _rename_with_retries(source_path, target_path)
