"""Configuration of the T5 1.1 encoder (Raffel et al., 2020, arXiv:1910.10683), under transformers' tensor names."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules, make_rename_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_weight_shapes,
    list_layer_indices,
    require_settings,
)

VOCABULARY_SIZE = 32100
SUPPORTED_SETTINGS = {
    "feed_forward_proj": ("gated-gelu",),
    "dense_act_fn": ("gelu_new", "gelu_pytorch_tanh"),
    "is_gated_act": (True,),
    "layer_norm_epsilon": (1e-6,),
    "rms_norm_eps": (1e-6,),
    "relative_attention_max_distance": (128,),
}
LLAMA_CPP_NAMES = {
    "enc.blk": "encoder.block",
    "enc.output_norm": "encoder.final_layer_norm",
    "token_embd": "shared",
    **{f"attn_{projection}": f"layer.0.SelfAttention.{projection}" for projection in "qkvo"},
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "attn_norm": "layer.0.layer_norm",
    "ffn_norm": "layer.1.layer_norm",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_up": "layer.1.DenseReluDense.wi_1",
    "ffn_down": "layer.1.DenseReluDense.wo",
}
FUSION_RULES = (
    *make_fusion_rules(r"SelfAttention\.{}\.", "qkv", "SelfAttention.qkv."),
    *make_fusion_rules(r"\.wi_{}\.", "01", ".wi."),
)


def get_position_bias_name(layer_index: int) -> str:
    return f"encoder.block.{layer_index}.layer.0.SelfAttention.relative_attention_bias"


@dataclass(frozen=True)
class T5Config(NetworkConfig):
    title = "T5 text encoder"
    signature_patterns = (r"(encoder\.block\.0\.layer\.0\.SelfAttention\.q|enc\.blk\.0\.attn_q)\.weight",)
    block_pattern = r"encoder\.block\.\d+\."
    lookup_table_pattern = r"shared\.|.*relative_attention_bias"

    hidden_size: int
    num_layers: int
    num_heads: int
    inner_dim: int
    intermediate_size: int
    vocab_size: int = 32128
    num_buckets: int = 32

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        tied_embedding_rules = () if "shared.weight" in names else (Rule(r"^encoder\.embed_tokens\.", "shared."),)
        naming_rules = make_rename_rules(LLAMA_CPP_NAMES) if "token_embd.weight" in names else tied_embedding_rules
        return KeyMap((*naming_rules, *FUSION_RULES), r"^(decoder|dec|lm_head|output|encoder\.embed_tokens)\.")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        (vocab_size, hidden_size) = shapes["shared.weight"]
        (num_buckets, num_heads) = shapes[f"{get_position_bias_name(0)}.weight"]
        require_settings(settings, {"num_heads": (num_heads,), "num_attention_heads": (num_heads,)})
        return cls(
            hidden_size=hidden_size,
            num_layers=len(list_layer_indices(shapes, "encoder.block")),
            num_heads=num_heads,
            inner_dim=shapes["encoder.block.0.layer.0.SelfAttention.o.weight"][1],
            intermediate_size=shapes["encoder.block.0.layer.1.DenseReluDense.wo.weight"][1],
            vocab_size=max(vocab_size, VOCABULARY_SIZE),
            num_buckets=num_buckets,
        )

    @property
    def num_position_bias_layers(self) -> int:
        """The number of layers with a relative position bias. Later layers reuse the last bias."""
        return 1

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield from iter_weight_shapes("shared", self.vocab_size, self.hidden_size)
        for layer in range(self.num_position_bias_layers):
            yield from iter_weight_shapes(get_position_bias_name(layer), self.num_buckets, self.num_heads)
        for name in (f"encoder.block.{index}.layer" for index in range(self.num_layers)):
            yield from iter_weight_shapes(f"{name}.0.layer_norm", self.hidden_size)
            yield from iter_weight_shapes(f"{name}.0.SelfAttention.qkv", 3 * self.inner_dim, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.0.SelfAttention.o", self.hidden_size, self.inner_dim)
            yield from iter_weight_shapes(f"{name}.1.layer_norm", self.hidden_size)
            yield from iter_weight_shapes(f"{name}.1.DenseReluDense.wi", 2 * self.intermediate_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.1.DenseReluDense.wo", self.hidden_size, self.intermediate_size)
        yield from iter_weight_shapes("encoder.final_layer_norm", self.hidden_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak activation count. The f32 residual stream and gated activation count twice."""
        num_tokens = max(workload.prompt_tokens)
        return num_tokens * (8 * self.hidden_size + 8 * self.intermediate_size + 2 * self.num_heads * num_tokens)
