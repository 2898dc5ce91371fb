"""The upscalers of `--hires` that need no model.

They match sd-cli when upscaling. An axis that shrinks under Lanczos or an antialiased filter is smoothed as in Pillow
and torch. Along a circular axis the filters read the opposite edge, which sd-cli's do not.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sdcli.media.resize import Pixels, resize_nearest
from sdcli.options.upscale import LATENT_UPSCALERS

LANCZOS_RADIUS, BICUBIC_RADIUS = 3, 2
CircularAxes = tuple[bool, bool]  # vertical, horizontal


def interpolate_latent(
    latent: Tensor, height: int, width: int, upscaler: str, circular_axes: CircularAxes = (False, False)
) -> Tensor:
    """Resize `latent` from [1, H, W, C] to [1, `height`, `width`, C]."""
    mode, antialias = LATENT_UPSCALERS[upscaler]
    _, input_height, input_width, _ = latent.shape
    if mode.startswith("nearest"):
        rows = _compute_nearest_indices(input_height, height, mode)
        return latent[:, rows][:, :, _compute_nearest_indices(input_width, width, mode)]
    # Upscaling needs no antialiasing, and torch's option would also change the cubic coefficient.
    antialias = antialias and (height < input_height or width < input_width)
    repeats_y, repeats_x = (3 if is_circular else 1 for is_circular in circular_axes)  # the middle copy is kept
    planes = latent.movedim(-1, 1).float().tile(repeats_y, repeats_x)
    planes = F.interpolate(planes, (repeats_y * height, repeats_x * width), mode=mode, antialias=antialias)
    planes = planes.narrow(2, repeats_y // 2 * height, height).narrow(3, repeats_x // 2 * width, width)
    return planes.movedim(1, -1).to(latent.dtype).contiguous()


def resize_image(
    image: Image.Image, width: int, height: int, upscaler: str, circular_axes: CircularAxes = (False, False)
) -> Image.Image:
    """Resize `image` with `upscaler`, which is "Lanczos" or "Nearest"."""
    pixels = np.asarray(image)
    if upscaler == "Lanczos":
        return Image.fromarray(_resize_lanczos(pixels, width, height, circular_axes))
    return Image.fromarray(resize_nearest(pixels, width, height))


def resize_alpha(alpha: Image.Image, size: tuple[int, int], circular_axes: CircularAxes) -> Image.Image:
    """Resize `alpha` bicubically. The outer lobes of Lanczos would leave a faint outline in the transparent area."""
    spans = [slice(-BICUBIC_RADIUS, length + BICUBIC_RADIUS) for length in (alpha.height, alpha.width)]
    box = (BICUBIC_RADIUS, BICUBIC_RADIUS, BICUBIC_RADIUS + alpha.width, BICUBIC_RADIUS + alpha.height)
    padded = Image.fromarray(crop_with_padding(np.asarray(alpha), spans, circular_axes))
    return padded.resize(size, Image.Resampling.BICUBIC, box)


def crop_with_padding(pixels: Pixels, spans: Sequence[slice], circular_axes: CircularAxes) -> Pixels:
    """Return the rows and columns in `spans`. An index beyond an edge is clamped, or wraps on a circular axis."""
    indices_by_axis = []
    for span, length, is_circular in zip(spans, pixels.shape, circular_axes, strict=False):
        indices = np.arange(span.start, span.stop)
        indices_by_axis.append(indices % length if is_circular else indices.clip(0, length - 1))
    return pixels[np.ix_(*indices_by_axis)]


def _compute_nearest_indices(input_length: int, output_length: int, mode: str) -> Tensor:
    """torch computes these in single precision, which is off by one from sd-cli at some sizes."""
    if mode == "nearest":
        return torch.arange(output_length) * input_length // output_length
    return ((torch.arange(output_length, dtype=torch.float64) + 0.5) * (input_length / output_length)).long()


def _resize_lanczos(pixels: Pixels, width: int, height: int, circular_axes: CircularAxes) -> Pixels:
    # Padded, because sd-cli repeats the border; in floats, because Pillow clips bytes between its two passes.
    input_height, input_width, _ = pixels.shape
    box = (LANCZOS_RADIUS, LANCZOS_RADIUS, LANCZOS_RADIUS + input_width, LANCZOS_RADIUS + input_height)
    spans = [slice(-LANCZOS_RADIUS, length + LANCZOS_RADIUS) for length in (input_height, input_width)]
    pixels = crop_with_padding(pixels, spans, circular_axes)
    planes = (plane.astype(np.float32) for plane in np.moveaxis(pixels, 2, 0))
    resized = [Image.fromarray(plane).resize((width, height), Image.Resampling.LANCZOS, box) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in resized]).round().clip(0, 255).astype(np.uint8)
