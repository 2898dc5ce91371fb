"""The encoder of T5 1.1 (Raffel et al., 2020, arXiv:1910.10683) and UMT5.

The residual stream overflows f16, so it is kept in f32.
"""

import math
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.t5.config import T5Config, get_position_bias_name
from sdcli.nn.layers import Linear, RmsNorm
from sdcli.nn.scope import Scope

MAX_DISTANCE = 128


class Block:
    def __init__(self, scope: Scope, num_heads: int) -> None:
        self.kernels, self.num_heads = scope.kernels, num_heads
        self.norm1, self.norm2 = RmsNorm(scope / "layer.0.layer_norm"), RmsNorm(scope / "layer.1.layer_norm")
        self.qkv_proj, self.out_proj = (Linear(scope / f"layer.0.SelfAttention.{name}") for name in ("qkv", "o"))
        self.up_proj, self.down_proj = (Linear(scope / f"layer.1.DenseReluDense.{name}") for name in ("wi", "wo"))

    def __call__(self, hidden_states: Tensor, position_bias: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(self.norm1(hidden_states))[None].chunk(3, dim=-1)
        num_valid_tokens = position_bias.shape[-1]
        hidden_states = hidden_states + self.out_proj(
            self.kernels.attention(
                q, k[:, :num_valid_tokens], v[:, :num_valid_tokens], self.num_heads, bias=position_bias, scale=1
            )[0]
        )
        gate, value = self.up_proj(self.norm2(hidden_states)).chunk(2, dim=-1)
        intermediate = F.gelu(gate.float(), approximate="tanh").mul_(value)
        del gate, value
        if self.kernels.dtype != torch.float16:
            return hidden_states + self.down_proj(intermediate.to(self.kernels.dtype))
        # Scale each token to a maximum magnitude of 1, so that the f16 matmul cannot overflow.
        token_scale = torch.linalg.vector_norm(intermediate, math.inf, dim=-1, keepdim=True).clamp_(min=1)
        return torch.addcmul(hidden_states, self.down_proj(intermediate.div_(token_scale).half()), token_scale)


def compute_position_buckets(query_length: int, key_length: int, num_buckets: int) -> Tensor:
    """Return the relative position bucket of each (query, key) pair.

    Each direction has half of `num_buckets`. Half of those are exact distances; the rest are logarithmically spaced.
    """
    relative_position = torch.arange(key_length) - torch.arange(query_length)[:, None]
    distance, buckets_per_direction, max_exact = relative_position.abs(), num_buckets // 2, num_buckets // 4
    log_buckets = (
        max_exact
        + (
            (distance.float() / max_exact).log()
            / math.log(MAX_DISTANCE / max_exact)
            * (buckets_per_direction - max_exact)
        ).long()
    )
    return (relative_position > 0) * buckets_per_direction + torch.where(
        distance < max_exact, distance, log_buckets.clamp(max=buckets_per_direction - 1)
    )


class T5Encoder:
    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.kernels, self.embed_tokens = scope.kernels, (scope / "shared").make_row_lookup()
        bucket_range = torch.arange(config.num_buckets)
        self.bias_tables = [
            (scope / get_position_bias_name(layer)).make_row_lookup()(bucket_range)
            for layer in range(config.num_position_bias_layers)
        ]
        self.blocks = [
            (scope / f"encoder.block.{index}").build_block(Block, config.num_heads)
            for index in range(config.num_layers)
        ]
        self.final_norm = RmsNorm(scope / "encoder.final_layer_norm")

    def __call__(self, input_ids: Tensor, num_valid_tokens: int | None = None) -> Tensor:
        """Encode one sequence of `input_ids`, attending only to the first `num_valid_tokens` (default: all)."""
        bucket_indices = self.kernels.to_device(
            compute_position_buckets(len(input_ids), num_valid_tokens or len(input_ids), len(self.bias_tables[0]))
        )
        hidden_states = self.kernels.to_device(self.embed_tokens(input_ids).float())
        for block, bias_table in zip_longest(self.blocks, self.bias_tables):
            if bias_table is not None:
                bias = self.kernels.cast_to_device(bias_table.T)[:, bucket_indices][None].contiguous()
            hidden_states = block(hidden_states, bias)
        return self.final_norm(hidden_states)
