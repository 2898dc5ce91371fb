"""Safetensors files of any size: sparse, or with random weights that are written one tensor at a time."""

import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from sdcli.checkpoints.formats import FORMATS
from sdcli.checkpoints.tensors import Shape

POOL_VALUE_COUNT = (1 << 23) + 9  # odd, so that rows do not repeat


@cache
def _get_noise_pool(fan_in: int, dtype: torch.dtype) -> memoryview:
    noise = torch.empty(POOL_VALUE_COUNT).uniform_(-1, 1, generator=torch.Generator().manual_seed(fan_in))
    return noise.mul_(math.sqrt(3 / fan_in)).to(dtype).view(torch.uint8).numpy().data


def write_sparse(path: Path, shapes: Mapping[str, Shape], format_name: str = "F16") -> dict[str, tuple[int, int]]:
    """Write a sparse safetensors file of zeros, and return the start and end offset of each tensor in it."""
    byte_ranges, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + FORMATS[format_name].count_bytes(math.prod(shape))
        byte_ranges[name] = start, end
    header = {
        name: {"dtype": format_name, "shape": shapes[name], "data_offsets": byte_range}
        for name, byte_range in byte_ranges.items()
    }
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with path.open("wb") as file:
        data_start = file.write(struct.pack("<Q", len(header_bytes)) + header_bytes)
        file.truncate(data_start + end)
    return {name: (data_start + start, data_start + end) for name, (start, end) in byte_ranges.items()}


def write_random(path: Path, shapes: Mapping[str, Shape], dtype: torch.dtype) -> None:
    """Write random weights in `dtype` (f16 or bf16), scaled to keep activations near 1.

    Matrices with the same fan-in are slices of one noise pool.
    """
    byte_ranges = write_sparse(path, shapes, "F16" if dtype == torch.float16 else "BF16")

    def write_tensor(name: str) -> None:
        shape, (start, end) = shapes[name], byte_ranges[name]
        if max(shape) == math.prod(shape) and len(shape) != 2:
            data = torch.full(shape, 0.01 if name.endswith("bias") else 1, dtype=dtype).flatten().view(torch.uint8)
            os.pwrite(file.fileno(), data.numpy().data, start)
            return
        # T5 does not scale its attention logits, so its query weights are smaller.
        pool = _get_noise_pool(math.prod(shape[1:]) * (64 if "SelfAttention.q" in name else 1), dtype)
        pool_offset = zlib.crc32(name.encode()) % POOL_VALUE_COUNT * 2
        while start < end:
            start += os.pwrite(file.fileno(), pool[pool_offset:][: end - start], start)
            pool_offset = 0

    with path.open("r+b", buffering=0) as file, ThreadPoolExecutor() as executor:
        list(executor.map(write_tensor, shapes))
