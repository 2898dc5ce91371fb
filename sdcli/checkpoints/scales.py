"""Quantized weights whose scales are stored as separate tensors: scaled fp8 and int8, NF4 and OrbitQuant."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sdcli.checkpoints.formats import FORMATS, NF4, ORBIT_VERSION
from sdcli.checkpoints.limits import parse_json
from sdcli.checkpoints.quantization_descriptions import (
    Description,
    UnsupportedQuantizationError,
    check_keys,
    combine_descriptions,
    get_rotation_group_size,
    match_header_descriptions,
    parse_description,
)
from sdcli.checkpoints.tensors import Checkpoint, Scales, TensorIndex, TensorRef, validate_sizes

MAX_DESCRIPTION_BYTES = 1 << 16
ORBIT_TABLE_PREFIX = "orbitquant."
SCALE_FACTORS = {"scale_weight": 1, "weight_scale": 1, "SCB": 1 / 127}
SCALED_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "int8_tensorwise")
NON_SCALE_COMPANIONS = ("scale_input", "input_scale", "comfy_quant", "weight_format")
QWEIGHT_FORMAT_NAME = "SVDQuant, GPTQ or AWQ (a qweight)"
COMPANION_NAME = re.compile(
    r"(.*)\.(scale_weight|weight_scale(?:_2|_inv)?|SCB|scale_input|input_scale|comfy_quant|weight_format"
    r"|weight_norms"
    r"|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))"
)


def attach_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Move the tensors that describe a quantized weight into its reference, or mark the weight as unreadable."""
    tensors: TensorIndex = {}
    companions: dict[str, TensorIndex] = {}
    for name, ref in checkpoint.tensors.items():
        if layer_and_suffix := _split_companion_name(name, checkpoint.tensors):
            layer, suffix = layer_and_suffix
            companions.setdefault(layer, {})[suffix] = ref
        elif not name.endswith("scaled_fp8") and not name.startswith(ORBIT_TABLE_PREFIX):
            tensors[name] = ref
            if name.endswith(".weight") and _is_byte_matrix(ref):
                companions.setdefault(name.removesuffix(".weight"), {})
    for name in [name for name in tensors if name.endswith(".qweight")]:
        tensors[f"{name.rpartition('.')[0]}.weight"] = _mark_unreadable(tensors.pop(name), QWEIGHT_FORMAT_NAME)
    header_descriptions = match_header_descriptions(checkpoint.metadata, companions)
    for layer, layer_companions in companions.items():
        weight = tensors[f"{layer}.weight"]
        try:
            weight = _apply_description(weight, layer_companions, header_descriptions.get(layer, {}))
        except UnsupportedQuantizationError as error:
            weight = _mark_unreadable(weight, str(error))
        tensors[f"{layer}.weight"] = weight
    return replace(checkpoint, tensors=tensors)


def _is_byte_matrix(ref: TensorRef) -> bool:
    return ref.format.block_bytes == ref.format.block_values == 1 and len(ref.shape) > 1


def _split_companion_name(name: str, tensors: TensorIndex) -> tuple[str, str] | None:
    """Return the layer and the suffix. Any tensor beside an 8-bit matrix, except a bias, may affect its values."""
    if name.endswith((".weight", ".bias")):
        return None
    if match := COMPANION_NAME.fullmatch(name):
        return (match[1], match[2]) if f"{match[1]}.weight" in tensors else None
    layer, _, suffix = name.rpartition(".")
    weight = tensors.get(f"{layer}.weight")
    return (layer, suffix) if weight and _is_byte_matrix(weight) else None


def _mark_unreadable(weight: TensorRef, format_name: str) -> TensorRef:
    return replace(weight, format=weight.format.mark_unreadable(format_name))


def _read_small_tensor(ref: TensorRef) -> bytes:
    with ref.file.open("rb") as file:
        file.seek(ref.offset)
        return file.read(min(ref.span_bytes, MAX_DESCRIPTION_BYTES))


def _apply_description(weight: TensorRef, companions: TensorIndex, description: Description) -> TensorRef:
    if state_name := next((name for name in companions if "quant_state" in name), None):
        if not state_name.endswith("nf4"):
            raise UnsupportedQuantizationError(state_name.split(".")[-1])
        return _attach_nf4_scales(weight, companions, parse_json(_read_small_tensor(companions[state_name])))
    if "comfy_quant" in companions:
        description = combine_descriptions(
            description, parse_description(_read_small_tensor(companions["comfy_quant"]))
        )
    if str(description.get("format")).startswith("orbit_"):
        return _attach_orbit_norms(weight, companions, description)
    return _attach_linear_scale(weight, companions, description) if companions or description else weight


