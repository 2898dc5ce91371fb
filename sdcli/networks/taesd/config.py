"""Configuration of TAESD (github.com/madebyollin/taesd), under diffusers' tensor names.

Also covers its variants for SDXL, SD3, FLUX.1 and FLUX.2.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_rename_rules
from sdcli.checkpoints.tensors import Settings
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    iter_weight_shapes,
    require_settings,
)
from sdcli.specs.variants import reject_variants

LayerKind = Literal["conv_in", "block", "coarse block", "down", "up", "conv_out", ""]
_COARSE_BLOCKS: tuple[LayerKind, ...] = ("coarse block",) * 3
_FINE_BLOCKS: tuple[LayerKind, ...] = ("block",) * 3
# By layer index. The empty kind marks an activation or an upsampling, which has an index but no weights.
LAYER_KINDS: dict[str, tuple[LayerKind, ...]] = {
    "encoder": ("conv_in", "block", "down", *_FINE_BLOCKS, "down", *_FINE_BLOCKS, "down", *_COARSE_BLOCKS, "conv_out"),
    "decoder": (
        "conv_in",
        "",
        *_COARSE_BLOCKS,
        "",
        "up",
        *_FINE_BLOCKS,
        "",
        "up",
        *_FINE_BLOCKS,
        "",
        "up",
        "block",
        "conv_out",
    ),
}
SUPPORTED_SETTINGS = {"act_fn": ("relu",), "upsample_fn": ("nearest",), "upsampling_scaling_factor": (2,)}


def iter_layers(submodule: str) -> Iterator[tuple[str, LayerKind]]:
    """Yield the name and kind of each layer with weights in `submodule`, "encoder" or "decoder"."""
    return ((f"{submodule}.layers.{index}", kind) for index, kind in enumerate(LAYER_KINDS[submodule]) if kind)


@dataclass(frozen=True)
class TinyVaeConfig(NetworkConfig):
    title = "tiny autoencoder"
    signature_patterns = (r"((taesd_)?decoder\.(layers\.)?)?3\.conv\.4\.weight",)
    block_pattern = r"..coder\.layers\.\d+\.(?=conv|pool)"
    stride = 8

    latent_channels: int
    hidden_channels: int = 64
    has_encoder: bool = True
    has_pools: bool = False  # FLUX.2's coarse blocks also use global image statistics

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        # The original stores the encoder and decoder in separate files, and counts a clamp as decoder layer 0.
        decoder_names = {
            f"decoder.{index + 1}": f"decoder.layers.{index}" for index in range(len(LAYER_KINDS["decoder"]))
        }
        rules = (
            Rule(r"^taesd_", ""),
            Rule(r"^(?=\d)", "encoder." if "0.weight" in names else "decoder."),
            Rule(r"^encoder\.(?=\d)", "encoder.layers."),
            *make_rename_rules(decoder_names, "^"),
        )
        return KeyMap(rules, ignored=r"^vae_(scale|shift)$")

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        reject_variants(shapes, {"a video autoencoder (TAEHV)": r".*\d\.conv\.weight"}, "the model's full VAE")
        require_settings(settings, SUPPORTED_SETTINGS)
        has_encoder = "encoder.layers.0.weight" in shapes
        if has_encoder and "decoder.layers.0.weight" not in shapes:
            raise ModelLoadError("it is the encoder alone; use the decoder file, or a file that contains both")
        hidden_channels, latent_channels = shapes["decoder.layers.0.weight"][:2]
        return cls(latent_channels, hidden_channels, has_encoder, "decoder.layers.2.pool.0.weight" in shapes)

    def iter_tensor_shapes(self) -> ShapeEntries:
        if self.has_encoder:
            yield from self._list_submodule_tensors("encoder", 3, self.latent_channels)
        yield from self._list_submodule_tensors("decoder", self.latent_channels, 3)

    def _list_submodule_tensors(self, submodule: str, in_channels: int, out_channels: int) -> ShapeEntries:
        hidden_channels = self.hidden_channels
        for name, kind in iter_layers(submodule):
            if kind == "coarse block" and self.has_pools:
                yield from iter_weight_shapes(f"{name}.pool.0", 4 * hidden_channels, hidden_channels)
                yield from iter_affine_shapes(f"{name}.pool.1", 4 * hidden_channels)
                yield from iter_weight_shapes(f"{name}.pool.3", hidden_channels, 4 * hidden_channels)
            if kind.endswith("block"):
                for index in (0, 2, 4):
                    yield from iter_affine_shapes(f"{name}.conv.{index}", hidden_channels, hidden_channels, 3, 3)
            else:
                sizes = {"conv_in": (hidden_channels, in_channels), "conv_out": (out_channels, hidden_channels)}
                yield from iter_affine_shapes(
                    name, *sizes.get(kind, (hidden_channels, hidden_channels)), 3, 3, bias=kind in sizes
                )

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        return bool(workload.encoded_sizes) or name.startswith("decoder.")

    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak activation count, which occurs at the end of the full-resolution block."""
        return workload.max_latent_pixels * (self.stride**2 * (4 * self.hidden_channels + 6) + self.latent_channels)
