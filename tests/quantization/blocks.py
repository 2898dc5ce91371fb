"""Random quantized blocks, and their dequantization by the reference libraries."""

import gguf
import numpy as np
import torch
from torch import Tensor

from sdcli.checkpoints.formats import NF4, Format


def make_random_blocks(block_format: Format, block_count: int) -> Tensor:
    """Return blocks of random bytes, so the scales include subnormals, infinities and NaNs."""
    generator = torch.Generator().manual_seed(block_count)
    data = torch.randint(256, (block_count, block_format.block_bytes), dtype=torch.uint8, generator=generator)
    if block_format == NF4:
        data[:, :4] = torch.rand(block_count, 1, generator=generator).view(torch.uint8)
    return data.view(-1)


def dequantize_with_reference(block_format: Format, data: Tensor) -> Tensor:
    if block_format == NF4:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        blocks = data.view(-1, NF4.block_bytes)
        scales = blocks[:, :4].flatten().clone().view(torch.float32)
        shape = torch.Size((len(blocks), NF4.block_values))
        state = QuantState(scales, shape, blocksize=NF4.block_values, quant_type="nf4", dtype=torch.float32)
        return dequantize_4bit(blocks[:, 4:].reshape(-1, 1), state).flatten()
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType[block_format.name]))


def assert_identical(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
