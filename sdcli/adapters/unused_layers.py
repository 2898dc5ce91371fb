"""Recognizes layers that a trainer's copy of a network has, and that sdcli never runs."""

import re

from sdcli.families.stable_diffusion.spec import CLIP_H, OPEN_CLIP_H_LAYERS
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.llm.config import LlmConfig
from sdcli.specs.model_part import ModelPart, NetworkRole

MODEL_WRAPPERS = re.compile(r"^((text_|language_)?model[._])+")
LAYER_INDEX = re.compile(r"(?:encoder[._])?layers[._](\d{1,9})[._]")


def _allow_underscores(pattern: str) -> str:
    """Return the tensor name `pattern` in a form that also matches kohya's flattened names."""
    return pattern.replace(r"\.", "[._]")


def is_unused_layer(part: ModelPart, module: str) -> bool:
    """Return whether the loader of `part` discards `module`, or it lies past the output that is used."""
    key_map, config = part.role.config_class.get_key_map(()), part.config
    if key_map.ignored and re.search(_allow_underscores(key_map.ignored), key_map.map_name(f"{module}.weight").name):
        return True
    name = MODEL_WRAPPERS.sub("", module)
    layer_index = int(match[1]) if (match := LAYER_INDEX.match(name)) else -1
    if isinstance(config, ClipConfig):
        is_trimmed = part.role == CLIP_H and layer_index == config.num_layers < OPEN_CLIP_H_LAYERS
        return is_trimmed or name == "text_projection"
    if isinstance(config, LlmConfig):
        return name.startswith("visual_") or (
            bool(config.hidden_state_indices) and (name == "norm" or layer_index >= config.num_layers)
        )
    return False


def is_layer_of(role: NetworkRole, module: str) -> bool:
    """Return whether `module` is in a block of the architecture of `role`, which has no loaded part."""
    return bool(re.match(_allow_underscores(role.config_class.block_pattern), MODEL_WRAPPERS.sub("", module)))
