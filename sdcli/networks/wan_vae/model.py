"""Wan's causal video VAEs (arXiv:2503.20314), run one frame at a time. Videos and latents are [frames, H, W, C].

No frame depends on a later one, so each layer caches only its last two input frames.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.kernels.weight import Weight
from sdcli.networks.autoencoder_kl.model import Attention, Downsample, build_norm
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.nn.layers import Conv, Linear, RmsNorm
from sdcli.nn.scope import Scope

TEMPORAL_KERNEL_SIZE = 3  # in frames
FrameCache = dict[object, list[Tensor]]  # each layer's previous input frames, for one video
CausalLayer = Callable[[Tensor, FrameCache], Tensor]  # maps one frame to zero, one or two frames


def wrap_spatial_layer(layer: Callable[[Tensor], Tensor]) -> CausalLayer:
    """Adapt a `layer` that needs no previous frames to the `CausalLayer` signature."""
    return lambda x, cache: layer(x)


def stack_frames(frames: Sequence[Tensor]) -> Tensor:
    """Stack `frames` along the channels, in the order of a weight whose input and time axes are flattened."""
    return torch.stack(list(frames), dim=-1).flatten(-2)


class CausalConv:
    """A 3x3x3 convolution, computed as a 3x3 convolution of stacked frames. Zero padding frames are omitted."""

    def __init__(self, scope: Scope, norm_scope: Scope | None = None) -> None:
        self.kernels, self.parameters = scope.kernels, scope.load_affine()
        self.norm = cast(RmsNorm, build_norm(norm_scope, 0)) if norm_scope else None

    def __call__(self, x: Tensor, cache: FrameCache, add: Tensor | None = None) -> Tensor:
        self.kernels.prepare_allocation(TEMPORAL_KERNEL_SIZE * x.nbytes)
        frames = [*cache.get(self, ()), F.silu(self.norm(x), inplace=True) if self.norm else x]
        num_frames, full_weight, dtype = len(frames), self.parameters.weight, self.kernels.dtype
        x, cache[self] = stack_frames(frames), frames[1 - TEMPORAL_KERNEL_SIZE :]
        del frames
        shape = torch.Size((full_weight.shape[0], x.shape[-1], 3, 3))
        weight = Weight(shape, lambda: full_weight.fetch_without_upcast(dtype)[:, :, -num_frames:].reshape(shape))
        return self.kernels.conv2d(x, self.parameters._replace(weight=weight), residual=add)


class ResnetBlock:
    def __init__(self, scope: Scope) -> None:
        self.conv1, self.conv2 = (CausalConv(scope / f"conv{index}", scope / f"norm{index}") for index in (1, 2))
        self.conv_shortcut = Linear(scope / "nin_shortcut") if "nin_shortcut.weight" in scope else None

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        hidden_states = self.conv1(x, cache)
        return self.conv2(hidden_states, cache, add=self.conv_shortcut(x) if self.conv_shortcut else x)


class ResampleBlock:
    """The blocks of one resolution and the resampling to the next. The first frame skips temporal resampling."""

    def __init__(self, scope: Scope, num_blocks: int, direction: str, has_shortcut: bool) -> None:
        self.blocks = [ResnetBlock(scope / f"block.{index}") for index in range(num_blocks)]
        resample_scope = scope / f"{direction}sample"
        self.time_conv = Linear(resample_scope / "time_conv") if "time_conv.weight" in resample_scope else None
        self.spatial_resample: Callable[[Tensor], Tensor] | None = None
        if "conv.weight" in resample_scope:
            self.spatial_resample = (
                Conv(resample_scope / "conv", upsample=True) if direction == "up" else Downsample(resample_scope)
            )
        self.has_shortcut = has_shortcut

    def run_blocks(self, x: Tensor, cache: FrameCache) -> Tensor:
        for block in self.blocks:
            x = block(x, cache)
        return x


class UpBlock(ResampleBlock):
    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        y = self.run_blocks(x, cache)
        if not self.spatial_resample:
            return y
        if self.time_conv and self in cache:
            frames = [*cache[self], y]
            y, cache[self] = torch.cat(self.time_conv(stack_frames(frames)).chunk(2, dim=-1)), frames[1:]
            del frames
        elif self.time_conv:
            cache[self] = [y.new_zeros(()).expand_as(y)] * (TEMPORAL_KERNEL_SIZE - 1)
        y = self.spatial_resample(y)
        if self.has_shortcut:  # repeat the input channels and distribute them over the new frames, rows and columns
            temporal_factor, (_, height, width, channels) = 2 if self.time_conv else 1, x.shape
            copies = x[0, ..., None].expand(-1, -1, -1, y.shape[-1] * temporal_factor * 4 // channels)
            shortcut = copies.reshape(height, width, -1, temporal_factor, 2, 2).permute(3, 0, 4, 1, 5, 2)
            y.view(len(y), height, 2, width, 2, -1).add_(shortcut[-len(y) :])
        return y


class DownBlock(ResampleBlock):
    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        y, input_frames = self.run_blocks(x, cache), [x]
        y = self.spatial_resample(y) if self.spatial_resample else y
        if self.time_conv:
            frames = [*cache.get(self, ()), y]
            cache[self] = frames[-1:] if len(frames) == TEMPORAL_KERNEL_SIZE else frames
            if len(frames) == TEMPORAL_KERNEL_SIZE - 1:
                cache[self, "input"] = input_frames * self.has_shortcut
                return y[:0]
            y = self.time_conv(stack_frames(frames)) if len(frames) == TEMPORAL_KERNEL_SIZE else y
            input_frames = [*cache.pop((self, "input"), [x.new_zeros(()).expand_as(x)]), x]
        if not self.has_shortcut:
            return y
        # The shortcut averages consecutive groups of the input values that each output pixel replaces.
        _, height, width, channels = y.shape
        patches = torch.cat(input_frames).view(len(input_frames), height, x.shape[1] // height, width, -1, x.shape[-1])
        return y + patches.permute(1, 3, 5, 0, 2, 4).reshape(1, height, width, channels, -1).mean(-1)


@dataclass(frozen=True)
class CausalSequential:
    layers: Sequence[CausalLayer]
    count_output_frames: Callable[[int], int]  # given the input frame count

    def __call__(self, video: Tensor) -> Tensor:
        cache: FrameCache = {}
        output_frames = (output_frame for frame in video.split(1) for output_frame in self._run_layers(frame, 0, cache))
        first_frame = next(output_frames)
        output = first_frame.new_empty(self.count_output_frames(len(video)), *first_frame.shape[1:])
        output[:1] = first_frame
        for index, output_frame in enumerate(output_frames, start=1):
            output[index] = output_frame[0]
        return output

    def _run_layers(self, x: Tensor, start_index: int, cache: FrameCache) -> Iterator[Tensor]:
        """Yield the output frames that result from passing frame `x` through the layers from `start_index`."""
        for layer_index in range(start_index, len(self.layers)):
            x = self.layers[layer_index](x, cache)
            if len(x) != 1:
                for frame in x:
                    yield from self._run_layers(frame[None], layer_index + 1, cache)
                return
        yield x


def build_mid_block(scope: Scope) -> list[CausalLayer]:
    return [
        ResnetBlock(scope / "block_1"),
        wrap_spatial_layer(Attention(scope / "attn_1", 0)),
        ResnetBlock(scope / "block_2"),
    ]


def patchify_frames(x: Tensor, patch_size: int) -> Tensor:
    """Fold patches into the channels, ordered by color, then column, then row."""
    return x.unflatten(2, (-1, patch_size)).unflatten(1, (-1, patch_size)).permute(0, 1, 3, 5, 4, 2).flatten(3)


def unpatchify_frames(x: Tensor, patch_size: int) -> Tensor:
    return x.unflatten(3, (-1, patch_size, patch_size)).permute(0, 1, 5, 2, 4, 3).flatten(3, 4).flatten(1, 2)


def build_decoder(root_scope: Scope, config: WanVaeConfig) -> CausalSequential:
    scope, levels = root_scope / "decoder", reversed(range(len(config.block_out_channels)))
    layers: list[CausalLayer] = [
        wrap_spatial_layer(Linear(root_scope / "post_quant_conv")),
        CausalConv(scope / "conv_in"),
        *build_mid_block(scope / "mid"),
        *(UpBlock(scope / f"up.{level}", config.layers_per_block + 1, "up", config.has_shortcuts) for level in levels),
        CausalConv(scope / "conv_out", scope / "norm_out"),
        wrap_spatial_layer(partial(unpatchify_frames, patch_size=config.patch_size)),
    ]
    return CausalSequential(layers, lambda num_frames: 1 + (num_frames - 1) * config.frame_stride)


def build_encoder(root_scope: Scope, config: WanVaeConfig) -> CausalSequential:
    """Return the encoder, whose output channels are the latent's mean followed by its log variance."""
    scope, levels = root_scope / "encoder", range(len(config.block_out_channels))
    layers: list[CausalLayer] = [
        wrap_spatial_layer(partial(patchify_frames, patch_size=config.patch_size)),
        CausalConv(scope / "conv_in"),
        *(
            DownBlock(scope / f"down.{level}", config.layers_per_block, "down", config.has_shortcuts)
            for level in levels
        ),
        *build_mid_block(scope / "mid"),
        CausalConv(scope / "conv_out", scope / "norm_out"),
        wrap_spatial_layer(Linear(root_scope / "quant_conv")),
    ]
    return CausalSequential(layers, lambda num_frames: 1 + (num_frames - 1) // config.frame_stride)
