"""Configuration of SigLIP 2's NaFlex vision encoder (Tschannen et al., 2025, arXiv:2502.14786) and its projector."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.media.header import Size
from sdcli.networks.clip.config import list_encoder_layer_tensors
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    get_positive_setting,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    require_divisor,
    require_settings,
)


@dataclass(frozen=True)
class SiglipConfig(NetworkConfig):
    title = "SigLIP2 vision tower"
    signature_patterns = (r"vision_model\.embeddings\.patch_embedding\.bias", r"vision_aligner\.layers\.0\.weight")
    block_pattern = r"encoder\.layers\.\d+\."
    lookup_table_pattern = r"embeddings\.position_embedding\."

    hidden_size: int
    num_layers: int
    num_heads: int
    intermediate_size: int
    out_dim: int
    patch_size: int = 16
    grid_size: int = 16  # the side length of the learned position embedding grid
    num_tokens: int = 1024  # every image is padded to this length
    eps: float = 1e-6

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        rules = (
            Rule(r"^vision_model\.", ""),
            *make_fusion_rules(r"self_attn\.{}_proj\.", "qkv", "self_attn.qkv_proj."),
        )
        return KeyMap(rules, r"^(?!(embeddings|encoder|post_layernorm|vision_aligner)\.)")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        vit_settings, processor_settings = settings.get("vit") or {}, settings.get("vit_processor") or {}
        require_settings(vit_settings, {"hidden_act": ("gelu_pytorch_tanh",)})
        require_settings(processor_settings, {"resample": (2,), "image_mean": ([0.5] * 3,), "image_std": ([0.5] * 3,)})
        hidden_size, patch_dim = shapes["embeddings.patch_embedding.weight"]
        return cls(
            hidden_size=hidden_size,
            num_layers=len(list_layer_indices(shapes, "encoder.layers")),
            num_heads=require_divisor(vit_settings.get("num_attention_heads", 16), hidden_size, "num_attention_heads"),
            intermediate_size=shapes["encoder.layers.0.mlp.fc1.bias"][0],
            out_dim=shapes["vision_aligner.layers.0.bias"][0],
            patch_size=math.isqrt(patch_dim // 3),
            grid_size=math.isqrt(shapes["embeddings.position_embedding.weight"][0]),
            num_tokens=get_positive_setting(processor_settings, "max_num_patches", cls.num_tokens),
            eps=get_positive_setting(vit_settings, "layer_norm_eps", cls.eps),
        )

    def compute_patch_grid(self, size: Size) -> Size:
        """Return the (columns, rows) of patches for an image of `size`, at the largest scale that fits `num_tokens`."""
        width, height = size
        # At that scale, one side is an integer number of patches and the other is rounded up.
        counts = range(1, self.num_tokens + 1)
        grids = [(count, -(-count * height // width)) for count in counts] + [
            (-(-count * width // height), count) for count in counts
        ]
        return max((patch_grid for patch_grid in grids if math.prod(patch_grid) <= self.num_tokens), key=math.prod)

    def iter_tensor_shapes(self) -> ShapeEntries:
        hidden_size = self.hidden_size
        yield from iter_affine_shapes("embeddings.patch_embedding", hidden_size, 3 * self.patch_size**2)
        yield from iter_weight_shapes("embeddings.position_embedding", self.grid_size**2, hidden_size)
        yield from list_encoder_layer_tensors(self.num_layers, hidden_size, self.intermediate_size)
        yield from iter_affine_shapes("post_layernorm", hidden_size)
        yield from iter_affine_shapes("vision_aligner.layers.0", self.out_dim, hidden_size)
        yield from iter_affine_shapes("vision_aligner.layers.2", self.out_dim, self.out_dim)

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        """Always require the embeddings, because a component without weights cannot be planned."""
        return workload.vision_patches > 0 or name.startswith("embeddings.")

    def estimate_activation_count(self, workload: Workload) -> int:
        return (
            bool(workload.vision_patches)
            * self.num_tokens
            * (8 * self.hidden_size + self.intermediate_size + 3 * self.out_dim)
        )
