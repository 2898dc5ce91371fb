"""The header of an input image, which determines its decoded size and the memory that decoding needs."""

import math
from typing import NamedTuple

Size = tuple[int, int]  # width and height, in pixels


FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
MAX_UNREDUCED_PIXELS = 1 << 24
OVERSAMPLING = 3  # decoded pixels per resized pixel, along each axis, that a reduction preserves
JPEG_DRAFT_SCALES = (8, 4, 2, 1)
BAND_PIXELS, BAND_BYTES_PER_PIXEL = 1 << 18, 96  # a band's color conversion uses several float32 buffers
IMAGE_BYTES_PER_PIXEL, FLOAT_BYTES_PER_PIXEL = 4, 12  # Pillow's RGB or RGBA, and float32 RGB
ALPHA_BYTES_PER_PIXEL = 14  # the copies made in separating the colors of an RGBA image from its alpha


class ImageHeader(NamedTuple):
    size: Size  # after the EXIF orientation is applied
    orientation: int  # the EXIF orientation that remains to be applied after decoding
    is_jpeg: bool
    is_lossy: bool
    has_alpha: bool
    is_animated: bool
    converts_in_place: bool  # unless it is reduced
    pixel_bytes: int  # in Pillow's memory
    decoder_bytes: int  # the decoder's internal buffers

    def get_reduction(self, min_size: Size | None) -> tuple[int, int]:
        """Return the JPEG draft scale and the further integer factor, for an image that is resized to `min_size`.

        They depend on the two sizes only, so that the memory budget never changes a pixel.
        """
        if min_size is None or math.prod(self.size) <= MAX_UNREDUCED_PIXELS:
            return 1, 1
        factor = max(min(self.size[0] // min_size[0], self.size[1] // min_size[1]) // OVERSAMPLING, 1)
        draft_scale = next(scale for scale in JPEG_DRAFT_SCALES if scale <= factor) if self.is_jpeg else 1
        return draft_scale, factor // draft_scale

    def estimate_peak_bytes(self, min_size: Size | None) -> int:
        """Return an upper bound on the memory for decoding the image and resizing it to `min_size`."""
        draft_scale, factor = self.get_reduction(min_size)
        source_pixels = math.prod(self.size) // draft_scale**2
        reduced_pixels = source_pixels // factor**2
        # The allocator may keep what one step frees, so the steps are added.
        peak_bytes = self.decoder_bytes + self.pixel_bytes * source_pixels
        copy_count = (not self.converts_in_place or factor > 1) + (self.orientation > 1)
        peak_bytes += (IMAGE_BYTES_PER_PIXEL * copy_count + ALPHA_BYTES_PER_PIXEL * self.has_alpha) * reduced_pixels
        if min_size and min_size != self.size:  # the results of the vertical and the horizontal pass
            resized_pixels = math.prod(min_size)
            peak_bytes += FLOAT_BYTES_PER_PIXEL * (math.isqrt(reduced_pixels * resized_pixels) + 2 * resized_pixels)
        band_pixels = max(BAND_PIXELS, factor * max(self.size) // draft_scale)
        return peak_bytes + BAND_BYTES_PER_PIXEL * min(band_pixels, source_pixels)
