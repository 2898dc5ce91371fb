"""Strategies that split a component's workload to reduce its activation memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sdcli.options.devices import TilingOptions
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Bands, Workload

# In latent pixels.
DEFAULT_TILE_SIZE = 32
MIN_TILE_SIZE = 4
MIN_AUTOMATIC_TILE_SIZE = 8

MAX_TILE_OVERLAP = 0.5  # as a fraction of the tile size


class TileLayout(NamedTuple):
    width: int  # in latent pixels
    height: int
    overlap: float


class MemoryStrategy(NamedTuple):
    sequential_branches: bool = False  # guidance branches run one at a time instead of as a batch
    bands: Bands | None = None
    tiles: TileLayout | None = None
    is_lossy_fallback: bool = False  # it changes the image, and no flag requested it

    def transform_workload(self, workload: Workload) -> Workload:
        """Return the workload of one network call when `workload` is split by this strategy."""
        if self.tiles:
            height, width = self.tiles.height, self.tiles.width
            encoded_sizes = ((height, width),) if workload.encoded_sizes else ()
            workload = replace(workload, latent_height=height, latent_width=width, encoded_sizes=encoded_sizes)
        return replace(workload, sequential_branches=self.sequential_branches, bands=self.bands)

    @property
    def description(self) -> str:
        if self.tiles:
            return f"in blended tiles of {self.tiles.width}x{self.tiles.height} cells"
        if self.bands:
            return f"in exact bands from 1/{1 << self.bands.level} size"
        return "one guidance branch at a time" if self.sequential_branches else ""


def iter_strategies(
    component: str, parts: Sequence[ModelPart], workload: Workload, tiling: TilingOptions
) -> Iterator[MemoryStrategy]:
    """Yield the strategies for `component` in order of preference; later ones need less memory."""
    if component == "vae" and tiling.vae_tiling:
        yield MemoryStrategy(tiles=_resolve_requested_tiles(workload, tiling))
        return
    yield MemoryStrategy()
    if component in ("diffusion", "high_noise") and len(workload.prompt_tokens) > 1:
        yield MemoryStrategy(sequential_branches=True)
    if component in ("vae", "preview"):
        yield from (MemoryStrategy(bands=bands) for bands in parts[0].config.iter_band_options(workload))
        width, height = workload.latent_width, workload.latent_height
        tile_size = max(width, height, *map(max, workload.encoded_sizes))
        while (tile_size := tile_size // 2) >= MIN_AUTOMATIC_TILE_SIZE:
            tiles = TileLayout(min(tile_size, width), min(tile_size, height), MAX_TILE_OVERLAP)
            yield MemoryStrategy(tiles=tiles, is_lossy_fallback=component == "vae")


def _resolve_requested_tiles(workload: Workload, tiling: TilingOptions) -> TileLayout:
    """Return the tile layout of --vae-tiling, by sd-cli's rules."""
    overlap = min(max(tiling.vae_tile_overlap, 0), MAX_TILE_OVERLAP)

    def compute_tile_size(axis: int, latent_size: int) -> int:
        absolute_size = (tiling.vae_tile_size or (0, 0))[axis]
        relative_size = (tiling.vae_relative_tile_size or (0, 0))[axis]
        if relative_size:  # a fraction of the latent up to 1, and a tile count above it
            fraction = relative_size if relative_size <= 1 else 1 / (relative_size * (1 - overlap) + overlap)
            return min(max(math.floor(latent_size * fraction + 0.5), MIN_TILE_SIZE), latent_size)
        return min(absolute_size if absolute_size >= MIN_TILE_SIZE else DEFAULT_TILE_SIZE, latent_size)

    width, height = compute_tile_size(0, workload.latent_width), compute_tile_size(1, workload.latent_height)
    return TileLayout(width, height, overlap)
