"""A decoder-only language model used for its hidden states, and Qwen2.5-VL's vision encoder (arXiv:2502.13923)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.clip_vision.model import normalize_pixels
from sdcli.networks.llm.config import PATCH_SIZE, SPATIAL_MERGE_SIZE, LlmConfig, VisionConfig
from sdcli.nn.layers import Linear, QKNormRope, RmsNorm
from sdcli.nn.rope import compute_axial_rope, compute_cos_sin, compute_rope_frequencies, make_position_grid
from sdcli.nn.scope import Scope


class GatedMlp:
    def __init__(self, scope: Scope) -> None:
        self.kernels = scope.kernels
        self.up_proj, self.down_proj = Linear(scope / "gate_up_proj"), Linear(scope / "down_proj")

    def __call__(self, hidden_states: Tensor, add: Tensor) -> Tensor:
        return self.down_proj(self.kernels.apply_activation(self.up_proj(hidden_states), gated=True), residual=add)


class DecoderLayer:
    def __init__(self, scope: Scope, config: LlmConfig) -> None:
        self.kernels, self.config, attention_scope = scope.kernels, config, scope / "self_attn"
        self.norm1 = RmsNorm(scope / "input_layernorm", config.eps)
        self.qkv_proj, self.out_proj = Linear(attention_scope / "qkv_proj"), Linear(attention_scope / "o_proj")
        self.qk_norm_rope = QKNormRope(
            attention_scope, config.head_dim, ("q_norm", "k_norm"), config.eps, config.interleaved
        )
        self.norm2, self.mlp = RmsNorm(scope / "post_attention_layernorm", config.eps), GatedMlp(scope / "mlp")

    def __call__(self, hidden_states: Tensor, rope_cos_sin: Tensor, valid_tokens: slice) -> Tensor:
        hidden_states = self.out_proj(
            self.compute_attention(self.norm1(hidden_states), rope_cos_sin, valid_tokens), residual=hidden_states
        )
        return self.mlp(self.norm2(hidden_states), add=hidden_states)

    def compute_attention(self, hidden_states: Tensor, rope_cos_sin: Tensor, valid_tokens: slice) -> Tensor:
        config = self.config
        kv_dim = config.num_kv_heads * config.head_dim
        q, k, v = self.qkv_proj(hidden_states).split([config.num_heads * config.head_dim, kv_dim, kv_dim], -1)
        self.qk_norm_rope(q, k, rope_cos_sin)
        attention_output = self.kernels.attention(
            q[None, valid_tokens.start :], k[None, valid_tokens], v[None, valid_tokens], config.num_heads, causal=True
        )[0]
        return F.pad(attention_output, (0, 0, valid_tokens.start, 0)) if valid_tokens.start else attention_output


class LlmTextEncoder:
    """Loads only the layers up to the last of `config.hidden_state_indices`."""

    def __init__(self, scope: Scope, config: LlmConfig) -> None:
        self.kernels, self.config, self.embed_tokens = scope.kernels, config, (scope / "embed_tokens").make_row_lookup()
        self.layers = [
            (scope / f"layers.{index}").build_block(DecoderLayer, config) for index in range(config.num_used_layers)
        ]
        self.final_norm = None if config.hidden_state_indices else RmsNorm(scope / "norm", config.eps)

    def __call__(self, input_embeddings: Tensor, valid_tokens: slice, positions: Tensor | None = None) -> Tensor:
        """Encode one sequence of `input_embeddings`, given on the host. Tokens outside `valid_tokens` are masked."""
        config = self.config
        if positions is None:
            positions = torch.arange(len(input_embeddings))[:, None]
        else:
            positions = positions.repeat_interleave(torch.tensor(config.rope_axes_dims), dim=1)
        rope_cos_sin = self.kernels.to_device(
            compute_cos_sin(positions * compute_rope_frequencies(config.head_dim, config.rope_theta))
        )
        hidden_states, selected_states = self.kernels.cast_to_device(input_embeddings), []
        for state_index, layer in enumerate(self.layers, start=1):
            hidden_states = layer(hidden_states, rope_cos_sin, valid_tokens)
            if state_index in config.hidden_state_indices:
                selected_states.append(hidden_states)
        return self.final_norm(hidden_states) if self.final_norm else torch.cat(selected_states, dim=-1)


class VisionBlock:
    def __init__(self, scope: Scope, config: VisionConfig) -> None:
        self.kernels, self.num_heads = scope.kernels, config.num_heads
        self.norm1 = RmsNorm(scope / "norm1")
        self.qkv_proj, self.out_proj = Linear(scope / "attn.qkv"), Linear(scope / "attn.proj")
        self.qk_norm_rope = QKNormRope(scope, config.hidden_size // config.num_heads, interleaved=False)
        self.norm2, self.mlp = RmsNorm(scope / "norm2"), GatedMlp(scope / "mlp")

    def __call__(self, hidden_states: Tensor, rope_cos_sin: Tensor, window_lengths: Sequence[int]) -> Tensor:
        hidden_states = self.out_proj(
            self.compute_attention(self.norm1(hidden_states), rope_cos_sin, window_lengths), residual=hidden_states
        )
        return self.mlp(self.norm2(hidden_states), add=hidden_states)

    def compute_attention(self, hidden_states: Tensor, rope_cos_sin: Tensor, window_lengths: Sequence[int]) -> Tensor:
        qkv = self.qkv_proj(hidden_states)
        q, k, _ = qkv.chunk(3, dim=-1)
        self.qk_norm_rope(q, k, rope_cos_sin)
        window_qkvs = (window[None].chunk(3, dim=-1) for window in qkv.split(window_lengths))
        return torch.cat([self.kernels.attention(q, k, v, self.num_heads)[0] for q, k, v in window_qkvs])


class QwenVisionModel:
    def __init__(self, scope: Scope, config: VisionConfig) -> None:
        self.kernels, self.config, self.patch_embed = scope.kernels, config, Linear(scope / "patch_embed.proj")
        self.blocks = [
            (scope / f"blocks.{index}").build_block(VisionBlock, config) for index in range(config.num_layers)
        ]
        self.merger_norm = RmsNorm(scope / "merger.ln_q")
        self.merger_fc1, self.merger_fc2 = Linear(scope / "merger.mlp.0"), Linear(scope / "merger.mlp.2")

    def __call__(self, pixels: Tensor) -> Tensor:
        """Encode `pixels`, [height, width, 3] in [0, 1] on the host, as tokens of shape [rows, columns, out_dim]."""
        config, kernels = self.config, self.kernels
        pixels = normalize_pixels(pixels)
        patches = pixels.unfold(0, PATCH_SIZE, PATCH_SIZE).unfold(1, PATCH_SIZE, PATCH_SIZE)
        rows, columns = (length // SPATIAL_MERGE_SIZE for length in patches.shape[:2])
        # Sort the patches by attention window, then by merged token.
        patch_positions = make_position_grid(0, *patches.shape[:2])[:, 1:]
        token_ids, window_ids = (
            (patch_positions // size * torch.tensor([columns, 1])).sum(1)
            for size in (SPATIAL_MERGE_SIZE, SPATIAL_MERGE_SIZE * config.window_size)
        )
        order = (window_ids * rows * columns + token_ids).argsort(stable=True)
        window_lengths = window_ids.unique(return_counts=True)[1].tolist()
        rope_cos_sin = kernels.to_device(
            compute_axial_rope(patch_positions[order], [config.hidden_size // config.num_heads // 2] * 2, 10000)
        )

        patches = patches.flatten(0, 1)[order]
        if config.has_split_patch_weights:
            hidden_states = self.patch_embed(kernels.cast_to_device(patches.flatten(1))).unflatten(1, (2, -1)).sum(1)
        else:  # an image is encoded as a video of two identical frames
            hidden_states = self.patch_embed(kernels.cast_to_device(patches.repeat_interleave(2, dim=1).flatten(1)))
        for index, block in enumerate(self.blocks):
            lengths = [len(hidden_states)] if index in config.full_attention_layers else window_lengths
            hidden_states = block(hidden_states, rope_cos_sin, lengths)
        merged = self.merger_fc2(F.gelu(self.merger_fc1(self.merger_norm(hidden_states).view(rows * columns, -1))))
        return merged[kernels.to_device(token_ids[order][:: SPATIAL_MERGE_SIZE**2].argsort())].view(rows, columns, -1)
