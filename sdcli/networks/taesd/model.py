"""TAESD (github.com/madebyollin/taesd). Pixels are in [-1, 1]; latents are in the denoiser's normalized space."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sdcli.networks.autoencoder_kl.model import Layer, Sequential
from sdcli.networks.taesd.config import iter_layers
from sdcli.nn.layers import Conv, Linear
from sdcli.nn.scope import Scope


class Pool:
    def __init__(self, scope: Scope) -> None:
        self.kernels, self.norm = scope.kernels, (scope / "1").load_group_norm(4, 1e-5)
        self.up_proj, self.down_proj = Linear(scope / "0"), Linear(scope / "3")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.group_norm(self.up_proj(x), self.norm).relu_(), residual=x)


class Block:
    def __init__(self, scope: Scope) -> None:
        self.pool = Pool(scope / "pool") if "pool.0.weight" in scope else None
        self.conv1, self.conv2, self.conv3 = (Conv(scope / f"conv.{index}") for index in (0, 2, 4))

    def __call__(self, x: Tensor) -> Tensor:
        x = self.pool(x) if self.pool else x
        return self.conv3(self.conv2(self.conv1(x).relu_()).relu_(), residual=x).relu_()


def _build_layers(scope: Scope, submodule: str) -> Iterator[Layer]:
    for name, kind in iter_layers(submodule):
        if kind.endswith("block"):
            yield (scope / name).build_block(Block)
        else:
            yield Conv(scope / name, upsample=kind == "up", stride=2 if kind == "down" else 1)


def build_encoder(scope: Scope) -> Sequential:
    """Return the encoder, which outputs the latent itself instead of distribution parameters."""
    return Sequential([lambda pixels: (pixels + 1) / 2, *_build_layers(scope, "encoder")])


def build_decoder(scope: Scope) -> Sequential:
    conv_in, *layers = _build_layers(scope, "decoder")
    return Sequential(
        [lambda latent: 3 * torch.tanh(latent / 3), conv_in, torch.relu_, *layers, lambda x: x.mul_(2).sub_(1)]
    )
