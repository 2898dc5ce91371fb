"""Quantization of f32 values to GGUF's block formats, on the host.

Q8_0 produces the same bytes as the gguf package, several times as fast. That package cannot write K-quants, and does
not search for the other formats' scales as sd-cli does. The quantizers here try three candidate scales per group and
keep the one with the least squared error. The candidates were tuned on Gaussian, heavy-tailed and trained weights,
where they match the error of ggml's 20 or 40 candidates.

A block's bytes depend only on that block's values. This rules out inexact uses of `torch.sum`, matmuls and fused
multiply-adds, whose rounding depends on an element's SIMD lane or thread partition.

Except for Q8_0, the block index is the last axis during quantization, so that every operation, including bit packing,
runs over long contiguous rows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sdcli.checkpoints.formats import Format

Margins = tuple[tuple[float, float], ...]

_CHUNK_ELEMENTS = 1 << 20  # small enough that the temporaries stay in the cache


def quantize_blocks(block_format: Format, values: Tensor) -> Tensor:
    """Return `values` as flat uint8 blocks. A NaN or an infinity makes the scale of only its block non-finite."""
    if block_format.name not in SUPPORTED_FORMATS:
        raise ValueError(f"{block_format.name} cannot be written: it has no quantizer")
    if values.shape[-1] % block_format.block_values:
        raise ValueError(
            f"rows of {values.shape[-1]} values do not divide into {block_format.name} blocks "
            f"of {block_format.block_values} values"
        )
    blocks = values.detach().reshape(-1, block_format.block_values)
    packed = blocks.new_empty((len(blocks), block_format.block_bytes), dtype=torch.uint8)
    blocks_per_chunk = _CHUNK_ELEMENTS // block_format.block_values
    for start in range(0, len(blocks), blocks_per_chunk):
        chunk, out = blocks[start : start + blocks_per_chunk].float(), packed[start : start + blocks_per_chunk]
        if block_format.name == "Q8_0":
            _quantize_q8_0(chunk, out)
        else:
            # The extra axis enables multithreading: torch copies a 2D transpose on one thread.
            out[None] = torch.cat(_QUANTIZERS[block_format.name](_transpose_blocks(chunk))).T
    return packed.view(-1)


def _transpose_blocks(blocks: Tensor) -> Tensor:
    """Return a transposed copy of `blocks`. Gathering whole cache lines first doubles the speed."""
    cache_lines = blocks.unflatten(1, (-1, 16)).transpose(0, 1).contiguous()
    return cache_lines.mT.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _invert_or_zero(divisors: Tensor) -> Tensor:
    """Return `1 / divisors`, with 0 where that is not finite."""
    return divisors.reciprocal().nan_to_num_(0, 0, 0)


def _encode_f16(scales: Tensor) -> Tensor:
    return scales.half().view(-1, 1).view(torch.uint8).T


def _pack_fields(fields: Tensor, bits: int, group_size: int = 1) -> Tensor:
    """Pack rows of `bits`-bit `fields` into rows of bytes.

    Each group of `group_size` bytes takes its lowest fields from `group_size` adjacent rows, its next fields from the
    following rows, and so on.
    """
    planes = fields.view(-1, 8 // bits, group_size, fields.shape[-1]).unbind(1)
    packed = planes[0].clone()
    for index, plane in enumerate(planes[1:], 1):
        packed.add_(plane, alpha=1 << index * bits)
    return packed.flatten(0, 1)


def _cast_to_bytes(codes: Tensor) -> Tensor:
    return codes.to(torch.int8).view(torch.uint8).view(-1, codes.shape[-1])


def _find_extremum(values: Tensor) -> Tensor:
    """Return the signed value of largest magnitude along axis -2."""
    low, high = values.amin(-2, keepdim=True), values.amax(-2, keepdim=True)
    return torch.where(high > -low, high, low)


def _quantize_q8_0(blocks: Tensor, out: Tensor) -> None:
    magnitudes = blocks.abs()
    scales = magnitudes.amax(1, keepdim=True) / 127
    out[:, :2] = scales.half().view(torch.uint8)
    # Round half away from zero. Adding exactly 0.5 would also round the largest float below 0.5 up to 1.
    out[:, 2:].view(torch.int8).copy_(magnitudes.mul_(_invert_or_zero(scales)).add_(0.5 - 2**-25).copysign_(blocks))


def _pack_legacy_codes(codes: Tensor, bits: int) -> list[Tensor]:
    """Pack the `codes` of a format that predates K-quants: Q4_0, Q4_1, Q5_0 or Q5_1."""
    return [_pack_fields(codes, 4, 16)] if bits == 4 else [_pack_fields(codes >> 4, 1), _pack_fields(codes & 15, 4, 16)]


def _quantize_legacy_symmetric(x: Tensor, bits: int, extremum_codes: tuple[float, ...]) -> list[Tensor]:
    zero_point = 1 << bits - 1
    scales = _round_scale_to_f16(_search_symmetric_scales(x[None], zero_point, extremum_codes))[0]
    x.mul_(_invert_or_zero(scales)).round_().clamp_(-zero_point, zero_point - 1)
    return [_encode_f16(scales), *_pack_legacy_codes(_cast_to_bytes(x).add_(zero_point), bits)]


def _quantize_legacy_asymmetric(x: Tensor, bits: int, margins: Margins) -> list[Tensor]:
    max_code = (1 << bits) - 1
    low = x.amin(0, keepdim=True) + 0.0  # normalizes -0.0: which zero `amin` returns depends on the SIMD lane
    fit = _search_asymmetric_scales(x.sub_(low)[None], low[None], max_code, margins, nonpositive_intercept=False)
    scales, mean_codes, mean = (parameter[0] for parameter in fit)
    scales = _round_scale_to_f16(scales)
    mins = (mean - scales * mean_codes).half().float()
    x.add_(low - mins).mul_(_invert_or_zero(scales)).round_().clamp_(0, max_code)
    return [_encode_f16(scales), _encode_f16(mins), *_pack_legacy_codes(_cast_to_bytes(x), bits)]


def _sum_groups(terms: Tensor) -> Tensor:
    """Return each group's sum, added in a fixed order. Overwrites `terms`."""
    while (half_size := terms.shape[1] // 2) > 1:
        terms = terms[:, :half_size].add_(terms[:, half_size:])
    return terms[:, :1] + terms[:, 1:]


def _round_scale_to_f16(scales: Tensor) -> Tensor:
    """Round `scales` to f16, with subnormals rounded away from zero: rounding down would clip the group scales."""
    return (scales + scales.sign() * 2**-25).half().float()


def _search_symmetric_scales(x: Tensor, zero_point: int, extremum_codes: tuple[float, ...]) -> Tensor:
    """Return the best scale of each group of `x`, [groups, group_size, blocks], for codes offset by `zero_point`.

    Each candidate maps the group's extremum to minus one of `extremum_codes`, and is the least-squares scale for the
    resulting codes.
    """
    codes, products = torch.empty_like(x), torch.empty_like(x)
    extrema = _find_extremum(x)
    inverse_extrema = _invert_or_zero(extrema)
    best_gain, scales = torch.zeros_like(extrema), extrema / -zero_point
    for extremum_code in extremum_codes:
        torch.mul(x, inverse_extrema * -extremum_code, out=codes).round_().clamp_(-zero_point, zero_point - 1)
        dot_product = _sum_groups(torch.mul(x, codes, out=products))
        candidate = dot_product / _sum_groups(codes.mul_(codes))
        gain = candidate * dot_product  # the reduction in squared error
        scales, best_gain = torch.where(gain > best_gain, candidate, scales), torch.maximum(gain, best_gain)
    return scales


def _quantize_k_symmetric(
    x: Tensor, zero_point: int, scale_zero_point: int, extremum_codes: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block scale, the signed group scales and the unsigned codes of `x`, in groups of 16."""
    x = x.view(16, 16, -1)
    scales = _search_symmetric_scales(x, zero_point, extremum_codes)
    block_scale = _round_scale_to_f16(_find_extremum(scales[:, 0]) / -scale_zero_point)
    scale_codes = (scales * _invert_or_zero(block_scale)).round_().clamp_(-scale_zero_point, scale_zero_point - 1)
    x.mul_(_invert_or_zero(scale_codes * block_scale)).round_().clamp_(-zero_point, zero_point - 1)
    return block_scale, _cast_to_bytes(scale_codes), _cast_to_bytes(x).add_(zero_point)


def _search_asymmetric_scales(
    shifted: Tensor, low: Tensor, max_code: int, margins: Margins, nonpositive_intercept: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each group's scale, mean code and mean value, for codes from 0 to `max_code`.

    `shifted` is the values minus `low`. Each candidate extends the code range by one pair of `margins`, and is the
    least-squares line through the resulting codes. Margins are below half a step, so no code needs clamping.
    """
    group_size, value_range = shifted.shape[1], shifted.amax(1, keepdim=True) + 0.0
    inverse_range, codes, products = _invert_or_zero(value_range), torch.empty_like(shifted), torch.empty_like(shifted)
    shifted_mean = _sum_groups(products.copy_(shifted)) / group_size
    mean = shifted_mean + low
    best_gain, scales, mean_codes = torch.full_like(low, -torch.inf), value_range / max_code, torch.zeros_like(low)
    for lower_margin, upper_margin in margins:
        code_range = max_code + lower_margin + upper_margin
        torch.mul(shifted, inverse_range * code_range, out=codes).sub_(lower_margin).round_()
        code_sum = codes.sum(1, keepdim=True)  # small integers, so exact in any order
        mean_code = code_sum / group_size
        covariance = _sum_groups(torch.mul(shifted, codes, out=products)) - shifted_mean * code_sum
        square_sum = _sum_groups(codes.mul_(codes))
        candidate = covariance * _invert_or_zero(square_sum - mean_code * code_sum)
        gain = candidate * covariance
        if nonpositive_intercept:  # refit the few lines with a positive intercept through the origin
            refit_indices = (candidate * mean_code < mean).nonzero(as_tuple=True)
            dot_product = covariance[refit_indices] + mean[refit_indices] * code_sum[refit_indices]
            candidate[refit_indices] = dot_product / square_sum[refit_indices]
            gain[refit_indices] = candidate[refit_indices] * dot_product - mean[refit_indices].square() * group_size
        has_higher_gain = gain > best_gain
        scales, mean_codes = (
            torch.where(has_higher_gain, candidate, scales),
            torch.where(has_higher_gain, mean_code, mean_codes),
        )
        best_gain = torch.maximum(gain, best_gain)
    return scales, mean_codes, mean


def _quantize_k_asymmetric(
    x: Tensor, group_size: int, max_code: int, max_scale_code: int, margins: Margins
) -> tuple[Tensor, ...]:
    """Return the bytes of the two block scales, the group scales, the group minimums and the codes of `x`."""
    x = x.view(256 // group_size, group_size, -1)
    low = x.amin(1, keepdim=True).clamp_(max=0)  # the format can only subtract a minimum
    scales, mean_codes, mean = _search_asymmetric_scales(
        x.sub_(low), low, max_code, margins, nonpositive_intercept=True
    )
    block_scale, scale_codes = _quantize_scales(scales, max_scale_code)
    scales = scale_codes * block_scale
    # Derive the minimums from the rounded scales, so that each line still passes through its group's mean.
    min_scale, min_codes = _quantize_scales((scales * mean_codes - mean).clamp_(min=0), max_scale_code)
    codes = x.add_(low + min_codes * min_scale).mul_(_invert_or_zero(scales)).round_().clamp_(0, max_code)
    return (
        torch.cat([_encode_f16(block_scale), _encode_f16(min_scale)]),
        _cast_to_bytes(scale_codes),
        _cast_to_bytes(min_codes),
        _cast_to_bytes(codes),
    )


def _quantize_scales(magnitudes: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    block_scale = _round_scale_to_f16(magnitudes.amax(0) / max_code)
    return block_scale, (magnitudes * _invert_or_zero(block_scale)).round_().clamp_(0, max_code)


def _quantize_q2_k(x: Tensor) -> list[Tensor]:
    block_scales, scales, mins, codes = _quantize_k_asymmetric(x, 16, 3, 15, margins=((0.4, 0.4), (0.4, 0), (0, 0.4)))
    return [scales | mins << 4, _pack_fields(codes, 2, 32), block_scales]


def _quantize_q3_k(x: Tensor) -> list[Tensor]:
    block_scale, scales, codes = _quantize_k_symmetric(x, 4, 32, extremum_codes=(4.4, 3.9, 3.2))
    scales += 32
    packed_scales = [_pack_fields(scales & 15, 4, 8), _pack_fields(scales >> 4, 2, 4)]
    return [_pack_fields(codes >> 2, 1, 32), _pack_fields(codes & 3, 2, 32), *packed_scales, _encode_f16(block_scale)]


def _pack_6bit_scales(scales: Tensor, mins: Tensor) -> list[Tensor]:
    """Pack eight 6-bit `scales` and `mins`. Groups 4-7 store their top two bits in the unused bits of groups 0-3."""
    return [*(codes[:4] | codes[4:] >> 4 << 6 for codes in (scales, mins)), scales[4:] & 15 | mins[4:] << 4]


def _quantize_q4_k(x: Tensor) -> list[Tensor]:
    block_scales, scales, mins, codes = _quantize_k_asymmetric(
        x, 32, 15, 63, margins=((0.2, 0.2), (-0.2, 0.4), (0.4, -0.2))
    )
    return [block_scales, *_pack_6bit_scales(scales, mins), _pack_fields(codes, 4, 32)]


def _quantize_q5_k(x: Tensor) -> list[Tensor]:
    block_scales, scales, mins, codes = _quantize_k_asymmetric(
        x, 32, 31, 63, margins=((0, 0), (0.2, -0.7), (-0.2, 0.2))
    )
    return [
        block_scales,
        *_pack_6bit_scales(scales, mins),
        _pack_fields(codes >> 4, 1, 32),
        _pack_fields(codes & 15, 4, 32),
    ]


def _quantize_q6_k(x: Tensor) -> list[Tensor]:
    block_scale, scales, codes = _quantize_k_symmetric(x, 32, 128, extremum_codes=(32, 31, 30))
    return [_pack_fields(codes & 15, 4, 64), _pack_fields(codes >> 4, 2, 32), scales, _encode_f16(block_scale)]


# A quantizer takes values shaped [block_size, blocks], may overwrite them, and returns one row per byte of a block.
_QUANTIZERS: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "Q4_0": partial(_quantize_legacy_symmetric, bits=4, extremum_codes=(8.4, 7.8, 7.2)),
    "Q5_0": partial(_quantize_legacy_symmetric, bits=5, extremum_codes=(16.2, 15.6, 15)),
    "Q4_1": partial(_quantize_legacy_asymmetric, bits=4, margins=((0.2, 0.2), (-0.2, 0.4), (0.4, -0.2))),
    "Q5_1": partial(_quantize_legacy_asymmetric, bits=5, margins=((0, 0), (0.2, -0.7), (-0.2, 0.2))),
    "Q2_K": _quantize_q2_k,
    "Q3_K": _quantize_q3_k,
    "Q4_K": _quantize_q4_k,
    "Q5_K": _quantize_q5_k,
    "Q6_K": _quantize_q6_k,
}
SUPPORTED_FORMATS = frozenset({"Q8_0", *_QUANTIZERS})
