"""The output containers, GGUF and safetensors: their supported formats, headers and tensor offsets."""

import io
import json
import logging
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from sdcli.checkpoints.formats import FORMATS, GGUF_FORMATS, NF4, ORBIT_VERSION, Format
from sdcli.checkpoints.gguf import ORIGINAL_SHAPE_PREFIX
from sdcli.checkpoints.quantization_descriptions import DESCRIPTIONS_KEY
from sdcli.checkpoints.scales import ORBIT_TABLE_PREFIX
from sdcli.checkpoints.tensors import FusedTensor, Shape
from sdcli.conversion.tensor_plan import OutputTensor
from sdcli.errors import InvalidRequestError, ModelLoadError
from sdcli.options.weights import WEIGHT_TYPES

log = logging.getLogger(__name__)

GGUF, SAFETENSORS = ".gguf", ".safetensors"
GGUF_TYPE_IDS = {storage_format: type_id for type_id, storage_format in GGUF_FORMATS.items()}
GGUF_MAX_RANK, GGUF_ALIGNMENT = 4, 32
EXACT_IN_F32_BYTES = 2  # integers of up to this size convert to F32 without loss
ENCODABLE_FORMATS = {FORMATS[name.upper()] for name in WEIGHT_TYPES}
SCALED_FORMAT_NAMES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I8": "int8_tensorwise"}


class OrbitTable(NamedTuple):
    """An OrbitQuant codebook for rows of `width` columns, or their rotation if `bits` is 0."""

    width: int
    bits: int = 0

    @property
    def name(self) -> str:
        return ORBIT_TABLE_PREFIX + (f"codebook.{self.width}.{self.bits}" if self.bits else f"rotation.{self.width}")


class FileLayout(NamedTuple):
    header: bytes
    offsets: Mapping[str, int]  # from the start of the file
    nbytes: int
    tables: Sequence[OrbitTable] = ()


def can_store_format(container: str, storage_format: Format) -> bool:
    return (
        storage_format in GGUF_TYPE_IDS
        if container == GGUF
        else storage_format.is_orbit or not storage_format.is_packed
    )


def get_scale_name(output: OutputTensor) -> str:
    return output.name + ("_norms" if output.format.is_orbit else "_scale")


def resolve_formats(output_tensors: Sequence[OutputTensor], container: str) -> list[OutputTensor]:
    """Set each tensor's format: the requested one, else the source format, else F16 if `container` supports neither."""
    resolved_tensors, dequantized_formats = [], set()
    for output in output_tensors:
        source_format, scales = output.tensor.pieces[0].format, output.tensor.pieces[0].scales
        target_format = output.requested_format or (FORMATS["F32"] if source_format.name == "F64" else source_format)
        has_whole_blocks = (output.shape or (1,))[-1] % target_format.block_values == 0
        is_storable = can_store_format(container, target_format) and has_whole_blocks
        can_store_scales = container == SAFETENSORS and output.name.endswith(".weight") and len(output.shape) > 1
        needs_scales = target_format.is_fp8 or target_format.is_orbit
        if is_storable and _can_copy_bytes(output.tensor, target_format, can_store_scales):
            resolved_tensors.append(replace(output, format=target_format, is_copied=True))
        elif is_storable and target_format in ENCODABLE_FORMATS and (can_store_scales or not needs_scales):
            resolved_tensors.append(replace(output, format=target_format))
        elif source_format.is_float or source_format.is_packed or scales:
            resolved_tensors.append(replace(output, format=FORMATS["F16"]))
            dequantized_formats.add(source_format.name)
        elif source_format.block_bytes <= EXACT_IN_F32_BYTES and not output.name.endswith(".weight"):
            resolved_tensors.append(replace(output, format=FORMATS["F32"]))
        else:
            raise InvalidRequestError(
                f"-o: a {container} file cannot store {output.name}, which is {source_format.name}; use {SAFETENSORS}"
            )
    if dequantized_formats:
        format_names = " and ".join(sorted(dequantized_formats))
        log.warning("weights in %s cannot keep that format in the output, and are written as F16", format_names)
    if not resolved_tensors:
        raise ModelLoadError("the model contains no tensors to convert")
    return resolved_tensors


