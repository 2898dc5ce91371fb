"""The memory layout of a component's weights: in execution order, grouped into segments that are moved as a unit."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from sdcli.checkpoints.formats import FORMATS, NF4, Format
from sdcli.checkpoints.tensors import FusedTensor, Patch, TensorRef
from sdcli.checkpoints.weight_delta import list_term_shapes
from sdcli.specs.layer_kinds import MODULATION, is_token_projection
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Workload

ALIGNMENT = 512  # in bytes; CUDA's allocator rounds to this, and no kernel requires more
INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class RowGroup(NamedTuple):
    """Consecutive rows of a weight in one format: their values, then an f32 scale per row if `has_row_scales`."""

    tensor: FusedTensor
    format: Format
    has_row_scales: bool = False
    rotation: int = 0  # the block size of the rotation applied to each row; 0 if there is none
    is_for_8bit_matmul: bool = False  # requantized from the stored format, for 8-bit matmuls

    @property
    def value_bytes(self) -> int:
        return self.format.count_bytes(math.prod(self.tensor.shape))

    @property
    def scale_offset(self) -> int:
        return align_size(self.value_bytes)

    @property
    def nbytes(self) -> int:
        return self.scale_offset + align_size(4 * self.tensor.shape[0] * self.has_row_scales)


class WeightEntry(NamedTuple):
    """The in-memory layout of one weight."""

    name: str  # "ROLE.NAME", where NAME is the tensor's name in its network
    tensor: FusedTensor
    compute_format: Format
    row_groups: tuple[RowGroup, ...]
    nbytes: int
    patches: tuple[Patch, ...] = ()  # unmerged patches; their terms follow the row groups, in `compute_format`
    layout_8bit: RowGroup | None = None  # its layout in 8-bit matmuls, if it uses them

    @property
    def is_dense(self) -> bool:
        """True if the weight is stored as one tensor without packing, scales or unmerged patches."""
        if len(self.row_groups) != 1 or self.patches:
            return False
        return not (self.row_groups[0].has_row_scales or self.row_groups[0].format.is_packed)


class Segment(NamedTuple):
    entries: tuple[WeightEntry, ...]
    nbytes: int
    block: str = ""  # the name prefix of the block that contains all the entries, if there is one


class ComponentLayout(NamedTuple):
    layers: list[Segment]  # the smallest segments: one per operation
    vector_bytes: int  # of the 1-D weights, which are always resident


def get_compute_format(dtype: str) -> Format:
    return FORMATS[dtype.upper()]


def align_size(nbytes: int) -> int:
    """Round `nbytes` up to a multiple of `ALIGNMENT`."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _select_memory_format(tensor_ref: TensorRef, compute_format: Format) -> tuple[Format, bool, int]:
    """Return the format, `has_row_scales` and `rotation` with which `tensor_ref` is stored in memory.

    A weight with fewer bits than `compute_format` stays in its file's format, or in the requested one; kernels
    dequantize it on each use.
    """
    memory_format = tensor_ref.target_format or tensor_ref.format
    is_converted = memory_format is not tensor_ref.format
    is_noncontiguous = not tensor_ref.has_whole_blocks or (memory_format.is_packed and tensor_ref.strides is not None)
    if memory_format.count_bytes(256) >= compute_format.count_bytes(256) or (is_noncontiguous and not is_converted):
        return compute_format, False, 0
    if is_converted:
        return memory_format, memory_format.is_fp8 or memory_format.is_orbit, 0
    scales = None if memory_format is NF4 else tensor_ref.scales
    return memory_format, scales is not None, scales.rotation_group_size if scales else 0


