"""Selects the required files of a model directory. The same rules apply to a local directory and a Hub listing."""

import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

from sdcli.errors import ModelLoadError

NETWORK_DIRECTORIES = (
    "unet",
    "transformer",
    "transformer_2",
    "vae",
    "image_encoder",
    "text_encoder",
    "text_encoder_2",
    "text_encoder_3",
)
DEMO_NAME = "demo.safetensors"
STANDARD_NAME = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)\.")
# In order of preference. The networks are released for half precision, which also halves the bytes to read.
WEIGHT_NAMES = [
    f"{stem}{suffix}"
    for suffix in (
        *(".safetensors.index.fp16.json", ".fp16.safetensors.index.json", ".fp16.safetensors"),
        *(".safetensors.index.json", ".safetensors", ".fp16.bin", ".bin.index.json", ".bin"),
    )
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
]
MODEL_FILE = re.compile(r"[^/]+\.(safetensors|ckpt|pt|pth|gguf)", re.IGNORECASE)
GGUF_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.ASCII | re.IGNORECASE)
APPLE_DOUBLE_PREFIX = "._"  # of the attribute files that macOS creates on non-native file systems
# The additional files that a model reads from its directory, keyed by the `model_type` in its configuration.
COMPANIONS = {"hunyuan_image_3_moe": ("tokenizer.json", "generation_config.json", "system_prompt.py")}
# The tensor name suffix that identifies such a model when it has no configuration.
COMPANION_TENSORS = {"hunyuan_image_3_moe": "model.layers.0.mlp.experts.0.gate_and_up_proj.weight"}


def is_shard_index(name: str) -> bool:
    return name.lower().endswith(".json")


def list_gguf_shards(name: str) -> list[str]:
    """Return the names of all shards of a split GGUF, given the `name` of any one, or [] if it is not split."""
    if not (match := GGUF_SHARD.fullmatch(name)):
        return []
    stem, shard_count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{shard_count}{suffix}" for index in range(int(shard_count))]


def infer_role_name(directory: str, config: Mapping[str, Any]) -> str:
    """Return the role of the network in `directory`, such as `clip_l`.

    `config` is needed because families number their text encoders differently.
    """
    if not directory.startswith("text_encoder"):
        return {"vae": "vae", "image_encoder": "clip_vision"}.get(directory, "diffusion_model")
    model_type = str(config.get("model_type", "clip"))
    if model_type.startswith("clip"):
        return "clip_l" if directory == "text_encoder" else "clip_g"
    return "t5xxl" if model_type.endswith("t5") else "llm"


def select_weight_files(location: str, names: Collection[str]) -> dict[str, str]:
    """Return each network's weights file or shard index among `names`, keyed by subdirectory.

    A single-file model has the key ''. `location` is the path or address that error messages show.
    """

    def find_standard_file(directory: str) -> str | None:
        return next((path for name in WEIGHT_NAMES if (path := posixpath.join(directory, name)) in names), None)

    network_files = {directory: path for directory in NETWORK_DIRECTORIES if (path := find_standard_file(directory))}
    candidates = sorted(
        name for name in names if MODEL_FILE.fullmatch(name) and not name.startswith(APPLE_DOUBLE_PREFIX)
    )
    if "unet" in network_files or "transformer" in network_files or (network_files and not candidates):
        return network_files
    if path := find_standard_file(""):
        return {"": path}
    if len(candidates) == 1 or (candidates and candidates == list_gguf_shards(candidates[0])):
        return {"": candidates[0]}
    if candidates:
        example_path = posixpath.join(location, candidates[0])
        raise ModelLoadError(f"{location} contains several models; specify one, such as {example_path}")
    raise ModelLoadError(
        f"{location} contains no model: expected a diffusers directory with unet/ or transformer/, or a weights file"
    )


def list_config_files(weights: dict[str, str]) -> dict[str, str]:
    """Return the candidate configuration file for each section, given the result of `select_weight_files`."""
    if "" not in weights:
        networks = {directory: f"{directory}/config.json" for directory in NETWORK_DIRECTORIES}
        return networks | {"scheduler": "scheduler/scheduler_config.json", "pipeline": "model_index.json"}
    directory, name = posixpath.split(weights[""])
    return {"": posixpath.join(directory, "config.json")} if STANDARD_NAME.match(name) else {}


def get_sidecar_name(name: str) -> str:
    """Return the name of the configuration file of the single-file checkpoint `name`."""
    return f"{posixpath.splitext(name)[0]}.config.json"
