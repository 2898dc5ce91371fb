"""Prints the events of the generation service."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from sdcli.cli.result_printer import ResultPrinter
from sdcli.cli.signal_handlers import guard_torch_import
from sdcli.engine.progress import ProgressTracker
from sdcli.generation.events import GenerationEvents, OutputRecord
from sdcli.planning import report
from sdcli.planning.planner import Plan
from sdcli.quoting import escape_line


class ConsoleEvents(GenerationEvents):
    def __init__(self, printer: ResultPrinter, progress_tracker: ProgressTracker) -> None:
        self.printer, self.progress_tracker = printer, progress_tracker

    def track_progress(self, step_count: int) -> AbstractContextManager[Callable[[], None]]:
        return self.progress_tracker(step_count)

    def guard_torch_import(self) -> AbstractContextManager[None]:
        return guard_torch_import()

    def on_dry_run_plan(self, plan: Plan) -> None:
        self.printer.report |= report.serialize_plan(plan)
        if self.printer.as_json or not (sys.stdout and sys.stdout.isatty()):
            self.printer.print_line("\n".join(report.iter_table_lines(plan)))
            return
        from sdcli.planning.rich_report import render_plan  # so that a piped dry run does not import Rich

        self.printer.print_line(render_plan(plan))

    def on_resume(self, skipped_paths: Sequence[Path]) -> None:
        self.printer.report |= {"outputs": [], "skipped": list(map(str, skipped_paths))}

    def on_image_saved(self, index: int, path: Path) -> None:
        self.printer.print_line(f"save result image {index} to '{escape_line(str(path))}' (success)")

    def on_video_saved(self, path: Path) -> None:
        self.printer.print_line(f"save result video to '{escape_line(str(path))}'")

    def on_output(self, output: OutputRecord) -> None:
        self.printer.report.setdefault("outputs", []).append(output)  # so that a later failure still lists it

    def write_image_bytes(self, data: bytes) -> None:
        self.printer.write_image(data)
