"""Combines the configuration that a file embeds with the JSON files beside it."""

from collections.abc import Mapping
from typing import Any

from sdcli.checkpoints.directories import NETWORK_DIRECTORIES
from sdcli.checkpoints.limits import parse_json
from sdcli.checkpoints.tensors import SETTINGS_KEY, Settings

UNSECTIONED = ""  # the section for a configuration that does not name its network
SECTION_NAMES = (*NETWORK_DIRECTORIES, "high_noise_model", "controlnet", "scheduler", "pipeline", UNSECTIONED)
HEADER_CONFIG_KEY = "config"


def split_sections(config: Mapping[str, Any]) -> dict[str, Settings]:
    """Split `{"unet": {...}, "vae": {...}}` by network. Any other configuration describes a single network."""
    sections = {name: value for name, value in config.items() if name in SECTION_NAMES and isinstance(value, dict)}
    if sections and "model_type" not in config:  # a transformers configuration may nest one under such a name
        return dict(sections)
    return {UNSECTIONED: config} if config else {}


def merge_settings(*sources: Mapping[str, Settings]) -> dict[str, Settings]:
    """Merge `sources` section by section. A later source overrides an earlier one, key by key."""
    merged: dict[str, Settings] = {}
    for source in sources:
        for section, settings in source.items():
            merged[section] = {**merged.get(section, {}), **settings}
    return merged


def parse_embedded_settings(metadata: Mapping[str, str]) -> dict[str, Settings]:
    """Read ComfyUI's `config` header key and the one that `-M convert` writes."""
    try:
        header_config = parse_json(metadata.get(HEADER_CONFIG_KEY, "{}"))
    except ValueError:  # trainers also use this key, for a file name or YAML
        header_config = None
    header_sections = split_sections(header_config) if isinstance(header_config, dict) else {}
    return merge_settings(header_sections, parse_json(metadata.get(SETTINGS_KEY, "{}")))
