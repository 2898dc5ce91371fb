"""Describes an adapter's update to one weight in terms of the adapter's stored tensors."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sdcli.checkpoints.tensors import FusedTensor, Patch, Shape, TensorRef

# The kind of a delta determines the meaning of its `matrices`:
#   plain: the difference            hadamard, kronecker: the two factors of the difference
#   replacement: the new weight      generalized (GLoRA): B and A of the difference B + weight @ A
#   scaling ((IA)^3): gains minus 1  rotation (OFT, BOFT): the blocks, and optionally a gain for each row
DeltaKind = Literal["plain", "hadamard", "kronecker", "replacement", "generalized", "scaling", "rotation"]
UNBOUND_BASE = FusedTensor(())  # until the layer is matched to a model's tensor


def get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


class FactoredMatrix(NamedTuple):
    """A matrix stored densely in `up`, or factored as `up @ down`.

    In a Tucker decomposition of a convolution, `core` lies between the factors and has the kernel dimensions.
    """

    up: TensorRef
    down: TensorRef | None = None
    core: TensorRef | None = None

    @property
    def rank(self) -> int:
        return get_matrix_shape(self.up.shape)[1] if self.down else 0

    @property
    def shape(self) -> tuple[int, int]:
        kernel_size = math.prod(self.core.shape[2:]) if self.core else 1
        return self.up.shape[0], get_matrix_shape((self.down or self.up).shape)[1] * kernel_size

    @property
    def is_consistent(self) -> bool:
        if not self.down:
            return not self.core
        inner_sizes = self.rank, self.down.shape[0]
        return self.core.shape[:2] == inner_sizes if self.core else inner_sizes[0] == inner_sizes[1]


@dataclass(frozen=True, eq=False)
class WeightDelta:
    """An update that interpolates, by `strength`, from the weight `base` to the fully adapted weight."""

    kind: DeltaKind
    matrices: tuple[FactoredMatrix, ...]
    scale: float = 1
    alpha: TensorRef | None = None  # a scalar tensor that multiplies `scale`
    # DoRA: the target norm of the weights of each output, or of each input if `by_input`.
    magnitude: TensorRef | None = None
    by_input: bool = False  # also for the gains of a scaling
    constraint: TensorRef | None = None  # of a rotation: the largest norm of its generator, divided by the row count
    bound_shape: tuple[int, int] | None = None  # see `bind_shape`
    strength: float = 1
    may_merge: bool = True  # whether it may be merged into the weight in memory
    base: FusedTensor = UNBOUND_BASE

    @property
    def rank(self) -> int:
        """The divisor of alpha; 0 if no matrix is factored."""
        return next((matrix.rank for matrix in self.matrices[::-1] if matrix.rank), 0)

    @property
    def reads_base(self) -> bool:
        return bool(self.magnitude) or self.kind not in ("plain", "hadamard", "kronecker")

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix shape. Before `bind_shape`, a dimension that the tensors do not determine is 0."""
        tensor = self.matrices[0].up
        if self.bound_shape:
            return self.bound_shape
        if self.kind == "scaling":
            return (0, tensor.element_count) if self.by_input else (tensor.element_count, 0)
        if self.kind == "rotation":
            return math.prod(tensor.shape[-3:-1]), 0
        first, last = self.matrices[0].shape, self.matrices[-1].shape
        return (first[0] * last[0], first[1] * last[1]) if self.kind == "kronecker" else first

    def bind_shape(self, row_count: int, column_count: int) -> "WeightDelta":
        """Return the delta with its undetermined dimension set to the weight's `row_count` or `column_count`."""
        if all(shape := self.shape):
            return self
        # A convolution's gain for one input channel covers that channel's whole kernel.
        covers_kernels = shape[1] and len(self.matrices[0].up.shape) > 2 and column_count % shape[1] == 0
        known_column_count = 0 if covers_kernels else shape[1]
        return replace(self, bound_shape=(shape[0] or row_count, known_column_count or column_count))

    def reshape_like(self, shape: Shape) -> "WeightDelta":
        """Return a dense delta in the model's `shape`, if the two differ only in dimensions of 1."""
        tensor = self.matrices[0].up
        if self.kind not in ("plain", "replacement") or self.matrices[0].down or tensor.strides:
            return self
        is_equivalent = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
        return replace(self, matrices=(FactoredMatrix(replace(tensor, shape=shape)),)) if is_equivalent else self

    @property
    def rotation_group_size(self) -> int:
        """How many consecutive rows a rotation mixes. Each stage of a BOFT doubles it."""
        shape = self.matrices[0].up.shape
        return shape[-1] << (shape[0] - 1 if len(shape) == 4 else 0)

    @property
    def is_consistent(self) -> bool:
        if not all(matrix.is_consistent for matrix in self.matrices) or not self._has_compatible_matrices():
            return False
        row_count, column_count = self.shape
        if not self.magnitude:
            return True
        if self.by_input:
            return column_count % self.magnitude.element_count == 0
        return self.magnitude.element_count == row_count

    def _has_compatible_matrices(self) -> bool:
        first, last = self.matrices[0], self.matrices[-1]
        if self.kind == "hadamard":
            return first.shape == last.shape
        if self.kind == "generalized":
            return last.shape[0] == last.shape[1] and first.shape[1] % last.shape[0] == 0 and first.rank == last.rank
        if self.kind == "rotation":
            shape, row_count = first.up.shape, self.shape[0]
            is_butterfly = len(shape) == 4 and shape[-1] % 2 == 0 and shape[0] <= row_count.bit_length()
            has_square_blocks = (len(shape) == 3 or is_butterfly) and shape[-1] == shape[-2]
            has_row_gains = last is first or last.up.element_count == row_count
            return has_square_blocks and has_row_gains and row_count % self.rotation_group_size == 0
        return True


def list_term_shapes(patch: Patch) -> list[tuple[int, int]]:
    """Return the shapes of the matrices from which any row of `patch` can be computed."""
    delta, row_count, column_count = patch.delta, len(patch.rows), patch.delta.shape[1]
    gain_shape = (1, column_count) if delta.by_input else (row_count, 1)
    if delta.kind == "scaling":
        return [gain_shape]
    if delta.kind == "rotation":
        shapes = [(row_count, column_count)]
    elif delta.kind == "generalized":
        rank = delta.rank * (1 + column_count // delta.matrices[1].shape[0])
        shapes = [(row_count, rank), (rank, column_count)]
    elif delta.kind == "kronecker":
        shapes = [matrix.shape for matrix in delta.matrices]
    else:
        rank_shapes = ([(row_count, matrix.rank), (matrix.rank, column_count)] for matrix in delta.matrices)
        shapes = [shape for pair in rank_shapes for shape in pair] if delta.rank else [(row_count, column_count)]
    return shapes + [gain_shape] * bool(delta.magnitude)
