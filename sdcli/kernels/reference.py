"""Every operator in plain torch: the fallback for all devices, and the reference for tests of the tuned backends.

Images are channels-last: [batch, height, width, channels].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.checkpoints.formats import Format
from sdcli.chunking import iter_slices
from sdcli.kernels.weight import Weight
from sdcli.quantization.dequantize import dequantize_blocks

MOMENTS_CHUNK_ELEMENTS = 1 << 19
CACHE_LINE_ELEMENTS = 16  # a matmul whose chunks are not aligned to this is up to 25% slower
UNFUSED_ATTENTION_DEVICES = {"mps"}  # device types whose attention may materialize the whole score matrix
MAX_SCORE_ELEMENTS = 1 << 24  # per attention call on those devices


class AffineParameters(NamedTuple):
    """The parameters of a linear layer or a convolution."""

    weight: Weight
    bias: Tensor | None


class GroupNorm(NamedTuple):
    """The parameters of a group normalization (Wu and He, 2018, arXiv:1803.08494)."""

    num_groups: int
    weight: Tensor
    bias: Tensor
    eps: float


class FoldedGroupNorm(NamedTuple):
    """A group norm with known statistics, reduced to an f32 scale and shift per image and channel."""

    scale: Tensor
    shift: Tensor


class Moments(NamedTuple):
    """The statistics of `pixel_count` pixels, per image and channel."""

    pixel_count: int
    mean: Tensor
    variance: Tensor


Norm = GroupNorm | FoldedGroupNorm
TensorFunction = Callable[..., Tensor]


def to_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def to_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _split_rotary_pairs(heads: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Return views of the first and the second channel of every RoPE pair."""
    return heads.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else heads.chunk(2, -1)


