"""Configuration of the multimodal diffusion transformer, MMDiT (Esser et al., 2024, arXiv:2403.03206).

Text and image tokens have separate weights and attend jointly. FLUX.1, Chroma, FLUX.2 and LongCat-Image follow these
double-stream blocks with single-stream blocks; SD3 and Qwen-Image do not. All use FLUX.1's tensor names here.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from sdcli.checkpoints.keymap import (
    NUMBERED_PIECE_RULES,
    KeyMap,
    Rule,
    has_numbered_pieces,
    make_fusion_rules,
    make_rename_rules,
)
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    get_positive_setting,
    iter_affine_shapes,
    iter_weight_shapes,
    list_layer_indices,
    read_head_dim,
    read_rope_sections,
    require_divisor,
    require_settings,
)

TIME_EMBED_DIM = 256
SUPPORTED_SETTINGS = {
    "eps": (1e-6,),
    "patch_size": (1, 2),
    "qk_norm": (None, "rms_norm"),
    "use_additional_t_cond": (False,),
    "use_layer3d_rope": (False,),
}
DIFFUSERS_PREFIXES = {
    "x_embedder": "img_in",
    "pos_embed.proj": "img_in",
    "context_embedder": "txt_in",
    "proj_out": "final_layer.linear",
    "transformer_blocks": "double_blocks",
    "single_transformer_blocks": "single_blocks",
}
DIFFUSERS_LAYER_NAMES = {
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "img_mod.1": "img_mod.lin",
    "txt_mod.1": "txt_mod.lin",
    "attn.to_out.0": "img_attn.proj",
    "attn2.to_out.0": "img_attn2.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "ff": "img_mlp",
    "ff_context": "txt_mlp",
    "net.0.proj": "0",
    "net.2": "2",
    "linear_in": "0",
    "linear_out": "2",
    "norm.linear": "modulation.lin",
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.to_out": "linear2",
    "proj_out": "linear2",
}
DIFFUSERS_RULES = (
    *make_rename_rules(DIFFUSERS_PREFIXES, "^"),
    *make_rename_rules(DIFFUSERS_LAYER_NAMES),
    Rule(r"^time_\w*embed\.timestep_embedder\.", "time_in."),
    Rule(r"^time_\w*embed\.guidance_embedder\.", "guidance_in."),
    Rule(r"^time_text_embed\.text_embedder\.", "vector_in."),
    Rule(r"^pos_embed\.pos_embed$", "pos_embed"),
    Rule(r"^(\w+_stream_modulation\w*)\.linear\.", r"\1.lin."),
    Rule(r"^norm_out\.linear\.", "final_layer.adaLN_modulation.1.", swap_halves=True),
    *make_fusion_rules(
        r"^(single_blocks\.\d+)\.{}\.", ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), r"\1.linear1."
    ),
    Rule(r"^(single_blocks\.\d+)\.attn\.norm_q\.", r"\1.norm.query_norm."),
    Rule(r"^(single_blocks\.\d+)\.attn\.norm_k\.", r"\1.norm.key_norm."),
    *make_fusion_rules(r"\.(attn2?)\.to_{}\.", "qkv", r".img_\1.qkv."),
    *make_fusion_rules(r"\.attn\.add_{}_proj\.", "qkv", ".txt_attn.qkv."),
    Rule(r"\.(attn2?)\.norm_q\.", r".img_\1.norm.query_norm."),
    Rule(r"\.(attn2?)\.norm_k\.", r".img_\1.norm.key_norm."),
)
STABILITY_RULES = (
    *make_rename_rules({"x_embedder.proj": "img_in", "t_embedder": "time_in", "y_embedder": "vector_in"}, "^"),
    *make_rename_rules({"context_embedder": "txt_in", "joint_blocks": "double_blocks"}, "^"),
    Rule(r"_in\.mlp\.0\.", "_in.in_layer."),
    Rule(r"_in\.mlp\.2\.", "_in.out_layer."),
    Rule(r"\.x_block\.", ".img_"),
    Rule(r"\.context_block\.", ".txt_"),
    Rule(r"_adaLN_modulation\.1\.", "_mod.lin."),
    *make_rename_rules({"ln_q": "norm.query_norm", "ln_k": "norm.key_norm", "fc1": "0", "fc2": "2"}),
)
NORM_SCALE_RULE = Rule(r"\.scale$", ".weight")


@dataclass(frozen=True)
class MMDiTConfig(NetworkConfig):
    title = "diffusion transformer"
    signature_patterns = (
        r"(img_in|x_embedder(\.proj)?|pos_embed\.proj)\.weight",
        r"(final_layer\.linear|proj_out)\.weight",
        r"(double_blocks\.0\.txt_attn\.qkv|joint_blocks\.0\.context_block\.attn\.qkv"
        r"|transformer_blocks\.0\.attn\.add_q_proj)\.weight",
    )
    block_pattern = r"(double|single)_blocks\.\d+\."
    lookup_table_pattern = r"pos_embed$"

    hidden_size: int
    head_dim: int
    intermediate_size: int
    num_double_blocks: int
    num_single_blocks: int
    in_dim: int  # of a token, which is a patch of 2x2 latent pixels
    out_dim: int
    text_dim: int
    vector_dim: int = 0  # of the pooled text embedding
    has_guidance: bool = False
    has_qk_norm: bool = True
    has_text_norm: bool = False
    rope_axes_dims: Shape = (16, 56, 56)  # a head's rotary channels for each position axis
    rope_theta: float = 10000.0
    # FLUX.2: gated MLPs, no biases, and one modulation shared by all blocks of a kind.
    is_flux2: bool = False
    # Chroma: (input size, hidden size, layer count) of the MLP that computes every modulation.
    approximator_sizes: Shape = ()
    # SD3: the side length of the position embedding table that replaces RoPE, and the blocks with a second attention.
    pos_embed_size: int = 0
    dual_attention_layers: Shape = ()

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        def has_prefix(prefix: str) -> bool:
            return any(name.startswith(prefix) for name in names)

        # SD3's last block has no text output, and diffusers orders its text modulation like the final layer's.
        last_indices = list_layer_indices(names, "transformer_blocks")[-1:] if has_prefix("pos_embed.") else []
        is_renamed_diffusers = has_numbered_pieces(names)  # its modulations keep diffusers' order
        last_indices = list_layer_indices(names, "joint_blocks")[-1:] if is_renamed_diffusers else last_indices
        swap_rules = [Rule(rf"^(double_blocks\.{index}\.txt_mod)", r"\1", swap_halves=True) for index in last_indices]
        is_diffusers = has_prefix("transformer_blocks.") or has_prefix("single_transformer_blocks.")
        naming_rules = (
            STABILITY_RULES if has_prefix("joint_blocks.") else (*DIFFUSERS_RULES, *swap_rules) if is_diffusers else ()
        )
        if is_renamed_diffusers:
            final_swap = Rule(r"^(final_layer\.adaLN_modulation)", r"\1", swap_halves=True)
            naming_rules = (*NUMBERED_PIECE_RULES, *naming_rules, *swap_rules, final_swap)
        return KeyMap((*naming_rules, NORM_SCALE_RULE))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        def get_in_features(layer: str) -> int:
            return math.prod(shapes[f"{layer}.weight"][1:]) if f"{layer}.weight" in shapes else 0

        out_dim, hidden_size = shapes["final_layer.linear.weight"]
        double_indices = list_layer_indices(shapes, "double_blocks")
        is_flux2 = "double_stream_modulation_img.lin.weight" in shapes
        query_norm_shape = shapes.get("double_blocks.0.img_attn.norm.query_norm.weight")
        head_dim = require_divisor(
            query_norm_shape[0] if query_norm_shape else read_head_dim(settings, hidden_size, 64),
            hidden_size,
            "the head dimension",
        )
        num_single_blocks = len(list_layer_indices(shapes, "single_blocks"))
        require_settings(settings, SUPPORTED_SETTINGS)
        require_settings(
            settings, {"attention_head_dim": (head_dim,), "num_attention_heads": (hidden_size // head_dim,)}
        )
        require_settings(settings, {"num_layers": (len(double_indices),), "num_single_layers": (num_single_blocks,)})
        variant_fields: dict[str, Any] = {}
        if "pos_embed" in shapes:
            variant_fields["pos_embed_size"] = math.isqrt(shapes["pos_embed"][-2])
            variant_fields["rope_axes_dims"] = ()
            variant_fields["dual_attention_layers"] = tuple(
                index for index in double_indices if get_in_features(f"double_blocks.{index}.img_attn2.qkv")
            )
        else:
            variant_fields["rope_axes_dims"] = read_rope_sections(
                settings, "axes_dims_rope", (32,) * 4 if is_flux2 else cls.rope_axes_dims, head_dim
            )
        if approximator_layers := list_layer_indices(shapes, "distilled_guidance_layer.layers"):
            variant_fields["approximator_sizes"] = (
                *shapes["distilled_guidance_layer.in_proj.weight"][::-1],
                len(approximator_layers),
            )
        return cls(
            hidden_size=hidden_size,
            head_dim=head_dim,
            intermediate_size=shapes["double_blocks.0.img_mlp.2.weight"][1],
            num_double_blocks=len(double_indices),
            num_single_blocks=num_single_blocks,
            in_dim=get_in_features("img_in"),
            out_dim=out_dim,
            text_dim=shapes["txt_in.weight"][1],
            vector_dim=get_in_features("vector_in.in_layer"),
            has_guidance=bool(get_in_features("guidance_in.in_layer")),
            has_qk_norm=bool(query_norm_shape),
            has_text_norm="txt_norm.weight" in shapes,
            rope_theta=get_positive_setting(settings, "rope_theta", 2000.0 if is_flux2 else cls.rope_theta),
            is_flux2=is_flux2,
            **variant_fields,
        )

    @property
    def num_heads(self) -> int:
        return self.hidden_size // self.head_dim

    @property
    def mlp_up_dim(self) -> int:
        """The output size of the MLP's first projection, which includes the gate in FLUX.2."""
        return self.intermediate_size * (1 + self.is_flux2)

    @property
    def has_block_modulation(self) -> bool:
        return not self.is_flux2 and not self.approximator_sizes

    def _list_linear_tensors(self, name: str, out_features: int, in_features: int) -> ShapeEntries:
        return iter_affine_shapes(name, out_features, in_features, bias=not self.is_flux2)

    def _list_embedder_tensors(self, name: str, in_features: int, hidden_size: int) -> ShapeEntries:
        yield from self._list_linear_tensors(f"{name}.in_layer", hidden_size, in_features)
        yield from self._list_linear_tensors(f"{name}.out_layer", hidden_size, hidden_size)

    def _list_qk_norm_tensors(self, name: str) -> ShapeEntries:
        for kind in ("query", "key") if self.has_qk_norm else ():
            yield from iter_weight_shapes(f"{name}.norm.{kind}_norm", self.head_dim)

    def iter_tensor_shapes(self) -> ShapeEntries:
        hidden_size = self.hidden_size
        if self.pos_embed_size:
            yield "pos_embed", (self.pos_embed_size**2, hidden_size)
        if self.has_text_norm:
            yield from iter_weight_shapes("txt_norm", self.text_dim)
        yield from self._list_linear_tensors("txt_in", hidden_size, self.text_dim)
        yield from self._list_linear_tensors("img_in", hidden_size, self.in_dim)
        yield from (
            self._list_approximator_tensors()
            if self.approximator_sizes
            else self._list_embedder_tensors("time_in", TIME_EMBED_DIM, hidden_size)
        )
        if self.has_guidance:
            yield from self._list_embedder_tensors("guidance_in", TIME_EMBED_DIM, hidden_size)
        if self.vector_dim:
            yield from self._list_embedder_tensors("vector_in", self.vector_dim, hidden_size)
        if self.is_flux2:
            for stream in ("txt", "img"):
                yield from iter_weight_shapes(f"double_stream_modulation_{stream}.lin", 6 * hidden_size, hidden_size)
            yield from iter_weight_shapes("single_stream_modulation.lin", 3 * hidden_size, hidden_size)
        for index in range(self.num_double_blocks):
            yield from self._list_double_block_tensors(index)
        for name in (f"single_blocks.{index}" for index in range(self.num_single_blocks)):
            if self.has_block_modulation:
                yield from iter_affine_shapes(f"{name}.modulation.lin", 3 * hidden_size, hidden_size)
            yield from self._list_linear_tensors(f"{name}.linear1", 3 * hidden_size + self.mlp_up_dim, hidden_size)
            yield from self._list_qk_norm_tensors(name)
            yield from self._list_linear_tensors(f"{name}.linear2", hidden_size, hidden_size + self.intermediate_size)
        if not self.approximator_sizes:
            yield from self._list_linear_tensors("final_layer.adaLN_modulation.1", 2 * hidden_size, hidden_size)
        yield from self._list_linear_tensors("final_layer.linear", self.out_dim, hidden_size)

    def _list_approximator_tensors(self) -> ShapeEntries:
        (in_features, inner_dim, num_layers), name = self.approximator_sizes, "distilled_guidance_layer"
        yield from iter_affine_shapes(f"{name}.in_proj", inner_dim, in_features)
        for index in range(num_layers):
            yield from iter_weight_shapes(f"{name}.norms.{index}", inner_dim)
            yield from self._list_embedder_tensors(f"{name}.layers.{index}", inner_dim, inner_dim)
        yield from iter_affine_shapes(f"{name}.out_proj", self.hidden_size, inner_dim)

    def _list_double_block_tensors(self, index: int) -> ShapeEntries:
        hidden_size, has_dual_attention = self.hidden_size, index in self.dual_attention_layers
        text_prefix, image_prefix = (f"double_blocks.{index}.{stream}" for stream in ("txt", "img"))
        is_context_pre_only = bool(self.pos_embed_size) and index == self.num_double_blocks - 1
        for name, num_modulation_params in (
            (text_prefix, 2 if is_context_pre_only else 6),
            (image_prefix, 9 if has_dual_attention else 6),
        ):
            if self.has_block_modulation:
                yield from iter_affine_shapes(f"{name}_mod.lin", num_modulation_params * hidden_size, hidden_size)
            yield from self._list_linear_tensors(f"{name}_attn.qkv", 3 * hidden_size, hidden_size)
            yield from self._list_qk_norm_tensors(f"{name}_attn")
        for name in (image_prefix,) if is_context_pre_only else (text_prefix, image_prefix):
            yield from self._list_linear_tensors(f"{name}_attn.proj", hidden_size, hidden_size)
            if has_dual_attention and name == image_prefix:
                yield from self._list_linear_tensors(f"{name}_attn2.qkv", 3 * hidden_size, hidden_size)
                yield from self._list_qk_norm_tensors(f"{name}_attn2")
                yield from self._list_linear_tensors(f"{name}_attn2.proj", hidden_size, hidden_size)
            yield from self._list_linear_tensors(f"{name}_mlp.0", self.mlp_up_dim, hidden_size)
            yield from self._list_linear_tensors(f"{name}_mlp.2", hidden_size, self.intermediate_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        num_image_tokens = (workload.latent_height * workload.latent_width + workload.reference_latent_pixels) // 4
        sequence_lengths = [num_image_tokens + tokens for tokens in workload.prompt_tokens]
        count_per_token = (6 + bool(self.dual_attention_layers)) * self.hidden_size + self.mlp_up_dim
        count_per_token += self.intermediate_size * bool(
            self.num_single_blocks or self.is_flux2
        )  # otherwise computed in place
        # Each branch keeps its text, its f32 position embeddings and any references for the whole generation.
        persistent_count = (
            sum(workload.prompt_tokens) * (self.text_dim + self.hidden_size) + sum(sequence_lengths) * 2 * self.head_dim
        )
        persistent_count += (
            len(sequence_lengths) * num_image_tokens * (2 * self.in_dim + self.hidden_size * bool(self.pos_embed_size))
        )
        modulation_count = (
            4 * (3 * self.num_single_blocks + 12 * self.num_double_blocks) * max(self.approximator_sizes, default=0)
        )
        return (
            max(sequence_lengths) * (count_per_token + workload.batch_size * self.hidden_size)
            + persistent_count
            + modulation_count
        )
