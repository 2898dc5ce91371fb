"""Operations on the alpha channel of RGBA images."""

from PIL import Image

MIN_OPAQUE_ALPHA = 254  # NovelAI and A1111 extensions store text in the least significant bit of an opaque image
NONZERO_TO_255 = [0] + [255] * 255


def has_transparency(image: Image.Image) -> bool:
    return image.mode == "RGBA" and any(image.getchannel("A").histogram()[:MIN_OPAQUE_ALPHA])


def flatten_alpha(image: Image.Image, background: str) -> Image.Image:
    """Composite `image` over the color `background`, in RGB."""
    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A").point(lambda level: 255 if level >= MIN_OPAQUE_ALPHA else level)
    flattened = Image.new("RGB", image.size, background)
    flattened.info = image.info
    flattened.paste(image, mask=alpha)
    return flattened


def bleed_colors(image: Image.Image) -> Image.Image:
    """Return `image` in RGB, with each fully transparent pixel set to the color of the nearest visible pixels.

    A resampling filter then cannot mix their undefined color into the visible edge.
    """
    visibility_mask = image.getchannel("A").point(NONZERO_TO_255)
    if image.size == (1, 1) or not visibility_mask.histogram()[0]:
        return image.convert("RGB")
    image = image.copy()
    image.putalpha(visibility_mask)
    filled = bleed_colors(image.reduce(2)).resize(image.size, Image.Resampling.NEAREST)  # reduce weights by alpha
    filled.paste(image, mask=visibility_mask)
    return filled
