"""Collects the warnings that one request logs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WarningCollector(logging.Handler):
    """Records each distinct warning of the thread that created it."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.warnings, self.thread_id = warnings, threading.get_ident()
        self.known_warnings: set[str] = set()  # thousands of jobs may log the same one

    def emit(self, record: logging.LogRecord) -> None:
        is_request_warning = record.levelno == logging.WARNING and threading.get_ident() == self.thread_id
        if is_request_warning and (message := record.getMessage()) not in self.known_warnings:
            self.known_warnings.add(message)
            self.warnings.append(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield the list that receives this thread's warnings until the context exits."""
    logger, collector = logging.getLogger("sdcli"), WarningCollector([])
    logger.addHandler(collector)
    try:
        yield collector.warnings
    finally:
        logger.removeHandler(collector)
