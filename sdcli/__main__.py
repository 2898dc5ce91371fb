"""The entry point of `sdcli`, `sd-cli` and `python -m sdcli`. It sets up the process's streams and signal handlers."""

import errno
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn, TextIO

from sdcli.cli.signal_handlers import handle_termination_signals


def main() -> NoReturn:
    # Large tensors in huge pages cost far fewer page faults. torch reads this once, as it loads.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _prepare_streams()
    status = 1
    with handle_termination_signals() as received_signals:
        status = _run_command_line()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        _flush_or_discard(stream)
    sys.exit(128 + received_signals[0] if status and received_signals else status)


def _run_command_line() -> int:
    from sdcli.cli.main import run_command

    try:
        status = run_command(sys.argv[1:])
        if sys.stdout and not status:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
            with suppress(OSError):
                print(f"[ERROR] cannot write to stdout: {error.strerror}", file=sys.stderr)
        return 1
    return status


def _prepare_streams() -> None:
    # The next opened file would reuse a closed stream's descriptor, and receive the messages of libraries.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.FileIO(os.devnull))
    sys.stderr = sys.stderr or io.TextIOWrapper(io.FileIO(os.devnull, "w"), errors="backslashreplace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Printing a name must not fail a finished image, and shells on Windows reject CRLF in a completion script.
        sys.stdout.reconfigure(errors="backslashreplace", newline="\n")


def _flush_or_discard(stream: TextIO) -> None:
    """Python would flush a broken stream again at exit, and change the status to 120."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    main()
