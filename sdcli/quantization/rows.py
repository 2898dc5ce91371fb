"""Conversion between rows of f32 values and every writable format. For OrbitQuant, the f32 rows are rotated rows."""

import math

import torch
from torch import Tensor

from sdcli.checkpoints.formats import Format
from sdcli.quantization import orbit
from sdcli.quantization.dequantize import dequantize_blocks
from sdcli.quantization.quantize import quantize_blocks


def get_torch_dtype(scalar_format: Format) -> torch.dtype:
    return getattr(torch, scalar_format.torch_name)


def compute_fp8_scale(target_format: Format, max_magnitude: float) -> float:
    """Return the scale that brings `max_magnitude` within the range of `target_format`.

    It is a power of two, so scaling is exact, and a tensor's rows round the same way together or separately.
    """
    if not 0 < max_magnitude < math.inf:
        return 1
    format_max = torch.finfo(get_torch_dtype(target_format)).max
    return 2.0 ** max(math.ceil(math.log2(max_magnitude / format_max)), -126)


def encode_rows(target_format: Format, rows: Tensor, fp8_scale: float = 1) -> tuple[Tensor, Tensor | None]:
    """Return `rows` as flat bytes in `target_format`, and each row's scale or norm if the format has one."""
    if target_format.is_orbit:
        return orbit.quantize_rows(rows, target_format.block_bytes)
    if target_format.is_packed:
        return quantize_blocks(target_format, rows.flatten()), None
    values = (rows / fp8_scale if target_format.is_fp8 else rows).to(get_torch_dtype(target_format))
    scales = rows.new_full((len(rows),), fp8_scale) if target_format.is_fp8 else None
    return values.view(-1).view(torch.uint8), scales


def decode_rows(stored_format: Format, data: Tensor, scales: Tensor | None) -> Tensor:
    """Invert `encode_rows`. The result is a matrix if there are `scales`, and otherwise flat."""
    if scales is not None and stored_format.is_orbit:
        return orbit.dequantize_rows(data, scales, stored_format.block_bytes)
    if stored_format.is_packed:
        values = dequantize_blocks(stored_format, data, torch.float32)
    else:
        values = data.view(get_torch_dtype(stored_format)).float()
    return values if scales is None else values.view(len(scales), -1).mul_(scales[:, None])
