"""Decodes an input image within a predictable amount of memory."""

import logging
import math
import os
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from sdcli.errors import InvalidMediaError, SdcliError
from sdcli.media.alpha import flatten_alpha, has_transparency
from sdcli.media.color import build_transform, convert_to_8_bits
from sdcli.media.header import BAND_PIXELS, FORMATS, ImageHeader, Size
from sdcli.media.resize import REDUCTION_KEY, Reduction

MAX_SQUARE_SIDE = 16384  # allows a phone's 200-megapixel photo, which Pillow's default limit does not
MAX_SIDE_LENGTH = 65535  # as in a JPEG; each row has a fixed memory overhead
PNG_SIGNATURE_BYTES, RIFF_HEADER_BYTES, MAX_CHUNK_BYTES = 8, 12, 1 << 20
PNG_COLOR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
COLOR_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # every other mode has RGB color


def read_header(file: BinaryIO) -> ImageHeader:
    """Parse `file` without decoding pixels."""
    with _open_image(file) as image:
        chunks = _read_png_chunks(file) if image.format == "PNG" else {}
        orientation = _read_orientation(image, chunks)
        is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
        return ImageHeader(
            size=(image.height, image.width) if orientation > 4 else image.size,
            orientation=orientation,
            is_jpeg=is_jpeg,
            is_lossy=is_jpeg or image.format == "AVIF" or (image.format == "WEBP" and _is_lossy_webp(file)),
            has_alpha=image.has_transparency_data,
            # A camera's additional JPEG frames are previews and gain maps.
            is_animated=not is_jpeg and getattr(image, "is_animated", False),
            converts_in_place=_can_convert_in_place(image),
            pixel_bytes=_get_pixel_bytes(image),
            decoder_bytes=_estimate_decoder_bytes(image, file.seek(0, os.SEEK_END)),
        )


def verify_checksums(file: BinaryIO) -> None:
    """Raise InvalidMediaError for corruption that is detectable without decoding the pixels of `file`."""
    with _open_image(file) as image:
        image.verify()


