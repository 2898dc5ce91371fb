"""Configuration of Wan's video VAEs (arXiv:2503.20314), under the KL autoencoder's tensor names.

Wan 2.2's VAE takes patches of 2x2 pixels, has fewer channels in the encoder than in the decoder, preserves the channel
count when upsampling, and has a parameter-free shortcut around each level.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule
from sdcli.checkpoints.tensors import Settings
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.specs.network_config import Bands, ShapeEntries, Shapes, Workload

# Wan 2.2 groups its blocks by level. These rules map them to diffusers' names for a KL autoencoder.
GROUPED_BLOCK_RULES = (
    Rule(r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.", r".\1_blocks.\2.\1sampler.\3."),
    Rule(r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    Rule(r"\.down_blocks\.(\d+)\.resnets\.", r".down.\1.block."),
    Rule(r"\.down_blocks\.(\d+)\.downsampler\.", r".down.\1.downsample."),
    Rule(r"\.upsampler\.", ".upsamplers.0."),
)


@dataclass(frozen=True)
class WanVaeConfig(VaeConfig):
    block_pattern = "(?!)"  # its frame cache is larger than its weights, so it is not split across devices

    patch_size: int = 1

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        grouped_key_map = KeyMap(GROUPED_BLOCK_RULES)
        base_key_map = super().get_key_map([grouped_key_map.map_name(name).name for name in names])
        return KeyMap((*GROUPED_BLOCK_RULES, *base_key_map.rules), base_key_map.ignored)

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        config = super().infer_config(shapes, {key: value for key, value in settings.items() if key != "is_residual"})
        patch_size = math.isqrt(shapes["decoder.conv_out.bias"][0] // 3)
        return replace(config, patch_size=patch_size)

    @property
    def has_shortcuts(self) -> bool:
        return self.patch_size > 1

    @property
    def stride(self) -> int:
        return super().stride * self.patch_size

    @property
    def frame_stride(self) -> int:
        """The temporal compression ratio: video frames per latent frame, after the first."""
        return 1 << len(self.temporal_levels)

    def _get_upsampled_channels(self, level: int) -> int:
        return self.block_out_channels[level] if self.has_shortcuts else super()._get_upsampled_channels(level)

    def _list_conv_tensors(self, name: str, out_channels: int, in_channels: int) -> ShapeEntries:
        out_channels *= self.patch_size**2 if name == "decoder.conv_out" else 1
        return super()._list_conv_tensors(
            name, out_channels, in_channels * (self.patch_size**2 if name == "encoder.conv_in" else 1)
        )

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return bool(workload.encoded_sizes) or not name.startswith(("encoder.", "quant_conv."))

    def iter_band_options(self, workload: Workload) -> Iterator[Bands]:
        """Yield nothing: banded execution would need every frame of a coarser level at once."""
        return iter(())

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the decoder's peak activation count, which bounds the encoder's.

        Only the video and its latent grow with the number of frames.
        """
        num_frames = workload.latent_frames
        last_level, cache_count, transient_count = len(self.block_out_channels) - 1, 0, 0
        for level, level_channels in enumerate(self.block_out_channels):
            area = 4 ** (last_level - level)
            in_channels = self._get_upsampled_channels(level + 1) if level < last_level else level_channels
            # Each convolution caches its last two inputs, and a temporal upsampling has one pending frame.
            num_cached_convs = (
                2 * self.layers_per_block
                + 1
                + (level == 0)
                + 4 * (level == last_level)
                + (level in self.temporal_levels)
            )
            cache_count += (
                2
                * area
                * (in_channels + num_cached_convs * level_channels + in_channels * (level + 1 in self.temporal_levels))
            )
            transient_count = max(transient_count, area * (5 * in_channels + 4 * level_channels))
        video_count = (
            3 * self.stride**2 * (1 + (num_frames - 1) * self.frame_stride) + 2 * self.latent_channels * num_frames
        )
        # The last term is a convolution weight, which is rearranged on each call.
        return (
            workload.max_latent_pixels * (cache_count * (num_frames > 1) + transient_count + video_count)
            + 2 * 27 * self.block_out_channels[-1] ** 2
        )
