"""Removes absolute paths and user names from another program's metadata."""

import json
import re
from collections.abc import Sequence
from typing import Any

from sdcli.image_metadata.payloads import parse_json_object

# A root (a file URL, a drive, a UNC share, ~, a run of .., or /), and the directories under it.
ABSOLUTE_PATH = re.compile(
    r"(?<![\w./\\<)\]-])(?:file:/+(?:[A-Za-z]:[\\/]+)?|[A-Za-z]:[\\/]+|\\{2,}(?:\?\\+[A-Za-z]:\\+)?|~[\w.-]*[\\/]+"
    r"|(?:\.\.[\\/]+)++|(?<!:)/+|/(?!/))"
    r'(?=[^\s"])(?:[^\\/\n"<>|:]{1,255}+(?<!\s)[\\/]+)*+'
)
HOME_DIRECTORY = re.compile(r"(?:^|[\\/])(?:home|Users)[\\/]+$", re.IGNORECASE)
BASE_NAME = re.compile(r'[^\n"<>|:,]*')
FILE_TAG = re.compile(r"<\w+:[^<>]*>")  # such as <lora:PATH:1>, which is not part of the prompt's text
USER_FIELD = re.compile(r', (?:User|Username|Author): (?:"(?:[^"\\]|\\.)*"|[^,\n]*)')
USER_KEYS = ("user", "username", "user_name", "author", "created_by")
MAX_JSON_DEPTH = 100


def redact_text(text: str, prompts: Sequence[str]) -> str:
    """Reduce each absolute path in `text` to its base name and drop user fields, except inside `prompts`."""
    if record := parse_json_object(text):
        redacted = _redact_json(record, prompts, MAX_JSON_DEPTH)
        return text if redacted == record else json.dumps(redacted)
    # As typed, and as a JSON string inside the text.
    spellings = {
        spelling for prompt in filter(None, prompts) for spelling in (prompt, json.dumps(prompt, ensure_ascii=False))
    }
    protected = [spelling for spelling in spellings if ABSOLUTE_PATH.search(spelling) or USER_FIELD.search(spelling)]
    # Only the first occurrence is protected, because a later one may be part of a model's path.
    spans = [(start, start + len(prompt)) for prompt in protected if (start := text.find(prompt)) >= 0]
    pieces, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [_redact_fields(text[position:start]), _redact_tags(text[start:end])]
            position = end
    return "".join([*pieces, _redact_fields(text[position:])])


def _redact_json(value: Any, prompts: Sequence[str], depth: int) -> Any:
    if not depth:
        return None
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if key.lower() not in USER_KEYS)
        return {_strip_directories(key): _redact_json(item, prompts, depth - 1) for key, item in items}
    if isinstance(value, list):
        return [_redact_json(item, prompts, depth - 1) for item in value]
    if not isinstance(value, str):
        return value
    is_prompt = any(value.strip() in prompt for prompt in prompts)  # a graph may join several texts
    return _redact_tags(value) if is_prompt else redact_text(value, prompts)


def _redact_fields(text: str) -> str:
    return _strip_directories(USER_FIELD.sub("", text))


def _redact_tags(prompt: str) -> str:
    return FILE_TAG.sub(lambda tag: _strip_directories(tag[0]), prompt)


def _strip_directories(text: str) -> str:
    pieces, position = [], 0
    while path := ABSOLUTE_PATH.search(text, position):
        pieces.append(text[position : path.start()])
        position = path.end()
        if HOME_DIRECTORY.search(path[0]) and (user_name := BASE_NAME.match(text, position)):
            position = user_name.end()
    return "".join([*pieces, text[position:]])
