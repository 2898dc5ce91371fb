"""Dequantization of block formats with torch operators, on the device that stores the blocks.

Each dequantizer takes bytes shaped [blocks, block_bytes] and returns the f32 values in order, in any shape. Nothing
here synchronizes with the device, and tables are uploaded once, so a second call can be captured in a CUDA graph.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sdcli.checkpoints.formats import Format

NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def dequantize_blocks(block_format: Format, data: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of `data`, a flat uint8 tensor of whole blocks, computed in f32 and cast to `dtype`."""
    if not len(data):
        return data.to(dtype)
    if data.storage_offset() % math.gcd(block_format.block_bytes, 4):  # `view(dtype)` requires aligned storage
        data = data.clone()
    return _DEQUANTIZERS[block_format.name](data.view(-1, block_format.block_bytes)).view(-1).to(dtype)


def apply_convrot(rows: Tensor, group_size: int) -> Tensor:
    """Apply ComfyUI's convrot, a self-inverse Hadamard rotation, to each group of `group_size` columns of `rows`.

    Integer `rows` are returned as f32.
    """
    if group_size < 1 or group_size != 4 ** (group_size.bit_length() // 2) or rows.shape[-1] % group_size:
        raise ValueError(
            f"convrot group_size={group_size} must be a power of four that divides {rows.shape[-1]} columns"
        )
    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    # The rotation is a Kronecker power, so it equals small factors applied along separate axes.
    stride = 1
    while stride < group_size:
        factor_size = group_size if group_size == 64 else min(16, group_size // stride)
        factor = _get_hadamard_matrix(factor_size, values.dtype, rows.device)
        values = (
            values.reshape(-1, factor_size) @ factor if stride == 1 else factor @ values.view(-1, factor_size, stride)
        )
        stride *= factor_size
    return values.view(rows.shape).to(rows.dtype if rows.is_floating_point() else values.dtype)


@cache
def _get_hadamard_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    base_matrix = 0.5 - torch.eye(4, dtype=dtype, device="cpu").flip(0)
    return (
        base_matrix
        if size == 4
        else torch.kron(base_matrix, _get_hadamard_matrix(size // 4, dtype, torch.device("cpu")))
    ).to(device)


@cache
def _get_table(name: str, device: torch.device) -> Tensor:
    with torch.device("cpu"):
        table = _build_table(name)
    return table.to(device, torch.float32)


def _build_table(name: str) -> Tensor:
    if name == "NF4":  # the two values of each byte
        levels = torch.tensor(NF4_LEVELS)
        return torch.cartesian_prod(levels, levels)
    if name == "signs":
        return 1 - 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)
    if name == "e8m0":  # halved, as are the e4m3 scales, because gguf's FP4 levels are doubled
        return torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)])

    from gguf import quants  # slow to import, and the common formats do not need it

    if name == "e4m3":
        return torch.from_numpy(quants.NVFP4.ue4m3_to_fp32(torch.arange(256).byte().numpy())).float()
    if name == "even_parity_signs":  # seven signs are stored; the eighth makes the number of negatives even
        return _build_table("signs")[list(quants.IQ2_XXS.ksigns)]
    quant_type = getattr(quants, name)
    if quant_type.grid_hex is None:
        return torch.tensor(quant_type.kvalues)
    quant_type.init_grid()
    return torch.tensor(quant_type.grid[0, 0])


def _lookup_codes(name: str, codes: Tensor) -> Tensor:
    return _get_table(name, codes.device).index_select(0, codes.int().reshape(-1)).view(len(codes), -1)


