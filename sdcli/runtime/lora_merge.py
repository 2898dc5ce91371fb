"""Adding adapter patches to rows of a weight, without materializing a whole weight delta.

A patch's terms are the small matrices from which any rows of its delta can be computed. The algorithms are LoRA
(arXiv:2106.09685), DoRA (arXiv:2402.09353), LoHa and LoKr (arXiv:2309.14859), GLoRA (arXiv:2306.07967), (IA)^3
(arXiv:2205.05638), OFT (arXiv:2306.07280) and BOFT (arXiv:2311.06243).
"""

from collections.abc import Callable, Sequence
from functools import reduce
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sdcli.checkpoints.tensors import FusedTensor, Patch, TensorRef
from sdcli.checkpoints.weight_delta import FactoredMatrix, WeightDelta
from sdcli.chunking import iter_slices

CHUNK_ELEMENTS = 1 << 20

MatrixReader = Callable[[FusedTensor], Tensor]  # returns the tensor as an f32 matrix
LoadedPatch = tuple[Patch, Sequence[Tensor]]  # a patch and its terms

# Cached because computing a gain reads the whole base weight.
_dora_gain_cache: WeakKeyDictionary[WeightDelta, Tensor] = WeakKeyDictionary()


def load_patch_terms(patch: Patch, read_matrix: MatrixReader) -> list[Tensor]:
    """Return the terms of `patch`, in the shapes that `list_term_shapes` returns."""
    delta, terms = patch.delta, _load_delta_terms(patch, read_matrix)
    if delta.magnitude:
        if delta not in _dora_gain_cache:
            _dora_gain_cache[delta] = _compute_dora_gain(delta, delta.magnitude, read_matrix).cpu()
        gain = (
            _dora_gain_cache[delta]
            if delta.by_input
            else _dora_gain_cache[delta][patch.delta_row_offset :][: len(patch.rows)]
        )
        terms.append(gain.to(terms[0].device))
    return terms


