"""Triton kernels for the elementwise operators that follow a matmul or a convolution."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from sdcli.kernels.cuda.tiling import TILE_COLUMNS, TILE_ROWS, compute_grid, get_tile_indices


@triton.jit
def multiply_by_sigmoid(x: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """Return `x * sigmoid(logits)`, which is SiLU if `logits` is `x`."""
    return tl.fdiv(x, 1 + tl.exp(-logits))


def apply_activation(x: Tensor, activation: Literal["gelu", "swiglu", "geglu"], out: Tensor | None = None) -> Tensor:
    """Return tanh-approximated GELU, or a gated activation (Shazeer, 2020, arXiv:2002.05202).

    The gate of `swiglu` is the first half of the channels; the gate of `geglu` is the second half.
    Without `out`, `gelu` overwrites `x`.
    """
    column_count = x.shape[-1] // (1 if activation == "gelu" else 2)
    if out is None:
        out = x if activation == "gelu" else x.new_empty(*x.shape[:-1], column_count)
    inputs, outputs = x.view(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    _activation_kernel[compute_grid(*outputs.shape)](
        inputs, outputs, len(inputs), column_count, inputs.stride(0), outputs.stride(0), activation, TILE_ROWS,
        TILE_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _activation_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = get_tile_indices(row_count, column_count, TILE_ROWS, TILE_COLUMNS)
    first = tl.load(x + row * stride + column, mask).to(tl.float32)
    if ACTIVATION == "gelu":  # (1 + tanh(u)) / 2 equals sigmoid(2u)
        y = multiply_by_sigmoid(first, first * (1.5957691216057308 + 0.07135481627260025 * first * first))
    else:
        second = tl.load(x + row * stride + column_count + column, mask).to(tl.float32)
        if ACTIVATION == "swiglu":
            y = multiply_by_sigmoid(first, first) * second
        else:
            y = first * second * (0.5 + 0.5 * tl.erf(second * 0.7071067811865476))
    tl.store(out + row * out_stride + column, y, mask)


def add_bias_and_residual(y: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    """Add to `y`, [batch, height, width, channels], in place. `residual` may broadcast over images, pixels or both."""
    pixel_count, channel_count = y.shape[1:-1].numel(), y.shape[-1]
    addend = bias if residual is None else residual.contiguous()  # without a residual, the pointer is not read
    residual_pixel_count = 0 if residual is None else addend.shape[1:-1].numel()
    image_stride, pixel_stride = residual_pixel_count * (len(addend) > 1), int(residual_pixel_count > 1)
    _bias_and_residual_kernel[(*compute_grid(pixel_count, channel_count, (32, 64)), len(y))](
        y, bias, addend, pixel_count, channel_count, image_stride, pixel_stride, int(residual is not None)
    )
    return y


@triton.jit(do_not_specialize=["pixel_count", "image_stride", "pixel_stride", "has_residual"])
def _bias_and_residual_kernel(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    image_stride: tl.tensor,
    pixel_stride: tl.tensor,
    has_residual: tl.tensor,
) -> None:
    pixel, channel, mask = get_tile_indices(pixel_count, channel_count, 32, 64)
    image = tl.program_id(2).to(tl.int64)
    pointers = y + (image * pixel_count + pixel) * channel_count + channel
    values = tl.load(pointers, mask).to(tl.float32) + tl.load(bias + channel, channel < channel_count).to(tl.float32)
    if has_residual:
        residual_pixel = image * image_stride + pixel * pixel_stride
        values += tl.load(residual + residual_pixel * channel_count + channel, mask).to(tl.float32)
    tl.store(pointers, values, mask)
