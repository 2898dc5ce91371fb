"""Splitting a range into slices, to bound the size of temporary tensors."""

from collections.abc import Iterator
from itertools import pairwise


def iter_slices(length: int, max_length: int, alignment: int = 1) -> Iterator[slice]:
    """Yield slices of nearly equal length that cover `range(length)`, none longer than `max(max_length, 1)`.

    Each slice starts at a multiple of `alignment`, unless `alignment` exceeds `max_length`.
    """
    if alignment > max_length:
        alignment = 1
    unit_count = -(-length // alignment)
    max_units_per_slice = max(max_length // alignment, 1)
    slice_count = -(-unit_count // max_units_per_slice)
    boundaries = (
        min(unit_count * index // max(slice_count, 1) * alignment, length) for index in range(slice_count + 1)
    )
    return (slice(start, stop) for start, stop in pairwise(boundaries))
