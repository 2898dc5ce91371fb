"""HunyuanImage 3.0's mixture-of-experts transformer (arXiv:2509.23951).

A sequence is a linked list of segments, and sequences with a common prefix share its segments and their KV cache. One
forward pass serves any number of sequences, so the prompt is prefilled during the first denoising step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.families.hunyuan_image.config import NORM_NUM_GROUPS, TIME_EMBED_DIM, MoeConfig
from sdcli.nn.layers import Conv, Linear, QKNormRope, RmsNorm, get_sinusoidal_embedding
from sdcli.nn.rope import compute_cos_sin, compute_rope_frequencies, make_position_grid
from sdcli.nn.scope import Scope

GROUP_NORM_EPS = 1e-5


class Segment:
    """A span of tokens that attend to all ancestor segments, and to each other causally if `causal` is set.

    A segment with `is_last` has no descendants, so its keys and values are not cached.
    """

    def __init__(self, parent: "Segment | None", causal: bool = True, is_last: bool = False) -> None:
        self.parent, self.causal, self.is_last = parent, causal, is_last
        self.end_position: int = parent.end_position if parent else 0
        self.kv_cache: dict[int, Tensor] = {}  # by layer index: keys and values, concatenated along the channels

    def append_tokens(self, *embeddings: Tensor) -> "PendingTokens":
        """Assign positions to `embeddings` and return them as pending tokens.

        Each is [tokens, hidden_size] for text, or [rows, columns, hidden_size] for an image, whose 2D positions are
        centered on the range of sequence positions that it occupies.
        """
        positions = []
        for embedding in embeddings:
            num_tokens = embedding.shape[:-1].numel()
            if embedding.ndim == 2:
                positions.append(torch.arange(self.end_position, self.end_position + num_tokens)[:, None].expand(-1, 2))
            else:
                top, left = (self.end_position + (num_tokens - length) // 2 for length in embedding.shape[:2])
                positions.append(make_position_grid(0, len(embedding), embedding.shape[1], top, left)[:, 1:])
            self.end_position += num_tokens
        return PendingTokens(self, [embedding.flatten(0, -2) for embedding in embeddings], torch.cat(positions))

    def collect_cached_kv(self, layer_index: int) -> list[Tensor]:
        """Return the cached keys and values at `layer_index` of every ancestor and of this segment, in order."""
        ancestor_kv = self.parent.collect_cached_kv(layer_index) if self.parent else []
        return [*ancestor_kv, self.kv_cache[layer_index]] if layer_index in self.kv_cache else ancestor_kv


class PendingTokens(NamedTuple):
    """The newest tokens of a segment, which have not yet passed through the layers."""

    segment: Segment
    embeddings: list[Tensor]
    positions: Tensor


class BatchLayout(NamedTuple):
    """The RoPE table and segment boundaries of a batch of `PendingTokens`, concatenated into one matrix."""

    rope_cos_sin: Tensor
    segments: list[tuple[Segment, int, Tensor | None]]  # each with its new token count and attention mask


class Attention:
    def __init__(self, scope: Scope, config: MoeConfig, layer_index: int) -> None:
        self.kernels, self.config, self.layer_index = scope.kernels, config, layer_index
        self.qkv_proj, self.out_proj = Linear(scope / "qkv_proj"), Linear(scope / "o_proj")
        self.rope = QKNormRope(scope, config.head_dim, interleaved=False)
        self.qk_norm = QKNormRope(scope, config.head_dim, ("query_layernorm", "key_layernorm"), config.eps)

    def compute_qkv(self, x: Tensor, rope_cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries, and the concatenated keys and values. Each KV head is stored after its query heads."""
        qkv = self.qkv_proj(x).view(len(x), self.config.num_kv_heads, -1, self.config.head_dim)
        q, kv = qkv[:, :, :-2].flatten(1).contiguous(), qkv[:, :, -2:].transpose(1, 2).flatten(1).contiguous()
        del qkv
        k = kv.chunk(2, dim=-1)[0]
        self.rope(q, k, rope_cos_sin)
        self.qk_norm(q, k, None)
        return q, kv

    def iter_attention_outputs(self, x: Tensor, layout: BatchLayout) -> Iterator[Tensor]:
        rope_cos_sin, segments = layout
        token_counts = [count for _, count, _ in segments]
        queries, segment_kvs = (projection.split(token_counts) for projection in self.compute_qkv(x, rope_cos_sin))
        for (segment, _, mask), q, kv in zip(segments, queries, segment_kvs, strict=True):
            k, v = torch.cat([*segment.collect_cached_kv(self.layer_index), kv])[None].chunk(2, dim=-1)
            if not segment.is_last:
                segment.kv_cache[self.layer_index] = torch.cat([segment.kv_cache.get(self.layer_index, kv[:0]), kv])
            yield self.kernels.attention(q[None], k, v, self.config.num_heads, bias=mask)[0]

    def __call__(self, x: Tensor, layout: BatchLayout, add: Tensor) -> Tensor:
        return self.out_proj(torch.cat(list(self.iter_attention_outputs(x, layout))), residual=add)


