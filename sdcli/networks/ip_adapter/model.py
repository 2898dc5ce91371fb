"""IP-Adapter (Ye et al., 2023, arXiv:2308.06721), which runs once per generation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.ip_adapter.config import HEAD_DIM, IpAdapterConfig, list_attention_blocks
from sdcli.networks.unet.config import UNetConfig
from sdcli.nn.layers import LayerNorm, Linear
from sdcli.nn.scope import Scope


class ImageProjection:
    def __init__(self, scope: Scope, config: IpAdapterConfig) -> None:
        self.linear, self.norm, self.num_tokens = Linear(scope / "proj"), LayerNorm(scope / "norm"), config.num_tokens

    def __call__(self, embedding: Tensor) -> Tensor:
        return self.norm(self.linear(embedding).unflatten(-1, (self.num_tokens, -1)))


class ResamplerLayer:
    def __init__(self, scope: Scope) -> None:
        self.kernels = scope.kernels
        self.image_norm, self.norm1, self.norm2 = (LayerNorm(scope / name) for name in ("0.norm1", "0.norm2", "1.0"))
        self.q_proj, self.kv_proj, self.out_proj = (Linear(scope / f"0.to_{name}") for name in ("q", "kv", "out"))
        self.up_proj, self.down_proj = Linear(scope / "1.1"), Linear(scope / "1.3")

    def __call__(self, latents: Tensor, image_features: Tensor) -> Tensor:
        q = self.q_proj(normalized_latents := self.norm1(latents))
        k, v = self.kv_proj(torch.cat([self.image_norm(image_features), normalized_latents], dim=1)).chunk(2, dim=-1)
        latents = self.out_proj(self.kernels.attention(q, k, v, q.shape[-1] // HEAD_DIM), residual=latents)
        return self.down_proj(F.gelu(self.up_proj(self.norm2(latents))), residual=latents)


class Resampler:
    """A Perceiver resampler: learned queries attend to the image features and to each other."""

    def __init__(self, scope: Scope, config: IpAdapterConfig) -> None:
        assert config.resampler
        self.kernels, self.latents, self.num_tokens = scope.kernels, scope.make_row_lookup("latents"), config.num_tokens
        self.proj_in = Linear(scope / "proj_in")
        self.layers = [ResamplerLayer(scope / f"layers.{index}") for index in range(config.resampler.num_layers)]
        self.proj_out, self.norm = Linear(scope / "proj_out"), LayerNorm(scope / "norm_out")

    def __call__(self, hidden_states: Tensor) -> Tensor:
        image_features = self.proj_in(hidden_states)
        latents = self.kernels.cast_to_device(self.latents(torch.arange(self.num_tokens))).expand(
            len(hidden_states), -1, -1
        )
        for layer in self.layers:
            latents = layer(latents, image_features)
        return self.norm(self.proj_out(latents))


class IpAdapter:
    def __init__(self, scope: Scope, config: IpAdapterConfig, unet: UNetConfig) -> None:
        self.image_proj = (ImageProjection if config.uses_pooled_embedding else Resampler)(scope / "image_proj", config)
        names = zip(list_attention_blocks(unet), config.output_layer_names, strict=True)
        self.kv_projections = {block: Linear(scope / name) for block, name in names}

    def __call__(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Return `Context.ip_adapter_kv` for `embeddings`, the vision encoder's output for each guidance branch."""
        tokens = self.image_proj(embeddings)
        return {block: layer(tokens) for block, layer in self.kv_projections.items()}
