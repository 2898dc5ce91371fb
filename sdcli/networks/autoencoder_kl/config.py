"""Configuration of the KL autoencoder (Rombach et al., 2022, arXiv:2112.10752), under its original tensor names.

Wan's VAE, which Qwen-Image uses, has the same structure, except that its convolutions also span time, its norms are
per-pixel RMS norms, and its upsampling halves the channel count. Level 0 is the image resolution.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules, make_rename_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import (
    MIN_FUSED_CHANNELS,
    Bands,
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
    require_divisor,
    require_settings,
)

SUPPORTED_SETTINGS = {"act_fn": ("silu",), "is_residual": (False,), "batch_norm_eps": (1e-4,)}
WAN_NAMES = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "nin_shortcut",
    "middle.0": "mid.block_1",
    "middle.1": "mid.attn_1",
    "middle.2": "mid.block_2",
    "head.0": "norm_out",
    "head.2": "conv_out",
    "resample.1": "conv",
    "to_qkv": "qkv",
    "proj": "proj_out",
}
WAN_RULES = (
    *make_rename_rules({"conv1": "quant_conv", "conv2": "post_quant_conv"}, "^"),
    Rule(r"^(..coder)\.conv1\.", r"\1.conv_in."),
    Rule(r"\.gamma$", ".weight"),
    *make_rename_rules(WAN_NAMES),
)
KEY_RULES = (
    *make_rename_rules({"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}, "^"),
    Rule(r"down_blocks\.(\d+)\.resnets", r"down.\1.block"),
    Rule(r"down_blocks\.(\d+)\.downsamplers\.0", r"down.\1.downsample"),
    Rule(r"mid_block\.resnets\.0", "mid.block_1"),
    Rule(r"mid_block\.resnets\.1", "mid.block_2"),
    Rule(r"mid_block\.attentions\.0", "mid.attn_1"),
    Rule(r"conv_norm_out", "norm_out"),
    Rule(r"conv_shortcut", "nin_shortcut"),
    Rule(r"attn_1\.group_norm", "attn_1.norm"),
    Rule(r"attn_1\.(to_out\.0|proj_attn)", "attn_1.proj_out"),
    Rule(r"attn_1\.(?:to_)?([qkv])(?:uery|ey|alue)?\.", r"attn_1.\1."),
    *make_fusion_rules(r"attn_1\.{}\.", "qkv", "attn_1.qkv."),
)


def _list_wan_level_rules(names: Collection[str]) -> Iterator[Rule]:
    """Yield rules that map Wan's flat lists of blocks and resampling layers to names grouped by level."""
    for source_prefix, direction in (
        ("encoder.down_blocks", "down"),
        ("encoder.downsamples", "down"),
        ("decoder.upsamples", "up"),
    ):
        layer_indices, level, block_index = list_layer_indices(names, source_prefix), 0, 0
        resample_indices = [
            layer_index for layer_index in layer_indices if f"{source_prefix}.{layer_index}.resample.1.weight" in names
        ]
        for layer_index in layer_indices:
            destination = (
                f"{source_prefix[:7]}.{direction}.{level if direction == 'down' else len(resample_indices) - level}"
            )
            yield from make_rename_rules(
                {
                    f"{source_prefix}.{layer_index}": f"{destination}.{direction}sample"
                    if layer_index in resample_indices
                    else f"{destination}.block.{block_index}"
                }
            )
            level, block_index = (level + 1, 0) if layer_index in resample_indices else (level, block_index + 1)