def make_weight_entry(name: str, tensor: FusedTensor, compute_format: Format) -> WeightEntry:
    """Return the layout of `tensor`, with its patches merged if its format is precise enough."""
    pieces_by_format = groupby(tensor.pieces, lambda piece: _select_memory_format(piece, compute_format))
    groups = tuple(RowGroup(FusedTensor(tuple(pieces)), *storage) for storage, pieces in pieces_by_format)
    # Merging rounds the sum. That is harmless in `compute_format` and f16, but a coarser format loses small deltas.
    is_precise = (
        len(groups) == 1 and groups[0].format in (compute_format, FORMATS["F16"]) and not groups[0].has_row_scales
    )
    if tensor.padding or (is_precise and all(patch.delta.may_merge for patch in tensor.patches)):
        merged = RowGroup(tensor, compute_format if tensor.padding else groups[0].format)
        return WeightEntry(name, tensor, compute_format, (merged,), merged.nbytes)
    shapes = (shape for patch in tensor.patches for shape in list_term_shapes(patch))
    patch_bytes = sum(align_size(compute_format.count_bytes(math.prod(shape))) for shape in shapes)
    nbytes = sum(group.nbytes for group in groups) + patch_bytes
    return WeightEntry(name, tensor, compute_format, groups, nbytes, tensor.patches)


def _should_use_8bit_matmul(part: ModelPart, name: str, format_8bit: Format) -> bool:
    shape = part.tensors[name].shape
    if not format_8bit.is_float and part.config.is_int8_faster(name, shape):
        return True
    return len(shape) == 2 and is_token_projection(part, name) and not MODULATION.search(name)


def _add_8bit_layout(entry: WeightEntry, format_8bit: Format) -> WeightEntry:
    """Return `entry` with a layout for matmuls in `format_8bit`, or unchanged if its shape or format is unsupported.

    A weight with fewer than 8 bits per value keeps its format, and is converted for each matmul.
    """
    in_features = entry.tensor.shape[1]
    formats = [group.format for group in entry.row_groups]
    if any(size % 16 for size in entry.tensor.shape[:2]) or any(format_.is_orbit for format_ in formats):
        return entry
    rotation = 0 if format_8bit.is_float else next(size for size in (256, 64, 16) if in_features % size == 0)
    group = RowGroup(entry.tensor, format_8bit, True, rotation, is_for_8bit_matmul=True)
    if any(format_.count_bytes(256) < 256 for format_ in formats):
        return entry._replace(layout_8bit=group)
    return WeightEntry(entry.name, entry.tensor, entry.compute_format, (group,), group.nbytes, layout_8bit=group)


def make_segment(entries: Iterable[WeightEntry], block: str = "") -> Segment:
    entries = tuple(entries)
    return Segment(entries, sum(entry.nbytes for entry in entries), block)


def build_component_layout(
    parts: Iterable[ModelPart], dtype: str, workload: Workload, format_8bit: Format | None = None
) -> ComponentLayout:
    """Return the layout of the weights in `parts` that `workload` uses. `format_8bit` enables 8-bit matmuls."""
    compute_format = get_compute_format(dtype)
    layers, vector_bytes = [], 0
    for part in parts:
        config, prefix = part.config, f"{part.role.name}."
        block_pattern, operation_pattern, table_pattern = map(
            re.compile, (config.block_pattern, config.weight_group_pattern, config.lookup_table_pattern)
        )
        keyed_entries = []
        for name, shape in config.iter_tensor_shapes():
            if table_pattern.match(name) or not config.is_tensor_required(name, workload):
                continue
            tensor = part.tensors[name]
            if len(shape) == 1:
                vector_bytes += align_size(compute_format.count_bytes(shape[0]))
                continue
            block_match, operation_match = block_pattern.match(name), operation_pattern.match(name)
            block = prefix + block_match[0] if block_match else ""
            operation = operation_match[0] if operation_match else name
            entry = make_weight_entry(prefix + name, tensor, compute_format)
            if format_8bit and _should_use_8bit_matmul(part, name, format_8bit):
                entry = _add_8bit_layout(entry, format_8bit)
            keyed_entries.append(((block, operation), entry))
        for (block, _), group in groupby(keyed_entries, lambda keyed_entry: keyed_entry[0]):
            layers.append(make_segment((entry for _, entry in group), block))
    return ComponentLayout(layers, vector_bytes)


