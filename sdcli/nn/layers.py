"""Layers that load their parameters from a `Scope` and compute with its kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.kernels.reference import GroupNorm
from sdcli.nn.scope import Scope


class Linear:
    """A linear layer. It also serves as a 1x1 convolution, since images are channels-last."""

    def __init__(self, scope: Scope) -> None:
        self.kernels, self.parameters = scope.kernels, scope.load_affine()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.linear(x, self.parameters, residual)


class RmsNorm:
    def __init__(self, scope: Scope, eps: float = 1e-6) -> None:
        self.kernels, self.weight, self.eps = scope.kernels, scope.load_vector("weight"), eps

    def __call__(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(x, self.weight if scale is None else self.weight * scale, self.eps)


class LayerNorm:
    def __init__(self, scope: Scope, eps: float = 1e-5) -> None:
        self.kernels, self.eps = scope.kernels, eps
        self.weight, self.bias = scope.load_vector("weight"), scope.load_vector("bias")

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class Conv:
    """A 3x3 convolution. With `norm`, the input is first normalized and passed through SiLU."""

    def __init__(
        self,
        scope: Scope,
        norm: GroupNorm | RmsNorm | None = None,
        *,
        upsample: bool = False,
        stride: int = 1,
        padding: int = 1,
    ) -> None:
        self.kernels, self.parameters = scope.kernels, scope.load_affine()
        weight = self.parameters.weight
        if len(weight.shape) == 5:  # a causal 3D convolution applies only its last temporal slice to a single frame
            self.parameters = self.parameters._replace(weight=weight.select_last_frame(self.kernels.dtype))
        self.resolve_norm = scope.make_norm_resolver(norm, scope.kernels) if isinstance(norm, GroupNorm) else None
        self.pixel_norm = norm if isinstance(norm, RmsNorm) else None
        self.upsample, self.stride, self.padding = upsample, stride, padding
        self.circular_padding = scope.circular_padding

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.kernels.prepare_allocation(x.nbytes * (4 if self.upsample else 1))
        x = F.silu(self.pixel_norm(x), inplace=True) if self.pixel_norm else x
        norm = self.resolve_norm(x) if self.resolve_norm else None
        stride, padding = self.stride, self.padding
        if not (padding and any(self.circular_padding)):
            return self.kernels.conv2d(
                x, self.parameters, norm=norm, upsample=self.upsample, stride=stride, padding=padding, residual=residual
            )
        # The kernels only pad with zeros, so pad the input circularly and crop the outputs that saw those zeros.
        x = pad_image(self.kernels.prepare_conv_input(x, norm, self.upsample), self.circular_padding, stride, stride)
        y = self.kernels.conv2d(x, self.parameters, stride=stride)[:, 1:-1, 1:-1]
        return y.contiguous() if residual is None else y + residual


def pad_image(x: Tensor, circular_padding: tuple[bool, bool], before: int, after: int) -> Tensor:
    """Pad the height and the width of `x`: circularly on each axis set in `circular_padding`, otherwise with zeros."""
    for axis, is_circular in enumerate(circular_padding, start=1):
        if is_circular:
            repeat_count = -(-max(before, after) // x.shape[axis])
            repeated = torch.cat([x] * repeat_count, axis) if repeat_count > 1 else x
            leading = repeated.narrow(axis, repeated.shape[axis] - before, before)
            trailing = repeated.narrow(axis, 0, after)
            x = torch.cat([leading, x, trailing], axis)
        else:
            x = F.pad(x, (*(0, 0) * (3 - axis), before, after))
    return x


class MlpEmbedder:
    """Two linear layers with SiLU between them, which embed a timestep or a pooled vector."""

    def __init__(self, scope: Scope, layer_names: tuple[str, str] = ("in_layer", "out_layer")) -> None:
        self.in_layer, self.out_layer = (Linear(scope / name) for name in layer_names)

    def __call__(self, x: Tensor) -> Tensor:
        return self.out_layer(F.silu(self.in_layer(x)))


class QKNormRope:
    """Updates queries and keys in place: per-head RMSNorm, if the scope has weights for `norm_names`, then RoPE."""

    def __init__(
        self,
        scope: Scope,
        head_dim: int,
        norm_names: tuple[str, str] = ("", ""),
        eps: float = 1e-6,
        interleaved: bool = True,
    ) -> None:
        self.kernels, self.head_dim, self.eps, self.interleaved = scope.kernels, head_dim, eps, interleaved
        weight_names = (f"{name}.weight" for name in norm_names)
        self.norm_weights = [scope.load_vector(name) if name in scope else None for name in weight_names]

    def __call__(self, q: Tensor, k: Tensor, rope_cos_sin: Tensor | None) -> None:
        for x, weight in zip((q, k), self.norm_weights, strict=True):
            if weight is not None or rope_cos_sin is not None:
                self.kernels.apply_qk_norm_and_rope(x, self.head_dim, weight, self.eps, rope_cos_sin, self.interleaved)


def get_sinusoidal_embedding(values: Tensor, embedding_dim: int) -> Tensor:
    """Return the cosines, then the sines, of `values` at geometrically spaced frequencies (Vaswani et al., 2017).

    The result is f32, because half precision cannot represent a fractional timestep.
    """
    half_dim = embedding_dim // 2
    frequencies = torch.exp(torch.arange(half_dim, dtype=torch.float32) * (-math.log(10000) / half_dim))
    angles = values.float()[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
