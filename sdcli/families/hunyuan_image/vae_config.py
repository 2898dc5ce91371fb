"""Configuration of HunyuanImage 3.0's VAE (arXiv:2509.23951), a video VAE that treats an image as several frames."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, make_fusion_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
)

NORM_NUM_GROUPS, KERNEL_SIZE = 32, (3, 3, 3)


@dataclass(frozen=True)
class HunyuanVaeConfig(NetworkConfig):
    title = "HunyuanImage-3 VAE"
    signature_patterns = (r"decoder\.up\.0\.upsample\.conv\.weight", r"decoder\.norm_out\.bias")
    block_pattern = "(?!)"

    latent_channels: int
    block_out_channels: tuple[int, ...]  # from the finest resolution to the coarsest
    frame_counts: tuple[int, ...]  # at each level
    layers_per_block: int  # in the encoder; the decoder has one more per level

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        return KeyMap(make_fusion_rules(r"attn_1\.{}\.", "qkv", "attn_1.qkv."))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        channels = [
            shapes[f"decoder.up.{up_index}.block.0.conv1.bias"][0]
            for up_index in list_layer_indices(shapes, "decoder.up")
        ]
        frame_counts = [1]
        for up_index, next_channels in enumerate(channels[1:]):
            frame_counts.append(
                frame_counts[-1] * (shapes[f"decoder.up.{up_index}.upsample.conv.bias"][0] // (4 * next_channels))
            )
        return cls(
            latent_channels=math.prod(shapes["decoder.conv_in.weight"]) // (channels[0] * math.prod(KERNEL_SIZE)),
            block_out_channels=tuple(reversed(channels)),
            frame_counts=tuple(reversed(frame_counts)),
            layers_per_block=len(list_layer_indices(shapes, "decoder.up.0.block")) - 1,
        )

    @property
    def stride(self) -> int:
        return 1 << (len(self.block_out_channels) - 1)

    def get_temporal_factor(self, level: int) -> int:
        """Return the number of frames at `level` per frame of the next coarser level."""
        return self.frame_counts[level] // self.frame_counts[level + 1]

    def iter_tensor_shapes(self) -> ShapeEntries:
        channels, last_level = self.block_out_channels, len(self.block_out_channels) - 1
        yield from iter_affine_shapes("encoder.conv_in", channels[0], 3, *KERNEL_SIZE)
        for level, num_channels in enumerate(channels):
            for block in range(self.layers_per_block):
                yield from _list_resnet_tensors(f"encoder.down.{level}.block.{block}", num_channels)
            if level < last_level:
                out_channels = channels[level + 1] // (4 * self.get_temporal_factor(level))
                yield from iter_affine_shapes(
                    f"encoder.down.{level}.downsample.conv", out_channels, num_channels, *KERNEL_SIZE
                )
        yield from _list_mid_block_tensors("encoder.mid", channels[last_level])
        yield from iter_affine_shapes("encoder.norm_out", channels[last_level])
        yield from iter_affine_shapes("encoder.conv_out", 2 * self.latent_channels, channels[last_level], *KERNEL_SIZE)

        yield from iter_affine_shapes("decoder.conv_in", channels[last_level], self.latent_channels, *KERNEL_SIZE)
        yield from _list_mid_block_tensors("decoder.mid", channels[last_level])
        for level in range(last_level, -1, -1):
            for block in range(self.layers_per_block + 1):
                yield from _list_resnet_tensors(f"decoder.up.{last_level - level}.block.{block}", channels[level])
            if level:
                out_channels = channels[level - 1] * 4 * self.get_temporal_factor(level - 1)
                yield from iter_affine_shapes(
                    f"decoder.up.{last_level - level}.upsample.conv", out_channels, channels[level], *KERNEL_SIZE
                )
        yield from iter_affine_shapes("decoder.norm_out", channels[0])
        yield from iter_affine_shapes("decoder.conv_out", 3, channels[0], *KERNEL_SIZE)

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return bool(workload.encoded_sizes) or not name.startswith("encoder.")

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak activation count: a block's input, hidden and three temporary frames, or the attention."""
        levels = enumerate(zip(self.block_out_channels, self.frame_counts, strict=True))
        peaks = (
            (self.stride >> level) ** 2 * num_channels * (2 * num_frames + 3)
            for level, (num_channels, num_frames) in levels
        )
        return workload.max_latent_pixels * (max(*peaks, 8 * self.block_out_channels[-1]) + 6 * self.stride**2)


def _list_resnet_tensors(name: str, num_channels: int) -> ShapeEntries:
    for index in "12":
        yield from iter_affine_shapes(f"{name}.norm{index}", num_channels)
        yield from iter_affine_shapes(f"{name}.conv{index}", num_channels, num_channels, *KERNEL_SIZE)


def _list_mid_block_tensors(name: str, num_channels: int) -> ShapeEntries:
    yield from _list_resnet_tensors(f"{name}.block_1", num_channels)
    yield from iter_affine_shapes(f"{name}.attn_1.norm", num_channels)
    yield from iter_affine_shapes(f"{name}.attn_1.qkv", 3 * num_channels, num_channels)
    yield from iter_affine_shapes(f"{name}.attn_1.proj_out", num_channels, num_channels)
    yield from _list_resnet_tensors(f"{name}.block_2", num_channels)
