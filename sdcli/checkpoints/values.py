"""Reads the values of a small tensor without torch, for planning."""

import struct
from itertools import product
from operator import mul

from sdcli.checkpoints.tensors import TensorRef, compute_row_major_strides

MAX_BYTES = 1 << 20
STRUCT_CODES = {"F64": "d", "F32": "f", "F16": "e", "BF16": "f"}


def read_floats(ref: TensorRef) -> list[float]:
    """Return the values in row-major order, or [] if the tensor is not a small floating-point one."""
    struct_code, element_bytes = STRUCT_CODES.get(ref.format.name), ref.format.block_bytes
    if not struct_code or not ref.element_count or max(ref.span_bytes, ref.element_count * element_bytes) > MAX_BYTES:
        return []
    with ref.file.open("rb") as file:
        file.seek(ref.offset)
        data = file.read(ref.span_bytes)
    padding = bytes(struct.calcsize(struct_code) - element_bytes)  # a bfloat16 is the high half of a float32
    strides = ref.strides or compute_row_major_strides(ref.shape)
    offsets = (element_bytes * sum(map(mul, index, strides)) for index in product(*map(range, ref.shape)))
    return [struct.unpack(f"<{struct_code}", padding + data[offset : offset + element_bytes])[0] for offset in offsets]