def group_by_block(layers: Iterable[Segment]) -> list[Segment]:
    """Merge consecutive `layers` of the same block into one segment."""
    groups = (list(group) for _, group in groupby(layers, lambda layer: layer.block or layer.entries[0].name))
    return [make_segment((entry for layer in group for entry in layer.entries), group[0].block) for group in groups]


def merge_small_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Merge adjacent `segments` up to the size of the largest, so that each transfer overlaps as much computation."""
    max_bytes = max((segment.nbytes for segment in segments), default=0)
    merged: list[Segment] = []
    for segment in segments:
        if merged and merged[-1].nbytes + segment.nbytes <= max_bytes:
            merged[-1] = Segment(merged[-1].entries + segment.entries, merged[-1].nbytes + segment.nbytes)
        else:
            merged.append(segment)
    return merged


def select_streamed_segments(segments: Sequence[Segment], max_resident_bytes: int) -> tuple[Segment, ...]:
    """Return the `segments` to stream when at most `max_resident_bytes` of them stay on the device.

    The resident set is fixed, because an LRU cache would evict the segment that a cyclic pass needs next. Golden-ratio
    order spreads any number of resident segments evenly, and a larger `max_resident_bytes` only adds to the set.
    """
    order = sorted(range(len(segments)), key=lambda index: (index + 1) * INVERSE_GOLDEN_RATIO % 1)
    totals = accumulate(segments[index].nbytes for index in order)
    resident_indices = {index for index, total in zip(order, totals, strict=True) if total <= max_resident_bytes}
    return tuple(segment for index, segment in enumerate(segments) if index not in resident_indices)


def split_by_layer(layers: Sequence[Segment], target_bytes: Sequence[float]) -> list[list[Segment]]:
    """Assign consecutive blocks to each device, up to its `target_bytes`. Layers outside blocks go to the first."""
    shards: list[list[Segment]] = [[] for _ in target_bytes]
    device_index = 0
    used_bytes = sum(layer.nbytes for layer in layers if not layer.block)
    for block, group in groupby(layers, lambda layer: layer.block):
        block_layers = list(group)
        block_bytes = sum(layer.nbytes for layer in block_layers) if block else 0
        while block and device_index < len(target_bytes) - 1 and used_bytes + block_bytes > target_bytes[device_index]:
            device_index, used_bytes = device_index + 1, 0
        shards[device_index if block else 0] += block_layers
        used_bytes += block_bytes
    return shards


def split_by_row(layers: Sequence[Segment], target_bytes: Sequence[float]) -> list[list[Segment]]:
    """Divide each block's rows among the devices in proportion to `target_bytes`. Other layers go to the first."""
    unsplit_bytes = sum(layer.nbytes for layer in layers if not layer.block)
    block_bytes = [target_bytes[0] - unsplit_bytes, *target_bytes[1:]]
    boundaries = [0, *accumulate(max(nbytes, 1) for nbytes in block_bytes)]

    def slice_entries(entries: Iterable[WeightEntry], device_index: int) -> Iterator[WeightEntry]:
        for entry in entries:
            row_count = entry.tensor.shape[0]
            start = round(row_count * boundaries[device_index] / boundaries[-1])
            stop = round(row_count * boundaries[device_index + 1] / boundaries[-1])
            if start < stop:
                yield make_weight_entry(entry.name, entry.tensor.slice_rows(start, stop), entry.compute_format)

    def iter_shard_layers(device_index: int) -> Iterator[Segment]:
        for layer in layers:
            segment = make_segment(slice_entries(layer.entries, device_index), layer.block) if layer.block else layer
            if segment.entries and (layer.block or device_index == 0):
                yield segment

    return [list(iter_shard_layers(device_index)) for device_index in range(len(target_bytes))]
