"""The storage formats of tensor elements: scalar dtypes and block quantizations."""

import math
from typing import NamedTuple


class Format(NamedTuple):
    name: str  # the dtype name in safetensors or GGUF
    block_bytes: int
    torch_name: str = ""  # empty if torch has no such dtype
    block_values: int = 1
    is_readable: bool = True
    activation_bits: int = 0  # nonzero only for OrbitQuant

    @property
    def is_float(self) -> bool:
        return "float" in self.torch_name

    @property
    def is_packed(self) -> bool:
        return self.block_values > 1

    @property
    def is_fp8(self) -> bool:
        return "float8" in self.torch_name

    @property
    def is_orbit(self) -> bool:
        return bool(self.activation_bits)

    def has_same_encoding(self, other: "Format") -> bool:
        """Return whether data in this format is also valid, byte for byte, in `other`."""
        return self == other or (self.is_orbit and other.is_orbit and self.block_bytes == other.block_bytes)

    def mark_unreadable(self, name: str) -> "Format":
        """Return an unreadable format called `name` with the same block size, for size reports and error messages."""
        return Format(name, self.block_bytes, "", self.block_values, is_readable=False)

    def count_bytes(self, value_count: int) -> int:
        return -(-value_count // self.block_values) * self.block_bytes


SCALAR_FORMATS = (
    Format("F64", 8, "float64"),
    Format("F32", 4, "float32"),
    Format("F16", 2, "float16"),
    Format("BF16", 2, "bfloat16"),
    Format("F8_E4M3", 1, "float8_e4m3fn"),
    Format("F8_E5M2", 1, "float8_e5m2"),
    Format("I64", 8, "int64"),
    Format("I32", 4, "int32"),
    Format("I16", 2, "int16"),
    Format("I8", 1, "int8"),
    Format("U64", 8, "uint64"),
    Format("U32", 4, "uint32"),
    Format("U16", 2, "uint16"),
    Format("U8", 1, "uint8"),
    Format("BOOL", 1, "bool"),
)
# By GGUF type ID: the name, the values per block and the bytes per block. A test compares these with the gguf package,
# which is too slow to import here.
_GGUF_BLOCK_LAYOUTS = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
}
_GGUF_BLOCK_FORMATS = {
    type_id: Format(name, block_bytes, "", value_count)
    for type_id, (name, value_count, block_bytes) in _GGUF_BLOCK_LAYOUTS.items()
}
NF4 = Format("NF4", 36, "", 64)  # in memory: an f32 scale, then the codes; bitsandbytes stores them separately
# A block of eight N-bit codes occupies N bytes. The scale of a row is its norm.
ORBIT_FORMATS = tuple(
    Format(f"ORBIT_W{weight_bits}A{activation_bits}", weight_bits, "", 8, activation_bits=activation_bits)
    for weight_bits in (2, 3, 4, 8)
    for activation_bits in (4, 8, 16)
)
ORBIT_VERSION = 1
FORMATS = {
    storage_format.name: storage_format
    for storage_format in (*SCALAR_FORMATS, *_GGUF_BLOCK_FORMATS.values(), NF4, *ORBIT_FORMATS)
}


def make_unreadable_format(name: str, block_values: int = 8, block_bytes: int = 1) -> Format:
    """Return a format that can be reported and rejected by `name`, but not decoded.

    The default block is one bit per value, a lower bound for a format of unknown size.
    """
    return Format(name, block_bytes, "", block_values, is_readable=False)


_UNREADABLE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "C64": 64}
SAFETENSORS_FORMATS = {storage_format.name: storage_format for storage_format in SCALAR_FORMATS} | {
    name: make_unreadable_format(name, 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8))
    for name, bits in _UNREADABLE_BITS.items()
}
_GGUF_SCALAR_NAMES = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16"}
GGUF_FORMATS = (
    _GGUF_BLOCK_FORMATS
    | {type_id: FORMATS[name] for type_id, name in _GGUF_SCALAR_NAMES.items()}
    | {
        9: make_unreadable_format("Q8_1", 32, 36),
        15: make_unreadable_format("Q8_K", 256, 292),
        41: make_unreadable_format("Q1_0", 128, 18),
    }
    | {
        42: make_unreadable_format("Q2_0", 64, 18),
        43: make_unreadable_format("GGUF F8_E4M3", 1, 1),
        44: make_unreadable_format("GGUF F8_E5M2", 1, 1),
    }
    | {143: make_unreadable_format("PTQ1_0")}
)
