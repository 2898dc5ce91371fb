"""The matmul format of --fast: 8-bit values with one scale per row.

fp8 has enough dynamic range for outlier channels. int8 does not, so its rows first get a Hadamard rotation, which
distributes each outlier over many channels (as in QuaRot: Ashkboos et al., 2024, arXiv:2404.00456).
"""

import torch
from torch import Tensor

from sdcli.quantization.dequantize import apply_convrot

FP8_MAX = 448.0
CONTIGUOUS_GROUP_SIZE = 16


def apply_hadamard_rotation(rows: Tensor, rotation_size: int) -> Tensor:
    """Return `rows` in f32, with each value mixed with `rotation_size - 1` others.

    The first stage mixes 16 adjacent values. Each later stage mixes four values at equal strides across the row.
    """
    values, group_count = apply_convrot(rows.float(), CONTIGUOUS_GROUP_SIZE), 1
    while group_count * CONTIGUOUS_GROUP_SIZE < rotation_size:
        quarters = values.view(-1, 4, rows.shape[-1] // (4 * group_count))
        quarters.sub_(quarters.sum(1, keepdim=True), alpha=0.5)
        group_count *= 4
    return values


def normalize_rows(rows: Tensor, rotation_size: int, max_magnitude: float) -> tuple[Tensor, Tensor]:
    """Return `rows` in f32, scaled so that each row reaches `max_magnitude`, and the scales that restore them.

    The rows are rotated first, unless `rotation_size` is 0.
    """
    if rotation_size:
        values = apply_hadamard_rotation(rows, rotation_size).flatten(1)
    else:
        values = rows.to(torch.float32, copy=True)
    scales = torch.maximum(values.amax(1, keepdim=True), values.amin(1, keepdim=True).neg_()).clamp_(min=1e-20)
    scales *= 1 / max_magnitude  # a GPU divides this way, so a weight gets the same codes on every device
    return values.mul_(1 / scales), scales


def round_to_low_byte(values: Tensor, zero_point: int = 0) -> Tensor:
    """Overwrite `values` with int32 whose low byte is `round(value) + zero_point`; four times as fast as a cast."""
    return values.add_(1.5 * 2**23 + zero_point).view(torch.int32)


def quantize_to_8bit(rows: Tensor, rotation_size: int) -> tuple[Tensor, Tensor]:
    """Return the codes of `rows`, which are int8 if `rotation_size` is nonzero and otherwise fp8, and the row scales.

    A convolution's row is ordered by kernel tap, then by input channel.
    """
    values, scales = normalize_rows(rows.movedim(1, -1), rotation_size, 127 if rotation_size else FP8_MAX)
    codes = round_to_low_byte(values).to(torch.int8) if rotation_size else values.to(torch.float8_e4m3fn)
    return codes, scales
