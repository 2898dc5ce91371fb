"""SenseNova U1.5. `UnderstandingModel` computes a prompt's KV cache, which `ImageGenerator` attends to."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.families.sensenova.config import (
    BACKBONE_PREFIX,
    EMBEDDINGS_PREFIX,
    PATCH_SIZE,
    TIME_EMBED_DIM,
    TOKEN_SIZE,
    BackboneConfig,
    ImageGeneratorConfig,
    UnderstandingConfig,
)
from sdcli.networks.llm.model import GatedMlp
from sdcli.nn.block_cache import BlockCache, run_cached_blocks
from sdcli.nn.layers import Conv, Linear, MlpEmbedder, RmsNorm, get_sinusoidal_embedding
from sdcli.nn.rope import compute_cos_sin, compute_rope_frequencies, make_position_grid
from sdcli.nn.scope import Scope

PATCH_ROPE_THETA = 10000


class PromptPrefix(NamedTuple):
    """The prompt of one guidance branch, on the device."""

    kv_cache: Tensor  # [tokens, layers, keys then values]
    rope_cos_sin: Tensor  # of the image tokens, which share the sequence index that follows the prompt


def compute_backbone_rope(positions: Tensor, config: BackboneConfig) -> Tensor:
    """Return the RoPE table for `positions`, whose columns are the sequence index, the row and the column."""
    sequence_frequencies = compute_rope_frequencies(config.head_dim // 2, config.rope_theta)
    spatial_frequencies = compute_rope_frequencies(config.head_dim // 4, config.spatial_rope_theta)
    axes = enumerate((sequence_frequencies, spatial_frequencies, spatial_frequencies))
    return compute_cos_sin(
        torch.cat([positions[:, [axis]] * axis_frequencies for axis, axis_frequencies in axes], dim=1)
    )


class QKVProjection:
    """Computes a layer's queries, keys and values, with QK norm and RoPE."""

    def __init__(self, scope: Scope, config: BackboneConfig) -> None:
        self.kernels, self.config, suffix, half_dim = scope.kernels, config, config.suffix, config.head_dim // 2
        self.norm = RmsNorm(scope / f"input_layernorm{suffix}", config.eps)
        self.qkv_proj = Linear(scope / f"self_attn.qkv_proj{suffix}")
        self.norm_weights = [
            torch.stack(
                [
                    scope.load_vector(f"self_attn.{projection}_norm{axis_suffix}{suffix}.weight")
                    for axis_suffix in ("", "_hw")
                ]
            )
            for projection in "qk"
        ]
        # Each axis rotates the first half of its channels with the second. Queries and keys are permuted identically
        # to make those pairs adjacent, which leaves their dot products unchanged.
        axes = torch.arange(config.head_dim).split([half_dim, half_dim // 2, half_dim // 2])
        self.channel_order = self.kernels.to_device(torch.cat([axis.view(2, -1).T.flatten() for axis in axes]))

    def __call__(self, x: Tensor, rope_cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries, and the concatenated keys and values."""
        config = self.config
        qkv, kv_dim = self.qkv_proj(self.norm(x)), config.num_kv_heads * config.head_dim
        query_dim = qkv.shape[1] - 2 * kv_dim
        for projection, norm_weight in zip(qkv.split([query_dim, kv_dim, kv_dim], 1), self.norm_weights, strict=False):
            halves = F.rms_norm(
                projection.unflatten(1, (-1, *norm_weight.shape)), norm_weight.shape[1:], eps=config.eps
            ).mul_(norm_weight)
            projection.copy_(halves.flatten(2).index_select(2, self.channel_order).flatten(1))
            del halves
            self.kernels.apply_qk_norm_and_rope(projection, config.head_dim, None, config.eps, rope_cos_sin, True)
        return qkv[:, :query_dim], qkv[:, query_dim:]


class Layer:
    def __init__(self, scope: Scope, config: BackboneConfig) -> None:
        self.kernels, self.num_heads, suffix = scope.kernels, config.num_heads, config.suffix
        self.qkv_proj, self.out_proj = QKVProjection(scope, config), Linear(scope / f"self_attn.o_proj{suffix}")
        self.norm = RmsNorm(scope / f"post_attention_layernorm{suffix}", config.eps)
        self.mlp = GatedMlp(scope / f"mlp{suffix}")

    def compute_attention(self, queries: Tensor, kv_cache: Tensor, causal: bool) -> Tensor:
        keys, values = kv_cache[None].chunk(2, dim=-1)
        return self.kernels.attention(queries[None], keys, values, self.num_heads, causal)[0]


class PromptLayer(Layer):
    def __call__(self, x: Tensor, rope_cos_sin: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        queries, kv_cache = self.qkv_proj(x, rope_cos_sin)
        prompts = zip(queries.split(lengths), kv_cache.split(lengths), strict=True)
        x = self.out_proj(torch.cat([self.compute_attention(*prompt, causal=True) for prompt in prompts]), residual=x)
        return self.mlp(self.norm(x), add=x), kv_cache


class ImageLayer(Layer):
    def __call__(self, x: Tensor, rope_cos_sin: Tensor, prefixes: Sequence[Tensor]) -> Tensor:
        x = self.out_proj(self.attend_with_prefixes(prefixes, *self.qkv_proj(x, rope_cos_sin)), residual=x)
        return self.mlp(self.norm(x), add=x)

    def attend_with_prefixes(self, prefixes: Sequence[Tensor], queries: Tensor, kv_cache: Tensor) -> Tensor:
        branches = zip(queries.chunk(len(prefixes)), prefixes, kv_cache.chunk(len(prefixes)), strict=True)
        return torch.cat(
            [self.compute_attention(q, torch.cat([prefix, image_kv]), causal=False) for q, prefix, image_kv in branches]
        )


class UnderstandingModel:
    def __init__(self, scope: Scope, config: UnderstandingConfig) -> None:
        self.kernels = scope.kernels
        self.config = config
        self.embed_tokens = (scope / f"{BACKBONE_PREFIX}.embed_tokens").make_row_lookup()
        *layer_scopes, last_scope = (scope / f"{BACKBONE_PREFIX}.layers.{index}" for index in range(config.num_layers))
        self.layers = [layer_scope.build_block(PromptLayer, config) for layer_scope in layer_scopes]
        self.last_qkv_proj = last_scope.build_block(QKVProjection, config)

    def __call__(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Return the KV cache of all `prompts`, [tokens, layers, keys then values], from one forward pass."""
        config, lengths = self.config, list(map(len, prompts))
        positions = torch.cat([torch.arange(length) for length in lengths])
        rope_cos_sin = self.kernels.to_device(compute_backbone_rope(F.pad(positions[:, None], (0, 2)), config))
        x = self.kernels.cast_to_device(self.embed_tokens(torch.tensor([token for ids in prompts for token in ids])))
        kv_cache = x.new_empty(len(x), config.num_layers, config.kv_cache_dim // config.num_layers)
        for index, layer in enumerate(self.layers):
            x, kv_cache[:, index] = layer(x, rope_cos_sin, lengths)
        kv_cache[:, -1] = self.last_qkv_proj(x, rope_cos_sin)[1]
        return kv_cache


def _unshuffle_pixels(x: Tensor, factor: int) -> Tensor:
    """Pixel-unshuffle `x`, [rows, columns, channels], in the channel order of a flattened convolution weight."""
    return x.unfold(0, factor, factor).unfold(1, factor, factor).flatten(2)


def _shuffle_pixels(x: Tensor, factor: int) -> Tensor:
    """Pixel-shuffle `x`, [batch, rows, columns, channels]."""
    return x.unflatten(3, (-1, factor, factor)).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2).contiguous()


class ImageGenerator:
    def __init__(self, scope: Scope, config: ImageGeneratorConfig) -> None:
        self.kernels, self.config, flow_scope = scope.kernels, config, scope / "fm_modules"
        self.patch_embedding, self.dense_embedding = (
            Linear(scope / f"{EMBEDDINGS_PREFIX}.{name}_embedding") for name in ("patch", "dense")
        )
        self.embedders = [MlpEmbedder(flow_scope / f"{name}.mlp", ("0", "2")) for name in config.embedder_names]
        self.layers = [
            (scope / f"{BACKBONE_PREFIX}.layers.{index}").build_block(ImageLayer, config)
            for index in range(config.num_layers)
        ]
        self.first_norm = RmsNorm(scope / f"{BACKBONE_PREFIX}.layers.0.input_layernorm_mot_gen", config.eps)
        self.norm = RmsNorm(scope / f"{BACKBONE_PREFIX}.norm_mot_gen", config.eps)
        self.head_conv1, self.head_conv2 = (Conv(flow_scope / f"fm_head.conv{index}") for index in (1, 2))

    def build_prefix(self, kv_cache: Tensor, height: int, width: int) -> PromptPrefix:
        rope_cos_sin = compute_backbone_rope(
            make_position_grid(len(kv_cache), height // TOKEN_SIZE, width // TOKEN_SIZE), self.config
        )
        return PromptPrefix(
            self.kernels.cast_to_device(kv_cache).unflatten(1, (self.config.num_layers, -1)),
            self.kernels.to_device(rope_cos_sin),
        )

    def compute_patch_rope(self, height: int, width: int) -> Tensor:
        """Return the RoPE table of the patch embedding, indexed by row or column."""
        positions = torch.arange(max(height, width) // PATCH_SIZE)[:, None]
        return self.kernels.to_device(
            compute_cos_sin(positions * compute_rope_frequencies(self.config.patch_embed_dim // 2, PATCH_ROPE_THETA))
        )

    def encode_noise_level(self, sigma: float, pixel_count: int) -> Tensor:
        """Return the sinusoids of the time (0 is noise, 1 is the image) and of the noise scale, on the host."""
        noise = self.config.noise
        return get_sinusoidal_embedding(
            torch.tensor([[1 - sigma], [noise.compute_std(pixel_count) / noise.max_std]]), TIME_EMBED_DIM
        )

    def __call__(
        self,
        pixels: Tensor,
        noise_embeddings: Tensor,
        patch_rope_cos_sin: Tensor,
        prefixes: Sequence[PromptPrefix],
        skipped_layers: Collection[int],
        block_cache: BlockCache | None = None,
    ) -> Tensor:
        """Return the denoised image that each of `prefixes` predicts from the noisy `pixels`, [height, width, 3]."""
        x = self._embed_pixels(pixels, noise_embeddings, patch_rope_cos_sin).repeat(len(prefixes), 1)
        rope_cos_sin = torch.cat([prefix.rope_cos_sin for prefix in prefixes])

        def run_blocks(_: Sequence[int]) -> list[Tensor]:
            nonlocal x
            for index, layer in enumerate(self.layers):
                if index not in skipped_layers:
                    x = layer(x, rope_cos_sin, [prefix.kv_cache[:, index] for prefix in prefixes])
            return [x]

        [x] = run_cached_blocks(self, [block_cache], lambda _: x, lambda _: self.first_norm(x), run_blocks)
        x = _shuffle_pixels(self.norm(x).view(len(prefixes), len(pixels) // TOKEN_SIZE, -1, x.shape[1]), 2)
        x = _shuffle_pixels(F.gelu(self.head_conv1(x)), 2)
        return _shuffle_pixels(self.head_conv2(x), TOKEN_SIZE // 4)

    def _embed_pixels(self, pixels: Tensor, noise_embeddings: Tensor, patch_rope_cos_sin: Tensor) -> Tensor:
        patches = _unshuffle_pixels(pixels, PATCH_SIZE)
        rows, columns = patches.shape[:2]
        x = F.gelu(self.patch_embedding(patches.flatten(0, 1)))
        axes = torch.broadcast_tensors(patch_rope_cos_sin[None, :columns], patch_rope_cos_sin[:rows, None])
        self.kernels.apply_qk_norm_and_rope(x, x.shape[1], None, 0, torch.cat(axes, dim=2).flatten(0, 1), True)
        x = self.dense_embedding(_unshuffle_pixels(x.view(rows, columns, -1), TOKEN_SIZE // PATCH_SIZE).flatten(0, 1))
        for embedder, noise_embedding in zip(self.embedders, noise_embeddings, strict=False):
            x += embedder(noise_embedding)
        return x