class Expert:
    def __init__(self, scope: Scope) -> None:
        self.kernels = scope.kernels
        self.up_proj, self.down_proj = Linear(scope / "gate_and_up_proj"), Linear(scope / "down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.apply_activation(self.up_proj(x), gated=True))


class SparseMoeBlock:
    def __init__(self, scope: Scope, config: MoeConfig) -> None:
        self.kernels, self.top_k, self.shared_expert = scope.kernels, config.top_k, Expert(scope / "shared_mlp")
        self.router = scope.kernels.to_device((scope / "gate.wg").make_row_lookup()(torch.arange(config.num_experts)))
        self.experts = [Expert(scope / f"experts.{index}") for index in range(config.num_experts)]

    def route_tokens(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each expert's token indices and routing weights, in f32: half precision changes the top-k."""
        router_logits, expert_indices = F.linear(x.float(), self.router).topk(self.top_k)
        expert_indices, order = expert_indices.flatten().sort(stable=True)
        token_counts = self.kernels.to_host(expert_indices).bincount(minlength=len(self.experts)).tolist()
        routing_weights = router_logits.softmax(-1).view(-1, 1)[order]
        return list(zip((order // self.top_k).split(token_counts), routing_weights.split(token_counts), strict=True))

    def __call__(self, batches: Sequence[Tensor]) -> list[Tensor]:
        """Return the f32 output for each of `batches`. Each expert runs on all batches while its weights are loaded."""
        routes, outputs = [self.route_tokens(x) for x in batches], [self.shared_expert(x).float() for x in batches]
        for expert, *expert_routes in zip(self.experts, *routes, strict=True):
            for x, output, (token_indices, routing_weights) in zip(batches, outputs, expert_routes, strict=True):
                if len(token_indices):
                    output.index_add_(0, token_indices, expert(x[token_indices]) * routing_weights)
        return outputs


class DecoderLayer:
    def __init__(self, scope: Scope, config: MoeConfig, layer_index: int) -> None:
        self.norm1 = RmsNorm(scope / "input_layernorm", config.eps)
        self.attention = Attention(scope / "self_attn", config, layer_index)
        self.norm2 = RmsNorm(scope / "post_attention_layernorm", config.eps)
        self.moe = SparseMoeBlock(scope / "mlp", config)

    def __call__(self, batches: list[Tensor], layouts: Sequence[BatchLayout]) -> list[Tensor]:
        batches = [self.attention(self.norm1(x), layout, add=x) for x, layout in zip(batches, layouts, strict=True)]
        moe_outputs = self.moe([self.norm2(x) for x in batches])
        return [x.add_(moe_output) for x, moe_output in zip(batches, moe_outputs, strict=True)]


class TimestepEmbedder:
    def __init__(self, scope: Scope) -> None:
        self.kernels, self.linear1, self.linear2 = scope.kernels, Linear(scope / "mlp.0"), Linear(scope / "mlp.2")

    def __call__(self, timestep: float) -> Tensor:
        time_embedding = self.kernels.cast_to_device(get_sinusoidal_embedding(torch.tensor([timestep]), TIME_EMBED_DIM))
        return self.linear2(F.gelu(self.linear1(time_embedding)))


class ResnetBlock:
    """A ResNet block whose second norm is scaled and shifted by the time embedding."""

    def __init__(self, scope: Scope) -> None:
        self.kernels, self.norm = (
            scope.kernels,
            (scope / "out_layers.0").load_group_norm(NORM_NUM_GROUPS, GROUP_NORM_EPS),
        )
        self.conv1 = Conv(
            scope / "in_layers.2", (scope / "in_layers.0").load_group_norm(NORM_NUM_GROUPS, GROUP_NORM_EPS)
        )
        self.modulation = Linear(scope / "emb_layers.1")
        self.conv_shortcut = Linear(scope / "skip_connection") if "skip_connection.weight" in scope else None
        self.conv2 = (scope / "out_layers.3").load_affine()

    def __call__(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        hidden_states = self.conv1(x)
        scale, shift = self.modulation(F.silu(time_embedding))[0].chunk(2)
        norm = self.norm._replace(weight=self.norm.weight * (scale + 1), bias=self.norm.bias * (scale + 1) + shift)
        return self.kernels.conv2d(
            hidden_states, self.conv2, norm=norm, residual=self.conv_shortcut(x) if self.conv_shortcut else x
        )


class HunyuanImageModel:
    """`with_lm_head` loads the LM head, which only text generation needs."""

    def __init__(self, scope: Scope, config: MoeConfig, with_lm_head: bool) -> None:
        self.kernels, self.config, self.token_embedding = scope.kernels, config, (scope / "model.wte").make_row_lookup()
        self.time_embedders = [TimestepEmbedder(scope / name) for name in config.time_embedder_names]
        self.time_in, self.conv_in = TimestepEmbedder(scope / "time_embed"), Conv(scope / "patch_embed.model.0")
        self.block_in = ResnetBlock(scope / "patch_embed.model.1")
        self.layers = [
            (scope / f"model.layers.{index}").build_block(DecoderLayer, config, index)
            for index in range(config.num_layers)
        ]
        self.time_out = TimestepEmbedder(scope / "time_embed_2")
        self.block_out = ResnetBlock(scope / "final_layer.model.0")
        output_scope = scope / "final_layer.model.1"
        self.conv_out = Conv(output_scope / "2", (output_scope / "0").load_group_norm(NORM_NUM_GROUPS, GROUP_NORM_EPS))
        self.final_norm = RmsNorm(scope / "model.ln_f", config.eps)
        self.lm_head_chunks = [
            Linear(scope / f"lm_head.{index}") for index in range(len(config.lm_head_offsets) * with_lm_head)
        ]

    def embed_tokens(self, input_ids: Sequence[int]) -> Tensor:
        return self.kernels.cast_to_device(self.token_embedding(torch.tensor(input_ids)))

    def embed_latent(self, latent: Tensor, timestep: float) -> Tensor:
        """Embed `latent`, [1, rows, columns, channels] on the host, as tokens of shape [rows, columns, hidden_size]."""
        time_embedding = self.time_in(timestep)
        return self.block_in(self.conv_in(self.kernels.cast_to_device(latent)), time_embedding)[0]

    def build_layout(self, batch: Sequence[PendingTokens]) -> BatchLayout:
        def build_mask(segment: Segment, num_tokens: int) -> Tensor | None:
            if not segment.causal or num_tokens == 1:
                return None
            return self.kernels.to_device(
                torch.ones(num_tokens, segment.end_position, dtype=torch.bool).tril_(segment.end_position - num_tokens)
            )

        # The rotary frequencies alternate between the row and the column position.
        positions = torch.cat([pending.positions for pending in batch]).repeat(1, self.config.head_dim // 4)
        rope_cos_sin = self.kernels.to_device(
            compute_cos_sin(positions * compute_rope_frequencies(self.config.head_dim, self.config.rope_theta))
        )
        token_counts = [(pending.segment, len(pending.positions)) for pending in batch]
        segments = [(segment, count, build_mask(segment, count)) for segment, count in token_counts]
        return BatchLayout(rope_cos_sin, segments)

    def __call__(self, *batches: Sequence[PendingTokens]) -> Tensor:
        """Return the hidden states of the last of `batches`, bit-identical regardless of the other batches."""
        layouts = [self.build_layout(batch) for batch in batches]
        hidden_states = [
            torch.cat([embedding for pending in batch for embedding in pending.embeddings]) for batch in batches
        ]
        for layer in self.layers:
            hidden_states = layer(hidden_states, layouts)
        return hidden_states[-1]

    def predict_velocity(self, hidden_states: Tensor, timestep: float) -> Tensor:
        time_embedding = self.time_out(timestep)
        return self.conv_out(self.block_out(hidden_states.contiguous(), time_embedding))

    def compute_logits(self, hidden_state: Tensor) -> Tensor:
        """Return the next-token logits for `hidden_state`, on the host."""
        normalized = self.final_norm(hidden_state[None])
        return self.kernels.to_host(
            torch.cat([head_chunk(normalized)[0] for head_chunk in self.lm_head_chunks])
        ).float()
