"""Wan's video transformer (arXiv:2503.20314), with VACE (arXiv:2503.07598).

Hidden states are [tokens, hidden_size], in frame order. All guidance branches run through a block before the next block
starts, so a streamed block is transferred once per call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.families.wan.config import CHUNK_TOKENS, WanConfig
from sdcli.nn.block_cache import BlockCache, run_cached_blocks
from sdcli.nn.layers import LayerNorm, Linear, MlpEmbedder, QKNormRope, RmsNorm
from sdcli.nn.scope import Scope


def compress_text_padding(text: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return text states and an attention bias that are equivalent to zero-padding `text` to `length` tokens.

    N identical keys are equivalent to one key with a bias of log(N). That key is split in two, so that the larger bias
    is exactly representable in half precision.
    """
    if not (pad_count := length - len(text)):
        return text, torch.zeros(1, 1, 1, length)
    rounded_log_count = (math.ceil(16 * math.log(pad_count)) - 1) / 16
    bias = torch.tensor([0.0] * len(text) + [rounded_log_count, math.log(pad_count - math.exp(rounded_log_count))])
    return F.pad(text, (0, 0, 0, 2)), bias.view(1, 1, 1, -1)


@dataclass(frozen=True)
class BranchInputs:
    """The conditioning of one guidance branch, on the device, which is constant across sampling steps."""

    text: Tensor
    bias: Tensor  # of the text cross-attention
    image_embeddings: Tensor | None = None  # CLIP hidden states
    concat_conditioning: Tensor | None = None  # extra channels of each token
    control: Tensor | None = None  # VACE input tokens
    control_strength: float = 1
    num_clean_tokens: int = 0  # the leading tokens that are modulated with timestep 0
    skipped_layers: frozenset[int] = frozenset()
    block_cache: BlockCache | None = None


class BlockContext(NamedTuple):
    """The inputs of one guidance branch that are the same for every block."""

    time_modulation: Tensor  # the shifts, scales and gates for the current timestep and for timestep 0
    rope_cos_sin: Tensor
    text: Tensor
    bias: Tensor
    image_embeddings: Tensor | None
    num_clean_tokens: int


