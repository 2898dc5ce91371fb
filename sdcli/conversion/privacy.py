"""Selects the metadata and settings that a converted file keeps: what affects the image, but no path or user name."""

import getpass
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sdcli.checkpoints.limits import parse_json
from sdcli.checkpoints.tensors import Checkpoint

# Header keys that state the prediction type, the noise schedule, the native size or a LoRA's scale.
FUNCTIONAL_KEY = re.compile(
    r"modelspec\.(sai_model_spec|architecture|resolution|prediction_type|predict_key|timestep_range|encoder_layer)"
    r"|prediction_type|ss_(v2|v_parameterization|zero_terminal_snr|clip_skip|network_(alpha|dim|args))"
    r"|alpha|baked_scale|lora_adapter_metadata"
)
# Free text. Titles and names also distinguish variants that have the same tensors.
DESCRIPTIVE_KEY = re.compile(r"modelspec\.(title|implementation|license|trigger_phrase|usage_hint)|general\.name")
IDENTITY_WORDS = r"author|user|username|creator|owner|email|by"
IDENTITY_KEY = re.compile(rf"(^|[_.])({IDENTITY_WORDS})s?$", re.IGNORECASE)
PRIVATE_KEY = re.compile(
    rf"(^|[_.])({IDENTITY_WORDS}|path|dir|directory|folder|file|filename|repo)s?($|[_.])", re.IGNORECASE
)
HOME_DIRECTORY = re.compile(r"(?:home|users)[\\/]+([^\\/\"]+)", re.IGNORECASE)
PATH_START = re.compile(r"[/~]|^[A-Za-z]:|^\\\\")
IDENTIFIER = re.compile(r"[\w.+-]*")
ARCHITECTURE_NAME = re.compile(r"\w[\w.,+ -]*(/[\w.-]+)?")  # as in ModelSpec's `stable-diffusion-v1/lora`
DIRECTORY_PREFIX = re.compile(r"\S*[\\/]")
URL = re.compile(r"https?://\S+")
MIN_SUBSTRING_LENGTH = 5  # a shorter user name is removed only where it is a whole word


def sanitize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep numbers, booleans and identifiers such as `v_prediction`. No network reads any other string."""
    sanitized = {}
    for key, value in settings.items():
        if PATH_START.search(key) or (PRIVATE_KEY.search(key) and not isinstance(value, int | float)):
            continue
        if isinstance(value, Mapping):
            sanitized[key] = sanitize_settings(value)
        elif _is_safe_value(value):
            sanitized[key] = value
    return sanitized


def _is_safe_value(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_safe_value, value))
    if isinstance(value, Mapping):
        return sanitize_settings(value) == value
    return not isinstance(value, str) or bool(IDENTIFIER.fullmatch(value))


def find_user_names(sources: Iterable[Checkpoint]) -> set[str]:
    """Return the current user, the authors in the headers of `sources`, and the owners of any home directories."""
    names = set()
    with suppress(OSError, KeyError):  # the user ID has no entry in the password database
        names.add(getpass.getuser())
    for source in sources:
        names.update(value for key, value in source.metadata.items() if IDENTITY_KEY.search(key))
        settings_text = json.dumps(source.settings, ensure_ascii=False)
        for text in (os.path.abspath(source.path), settings_text, *source.metadata.values()):
            names.update(HOME_DIRECTORY.findall(text))
    return {name.strip() for name in names} - {""}


def sanitize_text(text: str, user_names: Iterable[str]) -> str:
    """Remove `user_names` from `text`, and reduce each path to its last component."""
    for name in sorted(user_names, key=len, reverse=True):
        pattern = re.escape(name) if len(name) >= MIN_SUBSTRING_LENGTH else rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
        text = re.sub(pattern, "", text, flags=re.IGNORECASE)
    return text if URL.fullmatch(text) else DIRECTORY_PREFIX.sub("", text).strip()


def sanitize_metadata(metadata: Mapping[str, str], user_names: Iterable[str]) -> dict[str, str]:
    sanitized = {}
    for key, value in metadata.items():
        if DESCRIPTIVE_KEY.fullmatch(key):
            sanitized[key] = sanitize_text(value, user_names)
        elif FUNCTIONAL_KEY.fullmatch(key):
            sanitized[key] = _sanitize_functional_value(value)
    return {key: value for key, value in sanitized.items() if value}


def _sanitize_functional_value(text: str) -> str:
    with suppress(ValueError):
        value = parse_json(text)
        if isinstance(value, dict):
            return json.dumps(sanitize_settings(value))
        if _is_safe_value(value):
            return text
    return text if ARCHITECTURE_NAME.fullmatch(text) else ""
