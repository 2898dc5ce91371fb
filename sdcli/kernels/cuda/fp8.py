"""Triton kernels for row-scaled 8-bit matrices. fp8 is E4M3 (Micikevicius et al., 2022, arXiv:2209.05433)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcli.kernels.cuda.tiling import TILE_COLUMNS, TILE_ROWS, compute_grid, get_tile_indices
from sdcli.quantization.row_scaled import FP8_MAX


def scale_rows(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `rows * scales` as `dtype`. `rows` is a contiguous fp8 or int8 matrix."""
    y = torch.empty_like(rows, dtype=dtype)
    _scale_rows_kernel[compute_grid(*rows.shape)](rows, scales, y, *rows.shape, TILE_ROWS, TILE_COLUMNS)
    return y


@triton.jit(do_not_specialize=["row_count"])
def _scale_rows_kernel(
    x: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = get_tile_indices(row_count, column_count, TILE_ROWS, TILE_COLUMNS)
    values = tl.load(x + row * column_count + column, mask).to(tl.float32) * tl.load(scales + row, row < row_count)
    tl.store(y + row * column_count + column, values, mask)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix `x` as E4M3 codes, and one dequantization scale per row."""
    codes, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    padded_columns = triton.next_power_of_2(x.shape[1])
    _quantize_rows_kernel[(len(x),)](
        x,
        codes,
        scales,
        x.shape[1],
        x.stride(0),
        FP8_MAX,
        padded_columns,
        num_warps=4 if padded_columns <= 4096 else 16,
    )
    return codes, scales


@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    column_count: tl.tensor,
    stride: tl.tensor,
    MAX_VALUE: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_COLUMNS)
    values = tl.load(x + row * stride + column, column < column_count, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / MAX_VALUE
    tl.store(scales + row, scale)
    tl.store(codes + row * column_count + column, values * (1 / scale), column < column_count)
