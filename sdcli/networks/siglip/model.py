"""SigLIP 2's vision encoder (Tschannen et al., 2025, arXiv:2502.14786), followed by an MLP projector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.clip.model import EncoderLayerBase
from sdcli.networks.siglip.config import SiglipConfig
from sdcli.nn.layers import LayerNorm, Linear
from sdcli.nn.scope import Scope


def apply_layer_norm(hidden_states: Tensor, norm: LayerNorm, config: SiglipConfig) -> Tensor:
    return norm.kernels.layer_norm(hidden_states, norm.weight, norm.bias, config.eps)


class EncoderLayer(EncoderLayerBase):
    def __init__(self, scope: Scope, config: SiglipConfig) -> None:
        super().__init__(scope)
        self.config = config

    def __call__(self, hidden_states: Tensor, num_valid_tokens: int) -> Tensor:
        q, k, v = self.qkv_proj(apply_layer_norm(hidden_states, self.norm1, self.config))[None].chunk(3, dim=-1)
        hidden_states = self.out_proj(
            self.kernels.attention(q, k[:, :num_valid_tokens], v[:, :num_valid_tokens], self.config.num_heads)[0],
            residual=hidden_states,
        )
        return self.down_proj(
            self.kernels.apply_activation(
                self.up_proj(apply_layer_norm(hidden_states, self.norm2, self.config)), gated=False
            ),
            residual=hidden_states,
        )


class SiglipVisionModel:
    def __init__(self, scope: Scope, config: SiglipConfig) -> None:
        self.kernels = scope.kernels
        self.config = config
        self.patch_embedding = Linear(scope / "embeddings.patch_embedding")
        position_table = (scope / "embeddings.position_embedding").make_row_lookup()(torch.arange(config.grid_size**2))
        self.position_embedding = to_channels_first(position_table.view(1, config.grid_size, config.grid_size, -1))
        self.layers = [
            (scope / f"encoder.layers.{index}").build_block(EncoderLayer, config) for index in range(config.num_layers)
        ]
        self.post_norm = LayerNorm(scope / "post_layernorm")
        self.projector_fc1, self.projector_fc2 = (Linear(scope / f"vision_aligner.layers.{index}") for index in (0, 2))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Encode `pixels`, [height, width, 3] in [-1, 1] on the host. The result includes the padding tokens."""
        config, kernels = self.config, self.kernels
        patches = (
            pixels.unflatten(1, (-1, config.patch_size))
            .unflatten(0, (-1, config.patch_size))
            .transpose(1, 2)
            .flatten(2)
        )
        positions = to_channels_last(
            F.interpolate(self.position_embedding, patches.shape[:2], mode="bilinear", antialias=True)
        )
        patches, positions = patches.flatten(0, 1), positions.flatten(0, 2)
        padding = config.num_tokens - len(patches)
        positions = torch.cat([positions, positions[:1].expand(padding, -1)])
        hidden_states = self.patch_embedding(
            kernels.cast_to_device(F.pad(patches, (0, 0, 0, padding))), residual=kernels.cast_to_device(positions)
        )
        for layer in self.layers:
            hidden_states = layer(hidden_states, len(patches))
        return self.projector_fc2(F.gelu(self.projector_fc1(apply_layer_norm(hidden_states, self.post_norm, config))))