@dataclass(frozen=True)
class VaeConfig(NetworkConfig):
    title = "VAE"
    signature_patterns = (r"decoder\.(conv_in|conv1)\.weight",)
    block_pattern = r".*\.block[._]\d+\."
    lookup_table_pattern = r"bn\."

    latent_channels: int
    block_out_channels: tuple[int, ...]  # from the finest resolution to the coarsest
    layers_per_block: int  # in the encoder; the decoder has one more per level
    norm_num_groups: int  # 0 for Wan's VAE, which uses RMS norms
    has_encoder: bool = True
    has_quant_conv: bool = True
    has_latent_statistics: bool = False  # the batch-norm mean and variance of FLUX.2's patchified latents
    temporal_levels: tuple[int, ...] = ()  # the levels whose upsampling also doubles the frame count
    encoder_channels: Shape = ()  # empty if equal to `block_out_channels`

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        # Diffusers numbers the decoder's levels in execution order; the original numbers them by resolution.
        levels = list_layer_indices(names, "decoder.up_blocks")
        decoder_rules = [
            Rule(rf"up_blocks\.{diffusers_level}\.{old}", f"up.{level}.{new}")
            for diffusers_level, level in zip(levels, reversed(levels), strict=True)
            for old, new in (("resnets", "block"), (r"upsamplers\.0", "upsample"))
        ]
        wan_rules = (
            (*_list_wan_level_rules(names), *WAN_RULES) if any(name.endswith(".gamma") for name in names) else ()
        )
        return KeyMap((*wan_rules, *decoder_rules, *KEY_RULES), ignored=r"^(loss|model_ema)\.|num_batches_tracked$")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        levels, is_wan = list_layer_indices(shapes, "decoder.up"), "decoder.norm_out.bias" not in shapes
        channels = tuple(shapes[f"decoder.up.{level}.block.0.conv1.bias"][0] for level in levels)
        encoder_levels = list_layer_indices(shapes, "encoder.down")
        encoder_channels = tuple(shapes[f"encoder.down.{level}.block.0.conv1.bias"][0] for level in encoder_levels)
        if encoder_channels and len(encoder_channels) != len(channels):
            raise ModelLoadError(
                f"the encoder has {len(encoder_channels)} resolution levels, but the decoder has {len(channels)}"
            )
        channel_gcd = math.gcd(*channels, *encoder_channels)
        return cls(
            latent_channels=math.prod(shapes["decoder.conv_in.weight"]) // (channels[-1] * (27 if is_wan else 9)),
            block_out_channels=channels,
            layers_per_block=len(list_layer_indices(shapes, "decoder.up.0.block")) - 1,
            norm_num_groups=0
            if is_wan
            else require_divisor(settings.get("norm_num_groups", 32), channel_gcd, "norm_num_groups"),
            has_encoder=any(name.startswith("encoder.") for name in shapes),
            has_quant_conv="post_quant_conv.weight" in shapes or "quant_conv.weight" in shapes,
            has_latent_statistics="bn.running_mean" in shapes,
            temporal_levels=tuple(level for level in levels if f"decoder.up.{level}.upsample.time_conv.bias" in shapes),
            encoder_channels=() if encoder_channels == channels else encoder_channels,
        )

    @property
    def stride(self) -> int:
        """The spatial compression ratio: image pixels per latent pixel along each axis."""
        return 1 << (len(self.block_out_channels) - 1)

    def iter_tensor_shapes(self) -> ShapeEntries:
        if self.has_latent_statistics:
            yield from ((f"bn.running_{name}", (4 * self.latent_channels,)) for name in ("mean", "var"))
        if self.has_encoder:
            yield from self._list_encoder_tensors()
        current_channels = self.block_out_channels[-1]
        if self.has_quant_conv:
            yield from iter_affine_shapes("post_quant_conv", self.latent_channels, self.latent_channels)
        yield from self._list_conv_tensors("decoder.conv_in", current_channels, self.latent_channels)
        yield from self._list_mid_block_tensors("decoder.mid", current_channels)
        for level, channels in reversed(list(enumerate(self.block_out_channels))):
            for block in range(self.layers_per_block + 1):
                yield from self._list_resnet_tensors(f"decoder.up.{level}.block.{block}", current_channels, channels)
                current_channels = channels
            if level in self.temporal_levels:
                yield from iter_affine_shapes(
                    f"decoder.up.{level}.upsample.time_conv", 2 * current_channels, current_channels, 3
                )
            if level:
                current_channels = self._get_upsampled_channels(level)
                yield from iter_affine_shapes(f"decoder.up.{level}.upsample.conv", current_channels, channels, 3, 3)
        yield from self._list_norm_tensors("decoder.norm_out", current_channels)
        yield from self._list_conv_tensors("decoder.conv_out", 3, current_channels)

    def _list_encoder_tensors(self) -> ShapeEntries:
        encoder_channels = self.encoder_channels or self.block_out_channels
        current_channels, moment_channels = encoder_channels[0], 2 * self.latent_channels
        yield from self._list_conv_tensors("encoder.conv_in", current_channels, 3)
        for level, channels in enumerate(encoder_channels):
            for block in range(self.layers_per_block):
                yield from self._list_resnet_tensors(f"encoder.down.{level}.block.{block}", current_channels, channels)
                current_channels = channels
            if level < len(self.block_out_channels) - 1:
                yield from iter_affine_shapes(
                    f"encoder.down.{level}.downsample.conv", current_channels, current_channels, 3, 3
                )
            if level + 1 in self.temporal_levels:
                yield from iter_affine_shapes(
                    f"encoder.down.{level}.downsample.time_conv", current_channels, current_channels, 3
                )
        yield from self._list_mid_block_tensors("encoder.mid", current_channels)
        yield from self._list_norm_tensors("encoder.norm_out", current_channels)
        yield from self._list_conv_tensors("encoder.conv_out", moment_channels, current_channels)
        if self.has_quant_conv:
            yield from iter_affine_shapes("quant_conv", moment_channels, moment_channels)

    def _get_upsampled_channels(self, level: int) -> int:
        """Return the output channel count of the upsampling layer of `level`."""
        return self.block_out_channels[level] if self.norm_num_groups else self.block_out_channels[level] // 2

    def _list_conv_tensors(self, name: str, out_channels: int, in_channels: int) -> ShapeEntries:
        return iter_affine_shapes(name, out_channels, in_channels, *[3] * (2 if self.norm_num_groups else 3))

    def _list_norm_tensors(self, name: str, channels: int) -> ShapeEntries:
        return iter_affine_shapes(name, channels, bias=bool(self.norm_num_groups))

    def _list_resnet_tensors(self, name: str, in_channels: int, out_channels: int) -> ShapeEntries:
        yield from self._list_norm_tensors(f"{name}.norm1", in_channels)
        yield from self._list_conv_tensors(f"{name}.conv1", out_channels, in_channels)
        if in_channels != out_channels:
            yield from iter_affine_shapes(f"{name}.nin_shortcut", out_channels, in_channels)
        yield from self._list_norm_tensors(f"{name}.norm2", out_channels)
        yield from self._list_conv_tensors(f"{name}.conv2", out_channels, out_channels)

    def _list_mid_block_tensors(self, name: str, channels: int) -> ShapeEntries:
        yield from self._list_resnet_tensors(f"{name}.block_1", channels, channels)
        yield from self._list_norm_tensors(f"{name}.attn_1.norm", channels)
        yield from iter_affine_shapes(f"{name}.attn_1.qkv", 3 * channels, channels)
        yield from iter_affine_shapes(f"{name}.attn_1.proj_out", channels, channels)
        yield from self._list_resnet_tensors(f"{name}.block_2", channels, channels)

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return "time_conv" not in name and (
            bool(workload.encoded_sizes) or not name.startswith(("encoder.", "quant_conv."))
        )

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak activation count. A decoder with the encoder's channels is an upper bound for encoding."""
        encoder_config = replace(self, block_out_channels=self.encoder_channels or self.block_out_channels)
        decoder_peak = self._estimate_decoder_activations(workload.latent_height, workload.latent_width, workload)
        return max(
            [
                decoder_peak,
                *(encoder_config._estimate_decoder_activations(*size, workload) for size in workload.encoded_sizes),
            ]
        )

    def _estimate_decoder_activations(self, height: int, width: int, workload: Workload) -> int:
        """Return the peak activation count for decoding a latent of `height` by `width`."""

        def count_pixels(level: int) -> int:
            return (self.stride >> level) ** 2 * height * width

        def estimate_level_peak(level: int) -> int:
            """Return the peak at the attention, or at the first block, whose input has the coarser level's channels."""
            level_channels = self.block_out_channels[level]
            if level == len(self.block_out_channels) - 1:
                return count_pixels(level) * 8 * level_channels
            in_channels = self._get_upsampled_channels(level + 1)
            if not self.norm_num_groups:  # an unfused RMS norm allocates three f32 temporaries
                return count_pixels(level) * (max(in_channels, level_channels) * 8 + level_channels // 8)
            if workload.uses_fused_kernels and level_channels >= MIN_FUSED_CHANNELS:
                return count_pixels(level) * max(
                    in_channels + (2 if in_channels == level_channels else 3) * level_channels, 3 * level_channels
                )
            return count_pixels(level) * max(
                3 * in_channels, in_channels + (3 if in_channels == level_channels else 4) * level_channels
            )

        peaks = [estimate_level_peak(level) for level in range(len(self.block_out_channels))]
        input_element_count = self.latent_channels * height * width + 3 * count_pixels(0) * bool(workload.encoded_sizes)
        if workload.bands is None:
            return input_element_count + max(peaks)
        level, rows, halo = workload.bands
        band_fraction = min((rows + 2 * halo) / (height * self.stride >> level), 1)
        # The input of the banded levels, and two copies of the output image.
        persistent_element_count = count_pixels(level) * self.block_out_channels[level] + 2 * 3 * count_pixels(0)
        return input_element_count + max(
            *peaks[level:], math.ceil(persistent_element_count + band_fraction * max(peaks[:level]))
        )

    def iter_band_options(self, workload: Workload) -> Iterator[Bands]:
        convs_per_level = 1 + 2 * (self.layers_per_block + 1)  # each extends the receptive field by one row
        for level in range(1, len(self.block_out_channels)):
            halo = math.ceil(
                sum(convs_per_level / 2**level_offset for level_offset in range(1, level + 1)) + 1 / 2**level
            )
            rows = (
                max([workload.latent_height, *(height for height, _ in workload.encoded_sizes)]) * self.stride >> level
            )
            while (rows := math.ceil(rows / 2)) >= max(halo, 2):
                yield Bands(level, rows, halo)
