"""Configuration of HunyuanImage 3.0 (arXiv:2509.23951), a mixture-of-experts LLM whose tokens include latent pixels."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule
from sdcli.checkpoints.tensors import FusedTensor, Settings, TensorIndex
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    get_positive_setting,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    require_settings,
)

TIME_EMBED_DIM, NORM_NUM_GROUPS = 256, 32
LM_HEAD_CHUNK_ROWS = 8192  # unchunked, the 1 GB LM head would set the size of every streaming slot
VISION_TOKENS = 1024  # per reference image, in addition to its latent tokens
SUPPORTED_SETTINGS = {
    "hidden_act": ("silu",),
    "img_proj_type": ("unet",),
    "patch_size": (1,),
    "rope_type": ("2d",),
    "cond_token_attn_type": ("joint_full",),
    "cond_image_type": ("vae_vit",),
    "norm_topk_prob": (True,),
    "use_rotary_pos_emb": (True,),
    "moe_drop_tokens": (False,),
    "group_limited_greedy": (False,),
}


class ChunkedHeadKeyMap(KeyMap):
    """Splits `lm_head.weight` into chunks of `LM_HEAD_CHUNK_ROWS` rows."""

    def apply(self, index: TensorIndex) -> dict[str, FusedTensor]:
        tensors = super().apply(index)
        if head := tensors.pop("lm_head.weight", None):
            for chunk_index, start in enumerate(range(0, sum(head.shape[:1]) * all(head.shape), LM_HEAD_CHUNK_ROWS)):
                tensors[f"lm_head.{chunk_index}.weight"] = head.slice_rows(start, start + LM_HEAD_CHUNK_ROWS)
        return tensors


@dataclass(frozen=True)
class MoeConfig(NetworkConfig):
    title = "mixture of experts"
    signature_patterns = (r"model\.layers\.\d+\.mlp\.experts\.\d+\.gate_and_up_proj\.weight",)
    block_pattern = r"model\.layers\.\d+\."
    weight_group_pattern = r"model\.layers\.\d+\.(self_attn|mlp\.shared_mlp|mlp\.experts\.\d+)\."
    # Routers are read in full, but are listed as tables to stay in f32 regardless of --dtype and --type.
    lookup_table_pattern = r"model\.(wte|layers\.\d+\.mlp\.gate\.wg)\."

    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_experts: int
    top_k: int  # experts per token
    moe_intermediate_size: int
    shared_intermediate_size: int
    vocab_size: int
    latent_channels: int
    patch_embed_dim: int
    rope_theta: float = 1e4
    eps: float = 1e-5
    has_guidance: bool = False
    has_target_timestep: bool = False  # MeanFlow: takes the step's end time and predicts the mean velocity

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        gate_first = Rule(r"\.gate_and_up_proj\.weight$", r"\g<0>", swap_halves=True)
        return ChunkedHeadKeyMap((gate_first,), r"^(vae|vision_model|vision_aligner)\.")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        (vocab_size, hidden_size), layer_prefix = shapes["model.wte.weight"], "model.layers.0"
        head_dim = shapes[f"{layer_prefix}.self_attn.key_layernorm.weight"][0]
        num_heads = shapes[f"{layer_prefix}.self_attn.o_proj.weight"][1] // head_dim
        num_experts, top_k = shapes[f"{layer_prefix}.mlp.gate.wg.weight"][0], settings.get("moe_topk", 8)
        top_k_values = set(top_k) if isinstance(top_k, list) else {top_k}
        if len(top_k_values) != 1 or type(top_k := top_k_values.pop()) is not int or not 0 < top_k <= num_experts:
            raise ModelLoadError(
                f"moe_topk is {settings.get('moe_topk', 8)!r}, not one value from 1 to {num_experts} for all layers"
            )
        patch_embed_dim, latent_channels = shapes["patch_embed.model.0.weight"][:2]
        num_stored_layers = max(list_layer_indices(shapes, "model.layers")) + 1
        return cls(
            hidden_size=hidden_size,
            # One layer beyond those stored is enough for the error message to name a missing tensor.
            num_layers=min(
                get_positive_setting(settings, "num_hidden_layers", num_stored_layers), num_stored_layers + 1
            ),
            num_heads=num_heads,
            num_kv_heads=(shapes[f"{layer_prefix}.self_attn.qkv_proj.weight"][0] // head_dim - num_heads) // 2,
            head_dim=head_dim,
            num_experts=num_experts,
            top_k=top_k,
            moe_intermediate_size=shapes[f"{layer_prefix}.mlp.experts.0.down_proj.weight"][1],
            shared_intermediate_size=shapes[f"{layer_prefix}.mlp.shared_mlp.down_proj.weight"][1],
            vocab_size=vocab_size,
            latent_channels=latent_channels,
            patch_embed_dim=patch_embed_dim,
            rope_theta=get_positive_setting(settings, "rope_theta", cls.rope_theta),
            eps=get_positive_setting(settings, "rms_norm_eps", cls.eps),
            has_guidance="guidance_emb.mlp.0.weight" in shapes,
            has_target_timestep="timestep_r_emb.mlp.0.weight" in shapes,
        )

    @property
    def time_embedder_names(self) -> list[str]:
        """The names of the embedders whose tokens immediately precede the image tokens."""
        return ["timestep_emb", *["guidance_emb"] * self.has_guidance, *["timestep_r_emb"] * self.has_target_timestep]

    @property
    def lm_head_offsets(self) -> range:
        return range(0, self.vocab_size, LM_HEAD_CHUNK_ROWS)

    def iter_tensor_shapes(self) -> ShapeEntries:
        hidden_size = self.hidden_size
        yield from iter_weight_shapes("model.wte", self.vocab_size, hidden_size)
        for name in (*self.time_embedder_names, "time_embed"):
            yield from self._list_time_embedder_tensors(name)
        yield from iter_affine_shapes("patch_embed.model.0", self.patch_embed_dim, self.latent_channels, 3, 3)
        yield from self._list_resnet_tensors("patch_embed.model.1", self.patch_embed_dim, hidden_size)
        for index in range(self.num_layers):
            yield from self._list_layer_tensors(f"model.layers.{index}")
        yield from self._list_time_embedder_tensors("time_embed_2")
        yield from self._list_resnet_tensors("final_layer.model.0", hidden_size, self.patch_embed_dim)
        yield from iter_affine_shapes("final_layer.model.1.0", self.patch_embed_dim)
        yield from iter_affine_shapes("final_layer.model.1.2", self.latent_channels, self.patch_embed_dim, 3, 3)
        yield from iter_weight_shapes("model.ln_f", hidden_size)
        for index, start in enumerate(self.lm_head_offsets):
            yield from iter_weight_shapes(
                f"lm_head.{index}", min(self.vocab_size - start, LM_HEAD_CHUNK_ROWS), hidden_size
            )

    def _list_time_embedder_tensors(self, name: str) -> ShapeEntries:
        yield from iter_affine_shapes(f"{name}.mlp.0", self.hidden_size, TIME_EMBED_DIM)
        yield from iter_affine_shapes(f"{name}.mlp.2", self.hidden_size, self.hidden_size)

    def _list_resnet_tensors(self, name: str, in_channels: int, out_channels: int) -> ShapeEntries:
        yield from iter_affine_shapes(f"{name}.in_layers.0", in_channels)
        yield from iter_affine_shapes(f"{name}.in_layers.2", out_channels, in_channels, 3, 3)
        yield from iter_affine_shapes(f"{name}.emb_layers.1", 2 * out_channels, self.hidden_size)
        if in_channels != out_channels:
            yield from iter_affine_shapes(f"{name}.skip_connection", out_channels, in_channels)
        yield from iter_affine_shapes(f"{name}.out_layers.0", out_channels)
        yield from iter_affine_shapes(f"{name}.out_layers.3", out_channels, out_channels, 3, 3)

    def _list_layer_tensors(self, name: str) -> ShapeEntries:
        yield from iter_weight_shapes(f"{name}.input_layernorm", self.hidden_size)
        yield from iter_weight_shapes(
            f"{name}.self_attn.qkv_proj", (self.num_heads + 2 * self.num_kv_heads) * self.head_dim, self.hidden_size
        )
        yield from iter_weight_shapes(f"{name}.self_attn.query_layernorm", self.head_dim)
        yield from iter_weight_shapes(f"{name}.self_attn.key_layernorm", self.head_dim)
        yield from iter_weight_shapes(f"{name}.self_attn.o_proj", self.hidden_size, self.num_heads * self.head_dim)
        yield from iter_weight_shapes(f"{name}.post_attention_layernorm", self.hidden_size)
        yield from iter_weight_shapes(f"{name}.mlp.gate.wg", self.num_experts, self.hidden_size)
        routed_experts = ((f"experts.{index}", self.moe_intermediate_size) for index in range(self.num_experts))
        for expert, intermediate_size in chain([("shared_mlp", self.shared_intermediate_size)], routed_experts):
            yield from iter_weight_shapes(
                f"{name}.mlp.{expert}.gate_and_up_proj", 2 * intermediate_size, self.hidden_size
            )
            yield from iter_weight_shapes(f"{name}.mlp.{expert}.down_proj", self.hidden_size, intermediate_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak activation count of the first step, which includes the prefill.

        Assumes the worst case, in which one expert receives every token.
        """
        latent_pixels = workload.latent_height * workload.latent_width
        reference_tokens = workload.reference_latent_pixels and workload.reference_latent_pixels + max(
            workload.reference_latent_pixels // 4, VISION_TOKENS
        )
        prefix_tokens = sum(workload.prompt_tokens) + reference_tokens
        image_tokens = latent_pixels * workload.batch_size
        persistent_count = self.num_layers * (
            prefix_tokens * 2 * self.num_kv_heads * self.head_dim + 2 * self.num_experts * self.hidden_size
        )
        mask_count = 2 * sum(workload.prompt_tokens) * (max(workload.prompt_tokens) + reference_tokens)
        return (
            persistent_count
            + mask_count
            + self.hidden_size * (6 * (prefix_tokens + image_tokens) + 7 * max(prefix_tokens, image_tokens))
        )
