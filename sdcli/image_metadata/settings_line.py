"""Locates and parses the `Label: value, ...` settings of an A1111-style parameters text."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, NamedTuple

MAX_FIELDS = 1000
MAX_CANDIDATES = 32  # offsets at which parsing is attempted
NEGATIVE_LABEL = "Negative prompt"

# Settings are distinguished from prompt text by labels with values of the expected form. One primary label is required.
NUMBER = r"-?\d+(\.\d*)?"
PRIMARY_VALUES = {
    "Steps": NUMBER,
    "Seed": NUMBER,
    "CFG scale": NUMBER,
    "CFG Scale": NUMBER,
    "Sampler": r"[^,]*",
    "SDCPP Sampler": r"[^,]+",
}
SECONDARY_VALUES = {
    "Size": r"\d+ ?x ?\d+",
    "Model hash": r"[0-9A-Fa-f]+",
    **dict.fromkeys(("Clip skip", "Denoising strength", "Eta", "Guidance", "Guidance Scale"), NUMBER),
    **dict.fromkeys(("Distilled CFG Scale", "Image CFG scale", "Hires steps", "Variation seed", "ENSD"), NUMBER),
    **dict.fromkeys(("Model", "VAE", "VAE hash", "Schedule type", "Scheduler", "SDCPP Schedule"), r"[^,]+"),
    **dict.fromkeys(("RNG", "Version", "Hires upscale", "Hires upscaler", "Lora hashes", "TI hashes"), r"[^,]+"),
}
VALUE_PATTERNS = {
    label: re.compile(rf"(?:{pattern})\s*(?P<comma>,|$)")
    for label, pattern in (PRIMARY_VALUES | SECONDARY_VALUES).items()
}
KNOWN_LABELS = "|".join(VALUE_PATTERNS)
KNOWN_LABEL = re.compile(rf"(?<![^\s,])(?:{KNOWN_LABELS}): ")
# The Dynamic Prompts extension repeats the prompts on Template lines after the settings.
CANDIDATE_LINE = re.compile(rf"^(?!(?:Negative )?Template:).*?(?:{'|'.join(PRIMARY_VALUES)}): .*", re.MULTILINE)
# Any capitalized label, unless it ends in prompt text that runs into the first setting.
LEADING_LABEL = re.compile(rf"[ \t]*+(?=[A-Z])(?:(?!{NEGATIVE_LABEL}:| Steps:| Seed:)[\w ./+-]){{1,40}}: ")
KEY = re.compile(r"[\s,]*+([^:,\n]{1,80}): ?")
NEXT_FIELD = re.compile(r",(?= {0,8}[A-Za-z][^:,\n]{0,79}:)")
NEXT_KNOWN_FIELD = re.compile(rf",(?= {{0,8}}(?:{KNOWN_LABELS}): )")


class SettingsLine(NamedTuple):
    fields: dict[str, Any]
    start: int
    end: int
    shares_line: bool  # prompt text precedes it on its line


def iterate_numbered_keys(key: str) -> Iterator[str]:
    """Yield `key`, `key 2`, `key 3` and so on: the keys of a repeated field, such as sd-cli's TE."""
    return chain([key], (f"{key} {index}" for index in count(2)))


def find_settings_line(text: str) -> SettingsLine | None:
    """Return the last run of settings in `text`, since a prompt that precedes it may quote another."""
    for line, offset, shares_line in islice(_iterate_candidates(text), MAX_CANDIDATES):
        fields = _parse_fields(line[0][offset:].rstrip(", "))
        if _are_settings(fields, shares_line, is_negative_prompt=NEGATIVE_LABEL in text[: line.start() + offset]):
            return SettingsLine(fields, line.start() + offset, line.end(), shares_line)
    return None


def _iterate_candidates(text: str) -> Iterator[tuple[re.Match[str], int, bool]]:
    """Yield a line, an offset in it at which the settings may start, and whether text precedes that offset."""
    for line in reversed(deque(CANDIDATE_LINE.finditer(text), maxlen=MAX_CANDIDATES)):
        if LEADING_LABEL.match(line[0]):
            yield line, 0, False
        yield from ((line, label.start(), True) for label in KNOWN_LABEL.finditer(line[0], 1))


def _are_settings(fields: dict[str, Any], shares_line: bool, is_negative_prompt: bool) -> bool:
    matches = {
        label: match
        for label, pattern in VALUE_PATTERNS.items()
        if label in fields and (match := pattern.match(fields[label]))
    }
    if not matches.keys() & PRIMARY_VALUES.keys():
        return False
    first_label = next(iter(fields))
    if not shares_line:
        return first_label in matches.keys() & PRIMARY_VALUES.keys() or len(matches) >= 2
    # The first field belongs to the prompt if prose follows its value, or if its label occurs again.
    if first_label not in matches or f"{first_label} 2" in fields:
        return False
    if matches[first_label]["comma"] and not first_label.endswith("hashes"):
        return False
    return len(matches) >= (2 if is_negative_prompt else 3)


def _parse_fields(line: str) -> dict[str, Any]:
    """Return the fields of `line`. A value is a JSON string, list or object, or plain text up to the next field."""
    fields: dict[str, Any] = {}
    unused_names: dict[str, Iterator[str]] = {}  # by label
    position, decoder = 0, json.JSONDecoder(strict=False)
    for _ in range(MAX_FIELDS):
        if not (key := KEY.match(line, position)):
            break
        start = end = key.end()
        quoted = None
        if line.startswith(('"', "[", "{"), start):
            with suppress(ValueError, RecursionError):
                quoted, end = decoder.raw_decode(line, start)
        next_field = (NEXT_KNOWN_FIELD if key[1] == NEGATIVE_LABEL else NEXT_FIELD).search(line, end)
        position = next_field.start() if next_field else len(line)
        name = next(
            name for name in unused_names.setdefault(key[1], iterate_numbered_keys(key[1])) if name not in fields
        )
        fields[name] = quoted if isinstance(quoted, str) and position == end else line[start:position].strip()
    return fields
