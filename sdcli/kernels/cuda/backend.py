"""Triton kernels for NVIDIA GPUs from Ampere on. Matmuls and convolutions use cuBLAS and cuDNN.

Each Triton kernel reads its input once and computes in f32. None is specialized on a token or pixel count, so a new
image size needs no compilation. Triton launches on the current device, so every launch selects its tensor's device.
"""

import torch
from torch import Tensor

from sdcli.checkpoints.formats import Format
from sdcli.kernels.cuda import activations, dequantize, fp8, normalization, rope
from sdcli.kernels.reference import AffineParameters, GroupNorm, Kernels, Norm
from sdcli.kernels.weight import StorageFormat


class CudaKernels(Kernels):
    def apply_affine(self, x: Tensor, layer: AffineParameters) -> Tensor:
        if not layer.weight.uses_8bit_matmul:
            return super().apply_affine(x, layer)
        with torch.cuda.device_of(x):
            if layer.weight.storage_format is StorageFormat.PREQUANTIZED_8BIT:
                weight_codes, weight_scales = layer.weight.get_8bit_rows(slice(0, layer.weight.shape[0]))
            else:
                weight_codes, weight_scales = fp8.quantize_rows(layer.weight.to_dense(self.dtype))
            codes, scales = fp8.quantize_rows(x.reshape(-1, x.shape[-1]).contiguous())
        y = torch._scaled_mm(
            codes, weight_codes.T, scales, weight_scales.T, layer.bias, out_dtype=self.dtype, use_fast_accum=True
        )
        return y.view(*x.shape[:-1], -1)

    def dequantize_blocks(self, block_format: Format, data: Tensor, dtype: torch.dtype) -> Tensor:
        if block_format.name in dequantize.SUPPORTED_FORMATS:
            return dequantize.dequantize_blocks(block_format, data, dtype)
        return super().dequantize_blocks(block_format, data, dtype)

    def has_fused_dequantizer(self, stored_format: Format) -> bool:
        return stored_format.name in dequantize.SUPPORTED_FORMATS or super().has_fused_dequantizer(stored_format)

    def scale_rows(self, rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if (
            rows.dtype == torch.float8_e4m3fn
            and rows.is_cuda
            and torch.cuda.get_device_capability(rows.device) < (8, 9)
        ):
            return super().scale_rows(rows, scales, dtype)  # Triton cannot load E4M3 below compute capability 8.9
        with torch.cuda.device_of(rows):
            return fp8.scale_rows(rows, scales, dtype)

    def apply_geglu_feed_forward(
        self, x: Tensor, up_proj: AffineParameters, down_proj: AffineParameters, residual: Tensor
    ) -> Tensor:
        with torch.cuda.device_of(x):
            return self.linear(activations.apply_activation(self.linear(x, up_proj), "geglu"), down_proj, residual)

    def apply_activation(self, x: Tensor, gated: bool, out: Tensor | None = None) -> Tensor:
        with torch.cuda.device_of(x):
            return activations.apply_activation(x, "swiglu" if gated else "gelu", out)

    def apply_qk_norm_and_rope(
        self,
        x: Tensor,
        head_dim: int,
        norm_weight: Tensor | None,
        eps: float,
        rope_cos_sin: Tensor | None,
        interleaved: bool,
    ) -> None:
        with torch.cuda.device_of(x):
            rope.apply_qk_norm_and_rope(x, head_dim, norm_weight, eps, rope_cos_sin, interleaved)

    def group_norm(self, x: Tensor, norm: Norm, silu: bool = False) -> Tensor:
        x = x.contiguous()
        with torch.cuda.device_of(x):
            folded = normalization.fold_group_norm(x, norm) if isinstance(norm, GroupNorm) else norm
            return normalization.apply_folded_norm(x, folded, silu)

    def prepare_conv_input(self, x: Tensor, norm: Norm | None, upsample: bool) -> Tensor:
        return super().prepare_conv_input(x if norm is None else self.group_norm(x, norm, silu=True), None, upsample)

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
        if layer.bias is None or (residual is not None and (residual.ndim != 4 or len(residual) > len(x))):
            return super().conv2d(
                x, layer, norm=norm, upsample=upsample, stride=stride, padding=padding, residual=residual
            )
        without_bias = layer._replace(bias=None)
        y = self.apply_convolution(self.prepare_conv_input(x, norm, upsample), without_bias, stride, padding)
        with torch.cuda.device_of(y):
            return activations.add_bias_and_residual(y, layer.bias, residual)
