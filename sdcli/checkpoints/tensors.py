"""References to stored tensors: the location and format of their bytes."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sdcli.checkpoints.file_fingerprint import FileFingerprint
from sdcli.checkpoints.formats import Format
from sdcli.checkpoints.limits import MAX_RANK, check_limit

if TYPE_CHECKING:
    from sdcli.checkpoints.weight_delta import WeightDelta

Shape = tuple[int, ...]


def validate_sizes(values: Sequence[object]) -> Shape:
    """Return the sizes or offsets `values`, from a header, as a tuple. Each must be an integer in [0, 2**63)."""
    check_limit(MAX_RANK, len(values), "dimensions in a tensor")
    numbers = tuple(value for value in values if type(value) is int and 0 <= value < 1 << 63)
    if numbers != tuple(values):
        raise ValueError("a size or an offset is not a non-negative 63-bit integer")
    return numbers


def compute_row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Scales(NamedTuple):
    """Scale factors for a quantized tensor: one for every `block_size` stored values."""

    values: "TensorRef"
    block_size: int
    factor: float = 1
    rotation_group_size: int = 0  # the size of the Hadamard blocks that rotated the rows; 0 if unrotated
    # For double quantization: each scale is `codebook[value] * nested_scale + offset`.
    codebook: "TensorRef | None" = None
    offset: float = 0


@dataclass(frozen=True, slots=True)
class TensorRef:
    file: Path
    offset: int
    shape: Shape
    format: Format
    strides: Shape | None = None  # in elements; None is row-major
    element_offset: int = 0  # for a slice of a row-major tensor, the number of stored elements before it
    scales: Scales | None = None
    target_format: Format | None = None  # the format to convert to when loading
    name: str = ""  # the name in `file`, without the network's prefix
    fingerprint: FileFingerprint | None = None  # of `file`, when its header was read

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        """The number of bytes from the first stored element to the end of the last."""
        if self.strides is None or 0 in self.shape:
            return self.format.count_bytes(self.element_offset % self.format.block_values + self.element_count)
        last_index = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.format.count_bytes(last_index + 1)

    @property
    def has_whole_blocks(self) -> bool:
        return self.element_offset % self.format.block_values == self.element_count % self.format.block_values == 0

    def slice_rows(self, start: int, stop: int) -> "TensorRef":
        shape = (stop - start, *self.shape[1:])
        if self.strides is None:
            return replace(self, element_offset=self.element_offset + start * math.prod(shape[1:]), shape=shape)
        return replace(self, offset=self.offset + self.format.count_bytes(start * self.strides[0]), shape=shape)

    def transpose(self) -> "TensorRef":
        strides = self.strides or compute_row_major_strides(self.shape)
        return replace(self, shape=self.shape[::-1], strides=strides[::-1])


class Patch(NamedTuple):
    """Applies `delta`, starting at its row `delta_row_offset`, to `rows` of a tensor."""

    delta: "WeightDelta"
    rows: range
    delta_row_offset: int = 0

    def slice_rows(self, start: int, stop: int) -> "Patch":
        """Return the patch for the tensor's row slice `start:stop`, with `rows` relative to that slice."""
        overlap_start, overlap_stop = max(self.rows.start, start), min(self.rows.stop, stop)
        rows = range(overlap_start - start, overlap_stop - start)
        return Patch(self.delta, rows, self.delta_row_offset + overlap_start - self.rows.start)


@dataclass(frozen=True, slots=True)
class FusedTensor:
    """One parameter of a network: one or more stored tensors, concatenated along the first axis."""

    pieces: tuple[TensorRef, ...]
    patches: tuple[Patch, ...] = ()
    padding: int = 0  # the number of zero columns appended to a matrix

    @property
    def shape(self) -> Shape:
        first_shape = self.pieces[0].shape
        row_shape = (math.prod(first_shape[1:]) + self.padding,) if self.padding else first_shape[1:]
        return (sum(piece.shape[0] for piece in self.pieces), *row_shape) if first_shape else first_shape

    def slice_rows(self, start: int, stop: int) -> "FusedTensor":
        pieces, patches = [], [patch.slice_rows(start, stop) for patch in self.patches]
        for piece in self.pieces:
            row_count = piece.shape[0]
            if max(start, 0) < min(stop, row_count):
                pieces.append(piece.slice_rows(max(start, 0), min(stop, row_count)))
            start, stop = start - row_count, stop - row_count
        return FusedTensor(tuple(pieces), tuple(patch for patch in patches if patch.rows), self.padding)

    def reshape(self, shape: Shape) -> "FusedTensor":
        """Return the tensor with the trailing dimensions of `shape`. A strided piece is reshaped when it is read."""
        row_size = math.prod(shape[1:])
        pieces = (
            piece if piece.strides else replace(piece, shape=(piece.element_count // row_size, *shape[1:]))
            for piece in self.pieces
        )
        return FusedTensor(tuple(pieces))


TensorIndex = dict[str, TensorRef]
Settings = Mapping[str, Any]
SETTINGS_KEY = "general.sdcli_config"  # the metadata key under which a converted file stores its settings as JSON


@dataclass(frozen=True)
class Checkpoint:
    """One model argument. A diffusers directory's tensors are prefixed with their subdirectory, as in `unet.`."""

    path: Path
    tensors: TensorIndex
    metadata: Mapping[str, str] = field(default_factory=dict)
    # Configuration that shapes do not determine, with diffusers' keys, by section: "unet", "vae", "scheduler" etc.
    settings: Mapping[str, Settings] = field(default_factory=dict)
    # Every file that loading it reads: weights, shards, shard indexes, configurations and tokenizer files.
    files: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        """The display name. The Hub's cache names a directory after its commit, under `models--OWNER--REPO`."""
        path = Path(os.path.abspath(self.path))
        return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
