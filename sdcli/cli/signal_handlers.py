"""Termination signals. Each unwinds the command as Ctrl-C does, which removes temporary files and lists outputs."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sdcli.runtime.process_settings import freeze_imported_objects

# No platform has all of them.
TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]


class TerminationInterrupt(KeyboardInterrupt):
    """A base `KeyboardInterrupt` raised through `exec` makes Python kill itself at exit, ignoring the status."""


@contextmanager
def handle_termination_signals() -> Iterator[list[int]]:
    """Yield the list of received signals. Signals after the context, and those ignored as by nohup, are ignored."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if not isinstance(sys.exception(), TerminationInterrupt):  # a second interrupt would abort the cleanup
            raise TerminationInterrupt

    handled_signals = [signum for signum in TERMINATION_SIGNALS if signal.getsignal(signum) != signal.SIG_IGN]
    for signum in handled_signals:
        signal.signal(signum, handle_signal)
    with suppress(TerminationInterrupt):
        yield received_signals
    for signum in handled_signals:
        signal.signal(signum, signal.SIG_IGN)


@contextmanager
def defer_termination_signals() -> Iterator[None]:
    """Postpone the Python handlers of termination signals until the context exits."""
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread runs signal handlers
    handlers = {
        signum: handler
        for signum in TERMINATION_SIGNALS
        if is_main_thread and callable(handler := signal.getsignal(signum))
    }
    pending_signals: list[int] = []
    for signum in handlers:
        signal.signal(signum, lambda signal_number, _frame: pending_signals.append(signal_number))
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        if pending_signals:
            handlers[pending_signals[0]](pending_signals[0], None)


@contextmanager
def guard_torch_import() -> Iterator[None]:
    """Defer termination signals: importing torch can suppress `KeyboardInterrupt` and leave it partly initialized."""
    with defer_termination_signals(), freeze_imported_objects():
        yield
