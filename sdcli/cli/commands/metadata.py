"""`-M metadata`: reports on the parameters embedded in files."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sdcli.checkpoints.directories import APPLE_DOUBLE_PREFIX, DEMO_NAME, MODEL_FILE
from sdcli.cli.result_printer import ResultPrinter
from sdcli.errors import InvalidMediaError, InvalidRequestError, SdcliError
from sdcli.image_metadata.containers import FORMAT_NAMES, VIDEO_SUFFIXES, list_entries
from sdcli.image_metadata.generation import Generation
from sdcli.image_metadata.generator_formats import read_generation
from sdcli.image_metadata.payloads import Record
from sdcli.image_metadata.replay import build_replay_settings
from sdcli.media.image_io import open_image_file
from sdcli.media.output_files import IMAGE_FORMATS
from sdcli.options.output import MetadataOptions
from sdcli.quoting import escape_line, escape_multiline_text, format_shell_command

log = logging.getLogger(__name__)

MAX_BRIEF_BYTES = 240
MEDIA_SUFFIXES = (*IMAGE_FORMATS, *VIDEO_SUFFIXES)


def show_metadata(options: MetadataOptions, results: ResultPrinter) -> None:
    """Print a report for each file of `--image`. If any file fails, raise InvalidMediaError after the last."""
    if not options.image:
        raise InvalidRequestError("-M metadata needs --image FILE, or a directory")
    is_batch = len(options.image) > 1 or os.path.isdir(options.image[0])
    output_format = "json" if results.as_json else options.metadata_format
    names = list(_expand_directories(options.image))
    reports, error_messages = [], []
    for name in names:
        try:
            report, generation = _read_report(name, options)
            if output_format == "text":
                results.print_line(
                    escape_multiline_text("\n".join(_format_text_report(report, options.metadata_brief)))
                )
            elif output_format == "command":
                heading = f"# {escape_line(name)}\n" if is_batch else ""
                results.print_line(heading + _format_command(name, generation))
        except SdcliError as error:
            report = {"file": name, "error": {"message": str(error)}}
        if output_format == "json":
            reports.append(report)
        if "error" in report:
            error_messages.append(report["error"]["message"])
            if is_batch:
                log.error("%s", error_messages[-1])
    if output_format == "json":
        results.print_json(reports if is_batch else reports[0], sort_keys=True)
    if error_messages:
        summary = f"{len(error_messages)} of {len(names)} files failed"
        raise InvalidMediaError(summary if is_batch else error_messages[0])


def _expand_directories(names: Sequence[str]) -> Iterator[str]:
    """Yield `names`, with each directory replaced by the images and videos in it, if it has any."""
    for name in names:
        if not os.path.isdir(name):
            yield name
            continue
        entries = (entry for entry in os.scandir(name) if not entry.name.startswith(APPLE_DOUBLE_PREFIX))
        media_paths = [
            entry.path for entry in entries if Path(entry).suffix.lower() in MEDIA_SUFFIXES and entry.is_file()
        ]
        yield from sorted(media_paths) or [name]


def _read_report(name: str, options: MetadataOptions) -> tuple[Record, Generation | None]:
    if os.path.isdir(name):
        raise InvalidMediaError(f"{name} contains no {FORMAT_NAMES} files")
    with open_image_file(name) as file:
        listing = list_entries(file, options.metadata_raw)
        generation = read_generation(listing, file)
    entries = listing.entries if options.metadata_all else listing.metadata
    report: Record = {
        "file": name,
        "format": listing.format,
        "entries": entries,
        "generation": generation and vars(generation),
    }
    if listing.doc_type:
        report["doc_type"] = listing.doc_type
    if listing.parse_error:
        report["error"] = {"message": f"{name}: {listing.parse_error}"}
    return report, generation


def _format_text_report(report: Record, is_brief: bool) -> Iterator[str]:
    """Yield the lines of `report` in sd-cli's text layout. With `is_brief`, long strings are truncated."""
    yield f"File: {escape_line(report['file'])}\nFormat: {report['format']}\n"
    for entry in report["entries"]:
        yield f"{entry['entry_type'].title()}: {entry.get('name', entry.get('marker'))}"
        fields = {key: value for key, value in entry.items() if key not in ("entry_type", "name", "marker")}
        yield from _format_record(fields, "  ", is_brief)
        yield ""
    if not report["entries"]:
        yield "No metadata entries found."
    if generation := report["generation"]:
        yield "Generation:"
        fields = {key: value for key, value in generation.items() if value not in (None, {})}
        yield from _format_record(fields, "  ", is_brief)
        yield ""


def _format_record(record: Record, indent: str, is_brief: bool) -> Iterator[str]:
    for key, value in sorted(record.items()):
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _format_record(value, indent + "  ", is_brief)
        elif isinstance(value, list):
            yield f"{indent}{key}:"
            for item in value:
                if isinstance(item, dict):
                    yield f"{indent}  -"
                    yield from _format_record(item, indent + "    ", is_brief)
                else:
                    yield f"{indent}  - {_format_scalar(item, is_brief)}"
        else:
            yield f"{indent}{key}: {_format_scalar(value, is_brief)}"


def _format_scalar(value: Any, is_brief: bool) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    if is_brief and len(encoded := value.encode(errors="replace")) > MAX_BRIEF_BYTES:
        return encoded[:MAX_BRIEF_BYTES].decode(errors="ignore") + "..."
    return value


def _format_command(name: str, generation: Generation | None) -> str:
    """Return the shell command that reproduces `generation`, the settings of the file `name`."""
    try:
        settings = build_replay_settings(generation)
    except SdcliError as error:
        raise error.add_prefix(f"{name}: ") from error
    if settings.dropped:
        log.warning("%s: %s", name, settings.dropped_message)

    def format_file_argument(flag: str, file_name: str) -> str:
        if (flag, file_name) == ("--model", DEMO_NAME):
            return "demo"
        is_complete_name = MODEL_FILE.fullmatch(file_name) or (generation and generation.writer == "sdcli")
        return file_name if is_complete_name else f"{file_name}.safetensors"

    pairs = [
        *((flag, format_file_argument(flag, file_name)) for flag, file_name in settings.files),
        *settings.flags.items(),
    ]
    return format_shell_command(["sdcli", *(argument for pair in pairs for argument in pair if argument is not None)])
