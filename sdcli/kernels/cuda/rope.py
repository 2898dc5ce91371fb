"""A Triton kernel that fuses the per-head RMSNorm of queries and keys with RoPE (Su et al., 2021, arXiv:2104.09864)."""

import triton
import triton.language as tl
from torch import Tensor


def apply_qk_norm_and_rope(
    x: Tensor, head_dim: int, norm_weight: Tensor | None, eps: float, rope_cos_sin: Tensor | None, interleaved: bool
) -> None:
    """Update `x` in place. See `Kernels.apply_qk_norm_and_rope` for the parameters."""
    num_heads, padded_head_dim = x.shape[1] // head_dim, triton.next_power_of_2(head_dim)
    heads_per_program = max(1024 // padded_head_dim, 1)
    rope_cos_sin = None if rope_cos_sin is None else rope_cos_sin.contiguous()
    _qk_norm_and_rope_kernel[len(x), triton.cdiv(num_heads, heads_per_program)](
        x, norm_weight, rope_cos_sin, x.stride(0), num_heads, eps, head_dim, padded_head_dim, heads_per_program,
        interleaved,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_heads"])
def _qk_norm_and_rope_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    rope_cos_sin: tl.tensor,
    stride: tl.tensor,
    num_heads: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM))[:, None]
    index = tl.arange(0, PADDED_HEAD_DIM)[None, :]  # rotary pairs are adjacent in this order, in both memory layouts
    if INTERLEAVED:  # noqa: SIM108
        channel = index
    else:
        channel = index // 2 + index % 2 * (HEAD_DIM // 2)
    pointers = x + token * stride + head * HEAD_DIM + channel
    mask = (head < num_heads) & (index < HEAD_DIM)
    y = tl.load(pointers, mask, 0).to(tl.float32)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / HEAD_DIM + eps)
        y *= tl.load(norm_weight + channel, index < HEAD_DIM, 0).to(tl.float32)
    if rope_cos_sin is not None:
        real, imaginary = tl.split(tl.reshape(y, HEADS_PER_PROGRAM, PADDED_HEAD_DIM // 2, 2))
        cos_sin = tl.load(rope_cos_sin + token * HEAD_DIM + index, index < HEAD_DIM, 0)
        cos, sin = tl.split(tl.reshape(cos_sin, 1, PADDED_HEAD_DIM // 2, 2))
        rotated = tl.join(real * cos - imaginary * sin, imaginary * cos + real * sin)
        y = tl.reshape(rotated, HEADS_PER_PROGRAM, PADDED_HEAD_DIM)
    tl.store(pointers, y, mask)
