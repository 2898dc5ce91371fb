"""Writes a command's results to stdout: lines of text, JSON or an image."""

import json
import sys
from typing import Any, TextIO

from sdcli.errors import InvalidRequestError, OutputError


class ResultPrinter:
    def __init__(self, as_json: bool, warnings: list[str]) -> None:
        self.as_json, self.warnings = as_json, warnings
        self.report: dict[str, Any] = {}  # printed at the end, with any error, unless stdout has other content
        self.is_stdout_reserved = False
        self.uses_json_lines = False
        self.stdout_error: OSError | None = None  # as after `| head -1`; the images are still generated

    def print_line(self, line: str) -> None:
        if not self.as_json:
            self._write_line(line, sys.stderr if self.is_stdout_reserved else sys.stdout)

    def print_totals(self, saved_count: int, expected_count: int, skipped_count: int = 0) -> None:
        skipped = f", {skipped_count} already there" if skipped_count else ""
        self.print_line(f"{saved_count}/{expected_count} images saved{skipped}")

    def print_json(self, value: object, sort_keys: bool = False) -> None:
        self.is_stdout_reserved = True
        indent = None if self.uses_json_lines else 2
        self._write_line(json.dumps(value, indent=indent, sort_keys=sort_keys, allow_nan=False), sys.stdout)

    def reserve_for_image(self) -> None:
        if self.as_json:
            raise InvalidRequestError("-o - and --json both write to stdout; name a file")
        if sys.stdout is None or sys.stdout.isatty():
            raise InvalidRequestError("-o -: stdout is a terminal, or closed; redirect it, or name a file")
        self.is_stdout_reserved = True

    def write_image(self, data: bytes) -> None:
        try:
            remaining = memoryview(data)
            while remaining:  # an unbuffered stream may write only a part and report no error
                remaining = remaining[sys.stdout.buffer.write(remaining) :]
            sys.stdout.buffer.flush()
        except OSError as error:
            raise OutputError(f"cannot write the image to stdout: {error.strerror}") from error

    def flush_report(self) -> None:
        """Print the JSON report, if there is one, and raise any earlier error of stdout."""
        if self.as_json and self.report and not self.is_stdout_reserved:
            self.print_json(self.report)
        if self.stdout_error:
            raise self.stdout_error

    def _write_line(self, text: str, stream: TextIO) -> None:
        try:
            print(f"{text}\n", end="", file=stream, flush=True)  # in one write, because workers share the stream
        except OSError as error:
            if stream is sys.stdout:
                self.stdout_error = error
