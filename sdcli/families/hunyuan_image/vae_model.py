"""HunyuanImage 3.0's VAE (arXiv:2509.23951). Pixels are in [-1, 1]; latents are unscaled.

Activations are lists of frames, each [1, H, W, C]. A layer empties its input list, so that each frame is freed as soon
as it has been used.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sdcli.families.hunyuan_image.vae_config import NORM_NUM_GROUPS, HunyuanVaeConfig
from sdcli.kernels.reference import AffineParameters
from sdcli.kernels.weight import Weight
from sdcli.networks.autoencoder_kl.model import EPS, Attention
from sdcli.nn.scope import Scope

Frames = list[Tensor]
Layer = Callable[[Frames], Frames]


class Conv3d:
    """A 3x3x3 convolution, computed as one 3x3 convolution per temporal offset. Its input norm spans all frames."""

    def __init__(self, scope: Scope, norm_scope: Scope | None = None) -> None:
        self.kernels, self.norm = (
            scope.kernels,
            norm_scope.load_group_norm(NORM_NUM_GROUPS, EPS) if norm_scope else None,
        )
        weight, bias = scope.load_affine()

        def slice_kernel(offset: int) -> AffineParameters:
            weight_slice = Weight(
                torch.Size((*weight.shape[:2], 3, 3)),
                lambda: weight.fetch_without_upcast(self.kernels.dtype)[:, :, offset],
            )
            return AffineParameters(weight_slice, bias if offset == 1 else None)

        self.temporal_slices = [slice_kernel(offset) for offset in range(3)]

    def __call__(self, frames: Frames, residuals: Frames | None = None) -> Frames:
        kernels, num_frames = self.kernels, len(frames)
        norm = self.norm and kernels.fold_group_norm(
            self.norm, [moments for frame in frames for moments in kernels.compute_moments(frame)]
        )
        outputs = {output_index: residuals.pop(0) for output_index in range(num_frames)} if residuals else {}
        for input_index in range(num_frames):
            kernels.prepare_allocation(frames[0].nbytes)
            frame = kernels.prepare_conv_input(frames.pop(0), norm, upsample=False)
            for output_index in range(max(input_index - 1, 0), min(input_index + 2, num_frames)):
                outputs[output_index] = kernels.conv2d(
                    frame, self.temporal_slices[input_index - output_index + 1], residual=outputs.get(output_index)
                )
            del frame
        return [outputs[output_index] for output_index in range(num_frames)]


class ResnetBlock:
    def __init__(self, scope: Scope) -> None:
        self.conv1, self.conv2 = (Conv3d(scope / f"conv{index}", scope / f"norm{index}") for index in "12")

    def __call__(self, frames: Frames) -> Frames:
        return self.conv2(self.conv1(list(frames)), residuals=frames)


def average_channels(x: Tensor, out_channels: int) -> Tensor:
    return x.unflatten(-1, (out_channels, -1)).mean(-1)


def repeat_channels(x: Tensor, out_channels: int) -> Tensor:
    return x[..., None].expand(*x.shape, out_channels // x.shape[-1]).flatten(-2)


class Downsample:
    """Folds adjacent frames, rows and columns into the channels."""

    def __init__(self, scope: Scope, temporal_factor: int) -> None:
        self.conv, self.temporal_factor = Conv3d(scope / "conv"), temporal_factor

    def fold_into_channels(self, frames: Frames) -> Tensor:
        patches = (
            torch.cat([frames.pop(0) for _ in range(self.temporal_factor)]).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        )
        return patches.permute(1, 3, 0, 2, 4, 5).flatten(2)[None]

    def __call__(self, frames: Frames) -> Frames:
        convolved, outputs = self.conv(list(frames)), []
        while frames:
            frame = self.fold_into_channels(convolved)
            outputs.append(frame.add_(average_channels(self.fold_into_channels(frames), frame.shape[-1])))
        return outputs


class Upsample:
    """Unfolds the channels into adjacent frames, rows and columns."""

    def __init__(self, scope: Scope, temporal_factor: int, out_channels: int) -> None:
        self.conv, self.temporal_factor, self.out_channels = Conv3d(scope / "conv"), temporal_factor, out_channels

    def __call__(self, frames: Frames) -> Frames:
        convolved = self.conv(
            frames, residuals=[repeat_channels(x, 4 * self.temporal_factor * self.out_channels) for x in frames]
        )
        outputs = []
        while convolved:
            patches = convolved.pop(0).unflatten(-1, (self.temporal_factor, 2, 2, -1))
            outputs += [frame.transpose(2, 3).flatten(3, 4).flatten(1, 2) for frame in patches.unbind(3)]
        return outputs


def build_mid_block(scope: Scope) -> list[Layer]:
    attention = Attention(scope / "attn_1", NORM_NUM_GROUPS)
    return [ResnetBlock(scope / "block_1"), lambda frames: [attention(frames.pop())], ResnetBlock(scope / "block_2")]


def build_resnet_blocks(scope: Scope, num_blocks: int) -> list[Layer]:
    return [ResnetBlock(scope / f"block.{index}") for index in range(num_blocks)]


def run_layers(layers: list[Layer], frames: Frames) -> Frames:
    for layer in layers:
        frames = layer(frames)
    return frames


def build_decoder(root_scope: Scope, config: HunyuanVaeConfig) -> Callable[[Tensor], Tensor]:
    scope, last_level = root_scope / "decoder", len(config.block_out_channels) - 1
    conv_in, layers = Conv3d(scope / "conv_in"), build_mid_block(scope / "mid")
    for level in range(last_level, -1, -1):
        layers += build_resnet_blocks(level_scope := scope / f"up.{last_level - level}", config.layers_per_block + 1)
        if level:
            layers.append(
                Upsample(
                    level_scope / "upsample",
                    config.get_temporal_factor(level - 1),
                    config.block_out_channels[level - 1],
                )
            )
    layers.append(Conv3d(scope / "conv_out", scope / "norm_out"))
    return lambda latent: run_layers(
        layers, conv_in([latent], residuals=[repeat_channels(latent, config.block_out_channels[last_level])])
    )[-1]


def build_encoder(root_scope: Scope, config: HunyuanVaeConfig) -> Callable[[Tensor], Tensor]:
    """Return the encoder, whose output channels are the latent's mean followed by its log variance."""
    scope = root_scope / "encoder"
    layers: list[Layer] = [Conv3d(scope / "conv_in")]
    for level in range(len(config.block_out_channels)):
        layers += build_resnet_blocks(level_scope := scope / f"down.{level}", config.layers_per_block)
        if level < len(config.block_out_channels) - 1:
            layers.append(Downsample(level_scope / "downsample", config.get_temporal_factor(level)))
    layers += build_mid_block(scope / "mid")
    conv_out = Conv3d(scope / "conv_out", scope / "norm_out")

    def encode_pixels(pixels: Tensor) -> Tensor:
        [x] = run_layers(layers, [pixels] * config.frame_counts[0])
        return conv_out([x], residuals=[average_channels(x, 2 * config.latent_channels)])[0]

    return encode_pixels