def _read_f16(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _read_uint16(byte_pairs: Tensor) -> Tensor:
    """Return `byte_pairs` as unsigned 16-bit integers, stored in int32."""
    return byte_pairs.view(torch.int16).int() & 0xFFFF


def _unpack_fields(
    packed: Tensor, bits: int, group_size: int = 1, *, field_count: int = 0, left_shift: int = 0
) -> Tensor:
    """Split each integer of `packed` into `field_count` fields of `bits` bits, each shifted left by `left_shift`.

    By default `field_count` is `8 // bits`. Each group of `group_size` integers supplies the lowest field of every
    integer, then the next field, and so on.
    """
    # The CPU vectorizes only long contiguous loops, so do the bit operations before interleaving.
    groups = packed.contiguous().view(len(packed), -1, group_size)
    mask = ((1 << bits) - 1) << left_shift
    shifts = [field * bits - left_shift for field in range(field_count or 8 // bits)]

    def extract_plane(shift: int) -> Tensor:
        if shift == 0:
            return groups & mask
        return (groups >> shift if shift > 0 else groups << -shift).bitwise_and_(mask)

    return torch.stack([extract_plane(shift) for shift in shifts], 2).view(len(packed), -1)


def _subtract_zero_point(codes: Tensor, zero_point: int) -> Tensor:
    return codes.view(torch.int8).sub_(zero_point)


def _scale_codes(codes: Tensor, scales: Tensor) -> Tensor:
    """Multiply each of a block's `scales` by an equal group of its `codes`. f32 `codes` are overwritten."""
    return codes.float().view(*scales.shape, -1).mul_(scales[..., None])


def _dequantize_q4_0(blocks: Tensor) -> Tensor:
    return _scale_codes(_subtract_zero_point(_unpack_fields(blocks[:, 2:], 4, 16), 8), _read_f16(blocks, 0))


def _dequantize_q4_1(blocks: Tensor) -> Tensor:
    return _scale_codes(_unpack_fields(blocks[:, 4:], 4, 16), _read_f16(blocks, 0)).add_(
        _read_f16(blocks, 2)[..., None]
    )


def _unpack_5bit_codes(blocks: Tensor) -> Tensor:
    return _unpack_fields(blocks[:, -16:], 4, 16).bitwise_or_(_unpack_fields(blocks[:, -20:-16], 1, left_shift=4))


def _dequantize_q5_0(blocks: Tensor) -> Tensor:
    return _scale_codes(_subtract_zero_point(_unpack_5bit_codes(blocks), 16), _read_f16(blocks, 0))


def _dequantize_q5_1(blocks: Tensor) -> Tensor:
    return _scale_codes(_unpack_5bit_codes(blocks), _read_f16(blocks, 0)).add_(_read_f16(blocks, 2)[..., None])


def _dequantize_q8_0(blocks: Tensor) -> Tensor:
    return _scale_codes(blocks[:, 2:].view(torch.int8), _read_f16(blocks, 0))


def _dequantize_q2_k(blocks: Tensor) -> Tensor:
    scales, mins = _read_f16(blocks, 80) * (blocks[:, :16] & 15), _read_f16(blocks, 82) * (blocks[:, :16] >> 4)
    return _scale_codes(_unpack_fields(blocks[:, 16:80], 2, 32), scales).sub_(mins[..., None])


def _dequantize_q3_k(blocks: Tensor) -> Tensor:
    scales = _unpack_fields(blocks[:, 96:104], 4, 8) | _unpack_fields(blocks[:, 104:108], 2, 4, left_shift=4)
    codes = _unpack_fields(blocks[:, 32:96], 2, 32).bitwise_or_(_unpack_fields(blocks[:, :32], 1, 32, left_shift=2))
    return _scale_codes(_subtract_zero_point(codes, 4), _read_f16(blocks, 108) * _subtract_zero_point(scales, 32))


def _apply_6bit_scales_and_mins(blocks: Tensor, codes: Tensor) -> Tensor:
    """Dequantize Q4_K or Q5_K `codes`, which have a 6-bit scale and minimum for each of eight groups.

    Groups 4-7 store their top two bits in the unused bits of groups 0-3.
    """
    # Process four groups per 32-bit word, because the CPU is slow on rows of four bytes.
    scales, mins, nibbles = blocks[:, 4:16].view(torch.int32).unbind(1)
    unpacked = []
    for low_groups, high_groups in ((scales, nibbles), (mins, nibbles >> 4)):
        unpacked.append(
            torch.stack([low_groups & 0x3F3F3F3F, high_groups & 0x0F0F0F0F | low_groups >> 2 & 0x30303030], 1)
        )
    scales, mins = (
        _read_f16(blocks, 0) * unpacked[0].view(torch.uint8),
        _read_f16(blocks, 2) * unpacked[1].view(torch.uint8),
    )
    return _scale_codes(codes, scales).sub_(mins[..., None])


def _dequantize_q4_k(blocks: Tensor) -> Tensor:
    return _apply_6bit_scales_and_mins(blocks, _unpack_fields(blocks[:, 16:], 4, 32))


def _dequantize_q5_k(blocks: Tensor) -> Tensor:
    return _apply_6bit_scales_and_mins(
        blocks, _unpack_fields(blocks[:, 48:], 4, 32).bitwise_or_(_unpack_fields(blocks[:, 16:48], 1, 32, left_shift=4))
    )


def _dequantize_q6_k(blocks: Tensor) -> Tensor:
    codes = _unpack_fields(blocks[:, :128], 4, 64).bitwise_or_(_unpack_fields(blocks[:, 128:192], 2, 32, left_shift=4))
    return _scale_codes(_subtract_zero_point(codes, 32), _read_f16(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def _apply_xxs_signs_and_scales(blocks: Tensor, grid: Tensor, words: Tensor, scale_factor: float) -> Tensor:
    """Dequantize an XXS format, where each of `words` has four 7-bit sign codes and a 4-bit scale for 32 values."""
    words = words.clone(memory_format=torch.contiguous_format).view(torch.int32).view(len(blocks), 8)
    grid.mul_(_lookup_codes("even_parity_signs", _unpack_fields(words, 7, field_count=4)))
    return _scale_codes(grid, _read_f16(blocks, 0) * ((words >> 28 & 15).float() + 0.5) * scale_factor)


def _dequantize_iq2_xxs(blocks: Tensor) -> Tensor:
    groups = blocks[:, 2:].unflatten(1, (8, 8))
    return _apply_xxs_signs_and_scales(blocks, _lookup_codes("IQ2_XXS", groups[..., :4]), groups[..., 4:], 0.25)


def _dequantize_iq3_xxs(blocks: Tensor) -> Tensor:
    return _apply_xxs_signs_and_scales(blocks, _lookup_codes("IQ3_XXS", blocks[:, 2:66]), blocks[:, 66:], 0.5)


def _read_iq2_scales(blocks: Tensor) -> Tensor:
    return _read_f16(blocks, 0) * (_unpack_fields(blocks[:, -8:], 4).float() + 0.5) * 0.25


def _dequantize_iq2_xs(blocks: Tensor) -> Tensor:
    words = _read_uint16(blocks[:, 2:66])
    return _scale_codes(
        _lookup_codes("IQ2_XS", words & 511).mul_(_lookup_codes("even_parity_signs", words >> 9)),
        _read_iq2_scales(blocks),
    )


def _dequantize_iq2_s(blocks: Tensor) -> Tensor:
    grid = _lookup_codes("IQ2_S", blocks[:, 2:34] | _unpack_fields(blocks[:, 66:74], 2).int() << 8)
    return _scale_codes(grid.mul_(_lookup_codes("signs", blocks[:, 34:66])), _read_iq2_scales(blocks))


def _dequantize_iq3_s(blocks: Tensor) -> Tensor:
    grid = _lookup_codes("IQ3_S", blocks[:, 2:66] | _unpack_fields(blocks[:, 66:74], 1).int() << 8)
    return _scale_codes(
        grid.mul_(_lookup_codes("signs", blocks[:, 74:106])),
        _read_f16(blocks, 0) * (2 * _unpack_fields(blocks[:, 106:], 4) + 1),
    )


def _lookup_iq1_grid(low_bits: Tensor, high_bits: Tensor, is_delta_negative: Tensor) -> Tensor:
    """Return groups of the ternary grid, offset by 1/8, or by -1/8 where `is_delta_negative` is 1."""
    grid = _lookup_codes("IQ1_S", low_bits | high_bits.int() << 8)
    return grid.view(*is_delta_negative.shape, -1).add_(0.125 - 0.25 * is_delta_negative.float()[..., None])


def _dequantize_iq1_s(blocks: Tensor) -> Tensor:
    words = _read_uint16(blocks[:, 34:])
    grid = _lookup_iq1_grid(blocks[:, 2:34], _unpack_fields(words, 3, field_count=4), words >> 15)
    return _scale_codes(grid, _read_f16(blocks, 0) * (2 * (words >> 12 & 7) + 1))


def _dequantize_iq1_m(blocks: Tensor) -> Tensor:
    nibbles = _unpack_fields(blocks[:, 32:48], 4)
    # The block's f16 scale is stored in the top nibbles of the four words that contain the 3-bit scales.
    scale = _read_f16(blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0, 0)
    scales = scale * (2 * _unpack_fields(_read_uint16(blocks[:, 48:]), 3, field_count=4) + 1)
    return _scale_codes(_lookup_iq1_grid(blocks[:, :32], nibbles & 7, nibbles >> 3), scales)


def _dequantize_iq4_nl(blocks: Tensor) -> Tensor:
    return _scale_codes(_lookup_codes("IQ4_NL", _unpack_fields(blocks[:, 2:], 4, 16)), _read_f16(blocks, 0))


def _dequantize_iq4_xs(blocks: Tensor) -> Tensor:
    scales = _unpack_fields(blocks[:, 4:8], 4) | _unpack_fields(blocks[:, 2:4], 2, left_shift=4)
    return _scale_codes(
        _lookup_codes("IQ4_NL", _unpack_fields(blocks[:, 8:], 4, 16)),
        _read_f16(blocks, 0) * _subtract_zero_point(scales, 32),
    )


def _dequantize_tq1_0(blocks: Tensor) -> Tensor:
    # A byte is a base-3 fraction. Multiplying by 3**digit modulo 256 makes that digit the most significant.
    groups = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    shifted = torch.cat([group * 3**digit for group, digit_count in groups for digit in range(digit_count)], 1)
    return _scale_codes((shifted.short() * 3 >> 8) - 1, _read_f16(blocks, 52))


def _dequantize_tq2_0(blocks: Tensor) -> Tensor:
    return _scale_codes(_subtract_zero_point(_unpack_fields(blocks[:, :64], 2, 32), 1), _read_f16(blocks, 64))


def _dequantize_mxfp4(blocks: Tensor) -> Tensor:
    return _scale_codes(
        _lookup_codes("MXFP4", _unpack_fields(blocks[:, 1:], 4, 16)), _lookup_codes("e8m0", blocks[:, :1])
    )


def _dequantize_nvfp4(blocks: Tensor) -> Tensor:
    return _scale_codes(
        _lookup_codes("NVFP4", _unpack_fields(blocks[:, 4:], 4, 8)), _lookup_codes("e4m3", blocks[:, :4])
    )


def _dequantize_nf4(blocks: Tensor) -> Tensor:
    return _scale_codes(_lookup_codes("NF4", blocks[:, 4:]), blocks[:, :4].view(torch.float32))


_DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": _dequantize_q4_0,
    "Q4_1": _dequantize_q4_1,
    "Q5_0": _dequantize_q5_0,
    "Q5_1": _dequantize_q5_1,
    "Q8_0": _dequantize_q8_0,
    "Q2_K": _dequantize_q2_k,
    "Q3_K": _dequantize_q3_k,
    "Q4_K": _dequantize_q4_k,
    "Q5_K": _dequantize_q5_k,
    "Q6_K": _dequantize_q6_k,
    "IQ1_S": _dequantize_iq1_s,
    "IQ1_M": _dequantize_iq1_m,
    "IQ2_XXS": _dequantize_iq2_xxs,
    "IQ2_XS": _dequantize_iq2_xs,
    "IQ2_S": _dequantize_iq2_s,
    "IQ3_XXS": _dequantize_iq3_xxs,
    "IQ3_S": _dequantize_iq3_s,
    "IQ4_NL": _dequantize_iq4_nl,
    "IQ4_XS": _dequantize_iq4_xs,
    "TQ1_0": _dequantize_tq1_0,
    "TQ2_0": _dequantize_tq2_0,
    "MXFP4": _dequantize_mxfp4,
    "NVFP4": _dequantize_nvfp4,
    "NF4": _dequantize_nf4,
}
