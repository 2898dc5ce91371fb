"""Builds output paths from the `-o` template, and checks that they are writable."""

import logging
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from sdcli.atomic_write import probe_directory
from sdcli.errors import InvalidRequestError, OutputError

log = logging.getLogger(__name__)

DEFAULT_OUTPUT, STDOUT = "output.png", "-"
IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jpe": "JPEG", ".webp": "WEBP"}
VIDEO_EXTENSIONS = (".avi", ".webm")
INVALID_FILE_NAMES = ("", ".", "..", *IMAGE_FORMATS)
MAX_NAME_BYTES = 255
# %03d, or %d and %3d at the end of a word. This excludes URL escapes, as in `My%20docs`, and names like `50%done`.
INDEX_PATTERN = re.compile(r"%%|%0\d{1,2}d|%[1-9]?d(?![^\W_])")
WINDOWS_INVALID_NAME = re.compile(r'[<>:"|?*\x00-\x1f]|^(con|prn|aux|nul|com[1-9]|lpt[1-9]) *(\.|$)', re.IGNORECASE)


def has_index_pattern(name: str) -> bool:
    """Return whether `name` contains a placeholder for an index, such as `%03d`."""
    return any(match != "%%" for match in INDEX_PATTERN.findall(name))


def build_output_paths(template: str, count: int, first_index: int) -> list[Path]:
    """Return the paths of `count` images, numbered from `first_index`, for the `-o` value `template`."""
    if template == STDOUT:
        if count > 1:
            raise InvalidRequestError("-o -: stdout takes one image; pass a file name for a batch")
        return [Path(STDOUT)]
    stem, extension = os.path.splitext(template)
    if os.path.basename(template) in INVALID_FILE_NAMES or (os.path.exists(template) and not os.path.isfile(template)):
        raise InvalidRequestError(f"-o: '{template}' is not a file name; pass one such as {DEFAULT_OUTPUT}")
    if extension.lower() in VIDEO_EXTENSIONS:
        log.warning("an image cannot be saved as %s; saving it as PNG", extension)
    if not extension or extension.lower() in VIDEO_EXTENSIONS:
        extension = ".png"
    elif extension.lower() not in IMAGE_FORMATS:
        raise InvalidRequestError(f"-o: cannot write {extension} files; use the extension .png, .jpg or .webp")

    is_pattern = has_index_pattern(stem)

    def format_stem(index: int) -> str:
        if is_pattern:
            return INDEX_PATTERN.sub(lambda match: "%" if match[0] == "%%" else match[0] % index, stem)
        return stem if count == 1 else f"{stem}_{index}"

    return [Path(format_stem(index) + extension) for index in range(first_index, first_index + count)]


def get_difference_path(path: Path) -> Path:
    """Return the path of the difference image that `--expect` writes for the output `path`."""
    return Path(DEFAULT_OUTPUT if str(path) == STDOUT else path).with_suffix(".diff.png")


def check_writable(path: Path, verified_directories: set[Path] | None = None) -> None:
    """Raise OutputError unless `path` is writable.

    A directory in `verified_directories` is not probed again; any other is added to that set once it is probed.
    """
    if str(path) == STDOUT:
        return
    verified_directories = set() if verified_directories is None else verified_directories
    relative_parts = path.parts[1:] if path.anchor else path.parts
    if sys.platform == "win32" and any(map(WINDOWS_INVALID_NAME.search, relative_parts)):
        raise OutputError(f"cannot write {path}: the name is invalid on Windows; choose another -o")
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise OutputError(f"cannot write {path}: it is not a regular file; choose another -o")
            if not os.access(path, os.W_OK):
                raise OutputError(f"cannot write {path}: it is read-only; choose another -o")
        if any(len(os.fsencode(name)) > MAX_NAME_BYTES for name in path.parts) and not path.parent.exists():
            raise OutputError(f"cannot write {path}: a name exceeds {MAX_NAME_BYTES} bytes; choose another -o")
        directory = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
        if directory not in verified_directories:
            probe_directory(Path(os.path.realpath(directory)))
            verified_directories.add(directory)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}; choose another -o") from error
