"""Interpreting `--mask`, and restoring the input's pixels outside it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageStat

from sdcli.errors import SdcliError
from sdcli.media.alpha import flatten_alpha
from sdcli.media.image_io import InputImage
from sdcli.media.resize import GRAY_WEIGHTS, convert_to_gray, fit_plane, fitted, mask_of
from sdcli.specs.generation_config import Inputs, Size

THUMBNAIL_SIZE = (64, 64)
MID_LEVEL, MIN_WHITE_LEVEL = 128, 224
MIN_GENERATED_LEVEL = 16  # a near-black background stays fixed while sampling, as context for the masked area
COLOR_TOLERANCE = 12  # in levels; it covers JPEG recompression and a color profile
MAX_RINGING = 32  # in levels, that lossy compression leaves next to an edge between black and white
REMOVE_RINGING = np.interp(np.arange(256), (MAX_RINGING, 255 - MAX_RINGING), (0, 255)).round().astype(int).tolist()


class Overlay(NamedTuple):
    """The input image and the mask, at the size of the result."""

    original: Image.Image  # RGB or RGBA
    weights: Image.Image  # L: 0 keeps the original, and 255 replaces it

    def composite(self, generated: Image.Image) -> Image.Image:
        generated = generated.resize(self.original.size, Image.Resampling.LANCZOS)  # undoes the rounding of the size
        if self.original.mode == "RGB":
            return Image.composite(generated, self.original, self.weights)
        return Image.alpha_composite(self.original, Image.merge("RGBA", (*generated.split(), self.weights)))


def open_init_image(inputs: Inputs, min_size: Size, background: str | None) -> Image.Image:
    """If `-i` is also the mask, its alpha is the mask and not transparency, so the color under it is used."""
    assert inputs.init
    if inputs.init == inputs.mask:
        return inputs.init.limit_size(min_size).open(None).convert("RGB")
    return inputs.init.limit_size(min_size).open(background)


def load_sampling_mask(inputs: Inputs, size: Size) -> NDArray[np.bool_]:
    """[H, W], true where the denoiser generates. With compositing that includes the grays that are blended."""
    assert inputs.mask
    levels = _load_levels(inputs, inputs.asked_size)
    if inputs.mask_composite:
        levels = levels.point(lambda level: 255 * (level >= MIN_GENERATED_LEVEL))
    selected = mask_of(levels, inputs.asked_size, size)
    if not selected.any():
        raise SdcliError(
            f"--mask {inputs.mask.name}: it selects no pixel at {size[0]}x{size[1]}; paint the area to redraw white"
        )
    return selected


def load_overlay(inputs: Inputs, asked_size: Size, size: Size) -> Overlay:
    """`asked_size` and `size` are those of the last pass."""
    weights = fit_plane(_load_levels(inputs, asked_size), asked_size, size)
    return Overlay(fitted(open_init_image(inputs, asked_size, None), asked_size, size), weights)


def _load_levels(inputs: Inputs, min_size: Size) -> Image.Image:
    """The mask as an L image in which 255 is redrawn."""
    mask, init = inputs.mask, inputs.init
    assert mask and init
    uses_alpha = mask.header.has_alpha and _is_alpha_mask(mask, init)
    image = mask.limit_size(min_size).open(None, is_data=True)
    if uses_alpha:
        return ImageChops.invert(image.getchannel("A")) if image.mode == "RGBA" else Image.new("L", image.size)
    levels = convert_to_gray(flatten_alpha(image, "black"))
    return levels.point(REMOVE_RINGING) if mask.header.is_lossy and inputs.mask_composite else levels


def _is_alpha_mask(mask: InputImage, init: InputImage) -> bool:
    """Whether the transparent area is redrawn, as in ComfyUI, rather than the white one."""
    if mask == init:
        return True
    init_thumbnail = _make_thumbnail(init.limit_size(THUMBNAIL_SIZE).open())
    image = mask.limit_size(THUMBNAIL_SIZE).open(None, is_data=True)
    has_hole = image.mode == "RGBA"
    alpha = image.getchannel("A") if has_hole else Image.new("L", image.size, 255)
    min_alpha, max_alpha = ImageStat.Stat(alpha).extrema[0]
    if not max_alpha:
        raise SdcliError(f"--mask {mask.name}: it is entirely transparent; paint the area to redraw white")
    color_ranges = ImageStat.Stat(image, alpha.point(lambda level: 255 * (level == max_alpha))).extrema[:3]
    has_color = _has_color(thumbnail := _make_thumbnail(image))
    is_picture = has_color and any(high - low > COLOR_TOLERANCE for low, high in color_ranges)
    is_white = min(low for low, _ in color_ranges) >= MIN_WHITE_LEVEL  # strokes, even over a white part of `init`
    is_copy = not is_white and _matches_thumbnail(thumbnail, init_thumbnail)
    if not has_hole:
        return is_copy and is_picture  # a ComfyUI mask in which nothing was painted
    if is_copy or is_picture:
        return True
    if min_alpha >= MID_LEVEL:
        return False
    # A drawing: either strokes on a transparent canvas, or an opaque canvas with a hole.
    opaque = np.asarray(alpha) >= MID_LEVEL
    border = np.concatenate([opaque[0], opaque[-1], opaque[:, 0], opaque[:, -1]])
    is_light = np.dot(GRAY_WEIGHTS, [high for _, high in color_ranges]) >= MID_LEVEL
    if is_light and not border.all():
        return False
    if border.mean() > 0.5 and (has_color or not is_light):
        return True
    raise SdcliError(
        f"--mask {mask.name}: either its opaque or its transparent area could be the mask; "
        "save it without transparency, white where the image is redrawn and black elsewhere"
    )


def _make_thumbnail(image: Image.Image) -> NDArray[np.int_]:
    return np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BOX).convert("RGBA"), int)


def _has_color(thumbnail: NDArray[np.int_]) -> bool:
    return bool((np.ptp(thumbnail[thumbnail[..., 3] >= MID_LEVEL][:, :3], axis=1) > COLOR_TOLERANCE).any())


def _matches_thumbnail(mask_thumbnail: NDArray[np.int_], init_thumbnail: NDArray[np.int_]) -> bool:
    """Whether the opaque part of the mask shows the init image."""
    differences = np.abs(mask_thumbnail - init_thumbnail)[mask_thumbnail[..., 3] == 255][:, :3]
    return bool(differences.size and differences.mean() <= COLOR_TOLERANCE)
