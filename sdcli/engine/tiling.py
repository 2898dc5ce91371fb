"""Runs a VAE on overlapping tiles, with sd-cli's layout and blending."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sdcli.nn.layers import pad_image
from sdcli.planning.memory_strategies import TileLayout

CIRCULAR_PADDING = 8  # latent pixels from the opposite edge, for --circular


def _compute_overlap(length: int, tile_size: int, overlap_ratio: float) -> int:
    """Return the overlap in latent pixels that is close to `overlap_ratio` and makes the tiles span `length`."""
    overlap = int(tile_size * overlap_ratio)
    stride = tile_size - overlap
    tile_count = (length - overlap) // stride
    overshoot = ((tile_count + 1) * stride + overlap) % length
    if overshoot != stride and overshoot <= tile_count * (tile_size // 2 - overlap):
        tile_count += 1
    tile_count = max(tile_count, 2)
    # In float32, to round as sd-cli does.
    return int(tile_size * (np.float32(tile_size * tile_count - length) / np.float32(tile_size * (tile_count - 1))))


def list_tile_spans(length: int, tile_size: int, overlap_ratio: float, scale: int) -> list[tuple[slice, slice, Tensor]]:
    """Return each tile's latent slice, output slice and blend weights along one axis. The weights sum to 1."""
    overlap = _compute_overlap(length, tile_size, overlap_ratio) if tile_size < length else 0
    positions, weight_sum, spans = torch.arange(tile_size * scale), torch.zeros(length * scale), []
    for grid_start in range(0, length, tile_size - overlap):
        start = min(grid_start, length - tile_size)  # the last tile is shifted inward; the extra part has weight 0
        ramp = torch.ones(len(positions))
        if start:
            ramp = (positions - (grid_start - start) * scale + (not overlap)) / max(overlap * scale, 1)
        if start + tile_size < length:
            ramp = ramp.minimum((len(positions) - positions) / max(overlap * scale, 1))
        ramp = ramp.clamp(0, 1)
        weights = ramp**3 * (ramp * (6 * ramp - 15) + 10)  # smootherstep
        output_span = slice(start * scale, (start + tile_size) * scale)
        weight_sum[output_span] += weights
        spans.append((slice(start, start + tile_size), output_span, weights))
        if start + tile_size == length:
            break
    return [(span, output_span, weights / weight_sum[output_span]) for span, output_span, weights in spans]


def run_tiled(
    network: Callable[[Tensor], Tensor],
    x: Tensor,
    tiling: TileLayout,
    scales: tuple[int, int],
    circular_axes: tuple[bool, bool] = (False, False),
) -> Tensor:
    """Return `network(x)`, blended from tiles. `scales` are the input's and the output's rows per latent pixel."""
    input_scale, output_scale = scales
    if any(circular_axes):
        input_crop, output_crop = (slice(CIRCULAR_PADDING * scale, -CIRCULAR_PADDING * scale) for scale in scales)
        x = pad_image(x, circular_axes, CIRCULAR_PADDING * input_scale, CIRCULAR_PADDING * input_scale)
        x = x[:, *(slice(None) if is_circular else input_crop for is_circular in circular_axes)]
        output = run_tiled(network, x, tiling, scales)
        return output[:, *(output_crop if is_circular else slice(None) for is_circular in circular_axes)]
    height, width = (length // input_scale for length in x.shape[1:3])
    # The plan's tiles may be larger than this job.
    row_spans = list_tile_spans(height, min(tiling.height, height), tiling.overlap, output_scale)
    column_spans = list_tile_spans(width, min(tiling.width, width), tiling.overlap, output_scale)
    output = torch.empty(0)
    for (rows, output_rows, row_weights), (columns, output_columns, column_weights) in product(row_spans, column_spans):
        input_spans = (slice(span.start * input_scale, span.stop * input_scale) for span in (rows, columns))
        tile = network(x[:, *input_spans].contiguous())
        if not len(output):
            output = tile.new_zeros(len(tile), height * output_scale, width * output_scale, tile.shape[-1])
        output[:, output_rows, output_columns] += tile * row_weights.outer(column_weights)[..., None]
    return output