def decode_image(
    file: BinaryIO, header: ImageHeader, min_size: Size | None, background: str | None, is_data: bool
) -> Image.Image:
    """Return the first frame, upright, in 8-bit sRGB. The parameters are those of `InputImage.open`."""
    draft_scale, factor = header.get_reduction(min_size)
    with _open_image(file) as source:
        if draft_scale > 1:
            source.draft(None, (source.width // draft_scale, source.height // draft_scale))
        source.load()
        chunks = _read_png_chunks(file) if source.format == "PNG" and not is_data else {}
        image = _convert_in_bands(source, chunks, factor, background)
    del source
    if (total_factor := draft_scale * factor) > 1:
        # The last stored column and row cover fewer source pixels, and the orientation may move them to the start.
        left = -header.size[0] % total_factor if header.orientation in (2, 3, 6, 7) else 0
        top = -header.size[1] % total_factor if header.orientation in (3, 4, 7, 8) else 0
        image.info[REDUCTION_KEY] = Reduction(header.size, total_factor, (left, top))
    if image.mode == "RGBA" and not has_transparency(image):
        image = image.convert("RGB")
    return image.transpose(TRANSPOSITIONS[header.orientation]) if header.orientation in TRANSPOSITIONS else image


@contextmanager
def _open_image(file: BinaryIO) -> Iterator[Image.Image]:
    """Open `file` with Pillow, and convert its exceptions, including those in the body, to InvalidMediaError."""
    Image.MAX_IMAGE_PIXELS = MAX_SQUARE_SIDE**2 // 2  # Pillow warns above this and raises above twice this
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a workflow or an editor's XMP can exceed its 1 MiB
    logging.getLogger("PIL").setLevel(logging.CRITICAL)  # it logs some corruption as well as raising
    formats = [name for name in FORMATS if name in Image.registered_extensions().values()]
    with warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(file, formats=formats)
            if max(image.size) > MAX_SIDE_LENGTH:
                raise Image.DecompressionBombError
            yield image
        except SdcliError:
            raise
        except Image.DecompressionBombError as error:
            exceeded_limits = (
                f"more pixels than {MAX_SQUARE_SIDE}x{MAX_SQUARE_SIDE}, or a side longer than {MAX_SIDE_LENGTH}"
            )
            raise InvalidMediaError(f"the image has {exceeded_limits}; downscale it first") from error
        except UnidentifiedImageError as error:
            raise InvalidMediaError(f"the file is damaged, or its format is not one of {', '.join(formats)}") from error
        except MemoryError as error:
            raise InvalidMediaError("there is not enough memory to decode the image; downscale it first") from error
        except Exception as error:  # the decoders share no exception type
            raise InvalidMediaError(f"the image is damaged: {' '.join(str(error).split())}") from error


def _read_png_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    """Return the color and EXIF chunks by type. Pillow skips cICP, and decodes the pixels to reach a trailing eXIf."""
    chunks: dict[bytes, bytes] = {}
    offset = PNG_SIGNATURE_BYTES
    while file.seek(offset) and len(prefix := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", prefix)
        if chunk_type == b"IEND":
            break
        if chunk_type in (*PNG_COLOR_CHUNKS, b"eXIf") and length <= MAX_CHUNK_BYTES:
            chunks.setdefault(chunk_type, file.read(length))
        offset += length + 12
    return chunks


def _is_lossy_webp(file: BinaryIO) -> bool:
    offset = RIFF_HEADER_BYTES
    while file.seek(offset) and len(prefix := file.read(8)) == 8:
        chunk_type, length = struct.unpack("<4sI", prefix)
        if chunk_type == b"VP8 ":
            return True
        offset += 8 + length + length % 2
    return False


def _read_orientation(image: Image.Image, png_chunks: Mapping[bytes, bytes]) -> int:
    if image.format == "TIFF":  # Pillow applies it while decoding
        return 1
    if b"eXIf" in png_chunks:
        image.info["exif"] = png_chunks[b"eXIf"]
    with suppress(Exception):  # viewers display an image whose EXIF is corrupt
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's override decodes the pixels
        if orientation in TRANSPOSITIONS:
            return int(orientation)
    return 1


def _can_convert_in_place(image: Image.Image) -> bool:
    """Return whether `image` can be overwritten. Other formats' plugins keep decoder state in a loaded image."""
    return image.format in ("JPEG", "MPO", "PNG") and image.mode == "RGB" and not image.has_transparency_data


def _get_pixel_bytes(image: Image.Image) -> int:
    if image.mode in ("1", "L", "P"):
        return 1
    return 2 if image.mode.startswith("I;16") else 4


def _estimate_decoder_bytes(image: Image.Image, file_bytes: int) -> int:
    """Return an upper bound on what the decoder allocates in addition to the decoded image."""
    pixel_count = image.width * image.height
    image_bytes = pixel_count * _get_pixel_bytes(image)
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        if not image.info.get("progressive"):
            return 0
        # libjpeg keeps every 16-bit DCT coefficient, at any draft scale.
        sampling = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
        return 2 * pixel_count * sum(sampling) // max(sampling)
    if image.format == "WEBP":  # two canvases, a copy of one, and two copies of the file
        return 12 * pixel_count + 2 * file_bytes
    if image.format == "AVIF":  # up to four 16-bit planes, and two RGBA buffers
        return 16 * pixel_count + 2 * file_bytes
    if image.format == "TIFF":  # the mapped file, and either a single strip of 16-bit samples or the transposed copy
        return 2 * image_bytes + file_bytes
    is_static_png = image.format == "PNG" and not getattr(image, "is_animated", False)
    is_uncompressed_bmp = image.format == "BMP" and not image.info.get("compression")
    return 0 if is_static_png or is_uncompressed_bmp else 2 * image_bytes  # frame disposal or run-length buffers


def _convert_in_bands(
    source: Image.Image, png_chunks: Mapping[bytes, bytes], factor: int, background: str | None
) -> Image.Image:
    """Convert and reduce by `factor` a band of rows at a time, so that no intermediate has the size of `source`."""
    is_high_bit_depth = source.mode.startswith(("I", "F"))
    is_32_bit = source.mode == "I" and not all(0 <= cast(int, limit) <= 0xFFFF for limit in source.getextrema())
    color_mode = "L" if is_high_bit_depth else COLOR_MODES.get(source.mode, "RGB")
    transform = build_transform(color_mode, source.info.get("icc_profile"), png_chunks)
    mode = "RGBA" if source.has_transparency_data and background is None else "RGB"
    size = math.ceil(source.width / factor), math.ceil(source.height / factor)
    result = source if factor == 1 and _can_convert_in_place(source) else Image.new(mode, size)
    row_count = factor * max(BAND_PIXELS // (source.width * factor), 1)
    for top in range(0, source.height, row_count):
        band = source.crop((0, top, source.width, min(top + row_count, source.height)))
        band = convert_to_8_bits(band, is_32_bit) if is_high_bit_depth else band
        if band.has_transparency_data:
            band = band.convert("LA" if color_mode == "L" else "RGBA")
        converted = transform(band.convert(color_mode))
        if band.has_transparency_data:
            converted.putalpha(band.getchannel("A"))
        converted = flatten_alpha(converted, background) if background else converted
        result.paste(converted.reduce(factor), (0, top // factor))
    result.info = {}  # a profile or an orientation must not be applied twice, nor reach the output
    return result
