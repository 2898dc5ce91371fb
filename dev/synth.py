"""Checkpoints in the original single-file layout, at any size."""

import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sdcli.checkpoints.tensors import Shape
from sdcli.conversion.tensor_names import SD3_RENAME_RULES
from sdcli.networks.autoencoder_kl.config import WAN_NAMES, VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.unet.config import BlockConfig, LayerConfig, UNetConfig
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.specs.network_config import NetworkConfig

UNET, VAE, CLIP = "model.diffusion_model.", "first_stage_model.", "cond_stage_model.transformer.text_model."
XL_CLIP_L, XL_CLIP_G = "conditioner.embedders.0.transformer.text_model.", "conditioner.embedders.1.model."
OPEN_CLIP_NAMES = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn.qkv_proj.": "attn.in_proj_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def make_unet_config(
    channels: Sequence[int],
    depths: Sequence[int],
    num_heads: Sequence[int],
    cross_attention_dim: int,
    added_condition_dim: int = 0,
    blocks: int = 2,
    groups: int = 32,
) -> UNetConfig:
    """Return the config of a standard UNet. `channels`, `depths` and `num_heads` have one entry per resolution."""

    def make_block(name: str, level: int, depth: int) -> BlockConfig:
        transformer = LayerConfig(f"{name}.1", "transformer", channels[level], depth, num_heads[level])
        return (LayerConfig(f"{name}.0", "residual", channels[level]), *([transformer] if depth else []))

    last_level = len(channels) - 1
    down: list[BlockConfig] = []
    up: list[BlockConfig] = []
    for level in range(last_level + 1):
        for _ in range(blocks):
            down.append(make_block(f"input_blocks.{len(down) + 1}", level, depths[level]))
        if level < last_level:
            down.append((LayerConfig(f"input_blocks.{len(down) + 1}.0", "down", channels[level]),))
    for level in range(last_level, -1, -1):
        for _ in range(blocks + 1):
            up.append(make_block(f"output_blocks.{len(up)}", level, depths[level]))
        if level:
            up[-1] += (LayerConfig(f"output_blocks.{len(up) - 1}.{len(up[-1])}", "up", channels[level]),)
    middle = (
        *make_block("middle_block", last_level, max(depths)),
        LayerConfig("middle_block.2", "residual", channels[last_level]),
    )
    return UNetConfig(
        4, 4, channels[0], cross_attention_dim, added_condition_dim, groups, tuple(down), middle, tuple(up)
    )


KL_VAE = VaeConfig(4, (128, 256, 512, 512), layers_per_block=2, norm_num_groups=32)
CLIP_L = ClipConfig(768, 12, 12, 3072, quick_gelu=True)
FULL_SIZE: dict[str, dict[str, NetworkConfig]] = {
    "sd1": {UNET: make_unet_config((320, 640, 1280, 1280), (1, 1, 1, 0), (8,) * 4, 768), VAE: KL_VAE, CLIP: CLIP_L},
    "sdxl": {
        UNET: make_unet_config((320, 640, 1280), (0, 2, 10), (5, 10, 20), 2048, 2816),
        VAE: KL_VAE,
        XL_CLIP_L: CLIP_L,
        XL_CLIP_G: ClipConfig(1280, 32, 20, 5120, quick_gelu=False, projection_dim=1280),
    },
}


