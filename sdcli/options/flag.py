"""The declaration of a flag, and the general-purpose parsers of flag values."""

import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from sdcli.options.scopes import FlagScope

ValueParser = Callable[[str], Any]  # raises a ValueError that describes the expected format

PATH_METAVARS = frozenset(("MODEL", "IMAGE", "DIR", "TXT", "JSON", "JOBS", "TOML"))


@dataclass(frozen=True)
class Flag:
    """The annotation of an options field. Without `metavar` or `choices` it is a switch."""

    names: str  # separated by spaces, the long one first
    help: str
    metavar: str = ""
    parser: ValueParser = str
    choices: tuple[str, ...] = ()
    joins_values: bool = False  # repeated values are joined with commas; by default the last one is used
    collects_values: bool = False  # repeated values are parsed separately, into a tuple
    label: str = ""  # if set, the unparsed value is embedded in the image's metadata under this label
    scope: FlagScope | None = None  # None inherits the SCOPE of its group

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def takes_value(self) -> bool:
        return bool(self.metavar or self.choices)

    @property
    def takes_path(self) -> bool:
        return self.metavar in PATH_METAVARS

    def parse_value(self, text: str) -> Any:
        if self.choices and self.parser is str:  # a custom parser may also accept aliases
            text = match_choice(text, self.choices)
        # A shell expands `~` neither after `=` nor in a preset or a job file.
        return self.parser(os.path.expanduser(text) if self.takes_path else text)


def match_choice(text: str, choices: tuple[str, ...]) -> str:
    """Return the item of `choices` that equals `text` in any letter case."""
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise ValueError(f"supported values are {', '.join(choices)}")


@cache
def list_group_flags(group: type) -> tuple[tuple[str, Flag, Any], ...]:
    """Return the name, the flag and the default value of each field of `group`."""
    return tuple((field.name, field.type.__metadata__[0], field.default) for field in fields(group))  # type: ignore[union-attr]


def make_number_parser(number_type: type[int] | type[float], minimum: float, maximum: float = math.inf) -> ValueParser:
    """Return a parser of finite values of `number_type`, from `minimum` to `maximum` inclusive."""

    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
            if minimum <= value <= maximum and abs(value) <= sys.float_info.max:
                return value
        except ValueError:
            pass
        limits = f"from {minimum} to {maximum}" if minimum > -math.inf else f"up to {maximum}"
        raise ValueError(f"expected {'an integer' if number_type is int else 'a number'} {limits}")

    return parse_number


parse_fraction = make_number_parser(float, 0, 1)
parse_scale = make_number_parser(float, 0, 1000)


def make_optional_int_parser(maximum: int) -> ValueParser:
    """Return a parser of integers up to `maximum` that returns None for 0 or less, which sd-cli treats as unset."""
    parse_int = make_number_parser(int, -math.inf, maximum)
    return lambda text: value if (value := parse_int(text)) > 0 else None


def parse_path(text: str) -> Path:
    if not text:
        raise ValueError("expected a path")
    return Path(text)


def make_pair_parser(parse_item: ValueParser) -> ValueParser:
    """Return a parser of `XxY` into a tuple. A single value `N` means `NxN`."""

    def parse_pair(text: str) -> tuple[Any, Any]:
        x_text, separator, y_text = text.lower().partition("x")
        return parse_item(x_text), parse_item(y_text if separator else x_text)

    return parse_pair


def parse_bool(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return text.lower() in ("1", "true", "yes", "on")


def make_choice_parser(*choices: str) -> ValueParser:
    return Flag("", "", choices=choices).parse_value


def make_key_value_parser(result_type: type, **parsers: ValueParser) -> ValueParser:
    """Return a parser of `key=value` items, separated by commas or semicolons, into the fields of `result_type`."""

    def parse_items(text: str) -> Any:
        values = {}
        for item in filter(str.strip, re.split("[,;]", text)):
            key, _, value = (part.strip() for part in item.partition("="))
            if key not in parsers:
                raise ValueError(f"there is no key '{key}'; the supported keys are {', '.join(parsers)}")
            try:
                values[key] = parsers[key](value)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from error
        return result_type(**values)

    return parse_items
