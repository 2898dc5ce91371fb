"""OrbitQuant (arXiv:2607.02461), a quantization that needs no calibration data.

After a random rotation, every coordinate of a unit vector has the same known distribution, so one codebook serves all
weight rows and activations of one `dim`. The rotation cancels in their matmul, so it need not be inverted.

Stored files depend on `get_signed_permutation` and `get_codebook`: changing either requires a new ORBIT_VERSION.
Nothing here synchronizes with the device, and tables are uploaded once, so a second call can be captured in a CUDA
graph.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

DeviceTransfer = Callable[[Tensor], Tensor]  # moves a table to the device of the rows

_MAX_HADAMARD_FACTOR_SIZE = 32
_GRID_SIZE, _NEWTON_STEPS = 1 << 17, 12
_F16_VALUE_COUNT = 1 << 16


@cache
def get_signed_permutation(dim: int) -> Tensor:
    """Return the 1-based source column of each of `dim` output columns, negated where the sign is flipped.

    NumPy's legacy generator has a frozen stream. It is sampled as torch samples, to reproduce the rotation of the
    orbitquant package.
    """
    random_values = np.random.RandomState(0).randint(0, 1 << 32, 2 * dim - 1, np.uint32).tolist()
    permutation = list(range(1, dim + 1))
    for index, random_value in enumerate(random_values[: dim - 1]):
        swap_index = index + random_value % (dim - index)
        permutation[index], permutation[swap_index] = permutation[swap_index], permutation[index]
    signed = [
        column if random_value % 2 else -column
        for column, random_value in zip(permutation, random_values[dim - 1 :], strict=True)
    ]
    return torch.from_numpy(np.array(signed, np.int32))


@cache
def get_codebook(dim: int, bits: int) -> Tensor:
    """Return the ascending Lloyd-Max levels (Max, 1960; Lloyd, 1982) for a coordinate of a random unit vector."""
    grid = np.linspace(0, min(1, 10 / math.sqrt(dim)), _GRID_SIZE + 1)
    midpoints = (grid[1:] + grid[:-1]) / 2
    density = (1 - midpoints**2) ** ((dim - 3) / 2)
    mass, moment, point_density_cdf = (
        np.cumsum([0, *values]) for values in (density, density * midpoints, density ** (1 / 3))
    )
    level_count = 1 << bits - 1
    levels = np.interp((np.arange(level_count) + 0.5) / level_count, point_density_cdf / point_density_cdf[-1], grid)
    # Newton's method makes each level the centroid of its cell. Lloyd's iteration needs thousands of steps at 8 bits.
    for _ in range(_NEWTON_STEPS):
        boundaries = (levels[1:] + levels[:-1]) / 2
        cell_masses, cell_moments = (
            np.diff(np.interp([0, *boundaries, grid[-1]], grid, values)) for values in (mass, moment)
        )
        means, boundary_density = cell_moments / cell_masses, np.interp(boundaries, midpoints, density) / (2 * grid[1])
        upper, lower = (
            boundary_density * (boundaries - means[:-1]) / cell_masses[:-1],
            boundary_density * (means[1:] - boundaries) / cell_masses[1:],
        )
        jacobian = np.diag(np.add([*upper, 0], [0, *lower]) - 1) + np.diag(upper, 1) + np.diag(lower, -1)
        levels -= np.linalg.solve(jacobian, means - levels)
    return torch.from_numpy(np.concatenate([-levels[::-1], levels])).float()


@cache
def _get_permutation_tables(dim: int, to_device: DeviceTransfer) -> tuple[Tensor, Tensor]:
    """Return the source columns, and their signs divided by the norm of a Hadamard row."""
    signed = get_signed_permutation(dim)
    return to_device(signed.abs().long() - 1), to_device(signed.sign() / math.sqrt(dim & -dim))


@cache
def _get_sylvester_matrix(size: int, to_device: DeviceTransfer) -> Tensor:
    indices = np.arange(size)
    return to_device(torch.from_numpy(np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1)).float())


@cache
def _get_quantization_tables(dim: int, bits: int, to_device: DeviceTransfer) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codebook, and the code and the level of every f16 value. A lookup is ten times as fast as a search."""
    levels = get_codebook(dim, bits)
    f16_values = (
        torch.from_numpy(np.arange(-_F16_VALUE_COUNT // 2, _F16_VALUE_COUNT // 2, dtype=np.int16))
        .view(torch.float16)
        .float()
    )
    codes = torch.bucketize(f16_values, (levels[1:] + levels[:-1]) / 2)
    return to_device(levels), to_device(codes.byte()), to_device(levels[codes])


def _lookup_by_f16(table: Tensor, unit_rows: Tensor) -> Tensor:
    return table.index_select(0, unit_rows.half().view(torch.int16).int().add_(_F16_VALUE_COUNT // 2).view(-1)).view(
        unit_rows.shape
    )


def _apply_hadamard(rows: Tensor, to_device: DeviceTransfer) -> Tensor:
    """Transform `rows` in blocks of the largest power of two that divides their length, by Kronecker factors."""
    block_size, stride, values = rows.shape[1] & -rows.shape[1], 1, rows
    while stride < block_size:
        factor = _get_sylvester_matrix(min(_MAX_HADAMARD_FACTOR_SIZE, block_size // stride), to_device)
        values = values.view(-1, len(factor)) @ factor if stride == 1 else factor @ values.view(-1, len(factor), stride)
        stride *= len(factor)
    return values.view(rows.shape)


def rotate_rows(rows: Tensor, to_device: DeviceTransfer = Tensor.cpu) -> Tensor:
    """Return `rows` after the signed permutation and the Hadamard transform, in f32."""
    columns, signs = _get_permutation_tables(rows.shape[1], to_device)
    return _apply_hadamard(rows.float().gather(1, columns.expand(rows.shape)).mul_(signs), to_device)


def unrotate_rows(rows: Tensor, to_device: DeviceTransfer = Tensor.cpu) -> Tensor:
    columns, signs = _get_permutation_tables(rows.shape[1], to_device)
    values = _apply_hadamard(rows.float(), to_device) * signs
    return torch.empty_like(values).scatter_(1, columns.expand(rows.shape), values)


def _normalize_rows(rotated: Tensor, norms: Tensor) -> Tensor:
    return rotated / norms.clamp(min=torch.finfo(torch.float32).tiny)


def _make_bit_mask(bit_count: int, period: int) -> int:
    """Return a 64-bit mask of the lowest `bit_count` bits of every `period` bits."""
    return sum((1 << bit_count) - 1 << start for start in range(0, 64, period))


def quantize_rows(rotated: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the codes of the `rotated` rows as a little-endian bit stream, and the row norms rounded to bf16."""
    norms = rotated.norm(dim=1, keepdim=True).bfloat16().float()
    codes = _lookup_by_f16(
        _get_quantization_tables(rotated.shape[1], bits, Tensor.cpu)[1], _normalize_rows(rotated, norms)
    )
    words = codes.view(torch.int64)
    for group_size in (1, 2, 4) if bits < 8 else ():  # remove the gap between adjacent groups of codes
        low = words & _make_bit_mask(group_size * bits, group_size * 16)
        words = (words ^ low).bitwise_right_shift_(group_size * (8 - bits)).bitwise_or_(low)
    return words.view(torch.uint8).view(-1, 8)[:, :bits].flatten(), norms.flatten()


def dequantize_rows(data: Tensor, norms: Tensor, bits: int, to_device: DeviceTransfer = Tensor.cpu) -> Tensor:
    """Invert `quantize_rows`: return the rotated rows, in f32."""
    if bits < 8:
        words = torch.nn.functional.pad(data.view(-1, bits), (0, 8 - bits)).view(torch.int64)
        for group_size in (4, 2, 1):
            low = words & _make_bit_mask(group_size * bits, group_size * 16)
            words.bitwise_xor_(low).bitwise_left_shift_(group_size * (8 - bits)).bitwise_or_(low)
        data = words.view(torch.uint8).view(-1)
    levels = _get_quantization_tables(len(data) // len(norms), bits, to_device)[0]
    return levels.index_select(0, data.int()).view(len(norms), -1).mul_(norms[:, None])


def transform_activations(rows: Tensor, bits: int, to_device: DeviceTransfer = Tensor.cpu) -> Tensor:
    """Return `rows` rotated and, if `bits` is below 16, rounded to the codebook levels times each row's norm."""
    rotated = rotate_rows(rows, to_device)
    if bits >= 16:
        return rotated
    norms = rotated.norm(dim=1, keepdim=True)
    return _lookup_by_f16(
        _get_quantization_tables(rows.shape[1], bits, to_device)[2], _normalize_rows(rotated, norms)
    ).mul_(norms)
