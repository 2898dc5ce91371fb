"""Configuration of the CLIP vision encoder (Radford et al., 2021, arXiv:2103.00020).

Covers ViT-L, ViT-H and ViT-bigG, under transformers' tensor names.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_rename_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.networks.clip.config import KEY_RULES, SUPPORTED_SETTINGS, ClipConfig, list_encoder_layer_tensors
from sdcli.specs.network_config import (
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    require_divisor,
    require_settings,
)

VIT_L_HIDDEN_SIZE = 1024
VISION_PREFIXES = ("vision_model.", "visual.")
VISION_RULES = (
    Rule(r"^visual\.proj$", "visual_projection.weight", transpose=True),
    Rule(r"^(vision_model|visual)\.", ""),
    Rule(r"^class_embedding$", "embeddings.class_embedding"),
    *make_rename_rules({"conv1": "embeddings.patch_embedding", "ln_post": "post_layernorm"}, "^"),
    Rule(r"^(ln_pre|pre_layernorm)\.", "pre_layrnorm."),  # transformers' spelling
)


@dataclass(frozen=True)
class ClipVisionConfig(ClipConfig):
    title = "CLIP vision encoder"
    signature_patterns = (
        r"((vision_model\.)?embeddings|visual)\.class_embedding",
        r".*(patch_embedding|conv1)\.weight",
    )
    lookup_table_pattern = r"embeddings\.position_embedding\."

    patch_size: int = 14
    grid_size: int = 16  # patches along each side

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        # A complete CLIP file also contains the text encoder, whose names have no prefix in OpenCLIP.
        text_rules = (
            [Rule(r"^(?!vision_model\.|visual)", "text.")]
            if any(name.startswith(VISION_PREFIXES) for name in names)
            else []
        )
        return KeyMap((*text_rules, *VISION_RULES, *KEY_RULES), ignored=r"^text\.|position_ids$")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        settings = settings.get("vision_config") or settings
        require_settings(settings, SUPPORTED_SETTINGS)
        num_positions, hidden_size = shapes["embeddings.position_embedding.weight"]
        return cls(
            hidden_size=hidden_size,
            num_layers=len(list_layer_indices(shapes, "encoder.layers")),
            num_heads=require_divisor(
                settings.get("num_attention_heads", min(hidden_size // 64, 16)), hidden_size, "num_attention_heads"
            ),
            intermediate_size=shapes["encoder.layers.0.mlp.fc1.weight"][0],
            quick_gelu=settings.get("hidden_act", "quick_gelu" if hidden_size <= VIT_L_HIDDEN_SIZE else "gelu")
            == "quick_gelu",
            projection_dim=shapes.get("visual_projection.weight", (0,))[0],
            patch_size=shapes["embeddings.patch_embedding.weight"][-1],
            grid_size=math.isqrt(num_positions - 1),
        )

    @property
    def image_size(self) -> int:
        """The side length of the square input image, in pixels."""
        return self.patch_size * self.grid_size

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield "embeddings.class_embedding", (self.hidden_size,)
        yield from iter_weight_shapes("embeddings.position_embedding", self.grid_size**2 + 1, self.hidden_size)
        yield from iter_weight_shapes("embeddings.patch_embedding", self.hidden_size, 3 * self.patch_size**2)
        yield from iter_affine_shapes("pre_layrnorm", self.hidden_size)
        yield from list_encoder_layer_tensors(self.num_layers, self.hidden_size, self.intermediate_size)
        yield from iter_affine_shapes("post_layernorm", self.hidden_size)
        if self.projection_dim:
            yield from iter_weight_shapes("visual_projection", self.projection_dim, self.hidden_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        return 3 * self.image_size**2 + super().estimate_activation_count(Workload(0, 0, (self.grid_size**2 + 1,)))