def _attach_linear_scale(weight: TensorRef, companions: TensorIndex, description: Description) -> TensorRef:
    """Return the fp8 or int8 `weight` with its per-tensor or per-row scale from `companions`."""
    format_name = description.get("format", weight.format.name)
    if "format" in description and format_name not in SCALED_FORMATS:
        raise UnsupportedQuantizationError(str(format_name))
    if format_name == "int8_tensorwise" and weight.format.name != "I8":
        raise UnsupportedQuantizationError(f"{format_name} but stored as {weight.format.name}")
    if unknown_suffixes := companions.keys() - {*SCALE_FACTORS, *NON_SCALE_COMPANIONS}:
        raise UnsupportedQuantizationError(f"a quantisation with {min(unknown_suffixes)}")
    if "weight_format" in companions and any(_read_small_tensor(companions["weight_format"])):
        raise UnsupportedQuantizationError("bitsandbytes int8 with a tiled weight_format")
    check_keys(description, format_name, weight.shape)
    rotation_group_size = get_rotation_group_size(description, weight.shape[-1]) if weight.shape else 0
    scale_name = next((name for name in SCALE_FACTORS if name in companions), None)
    if scale_name is None:
        if rotation_group_size or (companions and description and weight.format.block_bytes == 1):
            raise UnsupportedQuantizationError(f"{format_name} without its scale")
        return weight
    scale, row_count = companions[scale_name], weight.shape[0]
    is_per_row = scale.element_count == row_count and scale.shape[:1] == (row_count,)
    if not scale.format.is_float or not (scale.element_count == 1 or is_per_row):
        raise UnsupportedQuantizationError(
            f"{weight.format.name} with {scale.format.name} scales of shape {list(scale.shape)}"
        )
    return replace(
        weight,
        scales=Scales(
            scale, weight.element_count // scale.element_count, SCALE_FACTORS[scale_name], rotation_group_size
        ),
    )


def _attach_orbit_norms(weight: TensorRef, companions: TensorIndex, description: Mapping[str, Any]) -> TensorRef:
    """Return `weight` with its OrbitQuant format, logical shape and row norms."""
    storage_format, version = FORMATS.get(description["format"].upper()), description.get("version")
    if not storage_format or version != ORBIT_VERSION:
        return _mark_unreadable(weight, f"{description['format']} of format version {version}")
    (row_count, row_bytes), norms = weight.shape, companions["weight_norms"]
    block_count, remainder = divmod(row_bytes, storage_format.block_bytes)
    if (
        weight.format.name != "U8"
        or remainder
        or not block_count
        or norms.shape != (row_count,)
        or not norms.format.is_float
    ):
        raise ValueError("an OrbitQuant weight disagrees with its description")
    column_count = block_count * storage_format.block_values
    return replace(weight, shape=(row_count, column_count), format=storage_format, scales=Scales(norms, column_count))


def _attach_nf4_scales(weight: TensorRef, companions: TensorIndex, quant_state: Mapping[str, Any]) -> TensorRef:
    """Return `weight` with the shape and block scales that bitsandbytes' `quant_state` declares."""
    shape, [block_size] = validate_sizes(quant_state["shape"]), validate_sizes([quant_state["blocksize"]])
    scales = Scales(companions["weight.absmax"], block_size)
    if "weight.nested_absmax" in companions:
        [nested_block_size] = validate_sizes([quant_state["nested_blocksize"]])
        values = replace(scales.values, scales=Scales(companions["weight.nested_absmax"], nested_block_size))
        scales = Scales(
            values,
            block_size,
            codebook=companions["weight.nested_quant_map"],
            offset=float(quant_state["nested_offset"]),
        )
    packed = replace(weight, shape=shape, format=NF4, scales=scales)
    if weight.span_bytes != -(-packed.element_count // 2) or scales.values.element_count != -(
        -packed.element_count // block_size
    ):
        raise ValueError("an NF4 weight disagrees with its description")
    return packed if block_size % NF4.block_values == 0 else _mark_unreadable(weight, f"NF4 in blocks of {block_size}")
