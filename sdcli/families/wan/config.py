"""Configuration of Wan's video transformer (arXiv:2503.20314), under its original tensor names, and of UMT5."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_rename_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.errors import ModelLoadError
from sdcli.networks.mmdit.config import TIME_EMBED_DIM
from sdcli.networks.t5.config import T5Config
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    read_head_dim,
    require_settings,
)

CHUNK_TOKENS = 8192  # the chunk size of per-token operations
CLIP_IMAGE_TOKENS = 257
SUPPORTED_SETTINGS = {
    "eps": (1e-6,),
    "patch_size": ([1, 2, 2], (1, 2, 2)),
    "window_size": ([-1, -1],),
    "qk_norm": (True, "rms_norm_across_heads"),
    "cross_attn_norm": (True,),
    "model_type": ("t2v", "i2v", "flf2v", "ti2v", "vace"),
    "text_len": (512,),
}
DIFFUSERS_PREFIXES = {
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "proj_out": "head.head",
}
DIFFUSERS_LAYER_NAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    **{f"to_{projection}": projection for projection in "qkv"},
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
    "norm2": "norm3",
    "net.0.proj": "0",
    "net.2": "2",
    "proj_in": "before_proj",
    "proj_out": "after_proj",
}
DIFFUSERS_RULES = (
    *make_rename_rules(DIFFUSERS_PREFIXES, "^"),
    *make_rename_rules(DIFFUSERS_LAYER_NAMES),
    Rule(r"^condition_embedder\.image_embedder\.pos_embed$", "img_emb.emb_pos"),
    Rule(r"^scale_shift_table$", "head.modulation"),
    Rule(r"\.scale_shift_table$", ".modulation"),
)
UMT5_PREFIXES = {"token_embedding": "shared", "blocks": "encoder.block", "norm": "encoder.final_layer_norm"}
UMT5_LAYER_NAMES = {
    "attn": "layer.0.SelfAttention",
    "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
    "norm1": "layer.0.layer_norm",
    "norm2": "layer.1.layer_norm",
    "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
    "ffn.fc1": "layer.1.DenseReluDense.wi_1",
    "ffn.fc2": "layer.1.DenseReluDense.wo",
}


@dataclass(frozen=True)
class Umt5Config(T5Config):
    """T5 with a relative position bias in every layer."""

    title = "UMT5 text encoder"
    signature_patterns = (rf"{T5Config.signature_patterns[0]}|blocks\.0\.pos_embedding\.embedding\.weight",)

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        base_key_map = super().get_key_map(names)
        if any(name.startswith("blocks.") for name in names):
            return KeyMap(
                (*make_rename_rules(UMT5_PREFIXES, "^"), *make_rename_rules(UMT5_LAYER_NAMES), *base_key_map.rules),
                base_key_map.ignored,
            )
        return base_key_map

    @property
    def num_position_bias_layers(self) -> int:
        return self.num_layers


@dataclass(frozen=True)
class WanConfig(NetworkConfig):
    title = "video transformer"
    signature_patterns = (r"patch_embedding\.weight", r"blocks\.0\.(cross_attn|attn2)\.norm_k\.weight")
    block_pattern = r"(vace_)?blocks\.\d+\.(?!before_proj|after_proj)"
    weight_group_pattern = r".*\.ffn\."
    lookup_table_pattern = r".*\.(modulation|emb_pos)$"

    hidden_size: int
    intermediate_size: int
    num_layers: int
    in_channels: int = 16
    out_channels: int = 16
    head_dim: int = 128
    text_dim: int = 4096
    image_dim: int = 0  # the hidden size of the CLIP image tokens
    num_image_positions: int = 0  # the position embedding length of first-and-last-frame models
    vace_in_channels: int = 0
    vace_layers: Shape = ()  # the blocks to whose outputs the VACE blocks are added

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        # Diffusers' layer names never occur in original files. Early diffusers files contain an unused norm.
        return KeyMap(DIFFUSERS_RULES, ignored=r"\.norm_added_q\.")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        (out_dim, hidden_size), num_layers = shapes["head.head.weight"], len(list_layer_indices(shapes, "blocks"))

        def get_in_channels(layer: str) -> int:
            return math.prod(shapes[f"{layer}.weight"]) // (4 * hidden_size)

        head_dim = read_head_dim(settings, hidden_size, cls.head_dim)
        require_settings(settings, {"attention_head_dim": (head_dim,), "num_layers": (num_layers,)})
        num_vace_blocks = len(list_layer_indices(shapes, "vace_blocks"))
        vace_layers = (
            tuple(settings.get("vace_layers") or range(0, num_layers, num_layers // num_vace_blocks))
            if num_vace_blocks
            else ()
        )
        if len(vace_layers) != num_vace_blocks or list(vace_layers) != [
            layer for layer in range(num_layers) if layer in vace_layers
        ]:
            raise ModelLoadError(
                f"vace_layers is {list(vace_layers)}; expected {num_vace_blocks} ascending layer indices"
            )
        return cls(
            hidden_size=hidden_size,
            intermediate_size=shapes["blocks.0.ffn.2.weight"][1],
            num_layers=num_layers,
            in_channels=get_in_channels("patch_embedding"),
            out_channels=out_dim // 4,
            head_dim=head_dim,
            text_dim=shapes["text_embedding.0.weight"][1],
            image_dim=shapes.get("img_emb.proj.0.weight", (0,))[0],
            num_image_positions=shapes.get("img_emb.emb_pos", (0, 0))[-2],
            vace_in_channels=get_in_channels("vace_patch_embedding") if num_vace_blocks else 0,
            vace_layers=vace_layers,
        )

    @property
    def num_heads(self) -> int:
        return self.hidden_size // self.head_dim

    @property
    def rope_axes_dims(self) -> Shape:
        """A head's rotary channels for the frame, the row and the column."""
        side = 2 * (self.head_dim // 6)
        return self.head_dim - 2 * side, side, side

    def iter_tensor_shapes(self) -> ShapeEntries:
        hidden_size, image_dim = self.hidden_size, self.image_dim
        for name, in_features in (("time_embedding", TIME_EMBED_DIM), ("text_embedding", self.text_dim)):
            yield from iter_affine_shapes(f"{name}.0", hidden_size, in_features)
            yield from iter_affine_shapes(f"{name}.2", hidden_size, hidden_size)
            if name == "time_embedding":
                yield from iter_affine_shapes("time_projection.1", 6 * hidden_size, hidden_size)
        if self.num_image_positions:
            yield "img_emb.emb_pos", (self.num_image_positions, image_dim)
        if image_dim:
            for index, shape in (
                (0, (image_dim,)),
                (1, (image_dim, image_dim)),
                (3, (hidden_size, image_dim)),
                (4, (hidden_size,)),
            ):
                yield from iter_affine_shapes(f"img_emb.proj.{index}", *shape)
        yield from iter_affine_shapes("patch_embedding", hidden_size, 4 * self.in_channels)
        if self.vace_layers:
            yield from iter_affine_shapes("vace_patch_embedding", hidden_size, 4 * self.vace_in_channels)
            yield from iter_affine_shapes("vace_blocks.0.before_proj", hidden_size, hidden_size)
        for layer_index in range(self.num_layers):
            yield from self._list_block_tensors(f"blocks.{layer_index}", bool(image_dim))
            if layer_index in self.vace_layers:
                name = f"vace_blocks.{self.vace_layers.index(layer_index)}"
                yield from self._list_block_tensors(name, False)
                yield from iter_affine_shapes(f"{name}.after_proj", hidden_size, hidden_size)
        yield "head.modulation", (2, hidden_size)
        yield from iter_affine_shapes("head.head", 4 * self.out_channels, hidden_size)

    def _list_block_tensors(self, name: str, has_image_attention: bool) -> ShapeEntries:
        yield f"{name}.modulation", (6, self.hidden_size)
        yield from self._list_attention_tensors(f"{name}.self_attn", "q", "k", "v", "o")
        yield from iter_affine_shapes(f"{name}.norm3", self.hidden_size)
        yield from self._list_attention_tensors(
            f"{name}.cross_attn", "q", "k", "v", *("k_img", "v_img") * has_image_attention, "o"
        )
        yield from iter_affine_shapes(f"{name}.ffn.0", self.intermediate_size, self.hidden_size)
        yield from iter_affine_shapes(f"{name}.ffn.2", self.hidden_size, self.intermediate_size)

    def _list_attention_tensors(self, name: str, *projections: str) -> ShapeEntries:
        for projection in projections:
            yield from iter_affine_shapes(f"{name}.{projection}", self.hidden_size, self.hidden_size)
            if projection[0] in "qk":
                yield from iter_weight_shapes(f"{name}.norm_{projection}", self.hidden_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        hidden_size, num_branches = self.hidden_size, len(workload.prompt_tokens)
        num_tokens = workload.latent_frames * workload.latent_height * workload.latent_width // 4
        num_streams = workload.batch_size * (1 + bool(self.vace_layers))
        chunk_length = min(num_tokens, CHUNK_TOKENS)
        clip_tokens = max(self.num_image_positions, CLIP_IMAGE_TOKENS) * bool(self.image_dim)
        # Attention keeps its input or output, queries, keys and values alive. Norms and RoPE compute in f32.
        attention_peak = hidden_size * max(
            4 * num_tokens, 3 * num_tokens + 6 * max(chunk_length, clip_tokens, *workload.prompt_tokens)
        )
        block_peak = max(attention_peak, chunk_length * (2 * hidden_size + self.intermediate_size))
        context_count = sum(workload.prompt_tokens) * (self.text_dim + hidden_size) + num_branches * clip_tokens * (
            self.image_dim + hidden_size
        )
        input_count = 4 * (
            num_branches * (self.in_channels + self.vace_in_channels + 2 * self.out_channels) + self.in_channels
        )
        table_count = (
            6 * hidden_size * (self.num_layers + len(self.vace_layers) + 4) + self.num_image_positions * self.image_dim
        )
        return (
            block_peak
            + num_tokens * (num_streams * hidden_size + 2 * self.head_dim + input_count)
            + context_count
            + table_count
        )
