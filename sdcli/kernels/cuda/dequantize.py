"""A Triton kernel that dequantizes blocks in one launch, to the same values as `quantization.dequantize`.

Each thread processes the adjacent values that fill one 16-byte store. They share a scale and their codes are adjacent,
so bit operations handle four codes at a time, one in each byte of a 32-bit word.

In the kernels, `block` points to each thread's block, and `index` is the index of its first value in that block.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcli.checkpoints.formats import Format
from sdcli.quantization.dequantize import NF4_LEVELS

SUPPORTED_FORMATS = frozenset({"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "NF4"})

_NUM_WARPS = 4
_STORES_PER_PROGRAM = 512  # four per thread, so that their loads overlap


def dequantize_blocks(block_format: Format, data: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of `data`, a flat uint8 tensor of whole blocks, as `dtype`: bf16, f16 or f32."""
    if block_format.name not in SUPPORTED_FORMATS:
        raise ValueError(f"no Triton kernel dequantizes block_format={block_format.name}")
    if data.data_ptr() % math.gcd(block_format.block_bytes, 4):  # a misaligned load would invalidate the CUDA context
        data = data.clone()
    block_count = len(data.view(-1, block_format.block_bytes))
    values = data.new_empty(block_count * block_format.block_values, dtype=dtype)
    if block_count:
        constants = _get_kernel_constants(block_format, dtype)
        program_count = -(-values.nbytes // (16 * _STORES_PER_PROGRAM))
        with torch.cuda.device_of(data):
            _dequantize_kernel[(program_count,)](
                data, values, _get_nf4_levels(data.device), block_count, **constants, num_warps=_NUM_WARPS
            )
    return values


def _get_kernel_constants(block_format: Format, dtype: torch.dtype) -> dict[str, str | int]:
    return {
        "FORMAT": block_format.name,
        "BLOCK_SIZE": block_format.block_values,
        "BLOCK_BYTES": block_format.block_bytes,
        "VALUES_PER_STORE": 16 // dtype.itemsize,
        "STORE_COUNT": _STORES_PER_PROGRAM,
    }


@cache
def _get_nf4_levels(device: torch.device) -> Tensor:
    return torch.tensor(NF4_LEVELS, dtype=torch.float32, device=device)


@triton.jit
def _load_as(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(pointer.to(tl.pointer_type(dtype)))


@triton.jit
def _load_f16(pointer: tl.tensor) -> tl.tensor:
    return _load_as(pointer, tl.float16).to(tl.float32)


@triton.jit
def _load_byte(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _convert_to_float(byte: tl.tensor, zero_point: tl.constexpr) -> tl.tensor:
    """Return `byte - zero_point` through the mantissa of 2**23: an add is four times as fast as a conversion."""
    return (byte | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero_point)


@triton.jit
def _load_bit_fields(
    block: tl.tensor, index: tl.tensor, BITS: tl.constexpr, GROUP_BYTES: tl.constexpr, BLOCK_BYTES: tl.constexpr
) -> tl.tensor:
    """Return the fields `index` to `index + 3`, one in each byte.

    Each group of `GROUP_BYTES` bytes supplies the lowest field of every byte, then the next field, and so on.
    """
    pointer = block + (index // (GROUP_BYTES * 8 // BITS) * GROUP_BYTES + index % GROUP_BYTES)
    if BLOCK_BYTES % 4 == 0:
        word = _load_as(pointer, tl.int32)
    else:  # every other block is only 2-byte aligned
        word = _load_as(pointer, tl.uint16).to(tl.int32) | _load_as(pointer + 2, tl.uint16).to(tl.int32) << 16
    if BITS < 8:
        word = word >> index // GROUP_BYTES % (8 // BITS) * BITS & ((1 << BITS) - 1) * 0x01010101
    return word


@triton.jit
def _load_codes(block: tl.tensor, index: tl.tensor, FORMAT: tl.constexpr, BLOCK_BYTES: tl.constexpr) -> tl.tensor:
    """Return the unsigned codes `index` to `index + 3`, one in each byte."""
    if FORMAT == "Q8_0":
        word = _load_bit_fields(block + 2, index, 8, 32, BLOCK_BYTES) ^ ~0x7F7F7F7F
    elif FORMAT == "Q2_K":
        word = _load_bit_fields(block + 16, index, 2, 32, BLOCK_BYTES)
    elif FORMAT == "Q3_K":
        word = (
            _load_bit_fields(block + 32, index, 2, 32, BLOCK_BYTES)
            | _load_bit_fields(block, index, 1, 32, BLOCK_BYTES) << 2
        )
    elif FORMAT == "Q4_K":
        word = _load_bit_fields(block + 16, index, 4, 32, BLOCK_BYTES)
    elif FORMAT == "Q5_K":
        word = (
            _load_bit_fields(block + 48, index, 4, 32, BLOCK_BYTES)
            | _load_bit_fields(block + 16, index, 1, 32, BLOCK_BYTES) << 4
        )
    elif FORMAT == "Q6_K":
        word = (
            _load_bit_fields(block, index, 4, 64, BLOCK_BYTES)
            | _load_bit_fields(block + 128, index, 2, 32, BLOCK_BYTES) << 4
        )
    else:
        word = _load_bit_fields(block + (BLOCK_BYTES - 16), index, 4, 16, BLOCK_BYTES)
        if FORMAT == "Q5_0" or FORMAT == "Q5_1":  # the multiplication moves bit k to bit 4 of byte k
            word |= (_load_byte(block + (BLOCK_BYTES - 20) + index // 8) >> index % 8 & 15) * 0x02040810 & 0x10101010
    return word


@triton.jit
def _load_6bit_scale(pointer: tl.tensor, group: tl.tensor, IS_MIN: tl.constexpr) -> tl.tensor:
    """Return the scale or minimum of a Q4_K or Q5_K `group`. Groups 4-7 store their top bits with groups 0-3."""
    base_byte = _load_byte(pointer + 4 * IS_MIN + group % 4)
    split_value = _load_byte(pointer + 8 + group % 4) >> 4 * IS_MIN & 15 | base_byte >> 6 << 4
    return _convert_to_float(tl.where(group < 4, base_byte & 63, split_value), 0)


@triton.jit
def _scale_codes(block: tl.tensor, index: tl.tensor, codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    # Every product here is exact in f32, so a fused multiply-add gives the same result.
    if FORMAT == "Q8_0":
        values = _convert_to_float(codes, 128) * _load_f16(block)[:, None]
    elif FORMAT == "Q4_0":
        values = _convert_to_float(codes, 8) * _load_f16(block)[:, None]
    elif FORMAT == "Q5_0":
        values = _convert_to_float(codes, 16) * _load_f16(block)[:, None]
    elif FORMAT == "Q4_1" or FORMAT == "Q5_1":
        values = _convert_to_float(codes, 0) * _load_f16(block)[:, None] + _load_f16(block + 2)[:, None]
    elif FORMAT == "Q2_K":
        scale_and_min = _load_byte(block + index // 16)
        scale, minimum = (
            _load_f16(block + 80) * _convert_to_float(scale_and_min & 15, 0),
            _load_f16(block + 82) * _convert_to_float(scale_and_min >> 4, 0),
        )
        values = _convert_to_float(codes, 0) * scale[:, None] - minimum[:, None]
    elif FORMAT == "Q3_K":
        low = _load_byte(block + 96 + index // 16 % 8) >> index // 128 * 4 & 15
        high = _load_byte(block + 104 + index // 16 % 4) >> index // 64 * 2 & 3
        values = (
            _convert_to_float(codes, 4) * (_load_f16(block + 108) * _convert_to_float(low | high << 4, 32))[:, None]
        )
    elif FORMAT == "Q6_K":
        values = (
            _convert_to_float(codes, 32)
            * (_load_f16(block + 208) * _convert_to_float(_load_byte(block + 192 + index // 16) ^ 128, 128))[:, None]
        )
    else:
        scale, minimum = (
            _load_f16(block) * _load_6bit_scale(block + 4, index // 32, 0),
            _load_f16(block + 2) * _load_6bit_scale(block + 4, index // 32, 1),
        )
        values = _convert_to_float(codes, 0) * scale[:, None] - minimum[:, None]
    return values


@triton.jit(do_not_specialize=["data", "block_count"])
def _dequantize_kernel(
    data: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    block_count: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    VALUES_PER_STORE: tl.constexpr,
    STORE_COUNT: tl.constexpr,
) -> None:
    first_block = tl.program_id(0) * (STORE_COUNT * VALUES_PER_STORE // BLOCK_SIZE)
    offset = tl.arange(0, STORE_COUNT) * VALUES_PER_STORE
    column = tl.arange(0, VALUES_PER_STORE)[None, :]
    block_index, index = offset // BLOCK_SIZE, offset % BLOCK_SIZE
    # Threads past the end read the last block again, so that no load needs a mask.
    block = (
        data
        + first_block.to(tl.int64) * BLOCK_BYTES
        + tl.minimum(block_index, block_count - first_block - 1) * BLOCK_BYTES
    )
    if FORMAT == "NF4":
        word = _load_as(block + 4 + index // 8 * 4, tl.int32) >> index % 8 * 4
        values = tl.load(levels + (word[:, None] >> (column ^ 1) * 4 & 15)) * _load_as(block, tl.float32)[:, None]
    else:
        words = _load_codes(block, index, FORMAT, BLOCK_BYTES)[:, None]
        if VALUES_PER_STORE == 8:
            words = tl.where(column < 4, words, _load_codes(block, index + 4, FORMAT, BLOCK_BYTES)[:, None])
        values = _scale_codes(block, index, words >> column % 4 * 8 & 255, FORMAT)
    tl.store(
        out + first_block.to(tl.int64) * BLOCK_SIZE + (offset[:, None] + column),
        values,
        (block_index < block_count - first_block)[:, None],
    )
