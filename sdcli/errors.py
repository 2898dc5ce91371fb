"""The failures that the command line reports as one line, without a traceback."""

from typing import Self

TROUBLESHOOTING = "see docs/troubleshooting.md"


class SdcliError(Exception):
    """The base of the classes below. The message names the cause and, where there is one, the remedy."""

    status = 1  # the exit status

    def add_prefix(self, prefix: str) -> Self:
        """Return an error of the same class whose message starts with `prefix`, such as a flag or a file name."""
        return type(self)(f"{prefix}{self}")


class InvalidRequestError(SdcliError):
    """A flag, prompt, preset or job is malformed, or does not suit the model or the machine."""


class InvalidMediaError(SdcliError):
    """An input image or video, or its embedded metadata, cannot be read or used."""


class ModelLoadError(SdcliError):
    """A model, LoRA or embedding is missing, corrupt, unsupported, or incompatible with the other parts."""


class InsufficientMemoryError(SdcliError):
    """No placement fits the memory budget, or an allocation failed and no smaller placement is left."""


class OutputError(SdcliError):
    """An output cannot be encoded or written."""


class NonFiniteError(SdcliError):
    """A network or a sampler produced NaN or infinity."""


class MismatchError(SdcliError):
    """An image was written, but does not match the reference image of `--expect`."""

    status = 3
