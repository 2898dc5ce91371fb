"""Parses a job file, in which each line is a prompt or a JSON object of flags."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sdcli.checkpoints.limits import parse_json
from sdcli.errors import InvalidRequestError
from sdcli.options.files import read_text_lines
from sdcli.options.groups import ImageOptions, PromptOptions
from sdcli.options.inputs import InputOptions
from sdcli.options.output import OutputOptions
from sdcli.options.sampling import SamplingOptions
from sdcli.options.table import FLAGS, RawArguments, convert_mapping
from sdcli.options.upscale import HiresOptions

MAX_CHARACTERS, MAX_JOBS = 100_000_000, 100_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JOB_FIELDS = {
    field.name
    for group in (PromptOptions, ImageOptions, InputOptions, SamplingOptions, HiresOptions, OutputOptions)
    for field in fields(group)
} | {"end_img", "control_video"}
# An empty object, or one that starts with a key, even a misquoted one. `{red|blue} car` and `{{sunset}}` are prompts.
JSON_OBJECT = re.compile(r"""\[?\s*\{\s*(\}\Z|"|'[^']*'\s*:|(prompt|seed)\s*:)""")
JSON_DOCUMENT_START = re.compile(r"(\[\s*\{?|\{)\Z")
OUTPUT_MEMBER = re.compile(r"""["'](--)?output["']\s*:\s*["'][^"']*["']""")


class JobLine(NamedTuple):
    number: int
    text: str
    is_json: bool

    def parse_flags(self) -> RawArguments:
        if not self.is_json:
            if JSON_OBJECT.match(self.text):
                raise InvalidRequestError("this looks like JSON, which needs a file whose name ends in .jsonl")
            return {"prompt": [self.text]}
        try:
            values = parse_json(self.text)
        except ValueError as error:
            raise InvalidRequestError(f"this is not JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(values, dict):
            raise InvalidRequestError('expected an object, such as {"prompt": "a cat", "seed": 7}')
        job_flags = convert_mapping({key: value for key, value in values.items() if value is not None})
        for field in sorted(job_flags.keys() - JOB_FIELDS):
            raise InvalidRequestError(f"{FLAGS[field].name} is shared by all jobs; put it on the command line")
        return job_flags

    def list_possible_inputs(self) -> Iterator[str]:
        """Yield every value of a malformed line that may name an input file, regardless of the syntax error or key."""
        text = OUTPUT_MEMBER.sub("", self.text)
        for separators in ('"', "'", r"[][{}:,\"'\u201c\u201d]", r"[][{}:,\"'\u201c\u201d\s]"):
            for value in filter(None, map(str.strip, re.split(separators, text))):
                yield os.path.expanduser(value.replace("\0", ""))
                with suppress(ValueError):
                    yield os.path.expanduser(json.loads(f'"{value}"'))


def read_job_lines(path: Path) -> list[JobLine]:
    """Return the non-blank lines of `path`. A pipe has no extension, so its JSON lines are recognized by content."""
    texts = read_text_lines(f"--jobs {path}", path, MAX_CHARACTERS)
    is_json_file, is_pipe = path.suffix.lower() in JSON_SUFFIXES, str(path) == "-" or not path.suffix
    # Concatenated files keep their byte-order marks.
    stripped = ((line_number, text.removeprefix("\ufeff").strip()) for line_number, text in enumerate(texts, start=1))
    lines: list[JobLine] = []
    for line_number, text in islice((item for item in stripped if item[1]), MAX_JOBS + 1):
        is_json = is_json_file or (is_pipe and bool(JSON_OBJECT.match(text)))
        lines.append(JobLine(line_number, text, is_json))
    if not lines:
        raise InvalidRequestError(f"--jobs {path}: it has no jobs; write one on each line")
    if len(lines) > MAX_JOBS:
        raise InvalidRequestError(f"--jobs {path}: it has more than {MAX_JOBS:,} jobs; split it")
    if not lines[0].is_json and JSON_OBJECT.match(lines[0].text):
        raise InvalidRequestError(f"--jobs {path}: this looks like JSON, which needs a file whose name ends in .jsonl")
    if JSON_DOCUMENT_START.match(lines[0].text):
        raise InvalidRequestError(f"--jobs {path}: this is one JSON document; write a whole object on each line")
    return lines
