"""Configuration of the CLIP text encoder (Radford et al., 2021, arXiv:2103.00020).

Covers CLIP-L, OpenCLIP-H and OpenCLIP-G, under transformers' tensor names.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
    require_divisor,
    require_settings,
)

VOCABULARY_SIZE = 49408
CONTEXT_LENGTH = 77
CHUNK_TOKENS = CONTEXT_LENGTH - 2
CLIP_L_HIDDEN_SIZE = 768
SUPPORTED_SETTINGS = {"hidden_act": ("gelu", "quick_gelu"), "layer_norm_eps": (1e-5,)}
KEY_RULES = (
    Rule(r"^text_model\.", ""),
    Rule(r"^token_embedding\.", "embeddings.token_embedding."),
    Rule(r"^positional_embedding$", "embeddings.position_embedding.weight"),
    Rule(r"^transformer\.resblocks\.", "encoder.layers."),
    Rule(r"\.ln_([12])\.", r".layer_norm\1."),
    Rule(r"\.attn\.in_proj_", ".self_attn.qkv_proj."),
    Rule(r"\.self_attn\.in_proj\.", ".self_attn.qkv_proj."),
    Rule(r"\.attn\.out_proj\.", ".self_attn.out_proj."),
    Rule(r"\.c_fc\.", ".fc1."),
    Rule(r"\.c_proj\.", ".fc2."),
    Rule(r"^ln_final\.", "final_layer_norm."),
    *make_fusion_rules(r"\.{}_proj\.", "qkv", ".qkv_proj."),
)
# A leading number marks a second encoder that is nested under this one's prefix, as in `te.1.`.
IGNORED_KEYS = r"^\d\.|position_ids$|^logit_scale$|^text_projection$|^(vision_model|visual|visual_projection)\."


def list_encoder_layer_tensors(num_layers: int, hidden_size: int, intermediate_size: int) -> ShapeEntries:
    for name in (f"encoder.layers.{index}" for index in range(num_layers)):
        yield from iter_affine_shapes(f"{name}.layer_norm1", hidden_size)
        yield from iter_affine_shapes(f"{name}.self_attn.qkv_proj", 3 * hidden_size, hidden_size)
        yield from iter_affine_shapes(f"{name}.self_attn.out_proj", hidden_size, hidden_size)
        yield from iter_affine_shapes(f"{name}.layer_norm2", hidden_size)
        yield from iter_affine_shapes(f"{name}.mlp.fc1", intermediate_size, hidden_size)
        yield from iter_affine_shapes(f"{name}.mlp.fc2", hidden_size, intermediate_size)


@dataclass(frozen=True)
class ClipConfig(NetworkConfig):
    title = "CLIP text encoder"
    signature_patterns = (
        r"(text_model\.)?(embeddings\.)?token_embedding\.weight",
        r".*(position|positional)_embedding.*",
    )
    lookup_table_pattern = r"embeddings\."
    block_pattern = r"encoder\.layers\.\d+\."

    hidden_size: int
    num_layers: int
    num_heads: int
    intermediate_size: int
    quick_gelu: bool
    projection_dim: int = 0
    vocab_size: int = VOCABULARY_SIZE

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        # OpenCLIP stores `text_projection` transposed relative to transformers. Some files contain both names.
        # sd-cli's converter also renames transformers' weight to `text_model.text_projection`, without transposing it,
        # so only OpenCLIP's fused `in_proj` shows which of the two layouts a converted file has.
        is_from_open_clip = "text_model.encoder.layers.0.self_attn.in_proj.weight" in names
        is_renamed = "text_model.text_projection" in names and not is_from_open_clip
        projection_rule = Rule(r"^text_projection$", "text_projection.weight", transpose=not is_renamed)
        return KeyMap(KEY_RULES if "text_projection.weight" in names else (*KEY_RULES, projection_rule), IGNORED_KEYS)

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        vocab_size, hidden_size = shapes["embeddings.token_embedding.weight"]
        return cls(
            hidden_size=hidden_size,
            num_layers=len(list_layer_indices(shapes, "encoder.layers")),
            num_heads=require_divisor(
                settings.get("num_attention_heads", hidden_size // 64), hidden_size, "num_attention_heads"
            ),
            intermediate_size=shapes["encoder.layers.0.mlp.fc1.weight"][0],
            quick_gelu=settings.get("hidden_act", "quick_gelu" if hidden_size == CLIP_L_HIDDEN_SIZE else "gelu")
            == "quick_gelu",
            projection_dim=shapes.get("text_projection.weight", (0,))[0],
            vocab_size=max(vocab_size, VOCABULARY_SIZE),
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield "embeddings.token_embedding.weight", (self.vocab_size, self.hidden_size)
        yield "embeddings.position_embedding.weight", (CONTEXT_LENGTH, self.hidden_size)
        yield from list_encoder_layer_tensors(self.num_layers, self.hidden_size, self.intermediate_size)
        yield from iter_affine_shapes("final_layer_norm", self.hidden_size)
        if self.projection_dim:
            yield "text_projection.weight", (self.projection_dim, self.hidden_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        return max(workload.prompt_tokens) * (10 * self.hidden_size + 3 * self.intermediate_size)
