from functools import reduce

import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sdcli.checkpoints.formats import FORMATS, GGUF_FORMATS
from sdcli.quantization.dequantize import apply_convrot, dequantize_blocks
from tests.quantization.blocks import assert_identical, dequantize_with_reference, make_random_blocks

# OrbitQuant is dequantized by whole rows, and is tested in test_orbit.py.
BLOCK_FORMATS = [
    block_format for block_format in FORMATS.values() if block_format.is_packed and not block_format.is_orbit
]
for_each_format = pytest.mark.parametrize("block_format", BLOCK_FORMATS, ids=lambda block_format: block_format.name)


def test_format_table_matches_gguf():
    for type_id, block_format in GGUF_FORMATS.items():
        if type_id not in gguf.GGMLQuantizationType:  # only sd-cli's own ggml has it
            assert not block_format.is_readable
            continue
        gguf_type = gguf.GGMLQuantizationType(type_id)
        assert block_format.name == gguf_type.name
        if block_format.is_readable:
            assert (block_format.block_values, block_format.block_bytes) == gguf.GGML_QUANT_SIZES[gguf_type]


def test_format_table_covers_every_type_that_gguf_dequantizes():
    for gguf_type, (_, nbytes) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.quants.dequantize(np.zeros(nbytes, np.uint8), gguf_type)
        except NotImplementedError:
            continue
        assert GGUF_FORMATS[gguf_type].is_readable, gguf_type.name


@for_each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dequantized_values_equal_the_reference(block_format, dtype):
    data = make_random_blocks(block_format, 1000)
    assert_identical(
        dequantize_blocks(block_format, data, dtype), dequantize_with_reference(block_format, data).to(dtype)
    )
    assert torch.equal(data, make_random_blocks(block_format, 1000))


@for_each_format
def test_dequantize_accepts_any_block_count_and_offset(block_format):
    for block_count in (1, 2, 5):
        data = make_random_blocks(block_format, block_count)
        for offset in (0, 1, 2, block_format.block_bytes):
            offset_data = torch.cat([data.new_zeros(offset), data])[offset:]
            assert_identical(
                dequantize_blocks(block_format, offset_data, torch.float32),
                dequantize_with_reference(block_format, data),
            )
    assert dequantize_blocks(block_format, data[:0], torch.float16).shape == (0,)


class DeviceOnlyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in (*args, result):
            if isinstance(tensor, torch.Tensor):
                assert tensor.is_meta, func
                assert tensor.dtype not in (torch.int64, torch.float64), func
        return result


@for_each_format
def test_second_call_uses_no_host_tensors(block_format):
    data = make_random_blocks(block_format, 4).to("meta")  # reading a value of a meta tensor also raises
    dequantize_blocks(block_format, data, torch.float16)
    with DeviceOnlyMode():
        assert dequantize_blocks(block_format, data, torch.float16).shape == (4 * block_format.block_values,)


@pytest.mark.gpu
@for_each_format
def test_dequantized_values_on_gpu_equal_the_reference(block_format):
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        pytest.skip("no GPU")
    data = make_random_blocks(block_format, 1000)
    values = dequantize_blocks(block_format, data.to(device)[block_format.block_bytes :], torch.float32)
    assert_identical(values, dequantize_with_reference(block_format, data)[block_format.block_values :])


@pytest.mark.parametrize("power", range(6))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_convrot_applies_the_regular_hadamard_matrix(power, dtype):
    base_matrix = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
    rotation, group_size = reduce(torch.kron, [base_matrix] * power, torch.ones(1, 1)), 4**power
    rows = torch.randint(-127, 128, (5, 3 * group_size), generator=torch.Generator().manual_seed(0)).float()
    expected = (rows.view(-1, group_size) @ rotation).view_as(rows)
    assert_identical(
        apply_convrot(rows.to(dtype), group_size), expected.to(dtype) if dtype.is_floating_point else expected
    )


@pytest.mark.parametrize("group_size", [0, 2, 8, 12, 256])
def test_convrot_rejects_invalid_group_sizes(group_size):
    with pytest.raises(ValueError, match="power of four"):
        apply_convrot(torch.zeros(4, 192), group_size)
