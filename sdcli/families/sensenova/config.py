"""Configuration of SenseNova U1.5, a mixture of transformers with separate weights for the prompt and for pixels."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sdcli.checkpoints.keymap import KeyMap, make_fusion_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.errors import ModelLoadError
from sdcli.networks.llm.config import GATE_UP_FUSION_RULES
from sdcli.networks.llm.settings import check_language_settings, flatten_language_settings
from sdcli.options.sampling_settings import NoiseScaling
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

PATCH_SIZE, TOKEN_SIZE = 16, 32  # in pixels
TIME_EMBED_DIM = 256
IMAGE_TOKENS = {"<IMG_CONTEXT>": 151669, "<img>": 151670, "</img>": 151671}  # appended to Qwen3's vocabulary
BACKBONE_PREFIX, EMBEDDINGS_PREFIX = "language_model.model", "fm_modules.vision_model_mot_gen.embeddings"
SUPPORTED_SETTINGS = {"noise_scale_mode": ("resolution", "dynamic"), "noise_scale": (1,), "patch_size": (PATCH_SIZE,)}


@dataclass(frozen=True)
class BackboneConfig(NetworkConfig):
    """Qwen3 layers whose RoPE encodes the sequence index in half of each head, and row and column in the rest."""

    block_pattern = r"language_model\.model\.layers\.\d+\."
    suffix: ClassVar[str]  # of the module names of this set of weights
    ignored_keys: ClassVar[str]

    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    rope_theta: float
    spatial_rope_theta: float
    eps: float

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        return KeyMap((*make_fusion_rules(r"\.{}_proj", "qkv", ".qkv_proj"), *GATE_UP_FUSION_RULES), cls.ignored_keys)

    @classmethod
    def read_backbone_fields(cls, shapes: Shapes, settings: Settings) -> dict[str, Any]:
        """Return the values of the `BackboneConfig` fields, by name."""

        def get_shape(name: str) -> tuple[int, ...]:
            return shapes[f"{BACKBONE_PREFIX}.layers.0.{name.format(cls.suffix)}.weight"]

        settings = flatten_language_settings(settings.get("llm_config") or {})
        hidden_size, query_dim = get_shape("self_attn.o_proj{}")
        head_dim = require_divisor(2 * get_shape("self_attn.q_norm{}")[0], query_dim, "the head dimension")
        num_kv_heads = (get_shape("self_attn.qkv_proj{}")[0] - query_dim) // (2 * head_dim)
        check_language_settings(settings, head_dim, num_kv_heads)
        return {
            "hidden_size": hidden_size,
            "num_layers": len(list_layer_indices(shapes, f"{BACKBONE_PREFIX}.layers")),
            "num_heads": query_dim // head_dim,
            "num_kv_heads": num_kv_heads,
            "head_dim": head_dim,
            "intermediate_size": get_shape("mlp{}.down_proj")[1],
            "rope_theta": get_positive_setting(settings, "rope_theta", 5e6),
            "spatial_rope_theta": get_positive_setting(settings, "rope_theta_hw", 1e4),
            "eps": get_positive_setting(settings, "rms_norm_eps", 1e-6),
        }

    @property
    def kv_cache_dim(self) -> int:
        """The size of one token's keys and values, summed over all layers."""
        return self.num_layers * 2 * self.num_kv_heads * self.head_dim

    @property
    def activations_per_token(self) -> int:
        """The peak activation count per token within a layer."""
        return (
            3 * self.hidden_size
            + max(3 * self.intermediate_size, 9 * self.num_heads * self.head_dim)
            + 4 * self.head_dim
        )

    def list_layer_tensors(self) -> ShapeEntries:
        suffix, query_dim = self.suffix, self.num_heads * self.head_dim
        for name in (f"{BACKBONE_PREFIX}.layers.{index}" for index in range(self.num_layers)):
            yield from iter_weight_shapes(f"{name}.input_layernorm{suffix}", self.hidden_size)
            yield from iter_weight_shapes(
                f"{name}.self_attn.qkv_proj{suffix}", query_dim + self.kv_cache_dim // self.num_layers, self.hidden_size
            )
            for norm in ("q_norm", "q_norm_hw", "k_norm", "k_norm_hw"):
                yield from iter_weight_shapes(f"{name}.self_attn.{norm}{suffix}", self.head_dim // 2)
            yield from iter_weight_shapes(f"{name}.self_attn.o_proj{suffix}", self.hidden_size, query_dim)
            yield from iter_weight_shapes(f"{name}.post_attention_layernorm{suffix}", self.hidden_size)
            yield from iter_weight_shapes(
                f"{name}.mlp{suffix}.gate_up_proj", 2 * self.intermediate_size, self.hidden_size
            )
            yield from iter_weight_shapes(f"{name}.mlp{suffix}.down_proj", self.hidden_size, self.intermediate_size)


@dataclass(frozen=True)
class UnderstandingConfig(BackboneConfig):
    title = "SenseNova understanding half"
    signature_patterns = (r"language_model\.model\.layers\.\d+\.self_attn\.q_norm_hw\.weight",)
    lookup_table_pattern = r"language_model\.model\.embed_tokens\."
    suffix = ""
    # Ignore the generation weights, and those used only for text generation or image understanding.
    ignored_keys = r"_mot_gen\.|^(fm_modules|vision_model|language_model\.(lm_head|model\.norm))\."

    vocab_size: int

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        return cls(
            **cls.read_backbone_fields(shapes, settings), vocab_size=shapes[f"{BACKBONE_PREFIX}.embed_tokens.weight"][0]
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield from iter_weight_shapes(f"{BACKBONE_PREFIX}.embed_tokens", self.vocab_size, self.hidden_size)
        yield from self.list_layer_tensors()

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        """Exclude the last layer's output projection and MLP: only its keys and values are used."""
        return not re.search(rf"\.layers\.{self.num_layers - 1}\.(self_attn\.o_proj|post_attention|mlp)", name)

    def estimate_activation_count(self, workload: Workload) -> int:
        qkv_count = 2 * (self.num_heads + 2 * self.num_kv_heads) * self.head_dim  # this layer and the previous
        return sum(workload.prompt_tokens) * (self.activations_per_token + qkv_count + self.kv_cache_dim)


@dataclass(frozen=True)
class ImageGeneratorConfig(BackboneConfig):
    title = "SenseNova generation half"
    signature_patterns = (r"language_model\.model\.layers\.\d+\.self_attn\.q_norm_hw_mot_gen\.weight",)
    suffix = "_mot_gen"
    ignored_keys = r"^(language_model|vision_model)\.(?!.*_mot_gen\.)"

    patch_embed_dim: int
    pixel_head_channels: int
    has_noise_scale_embedder: bool
    noise: NoiseScaling

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        if any(name.startswith("fm_modules.fm_head.") and ".conv" not in name for name in shapes):
            raise ModelLoadError("its pixel head is not U1.5's convolutional fm_head; only SenseNova U1.5 is supported")
        base_tokens = get_positive_setting(settings, "noise_scale_base_image_seq_len", 64.0)
        return cls(
            **cls.read_backbone_fields(shapes, settings),
            patch_embed_dim=shapes[f"{EMBEDDINGS_PREFIX}.patch_embedding.bias"][0],
            pixel_head_channels=shapes["fm_modules.fm_head.conv1.bias"][0],
            has_noise_scale_embedder=any(name.startswith("fm_modules.noise_scale_embedder.") for name in shapes),
            noise=NoiseScaling(
                base_tokens * TOKEN_SIZE**2, get_positive_setting(settings, "noise_scale_max_value", 16.0)
            ),
        )

    @property
    def embedder_names(self) -> tuple[str, ...]:
        return ("timestep_embedder", "noise_scale_embedder")[: 1 + self.has_noise_scale_embedder]

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield from iter_affine_shapes(f"{EMBEDDINGS_PREFIX}.patch_embedding", self.patch_embed_dim, 3 * PATCH_SIZE**2)
        yield from iter_affine_shapes(
            f"{EMBEDDINGS_PREFIX}.dense_embedding", self.hidden_size, 4 * self.patch_embed_dim
        )
        for name in self.embedder_names:
            yield from iter_affine_shapes(f"fm_modules.{name}.mlp.0", self.hidden_size, TIME_EMBED_DIM)
            yield from iter_affine_shapes(f"fm_modules.{name}.mlp.2", self.hidden_size, self.hidden_size)
        yield from self.list_layer_tensors()
        yield from iter_weight_shapes(f"{BACKBONE_PREFIX}.norm_mot_gen", self.hidden_size)
        yield from iter_affine_shapes("fm_modules.fm_head.conv1", self.pixel_head_channels, self.hidden_size // 4, 3, 3)
        yield from iter_affine_shapes(
            "fm_modules.fm_head.conv2", 3 * (TOKEN_SIZE // 4) ** 2, self.pixel_head_channels // 4, 3, 3
        )

    def estimate_activation_count(self, workload: Workload) -> int:
        pixel_values, num_branches = 3 * workload.latent_height * workload.latent_width, len(workload.prompt_tokens)
        num_tokens = pixel_values // (3 * TOKEN_SIZE**2) * workload.batch_size
        # Keys and values are repeated for every head.
        prefix_count = (
            sum(workload.prompt_tokens) * self.kv_cache_dim + max(workload.prompt_tokens) * 3 * self.hidden_size
        )
        head_count_per_token = 2 * self.hidden_size + 12 * self.pixel_head_channels + 6 * TOKEN_SIZE**2
        return (
            num_tokens * max(self.activations_per_token, head_count_per_token)
            + (1 + num_branches) * pixel_values
            + prefix_count
        )
