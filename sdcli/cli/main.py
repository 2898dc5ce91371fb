"""Runs a command line, and converts its outcome to output and an exit status."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sdcli import __version__
from sdcli.cli.console import ConsoleHandler
from sdcli.cli.parser import iter_flag_names, parse_arguments
from sdcli.cli.result_printer import ResultPrinter
from sdcli.errors import InvalidRequestError, SdcliError
from sdcli.generation.inactive_flags import warn_about_inactive_flags
from sdcli.options.files import read_preset
from sdcli.options.groups import Request
from sdcli.options.table import RawArguments, merge_arguments, parse_request

if TYPE_CHECKING:
    from sdcli.cli.console_events import ConsoleEvents
    from sdcli.generation.service import GenerationService
    from sdcli.planning.hardware_probe import Machine

log = logging.getLogger(__name__)

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


def run_command(arguments: Sequence[str], machine: "Machine | None" = None) -> int:
    console, status = ConsoleHandler(), 0
    printer = ResultPrinter("--json" in iter_flag_names(arguments), console.warnings)
    with console.attach_to_logger():
        try:
            if (raw_arguments := parse_arguments(arguments)) is not None:
                _dispatch_command(_apply_presets(raw_arguments, console, printer), console, machine, printer)
        except (Exception, KeyboardInterrupt) as error:
            if console.display_level == logging.DEBUG:
                traceback.print_exc()
            status = EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else EXIT_FAILURE
            status = error.status if isinstance(error, SdcliError) else status
            printer.report["error"] = {"message": _format_error(error)}
            log.error("%s", _format_error(error))
    printer.flush_report()
    return status


def _format_error(error: BaseException) -> str:
    if isinstance(error, SdcliError | OSError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    first_line = str(error).strip().partition("\n")[0]
    return f"unexpected {type(error).__name__}: {first_line} (-v shows the traceback)"


def _apply_presets(raw_arguments: RawArguments, console: ConsoleHandler, printer: ResultPrinter) -> RawArguments:
    """Return the flags of each `--preset` in turn, overridden by the command line's."""
    request = parse_request(raw_arguments)
    if request.run.preset:
        raw_arguments = merge_arguments(*map(read_preset, request.run.preset), raw_arguments)
        request = parse_request(raw_arguments)
    console.options, printer.as_json = request.run, request.run.json
    return raw_arguments


def _dispatch_command(
    raw_arguments: RawArguments, console: ConsoleHandler, machine: "Machine | None", printer: ResultPrinter
) -> None:
    """Each branch imports only what it needs, which keeps start-up fast."""
    request = parse_request(raw_arguments)
    if request.run.version:
        printer.report["version"] = __version__
        printer.print_line(f"sdcli version {__version__}")
    elif request.run.completions:
        from sdcli.cli.completions import generate_script

        printer.print_line(generate_script(request.run.completions).rstrip())
    elif request.placement.list_devices:
        from sdcli.planning.hardware_probe import probe_machine

        devices = (machine or probe_machine()).devices
        printer.report["devices"] = {device.name: device.description for device in devices}
        printer.print_line("\n".join(f"{device.name}\t{device.description}" for device in devices))
    elif request.run.mode in ("metadata", "inspect"):
        _print_report(request, printer)
    else:
        _write_outputs(raw_arguments, request, console, machine, printer)


def _print_report(request: Request, printer: ResultPrinter) -> None:
    if (output := request.output.output) not in (None, "-"):
        raise InvalidRequestError(
            f"-o {output}: -M {request.run.mode} prints its report; remove -o, and redirect stdout"
        )
    warn_about_inactive_flags(request)
    if request.run.mode == "metadata":
        from sdcli.cli.commands.metadata import show_metadata

        show_metadata(request.metadata, printer)
    else:
        from sdcli.cli.commands.inspect import inspect_model

        inspect_model(request.models, printer)


def _write_outputs(
    raw_arguments: RawArguments,
    request: Request,
    console: ConsoleHandler,
    machine: "Machine | None",
    printer: ResultPrinter,
) -> None:
    from sdcli.generation.distributed import check_worker_count
    from sdcli.planning.hardware_probe import limit_threads_to_quota

    limit_threads_to_quota()
    check_worker_count(request)
    if request.run.mode == "convert":
        from sdcli.cli.commands.convert import run_conversion

        run_conversion(request, printer)
    elif request.metadata.image or request.metadata.metadata_format != "text":
        raise InvalidRequestError(
            "--image and --metadata-format are for -M metadata; to reproduce an image, use --from-image"
        )
    else:
        from sdcli.cli.console_events import ConsoleEvents
        from sdcli.generation.service import GenerationService

        # The process ends after one request, so a component cache would only raise its memory peak.
        service = GenerationService(machine, max_cache_bytes=0)
        _run_service_command(raw_arguments, request, service, ConsoleEvents(printer, console.track_progress))


def _run_service_command(
    raw_arguments: RawArguments, request: Request, service: "GenerationService", events: "ConsoleEvents"
) -> None:
    if request.run.mode == "upscale":
        from sdcli.cli.commands.upscale import run_upscale

        with service.open_session(events) as session:
            run_upscale(request, session, events.printer)
        return
    source_image = None
    if request.metadata.from_image is not None:
        from sdcli.generation.from_image import read_source_image

        source_image = read_source_image(request.metadata.from_image, raw_arguments, request.metadata.model_dir)
        explicit_fields, raw_arguments = request.specified_fields, merge_arguments(source_image.flags, raw_arguments)
        request = parse_request(raw_arguments)
        request = replace(request, replayed_fields=request.specified_fields - explicit_fields)
    if request.batch.jobs:
        from sdcli.cli.commands.batch import run_jobs

        run_jobs(raw_arguments, request, service, events, source_image)
    else:
        from sdcli.cli.commands.generate import run_generation

        run_generation(request, service, events, source_image)
