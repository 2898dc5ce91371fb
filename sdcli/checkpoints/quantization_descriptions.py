"""Parses and validates the JSON that describes a quantized layer: `comfy_quant` and `_quantization_metadata`."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sdcli.checkpoints.limits import parse_json

Description = Mapping[str, Any]

DESCRIPTIONS_KEY = "_quantization_metadata"
DENOISER_PREFIX = "model.diffusion_model."
ROTATION_GROUP_SIZES = (4, 16, 64, 256, 1024, 4096)
DEFAULT_ROTATION_GROUP_SIZE = 256
# These select a kernel or repeat what the tensors' shapes and dtypes state, so they cannot change a weight.
INFORMATIONAL_KEYS = frozenset(
    {"full_precision_matrix_mult", "quantize_input", "linear_dtype", "orig_dtype", "per_row", "group_size"}
)
INTERPRETED_KEYS = frozenset({"format", "convrot", "convrot_groupsize", "orig_shape"})


class UnsupportedQuantizationError(Exception):
    """The message names the quantization, to follow the words "quantized as"."""


def flatten_description(description: Description | str) -> dict[str, Any]:
    """Move the keys under `params` to the top level. As in ComfyUI, a top-level key takes precedence."""
    if isinstance(description, str):
        return {"format": description}
    params = description.get("params")
    if not isinstance(params, dict):
        return {**description}
    return params | {key: value for key, value in description.items() if key != "params"}


def parse_description(data: bytes) -> dict[str, Any]:
    try:
        return flatten_description(parse_json(data))
    except (ValueError, AttributeError) as error:
        raise UnsupportedQuantizationError("a format whose comfy_quant is not a JSON object") from error


def combine_descriptions(header: Description, tensor: Description) -> dict[str, Any]:
    for key in sorted(header.keys() & tensor.keys() & INTERPRETED_KEYS):
        if header[key] != tensor[key]:
            raise UnsupportedQuantizationError(
                f"{key}={header[key]!r} in {DESCRIPTIONS_KEY} but {key}={tensor[key]!r} in comfy_quant"
            )
    return {**header, **tensor}


def check_keys(description: Description, format_name: str, shape: tuple[int, ...]) -> None:
    """An unknown key is accepted only if its value is null, false or empty."""
    for key in sorted(description.keys() - INTERPRETED_KEYS - INFORMATIONAL_KEYS):
        if description[key] is not False and description[key] not in (None, "", [], {}):
            raise UnsupportedQuantizationError(f"{format_name} with the unknown key {key}")
    if (original_shape := description.get("orig_shape")) not in (None, list(shape)):
        raise UnsupportedQuantizationError(f"{format_name} with orig_shape {original_shape}")


def get_rotation_group_size(description: Description, input_features: int) -> int:
    """Return 0 if the weight is not rotated."""
    declared_size = description.get("convrot_groupsize", DEFAULT_ROTATION_GROUP_SIZE)
    if not description.get("convrot") or declared_size == 1:
        return 0
    for size in ROTATION_GROUP_SIZES:
        if declared_size in (size, str(size)) and input_features % size == 0:
            return size
    raise UnsupportedQuantizationError(f"convrot in groups of {declared_size}")


def _parse_layers(metadata: Mapping[str, str]) -> dict[str, Any]:
    return {**parse_json(metadata.get(DESCRIPTIONS_KEY, "{}")).get("layers", {})}


def merge_shard_descriptions(shard_metadata: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the metadata entry that describes the layers of all shards, if any has one."""
    layers = {name: entry for metadata in shard_metadata for name, entry in _parse_layers(metadata).items()}
    return {DESCRIPTIONS_KEY: json.dumps({"layers": layers})} if layers else {}


def _list_suffixes(layer: str) -> list[str]:
    """Return the dot-separated suffixes of `layer`, from the whole name to its last component."""
    components = layer.split(".")
    return [".".join(components[start:]) for start in range(len(components))]


def match_header_descriptions(metadata: Mapping[str, str], layers: Collection[str]) -> dict[str, Description]:
    """Map quantized layers to their entries in the header, where the network's prefix may be added or omitted."""
    entries = _parse_layers(metadata)
    matched = {layer: entries.pop(layer) for layer in layers if layer in entries}
    names_by_suffix = {suffix: name for name in sorted(entries, key=len)[::-1] for suffix in _list_suffixes(name)}
    # Where an entry could name a layer of several networks, it belongs to the denoiser, or else to the shortest name.
    unmatched = (layer for layer in layers if layer not in matched) if entries else ()
    for layer in sorted(unmatched, key=lambda layer: (not layer.startswith(DENOISER_PREFIX), len(layer))):
        candidates = (*_list_suffixes(layer), names_by_suffix.get(layer))
        if name := next((name for name in candidates if name in entries), None):
            matched[layer] = entries.pop(name)
    return {layer: flatten_description(entry) for layer, entry in matched.items()}
