"""Reads user-supplied text files: prompts, presets and jobs."""

import sys
from collections.abc import Iterator
from pathlib import Path

from sdcli.errors import InvalidRequestError, SdcliError
from sdcli.options.table import RawArguments, convert_mapping, parse_request

MAX_PRESET_CHARACTERS = 1_000_000


def read_text(error_prefix: str, path: Path, max_characters: int) -> str:
    """Return the text at `path`, or stdin for `-`, without a byte-order mark and with CRLF converted to LF."""
    return "".join(read_text_lines(error_prefix, path, max_characters))


def read_text_lines(error_prefix: str, path: Path, max_characters: int) -> Iterator[str]:
    """Yield the lines of the UTF-8 file at `path`. Error messages start with `error_prefix`."""
    is_stdin, remaining_count = str(path) == "-", max_characters
    try:
        with open(sys.stdin.fileno() if is_stdin else path, encoding="utf-8-sig", closefd=not is_stdin) as stream:
            while line := stream.readline(remaining_count + 1):
                if "\0" in line:  # as in UTF-16 without a byte-order mark
                    raise UnicodeError
                if (remaining_count := remaining_count - len(line)) < 0:
                    raise InvalidRequestError(
                        f"{error_prefix}: the file may have at most {max_characters:,} characters"
                    )
                yield line
    except OSError as error:
        raise InvalidRequestError(f"{error_prefix}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidRequestError(f"{error_prefix}: the file is not UTF-8 text; save it as UTF-8") from error


def read_preset(path: Path) -> RawArguments:
    import tomllib

    text = read_text(f"--preset {path}", path, MAX_PRESET_CHARACTERS)
    try:
        arguments = convert_mapping(tomllib.loads(text))
        if "preset" in arguments:
            raise InvalidRequestError("a preset cannot name another preset; repeat --preset instead")
        parse_request(arguments)  # validate now, so that the error message includes `path`
    except (ValueError, RecursionError, SdcliError) as error:
        raise InvalidRequestError(f"--preset {path}: {error}") from error
    return arguments
