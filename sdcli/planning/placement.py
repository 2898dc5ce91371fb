"""The candidate placements of one component on given devices, with the peak memory of each."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import NamedTuple

from sdcli.checkpoints.formats import Format
from sdcli.planning import weight_layout
from sdcli.planning.constraints import OffloadDevice, PlacementConstraints, get_setting
from sdcli.planning.hardware_probe import MIB, RAM, Device
from sdcli.planning.kernel_capabilities import find_8bit_format, get_kernel_capabilities
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.planning.weight_layout import ComponentLayout, Segment
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Workload

READ_CHUNK_BYTES = 8 * MIB  # read from a file at a time, when its values need conversion
DEQUANTIZE_CHUNK_VALUES = 1 << 22  # dequantized at a time
DEQUANTIZE_BYTES_PER_VALUE = 16  # of temporaries

MemoryBudget = Mapping[str, int]  # bytes by memory pool


class StreamingMode(NamedTuple):
    by_block: bool  # segments are whole blocks instead of single layers
    slot_count: int  # a second slot allows prefetching


PREFETCH_MODES = (StreamingMode(by_block=True, slot_count=2), StreamingMode(by_block=False, slot_count=2))
SINGLE_SLOT_MODE = StreamingMode(by_block=False, slot_count=1)


class ShardLayout(NamedTuple):
    layers: list[Segment]
    segments: list[Segment]  # the same weights, regrouped for streaming


class DeviceShard(NamedTuple):
    """The part of a component that one device computes."""

    device: Device
    layers: Sequence[Segment]
    streamed: Sequence[Segment]  # the weights of `layers` that pass through the slots, regrouped
    slot_count: int
    slot_bytes: int
    resident_bytes: int
    workspace_bytes: int


@dataclass(frozen=True)
class Placement:
    shards: tuple[DeviceShard, ...]
    offload_device: OffloadDevice
    is_row_split: bool
    dtype: str
    strategy: MemoryStrategy
    weight_bytes: int
    usage: MemoryBudget  # peak bytes, including the process's baseline

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(shard.device for shard in self.shards)

    @property
    def uses_8bit_matmul(self) -> bool:
        return any(entry.layout_8bit for shard in self.shards for layer in shard.layers for entry in layer.entries)

    @property
    def is_streamed(self) -> bool:
        return any(shard.streamed for shard in self.shards)

    @property
    def streamed_bytes(self) -> int:
        return sum(segment.nbytes for shard in self.shards for segment in shard.streamed)

    def count_excess_bytes(self, budget: MemoryBudget) -> int:
        """Return the bytes by which `usage` exceeds `budget`, summed over memory pools; 0 if the placement fits."""
        return sum(max(nbytes - budget[pool], 0) for pool, nbytes in self.usage.items())


@dataclass(frozen=True)
class ComponentRequirements:
    name: str
    parts: Sequence[ModelPart]
    strategies: Sequence[MemoryStrategy]
    workload: Workload
    layout_cache: dict[tuple[str, Format | None], ComponentLayout] = field(default_factory=dict)

    def get_layout(self, dtype: str, format_8bit: Format | None = None) -> ComponentLayout:
        key = dtype, format_8bit
        if key not in self.layout_cache:
            self.layout_cache[key] = weight_layout.build_component_layout(self.parts, dtype, self.workload, format_8bit)
        return self.layout_cache[key]


class PlacementEnumerator:
    def __init__(
        self,
        component: ComponentRequirements,
        devices: Sequence[Device],
        dtype: str,
        constraints: PlacementConstraints,
        budget: MemoryBudget,
        reserved_bytes: MemoryBudget,
    ) -> None:
        """`reserved_bytes` is the part of `budget` that the process and other resident components use."""
        self.component = component
        self.devices = devices
        self.dtype = dtype
        self.constraints = constraints
        self.budget = budget
        self.reserved_bytes = Counter(reserved_bytes)
        self.is_row_split = len(devices) > 1 and constraints.is_row_split(component.name)

        format_8bit = (
            find_8bit_format(devices, dtype, self.is_row_split) if component.workload.allows_8bit_matmul else None
        )
        self.layers, self.vector_bytes = component.get_layout(dtype, format_8bit)
        self.weight_bytes = sum(layer.nbytes for layer in self.layers)
        self.element_bytes = weight_layout.get_compute_format(dtype).block_bytes

        entries = [entry for layer in self.layers for entry in layer.entries]
        shapes = [entry.tensor.shape for entry in entries]
        self.max_weight_values = max(map(math.prod, shapes))
        self.has_convolutions = any(len(shape) >= 4 for shape in shapes)
        self.copies_inputs = any(entry.layout_8bit or entry.row_groups[0].format.is_orbit for entry in entries)
        self.needs_dequantization = not all(entry.is_dense for entry in entries)

    def iter_placements(self) -> Iterator[Placement]:
        """Yield placements in order of preference, including those that exceed the budget.

        Each keeps as many weights resident as the budget allows.
        """
        may_be_resident, offload_devices = self._list_weight_locations()
        prefetch_modes = () if self.constraints.options.disable_prefetch else PREFETCH_MODES
        split_layers = cache(self._split_layers)
        for strategy in self.component.strategies:
            workspace_sizes = [self._estimate_workspace_bytes(device, strategy) for device in self.devices]
            splits = self._list_splits(tuple(map(self._get_weight_capacity, self.devices, workspace_sizes)))
            if may_be_resident:
                for target_bytes in splits:
                    layouts = split_layers(target_bytes, False)
                    shards = list(map(self._make_resident_shard, self.devices, layouts, workspace_sizes))
                    yield self._make_placement(shards, None, strategy)
            for mode, offload_device in product((*prefetch_modes, SINGLE_SLOT_MODE), offload_devices):
                layouts = split_layers(splits[0], mode.by_block)
                shards = [
                    self._make_streamed_shard(device, layout, workspace_bytes, mode.slot_count)
                    for device, layout, workspace_bytes in zip(self.devices, layouts, workspace_sizes, strict=True)
                ]
                yield self._make_placement(shards, offload_device, strategy)

    def _list_weight_locations(self) -> tuple[bool, list[OffloadDevice]]:
        """Return whether all weights may be resident, and the allowed offload devices in sd-cli's order."""
        constraints, machine = self.constraints, self.constraints.machine
        if constraints.options.disable_segmented_compute:
            return True, []
        if not constraints.auto_fit:
            requested_device = get_setting(constraints.offload_devices, self.component.name, self.devices[0])
            return (True, []) if requested_device in self.devices else (False, [requested_device])
        if any(device.memory_pool == RAM for device in self.devices):
            return True, [None]
        other_gpus = [gpu for gpu in machine.gpus if gpu not in self.devices and self.budget[gpu.memory_pool]]
        return True, [machine.cpu, *sorted(other_gpus, key=lambda gpu: -self.budget[gpu.memory_pool]), None]

    def _estimate_workspace_bytes(self, device: Device, strategy: MemoryStrategy) -> int:
        """Return the peak bytes of activations and temporaries on `device` under `strategy`."""
        is_fused = get_kernel_capabilities(device, self.dtype, self.is_row_split).fuses_operations
        workload = strategy.transform_workload(self.component.workload)
        workload = replace(workload, uses_fused_kernels=is_fused and not workload.circular_padding)
        value_count = max(part.config.estimate_activation_count(workload) for part in self.component.parts)
        value_count += workload.auxiliary_activation_count + workload.circular_padding * value_count // 3
        if self.is_row_split or self.copies_inputs:
            # Partial outputs are concatenated, or inputs are rotated or quantized.
            value_count += value_count // 2
        if not is_fused:
            value_count += 2 * self.max_weight_values  # an upcast copy and a permuted copy
        scratch_bytes = device.scratch_bytes
        if not device.is_gpu:  # convolutions use most of the CPU's scratch memory
            scratch_bytes = min(scratch_bytes if self.has_convolutions else scratch_bytes // 3, 4 * self.weight_bytes)
        if self.needs_dequantization:
            scratch_bytes += DEQUANTIZE_BYTES_PER_VALUE * min(self.max_weight_values, DEQUANTIZE_CHUNK_VALUES)
        return value_count * self.element_bytes + scratch_bytes

    def _get_weight_capacity(self, device: Device, workspace_bytes: int) -> int:
        """Return the bytes of the budget of `device` that remain for resident matrices and slots."""
        used_bytes = workspace_bytes + self.vector_bytes + self.reserved_bytes[device.memory_pool]
        if device.memory_pool == RAM:
            used_bytes += self._estimate_staging_bytes()
        return max(self.budget[device.memory_pool] - used_bytes, 0)

    def _estimate_staging_bytes(self) -> int:
        """Return the host memory needed to read weights and upload them to a GPU."""
        uses_gpu = any(device.is_gpu for device in self.devices)
        upload_bytes = self.max_weight_values * self.element_bytes if uses_gpu else 0
        return upload_bytes + min(READ_CHUNK_BYTES, 8 * self.max_weight_values)

    def _list_splits(self, capacities: tuple[int, ...]) -> list[tuple[float, ...]]:
        """Return the candidate weight bytes per device; the empty tuple means no split.

        The first is proportional to `capacities`. The second fills each device in turn, which can fit when whole
        blocks do not divide proportionally.
        """
        if len(capacities) == 1:
            return [()]
        total = sum(capacities) + len(capacities)
        return [tuple(self.weight_bytes * (capacity + 1) / total for capacity in capacities), capacities]

    def _split_layers(self, target_bytes: tuple[float, ...], by_block: bool) -> list[ShardLayout]:
        split = weight_layout.split_by_row if self.is_row_split else weight_layout.split_by_layer
        layouts = []
        for layers in split(self.layers, target_bytes) if target_bytes else [self.layers]:
            segments = weight_layout.group_by_block(layers) if by_block else layers
            layouts.append(ShardLayout(layers, weight_layout.merge_small_segments(segments)))
        return layouts

    def _make_resident_shard(self, device: Device, layout: ShardLayout, workspace_bytes: int) -> DeviceShard:
        resident_bytes = self.vector_bytes + sum(segment.nbytes for segment in layout.segments)
        return DeviceShard(device, layout.layers, (), 0, 0, resident_bytes, workspace_bytes)

    def _make_streamed_shard(
        self, device: Device, layout: ShardLayout, workspace_bytes: int, slot_count: int
    ) -> DeviceShard:
        """Return a shard that streams the weights that do not fit on `device`, which may be none."""
        resident_shard = self._make_resident_shard(device, layout, workspace_bytes)
        # An explicit --params-backend offloads every weight, unless --max-vram states how much may stay resident.
        may_keep_weights = self.constraints.auto_fit or (device.is_gpu and self.constraints.get_vram_limit(device) != 0)
        capacity = self._get_weight_capacity(device, workspace_bytes) if may_keep_weights else 0
        if resident_shard.resident_bytes - self.vector_bytes <= capacity:
            return resident_shard
        # Slots fit any layer of the component, so that the minimum budget does not depend on the split.
        slot_bytes = max(segment.nbytes for segment in (*layout.segments, *self.layers))
        buffers_per_slot = 2 if device.is_gpu and device.memory_pool == RAM else 1  # staging shares unified memory
        max_resident_bytes = capacity - buffers_per_slot * slot_count * slot_bytes
        streamed = weight_layout.select_streamed_segments(layout.segments, max_resident_bytes)
        resident_bytes = resident_shard.resident_bytes - sum(segment.nbytes for segment in streamed)
        return DeviceShard(device, layout.layers, streamed, slot_count, slot_bytes, resident_bytes, workspace_bytes)

    def _make_placement(
        self, shards: Sequence[DeviceShard], offload_device: OffloadDevice, strategy: MemoryStrategy
    ) -> Placement:
        usage = self.reserved_bytes + Counter({RAM: self._estimate_staging_bytes()})
        for shard in shards:
            total_slot_bytes = shard.slot_count * shard.slot_bytes
            usage[shard.device.memory_pool] += shard.resident_bytes + total_slot_bytes + shard.workspace_bytes
            if offload_device is None:
                usage[RAM] += total_slot_bytes if shard.device.is_gpu else 0  # file reads are staged in RAM
            elif shard.streamed:
                usage[offload_device.memory_pool] += sum(segment.nbytes for segment in shard.streamed)
                usage[RAM] += shard.slot_bytes if offload_device.is_gpu else 0
        weight_bytes = self.weight_bytes + self.vector_bytes
        return Placement(
            tuple(shards), offload_device, self.is_row_split, self.dtype, strategy, weight_bytes, dict(usage)
        )
