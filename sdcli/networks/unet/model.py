"""The UNet of SD 1.x and 2.x (Rombach et al., 2022, arXiv:2112.10752) and SDXL (arXiv:2307.01952).

The guidance branches run as one batch. The input is a single latent, which is broadcast to the batch size at the first
layer that depends on the prompt, so the layers before it run once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.unet.config import LayerConfig, UNetConfig
from sdcli.nn.layers import Conv, LayerNorm, Linear, MlpEmbedder, get_sinusoidal_embedding
from sdcli.nn.scope import Scope


@dataclass
class Context:
    """The conditioning that is constant across the sampling steps of one generation."""

    text: Sequence[Tensor]  # batches of [branches, tokens, cross_attention_dim], split where prompt lengths differ
    vector: Tensor | None = None  # [branches, vector_dim]
    kv_cache: dict["TransformerBlock", list[Tensor]] = field(default_factory=dict)
    # IP-Adapter keys and values by transformer block name: [branches, tokens, 2 * channels].
    ip_adapter_kv: Mapping[str, Tensor] = field(default_factory=dict)
    ip_adapter_scale: float = 1


class ResnetBlock:
    def __init__(self, scope: Scope, num_groups: int) -> None:
        self.conv1 = Conv(scope / "in_layers.2", (scope / "in_layers.0").load_group_norm(num_groups, 1e-5))
        self.time_emb_proj = Linear(scope / "emb_layers.1")
        self.conv2 = Conv(scope / "out_layers.3", (scope / "out_layers.0").load_group_norm(num_groups, 1e-5))
        self.conv_shortcut = Linear(scope / "skip_connection") if "skip_connection.weight" in scope else None

    def __call__(self, x: Tensor, time_embedding: Tensor, context: Context) -> Tensor:
        hidden_states = self.conv1(x, residual=self.time_emb_proj(time_embedding)[:, None, None])
        return self.conv2(hidden_states, residual=self.conv_shortcut(x) if self.conv_shortcut else x)


class TransformerBlock:
    def __init__(self, scope: Scope, num_heads: int) -> None:
        self.kernels, self.num_heads, self.name = scope.kernels, num_heads, scope.prefix.removesuffix(".")
        self.norm1, self.norm2, self.norm3 = (LayerNorm(scope / f"norm{index}") for index in (1, 2, 3))
        self.self_qkv, self.self_out = Linear(scope / "attn1.to_qkv"), Linear(scope / "attn1.to_out.0")
        self.cross_q, self.cross_kv = Linear(scope / "attn2.to_q"), Linear(scope / "attn2.to_kv")
        self.cross_out = Linear(scope / "attn2.to_out.0")
        self.up_proj, self.down_proj = (scope / "ff.net.0.proj").load_affine(), (scope / "ff.net.2").load_affine()

    def __call__(self, hidden_states: Tensor, context: Context) -> Tensor:
        hidden_states = self.self_out(self.compute_self_attention(self.norm1(hidden_states)), residual=hidden_states)
        hidden_states = self.cross_out(
            self.compute_cross_attention(self.norm2(hidden_states), context), residual=hidden_states
        )
        return self.kernels.apply_geglu_feed_forward(
            self.norm3(hidden_states), self.up_proj, self.down_proj, residual=hidden_states
        )

    def compute_self_attention(self, hidden_states: Tensor) -> Tensor:
        q, k, v = self.self_qkv(hidden_states).chunk(3, dim=-1)
        return self.kernels.attention(q, k, v, self.num_heads)

    def compute_cross_attention(self, hidden_states: Tensor, context: Context) -> Tensor:
        if self not in context.kv_cache:
            context.kv_cache[self] = [self.cross_kv(self.kernels.to_device(text)) for text in context.text]
        batch_sizes = [len(text) for text in context.text]
        queries = self.cross_q(hidden_states).expand(sum(batch_sizes), -1, -1)
        batch_outputs = list(map(self.compute_attention, queries.split(batch_sizes), context.kv_cache[self]))
        output = batch_outputs[0] if len(batch_outputs) == 1 else torch.cat(batch_outputs)
        if self.name in context.ip_adapter_kv:
            output.add_(
                self.compute_attention(queries, self.kernels.to_device(context.ip_adapter_kv[self.name])),
                alpha=context.ip_adapter_scale,
            )
        return output

    def compute_attention(self, q: Tensor, kv: Tensor) -> Tensor:
        k, v = kv.chunk(2, dim=-1)
        return self.kernels.attention(q, k, v, self.num_heads)


class SpatialTransformer:
    def __init__(self, scope: Scope, layer: LayerConfig, num_groups: int) -> None:
        self.kernels, self.norm = scope.kernels, (scope / "norm").load_group_norm(num_groups, 1e-6)
        self.proj_in, self.proj_out = Linear(scope / "proj_in"), Linear(scope / "proj_out")
        self.blocks = [
            (scope / f"transformer_blocks.{index}").build_block(TransformerBlock, layer.num_heads)
            for index in range(layer.num_layers)
        ]

    def __call__(self, x: Tensor, time_embedding: Tensor, context: Context) -> Tensor:
        tokens = self.proj_in(self.kernels.group_norm(x, self.norm)).flatten(1, 2)
        for block in self.blocks:
            tokens = block(tokens, context)
        return self.proj_out(tokens.unflatten(1, x.shape[1:3]), residual=x)


class Resample:
    def __init__(self, scope: Scope, upsample: bool) -> None:
        self.conv = Conv(scope / "conv", upsample=True) if upsample else Conv(scope / "op", stride=2)

    def __call__(self, x: Tensor, time_embedding: Tensor, context: Context) -> Tensor:
        return self.conv(x)


def build_layer(scope: Scope, layer: LayerConfig, num_groups: int) -> Callable[[Tensor, Tensor, Context], Tensor]:
    if layer.kind == "residual":
        return (scope / layer.name).build_block(ResnetBlock, num_groups)
    if layer.kind == "transformer":
        return SpatialTransformer(scope / layer.name, layer, num_groups)
    return Resample(scope / layer.name, upsample=layer.kind == "up")


class UNetEncoder:
    """The down blocks and the mid block, which a ControlNet also has."""

    def __init__(self, scope: Scope, config: UNetConfig) -> None:
        self.model_channels = config.model_channels
        self.time_in = MlpEmbedder(scope / "time_embed", ("0", "2"))
        self.add_embedding = MlpEmbedder(scope / "label_emb.0", ("0", "2")) if config.vector_dim else None
        self.conv_in = Conv(scope / "input_blocks.0.0")
        blocks = (*config.down_blocks, config.mid_block)
        self.down_blocks = [[build_layer(scope, layer, config.norm_num_groups) for layer in block] for block in blocks]

    def encode_timestep(self, timestep: Tensor) -> Tensor:
        """Return the sinusoidal embedding of `timestep`, on the host: the `time_embedding` argument of a call."""
        return get_sinusoidal_embedding(timestep, self.model_channels)

    def embed_time(self, time_embedding: Tensor, context: Context) -> Tensor:
        time_embedding = self.time_in(time_embedding)
        return F.silu(
            time_embedding + self.add_embedding(context.vector)
            if self.add_embedding and context.vector is not None
            else time_embedding
        )

    def run_down_blocks(self, x: Tensor, time_embedding: Tensor, context: Context) -> list[Tensor]:
        """Return `x`, followed by the output of each down block and of the mid block."""
        block_outputs = [x]
        for block in self.down_blocks:
            for layer in block:
                x = layer(x, time_embedding, context)
            block_outputs.append(x)
        return block_outputs


class UNet(UNetEncoder):
    def __init__(self, scope: Scope, config: UNetConfig) -> None:
        super().__init__(scope, config)
        layers = (layer for block in config.up_blocks for layer in block)
        self.up_layers = [
            (build_layer(scope, layer, config.norm_num_groups), layer.kind == "residual") for layer in layers
        ]
        self.conv_out = Conv(scope / "out.2", (scope / "out.0").load_group_norm(config.norm_num_groups, 1e-5))

    def __call__(self, x: Tensor, time_embedding: Tensor, context: Context, residuals: Sequence[Tensor] = ()) -> Tensor:
        """Return the prediction for each branch. ControlNet `residuals` are added to the skips and the mid block."""
        time_embedding = self.embed_time(time_embedding, context)
        skips = self.run_down_blocks(self.conv_in(x), time_embedding, context)
        for index, residual in enumerate(residuals):
            skips[index] = skips[index] + residual
        x = skips.pop()
        for layer, takes_skip in self.up_layers:
            if takes_skip:
                x = torch.cat([x, skips.pop().expand(len(x), -1, -1, -1)], dim=-1)
            x = layer(x, time_embedding, context)
        return self.conv_out(x)
