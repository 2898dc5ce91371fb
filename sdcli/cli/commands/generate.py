"""Generates the images or videos of one command line."""

from typing import TYPE_CHECKING, Any

from sdcli.cli.console_events import ConsoleEvents
from sdcli.errors import InvalidRequestError, MismatchError
from sdcli.generation.service import GenerationService, RunStatistics
from sdcli.media.output_files import STDOUT
from sdcli.options.groups import Request
from sdcli.planning import report

if TYPE_CHECKING:
    from sdcli.generation.from_image import SourceImage


def run_generation(
    request: Request, service: GenerationService, events: ConsoleEvents, source_image: "SourceImage | None"
) -> None:
    printer = events.printer
    if request.output.output == STDOUT:
        if request.batch.resume:
            raise InvalidRequestError("--resume needs output files, but -o is - (stdout); name a file")
        printer.reserve_for_image()
    response = service.generate(request, events, source_image=source_image)
    if response.statistics:
        printer.report |= format_statistics(response.statistics, printer.warnings)
    is_complete = response.error is None or isinstance(response.error, MismatchError)
    if is_complete and not request.placement.dry_run:
        printer.print_totals(len(response.outputs), len(response.outputs), len(response.skipped_paths))
    if response.error:
        raise response.error


def format_statistics(statistics: RunStatistics, warnings: list[str]) -> dict[str, Any]:
    """Return the fields of --json that follow "outputs"."""
    return {
        "plan": report.serialize_plan(statistics.plan),
        "peak_bytes": statistics.peak_bytes,
        "seconds": {name: round(seconds, 3) for name, seconds in statistics.seconds.items()},
        "warnings": warnings,
    }
