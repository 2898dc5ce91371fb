"""The CLIP text encoder (Radford et al., 2021, arXiv:2103.00020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.clip.config import ClipConfig
from sdcli.nn.layers import LayerNorm, Linear
from sdcli.nn.scope import Scope


class EncoderLayerBase:
    """The sublayers of a pre-norm transformer layer, shared with SigLIP."""

    def __init__(self, scope: Scope) -> None:
        self.kernels = scope.kernels
        self.norm1, self.norm2 = LayerNorm(scope / "layer_norm1"), LayerNorm(scope / "layer_norm2")
        self.qkv_proj, self.out_proj = Linear(scope / "self_attn.qkv_proj"), Linear(scope / "self_attn.out_proj")
        self.up_proj, self.down_proj = Linear(scope / "mlp.fc1"), Linear(scope / "mlp.fc2")


class EncoderLayer(EncoderLayerBase):
    causal = True

    def __init__(self, scope: Scope, config: ClipConfig) -> None:
        super().__init__(scope)
        self.config = config

    def __call__(self, hidden_states: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(self.norm1(hidden_states)).chunk(3, dim=-1)
        hidden_states = self.out_proj(
            self.kernels.attention(q, k, v, self.config.num_heads, causal=self.causal), residual=hidden_states
        )
        intermediate = self.up_proj(self.norm2(hidden_states))
        return self.down_proj(
            intermediate * torch.sigmoid(1.702 * intermediate) if self.config.quick_gelu else F.gelu(intermediate),
            residual=hidden_states,
        )


class ClipTextModel:
    """Loads only the first `num_layers` layers. `with_projection` also loads the pooled output's projection."""

    def __init__(self, scope: Scope, config: ClipConfig, num_layers: int, with_projection: bool = False) -> None:
        self.kernels = scope.kernels
        self.token_embedding = (scope / "embeddings.token_embedding").make_row_lookup()
        self.position_embedding = (scope / "embeddings.position_embedding").make_row_lookup()
        self.layers = [
            (scope / f"encoder.layers.{index}").build_block(EncoderLayer, config) for index in range(num_layers)
        ]
        self.final_norm = LayerNorm(scope / "final_layer_norm")
        self.text_projection = Linear(scope / "text_projection") if with_projection else None

    def __call__(
        self, input_ids: Tensor, num_layers: int | None = None, learned_embeddings: Tensor | None = None
    ) -> Tensor:
        """Return the hidden states after `num_layers` layers, without the final norm.

        Negative `input_ids` select rows of `learned_embeddings` (textual inversion): -1 is row 0, -2 is row 1.
        """
        token_embeddings = self.token_embedding(input_ids.clamp(min=0))
        if learned_embeddings is not None:
            token_embeddings[input_ids < 0] = learned_embeddings[~input_ids[input_ids < 0]]
        hidden_states = self.kernels.cast_to_device(
            token_embeddings + self.position_embedding(torch.arange(input_ids.shape[1]))
        )
        for layer in self.layers[:num_layers]:
            hidden_states = layer(hidden_states)
        return hidden_states

    def compute_pooled_output(self, input_states: Tensor, start_layer: int, eos_index: int) -> Tensor:
        """Run `input_states` from `start_layer` to the last layer, and return the final state at `eos_index`.

        Attention is causal, so the tokens after `eos_index` are dropped.
        """
        hidden_states = input_states[None, : eos_index + 1]
        for layer in self.layers[start_layer:]:
            hidden_states = layer(hidden_states)
        pooled_output = self.final_norm(hidden_states[0, eos_index])
        return self.text_projection(pooled_output) if self.text_projection else pooled_output
