"""Parsers of the placement flags: comma-separated `VALUE` or `KEY=VALUE` items. Invalid text raises ValueError."""

import math
import re
from collections.abc import Iterator

DEFAULT_KEY = "*"
DISK = "disk"
GIB = 1 << 30
MAX_GIB = 1e6
SPLIT_MODES = ("layer", "row")
_MODULE_ALIASES = {
    DEFAULT_KEY: "all default",
    "diffusion": "model unet dit",
    "te": "clip text textencoder textencoders conditioner cond llm t5 t5xxl",
    "vae": "firststage autoencoder tae",
    "clipvision": "vision",
    "controlnet": "control",
    "photomaker": "photomakerid pmid photo",
    "upscaler": "esrgan hires",
    "detector": "adetailer yolo",
}
MODULES = {alias: module for module, aliases in _MODULE_ALIASES.items() for alias in (module, *aliases.split())}

ModuleSettings = tuple[tuple[str, str], ...]  # (module, value) in input order, so dict() keeps the last duplicate
MemorySizes = tuple[tuple[str, int], ...]  # (device, bytes)


def _split_items(text: str) -> Iterator[tuple[str, str]]:
    for item in filter(str.strip, text.lower().split(",")):
        key, separator, value = (part.strip() for part in item.rpartition("="))
        if separator and not (key and value):
            raise ValueError(f"'{item.strip()}' lacks a name or a value")
        yield (DEFAULT_KEY if MODULES.get(key, key) in ("", DEFAULT_KEY) else key), value


def parse_module_settings(text: str) -> ModuleSettings:
    def resolve_module(key: str) -> str:
        if module := MODULES.get(re.sub("[-_]", "", key)):
            return module
        raise ValueError(
            f"there is no module '{key}'; the supported modules are {', '.join(list(_MODULE_ALIASES)[1:])}"
        )

    return tuple((resolve_module(key), value) for key, value in _split_items(text))


def parse_split_modes(text: str) -> ModuleSettings:
    items = parse_module_settings(text)
    if any(mode not in SPLIT_MODES for _, mode in items):
        raise ValueError(f"the supported modes are {' and '.join(SPLIT_MODES)}")
    return items


def parse_gib(text: str, minimum: float = 0) -> int:
    """Convert `text` from GiB to bytes. Rounds away from zero, because 0 has a special meaning."""
    try:
        if minimum <= (value := float(text)) <= MAX_GIB:
            return int(math.copysign(math.ceil(abs(value) * GIB), value))
    except ValueError:
        pass
    raise ValueError(f"expected a number of GiB without a unit, such as 6 or 7.5, not '{text}'")


def parse_vram_budgets(text: str) -> MemorySizes:
    return tuple((device, parse_gib(value, -MAX_GIB)) for device, value in _split_items(text))


def parse_assumed_memory(text: str) -> MemorySizes:
    sizes = tuple((device, parse_gib(value)) for device, value in _split_items(text))
    if not sizes or not all(re.fullmatch(r"ram|cuda(0|[1-9]\d?)", device) for device, _ in sizes):
        raise ValueError("expected items such as cuda0=8,cuda1=24,ram=32")
    return sizes
