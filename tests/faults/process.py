"""Runs sdcli in a child process, forked with torch already imported, and injects a fault at a given call."""

import itertools
import multiprocessing
import os
import pkgutil
import signal
import sys
from pathlib import Path

from sdcli.__main__ import main


def send_signals(*signal_numbers):
    for signal_number in signal_numbers:
        os.kill(os.getpid(), signal_number)


def limit_file_size(nbytes):
    """Make writes beyond `nbytes` fail, as on a full disk."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))


def close_terminal():
    """Close the pseudo-terminal that stderr writes to."""
    os.close(_terminal_descriptors.pop())


_terminal_descriptors = []


def _inject_fault(function_path, call_number, fault):
    owner, _, name = function_path.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    original = getattr(owner, name)

    def call_with_fault(*arguments, **options):
        if next(calls) == call_number:
            fault()
        return original(*arguments, **options)

    setattr(owner, name, call_with_fault)


def _run_child(arguments, faults, log_paths, environment):
    os.environ.update(environment, TERM="xterm")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    for descriptor, path in enumerate(log_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    if close_terminal in (fault for *_, fault in faults):
        _terminal_descriptors[:] = os.openpty()
        os.dup2(_terminal_descriptors.pop(), 2)
    for fault in faults:
        _inject_fault(*fault)
    sys.argv[1:] = arguments
    main()


def run_with_faults(arguments, *faults):
    """Return status, stdout and stderr. A fault is a function's path, a call number and a function to run first."""
    context, log_paths = multiprocessing.get_context("forkserver"), (Path("../out"), Path("../err"))
    context.set_forkserver_preload(
        ["sdcli.engine.generation_engine", "sdcli.conversion.writer", "sdcli.cli.commands.batch", "gguf"]
    )
    arguments = [*map(str, arguments), "--backend", "cpu", "--threads", "1"]
    process = context.Process(target=_run_child, args=(arguments, faults, log_paths, dict(os.environ)))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode, *(path.read_text() for path in log_paths)
