"""The 2D tiling that the elementwise Triton kernels share. Each program processes one tile."""

import triton
import triton.language as tl

TILE_ROWS, TILE_COLUMNS = 8, 256


def compute_grid(
    row_count: int, column_count: int, tile_shape: tuple[int, int] = (TILE_ROWS, TILE_COLUMNS)
) -> tuple[int, int]:
    """Return the launch grid that covers a matrix with tiles of `tile_shape`."""
    return triton.cdiv(row_count, tile_shape[0]), triton.cdiv(column_count, tile_shape[1])


@triton.jit
def get_tile_indices(
    row_count: tl.tensor, column_count: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the row indices, the column indices and the bounds mask of this program's tile."""
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    return row, column, (row < row_count) & (column < column_count)
