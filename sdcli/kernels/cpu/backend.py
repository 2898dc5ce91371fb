"""CPU kernels, which need less arithmetic than the reference and work on chunks that fit the cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.cpu import int8_matmul, winograd
from sdcli.kernels.reference import CACHE_LINE_ELEMENTS, AffineParameters, FoldedGroupNorm, GroupNorm, Kernels, Norm
from sdcli.kernels.weight import StorageFormat, Weight
from sdcli.specs.network_config import MIN_FUSED_CHANNELS

WEIGHT_CHUNK_ELEMENTS = 1 << 22  # converted to f32 at a time
HALF_PRECISION_BAND_ELEMENTS = 1 << 20
ELEMENTWISE_CHUNK_ELEMENTS = 1 << 18
GELU_SLOPE = torch.tensor(math.sqrt(8 / math.pi))
MAX_BMM_ROWS = 768
FEED_FORWARD_CHUNK_ROWS, FEED_FORWARD_CHUNK_COLUMNS = 2048, 1280
MAX_IM2COL_PIXELS = 192
# With AVX-512, oneDNN multiplies a sixth faster than MKL on AMD processors. With AVX2 it is slower than MKL.
PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _store_scaled(out: Tensor, values: Tensor, factor: float, accumulate: bool) -> Tensor:
    """Write `values * factor` to `out`, or add it to `out` if `accumulate`."""
    return out.add_(values, alpha=factor) if accumulate else torch.mul(values, factor, out=out)


class HalfCpuKernels(Kernels):
    """CPU kernels for f16 and bf16."""

    def apply_convolution(self, x: Tensor, layer: AffineParameters, stride: int, padding: int) -> Tensor:
        """Convolve in bands of rows: without half-precision instructions, torch first copies the input nine times."""
        if stride != 1 or padding != 1 or x.numel() <= HALF_PRECISION_BAND_ELEMENTS:
            return super().apply_convolution(x, layer, stride, padding)
        y = x.new_empty(*x.shape[:3], layer.weight.shape[0])
        for rows in iter_slices(x.shape[1], max(HALF_PRECISION_BAND_ELEMENTS // x[:, 0].numel(), 8)):
            top = max(rows.start - 1, 0)
            band = super().apply_convolution(x[:, top : rows.stop + 1], layer, stride, padding)
            y[:, rows] = band[:, rows.start - top : rows.stop - top]
        return y


class CpuKernels(Kernels):
    """CPU kernels for f32."""

    def _multiply_into(self, out: Tensor, x: Tensor, weight: Tensor, accumulate: bool) -> Tensor:
        """Write `x @ weight.T` to `out`, or add it to `out` if `accumulate`."""
        inverse_scale = 1 / self.linear_scale
        x = x if inverse_scale == 1 else x * self.linear_scale
        if PREFER_ONEDNN:
            product = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
            return _store_scaled(out, product, inverse_scale, accumulate)
        # With few input rows, it is faster if each thread multiplies the weight rows that it has just upcast.
        thread_count = torch.get_num_threads()
        batched_count = len(weight) - len(weight) % (thread_count * CACHE_LINE_ELEMENTS)
        if len(x) > MAX_BMM_ROWS:
            batched_count = 0
        if batched_count:
            thread_weights = weight[:batched_count].unflatten(0, (thread_count, -1))
            products = torch.bmm(x.expand(thread_count, -1, -1), thread_weights.mT)
            destination = out[:, :batched_count].unflatten(1, (thread_count, -1))
            _store_scaled(destination, products.transpose(0, 1), inverse_scale, accumulate)
        if batched_count < len(weight):
            out[:, batched_count:].addmm_(x, weight[batched_count:].T, beta=accumulate, alpha=inverse_scale)
        return out

    def linear(self, x: Tensor, layer: AffineParameters, residual: Tensor | None = None) -> Tensor:
        out_features, in_features = layer.weight.shape[0], x.shape[-1]
        if residual is not None and len(residual) > len(x):  # the output broadcasts to a larger batch
            return self.linear(x, layer) + residual
        if layer.weight.uses_8bit_matmul:
            return int8_matmul.linear(x, layer, residual)
        y = torch.empty(*x.shape[:-1], out_features)
        addends = [addend.expand_as(y) for addend in (residual, layer.bias) if addend is not None]
        if len(addends) == 2:
            torch.add(addends[0], addends[1], out=y)
        elif addends:
            y.copy_(addends[0])
        inputs, outputs = layer.weight.transform_input(x.reshape(-1, in_features)), y.view(-1, out_features)
        max_length = WEIGHT_CHUNK_ELEMENTS // in_features
        alignment = CACHE_LINE_ELEMENTS * torch.get_num_threads()
        for chunk in iter_slices(
            out_features, max_length, alignment if alignment <= max_length else CACHE_LINE_ELEMENTS
        ):
            # Not bound to a variable, which would keep one chunk allocated while the next is converted.
            self._multiply_into(
                outputs[:, chunk], inputs, layer.weight.get_rows(chunk, self.dtype).flatten(1), bool(addends)
            )
        return y

    def apply_geglu_feed_forward(
        self, x: Tensor, up_proj: AffineParameters, down_proj: AffineParameters, residual: Tensor
    ) -> Tensor:
        if up_proj.weight.uses_8bit_matmul and down_proj.weight.uses_8bit_matmul:
            return int8_matmul.apply_geglu_feed_forward(x, up_proj, down_proj, residual)
        if any(layer.weight.storage_format is not StorageFormat.STANDARD for layer in (up_proj, down_proj)):
            # These formats rotate whole input rows, so the columns cannot be chunked.
            y = residual.clone()
            input_chunks = x.contiguous().view(-1, x.shape[-1]).split(FEED_FORWARD_CHUNK_ROWS)
            output_chunks = y.view(-1, y.shape[-1]).split(FEED_FORWARD_CHUNK_ROWS)
            for inputs, outputs in zip(input_chunks, output_chunks, strict=True):
                outputs.copy_(super().apply_geglu_feed_forward(inputs, up_proj, down_proj, outputs))
            return y
        y = residual.clone() if down_proj.bias is None else residual + down_proj.bias
        inputs, outputs, intermediate_size = x.flatten(0, -2), y.view(-1, y.shape[-1]), down_proj.weight.shape[1]
        for columns in iter_slices(intermediate_size, FEED_FORWARD_CHUNK_COLUMNS, CACHE_LINE_ELEMENTS):
            gate_columns = slice(columns.start + intermediate_size, columns.stop + intermediate_size)
            value_proj, gate_proj = self._select_outputs(up_proj, columns), self._select_outputs(up_proj, gate_columns)
            down_weight = down_proj.weight.get_columns(columns, self.dtype)
            for rows in iter_slices(len(inputs), FEED_FORWARD_CHUNK_ROWS):
                hidden = torch.ops.aten.gelu_(self.linear(inputs[rows], gate_proj))
                hidden.mul_(self.linear(inputs[rows], value_proj))
                self._multiply_into(outputs[rows], hidden, down_weight, accumulate=True)
        return y

    def _select_outputs(self, layer: AffineParameters, features: slice) -> AffineParameters:
        """Return the part of `layer` that computes the output `features`, in the compute dtype."""
        weight = Weight.from_tensor(layer.weight.get_rows(features, self.dtype))
        return AffineParameters(weight, None if layer.bias is None else layer.bias[features])

    def apply_activation(self, x: Tensor, gated: bool, out: Tensor | None = None) -> Tensor:
        out_features = x.shape[-1] // 2 if gated else x.shape[-1]
        if out is None:
            out = x.new_empty(*x.shape[:-1], out_features) if gated else x
        inputs, outputs = x.view(-1, x.shape[-1]), out.view(-1, out_features)
        for rows in iter_slices(len(inputs), ELEMENTWISE_CHUNK_ELEMENTS // out_features):
            chunk = inputs[rows]
            if gated:
                super().apply_activation(chunk, gated, outputs[rows])
            else:  # (1 + tanh(u)) / 2 equals sigmoid(2u), which torch computes in half the time
                logits = torch.addcmul(GELU_SLOPE, chunk, chunk, value=0.044715 * GELU_SLOPE.item()).mul_(chunk)
                torch.mul(chunk, logits.sigmoid_(), out=outputs[rows])
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squared_norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        return (x * squared_norms.div_(len(weight)).add_(eps).rsqrt_()).mul_(weight)

    def apply_qk_norm_and_rope(
        self,
        x: Tensor,
        head_dim: int,
        norm_weight: Tensor | None,
        eps: float,
        rope_cos_sin: Tensor | None,
        interleaved: bool,
    ) -> None:
        if norm_weight is None or rope_cos_sin is None or not interleaved:
            return super().apply_qk_norm_and_rope(x, head_dim, norm_weight, eps, rope_cos_sin, interleaved)
        for rows in iter_slices(len(x), ELEMENTWISE_CHUNK_ELEMENTS // x.shape[-1]):
            heads = x[rows].unflatten(-1, (-1, head_dim))
            normalized = self.rms_norm(heads, norm_weight, eps)
            source, destination = (
                torch.view_as_complex(values.unflatten(-1, (-1, 2))) for values in (normalized, heads)
            )
            torch.mul(source, torch.view_as_complex(rope_cos_sin[rows, None]), out=destination)

    def group_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return super().group_norm(x, self._ensure_folded(x, norm))

    def _ensure_folded(self, x: Tensor, norm: Norm) -> FoldedGroupNorm:
        return self.fold_group_norm(norm, self.compute_moments(x)) if isinstance(norm, GroupNorm) else norm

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
        if layer.weight.uses_8bit_matmul:
            assert stride == padding == 1
            y = int8_matmul.conv2d(self.prepare_conv_input(x, norm, False), layer, upsample)
            return y if residual is None else y + residual
        use_winograd = stride == padding == 1 and min(layer.weight.shape[:2]) >= MIN_FUSED_CHANNELS
        if not use_winograd and x.shape[:3].numel() * (4 if upsample else 1) <= MAX_IM2COL_PIXELS * stride**2:
            # With so few pixels, oneDNN takes longer to reorder the weights than to convolve, so use im2col.
            x = F.pad(self.prepare_conv_input(x, norm, upsample), (0, 0, *[padding] * 4))
            weight = Weight.from_tensor(layer.weight.fetch_without_upcast(self.dtype).permute(0, 2, 3, 1))
            patches = x.unfold(1, 3, stride).unfold(2, 3, stride).movedim(3, -1)
            return self.linear(patches.flatten(3), AffineParameters(weight, layer.bias), residual)
        if not use_winograd:
            return super().conv2d(
                x, layer, norm=norm, upsample=upsample, stride=stride, padding=padding, residual=residual
            )
        if residual is not None and len(residual) > len(x):
            return self.conv2d(x, layer, norm=norm, upsample=upsample) + residual
        if norm:
            scale, shift = self._ensure_folded(x, norm)

        def fill_band(images: slice, rows: slice, band: Tensor) -> None:
            if norm:
                F.silu(torch.addcmul(shift[images], x[images, rows], scale[images], out=band), inplace=True)
            else:
                band.copy_(x[images, rows])

        return winograd.conv2d(
            x.shape, fill_band, layer.weight.fetch_without_upcast(self.dtype), layer.bias, upsample, residual
        )