@dataclass
class Kernels:
    """The operators of one device. Some include a preceding norm or a residual add, so that a backend can fuse them."""

    dtype: torch.dtype
    to_device: Callable[[Tensor], Tensor] = Tensor.cpu
    to_host: Callable[[Tensor], Tensor] = Tensor.cpu
    prepare_allocation: Callable[[int], None] = lambda nbytes: None  # called before a large tensor is allocated
    # To prevent overflow, inputs are multiplied by these factors and outputs are divided by them.
    linear_scale: float = 1
    attention_scale: float = 1
    # Wraps a function with constant input shapes, in a CUDA graph where possible. Each call overwrites the last output.
    capture_graph: Callable[[TensorFunction], TensorFunction] = lambda function: function

    def cast_to_device(self, x: Tensor) -> Tensor:
        """Return `x` in the compute dtype, on this device."""
        return self.to_device(x.to(self.dtype))

    def convert_layout(self, weight: Tensor) -> Tensor:
        """Return `weight` in the memory format that these kernels read fastest."""
        return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight

    def dequantize_blocks(self, block_format: Format, data: Tensor, dtype: torch.dtype) -> Tensor:
        return dequantize_blocks(block_format, data, dtype)

    def has_fused_dequantizer(self, stored_format: Format) -> bool:
        """Return whether `stored_format` converts to the compute dtype without temporary tensors."""
        return not stored_format.is_packed

    def scale_rows(self, rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return rows.to(dtype).mul_(scales)

    def linear(self, x: Tensor, layer: AffineParameters, residual: Tensor | None = None) -> Tensor:
        y = self.apply_affine(x, layer)
        return y if residual is None else y + residual

    def apply_affine(self, x: Tensor, layer: AffineParameters) -> Tensor:
        """Return `x @ layer.weight.T + layer.bias`."""
        x = layer.weight.transform_input(x)
        weight = layer.weight.to_dense(self.dtype).flatten(1)
        if self.linear_scale == 1:
            return F.linear(x, weight, layer.bias)
        y = F.linear(x * self.linear_scale, weight).div_(self.linear_scale)
        return y if layer.bias is None else y.add_(layer.bias)

    def apply_geglu_feed_forward(
        self, x: Tensor, up_proj: AffineParameters, down_proj: AffineParameters, residual: Tensor
    ) -> Tensor:
        """Return `residual` plus a GEGLU feed-forward of `x` (Shazeer, 2020, arXiv:2002.05202)."""
        value, gate = self.linear(x, up_proj).chunk(2, dim=-1)
        hidden = F.gelu(gate).mul_(value)
        del value, gate
        return self.linear(hidden, down_proj, residual)

    def apply_activation(self, x: Tensor, gated: bool, out: Tensor | None = None) -> Tensor:
        """Return the tanh approximation of GELU (Hendrycks and Gimpel, 2016, arXiv:1606.08415). May overwrite `x`.

        If `gated`, return SwiGLU instead: SiLU of the first half of the channels, times the second half.
        """
        if gated:
            gate, value = x.chunk(2, dim=-1)
            return torch.mul(F.silu(gate, inplace=True), value, out=out)
        return torch.ops.aten.gelu.out(x, approximate="tanh", out=x if out is None else out)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Return the layer normalization of `x` (Ba et al., 2016, arXiv:1607.06450)."""
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def apply_adaptive_norm(self, x: Tensor, shift: Tensor | None, scale: Tensor) -> Tensor:
        """Return `layer_norm(x) * (1 + scale) + shift`: DiT's adaLN (Peebles and Xie, 2022, arXiv:2212.09748)."""
        return self.layer_norm(x, scale + 1, shift, 1e-6)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467), computed in `x.dtype`, as `weight.dtype`."""
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps).to(weight.dtype)

    def apply_qk_norm_and_rope(
        self,
        x: Tensor,
        head_dim: int,
        norm_weight: Tensor | None,
        eps: float,
        rope_cos_sin: Tensor | None,
        interleaved: bool,
    ) -> None:
        """Apply RMSNorm and then RoPE (Su et al., 2021, arXiv:2104.09864) to each head of `x`, in place.

        `x` is [tokens, num_heads * head_dim]. A step is skipped if its `norm_weight` or `rope_cos_sin` is None.
        If `interleaved`, a rotary pair is two adjacent channels; otherwise it is one channel from each half of a head.
        """
        heads = x.unflatten(-1, (-1, head_dim))
        normalized = heads.float()
        if norm_weight is not None:
            normalized = F.rms_norm(normalized, (head_dim,), norm_weight.float(), eps)
        if rope_cos_sin is None:
            heads.copy_(normalized)
            return
        cos, sin = rope_cos_sin[:, None].unbind(-1)
        real, imaginary = _split_rotary_pairs(normalized, interleaved)
        rotated = (real * cos).addcmul_(imaginary, sin, value=-1), (imaginary * cos).addcmul_(real, sin)
        for destination, values in zip(_split_rotary_pairs(heads, interleaved), rotated, strict=True):
            destination.copy_(values)

    def group_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if isinstance(norm, FoldedGroupNorm):
            return torch.addcmul(norm.shift, x, norm.scale, out=torch.empty_like(x))
        return to_channels_last(F.group_norm(to_channels_first(x), *norm))

    def compute_moments(self, x: Tensor) -> list[Moments]:
        """Return the moments of each chunk of the pixels of `x`.

        Plain sums are faster than `var_mean` across rows, and their result does not depend on the thread count.
        """
        pixels, moments = x.flatten(1, -2), []
        for rows in iter_slices(pixels.shape[1], MOMENTS_CHUNK_ELEMENTS // pixels.shape[2]):
            chunk = pixels[:, rows].float()
            mean = chunk.mean(1)
            moments.append(Moments(chunk.shape[1], mean, (chunk - mean[:, None]).square_().mean(1)))
        return moments

    def fold_group_norm(self, norm: GroupNorm, moments: Sequence[Moments]) -> FoldedGroupNorm:
        """Combine `moments` on the host in f64, and fold the resulting statistics into the parameters of `norm`."""
        pixel_counts, chunk_means, chunk_variances = zip(*moments, strict=True)
        means, variances = (
            self.to_host(torch.stack(statistics, 1)).double().unflatten(2, (norm.num_groups, -1))
            for statistics in (chunk_means, chunk_variances)
        )
        fractions = means.new_tensor(pixel_counts)[:, None, None] / (sum(pixel_counts) * means.shape[-1])
        mean = (fractions * means).sum((1, 3), keepdim=True)
        variance = (fractions * (variances + (means - mean) ** 2)).sum((1, 3), keepdim=True)
        scale = self.to_host(norm.weight).view(norm.num_groups, -1) * (variance + norm.eps).rsqrt()
        shift = self.to_host(norm.bias).view(norm.num_groups, -1) - mean * scale
        return FoldedGroupNorm(*(self.to_device(term.float().view(len(term), 1, 1, -1)) for term in (scale, shift)))

    def conv2d(
        self,
        x: Tensor,
        layer: AffineParameters,
        *,
        norm: Norm | None = None,
        upsample: bool = False,
        stride: int = 1,
        padding: int = 1,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return a 3x3 convolution of `prepare_conv_input(x, norm, upsample)`, plus `residual`."""
        y = self.apply_convolution(self.prepare_conv_input(x, norm, upsample), layer, stride, padding)
        return y if residual is None else y + residual

    def prepare_conv_input(self, x: Tensor, norm: Norm | None, upsample: bool) -> Tensor:
        """Apply `norm` and SiLU unless `norm` is None, then 2x nearest-neighbor upsampling if `upsample`."""
        x = x if norm is None else F.silu(self.group_norm(x, norm), inplace=True)
        return to_channels_last(F.interpolate(to_channels_first(x), scale_factor=2.0)) if upsample else x

    def apply_convolution(self, x: Tensor, layer: AffineParameters, stride: int, padding: int) -> Tensor:
        # A streamed weight gets its layout here, so that torch selects the same kernel as for a resident weight.
        weight = self.convert_layout(layer.weight.to_dense(self.dtype))
        return to_channels_last(F.conv2d(to_channels_first(x), weight, layer.bias, stride, padding))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        num_heads: int,
        causal: bool = False,
        bias: Tensor | None = None,
        scale: float = 0,
    ) -> Tensor:
        """Return scaled dot-product attention (Vaswani et al., 2017, arXiv:1706.03762).

        Inputs and output are [batch, tokens, num_heads * head_dim]; `k` and `v` may have fewer heads.
        A `scale` of 0 means `head_dim ** -0.5`.
        """
        input_scale, head_dim = self.attention_scale, q.shape[-1] // num_heads
        if input_scale != 1:
            k, v = k * input_scale, v * input_scale
        q, k, v = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
        if k.shape[1] < num_heads:
            k, v = (x.repeat_interleave(num_heads // x.shape[1], dim=1) for x in (k, v))
        score_scale = (scale or head_dim**-0.5) / input_scale
        compute_attention = partial(F.scaled_dot_product_attention, key=k, value=v, scale=score_scale)
        if q.device.type in UNFUSED_ATTENTION_DEVICES and not causal and bias is None:
            chunk_length = max(MAX_SCORE_ELEMENTS // k.shape[:-1].numel(), 1)
            y = torch.cat([compute_attention(queries) for queries in q.split(chunk_length, dim=2)], dim=2)
        else:
            y = compute_attention(q, attn_mask=bias, is_causal=causal)
        return (y if input_scale == 1 else y.div_(input_scale)).transpose(1, 2).flatten(2)
