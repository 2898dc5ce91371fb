"""Cooperative cancellation of a request. This module does not import torch."""

import threading


class GenerationCanceledError(Exception):
    """Not an `SdcliError`, because that fails a single image and lets the rest of the batch continue."""


class CancellationToken:
    """Any thread may cancel it. The engine checks it between steps and between stages."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def cancel(self) -> None:
        self._event.set()

    def raise_if_canceled(self) -> None:
        if self._event.is_set():
            raise GenerationCanceledError("the request was canceled")
