"""The type through which the engine reports progress. This module does not import torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Takes a step count, and returns a context that yields the function to call after each step.
ProgressTracker = Callable[[int], AbstractContextManager[Callable[[], None]]]
