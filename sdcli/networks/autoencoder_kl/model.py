"""The KL autoencoder (Rombach et al., 2022, arXiv:2112.10752). Pixels are in [-1, 1]; latents are unscaled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from sdcli.kernels.reference import GroupNorm
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.nn.bands import BandedRunner
from sdcli.nn.layers import Conv, Linear, RmsNorm, pad_image
from sdcli.nn.scope import Scope
from sdcli.specs.network_config import Bands

EPS = 1e-6
Layer = Callable[[Tensor], Tensor]


def build_norm(scope: Scope, num_groups: int) -> GroupNorm | RmsNorm:
    """Return a group norm, or Wan's per-pixel RMS norm if `num_groups` is 0."""
    return scope.load_group_norm(num_groups, EPS) if num_groups else RmsNorm(scope, 1e-24)


class ResnetBlock:
    def __init__(self, scope: Scope, num_groups: int) -> None:
        self.conv1 = Conv(scope / "conv1", build_norm(scope / "norm1", num_groups))
        self.conv2 = Conv(scope / "conv2", build_norm(scope / "norm2", num_groups))
        self.conv_shortcut = Linear(scope / "nin_shortcut") if "nin_shortcut.weight" in scope else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x), residual=self.conv_shortcut(x) if self.conv_shortcut else x)


class Attention:
    """Single-head self-attention over all pixels, with a residual connection."""

    def __init__(self, scope: Scope, num_groups: int) -> None:
        self.kernels, self.norm = scope.kernels, build_norm(scope / "norm", num_groups)
        self.qkv_proj, self.out_proj = Linear(scope / "qkv"), Linear(scope / "proj_out")

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(self._normalize_input(x)).flatten(1, 2).chunk(3, -1)
        return self.out_proj(self.kernels.attention(q, k, v, num_heads=1).reshape(x.shape), residual=x)

    def _normalize_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if isinstance(self.norm, RmsNorm) else self.kernels.group_norm(x, self.norm)


class Downsample:
    def __init__(self, scope: Scope) -> None:
        self.conv = Conv(scope / "conv", stride=2, padding=0)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(pad_image(x, self.conv.circular_padding, 0, 1))


class Sequential(list[Layer]):
    def __call__(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x


def build_mid_block(scope: Scope, num_groups: int) -> list[Layer]:
    first_scope, second_scope = scope / "block_1", scope / "block_2"
    return [
        first_scope.build_block(ResnetBlock, num_groups),
        Attention(scope / "attn_1", num_groups),
        second_scope.build_block(ResnetBlock, num_groups),
    ]


def build_resnet_blocks(scope: Scope, num_blocks: int, num_groups: int) -> list[Layer]:
    return [(scope / f"block.{index}").build_block(ResnetBlock, num_groups) for index in range(num_blocks)]


def build_decoder(root_scope: Scope, config: VaeConfig, bands: Bands | None = None) -> Sequential:
    """Return the decoder. With `bands`, the levels finer than `bands.level` run a few rows at a time."""
    scope, num_groups, last_level = root_scope / "decoder", config.norm_num_groups, len(config.block_out_channels) - 1
    layers = Sequential([Linear(root_scope / "post_quant_conv")] if config.has_quant_conv else [])
    layers += [Conv(scope / "conv_in"), *build_mid_block(scope / "mid", num_groups)]
    layers += build_resnet_blocks(scope / f"up.{last_level}", config.layers_per_block + 1, num_groups)

    def build_levels(scope: Scope, start_level: int, stop_level: int) -> Sequential:
        layers = Sequential()
        for level in range(start_level, stop_level, -1):
            layers.append(Conv(scope / f"up.{level}.upsample.conv", upsample=True))
            layers += build_resnet_blocks(scope / f"up.{level - 1}", config.layers_per_block + 1, num_groups)
        return (
            Sequential([*layers, Conv(scope / "conv_out", build_norm(scope / "norm_out", num_groups))])
            if stop_level == 0
            else layers
        )

    layers += build_levels(scope, last_level, bands.level if bands else 0)
    if bands:
        banded = BandedRunner(bands, scope.circular_padding[0])
        layers.append(
            partial(
                banded.run_layers, build_levels(replace(scope, make_norm_resolver=banded.register_norm), bands.level, 0)
            )
        )
    return layers


def build_encoder(root_scope: Scope, config: VaeConfig, bands: Bands | None = None) -> Sequential:
    """Return the encoder, whose output channels are the latent's mean followed by its log variance."""
    scope, num_groups, last_level = root_scope / "encoder", config.norm_num_groups, len(config.block_out_channels) - 1

    def build_levels(scope: Scope, start_level: int, stop_level: int) -> Sequential:
        layers = Sequential([Conv(scope / "conv_in")] if start_level == 0 else [])
        for level in range(start_level, stop_level):
            layers += build_resnet_blocks(scope / f"down.{level}", config.layers_per_block, num_groups)
            layers.append(Downsample(scope / f"down.{level}.downsample"))
        return layers

    layers = Sequential()
    if bands:
        banded = BandedRunner(bands, scope.circular_padding[0])
        banded_layers = build_levels(replace(scope, make_norm_resolver=banded.register_norm), 0, bands.level)
        layers.append(partial(banded.run_layers, banded_layers, scale_factor=1 << bands.level))
    layers += build_levels(scope, bands.level if bands else 0, last_level)
    layers += [
        *build_resnet_blocks(scope / f"down.{last_level}", config.layers_per_block, num_groups),
        *build_mid_block(scope / "mid", num_groups),
    ]
    layers.append(Conv(scope / "conv_out", build_norm(scope / "norm_out", num_groups)))
    return Sequential([*layers, Linear(root_scope / "quant_conv")]) if config.has_quant_conv else layers
