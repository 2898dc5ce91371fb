"""Configuration of IP-Adapter for UNets (Ye et al., 2023, arXiv:2308.06721).

The adapter projects an image embedding to tokens, and those to keys and values for each cross-attention layer.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from sdcli.checkpoints.keymap import KeyMap, make_fusion_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.unet.config import UNetConfig
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
)
from sdcli.specs.variants import reject_variants

HEAD_DIM = 64
MAX_VISION_TOKENS = 577  # the longest CLIP vision output: ViT-L at 336 pixels
UNSUPPORTED_VARIANTS = {
    "a FaceID adapter": r"image_proj\.perceiver_resampler\.|.*_lora\.",
    "a Full Face adapter": r"image_proj\.proj\.3\.",
    "a FaceID Portrait adapter": r"image_proj\.proj\.0\.",
    "an adapter for a diffusion transformer": r"ip_adapter_proj_model\.|double_blocks\.",
}


def list_attention_blocks(unet: UNetConfig) -> dict[str, int]:
    """Map each transformer block's name to its channel count, in IP-Adapter's order: down, up, then mid."""
    layers = (layer for block in (*unet.down_blocks, *unet.up_blocks, unet.mid_block) for layer in block)
    return {
        f"{layer.name}.transformer_blocks.{index}": layer.channels
        for layer in layers
        for index in range(layer.num_layers)
    }


class ResamplerConfig(NamedTuple):
    num_layers: int
    hidden_size: int
    inner_dim: int
    intermediate_size: int


@dataclass(frozen=True)
class IpAdapterConfig(NetworkConfig):
    title = "IP-Adapter"
    signature_patterns = (r"ip_adapter\.1\.to_k_ip\.weight",)
    block_pattern = "(?!)"
    lookup_table_pattern = r"image_proj\.latents$"

    image_embed_dim: int
    cross_attention_dim: int
    num_tokens: int
    attention_channels: Shape  # of each cross-attention layer
    resampler: ResamplerConfig | None = None  # Plus models only

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        return KeyMap(make_fusion_rules(r"\.to_{}_ip\.", "kv", ".to_kv_ip."))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        reject_variants(shapes, UNSUPPORTED_VARIANTS, "a plain or Plus IP-Adapter for SD 1.5 or SDXL")
        cross_attention_dim = shapes["ip_adapter.1.to_kv_ip.weight"][1]
        channels = tuple(
            shapes[f"ip_adapter.{index}.to_kv_ip.weight"][0] // 2 for index in list_layer_indices(shapes, "ip_adapter")
        )
        if "image_proj.latents" not in shapes:
            projected_dim, image_embed_dim = shapes["image_proj.proj.weight"]
            return cls(image_embed_dim, cross_attention_dim, projected_dim // cross_attention_dim, channels)
        hidden_size, image_embed_dim = shapes["image_proj.proj_in.weight"]
        inner_sizes = (shapes[f"image_proj.layers.0.{name}.weight"][0] for name in ("0.to_q", "1.1"))
        resampler = ResamplerConfig(len(list_layer_indices(shapes, "image_proj.layers")), hidden_size, *inner_sizes)
        return cls(image_embed_dim, cross_attention_dim, shapes["image_proj.latents"][-2], channels, resampler)

    @property
    def uses_pooled_embedding(self) -> bool:
        """Whether the input is CLIP's projected image embedding instead of its penultimate hidden states."""
        return self.resampler is None

    @property
    def output_layer_names(self) -> list[str]:
        """The names of the key and value projections. Even indices are self-attention layers, which have none."""
        return [f"ip_adapter.{2 * index + 1}.to_kv_ip" for index in range(len(self.attention_channels))]

    def is_compatible_with(self, denoiser: NetworkConfig) -> bool:
        return (
            isinstance(denoiser, UNetConfig)
            and denoiser.cross_attention_dim == self.cross_attention_dim
            and tuple(list_attention_blocks(denoiser).values()) == self.attention_channels
        )

    def accepts_vision_encoder(self, vision_config: ClipVisionConfig) -> bool:
        return self.image_embed_dim == (
            vision_config.projection_dim if self.uses_pooled_embedding else vision_config.hidden_size
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        if self.resampler:
            yield from self._list_resampler_tensors(*self.resampler)
        else:
            yield from iter_affine_shapes(
                "image_proj.proj", self.num_tokens * self.cross_attention_dim, self.image_embed_dim
            )
            yield from iter_affine_shapes("image_proj.norm", self.cross_attention_dim)
        for name, channels in zip(self.output_layer_names, self.attention_channels, strict=True):
            yield from iter_weight_shapes(name, 2 * channels, self.cross_attention_dim)

    def _list_resampler_tensors(
        self, num_layers: int, hidden_size: int, inner_dim: int, intermediate_size: int
    ) -> ShapeEntries:
        yield "image_proj.latents", (self.num_tokens, hidden_size)
        yield from iter_affine_shapes("image_proj.proj_in", hidden_size, self.image_embed_dim)
        for name in (f"image_proj.layers.{index}" for index in range(num_layers)):
            for norm in ("0.norm1", "0.norm2", "1.0"):
                yield from iter_affine_shapes(f"{name}.{norm}", hidden_size)
            yield from iter_weight_shapes(f"{name}.0.to_q", inner_dim, hidden_size)
            yield from iter_weight_shapes(f"{name}.0.to_kv", 2 * inner_dim, hidden_size)
            yield from iter_weight_shapes(f"{name}.0.to_out", hidden_size, inner_dim)
            yield from iter_weight_shapes(f"{name}.1.1", intermediate_size, hidden_size)
            yield from iter_weight_shapes(f"{name}.1.3", hidden_size, intermediate_size)
        yield from iter_affine_shapes("image_proj.proj_out", self.cross_attention_dim, hidden_size)
        yield from iter_affine_shapes("image_proj.norm_out", self.cross_attention_dim)

    def estimate_retained_count(self, workload: Workload) -> int:
        return len(workload.prompt_tokens) * self.num_tokens * 2 * sum(self.attention_channels)

    def estimate_activation_count(self, workload: Workload) -> int:
        count_per_branch = self.image_embed_dim + 2 * self.num_tokens * self.cross_attention_dim
        if self.resampler:
            _, hidden_size, inner_dim, _ = self.resampler
            count_per_branch += (MAX_VISION_TOKENS + self.num_tokens) * (
                self.image_embed_dim + 3 * hidden_size + 2 * inner_dim
            )
        return len(workload.prompt_tokens) * count_per_branch + self.estimate_retained_count(workload)
