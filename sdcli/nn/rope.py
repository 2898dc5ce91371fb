"""Tables for rotary position embedding (RoPE; Su et al., 2021, arXiv:2104.09864).

A table is computed on the host, and holds a cosine and a sine per rotary pair: [tokens, pairs, 2], in f32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_rope_frequencies(dim: int, theta: float) -> Tensor:
    """Return the angular frequency of each pair of `dim` channels, in descending order."""
    return theta ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim)


def compute_cos_sin(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


def compute_axial_rope(
    positions: Tensor, axes_dims: Sequence[int], theta: float, periods: Tensor | None = None
) -> Tensor:
    """Return the table for `positions`, [tokens, axes], in which each axis rotates `axes_dims[axis]` channels.

    `periods` has the shape of `positions`. Where it is nonzero, each frequency is rounded to a whole number of cycles
    per period.
    """

    def compute_angles(axis: int, dim: int) -> Tensor:
        frequencies = compute_rope_frequencies(dim, theta)
        if periods is not None:
            fundamental = 2 * torch.pi / periods[:, [axis]].double()
            harmonics = (frequencies / fundamental).round() * fundamental
            frequencies = torch.where(fundamental.isfinite(), harmonics, frequencies)
        return positions[:, [axis]] * frequencies

    return compute_cos_sin(torch.cat([compute_angles(axis, dim) for axis, dim in enumerate(axes_dims)], 1))


def make_position_grid(image_index: int, row_count: int, column_count: int, top: int = 0, left: int = 0) -> Tensor:
    """Return (image_index, row, column) for each token of an image whose first token is at (`top`, `left`)."""
    rows, columns = torch.arange(row_count) + top, torch.arange(column_count) + left
    return torch.cartesian_prod(torch.tensor([image_index]), rows, columns)
