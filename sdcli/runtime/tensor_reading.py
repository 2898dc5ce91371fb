"""Reading stored tensors, either as values or as the bytes of a weight's in-memory layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sdcli.checkpoints.formats import NF4, Format
from sdcli.checkpoints.tensors import FusedTensor, Scales, TensorRef
from sdcli.checkpoints.weight_delta import list_term_shapes
from sdcli.chunking import iter_slices
from sdcli.planning.placement import DEQUANTIZE_CHUNK_VALUES, READ_CHUNK_BYTES
from sdcli.planning.weight_layout import RowGroup, WeightEntry, align_size
from sdcli.quantization.dequantize import apply_convrot, dequantize_blocks
from sdcli.quantization.orbit import rotate_rows, unrotate_rows
from sdcli.quantization.row_scaled import quantize_to_8bit
from sdcli.quantization.rows import compute_fp8_scale, decode_rows, encode_rows, get_torch_dtype
from sdcli.runtime.file_reading import HOST, read_bytes
from sdcli.runtime.lora_merge import LoadedPatch, add_patches, load_patch_terms

ENCODING_CHUNK_ELEMENTS = 1 << 19


def _read_blocks(ref: TensorRef, out: Tensor) -> Tensor:
    """Fill and return `out` with the blocks that contain the values of `ref`. Row scales are not applied."""
    first_block = ref.element_offset // ref.format.block_values
    if ref.format is not NF4:
        return read_bytes(ref, first_block * ref.format.block_bytes, out)
    assert ref.scales
    blocks, block_size = out.view(-1, NF4.block_bytes), NF4.block_values
    # Only a tensor's last block can be incomplete.
    codes = torch.zeros(len(blocks) * block_size // 2, dtype=torch.uint8)
    read_bytes(
        ref, first_block * block_size // 2, codes[: -(-(ref.element_offset % block_size + ref.element_count) // 2)]
    )
    blocks[:, 4:] = codes.view(len(blocks), -1).to(out.device)
    scales = _read_scales(ref.scales, torch.arange(first_block, first_block + len(blocks)) * block_size)
    blocks[:, :4] = scales[:, None].view(torch.uint8).to(out.device)
    return out


def _read_unscaled(ref: TensorRef, device: torch.device = HOST) -> Tensor:
    data = _read_blocks(ref, torch.empty(ref.span_bytes, dtype=torch.uint8, device=device))
    values = (
        dequantize_blocks(ref.format, data, torch.float32)
        if ref.format.is_packed
        else data.view(get_torch_dtype(ref.format))
    )
    if ref.strides is not None:
        return values.as_strided(ref.shape, ref.strides)
    return values[ref.element_offset % ref.format.block_values :][: ref.element_count].view(ref.shape)


def _read_scales(scales: Scales, element_indices: Tensor) -> Tensor:
    """Return the scale of each stored value at `element_indices`, which must be ascending."""
    scale_indices = element_indices // scales.block_size
    first_index, last_index = int(scale_indices[0]), int(scale_indices[-1])
    scale_range = replace(
        scales.values, element_offset=first_index, shape=(last_index - first_index + 1,), strides=None
    )
    values = _read_unscaled(scale_range)[scale_indices - first_index]
    if scales.codebook and scales.values.scales:
        values = (
            read_tensor(scales.codebook)[values.long()] * _read_scales(scales.values.scales, scale_indices)
            + scales.offset
        )
    return values.float() * scales.factor


def read_row_scales(ref: TensorRef) -> Tensor:
    assert ref.scales
    return _read_scales(ref.scales, ref.element_offset + torch.arange(ref.shape[0]) * math.prod(ref.shape[1:]))


def read_tensor(ref: TensorRef, device: torch.device = HOST) -> Tensor:
    """Return the values of `ref`: in the stored dtype for an unscaled scalar format, and otherwise in f32."""
    if ref.format.is_orbit:
        data = _read_blocks(ref, torch.empty(ref.span_bytes, dtype=torch.uint8))
        return unrotate_rows(decode_rows(ref.format, data, read_row_scales(ref))).view(ref.shape).to(device)
    values = _read_unscaled(ref, device)
    if ref.scales is None or ref.format is NF4:
        return values
    rows = values.float().reshape(len(values), -1) * read_row_scales(ref).to(device)[:, None]
    return (apply_convrot(rows, ref.scales.rotation_group_size) if ref.scales.rotation_group_size else rows).view(
        ref.shape
    )


def _iter_row_chunks(ref: TensorRef) -> Iterator[TensorRef]:
    max_chunk_rows = READ_CHUNK_BYTES // (4 * math.prod(ref.shape[1:]))
    return (ref.slice_rows(chunk.start, chunk.stop) for chunk in iter_slices(ref.shape[0], max_chunk_rows))


def read_into(out: Tensor, tensor: FusedTensor) -> Tensor:
    """Fill and return `out` with `tensor`: directly if dtype and layout match, and otherwise in chunks of rows."""
    if tensor.patches or tensor.padding:
        return _read_merged(out, tensor)
    destinations = out.view(-1).split([piece.element_count for piece in tensor.pieces])
    for piece, destination in zip(tensor.pieces, destinations, strict=True):
        if piece.strides is not None:
            destination.view(piece.shape).copy_(read_tensor(piece, out.device))
        elif piece.format.is_float and get_torch_dtype(piece.format) == out.dtype and not piece.scales:
            _read_blocks(piece, destination.view(torch.uint8))
        else:
            for chunk in _iter_row_chunks(piece):
                destination[chunk.element_offset - piece.element_offset :][: chunk.element_count] = read_tensor(
                    chunk, out.device
                ).flatten()
    return out


def _read_matrix(device: torch.device, tensor: FusedTensor) -> Tensor:
    return read_into(torch.empty(tensor.shape[0], math.prod(tensor.shape[1:]), device=device), tensor)


def _read_merged(out: Tensor, tensor: FusedTensor) -> Tensor:
    """Fill `out` with `tensor` plus its patches, which are summed in f32 so that the result is rounded once."""
    read_matrix, rows = partial(_read_matrix, out.device), out.view(tensor.shape[0], -1)
    patches = [(patch, load_patch_terms(patch, read_matrix)) for patch in tensor.patches]
    for chunk in iter_slices(len(rows), READ_CHUNK_BYTES // (4 * rows.shape[1])):
        values = read_matrix(FusedTensor(tensor.pieces).slice_rows(chunk.start, chunk.stop))
        values = torch.nn.functional.pad(values, (0, tensor.padding)) if tensor.padding else values
        add_patches(values, chunk.start, patches)
        rows[chunk] = values
    return out


def read_rows(tensor: FusedTensor, row_indices: Tensor) -> Tensor:
    """Return the rows of `tensor` at `row_indices`, in f32. Each range of consecutive rows is read once."""
    unique_indices, inverse_indices = row_indices.unique(return_inverse=True)
    values, sorted_rows = torch.empty(len(unique_indices), *tensor.shape[1:]), unique_indices.tolist()
    starts = [index for index, row in enumerate(sorted_rows) if index == 0 or sorted_rows[index - 1] != row - 1]
    for start, stop in zip(starts, [*starts[1:], len(sorted_rows)], strict=True):
        read_into(values[start:stop], tensor.slice_rows(sorted_rows[start], sorted_rows[stop - 1] + 1))
    return values[inverse_indices]


def iter_encoded_chunks(tensor: FusedTensor, target_format: Format) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield (values, bytes in `target_format`, scales or None) per chunk of rows. OrbitQuant's values are rotated."""

    def iter_chunks() -> Iterator[Tensor]:
        for chunk in iter_slices(tensor.shape[0], ENCODING_CHUNK_ELEMENTS // math.prod(tensor.shape[1:])):
            yield _read_matrix(HOST, tensor.slice_rows(chunk.start, chunk.stop))

    scale = 1.0
    if target_format.is_fp8:
        max_magnitude = max(float(rows.abs_().nan_to_num_(0, 0).amax()) for rows in iter_chunks())
        scale = compute_fp8_scale(target_format, max_magnitude)
    for rows in map(rotate_rows, iter_chunks()) if target_format.is_orbit else iter_chunks():
        yield rows, *encode_rows(target_format, rows, scale)


def read_as_8bit(buffer: Tensor, row_group: RowGroup) -> tuple[Tensor, Tensor]:
    """Quantize `row_group` to 8 bits into `buffer`, and return its codes and scales as views of `buffer`."""
    (row_count, *row_shape), device = row_group.tensor.shape, buffer.device
    codes = buffer[: row_group.value_bytes].view(get_torch_dtype(row_group.format)).view(row_count, -1)
    scales = buffer[row_group.scale_offset :].view(torch.float32)[:row_count, None]
    # A GPU gets larger chunks: with chunks that fit a CPU's cache, launch overhead would dominate.
    for chunk in iter_slices(
        row_count, (READ_CHUNK_BYTES // 8 if device == HOST else DEQUANTIZE_CHUNK_VALUES) // codes.shape[1]
    ):
        rows = torch.empty(chunk.stop - chunk.start, *row_shape, device=device)
        codes[chunk], scales[chunk] = quantize_to_8bit(
            read_into(rows, row_group.tensor.slice_rows(chunk.start, chunk.stop)), row_group.rotation
        )
    return codes, scales


def _read_row_group(buffer: Tensor, row_group: RowGroup) -> None:
    if row_group.is_for_8bit_matmul:
        read_as_8bit(buffer, row_group)
        return
    if not row_group.format.is_packed and not row_group.has_row_scales:
        read_into(buffer[: row_group.value_bytes].view(get_torch_dtype(row_group.format)), row_group.tensor)
        return
    start, scales = 0, list[Tensor]()
    for piece in row_group.tensor.pieces:
        if not piece.format.has_same_encoding(row_group.format):
            for _, data, chunk_scales in iter_encoded_chunks(FusedTensor((piece,)), row_group.format):
                buffer[start : start + len(data)] = data
                start += len(data)
                if chunk_scales is not None:
                    scales.append(chunk_scales)
            continue
        # Interleaving NF4's codes and scales allocates temporaries, so it is read in chunks.
        needs_chunking = piece.format is NF4 and piece.shape[-1] % NF4.block_values == 0
        for chunk in _iter_row_chunks(piece) if needs_chunking else (piece,):
            _read_blocks(chunk, buffer[start : start + chunk.span_bytes])
            start += chunk.span_bytes
        if row_group.has_row_scales:
            scales.append(read_row_scales(piece))
    if row_group.has_row_scales:
        all_scales = torch.cat(scales)
        buffer[row_group.scale_offset :][: all_scales.nbytes].copy_(all_scales.view(torch.uint8))


def view_unmerged_patches(buffer: Tensor, entry: WeightEntry) -> list[LoadedPatch]:
    """Return the unmerged patches of `entry`, each with its terms as views of `buffer`."""
    start, patches = sum(row_group.nbytes for row_group in entry.row_groups), list[LoadedPatch]()
    for patch in entry.patches:
        terms = []
        for shape in list_term_shapes(patch):
            term_bytes = entry.compute_format.count_bytes(math.prod(shape))
            terms.append(buffer[start : start + term_bytes].view(get_torch_dtype(entry.compute_format)).view(shape))
            start += align_size(term_bytes)
        patches.append((patch, terms))
    return patches


def read_entry(buffer: Tensor, entry: WeightEntry) -> Tensor:
    """Fill and return `buffer` with the in-memory layout of `entry`: its row groups, then its patch terms."""
    start = 0
    for row_group in entry.row_groups:
        _read_row_group(buffer[start : start + row_group.nbytes], row_group)
        start += row_group.nbytes
    for patch, destinations in view_unmerged_patches(buffer, entry):
        for destination, term in zip(
            destinations, load_patch_terms(patch, partial(_read_matrix, buffer.device)), strict=True
        ):
            destination.copy_(term)
    return buffer
