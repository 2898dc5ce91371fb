"""Checks each output path of a run against its input files and its other outputs."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sdcli.errors import InvalidRequestError
from sdcli.generation.input_validation import list_frame_files
from sdcli.media.output_files import STDOUT, check_writable
from sdcli.options.groups import Request
from sdcli.options.table import FLAGS, get_flag_value

STDIN = "-"
COMMAND_LINE = 0  # instead of the line number of a job
OUTPUT_FIELDS = ("output", "preview_path")
# `--image` is not read by a mode that writes, and the search directories only contribute the files that are found.
INPUT_FIELDS = frozenset(
    field
    for field, flag in FLAGS.items()
    if flag.takes_path and flag.metavar != "DIR" and field not in (*OUTPUT_FIELDS, "image")
)

FileId = tuple[int, int] | str  # device and inode, or the real path on a file system without inode numbers


class Reader(NamedTuple):
    description: str  # such as "--init-img photo.png"
    line_number: int
    is_shared: bool = False  # another job reads the same file


class PathGuard:
    """Add all inputs before the first output."""

    def __init__(self) -> None:
        self.readers: dict[FileId, Reader] = {}
        self.input_ids: dict[str | Path, FileId | None] = {}
        self.writers: dict[str, int] = {}  # line numbers by real path
        self.tested_directories: set[Path] = set()
        self.real_directories: dict[str, str] = {}

    def add_request_inputs(self, request: Request, line_number: int = COMMAND_LINE) -> None:
        """Register the files that the flags of `request` name."""
        for description, name in _list_named_inputs(request):
            self.add_input(name, description, line_number)

    def add_model_inputs(self, paths: Iterable[Path], line_number: int = COMMAND_LINE) -> None:
        for path in paths:
            self.add_input(path, f"the model file {path}", line_number)

    def add_input(self, name: str | Path, description: str, line_number: int) -> None:
        """Register the file called `name`. `-` is the file that stdin is redirected from."""
        if name not in self.input_ids:  # every job names the inputs of the command line again
            self.input_ids[name] = self._identify_input(str(name))
        if (file_id := self.input_ids[name]) is None:
            return
        reader = self.readers.setdefault(file_id, Reader(description, line_number))
        if reader.line_number != line_number and not reader.is_shared:
            self.readers[file_id] = reader._replace(is_shared=True)

    def add_output(self, path: Path, flag: str, line_number: int = COMMAND_LINE, may_replace: bool = False) -> None:
        """Raise unless `flag` can write `path`. `may_replace` allows replacing an input of the same job only."""
        if str(path) == STDOUT:
            return
        real_path = self._resolve_path(str(path))
        if (writer_line := self.writers.get(real_path)) is not None:
            owner = "another output of this run" if writer_line == line_number else f"the output of line {writer_line}"
            raise InvalidRequestError(f"{flag} {path} is already {owner}; choose another name")
        if reader := self.readers.get(self._identify_file(real_path)):
            if reader.is_shared or reader.line_number not in (line_number, COMMAND_LINE):
                users = "several jobs" if reader.is_shared else f"line {reader.line_number}"
                raise InvalidRequestError(
                    f"{flag} {path} is an input of {users} ({reader.description}); choose another name"
                )
            if not may_replace:
                remedy = "choose another name" + (", or add --overwrite-input" if flag == "-o" else "")
                raise InvalidRequestError(
                    f"{flag} {path} is one of this run's input files ({reader.description}); {remedy}"
                )
        check_writable(path, self.tested_directories)
        self.writers[real_path] = line_number

    def _identify_input(self, name: str) -> FileId | None:
        with suppress(OSError, ValueError):  # a missing input is reported when it is read
            if name != STDIN:
                return self._identify_file(self._resolve_path(name))
            if stat.S_ISREG((status := os.fstat(0)).st_mode):
                return status.st_dev, status.st_ino
        return None

    @staticmethod
    def _identify_file(real_path: str) -> FileId:
        """Inode numbers also identify hard links, and other letter cases on a case-insensitive file system."""
        with suppress(OSError):
            if (status := os.stat(real_path)).st_ino:
                return status.st_dev, status.st_ino
        return real_path

    def _resolve_path(self, name: str) -> str:
        """Return the real path of `name`, which need not exist. Each directory is resolved once."""
        directory, base_name = os.path.split(name)
        if directory not in self.real_directories:
            self.real_directories[directory] = os.path.realpath(directory)
        real_path = os.path.join(self.real_directories[directory], base_name)
        if os.path.islink(real_path):
            real_path = os.path.realpath(real_path)
        return real_path.lower() if sys.platform in ("win32", "darwin") else real_path


def _list_named_inputs(request: Request) -> Iterator[tuple[str, str | Path]]:
    """Yield a description and a name for each input file of `request`."""
    for field in sorted(request.specified_fields & INPUT_FIELDS):
        value = get_flag_value(request, field)
        for name in value if isinstance(value, tuple) else (value,):
            yield f"{FLAGS[field].name} {name}", name
    if directory := request.video.control_video:
        for frame_path in list_frame_files(directory):
            yield f"a frame of --control-video {directory}", frame_path
