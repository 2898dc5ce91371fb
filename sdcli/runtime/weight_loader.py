"""Loading a component's weights onto the devices of its placement, and selecting each device's kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sdcli.kernels.cpu.backend import CpuKernels, HalfCpuKernels
from sdcli.kernels.cpu.int8_matmul import PrepackedWeight
from sdcli.kernels.reference import Kernels
from sdcli.kernels.tensor_parallel import ShardedWeight, TensorParallelKernels
from sdcli.kernels.weight import Weight
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.devices import PrecisionOptions
from sdcli.planning.hardware_probe import Device
from sdcli.planning.kernel_capabilities import get_kernel_capabilities
from sdcli.planning.placement import DeviceShard, Placement
from sdcli.planning.weight_layout import WeightEntry, get_compute_format
from sdcli.quantization.rows import get_torch_dtype
from sdcli.runtime.device_backends import DeviceBackend
from sdcli.runtime.packed_weights import LazyWeight, PackedWeight, view_as_tensor
from sdcli.runtime.rotated_weights import RotatedWeight, can_stay_rotated
from sdcli.runtime.tensor_reading import read_entry, read_into, read_rows
from sdcli.runtime.weight_streaming import WeightStream
from sdcli.specs.model_part import ModelPart


class DeviceWeightStore:
    """The weights of one device's `shard`, resident or streamed."""

    def __init__(
        self, shard: DeviceShard, kernels: Kernels, backend: DeviceBackend, offload_backend: DeviceBackend | None
    ) -> None:
        self.kernels, self.backend = kernels, backend
        self.entries = {entry.name: entry for layer in shard.layers for entry in layer.entries}
        self.block_prefixes = {layer.block for layer in shard.layers}
        self.stream = WeightStream(shard, backend, offload_backend) if shard.streamed else None
        self.reader_pool = backend.create_reader_pool()
        self.pending_reads: list[Future[Tensor]] = []
        # All matrices share one allocation: CUDA's allocator can waste a third of the memory on tensors of a few MiB.
        streamed_names = self.stream.locations if self.stream else {}
        sizes = {
            name: entry.nbytes
            for name, entry in self.entries.items()
            if self.reader_pool and name not in streamed_names and len(entry.tensor.shape) == 2
        }
        arena = backend.allocate_bytes(sum(sizes.values())).split(list(sizes.values())) if sizes else ()
        self.arena_buffers = dict(zip(sizes, arena, strict=True))

    def load_weight(self, name: str) -> Weight:
        entry = self.entries[name]
        fetch: Callable[[], Tensor]
        if self.stream and name in self.stream.locations:
            fetch = partial(self.stream.fetch_weight, name)
        elif entry.row_groups[0].is_for_8bit_matmul and entry.row_groups[0].rotation:
            return PrepackedWeight(LazyWeight(entry.row_groups[0]))
        elif self.reader_pool:
            self.pending_reads.append(self.reader_pool.submit(self._load_entry, entry))
            fetch = self.pending_reads[-1].result
        else:
            fetch = Weight.from_tensor(self._load_entry(entry)).fetch
        if entry.is_dense:
            return Weight(torch.Size(entry.tensor.shape), fetch)
        return (RotatedWeight if can_stay_rotated(entry) else PackedWeight)(entry, fetch, self.kernels)

    @torch.inference_mode()  # inference mode is thread-local
    def _load_entry(self, entry: WeightEntry) -> Tensor:
        allocator = self.backend if self.reader_pool else DeviceBackend()
        buffer = self.arena_buffers.get(entry.name)
        if buffer is None:
            buffer = allocator.allocate_bytes(entry.nbytes)
        buffer = self.backend.copy_to_device(read_entry(buffer, entry))
        if not entry.is_dense:
            return buffer
        values = view_as_tensor(buffer, entry)
        reordered = self.kernels.convert_layout(values)
        if reordered is values:
            return values
        # Copy back into the same buffer: freeing it would fragment the heap.
        return values.as_strided(reordered.shape, reordered.stride()).copy_(reordered)

    def close(self) -> None:
        if self.reader_pool:
            self.reader_pool.shutdown(cancel_futures=True)
        if self.stream:
            self.stream.close()
        self.pending_reads, self.arena_buffers = [], {}


class WeightLoader:
    """Provides the `Scope` of each network of a component, according to `placement`."""

    def __init__(
        self, placement: Placement, precision: PrecisionOptions, get_backend: Callable[[Device], DeviceBackend]
    ) -> None:
        dtype = get_torch_dtype(get_compute_format(placement.dtype))
        scales = precision.linear_scale or 1, precision.attn_scale or 1

        def create_kernels(kernel_class: type[Kernels], device: Device) -> Kernels:
            backend = get_backend(device)
            return kernel_class(
                dtype, backend.copy_to_device, backend.copy_to_host, backend.prepare_allocation, *scales
            )

        def create_store(shard: DeviceShard) -> DeviceWeightStore:
            backend = get_backend(shard.device)
            default_class = backend.get_kernel_class() if shard.device.is_gpu else HalfCpuKernels
            kernel_class = (
                CpuKernels
                if get_kernel_capabilities(shard.device, placement.dtype, placement.is_row_split).fuses_operations
                else default_class
            )
            return DeviceWeightStore(shard, create_kernels(kernel_class, shard.device), backend, offload_backend)

        offload_backend = get_backend(placement.offload_device) if placement.offload_device else None
        self.stores = [create_store(shard) for shard in placement.shards]
        self.is_tensor_parallel = placement.is_row_split
        self.kernels = self.stores[0].kernels
        if self.is_tensor_parallel:
            self.kernels = create_kernels(TensorParallelKernels, placement.devices[0])
        if len(self.stores) == 1 and not placement.is_streamed:
            self.kernels.capture_graph = self.stores[0].backend.capture_graph

    def create_scope(self, part: ModelPart) -> Scope:
        return Scope(PartTensorSource(part, self.stores, self.is_tensor_parallel), self.kernels)

    def wait_for_reads(self) -> None:
        """Block until every requested weight has been read."""
        for store in self.stores:
            for pending_read in store.pending_reads:
                pending_read.result()

    def close(self) -> None:
        for store in self.stores:
            store.close()


@dataclass
class PartTensorSource(TensorSource):
    """The tensors of `part`, loaded through the device `stores`."""

    part: ModelPart
    stores: Sequence[DeviceWeightStore]
    is_tensor_parallel: bool

    def __contains__(self, name: str) -> bool:
        return name in self.part.tensors

    def load_weight(self, name: str) -> Weight:
        full_name = f"{self.part.role.name}.{name}"
        shards = [(store.kernels, store.load_weight(full_name)) for store in self.stores if full_name in store.entries]
        if self.is_tensor_parallel and any(kernels is not self.stores[0].kernels for kernels, _ in shards):
            return ShardedWeight(torch.Size(self.part.tensors[name].shape), shards)
        return shards[0][1]

    def load_vector(self, name: str, kernels: Kernels) -> Tensor:
        tensor = self.part.tensors[name]
        return kernels.to_device(read_into(torch.empty(tensor.shape, dtype=kernels.dtype), tensor))

    def lookup_rows(self, name: str, row_indices: Tensor) -> Tensor:
        return read_rows(self.part.tensors[name], row_indices)

    def get_remote_kernels(self, block_prefix: str) -> Kernels | None:
        if self.is_tensor_parallel:
            return None
        full_prefix = f"{self.part.role.name}.{block_prefix}"
        return next((store.kernels for store in self.stores[1:] if full_prefix in store.block_prefixes), None)