def make_random_weights(config: NetworkConfig, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Return weights seeded by name and scaled to keep activations near 1, so that an image depends on every input."""
    weights = {}
    for name, shape in config.iter_tensor_shapes():
        noise = torch.empty(shape).uniform_(-1, 1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) == 1:
            weights[name] = (0.1 * noise + name.endswith("weight")).to(dtype)
        else:
            weights[name] = noise.mul_(math.sqrt(3 / math.prod(shape[1:]))).to(dtype)
    return weights


def convert_to_original_layout(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors of `parts`, which is keyed by prefix, with the names and shapes of an upstream file."""
    pointwise_pattern = r"skip_connection|quant_conv|nin_shortcut|attn_1\.(qkv|proj_out)"
    if CLIP in parts:
        pointwise_pattern += r"|proj_in|proj_out"
    tensors = {}
    for prefix, weights in parts.items():
        for name, tensor in weights.items():
            if tensor.ndim == 2 and re.search(pointwise_pattern, name):
                tensor = tensor[:, :, None, None]
            if prefix.endswith(".model."):
                for internal_name, upstream_name in OPEN_CLIP_NAMES.items():
                    name = name.replace(internal_name, upstream_name)
                if name == "text_projection.weight":
                    name, tensor = "text_projection", tensor.T
            if fused_match := re.search(r"q?kv", name):
                for letter, chunk in zip(fused_match[0], tensor.chunk(len(fused_match[0])), strict=True):
                    tensors[prefix + name.replace(fused_match[0], letter)] = chunk.clone()
            else:
                tensors[prefix + name] = tensor.contiguous()
    return tensors


def write_checkpoint(parts: Mapping[str, NetworkConfig], path: Path) -> None:
    save_file(
        convert_to_original_layout(
            {prefix: make_random_weights(part, torch.float16) for prefix, part in parts.items()}
        ),
        path,
    )


def convert_to_upstream(config: NetworkConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `weights` of a transformer or VAE with the names and shapes of its upstream single file."""
    tensors = {}
    for name, tensor in weights.items():
        if isinstance(config, VaeConfig) and config.norm_num_groups:
            tensors |= convert_to_original_layout({"": {name: tensor}})
        elif isinstance(config, VaeConfig):
            name, shape = convert_wan_vae_entry(config, name, tensor.shape)
            tensors[name] = tensor.view(shape)
        elif isinstance(config, MMDiTConfig) and config.pos_embed_size:
            tensor = tensor[None] if name == "pos_embed" else tensor
            tensor = tensor.view(len(tensor), -1, 2, 2) if name == "img_in.weight" else tensor
            tensors[reduce(lambda name, rule: re.sub(*rule, name), SD3_RENAME_RULES, name)] = tensor
        elif isinstance(config, MMDiTConfig):
            tensors[re.sub(r"(_norm|norms\.\d+)\.weight", r"\1.scale", name)] = tensor
        elif ".w13." in name:
            tensors |= dict(zip((name.replace("w13", half) for half in ("w1", "w3")), tensor.chunk(2), strict=True))
        else:
            tensors[name] = tensor
    return tensors


def reverse_renames(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """Return `name` with the renames in `pairs`, each (upstream name, internal name), reversed."""
    for upstream_name, internal_name in pairs:
        name = re.sub(rf"(?<![^.]){re.escape(internal_name)}\.", f"{upstream_name}.", name)
    return name


def convert_wan_vae_entry(config: VaeConfig, name: str, shape: Shape) -> tuple[str, Shape]:
    """Return the upstream name and shape of a tensor of Wan's VAE, which Qwen-Image also uses."""

    def format_sampler_name(match: re.Match[str]) -> str:
        direction, level = match[1], int(match[2])
        block_count = config.layers_per_block + (direction == "up")
        level = level if direction == "down" else len(config.block_out_channels) - 1 - level
        block_index = block_count if match[3] is None else int(match[3])
        is_grouped = isinstance(config, WanVaeConfig) and config.has_shortcuts
        if is_grouped:
            return f"{direction}samples.{level}.{direction}samples.{block_index}"
        return f"{direction}samples.{level * (block_count + 1) + block_index}"

    name = re.sub(r"(up|down)\.(\d+)\.(?:block\.(\d+)|\w+sample)", format_sampler_name, name)
    if "norm" in name:
        name, shape = name.replace("weight", "gamma"), (*shape, *[1] * (2 if "attn" in name else 3))
    elif len(shape) in (2, 3):
        shape = (*shape, *[1] * ((4 if "attn" in name else 5) - len(shape)))
    top_level_renames = ("conv1", "conv_in"), ("conv1", "quant_conv"), ("conv2", "post_quant_conv")
    return reverse_renames(name, (*WAN_NAMES.items(), *top_level_renames)), shape
