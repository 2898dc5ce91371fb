"""Configuration of the language models used as text encoders, and of Qwen2.5-VL's vision encoder.

Covers Qwen3 (arXiv:2505.09388), Qwen2.5-VL (arXiv:2502.13923) and Mistral (arXiv:2310.06825).
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules, make_rename_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.networks.llm.settings import check_language_settings, flatten_language_settings
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    get_positive_setting,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    read_rope_sections,
    require_divisor,
    require_settings,
)

TEMPLATE_TOKENS = 96  # an upper bound on the length of any family's prompt template
PATCH_SIZE, SPATIAL_MERGE_SIZE = 14, 2  # a vision token is 2x2 patches of 14 pixels
SUPPORTED_VISION_SETTINGS = {
    "patch_size": (PATCH_SIZE,),
    "spatial_merge_size": (SPATIAL_MERGE_SIZE,),
    "hidden_act": ("silu",),
    "use_gelu": (False,),
    "rms_norm_eps": (1e-6,),
    "rope_theta": (10000,),
}
GEMMA_NORMS = ("post_feedforward_layernorm", "post_ffw_norm")
GATED_MLP_NAMES = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
GATE_UP_FUSION_RULES = make_fusion_rules(r"\.{}_proj\.", ("gate", "up"), ".gate_up_proj.")
LLAMA_CPP_NAMES = {
    "blk": "layers",
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{projection}": f"self_attn.{projection}_proj" for projection in "qkv"},
    **{f"attn_{projection}_norm": f"self_attn.{projection}_norm" for projection in "qk"},
    **GATED_MLP_NAMES,
}
MMPROJ_NAMES = {
    "v.blk": "visual.blocks",
    "v.post_ln": "visual.merger.ln_q",
    "mm": "visual.merger.mlp",
    "attn_out": "attn.proj",
    "ln1": "norm1",
    "ln2": "norm2",
    **GATED_MLP_NAMES,
}


@dataclass(frozen=True)
class LlmConfig(NetworkConfig):
    title = "language model"
    signature_patterns = (r"((model\.|language_model\.)*layers\.0\.mlp\.gate_proj|blk\.0\.ffn_gate)\.weight",)
    block_pattern = r"layers\.\d+\."
    lookup_table_pattern = r"embed_tokens\."

    kind: str  # Qwen3, Qwen2.5 or Mistral; or Gemma, which no family accepts
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    rope_theta: float = 1e6
    eps: float = 1e-6
    interleaved: bool = False
    rope_axes_dims: Shape = ()  # M-RoPE: the number of rotary pairs for time, row and column
    has_final_norm: bool = True
    # The hidden states to return, where index i is the output of the first i layers. Empty selects the normalized last.
    hidden_state_indices: Shape = ()

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        strip_prefix = Rule(r"^(model\.|language_model\.)+", "")
        naming_rules = make_rename_rules(LLAMA_CPP_NAMES) if "token_embd.weight" in names else (strip_prefix,)
        ignored = r"^(lm_head|output|rope_freqs|visual|vision_tower|multi_modal_projector)\.|inv_freq$"
        return KeyMap(
            (*naming_rules, *make_fusion_rules(r"\.{}_proj\.", "qkv", ".qkv_proj."), *GATE_UP_FUSION_RULES), ignored
        )

    @classmethod
    def infer_settings(cls, names: Collection[str]) -> Settings:
        return {"from_llama_cpp": True} if "blk.0.attn_q.weight" in names else {}

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        settings = flatten_language_settings(settings)
        attention_prefix = "layers.0.self_attn"
        (vocab_size, hidden_size) = shapes["embed_tokens.weight"]
        query_dim = shapes[f"{attention_prefix}.o_proj.weight"][1]
        kind = "Qwen3" if f"{attention_prefix}.q_norm.weight" in shapes else "Mistral"
        kind = "Qwen2.5" if f"{attention_prefix}.qkv_proj.bias" in shapes else kind
        kind = "Gemma" if any(f"layers.0.{name}.weight" in shapes for name in GEMMA_NORMS) else kind
        default_num_heads = (
            query_dim
            // shapes.get(f"{attention_prefix}.q_norm.weight", (get_positive_setting(settings, "head_dim", 128),))[0]
        )
        num_heads = require_divisor(
            settings.get("num_attention_heads", default_num_heads), query_dim, "num_attention_heads"
        )
        head_dim = query_dim // num_heads
        num_kv_heads = (shapes[f"{attention_prefix}.qkv_proj.weight"][0] - query_dim) // (2 * head_dim)
        layer_count = len(list_layer_indices(shapes, "layers"))
        if kind != "Gemma":  # Gemma is rejected later, by `kind`
            check_language_settings(settings, head_dim, num_kv_heads)
        return cls(
            kind=kind,
            hidden_size=hidden_size,
            num_layers=min(get_positive_setting(settings, "num_hidden_layers", layer_count), layer_count),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            intermediate_size=shapes["layers.0.mlp.down_proj.weight"][1],
            vocab_size=vocab_size,
            rope_theta=get_positive_setting(settings, "rope_theta", 1e9 if kind == "Mistral" else 1e6),
            eps=get_positive_setting(settings, "rms_norm_eps", 1e-5 if kind == "Mistral" else 1e-6),
            # llama.cpp's converter permutes the rows of Mistral's Q and K so that rotary pairs are adjacent.
            interleaved=kind == "Mistral" and "from_llama_cpp" in settings,
            rope_axes_dims=read_rope_sections(settings, "mrope_section", (16, 24, 24), head_dim // 2)
            if kind == "Qwen2.5"
            else (),
            has_final_norm="norm.weight" in shapes,
        )

    @property
    def num_used_layers(self) -> int:
        return max(self.hidden_state_indices, default=self.num_layers)

    def iter_tensor_shapes(self) -> ShapeEntries:
        qkv_dim = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        yield from iter_weight_shapes("embed_tokens", self.vocab_size, self.hidden_size)
        for name in (f"layers.{index}" for index in range(self.num_layers)):
            yield from iter_weight_shapes(f"{name}.input_layernorm", self.hidden_size)
            yield from iter_affine_shapes(
                f"{name}.self_attn.qkv_proj", qkv_dim, self.hidden_size, bias=self.kind == "Qwen2.5"
            )
            for projection in "qk" if self.kind == "Qwen3" else "":
                yield from iter_weight_shapes(f"{name}.self_attn.{projection}_norm", self.head_dim)
            yield from iter_weight_shapes(f"{name}.self_attn.o_proj", self.hidden_size, self.num_heads * self.head_dim)
            yield from iter_weight_shapes(f"{name}.post_attention_layernorm", self.hidden_size)
            yield from iter_weight_shapes(f"{name}.mlp.gate_up_proj", 2 * self.intermediate_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.mlp.down_proj", self.hidden_size, self.intermediate_size)
        if self.has_final_norm:
            yield from iter_weight_shapes("norm", self.hidden_size)

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return not name.startswith("layers.") or int(name.split(".")[1]) < self.num_used_layers

    def estimate_activation_count(self, workload: Workload) -> int:
        layer_peak = max(3 * self.intermediate_size, 8 * self.num_heads * self.head_dim)
        return (max(workload.prompt_tokens) + TEMPLATE_TOKENS) * (
            (5 + len(self.hidden_state_indices)) * self.hidden_size + layer_peak
        )


@dataclass(frozen=True)
class VisionConfig(NetworkConfig):
    title = "Qwen2.5-VL vision tower"
    signature_patterns = (r"((model\.)?visual\.blocks\.0\.mlp\.gate_proj|(visual\.)?v\.blk\.0\.ffn_gate)\.weight",)
    block_pattern = r"blocks\.\d+\."

    hidden_size: int
    num_layers: int
    num_heads: int
    intermediate_size: int
    out_dim: int
    window_size: int = 4  # in tokens
    full_attention_layers: Shape = (7, 15, 23, 31)
    has_split_patch_weights: bool = False  # llama.cpp stores the patch embedding as one tensor per frame

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        mmproj_rules = (
            *make_fusion_rules(r"^v\.patch_embd\.weight{}$", ("", r"\.1"), "visual.patch_embed.proj.weight"),
            *make_fusion_rules(r"\.attn_{}\.", "qkv", ".attn.qkv."),
            *make_rename_rules({"attn_qkv": "attn.qkv", **MMPROJ_NAMES}),
        )
        # sd-cli's converter puts an mmproj file's tensors under `visual.`, and `--convert-name` leaves them split.
        strip_prefix = Rule(r"^visual\.(?=v\.|mm\.)", "")
        is_mmproj = "v.patch_embd.weight" in names or "visual.v.patch_embd.weight" in names
        fusion_rules = (
            *make_fusion_rules(r"^patch_embed\.proj\.{}\.", "01", "patch_embed.proj."),
            *make_fusion_rules(r"\.attn\.{}_proj\.", "qkv", ".attn.qkv."),
        )
        rules = (
            *((strip_prefix, *mmproj_rules) if is_mmproj else ()),
            Rule(r"^(model\.)?visual\.", ""),
            *fusion_rules,
            *GATE_UP_FUSION_RULES,
        )
        return KeyMap(rules, r"^(model|language_model|lm_head|blk|token_embd|output|output_norm)\.")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        settings = settings.get("vision_config") or {}
        require_settings(flatten_language_settings(settings), SUPPORTED_VISION_SETTINGS)
        hidden_size, intermediate_size = shapes["blocks.0.mlp.down_proj.weight"]
        num_layers, full_attention_period = (
            len(list_layer_indices(shapes, "blocks")),
            get_positive_setting(settings, "fullatt_period", 8),
        )
        return cls(
            hidden_size=hidden_size,
            num_layers=num_layers,
            num_heads=require_divisor(settings.get("num_heads", 16), hidden_size, "num_heads"),
            intermediate_size=intermediate_size,
            out_dim=shapes["merger.mlp.2.bias"][0],
            window_size=max(get_positive_setting(settings, "window_size", 112) // (PATCH_SIZE * SPATIAL_MERGE_SIZE), 1),
            full_attention_layers=tuple(
                settings.get(
                    "fullatt_block_indexes", range(full_attention_period - 1, num_layers, full_attention_period)
                )
            ),
            has_split_patch_weights=shapes["patch_embed.proj.weight"][0] == 2 * hidden_size,
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        num_stacked_weights, merged_dim = 1 + self.has_split_patch_weights, SPATIAL_MERGE_SIZE**2 * self.hidden_size
        yield from iter_weight_shapes(
            "patch_embed.proj", num_stacked_weights * self.hidden_size, 6 * PATCH_SIZE**2 // num_stacked_weights
        )
        for name in (f"blocks.{index}" for index in range(self.num_layers)):
            yield from iter_weight_shapes(f"{name}.norm1", self.hidden_size)
            yield from iter_affine_shapes(f"{name}.attn.qkv", 3 * self.hidden_size, self.hidden_size)
            yield from iter_affine_shapes(f"{name}.attn.proj", self.hidden_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.norm2", self.hidden_size)
            yield from iter_affine_shapes(f"{name}.mlp.gate_up_proj", 2 * self.intermediate_size, self.hidden_size)
            yield from iter_affine_shapes(f"{name}.mlp.down_proj", self.hidden_size, self.intermediate_size)
        yield from iter_weight_shapes("merger.ln_q", self.hidden_size)
        yield from iter_affine_shapes("merger.mlp.0", merged_dim, merged_dim)
        yield from iter_affine_shapes("merger.mlp.2", self.out_dim, merged_dim)

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return workload.vision_patches > 0

    def estimate_activation_count(self, workload: Workload) -> int:
        return workload.vision_patches * (
            5 * self.hidden_size + max(3 * self.intermediate_size, 10 * self.hidden_size) + 6 * PATCH_SIZE**2
        )
