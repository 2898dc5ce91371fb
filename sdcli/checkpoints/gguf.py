"""Reads a GGUF header. The `gguf` package imports numpy and takes seconds to parse an encoder's vocabulary."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from sdcli.checkpoints.file_fingerprint import FileFingerprint
from sdcli.checkpoints.formats import GGUF_FORMATS, Format, make_unreadable_format
from sdcli.checkpoints.limits import MAX_DEPTH, MAX_RANK, MAX_TENSORS, HeaderStream, check_limit
from sdcli.checkpoints.tensors import Checkpoint, Shape, TensorIndex, TensorRef, validate_sizes
from sdcli.errors import ModelLoadError

STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING_TYPE_ID, ARRAY_TYPE_ID = 8, 9
ORIGINAL_SHAPE_PREFIX = "comfy.gguf.orig_shape."
MAX_METADATA_VALUES = 1_000_000  # metadata values that are parsed; a tensor's original shape counts as up to nine
DEFAULT_ALIGNMENT = 32
# Maps llama.cpp's keys, without the architecture prefix, to the configuration keys of transformers.
CONFIG_KEYS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
}
VISION_CONFIG_KEYS = {
    "vision.attention.head_count": "num_heads",
    "vision.attention.layer_norm_epsilon": "rms_norm_eps",
    "vision.n_wa_pattern": "fullatt_period",
    "vision.patch_size": "patch_size",
    "vision.spatial_merge_size": "spatial_merge_size",
    "vision.window_size": "window_size",
    "use_gelu": "use_gelu",
}
FLOAT32_DIGITS = 7


class GgufHeaderStream(HeaderStream):
    value_count = 0

    def read_number(self, struct_code: str) -> Any:
        return struct.unpack(f"<{struct_code}", self.read(struct.calcsize(f"<{struct_code}")))[0]

    def read_string(self) -> str:
        return self.read(self.read_number("Q")).decode(errors="replace")

    def read_value(self, type_id: int, depth: int = 0) -> Any:
        """Read one metadata value. A long array, such as a vocabulary, is skipped and returned as None."""
        self.value_count = check_limit(MAX_METADATA_VALUES, self.value_count + 1, "values of metadata")
        if type_id != ARRAY_TYPE_ID:
            return self.read_string() if type_id == STRING_TYPE_ID else self.read_number(STRUCT_CODES[type_id])
        check_limit(MAX_DEPTH, depth + 1, "levels of nesting")
        type_id, element_count = self.read_number("I"), self.read_number("Q")
        if element_count <= MAX_RANK or type_id == ARRAY_TYPE_ID:
            return tuple(self.read_value(type_id, depth + 1) for _ in range(element_count))
        if type_id == STRING_TYPE_ID:
            for _ in range(element_count):
                self.skip(int.from_bytes(self.read(8), "little"))
        else:
            self.skip(element_count * struct.calcsize(STRUCT_CODES[type_id]))
        return None

    def read_tensor_info(self) -> tuple[str, Shape, Format, int]:
        """Read one entry of the tensor table: its name, shape, format and offset in the data section."""
        name, rank = self.read_string(), check_limit(MAX_RANK, self.read_number("I"), "dimensions in a tensor")
        sizes, type_id = [self.read_number("Q") for _ in range(rank)], self.read_number("I")
        storage_format = GGUF_FORMATS.get(type_id) or make_unreadable_format(f"type {type_id}")
        return name, tuple(sizes[::-1]), storage_format, self.read_number("Q")


def _round_float32(value: Any) -> Any:
    """Recover the decimal that was stored, so that 1e-6 compares equal to a configuration's 1e-6."""
    return float(f"{value:.{FLOAT32_DIGITS}g}") if isinstance(value, float) else value


def _convert_settings(key_values: dict[str, Any]) -> dict[str, Any]:
    """Convert the GGUF metadata in `key_values` to a transformers configuration."""
    prefix = f"{key_values.get('general.architecture')}."
    values = {
        key.removeprefix(prefix): _round_float32(value) for key, value in key_values.items() if key.startswith(prefix)
    }

    def rename_keys(config_keys: dict[str, str]) -> dict[str, Any]:
        return {config_key: values[gguf_key] for gguf_key, config_key in config_keys.items() if gguf_key in values}

    settings = rename_keys(CONFIG_KEYS)
    if settings:
        settings["model_type"] = key_values.get("general.architecture")
    if sections := values.get("rope.dimension_sections"):
        settings["mrope_section"] = sections[:3]
    if vision_config := rename_keys(VISION_CONFIG_KEYS):
        settings["vision_config"] = vision_config
    return settings


def read_gguf(path: Path, file: BinaryIO, fingerprint: FileFingerprint) -> Checkpoint:
    header = GgufHeaderStream(file)
    header.skip(len(b"GGUF"))
    if (version := header.read_number("I")) not in (2, 3):
        variant = f"GGUF version {version}" if version & 0xFFFF else "big-endian"
        raise ModelLoadError(f"{path} is {variant}; use a little-endian GGUF of version 2 or 3")
    tensor_count, key_count = check_limit(MAX_TENSORS, header.read_number("Q"), "tensors"), header.read_number("Q")
    key_values = {header.read_string(): header.read_value(header.read_number("I")) for _ in range(key_count)}
    tensor_infos = [header.read_tensor_info() for _ in range(tensor_count)]
    [alignment] = validate_sizes([key_values.get("general.alignment") or DEFAULT_ALIGNMENT])
    data_offset = header.position + -header.position % alignment

    tensors: TensorIndex = {}
    for name, stored_shape, storage_format, offset in tensor_infos:
        shape = validate_sizes(key_values.get(ORIGINAL_SHAPE_PREFIX + name, stored_shape))
        if math.prod(shape) != math.prod(stored_shape):
            raise ModelLoadError(
                f"{path} is damaged: {name} is stored as {list(stored_shape)}, but declared as {list(shape)}"
            )
        tensors[name] = TensorRef(path, data_offset + offset, shape, storage_format, fingerprint=fingerprint)
        if storage_format.is_readable and not tensors[name].has_whole_blocks:
            raise ValueError(f"{name} ends inside a block of {storage_format.name}")
    settings = _convert_settings(key_values)
    metadata = {key: value for key, value in key_values.items() if isinstance(value, str)}
    return Checkpoint(path, tensors, metadata, {"": settings} if settings else {})
