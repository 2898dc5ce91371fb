"""Configuration of the RRDB network of ESRGAN (Wang et al., 2018, arXiv:1809.00219).

Also covers Real-ESRGAN (arXiv:2107.10833) and BSRGAN, under Real-ESRGAN's tensor names.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_rename_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
)
from sdcli.specs.variants import reject_variants

# The context on each side of a tile, in unshuffled pixels. Near a seam, RealESRGAN_x4plus then has a PSNR of 50 dB
# against the untiled result; with a margin of 12, the maximum pixel error is three times as large.
TILE_MARGIN = 16
STATE_DICT_PREFIX = r"(params(_ema)?\.)?"
UNSHUFFLE_FACTORS = {3: 1, 12: 2, 48: 4}  # the pixel-unshuffle factor by input channel count
KEY_RULES = (
    Rule(r"^(model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.conv(\d)(\.0)?\.", r"body.\2.rdb\3.conv\4."),
    Rule(r"^(model\.1\.sub\.\d+|trunk_conv)\.(?=\w+$)", "conv_body."),
    Rule(r"^upconv", "conv_up"),
    *make_rename_rules({"model.0": "conv_first", "HRconv": "conv_hr"}, "^"),
)
UNSUPPORTED_VARIANTS = {
    "an ESRGAN+ model": r".*\.conv1x1\.",
    "a compact (SRVGG) model": r"body\.0\.weight",
    "a transformer such as SwinIR, HAT or DAT": r"layers\.0\.",
}


def _list_legacy_upsampler_rules(names: Collection[str]) -> Iterator[Rule]:
    """Yield rules for the original ESRGAN's sequentially numbered last layers, whose roles depend on the scale."""
    layer_indices = list_layer_indices(names, "model")[2:]
    target_names = [*(f"conv_up{index + 1}" for index in range(len(layer_indices) - 2)), "conv_hr", "conv_last"]
    return make_rename_rules(
        {f"model.{index}": name for index, name in zip(layer_indices, target_names, strict=False)}, "^"
    )


@dataclass(frozen=True)
class EsrganConfig(NetworkConfig):
    """The latent height and width of a `Workload` are the input image's size in pixels."""

    title = "ESRGAN upscaler"
    signature_patterns = (STATE_DICT_PREFIX + r"(body|RRDB_trunk|model\.1\.sub)\.0\.(rdb|RDB)1\.conv1(\.0)?\.weight",)
    block_pattern = r"body\.\d+\."

    num_blocks: int = 23
    num_features: int = 64
    growth_channels: int = 32
    num_upsamples: int = 2
    unshuffle_factor: int = 1

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        return KeyMap((Rule(f"^{STATE_DICT_PREFIX}", ""), *KEY_RULES, *_list_legacy_upsampler_rules(names)))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        reject_variants(shapes, UNSUPPORTED_VARIANTS, "an ESRGAN or Real-ESRGAN model such as RealESRGAN_x4plus")
        num_features, in_channels = shapes["conv_first.weight"][:2]
        num_upsamples = sum(name.startswith("conv_up") and name.endswith(".weight") for name in shapes)
        if (
            in_channels not in UNSHUFFLE_FACTORS
            or shapes["conv_last.weight"][0] != 3
            or UNSHUFFLE_FACTORS[in_channels] > 1 << num_upsamples
        ):
            raise ModelLoadError(
                f"it is not an RGB upscaler (in_channels={in_channels}); use a model with RGB input and output"
            )
        growth_channels = shapes["body.0.rdb1.conv1.weight"][0]
        return cls(
            len(list_layer_indices(shapes, "body")),
            num_features,
            growth_channels,
            num_upsamples,
            UNSHUFFLE_FACTORS[in_channels],
        )

    @property
    def scale(self) -> int:
        return (1 << self.num_upsamples) // self.unshuffle_factor

    def get_max_tile_length(self, image_length: int, tile_size: int) -> int:
        """Return the maximum number of pixels that a tile reads along an image axis of `image_length` pixels.

        Both margins are always counted, because circular padding adds them even at the image border.
        """
        return (min(-(-image_length // self.unshuffle_factor), tile_size) + 2 * TILE_MARGIN) * self.unshuffle_factor

    def iter_tensor_shapes(self) -> ShapeEntries:
        num_features, growth_channels = self.num_features, self.growth_channels
        yield from iter_affine_shapes("conv_first", num_features, 3 * self.unshuffle_factor**2, 3, 3)
        for name in (f"body.{block}.rdb{index}" for block in range(self.num_blocks) for index in (1, 2, 3)):
            for conv_index, out_channels in enumerate((*[growth_channels] * 4, num_features)):
                yield from iter_affine_shapes(
                    f"{name}.conv{conv_index + 1}", out_channels, num_features + conv_index * growth_channels, 3, 3
                )
        for name in ("body", *(f"up{index + 1}" for index in range(self.num_upsamples)), "hr"):
            yield from iter_affine_shapes(f"conv_{name}", num_features, num_features, 3, 3)
        yield from iter_affine_shapes("conv_last", 3, num_features, 3, 3)

    def estimate_activation_count(self, workload: Workload) -> int:
        pixel_count = workload.latent_height * workload.latent_width
        dense_block_count = 5 * self.num_features + 8 * self.growth_channels
        upsampler_count = 4**self.num_upsamples * self.num_features * 9 // 4
        return 3 * pixel_count + max(dense_block_count, upsampler_count) * pixel_count // self.unshuffle_factor**2
