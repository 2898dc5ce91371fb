"""Streaming weights through a device: while one segment computes, the next is prefetched into another slot."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from sdcli.planning.placement import DeviceShard
from sdcli.planning.weight_layout import Segment, WeightEntry
from sdcli.runtime.device_backends import DeviceBackend, Fence
from sdcli.runtime.packed_weights import view_as_tensor
from sdcli.runtime.tensor_reading import read_entry

log = logging.getLogger(__name__)


def _list_entry_offsets(segment: Segment) -> list[tuple[WeightEntry, int]]:
    byte_offsets = accumulate((entry.nbytes for entry in segment.entries), initial=0)
    return list(zip(segment.entries, byte_offsets, strict=False))


def read_segment(buffer: Tensor, segment: Segment) -> Tensor:
    for entry, offset in _list_entry_offsets(segment):
        read_entry(buffer[offset : offset + entry.nbytes], entry)
    return buffer[: segment.nbytes]


@dataclass
class Slot:
    """A device buffer that stores one segment at a time."""

    buffer: Tensor
    staging_buffer: Tensor | None = None  # host memory for copies from a file to a GPU
    segment_index: int | None = None
    transfer: Future[None] | None = None  # completes when the copy has been enqueued
    copy_fence: Fence = None  # signals the end of the latest copy


class WeightStream:
    """The streamed segments of `shard`, copied from `offload_backend`, or read from disk if that is None."""

    def __init__(self, shard: DeviceShard, backend: DeviceBackend, offload_backend: DeviceBackend | None) -> None:
        self.segments: Sequence[Segment] = shard.streamed
        self.backend, self.can_pin = backend, shard.device.is_gpu
        self.locations = {
            entry.name: (segment_index, entry, offset)
            for segment_index, segment in enumerate(self.segments)
            for entry, offset in _list_entry_offsets(segment)
        }
        self.slots = [Slot(backend.allocate_bytes(shard.slot_bytes)) for _ in range(shard.slot_count)]
        self.offloaded_segments = (
            [self._offload_segment(segment, offload_backend) for segment in self.segments] if offload_backend else []
        )
        if shard.device.is_gpu and not offload_backend:
            for slot in self.slots:
                slot.staging_buffer = self._pin_buffer(DeviceBackend().allocate_bytes(shard.slot_bytes))
        self.current_slot: Slot | None = None
        self.prefetch_thread = ThreadPoolExecutor(1, "sdcli-prefetch")

    def fetch_weight(self, name: str) -> Tensor:
        """Return the weight `name`. It is valid until a weight of another segment is fetched."""
        segment_index, entry, offset = self.locations[name]
        if self.current_slot is None or self.current_slot.segment_index != segment_index:
            self.current_slot = None  # if activation fails, no slot has valid contents
            self.current_slot = self._activate_segment(segment_index)
        data = self.current_slot.buffer[offset : offset + entry.nbytes]
        return view_as_tensor(data, entry) if entry.is_dense else data

    def close(self) -> None:
        """Wait for pending copies, so that none writes to a slot after its memory is reused, and free the slots."""
        self.prefetch_thread.shutdown(cancel_futures=True)
        for slot in self.slots:
            self._wait_for_copy(slot)
        self.slots, self.offloaded_segments, self.current_slot = [], [], None

    def _wait_for_copy(self, slot: Slot) -> None:
        if slot.copy_fence is not None:
            self.backend.synchronize_fence(slot.copy_fence)

    def _offload_segment(self, segment: Segment, offload_backend: DeviceBackend) -> Tensor:
        buffer = read_segment(DeviceBackend().allocate_bytes(segment.nbytes), segment)
        offloaded = offload_backend.copy_to_device(buffer)
        return self._pin_buffer(buffer) if offloaded is buffer else offloaded

    def _pin_buffer(self, buffer: Tensor) -> Tensor:
        if self.can_pin and not self.backend.pin_memory(buffer):
            log.debug("no more RAM can be pinned; the remaining segments are copied from pageable memory")
            self.can_pin = False
        return buffer

    def _activate_segment(self, segment_index: int) -> Slot:
        """Return the slot of `segment_index` once it is ready for compute, and prefetch the next segment."""
        slot = self._request_segment(segment_index, self.slots[0])
        assert slot.transfer is not None
        if error := slot.transfer.exception():
            slot.segment_index = None  # so that the next job reads it again
            raise error
        self.backend.enqueue_wait(slot.copy_fence)
        for other_slot in self.slots:
            if other_slot is not slot:
                self._request_segment((segment_index + 1) % len(self.segments), other_slot)
        return slot

    def _request_segment(self, segment_index: int, free_slot: Slot) -> Slot:
        for slot in self.slots:
            if slot.segment_index == segment_index:
                return slot
        free_slot.segment_index = segment_index
        free_slot.transfer = self.prefetch_thread.submit(
            self._transfer_segment, segment_index, free_slot, self.backend.record_fence()
        )
        return free_slot

    @torch.inference_mode()  # inference mode is thread-local
    def _transfer_segment(self, segment_index: int, slot: Slot, compute_fence: Fence) -> None:
        """Fill `slot` with a segment. The copy waits for `compute_fence`, since earlier kernels may read `slot`."""
        segment = self.segments[segment_index]
        if self.offloaded_segments:
            source = self.offloaded_segments[segment_index]
        elif slot.staging_buffer is None:
            read_segment(slot.buffer, segment)
            return
        else:
            self._wait_for_copy(slot)  # the previous copy may still be reading the staging buffer
            source = read_segment(slot.staging_buffer, segment)
        slot.copy_fence = self.backend.copy_async(slot.buffer[: segment.nbytes], source, compute_fence)
