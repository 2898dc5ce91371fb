"""Weights that stay quantized in memory. They are dequantized, and their LoRAs are added, before each matmul."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.reference import Kernels
from sdcli.kernels.weight import StorageFormat, Weight
from sdcli.planning.placement import DEQUANTIZE_CHUNK_VALUES
from sdcli.planning.weight_layout import RowGroup, WeightEntry
from sdcli.quantization import orbit
from sdcli.quantization.dequantize import apply_convrot
from sdcli.quantization.rows import get_torch_dtype
from sdcli.runtime.lora_merge import add_patches
from sdcli.runtime.tensor_reading import read_as_8bit, view_unmerged_patches


def view_as_tensor(buffer: Tensor, entry: WeightEntry) -> Tensor:
    """Return the values in `buffer` as a typed view, for an `entry` that is stored in one scalar format."""
    [row_group] = entry.row_groups
    return buffer[: row_group.value_bytes].view(get_torch_dtype(row_group.format)).view(entry.tensor.shape)


class LazyWeight(Weight):
    """A weight that is read from disk on demand and quantized to 8 bits, one row slice at a time."""

    def __init__(self, row_group: RowGroup) -> None:
        self.shape, self.row_group = torch.Size(row_group.tensor.shape), row_group
        self.rotation_size = row_group.rotation

    def get_8bit_rows(self, rows: slice) -> tuple[Tensor, Tensor]:
        selected = self.row_group._replace(tensor=self.row_group.tensor.slice_rows(rows.start, rows.stop))
        return read_as_8bit(torch.empty(selected.nbytes, dtype=torch.uint8), selected)


class PackedWeight(Weight):
    """A quantized or patched weight, whose `fetch` returns the bytes that `entry` describes."""

    def __init__(self, entry: WeightEntry, fetch: Callable[[], Tensor], kernels: Kernels) -> None:
        super().__init__(torch.Size(entry.tensor.shape), fetch)
        self.layout, self.kernels, self.row_length = entry, kernels, math.prod(self.shape[1:])
        if entry.layout_8bit:
            is_prequantized = entry.row_groups[0].is_for_8bit_matmul
            self.storage_format = StorageFormat.PREQUANTIZED_8BIT if is_prequantized else StorageFormat.REQUANTIZED_8BIT
            self.rotation_size = entry.layout_8bit.rotation

    def get_8bit_rows(self, rows: slice) -> tuple[Tensor, Tensor]:
        if self.storage_format is not StorageFormat.PREQUANTIZED_8BIT:
            return super().get_8bit_rows(rows)
        buffer, [row_group] = self.fetch(), self.layout.row_groups
        scales = buffer[row_group.scale_offset :].view(torch.float32)
        return view_as_tensor(buffer, self.layout)[rows].flatten(1), scales[rows, None]

    def fetch_without_upcast(self, dtype: torch.dtype) -> Tensor:
        return self.to_dense(dtype)

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        return self.get_rows(slice(0, self.shape[0]), dtype)

    def get_columns(self, columns: slice, dtype: torch.dtype) -> Tensor:
        chunks = iter_slices(self.shape[0], DEQUANTIZE_CHUNK_VALUES // self.row_length)
        return torch.cat([self.get_rows(chunk, dtype)[:, columns].clone() for chunk in chunks])

    def get_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        values = self._get_unpatched_rows(rows, dtype)
        if self.layout.patches:
            add_patches(values, rows.start, view_unmerged_patches(self.fetch(), self.layout))
        return values.view(len(values), *self.shape[1:])

    def _get_unpatched_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        chunks, row_count = self._iter_dequantized_chunks(rows, dtype), rows.stop - rows.start
        chunk = next(chunks)
        if len(chunk) == row_count:
            return chunk
        values, offset = chunk.new_empty(row_count, self.row_length), len(chunk)
        values[:offset] = chunk
        for chunk in chunks:
            values[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return values

    def _iter_dequantized_chunks(self, rows: slice, dtype: torch.dtype) -> Iterator[Tensor]:
        buffer, row_offset = self.fetch(), 0
        for row_group in self.layout.row_groups:
            start, stop = max(rows.start - row_offset, 0), min(rows.stop - row_offset, row_group.tensor.shape[0])
            # Without a fused kernel, dequantization allocates temporaries of several times the size of the result.
            is_fused = self.kernels.has_fused_dequantizer(row_group.format) and not row_group.rotation
            max_chunk_rows = stop if is_fused else DEQUANTIZE_CHUNK_VALUES // self.row_length
            for chunk in iter_slices(max(stop - start, 0), max_chunk_rows):
                yield self._dequantize_rows(buffer, row_group, start + chunk.start, start + chunk.stop, dtype)
            buffer, row_offset = buffer[row_group.nbytes :], row_offset + row_group.tensor.shape[0]

    def _dequantize_rows(
        self, buffer: Tensor, row_group: RowGroup, start: int, stop: int, dtype: torch.dtype
    ) -> Tensor:
        """Return rows `start` to `stop` of `row_group`, whose bytes are at the start of `buffer`."""
        stored_format = row_group.format
        first_block, offset_in_block = divmod(start * self.row_length, stored_format.block_values)
        data = buffer[first_block * stored_format.block_bytes : stored_format.count_bytes(stop * self.row_length)]
        if stored_format.is_orbit:
            norms = buffer[row_group.scale_offset :].view(torch.float32)[start:stop]
            rows = orbit.dequantize_rows(data, norms, stored_format.block_bytes, self.kernels.to_device)
            if self.storage_format is StorageFormat.ORBIT_ROTATED:
                return rows.to(dtype)
            return orbit.unrotate_rows(rows, self.kernels.to_device).to(dtype)
        if stored_format.is_packed:
            values = self.kernels.dequantize_blocks(stored_format, data, dtype)
        else:
            values = data.view(get_torch_dtype(stored_format))
        rows = values[offset_in_block:][: (stop - start) * self.row_length].view(-1, self.row_length)
        if not row_group.has_row_scales:
            # Patches are added in place, so a patched result must not alias `buffer`.
            return rows.to(dtype, copy=bool(self.layout.patches) and not stored_format.is_packed)
        scales = buffer[row_group.scale_offset :].view(torch.float32)[start:stop, None]
        if row_group.rotation:
            assert not row_group.is_for_8bit_matmul, "a prequantized int8 weight supports only 8-bit matmuls"
            return apply_convrot(rows.float().mul_(scales), row_group.rotation).to(dtype)
        return self.kernels.scale_rows(rows, scales, dtype)
