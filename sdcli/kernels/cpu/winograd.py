"""3x3 convolution by Winograd's algorithm (Lavin and Gray, 2015, arXiv:1509.09308).

A tile of n^2 outputs takes (n + 2)^2 multiplications instead of 9 n^2. The transforms are separable, and each 1D pass
computes sparse weighted sums of channel vectors. `embedding_bag` computes those in any order, about twice as fast as
small matmuls.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.polynomial.polynomial import polyfromroots, polyval
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.reference import CACHE_LINE_ELEMENTS

INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # a tile of size n uses the first n + 1, and infinity
TILE_SIZES = (2, 4, 6)
# The time to transform the weights, and to read them for one band, in units of one tile's multiplications.
WEIGHT_TRANSFORM_COST, BAND_COST = 15, 17
BAND_BYTES = 12 << 20  # transformed input plus output; a larger band does not fit the cache
# (tile_count, max_bytes): matmuls gain more from `tile_count` rows than cache misses cost, up to `max_bytes` per band.
LARGE_BAND_LIMITS = ((256, 36 << 20), (128, 68 << 20))
MAX_CACHED_WEIGHT_BYTES, WEIGHT_CHUNK_BYTES = 64 << 20, 28 << 20  # of transformed weights
CHUNK_CHANNELS_PER_TILE = 2  # with few tiles, it matters more that a weight chunk stays in the cache
INDEX_CACHE_SIZE = 16  # enough for a UNet; an entry takes about 1 MiB, or more for an image over 1,000 pixels wide


@dataclass(frozen=True, eq=False)
class Transform:
    """The 1D transform matrices. A tile reads `span` inputs, and consecutive tiles start `stride` inputs apart."""

    stride: int
    input_matrix: Tensor  # B^T: [points, span]
    weight_matrix: Tensor  # G: [points, 3]
    output_matrix: Tensor  # A^T: [tile_size, points]


@cache
def _build_transform(tile_size: int, upsample: bool) -> Transform:
    """Return the matrices of the Toom-Cook construction, with all divisions moved into the weight matrix."""
    points = INTERPOLATION_POINTS[: tile_size + 1]
    lagrange_numerators = ([*polyfromroots([root for root in points if root != point]), 0] for point in points)
    input_matrix = np.array([*lagrange_numerators, polyfromroots(points)])
    divisors = np.array([*map(polyval, points, input_matrix), 1])
    weight_matrix, output_matrix = (
        np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]) for size in (3, tile_size)
    )
    if upsample:  # a tile's inputs are then duplicated in pairs, and the term at point -1 cancels
        input_matrix = input_matrix @ np.eye(tile_size // 2 + 2)[np.arange(1, tile_size + 3) // 2]
    is_used = input_matrix.any(axis=1)
    matrices = input_matrix[is_used], (weight_matrix / divisors[:, None])[is_used], output_matrix[is_used].T
    return Transform(tile_size // (1 + upsample), *(torch.from_numpy(matrix).float() for matrix in matrices))


class GatherMatmul:
    """Multiplies `matrix` by the input rows that the last axis of `indices` selects, batched over its other axes."""

    def __init__(self, matrix: Tensor, indices: Tensor) -> None:
        is_nonzero, batch_size = matrix != 0, indices.shape[:-1].numel()
        self.row_indices = indices[..., is_nonzero.nonzero()[:, 1]].flatten()
        self.coefficients = matrix[is_nonzero].repeat(batch_size)
        self.bag_offsets = F.pad(is_nonzero.sum(1).repeat(batch_size).cumsum(0)[:-1], (1, 0)).int()
        self.output_shape = *indices.shape[:-1], len(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.view(-1, x.shape[-1])
        return F.embedding_bag(
            self.row_indices, rows, self.bag_offsets, mode="sum", per_sample_weights=self.coefficients
        )


class SeparableTransform(NamedTuple):
    vertical: GatherMatmul
    horizontal: GatherMatmul

    def __call__(self, x: Tensor) -> Tensor:
        return self.horizontal(self.vertical(x))


def _make_indices(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.int32).view(shape)


@lru_cache(INDEX_CACHE_SIZE)
def _build_band_transforms(
    transform: Transform, image_count: int, tile_rows: int, tile_columns: int
) -> tuple[SeparableTransform, SeparableTransform]:
    """Return the input transform and the output transform of a band.

    The first maps a padded band to [tile, point, point], and the second maps [point, point, tile] to output pixels.
    """
    (point_count, span), stride = transform.input_matrix.shape, transform.stride
    indices = _make_indices(image_count, tile_rows * stride + 2, tile_columns * stride + 2)
    vertical = GatherMatmul(transform.input_matrix, indices.unfold(1, span, stride))
    horizontal = GatherMatmul(transform.input_matrix, _make_indices(*vertical.output_shape).unfold(2, span, stride))
    input_transform = SeparableTransform(vertical, horizontal)

    indices = _make_indices(point_count, point_count, image_count * tile_rows, tile_columns)
    vertical = GatherMatmul(transform.output_matrix, indices.permute(2, 3, 1, 0))
    horizontal = GatherMatmul(transform.output_matrix, _make_indices(*vertical.output_shape).permute(0, 3, 1, 2))
    return input_transform, SeparableTransform(vertical, horizontal)


@lru_cache(INDEX_CACHE_SIZE)
def _build_weight_transform(transform: Transform, out_channels: int) -> GatherMatmul:
    return GatherMatmul(torch.kron(transform.weight_matrix, transform.weight_matrix), _make_indices(out_channels, 9))


def _transform_weight(weight: Tensor, transform: Transform) -> Tensor:
    """Return `weight` in the Winograd domain, as [points * points, in_channels, out_channels]."""
    out_channels, in_channels = weight.shape[:2]
    taps = weight.permute(0, 2, 3, 1).contiguous().float()
    return _build_weight_transform(transform, out_channels)(taps).view(out_channels, -1, in_channels).permute(1, 2, 0)


class ConvolutionPlan(NamedTuple):
    cost: int
    transform: Transform
    bands: list[tuple[slice, slice]]  # (images, tile rows)
    caches_weights: bool  # if False, the weights are transformed again for every band


def _plan_convolution(input_shape: torch.Size, out_channels: int, transform: Transform) -> ConvolutionPlan:
    """Return the bands and cost of `transform`. Larger tiles multiply less, but need more weights and padding."""
    batch_size, height, width, in_channels = input_shape
    term_count = len(transform.input_matrix) ** 2
    tile_rows, tile_columns = math.ceil(height / transform.stride), math.ceil(width / transform.stride)
    tile_bytes = 4 * term_count * (in_channels + out_channels)
    large_band_sizes = (min(tile_count, max_bytes // tile_bytes) for tile_count, max_bytes in LARGE_BAND_LIMITS)
    tiles_per_band = max(BAND_BYTES // tile_bytes, *large_band_sizes)
    bands = list(_iter_bands(batch_size, tile_rows, max(tiles_per_band // tile_columns, 1)))
    caches_weights = len(bands) > 1 and 4 * term_count * in_channels * out_channels <= MAX_CACHED_WEIGHT_BYTES
    weight_cost = BAND_COST * len(bands) + WEIGHT_TRANSFORM_COST * (1 if caches_weights else len(bands))
    cost = term_count * (batch_size * tile_rows * tile_columns + weight_cost)
    return ConvolutionPlan(cost, transform, bands, caches_weights)


# Called as fill_band(images, rows, band): writes the convolution's input for `images` and `rows` to `band`.
BandFiller = Callable[[slice, slice, Tensor], object]


def conv2d(
    input_shape: torch.Size,
    fill_band: BandFiller,
    weight: Tensor,
    bias: Tensor | None,
    upsample: bool,
    residual: Tensor | None,
) -> Tensor:
    """Return the convolution of the input that `fill_band` supplies, plus `residual`, which broadcasts to the output.

    `weight` is [out_channels, in_channels, 3, 3], in any float dtype.
    """
    (batch_size, height, width, in_channels), out_channels = input_shape, len(weight)
    plans = (_plan_convolution(input_shape, out_channels, _build_transform(size, upsample)) for size in TILE_SIZES)
    _, transform, bands, caches_weights = min(plans, key=lambda plan: plan.cost)
    (tile_size, point_count), stride = transform.output_matrix.shape, transform.stride
    tile_rows, tile_columns = math.ceil(height / stride), math.ceil(width / stride)
    max_chunk_channels = min(
        max(CHUNK_CHANNELS_PER_TILE * batch_size * tile_rows * tile_columns, 4 * CACHE_LINE_ELEMENTS),
        WEIGHT_CHUNK_BYTES // (4 * point_count**2 * in_channels),
    )
    chunks = list(iter_slices(out_channels, max_chunk_channels, CACHE_LINE_ELEMENTS))
    cached_weights = [_transform_weight(weight[chunk], transform) for chunk in chunks] if caches_weights else None

    def multiply_by_weights(tiles: Tensor) -> Tensor:
        tiles = tiles.view(-1, point_count**2, in_channels).transpose(0, 1)
        weights = cached_weights or (_transform_weight(weight[chunk], transform) for chunk in chunks)
        products = list(map(tiles.bmm, weights))
        terms = products[0] if len(products) == 1 else torch.cat(products, dim=-1)
        if bias is not None:
            terms[point_count + 1] += bias  # this term has coefficient 1 in every output
        return terms

    y = torch.empty(batch_size, height * tile_size // stride, width * tile_size // stride, out_channels)
    for images, rows in bands:
        transform_input, transform_output = _build_band_transforms(
            transform, images.stop - images.start, rows.stop - rows.start, tile_columns
        )
        # One expression, so that each intermediate tensor is freed as soon as it is consumed.
        output = transform_output(
            multiply_by_weights(
                transform_input(_read_padded_band(input_shape, fill_band, images, rows, tile_columns, stride))
            )
        )
        region = images, slice(rows.start * tile_size, rows.stop * tile_size)
        image_count, band_height, band_width, _ = y[region].shape
        output = output.view(image_count, -1, tile_columns * tile_size, out_channels)[:, :band_height, :band_width]
        if residual is None:
            y[region] = output
        else:
            torch.add(output, residual.expand_as(y)[region], out=y[region])
        del output
    return y


def _iter_bands(batch_size: int, tile_rows: int, max_band_rows: int) -> Iterator[tuple[slice, slice]]:
    """Yield the (images, tile rows) of each band: several whole images if they fit, otherwise equal parts of one."""
    images_per_band = max(max_band_rows // tile_rows, 1)
    rows_per_band = math.ceil(tile_rows / math.ceil(tile_rows / max_band_rows))
    for image in range(0, batch_size, images_per_band):
        for row in range(0, tile_rows, rows_per_band):
            yield (
                slice(image, min(image + images_per_band, batch_size)),
                slice(row, min(row + rows_per_band, tile_rows)),
            )


def _read_padded_band(
    input_shape: torch.Size, fill_band: BandFiller, images: slice, rows: slice, tile_columns: int, stride: int
) -> Tensor:
    """Return the input of the tile `rows` of `images`, with a one-pixel halo and zeros outside the image."""
    _, height, width, channels = input_shape
    top, bottom = rows.start * stride - 1, rows.stop * stride + 1
    band = torch.empty(images.stop - images.start, bottom - top, tile_columns * stride + 2, channels)
    start, stop = max(top, 0), min(bottom, height)
    for padding in (band[:, : start - top], band[:, stop - top :], band[:, :, :1], band[:, :, width + 1 :]):
        padding.zero_()
    fill_band(images, slice(start, stop), band[:, start - top : stop - top, 1 : width + 1])
    return band
