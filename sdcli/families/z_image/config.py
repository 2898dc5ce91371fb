"""Configuration of Z-Image's single-stream diffusion transformer (arXiv:2511.22699), under ComfyUI's tensor names."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import (
    NUMBERED_PIECE_RULES,
    KeyMap,
    has_numbered_pieces,
    make_fusion_rules,
    make_rename_rules,
)
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.networks.mmdit.config import TIME_EMBED_DIM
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
    require_settings,
)

TOKEN_MULTIPLE = 32
SUPPORTED_SETTINGS = {"norm_eps": (1e-5,), "t_scale": (1000,), "qk_norm": (True,)}
KEY_RULES = (
    *make_rename_rules({"all_x_embedder.2-1": "x_embedder", "all_final_layer.2-1": "final_layer"}, "^"),
    *make_rename_rules({"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}),
    *make_fusion_rules(r"\.to_{}\.", "qkv", ".qkv."),
    *make_fusion_rules(r"\.w{}\.", "13", ".w13."),
)


@dataclass(frozen=True)
class ZImageConfig(NetworkConfig):
    title = "diffusion transformer"
    signature_patterns = (r"cap_embedder\.1\.weight", r"noise_refiner\.0\.adaLN_modulation\.0\.weight")
    block_pattern = r"(layers|\w+_refiner)\.\d+\."
    lookup_table_pattern = r"\w+_pad_token$"

    hidden_size: int
    head_dim: int
    intermediate_size: int
    num_layers: int
    num_refiner_layers: int
    out_dim: int
    text_dim: int
    time_embedder_dims: Shape = (1024, 256)
    rope_axes_dims: Shape = (32, 48, 48)
    rope_theta: float = 256.0
    has_pad_tokens: bool = True  # learned tokens pad the text and the image to a multiple of TOKEN_MULTIPLE

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        return KeyMap(
            (*NUMBERED_PIECE_RULES, *KEY_RULES) if has_numbered_pieces(names) else KEY_RULES, r"^norm_final\."
        )

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        (hidden_size, text_dim) = shapes["cap_embedder.1.weight"]
        [head_dim] = shapes["layers.0.attention.q_norm.weight"]
        head_count, layer_count = hidden_size // head_dim, len(list_layer_indices(shapes, "layers"))
        require_settings(settings, {"n_heads": (head_count,), "n_kv_heads": (head_count,), "n_layers": (layer_count,)})
        return cls(
            hidden_size=hidden_size,
            head_dim=head_dim,
            intermediate_size=shapes["layers.0.feed_forward.w2.weight"][1],
            num_layers=layer_count,
            num_refiner_layers=len(list_layer_indices(shapes, "noise_refiner")),
            out_dim=shapes["final_layer.linear.weight"][0],
            text_dim=text_dim,
            time_embedder_dims=shapes["t_embedder.mlp.2.weight"][::-1],
            rope_axes_dims=read_rope_sections(settings, "axes_dims", cls.rope_axes_dims, head_dim),
            rope_theta=get_positive_setting(settings, "rope_theta", cls.rope_theta),
            has_pad_tokens="x_pad_token" in shapes or "cap_pad_token" in shapes,
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        time_hidden_dim, time_dim = self.time_embedder_dims
        yield from ((f"{name}_pad_token", (1, self.hidden_size)) for name in ("x", "cap") if self.has_pad_tokens)
        yield from iter_weight_shapes("cap_embedder.0", self.text_dim)
        yield from iter_affine_shapes("cap_embedder.1", self.hidden_size, self.text_dim)
        yield from self._list_block_tensors("context_refiner", self.num_refiner_layers, 0)
        yield from iter_affine_shapes("t_embedder.mlp.0", time_hidden_dim, TIME_EMBED_DIM)
        yield from iter_affine_shapes("t_embedder.mlp.2", time_dim, time_hidden_dim)
        yield from iter_affine_shapes("x_embedder", self.hidden_size, self.out_dim)
        yield from self._list_block_tensors("noise_refiner", self.num_refiner_layers, time_dim)
        yield from self._list_block_tensors("layers", self.num_layers, time_dim)
        yield from iter_affine_shapes("final_layer.adaLN_modulation.1", self.hidden_size, time_dim)
        yield from iter_affine_shapes("final_layer.linear", self.out_dim, self.hidden_size)

    def _list_block_tensors(self, prefix: str, num_blocks: int, time_dim: int) -> ShapeEntries:
        for name in (f"{prefix}.{index}" for index in range(num_blocks)):
            if time_dim:
                yield from iter_affine_shapes(f"{name}.adaLN_modulation.0", 4 * self.hidden_size, time_dim)
            for norm in ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"):
                yield from iter_weight_shapes(f"{name}.{norm}", self.hidden_size)
            for projection in "qk":
                yield from iter_weight_shapes(f"{name}.attention.{projection}_norm", self.head_dim)
            yield from iter_weight_shapes(f"{name}.attention.qkv", 3 * self.hidden_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.attention.out", self.hidden_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.feed_forward.w13", 2 * self.intermediate_size, self.hidden_size)
            yield from iter_weight_shapes(f"{name}.feed_forward.w2", self.hidden_size, self.intermediate_size)

    def estimate_activation_count(self, workload: Workload) -> int:
        num_image_tokens = workload.latent_height * workload.latent_width // 4
        sequence_lengths = [num_image_tokens + tokens + 2 * TOKEN_MULTIPLE for tokens in workload.prompt_tokens]
        persistent_count = (
            sum(workload.prompt_tokens) * (self.text_dim + self.hidden_size) + sum(sequence_lengths) * 2 * self.head_dim
        )
        return (
            max(sequence_lengths)
            * ((4 + workload.batch_size) * self.hidden_size + max(3 * self.intermediate_size, 7 * self.hidden_size))
            + persistent_count
        )
