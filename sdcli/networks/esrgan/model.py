"""ESRGAN's network of residual-in-residual dense blocks (Wang et al., 2018, arXiv:1809.00219)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.nn.layers import Conv
from sdcli.nn.scope import Scope

NEGATIVE_SLOPE, RESIDUAL_SCALE = 0.2, 0.2


class ResidualDenseBlock:
    def __init__(self, scope: Scope) -> None:
        *self.growth_convs, self.conv_out = (Conv(scope / f"conv{index}") for index in range(1, 6))

    def __call__(self, x: Tensor) -> Tensor:
        features = x
        for conv in self.growth_convs:
            features = torch.cat([features, F.leaky_relu_(conv(features), NEGATIVE_SLOPE)], dim=-1)
        return x.add(self.conv_out(features), alpha=RESIDUAL_SCALE)


class RRDB:
    def __init__(self, scope: Scope) -> None:
        self.rdb1, self.rdb2, self.rdb3 = (ResidualDenseBlock(scope / f"rdb{index}") for index in (1, 2, 3))

    def __call__(self, x: Tensor) -> Tensor:
        return x.add(self.rdb3(self.rdb2(self.rdb1(x))), alpha=RESIDUAL_SCALE)


class Esrgan:
    def __init__(self, scope: Scope, config: EsrganConfig) -> None:
        self.kernels, self.config = scope.kernels, config
        self.conv_first = Conv(scope / "conv_first")
        self.blocks = [(scope / f"body.{index}").build_block(RRDB) for index in range(config.num_blocks)]
        self.conv_body = Conv(scope / "conv_body")
        upsampling_convs = [Conv(scope / f"conv_up{index + 1}", upsample=True) for index in range(config.num_upsamples)]
        self.upsampler_convs, self.conv_last = [*upsampling_convs, Conv(scope / "conv_hr")], Conv(scope / "conv_last")

    def __call__(self, pixels: Tensor) -> Tensor:
        """Upscale `pixels`, which are in [0, 1]. Height and width must be multiples of `config.unshuffle_factor`."""
        x = residual = self.conv_first(
            to_channels_last(F.pixel_unshuffle(to_channels_first(pixels), self.config.unshuffle_factor))
        )
        for block in self.blocks:
            x = block(x)
        x = self.conv_body(x, residual=residual)
        del residual
        for conv in self.upsampler_convs:
            x = F.leaky_relu_(conv(x), NEGATIVE_SLOPE)
        return self.conv_last(x)
