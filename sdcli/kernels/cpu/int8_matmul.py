"""int8 matmuls through oneDNN, which on x86 are at least twice as fast as f32."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.reference import CACHE_LINE_ELEMENTS, AffineParameters
from sdcli.kernels.weight import StorageFormat, Weight
from sdcli.quantization.row_scaled import normalize_rows, round_to_low_byte

# Without VNNI, pairs of products are summed in 16 bits, which would saturate if the inputs used all 8 bits.
ZERO_POINT = 128 if torch.cpu._is_vnni_supported() else 64
INPUT_CHUNK_ELEMENTS, WEIGHT_CHUNK_ELEMENTS, OUTPUT_CHUNK_ELEMENTS = 1 << 20, 1 << 22, 1 << 20
MIN_CHUNK_ROWS = 768  # amortizes the weight reordering that oneDNN performs in every matmul


def _quantize_activations(x: Tensor, rotation_size: int) -> tuple[Tensor, Tensor]:
    """Return the uint8 codes of the matrix `x`, and one scale per row."""
    codes, scales = torch.empty(x.shape, dtype=torch.uint8), torch.empty(len(x), 1)
    for rows in iter_slices(len(x), INPUT_CHUNK_ELEMENTS // x.shape[1]):
        values, scales[rows] = normalize_rows(x[rows], rotation_size, ZERO_POINT - 1)
        codes[rows] = round_to_low_byte(values, ZERO_POINT)
    return codes, scales


class PrepackedChunk(NamedTuple):
    """The weights of some output channels, in oneDNN's layout. A convolution's rows are grouped by kernel tap."""

    output_channels: slice
    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def multiply_inputs(self, input_codes: Tensor) -> Tensor:
        """Return `input_codes` times the transposed weights, in f32. The caller applies the input scales."""
        return torch.ops.onednn.qlinear_pointwise(
            input_codes, 1.0, ZERO_POINT, self.codes, self.scales, self.zero_points, None, 1.0, 0, torch.float32,
            "none", [], "",
        )  # fmt: skip


class PrepackedWeight(Weight):
    """A resident weight that is converted to oneDNN's layout once, at load time."""

    storage_format = StorageFormat.PREQUANTIZED_8BIT

    def __init__(self, weight: Weight) -> None:
        self.shape, self.rotation_size = weight.shape, weight.rotation_size
        self.prepacked_chunks = list(_iter_prepacked_chunks(weight))


def _iter_prepacked_chunks(weight: Weight) -> Iterator[PrepackedChunk]:
    if isinstance(weight, PrepackedWeight):
        yield from weight.prepacked_chunks
        return
    out_channels, in_channels = weight.shape[:2]
    tap_count = math.prod(weight.shape[2:])
    for channels in iter_slices(out_channels, WEIGHT_CHUNK_ELEMENTS // (in_channels * tap_count), CACHE_LINE_ELEMENTS):
        codes, scales = weight.get_8bit_rows(channels)
        # Always copy: this fills the cache in a third of the time that oneDNN's strided reads would take.
        codes = torch.cat(codes.view(-1, tap_count, in_channels).unbind(1))
        prepacked, zero_points = (
            torch.ops.onednn.qlinear_prepack(codes, None),
            torch.zeros(len(codes), dtype=torch.long),
        )
        yield PrepackedChunk(channels, prepacked, scales.flatten().repeat(tap_count), zero_points)


def _iter_row_chunks(row_count: int, out_features: int) -> Iterator[slice]:
    return iter_slices(row_count, max(OUTPUT_CHUNK_ELEMENTS // out_features, MIN_CHUNK_ROWS))


def _multiply_into(
    out: Tensor, x: Tensor, layer: AffineParameters, chunks: Iterable[PrepackedChunk], residual: Tensor | None = None
) -> Tensor:
    """Write `x @ layer.weight.T + layer.bias + residual` to `out`. `chunks` are the prepacked `layer.weight`."""
    codes, scales = _quantize_activations(x, layer.weight.rotation_size)
    for chunk in chunks:
        for rows in _iter_row_chunks(len(x), len(chunk.scales)):
            products, destination = chunk.multiply_inputs(codes[rows]), out[rows, chunk.output_channels]
            if layer.bias is None:
                torch.mul(products, scales[rows], out=destination)
            else:
                torch.addcmul(layer.bias[chunk.output_channels], products, scales[rows], out=destination)
            if residual is not None:
                destination.add_(residual[rows, chunk.output_channels])
    return out


def linear(x: Tensor, layer: AffineParameters, residual: Tensor | None) -> Tensor:
    out_features = layer.weight.shape[0]
    y = torch.empty(*x.shape[:-1], out_features)
    residual_rows = None if residual is None else residual.expand_as(y).reshape(-1, out_features)
    chunks = _iter_prepacked_chunks(layer.weight)
    _multiply_into(y.view(-1, out_features), x.reshape(-1, x.shape[-1]), layer, chunks, residual_rows)
    return y


def apply_geglu_feed_forward(
    x: Tensor, up_proj: AffineParameters, down_proj: AffineParameters, residual: Tensor
) -> Tensor:
    """Process `x` in chunks of rows, so that the hidden activations stay in the cache."""
    inputs, residual_rows, y = x.flatten(0, -2), residual.flatten(0, -2), torch.empty(residual.shape)
    up_chunks, down_chunks = (list(_iter_prepacked_chunks(layer.weight)) for layer in (up_proj, down_proj))
    up_features, outputs = up_proj.weight.shape[0], y.view_as(residual_rows)
    for rows in _iter_row_chunks(len(inputs), up_features):
        projected = torch.empty(rows.stop - rows.start, up_features)
        value, gate = _multiply_into(projected, inputs[rows], up_proj, up_chunks).chunk(2, 1)
        hidden = torch.ops.aten.gelu_(gate).mul_(value)
        _multiply_into(outputs[rows], hidden, down_proj, down_chunks, residual_rows[rows])
    return y


def conv2d(x: Tensor, layer: AffineParameters, upsample: bool) -> Tensor:
    """Multiply each pixel by all nine kernel taps in one matmul, then add each product to the pixel at its offset."""
    batch_size, height, width, in_channels = x.shape
    factor = 2 if upsample else 1
    codes, scales = _quantize_activations(x.reshape(-1, in_channels), layer.weight.rotation_size)
    codes, scales = codes.view(x.shape), scales.view(batch_size, height, 1, width, 1, 1)
    y = torch.zeros(batch_size, height * factor + 2, width * factor + 2, layer.weight.shape[0])
    for chunk in _iter_prepacked_chunks(layer.weight):
        for rows in iter_slices(height, MIN_CHUNK_ROWS // (batch_size * width)):
            products = chunk.multiply_inputs(codes[:, rows].reshape(-1, in_channels))
            tap_products = products.view(*scales[:, rows].shape[:-1], 9, -1).unbind(-2)
            for tap, (row_offset, column_offset) in zip(tap_products, product((2, 1, 0), repeat=2), strict=True):
                shifted = y[:, row_offset:, column_offset:, chunk.output_channels]
                destination = shifted[:, rows.start * factor : rows.stop * factor, : width * factor]
                destination.unflatten(2, (-1, factor)).unflatten(1, (-1, factor)).addcmul_(tap, scales[:, rows])
    y = y[:, 1:-1, 1:-1]
    return y.contiguous() if layer.bias is None else y + layer.bias
