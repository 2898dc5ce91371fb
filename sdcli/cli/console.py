"""Writes log messages and progress to stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from sdcli.options.groups import RunOptions
from sdcli.quoting import escape_line

LOG_LEVELS = {"debug": 10, "verbose": 10, "info": 20, "warn": 30, "error": 40}
LEVEL_TAGS = {10: ("DEBUG", 90), 20: ("INFO", 34), 30: ("WARN", 33), 40: ("ERROR", 31)}  # with their ANSI colors
BAR_WIDTH = 50


def format_speed(seconds: float) -> str:
    return f"{seconds:.2f}s/it" if seconds >= 1 else f"{1 / max(seconds, 1e-6):.2f}it/s"


class ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.options = RunOptions()
        self.warnings: list[str] = []
        self.logged_warnings: set[str] = set()  # thousands of jobs may log the same one

    @property
    def display_level(self) -> int:
        return logging.DEBUG if self.options.verbose else LOG_LEVELS[self.options.log_level]

    @contextmanager
    def attach_to_logger(self) -> Iterator[None]:
        logger = logging.getLogger("sdcli")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            if record.getMessage() in self.logged_warnings:
                return
            self.logged_warnings.add(record.getMessage())
            self.warnings.append(record.getMessage())
        if record.levelno >= self.display_level:
            name, color = LEVEL_TAGS[record.levelno]
            tag = f"\x1b[{color}m[{name:5}]\x1b[0m" if self.options.color else f"[{name:5}]"
            self.write_line(f"{tag} {escape_line(record.getMessage())}")

    def write_line(self, line: str) -> None:
        with suppress(OSError):  # a closed stderr must not fail the generation
            print(f"{line}\n", end="", file=sys.stderr, flush=True)

    def track_progress(self, step_count: int) -> AbstractContextManager[Callable[[], None]]:
        if self.display_level > logging.INFO:
            return nullcontext(lambda: None)
        return (
            self._show_progress_bar(step_count)
            if sys.stderr.isatty()
            else nullcontext(self._make_line_reporter(step_count))
        )

    def _make_line_reporter(self, step_count: int) -> Callable[[], None]:
        completed_count, last_time = 0, time.perf_counter()

        def advance_progress() -> None:
            nonlocal completed_count, last_time
            completed_count += 1
            previous_time, last_time = last_time, time.perf_counter()
            bar = ("=" * (BAR_WIDTH * completed_count // step_count) + ">")[:BAR_WIDTH]
            self.write_line(
                f"  |{bar:{BAR_WIDTH}}| {completed_count}/{step_count} - {format_speed(last_time - previous_time)}"
            )

        return advance_progress

    @contextmanager
    def _show_progress_bar(self, step_count: int) -> Iterator[Callable[[], None]]:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        columns = (
            "  sampling",
            BarColumn(),
            MofNCompleteColumn(),
            "{task.description}",
            TimeRemainingColumn(True, True),
        )
        # Rich estimates the time left from a recent window, which must be longer than a slow step.
        display = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, speed_estimate_period=3600)
        task, start_time = display.add_task("", total=step_count), time.perf_counter()

        def advance_progress() -> None:
            speed = format_speed((time.perf_counter() - start_time) / (display.tasks[0].completed + 1))
            with suppress(OSError):  # as in `write_line`: the terminal may have been closed
                display.update(task, advance=1, description=speed, refresh=True)

        try:
            display.start()
            display.advance(task, 0)
            yield advance_progress
        finally:
            with suppress(OSError):
                display.stop()
