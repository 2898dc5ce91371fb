"""The settings that generated an image, in a form that is independent of the generator."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Generation:
    writer: str
    prompt: str | None = None
    negative_prompt: str | None = None
    seed: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    width: int | None = None
    height: int | None = None
    sampler: str | None = None
    scheduler: str | None = None
    clip_skip: int | None = None
    model: str | None = None
    other: Mapping[str, str] = field(default_factory=dict)  # the writer's remaining fields, under their original keys


def _parse_text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    return value.strip(" \t\r\n\0") or None


def _parse_integer(value: object) -> int | None:
    match = re.fullmatch(r"(-?\d{1,20})(\.0*)?", str(value).strip(), re.ASCII)
    return int(match[1]) if match else None


def _parse_float(value: object) -> float | None:
    try:
        return number if math.isfinite(number := float(str(value))) else None
    except ValueError:
        return None


FIELD_PARSERS: Mapping[str, Callable[[object], Any]] = {
    "prompt": _parse_text,
    "negative_prompt": _parse_text,
    "seed": _parse_integer,
    "steps": _parse_integer,
    "cfg_scale": _parse_float,
    "width": _parse_integer,
    "height": _parse_integer,
    "sampler": _parse_text,
    "scheduler": _parse_text,
    "clip_skip": _parse_integer,
    "model": _parse_text,
}


def build_generation(writer: str, fields: Mapping[str, Any], **writer_keys: str) -> Generation:
    """Return the Generation for the `fields` that the program `writer` recorded.

    `writer_keys` maps a field of Generation to its possible keys in `fields`, separated by `|`; the default key is the
    field's name. A value of the wrong type is kept in `other`.
    """
    remaining_fields, parsed_fields = dict(fields), {}
    for key in [key for key in remaining_fields if key.lower() in ("size", "resolution")]:
        if size_match := re.fullmatch(r"\(?(\d+) *[x,*] *(\d+)\)?", str(remaining_fields[key])):
            remaining_fields |= {"width": size_match[1], "height": size_match[2]}
            del remaining_fields[key]
    for field_name, parse_value in FIELD_PARSERS.items():
        for writer_key in writer_keys.get(field_name, field_name).split("|"):
            if field_name not in parsed_fields and (value := parse_value(remaining_fields.get(writer_key))) is not None:
                parsed_fields[field_name] = value
                del remaining_fields[writer_key]
    nonempty_fields = {key: value for key, value in remaining_fields.items() if value not in (None, "", [], {})}
    other = {key: value if isinstance(value, str) else json.dumps(value) for key, value in nonempty_fields.items()}
    return Generation(writer, **parsed_fields, other={key: value for key, value in other.items() if value.strip()})
