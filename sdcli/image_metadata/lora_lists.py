"""Converts the LoRAs that generators list outside the prompt to prompt tags."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from sdcli.image_metadata.payloads import parse_json_list
from sdcli.options.tags import LORA_TAG, PATH_SEPARATOR, parse_tag, reduce_path

MAX_LORAS = 100
# The field that lists the LoRAs, and the one that lists their weights if the items do not include them.
LIST_FIELDS = (
    ("high_noise_loras", "high_noise_lora_weights"),  # ComfyUI
    ("loras", "lora_weights|loraweights"),  # ComfyUI, SwarmUI, InvokeAI, Fooocus
    ("lora", ""),  # Draw Things
    ("use_lora_model", "lora_alpha"),  # Easy Diffusion
)
FOOOCUS_FIELD = re.compile(r"lora_combined_\d+|LoRA \d+|Lora weights")  # as `NAME: WEIGHT, ...`
ADDITIONAL_NETWORKS_FIELD = re.compile(r"AddNet Model (\d+)")  # an A1111 extension; as `NAME(HASH)`
TAG_SAFE_NAME = re.compile(r"[^<>:|]+")


class ListedLora(NamedTuple):
    name: Any
    weight: Any
    high_noise: bool = False


def append_lora_tags(prompt: str, fields: dict[str, str], dropped: list[str]) -> str:
    """Remove the LoRA lists from `fields`, and append a tag to `prompt` for each LoRA that has none."""
    tagged_stems = set()
    for tag in LORA_TAG.findall(prompt):
        with suppress(ValueError):
            tagged_stems.add(_get_stem(parse_tag(tag).name))
    loras = _pop_loras(fields)
    tags = []
    for lora in islice(loras, MAX_LORAS):
        name = reduce_path(str(lora.name).strip()).replace("\\", "/").removesuffix(".safetensors")
        weight = _parse_weight(lora.weight)
        if weight == 0 or name == "None" or _get_stem(name) in tagged_stems:
            continue
        if weight is None or not (isinstance(lora.name, str) and TAG_SAFE_NAME.fullmatch(name) and name.isprintable()):
            dropped.append(f"LoRA {name[:80]}")
        else:
            tags.append(f"<lora:{'|high_noise|' * lora.high_noise}{name}:{weight:g}>")
    if next(loras, None):
        dropped.append(f"the LoRAs after the first {MAX_LORAS}")
    return " ".join(filter(None, (prompt, *tags)))


def _get_stem(name: str) -> str:
    return re.sub(r"\.(safetensors|ckpt|pt|gguf)$", "", PATH_SEPARATOR.split(name)[-1].lower())


def _parse_weight(value: Any) -> float | None:
    with suppress(ValueError):
        return weight if math.isfinite(weight := float(str(value))) else None
    return None


def _pop_loras(fields: dict[str, str]) -> Iterator[ListedLora]:
    has_list = "loras" in fields
    for list_name, weight_names in LIST_FIELDS:
        if list_name in fields:
            weights = [weight for name in weight_names.split("|") for weight in _parse_list(fields.pop(name, ""))]
            for item, weight in zip(_parse_list(fields.pop(list_name)), chain(weights, repeat(1)), strict=False):
                yield ListedLora(*_parse_item(item, weight), high_noise=list_name.startswith("high_noise"))
    for key in list(fields):
        if FOOOCUS_FIELD.fullmatch(key):
            pairs = re.findall(r"(?<![^,])([^:,]+): *([^,]+)", fields.pop(key))
            yield from () if has_list else (ListedLora(*pair) for pair in pairs)
        elif match := ADDITIONAL_NETWORKS_FIELD.fullmatch(key):
            weight = fields.pop(f"AddNet Weight A {match[1]}", None) or fields.pop(f"AddNet Weight {match[1]}", "1")
            for name in (f"AddNet Weight B {match[1]}", f"AddNet Module {match[1]}", "AddNet Enabled"):
                fields.pop(name, None)
            yield ListedLora(re.sub(r"\([0-9a-f]+\)$", "", fields.pop(key)), weight)


def _parse_list(text: str) -> list[Any]:
    """Parse a JSON list, or SwarmUI's older comma-separated one."""
    return parse_json_list(text) if text.startswith("[") else list(filter(None, text.split(",")))


def _parse_item(item: Any, default_weight: Any) -> tuple[Any, Any]:
    match item:
        case [name, weight, *_]:
            return name, weight
        case {"model": model} | {"lora": model} | {"file": model} | {"name": model}:
            name = model.get("name", model.get("model_name")) if isinstance(model, dict) else model
            return name, item.get("weight", default_weight)
    return item, default_weight