def _load_delta_terms(patch: Patch, read_matrix: MatrixReader) -> list[Tensor]:
    def read_ref(ref: TensorRef) -> Tensor:
        return read_matrix(FusedTensor((ref,)))

    def read_factors(matrix: FactoredMatrix, up: TensorRef) -> list[Tensor]:
        if not matrix.down:
            return [read_ref(up)]
        down = read_ref(matrix.down)
        if matrix.core:
            down = torch.einsum("ijw,jc->icw", read_ref(matrix.core).unflatten(1, (len(down), -1)), down).flatten(1)
        return [read_ref(up), down]

    delta, terms = patch.delta, []
    rows = slice(patch.delta_row_offset, patch.delta_row_offset + len(patch.rows))
    if delta.kind == "rotation":
        return [_compute_rotation_difference(delta, rows, read_matrix)]
    if delta.kind == "scaling":
        gains = read_ref(delta.matrices[0].up).flatten()
        return [gains.repeat_interleave(delta.shape[1] // len(gains))[None] if delta.by_input else gains[rows, None]]
    if delta.kind == "generalized":
        offset, transform = delta.matrices
        up, down = read_factors(offset, offset.up.slice_rows(rows.start, rows.stop))
        base_up, base_down = _factor_base_product(delta, rows, read_factors(transform, transform.up), read_matrix)
        terms = [torch.cat([up, base_up], 1), torch.cat([down, base_down])]
    elif delta.kind == "kronecker":
        terms = [reduce(torch.matmul, read_factors(matrix, matrix.up)) for matrix in delta.matrices]
    else:
        terms = [
            term
            for matrix in delta.matrices
            for term in read_factors(matrix, matrix.up.slice_rows(rows.start, rows.stop))
        ]
    terms[0].mul_(delta.scale * (read_ref(delta.alpha) if delta.alpha else 1))
    return terms


def _read_base(delta: WeightDelta, start: int, stop: int, read_matrix: MatrixReader) -> Tensor:
    return read_matrix(delta.base.slice_rows(start, stop))[:, : delta.shape[1]]


def _factor_base_product(
    delta: WeightDelta, rows: slice, factors: Sequence[Tensor], read_matrix: MatrixReader
) -> tuple[Tensor, Tensor]:
    """Return GLoRA's `weight @ up @ down` as two factors. A convolution's has one such product per kernel position."""
    (up, down), column_count = factors, delta.shape[1]
    kernel_size, projections = column_count // len(up), []
    for chunk in iter_slices(rows.stop - rows.start, CHUNK_ELEMENTS // column_count):
        base = _read_base(delta, rows.start + chunk.start, rows.start + chunk.stop, read_matrix)
        projections.append(torch.einsum("oik,ir->ork", base.unflatten(1, (-1, kernel_size)), up).flatten(1))
    return torch.cat(projections), torch.kron(down, torch.eye(kernel_size, device=down.device))


def _compute_rotation_blocks(delta: WeightDelta, blocks: slice, read_matrix: MatrixReader) -> Tensor:
    """Return the Cayley transforms of the skew-symmetric parts of `blocks`, shaped (stage, block, size, size)."""
    stored = delta.matrices[0].up
    generators = read_matrix(FusedTensor((stored,))).view(-1, *stored.shape[-3:])
    generators = generators - generators.mT
    if delta.constraint and (limit := float(read_matrix(FusedTensor((delta.constraint,)))) * delta.shape[0]) > 0:
        generators *= (limit / (generators.norm() + 1e-8)).clamp(max=1)
    # On the host, because a GPU's solver allocates memory that the plan does not count. The two factors commute.
    host_generators, identity = generators[:, blocks].cpu(), torch.eye(stored.shape[-1])
    rotations: Tensor = torch.linalg.solve(identity - host_generators, identity + host_generators)
    return rotations.to(generators.device)


def _rotate_rows(values: Tensor, rotations: Tensor, is_butterfly: bool) -> Tensor:
    block_size, column_count = rotations.shape[-1], values.shape[1]
    if not is_butterfly:
        return (rotations[0].mT @ values.reshape(-1, block_size, column_count)).flatten(0, 1)
    for stage, blocks in enumerate(rotations):  # each interleaves the two halves of every group of rows
        half_size = block_size << stage >> 1
        interleaved = values.reshape(-1, 2, half_size, column_count).transpose(1, 2)
        values = blocks @ interleaved.reshape(-1, block_size, column_count)
        values = values.reshape(-1, half_size, 2, column_count).transpose(1, 2).reshape(-1, column_count)
    return values


def _compute_rotation_difference(delta: WeightDelta, rows: slice, read_matrix: MatrixReader) -> Tensor:
    """Return what OFT or BOFT adds to `rows`. Each row depends on every row of its group, so whole groups are read."""
    stored, group_size = delta.matrices[0].up, delta.rotation_group_size
    start, stop = rows.start // group_size * group_size, -(-rows.stop // group_size) * group_size
    rotations = _compute_rotation_blocks(delta, slice(start // stored.shape[-1], stop // stored.shape[-1]), read_matrix)
    gains = read_matrix(FusedTensor((delta.matrices[1].up,))).view(-1, 1)[start:stop] if len(delta.matrices) > 1 else 1
    values = _read_base(delta, start, stop, read_matrix)
    for columns in iter_slices(values.shape[1], CHUNK_ELEMENTS // len(values)):
        rotated = _rotate_rows(values[:, columns], rotations, is_butterfly=len(stored.shape) == 4)
        values[:, columns] = rotated * gains - values[:, columns]
    return values[rows.start - start : rows.stop - start]


def _compute_dora_gain(delta: WeightDelta, magnitude: TensorRef, read_matrix: MatrixReader) -> Tensor:
    """Return DoRA's factor for each row or column, minus 1 so that half precision represents it accurately."""
    row_count, column_count = delta.shape
    full_patch = Patch(delta, range(row_count))
    terms, squares = _load_delta_terms(full_patch, read_matrix), []
    for chunk in iter_slices(row_count, CHUNK_ELEMENTS // column_count):
        updated = _read_base(delta, chunk.start, chunk.stop, read_matrix)
        updated = _compute_delta_rows(full_patch, terms, chunk) + updated
        squares.append(updated.square_().sum(int(not delta.by_input)))
    if delta.by_input:
        squared_norms = torch.stack(squares).sum(0).view(magnitude.element_count, -1).sum(1)
    else:
        squared_norms = torch.cat(squares)
    gain = read_matrix(FusedTensor((magnitude,))).flatten() / squared_norms.sqrt().clamp(min=1e-12) - 1
    return gain.repeat_interleave(column_count // len(gain))[None] if delta.by_input else gain[:, None]


def _compute_delta_rows(patch: Patch, terms: Sequence[Tensor], rows: slice) -> Tensor:
    """Return `rows` of the delta, indexed from the first row of `patch`. The result may be a view of `terms`."""
    delta = patch.delta
    if delta.kind == "kronecker":
        outer, inner = terms[:2]
        row_indices = torch.arange(
            patch.delta_row_offset + rows.start, patch.delta_row_offset + rows.stop, device=outer.device
        )
        return (outer[row_indices // len(inner), :, None] * inner[row_indices % len(inner), None]).flatten(1)
    if not delta.matrices[0].down:
        return terms[0][rows]
    product = terms[0][rows] @ terms[1]
    return product.mul_(terms[2][rows] @ terms[3]) if delta.kind == "hadamard" else product


def add_patches(weight: Tensor, row_offset: int, patches: Sequence[LoadedPatch]) -> None:
    """Add `patches` in place to `weight`, which contains the rows of a weight from `row_offset` on.

    Every patch is computed from the unpatched weight, so their order does not matter.
    """
    needs_base = any(patch.delta.reads_base for patch, _ in patches)
    for chunk in iter_slices(len(weight), CHUNK_ELEMENTS // weight.shape[1] if needs_base else len(weight)):
        base = weight[chunk].clone() if needs_base else weight[chunk]
        chunk_start, chunk_stop = row_offset + chunk.start, row_offset + chunk.stop
        for patch, terms in patches:
            start, stop = max(chunk_start, patch.rows.start), min(chunk_stop, patch.rows.stop)
            if start < stop:
                region = slice(start - chunk_start, stop - chunk_start), slice(patch.delta.shape[1])
                _add_patch(weight[chunk][region], base[region], patch, terms, start - patch.rows.start)


def _add_patch(weight: Tensor, base: Tensor, patch: Patch, terms: Sequence[Tensor], first_row: int) -> None:
    delta = patch.delta
    if delta.kind == "plain" and delta.matrices[0].down and not delta.magnitude:
        weight.addmm_(terms[0][first_row : first_row + len(weight)], terms[1], alpha=delta.strength)
        return
    for chunk in iter_slices(len(weight), CHUNK_ELEMENTS // weight.shape[1]):
        rows = slice(first_row + chunk.start, first_row + chunk.stop)
        gain_rows = slice(None) if delta.by_input else rows
        if delta.kind == "scaling":
            update = base[chunk] * terms[0][gain_rows]
        else:
            update = _compute_delta_rows(patch, terms, rows)
        if delta.kind == "replacement":
            update = update - base[chunk]
        elif delta.magnitude:
            update = torch.addcmul(update, base[chunk] + update, terms[-1][gain_rows])
        weight[chunk].add_(update, alpha=delta.strength)
