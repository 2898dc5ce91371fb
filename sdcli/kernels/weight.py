"""A layer's weight, which stays in its storage format and is converted to the compute dtype on each use."""

from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from sdcli.quantization.row_scaled import quantize_to_8bit


class StorageFormat(Enum):
    """How a weight is stored, which selects the matmul that the kernels use for it."""

    STANDARD = auto()  # float or block-quantized; multiplied in the compute dtype
    ORBIT_ROTATED = auto()  # OrbitQuant; inputs must pass through `Weight.transform_input`
    REQUANTIZED_8BIT = auto()  # --fast; stored in fewer bits, and requantized to 8 bits for each matmul
    PREQUANTIZED_8BIT = auto()  # --fast; stored in 8 bits, so matmuls do not requantize it


_8BIT_FORMATS = (StorageFormat.REQUANTIZED_8BIT, StorageFormat.PREQUANTIZED_8BIT)


class Weight:
    """A weight of `shape`, whose stored tensor `fetch` returns.

    Do not retain tensors returned by `fetch` or the methods: the next layer may reuse their buffer.
    """

    storage_format = StorageFormat.STANDARD
    rotation_size = 0  # columns mixed by the Hadamard rotation of int8 matmuls; 0 for fp8

    def __init__(self, shape: torch.Size, fetch: Callable[[], Tensor]) -> None:
        self.shape, self.fetch = shape, fetch

    @staticmethod
    def from_tensor(tensor: Tensor) -> "Weight":
        return Weight(tensor.shape, lambda: tensor)

    @property
    def uses_8bit_matmul(self) -> bool:
        return self.storage_format in _8BIT_FORMATS

    def transform_input(self, x: Tensor) -> Tensor:
        """Return `x` in the basis that the weight's values are stored in."""
        return x

    def fetch_without_upcast(self, dtype: torch.dtype) -> Tensor:
        """Return the values in `dtype` or a smaller float dtype, for a kernel that upcasts them itself."""
        return self.fetch()

    def select_last_frame(self, dtype: torch.dtype) -> "Weight":
        """Return the last temporal slice of a 3D convolution's weight, as a 2D convolution's weight."""
        shape = torch.Size((*self.shape[:2], *self.shape[3:]))
        return Weight(shape, lambda: self.fetch_without_upcast(dtype)[:, :, -1])

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        return self.fetch().to(dtype)

    def get_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.fetch()[rows].to(dtype)

    def get_8bit_rows(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the 8-bit codes of `rows`, and one scale per row."""
        return quantize_to_8bit(self.get_rows(rows, torch.float32), self.rotation_size)

    def get_columns(self, columns: slice, dtype: torch.dtype) -> Tensor:
        return self.fetch()[:, columns].to(dtype)
