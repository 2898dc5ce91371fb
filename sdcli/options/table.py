"""The index of all flags, and the conversion of layers of raw arguments into a `Request`."""

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

from sdcli.errors import InvalidRequestError
from sdcli.options.flag import list_group_flags
from sdcli.options.groups import Request
from sdcli.options.sampler_names import parse_sampler_name
from sdcli.options.unsupported import UNSUPPORTED_FLAGS, describe_unsupported_flag

GROUPS: dict[str, Any] = {field.name: field.type for field in fields(Request) if is_dataclass(field.type)}
FLAGS = {field: flag for group in GROUPS.values() for field, flag, _ in list_group_flags(group)}
GROUP_NAMES = {field: name for name, group in GROUPS.items() for field, _, _ in list_group_flags(group)}  # by field
SCOPES = {field: flag.scope or GROUPS[GROUP_NAMES[field]].SCOPE for field, flag in FLAGS.items()}
LABELED_FLAGS = {field: flag for field, flag in FLAGS.items() if flag.label}
FIELDS = {name: field for field, flag in FLAGS.items() for name in flag.names.split()}
# Pairs of flags that set the same value. The later one overrides the earlier one.
_EXCLUSIVE_PAIRS = {"prompt": "prompt_file", "negative_prompt": "negative_prompt_file", "verbose": "log_level"}
MUTUALLY_EXCLUSIVE = _EXCLUSIVE_PAIRS | {second: first for first, second in _EXCLUSIVE_PAIRS.items()}

# Maps each field, in input order, to a switch's state or to the unparsed value of each occurrence.
RawArguments = Mapping[str, list[str] | bool]


def merge_arguments(*layers: RawArguments) -> RawArguments:
    """Return the union of `layers`, in which a later layer overrides an earlier one."""
    merged: dict[str, list[str] | bool] = {}
    for field, value in (item for layer in layers for item in layer.items()):
        merged.pop(MUTUALLY_EXCLUSIVE.get(field, ""), None)
        merged[field] = value
    return merged


def convert_mapping(values: Mapping[str, Any]) -> RawArguments:
    """Return the raw arguments of a preset or a job. The keys of `values` are long flag names."""
    arguments: dict[str, list[str] | bool] = {}
    for key, value in values.items():
        field = key.removeprefix("--").replace("-", "_")
        if field not in FLAGS:
            if unsupported_names := {f"--{field}", f"--{field.replace('_', '-')}"} & UNSUPPORTED_FLAGS:
                raise InvalidRequestError(describe_unsupported_flag(unsupported_names.pop()))
            close_matches = difflib.get_close_matches(key, [flag.name[2:] for flag in FLAGS.values()], 1)
            raise InvalidRequestError(
                f"'{key}' is not a long flag name" + "".join(f"; did you mean '{name}'?" for name in close_matches)
            )
        flag = FLAGS[field]
        items = value if isinstance(value, list) and (flag.joins_values or flag.collects_values) else [value]
        if flag.takes_value and items and all(type(item) in (str, int, float) for item in items):
            # Spreadsheets and data frames write integers such as 7.0.
            arguments[field] = texts = [str(item).removesuffix(".0" * (type(item) is float)) for item in items]
            if re.search("[\0\ud800-\udfff]", "".join(texts)):
                raise InvalidRequestError(f"'{key}' contains a NUL or an unpaired surrogate character")
        elif not flag.takes_value and isinstance(value, bool):
            arguments[field] = value
        else:
            raise InvalidRequestError(
                f"'{key}' takes {'a string or a number' if flag.takes_value else 'true or false'}"
            )
    return add_implied_scheduler(arguments)


def add_implied_scheduler(arguments: RawArguments) -> RawArguments:
    """Return `arguments` with the scheduler that a name such as `DPM++ 2M Karras` implies, unless they set one."""
    sampler_names = arguments.get("sampling_method")
    if isinstance(sampler_names, list) and "scheduler" not in arguments:
        with suppress(ValueError):  # `parse_request` reports an unknown name
            if scheduler := parse_sampler_name(sampler_names[-1])[1]:
                return {**arguments, "scheduler": [scheduler]}
    return arguments


def parse_request(arguments: RawArguments) -> Request:
    return override_request(Request(), arguments, arguments)


def override_request(base: Request, arguments: RawArguments, changed_fields: Collection[str]) -> Request:
    """Return the request for `arguments`, which differs from the flags of `base` only in `changed_fields`.

    Unchanged groups are shared with `base`, so a line of a job file costs little time and memory.
    """
    changed_groups = dict.fromkeys(GROUP_NAMES[field] for field in changed_fields)
    groups = {name: GROUPS[name](**_parse_group(GROUPS[name], arguments)) for name in changed_groups}
    labeled_values = ((flag, arguments[field]) for field, flag in LABELED_FLAGS.items() if arguments.get(field))
    metadata_fields = tuple(
        (flag.label, "true" if isinstance(texts, bool) else ",".join(texts if flag.joins_values else texts[-1:]))
        for flag, texts in labeled_values
    )
    specified_fields = frozenset(field for field, value in arguments.items() if value)
    return replace(base, **groups, metadata_fields=metadata_fields, specified_fields=specified_fields)


def get_flag_value(request: Request, field: str) -> Any:
    """Return the parsed value of the flag that is stored in `field`."""
    return getattr(getattr(request, GROUP_NAMES[field]), field)


def _parse_group(group: Any, arguments: RawArguments) -> dict[str, Any]:
    """Return the parsed value of each field of `group` that `arguments` specify."""
    values: dict[str, Any] = {}
    for field, flag, _ in list_group_flags(group):
        texts = arguments.get(field, [])
        if isinstance(texts, bool):
            values[field] = texts
            continue
        if flag.joins_values and texts:
            texts = [",".join(texts)]
        for text in texts:
            try:
                value = flag.parse_value(text)
            except ValueError as error:
                raise InvalidRequestError(f"invalid value '{text}' for {flag.name}: {error}") from error
            values[field] = (*values.get(field, ()), value) if flag.collects_values else value
    return values