def iter_token_chunks(num_tokens: int, num_clean_tokens: int, modulation: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the tokens, each with its row of `modulation`: row 1 for clean tokens, row 0 for the rest."""
    token_ranges = (0, num_clean_tokens, modulation[1]), (num_clean_tokens, num_tokens, modulation[0])
    for start, stop, chunk_modulation in token_ranges:
        for rows in iter_slices(stop - start, CHUNK_TOKENS):
            yield slice(start + rows.start, start + rows.stop), chunk_modulation


class NormalizedProjection:
    """A query or key projection, followed by an RMS norm across all heads."""

    def __init__(self, scope: Scope, name: str) -> None:
        self.linear, self.norm = Linear(scope / name), RmsNorm(scope / f"norm_{name}")

    def __call__(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        for rows in iter_slices(len(y), CHUNK_TOKENS):
            y[rows] = self.norm(y[rows])
        return y


class Attention:
    def __init__(self, scope: Scope, num_heads: int) -> None:
        self.kernels, self.num_heads = scope.kernels, num_heads
        self.q, self.k, self.v = NormalizedProjection(scope, "q"), NormalizedProjection(scope, "k"), Linear(scope / "v")
        self.image_kv_proj = (
            (NormalizedProjection(scope, "k_img"), Linear(scope / "v_img")) if "k_img.weight" in scope else None
        )
        self.out_proj = Linear(scope / "o")

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernels.attention(q[None], k[None], v[None], self.num_heads, bias=bias)[0]


class Block:
    def __init__(self, scope: Scope, config: WanConfig) -> None:
        self.kernels, self.modulation = scope.kernels, scope.load_vector("modulation")
        self.self_attn, self.rope = Attention(scope / "self_attn", config.num_heads), QKNormRope(scope, config.head_dim)
        self.norm_weight, self.norm_bias = scope.load_vector("norm3.weight"), scope.load_vector("norm3.bias")
        self.cross_attn = Attention(scope / "cross_attn", config.num_heads)
        self.up_proj, self.down_proj = Linear(scope / "ffn.0"), Linear(scope / "ffn.2")

    def __call__(self, x: Tensor, block_context: BlockContext) -> Tensor:
        """Update `x` in place and return it."""
        context = BlockContext(*block_context)  # a transfer to another device converts it to a list
        chunks = list(iter_token_chunks(len(x), context.num_clean_tokens, context.time_modulation + self.modulation))
        attention_output = self.self_attn.out_proj(self._compute_self_attention(x, chunks, context.rope_cos_sin))
        for rows, modulation in chunks:
            x[rows].addcmul_(attention_output[rows], modulation[2])
        del attention_output
        x += self.cross_attn.out_proj(self._compute_cross_attention(x, context))
        for rows, modulation in chunks:
            intermediate = self.kernels.apply_activation(
                self.up_proj(self.kernels.apply_adaptive_norm(x[rows], modulation[3], modulation[4])), gated=False
            )
            x[rows].addcmul_(self.down_proj(intermediate), modulation[5])
            del intermediate
        return x

    def _compute_self_attention(
        self, x: Tensor, chunks: Sequence[tuple[slice, Tensor]], rope_cos_sin: Tensor
    ) -> Tensor:
        normalized = torch.cat(
            [self.kernels.apply_adaptive_norm(x[rows], modulation[0], modulation[1]) for rows, modulation in chunks]
        )
        q, k, v = self.self_attn.q(normalized), self.self_attn.k(normalized), self.self_attn.v(normalized)
        del normalized
        for rows, _ in chunks:
            self.rope(q[rows], k[rows], rope_cos_sin[rows])
        return self.self_attn.compute_attention(q, k, v)

    def _compute_cross_attention(self, x: Tensor, context: BlockContext) -> Tensor:
        cross_attn = self.cross_attn
        q = cross_attn.q(self.kernels.layer_norm(x, self.norm_weight, self.norm_bias, 1e-6))
        y = cross_attn.compute_attention(q, cross_attn.k(context.text), cross_attn.v(context.text), context.bias)
        if cross_attn.image_kv_proj and context.image_embeddings is not None:
            k_proj, v_proj = cross_attn.image_kv_proj
            y += cross_attn.compute_attention(q, k_proj(context.image_embeddings), v_proj(context.image_embeddings))
        return y


class ImageEmbedder:
    def __init__(self, scope: Scope) -> None:
        self.position_embedding = scope.load_vector("emb_pos") if "emb_pos" in scope else None
        self.norm1, self.linear1 = LayerNorm(scope / "proj.0"), Linear(scope / "proj.1")
        self.linear2, self.norm2 = Linear(scope / "proj.3"), LayerNorm(scope / "proj.4")

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.position_embedding is None else x + self.position_embedding
        return self.norm2(self.linear2(F.gelu(self.linear1(self.norm1(x)))))


class WanTransformer:
    def __init__(self, scope: Scope, config: WanConfig) -> None:
        self.kernels = scope.kernels
        self.time_in = MlpEmbedder(scope / "time_embedding", ("0", "2"))
        self.time_proj = Linear(scope / "time_projection.1")
        self.text_in, self.text_out = Linear(scope / "text_embedding.0"), Linear(scope / "text_embedding.2")
        self.image_embedder = ImageEmbedder(scope / "img_emb") if config.image_dim else None
        self.patch_embedding = Linear(scope / "patch_embedding")
        if config.vace_layers:
            self.vace_in = Linear(scope / "vace_patch_embedding"), Linear(scope / "vace_blocks.0.before_proj")
        self.blocks, self.vace_blocks = [], {}
        for layer_index in range(config.num_layers):
            self.blocks.append((scope / f"blocks.{layer_index}").build_block(Block, config))
            if layer_index in config.vace_layers:
                vace_scope = scope / f"vace_blocks.{config.vace_layers.index(layer_index)}"
                self.vace_blocks[layer_index] = vace_scope.build_block(Block, config), Linear(vace_scope / "after_proj")
        self.final_modulation, self.proj_out = scope.load_vector("head.modulation"), Linear(scope / "head.head")

    def __call__(
        self, x: Tensor, time_embedding: Tensor, rope_cos_sin: Tensor, branches: Sequence[BranchInputs]
    ) -> Tensor:
        """Return the prediction for each of `branches`. `time_embedding` has the sinusoids of the timestep and of 0."""
        embedded = self.time_in(time_embedding)
        modulation = self.time_proj(F.silu(embedded)).unflatten(1, (6, -1))
        contexts = [self._build_context(modulation, rope_cos_sin, branch) for branch in branches]
        hidden_states = [
            self.patch_embedding(
                x if inputs.concat_conditioning is None else torch.cat([x, inputs.concat_conditioning], dim=1)
            )
            for inputs in branches
        ]

        def run_blocks(branch_indices: Sequence[int]) -> list[Tensor]:
            vace_states = {
                branch_index: self.vace_in[1](self.vace_in[0](vace_input), residual=hidden_states[branch_index])
                for branch_index in branch_indices
                if (vace_input := branches[branch_index].control) is not None
            }
            for layer_index, block in enumerate(self.blocks):
                for branch_index in branch_indices:
                    if layer_index not in branches[branch_index].skipped_layers:
                        hidden_states[branch_index] = block(hidden_states[branch_index], contexts[branch_index])
                if layer_index in self.vace_blocks:
                    vace_block, after_proj = self.vace_blocks[layer_index]
                    for branch_index in vace_states:
                        vace_states[branch_index] = vace_block(vace_states[branch_index], contexts[branch_index])
                    for branch_index in vace_states:
                        hidden_states[branch_index].add_(
                            after_proj(vace_states[branch_index]), alpha=branches[branch_index].control_strength
                        )
            return [hidden_states[branch_index] for branch_index in branch_indices]

        block_caches = [branch.block_cache for branch in branches]
        hidden_states = run_cached_blocks(
            self, block_caches, hidden_states.__getitem__, lambda _: modulation[0], run_blocks
        )
        final_modulation = embedded[:, None] + self.final_modulation
        outputs = [
            self.proj_out(self.kernels.apply_adaptive_norm(state[rows], shift_scale[0], shift_scale[1]))
            for state, branch in zip(hidden_states, branches, strict=True)
            for rows, shift_scale in iter_token_chunks(len(x), branch.num_clean_tokens, final_modulation)
        ]
        return torch.cat(outputs).unflatten(0, (len(branches), -1))

    def _build_context(self, time_modulation: Tensor, rope_cos_sin: Tensor, branch: BranchInputs) -> BlockContext:
        text = self.text_out(self.kernels.apply_activation(self.text_in(branch.text), gated=False))
        image_embeddings = None
        if self.image_embedder and branch.image_embeddings is not None:
            image_embeddings = self.image_embedder(branch.image_embeddings)
        return BlockContext(time_modulation, rope_cos_sin, text, branch.bias, image_embeddings, branch.num_clean_tokens)
