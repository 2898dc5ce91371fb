"""Triton kernels for group normalization (Wu and He, 2018, arXiv:1803.08494) of channels-last images."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcli.kernels.cuda.activations import multiply_by_sigmoid
from sdcli.kernels.cuda.tiling import compute_grid, get_tile_indices
from sdcli.kernels.reference import FoldedGroupNorm, GroupNorm

TARGET_PROGRAM_COUNT = 2048  # of the kernel that computes partial sums


def fold_group_norm(x: Tensor, norm: GroupNorm) -> FoldedGroupNorm:
    """Return `norm` with the statistics of `x` folded in.

    Sums are taken relative to one pixel of each image, to avoid cancellation, and are added in a fixed order.
    """
    batch_size, pixel_count, channel_count = len(x), x.shape[1:-1].numel(), x.shape[-1]
    channel_tile_count, group_size = triton.cdiv(channel_count, 64), channel_count // norm.num_groups
    max_chunk_count = max(TARGET_PROGRAM_COUNT // (batch_size * channel_tile_count), 1)
    chunk_size = triton.cdiv(pixel_count, 32 * max_chunk_count) * 32
    chunk_count = triton.cdiv(pixel_count, chunk_size)
    sums = x.new_empty(batch_size, chunk_count, 2, channel_count, dtype=torch.float32)
    scale, shift = x.new_empty(2, batch_size, 1, 1, channel_count, dtype=torch.float32)
    _partial_sums_kernel[chunk_count, channel_tile_count, batch_size](x, sums, pixel_count, chunk_size, channel_count)
    _reduce_groups_kernel[norm.num_groups, batch_size](
        x, sums, norm.weight, norm.bias, scale, shift, pixel_count, chunk_count, channel_count, group_size, norm.eps,
        max(triton.next_power_of_2(group_size), 128),
    )  # fmt: skip
    return FoldedGroupNorm(scale, shift)


@triton.jit(do_not_specialize=["pixel_count", "chunk_size"])
def _partial_sums_kernel(
    x: tl.tensor, sums: tl.tensor, pixel_count: tl.tensor, chunk_size: tl.tensor, channel_count: tl.tensor
) -> None:
    chunk, channel, image = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64), tl.program_id(2)
    channel_mask = channel < channel_count
    x += image.to(tl.int64) * pixel_count * channel_count
    origin = tl.load(x + (pixel_count // 2).to(tl.int64) * channel_count + channel, channel_mask).to(tl.float32)
    total, squares = tl.zeros((32, 64), tl.float32), tl.zeros((32, 64), tl.float32)
    for start in range(0, chunk_size, 32):
        pixel = (chunk.to(tl.int64) * chunk_size + start + tl.arange(0, 32))[:, None]
        mask = (pixel < pixel_count) & channel_mask[None, :]
        values = tl.load(x + pixel * channel_count + channel[None, :], mask).to(tl.float32)
        values = tl.where(mask, values - origin[None, :], 0)
        total += values
        squares += values * values
    sums += (image * tl.num_programs(0) + chunk) * 2 * channel_count + channel
    tl.store(sums, tl.sum(total, 0), channel_mask)
    tl.store(sums + channel_count, tl.sum(squares, 0), channel_mask)


@triton.jit(do_not_specialize=["pixel_count", "chunk_count", "channel_count", "group_size"])
def _reduce_groups_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    pixel_count: tl.tensor,
    chunk_count: tl.tensor,
    channel_count: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    PADDED_GROUP_SIZE: tl.constexpr,
) -> None:
    image, group_mask = tl.program_id(1), tl.arange(0, PADDED_GROUP_SIZE) < group_size
    channel = tl.program_id(0) * group_size + tl.arange(0, PADDED_GROUP_SIZE)
    total, squares = tl.zeros((32, PADDED_GROUP_SIZE), tl.float32), tl.zeros((32, PADDED_GROUP_SIZE), tl.float32)
    for start in range(0, chunk_count, 32):
        chunk = (start + tl.arange(0, 32))[:, None]
        pointers = sums + (image * chunk_count + chunk) * 2 * channel_count + channel[None, :]
        mask = (chunk < chunk_count) & group_mask[None, :]
        total += tl.load(pointers, mask, 0)
        squares += tl.load(pointers + channel_count, mask, 0)
    offset = tl.sum(total, 0) / pixel_count
    origin_pixel = image.to(tl.int64) * pixel_count + pixel_count // 2
    means = offset + tl.load(x + origin_pixel * channel_count + channel, group_mask, 0).to(tl.float32)
    mean = tl.sum(means) / group_size
    variances = tl.sum(squares, 0) / pixel_count - offset * offset + (means - mean) * (means - mean)
    variance = tl.maximum(tl.sum(tl.where(group_mask, variances, 0)) / group_size, 0, propagate_nan=tl.PropagateNan.ALL)
    factor = tl.load(weight + channel, group_mask).to(tl.float32) * tl.rsqrt(variance + eps)
    tl.store(scale + image * channel_count + channel, factor, group_mask)
    folded_bias = tl.load(bias + channel, group_mask).to(tl.float32) - mean * factor
    tl.store(shift + image * channel_count + channel, folded_bias, group_mask)


def apply_folded_norm(x: Tensor, norm: FoldedGroupNorm, silu: bool) -> Tensor:
    """Return `x * norm.scale + norm.shift`, followed by SiLU if `silu`."""
    y, pixel_count, channel_count = torch.empty_like(x), x.shape[1:-1].numel(), x.shape[-1]
    _scale_and_shift_kernel[(*compute_grid(pixel_count, channel_count, (32, 64)), len(x))](
        x, y, *norm, pixel_count, channel_count, int(silu)
    )
    return y


@triton.jit(do_not_specialize=["pixel_count", "silu"])
def _scale_and_shift_kernel(
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    silu: tl.tensor,
) -> None:
    pixel, channel, mask = get_tile_indices(pixel_count, channel_count, 32, 64)
    image = tl.program_id(2).to(tl.int64)
    offsets = (image * pixel_count + pixel) * channel_count + channel
    norm_offsets = image * channel_count + channel
    values = tl.load(x + offsets, mask).to(tl.float32) * tl.load(scale + norm_offsets, channel < channel_count)
    values += tl.load(shift + norm_offsets, channel < channel_count)
    if silu:
        values = multiply_by_sigmoid(values, values)
    tl.store(y + offsets, values, mask)
