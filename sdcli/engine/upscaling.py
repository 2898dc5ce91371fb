"""Runs an upscaler on tiles. Each is computed with a margin that is then cropped, so no blending is needed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from PIL import Image

from sdcli.chunking import iter_slices
from sdcli.engine.progress import ProgressTracker
from sdcli.engine.resampling import CircularAxes, crop_with_padding, resize_alpha
from sdcli.errors import NonFiniteError
from sdcli.media.alpha import bleed_colors
from sdcli.media.resize import Pixels
from sdcli.networks.esrgan.config import TILE_MARGIN, EsrganConfig
from sdcli.networks.esrgan.model import Esrgan
from sdcli.options.upscale import UpscaleOptions
from sdcli.pipelines.base import PartLoader
from sdcli.specs.model_part import ModelPart


def _iter_tile_spans(length: int, tile_size: int, is_circular: bool) -> Iterator[tuple[slice, slice]]:
    """Yield the span that each tile outputs and the span that it reads, which may cross a circular edge."""
    is_tiled = is_circular or length > tile_size + 2 * TILE_MARGIN
    for span in iter_slices(length, tile_size if is_tiled else length):
        start, stop = span.start - TILE_MARGIN, span.stop + TILE_MARGIN
        yield span, slice(start, stop) if is_circular else slice(max(start, 0), min(stop, length))


def _scale_span(span: slice, scale: int, origin: int = 0) -> slice:
    return slice((span.start - origin) * scale, (span.stop - origin) * scale)


def upscale_pixels(
    network: Esrgan,
    pixels: Pixels,
    tile_size: int,
    track_progress: ProgressTracker,
    circular_axes: CircularAxes = (False, False),
) -> Pixels:
    """Return the RGB `pixels` at `network.config.scale` times the size. `tile_size` counts unshuffled pixels."""
    config, kernels, (height, width, _) = network.config, network.kernels, pixels.shape
    input_scale, output_scale = config.unshuffle_factor, config.unshuffle_factor * config.scale
    row_count, column_count = -(-height // input_scale), -(-width // input_scale)
    output = torch.empty(row_count * output_scale, column_count * output_scale, 3, dtype=torch.uint8)
    row_spans = _iter_tile_spans(row_count, tile_size, circular_axes[0])
    column_spans = _iter_tile_spans(column_count, tile_size, circular_axes[1])
    tile_spans = list(product(row_spans, column_spans))
    with track_progress(len(tile_spans)) as advance_progress:
        for (rows, input_rows), (columns, input_columns) in tile_spans:
            input_spans = _scale_span(input_rows, input_scale), _scale_span(input_columns, input_scale)
            x = torch.tensor(crop_with_padding(pixels, input_spans, circular_axes))[None] / 255
            tile = kernels.to_host(network(kernels.cast_to_device(x)))[0].float()
            tile = tile[
                _scale_span(rows, output_scale, input_rows.start),
                _scale_span(columns, output_scale, input_columns.start),
            ]
            if not tile.isfinite().all():
                raise NonFiniteError("the upscaler gave NaN or infinity")
            output_spans = _scale_span(rows, output_scale), _scale_span(columns, output_scale)
            output[output_spans] = tile.clamp_(0, 1).mul_(255).add_(0.5)
            advance_progress()
    return output[: height * config.scale, : width * config.scale].numpy()


class Upscaler:
    """The networks of --upscale-model and --hires-upscaler, each loaded on first use."""

    def __init__(
        self, load: PartLoader, parts: Mapping[str, ModelPart], options: UpscaleOptions, track_progress: ProgressTracker
    ) -> None:
        self.load_part, self.parts, self.options, self.track_progress = load, parts, options, track_progress
        self.networks: dict[str, tuple[Esrgan, CircularAxes]] = {}

    def _upscale_pixels(self, role: str, pixels: Pixels, tile_size: int) -> Pixels:
        if role not in self.networks:
            scope, config = self.load_part(self.parts[role]), self.parts[role].get_config(EsrganConfig)
            # The convolutions do not pad circularly, because a tile's margins come from the whole image.
            self.networks[role] = (
                Esrgan(replace(scope, circular_padding=(False, False)), config),
                scope.circular_padding,
            )
        network, circular_axes = self.networks[role]
        return upscale_pixels(network, pixels, tile_size, self.track_progress, circular_axes)

    @torch.inference_mode()
    def upscale_output(self, image: Image.Image) -> Image.Image:
        """Apply --upscale-model to an RGB or RGBA `image`. The network has no alpha, so alpha is interpolated."""
        has_alpha = image.mode == "RGBA"
        pixels = np.asarray(bleed_colors(image) if has_alpha else image)
        for _ in range(self.options.upscale_repeats):
            pixels = self._upscale_pixels("upscale_model", pixels, self.options.upscale_tile_size)
        result = Image.fromarray(pixels)
        if has_alpha:
            _, circular_axes = self.networks["upscale_model"]
            result.putalpha(resize_alpha(image.getchannel("A"), result.size, circular_axes))
        return result

    def upscale_for_hires(self, image: Image.Image) -> Image.Image:
        pixels = self._upscale_pixels("hires_upscaler", np.asarray(image), self.options.hires_upscale_tile_size)
        return Image.fromarray(pixels)
