"""Escapes untrusted text, so that a terminal or a shell does not interpret it."""

import re
import shlex
from collections.abc import Iterable

# Control codes except tab and newline, Unicode line separators, bidirectional controls and surrogates.
_UNSAFE_RANGES = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_MULTILINE_TEXT = re.compile(f"[{_UNSAFE_RANGES}]")
_UNSAFE_IN_LINE = re.compile(f"[{_UNSAFE_RANGES}\t\n]")


def _escape_match(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def escape_line(text: str) -> str:
    """Return `text` as one line, with backslash escapes for unsafe characters, tabs and newlines."""
    return _UNSAFE_IN_LINE.sub(_escape_match, text)


def escape_multiline_text(text: str) -> str:
    """Return `text` with backslash escapes for unsafe characters. Tabs and newlines are preserved."""
    return _UNSAFE_IN_MULTILINE_TEXT.sub(_escape_match, text)


def format_shell_command(arguments: Iterable[str]) -> str:
    """Return one line that sh, bash, zsh and fish all parse as `arguments`.

    Control characters become spaces, which is how CLIP's tokenizer treats them.
    """
    return " ".join(map(_quote_argument, arguments))


def _quote_argument(argument: str) -> str:
    # Only fish interprets backslashes inside single quotes, so they are written outside. zsh expands a leading `=`.
    segments = _UNSAFE_IN_LINE.sub(" ", argument).split("\\")
    return "\\\\".join(
        f"'{segment}'" if re.fullmatch(r"[=%][\w@%+=:,./-]*", segment) else shlex.quote(segment) for segment in segments
    )