def _can_copy_bytes(tensor: FusedTensor, target_format: Format, can_store_scales: bool) -> bool:
    """Return whether the stored bytes and scales of `tensor` are valid in `target_format` without re-encoding."""
    if tensor.patches or tensor.padding:
        return False
    for ref in tensor.pieces:
        if not ref.format.has_same_encoding(target_format) or ref.strides is not None or not ref.has_whole_blocks:
            return False
    source_format, scales = tensor.pieces[0].format, tensor.pieces[0].scales
    if not scales:
        return True
    has_linear_scales = not scales.rotation_group_size and source_format is not NF4 and len(tensor.pieces) == 1
    return can_store_scales and (has_linear_scales or source_format.is_orbit)


def build_layout(output_tensors: Sequence[OutputTensor], metadata: Mapping[str, str], container: str) -> FileLayout:
    return (_build_gguf_layout if container == GGUF else _build_safetensors_layout)(output_tensors, metadata)


def _build_gguf_layout(output_tensors: Sequence[OutputTensor], metadata: Mapping[str, str]) -> FileLayout:
    import gguf
    import numpy as np

    writer, header = gguf.GGUFWriter(None, ""), io.BytesIO()
    for key, text in metadata.items():
        writer.add_string(key, text)
    for output in output_tensors:
        shape = output.shape or (1,)
        if len(shape) > GGUF_MAX_RANK:
            writer.add_array(ORIGINAL_SHAPE_PREFIX + output.name, shape)
            shape = (math.prod(shape[: 1 - GGUF_MAX_RANK]), *shape[1 - GGUF_MAX_RANK :])
        ggml_type = gguf.GGMLQuantizationType(GGUF_TYPE_IDS[output.format])
        writer.add_tensor_info(output.name, shape, np.dtype(np.float32), output.nbytes, ggml_type)
    writer.fout, writer.state = [header], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    sizes = (header.tell(), *(output.nbytes for output in output_tensors))
    *offsets, end = accumulate(writer.ggml_pad(size, GGUF_ALIGNMENT) for size in sizes)
    return FileLayout(
        header.getvalue(), {output.name: offset for output, offset in zip(output_tensors, offsets, strict=True)}, end
    )


def _list_orbit_tables(output_tensors: Sequence[OutputTensor]) -> list[OrbitTable]:
    """Return the rotations and codebooks that the OrbitQuant tensors need. 16-bit activations have no codebook."""
    widths_and_formats = {(output.shape[1], output.format) for output in output_tensors if output.format.is_orbit}
    return sorted(
        {
            OrbitTable(width, bits % 16)
            for width, storage_format in widths_and_formats
            for bits in (0, storage_format.block_bytes, storage_format.activation_bits)
        }
    )


def _build_safetensors_layout(output_tensors: Sequence[OutputTensor], metadata: Mapping[str, str]) -> FileLayout:
    tensors: dict[str, tuple[Format, Shape]] = {}
    layers: dict[str, dict[str, object]] = {}
    for output in output_tensors:
        storage_format, layer = output.format, output.name.removesuffix(".weight")
        if storage_format.is_orbit:
            tensors[output.name] = FORMATS["U8"], (output.shape[0], storage_format.count_bytes(output.shape[1]))
            layers[layer] = {"format": storage_format.name.lower(), "version": ORBIT_VERSION}
        else:
            tensors[output.name] = storage_format, output.shape
        if output.scale_shape is not None:
            tensors[get_scale_name(output)] = output.scale_format, output.scale_shape
            if storage_format.name in SCALED_FORMAT_NAMES:
                layers[layer] = {"format": SCALED_FORMAT_NAMES[storage_format.name]}
    tables = _list_orbit_tables(output_tensors)
    for table in tables:
        tensors[table.name] = (FORMATS["F32"], (1 << table.bits,)) if table.bits else (FORMATS["I32"], (table.width,))
    description_metadata = {DESCRIPTIONS_KEY: json.dumps({"format_version": "1.0", "layers": layers})} if layers else {}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata, **description_metadata}}
    starts, end = {}, 0
    # Sorting by descending element size aligns every tensor without gaps, which the format forbids.
    for name, (storage_format, shape) in sorted(tensors.items(), key=lambda pair: -pair[1][0].block_bytes):
        starts[name], end = end, end + storage_format.count_bytes(math.prod(shape))
        header[name] = {"dtype": storage_format.name, "shape": shape, "data_offsets": (starts[name], end)}
    header_json = json.dumps(header, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % 8)
    header_bytes = struct.pack("<Q", len(header_json)) + header_json
    offsets = {name: len(header_bytes) + start for name, start in starts.items()}
    return FileLayout(header_bytes, offsets, len(header_bytes) + end, tables)
