import hashlib
import io
import os
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from sdcli.errors import InvalidMediaError
from sdcli.media import image_io
from sdcli.media.header import FORMATS
from sdcli.media.image_io import read_image

NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_GREEN_SWAP_PROFILE = SRGB.replace(b"rXYZ", b"....", 1).replace(b"gXYZ", b"rXYZ", 1).replace(b"....", b"gXYZ", 1)


def encode_pixels(image, image_format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def build_png_with_declared_size(width, height):
    data = encode_pixels(NOISE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


@pytest.fixture
def decode_pixels(path):
    def decode_pixels(image, image_format="PNG", background="white", **options):
        path.write_bytes(encode_pixels(image, image_format, **options))
        input_image = read_image("--init-img", str(path))
        decoded = input_image.open(background)
        assert (decoded.mode, decoded.size, decoded.info) == ("RGB", (input_image.width, input_image.height), {})
        return np.asarray(decoded, int)

    return decode_pixels


@pytest.mark.parametrize("image_format", FORMATS)
def test_format_is_detected_from_file_content(decode_pixels, image_format):
    if image_format not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {image_format}")
    assert np.abs(decode_pixels(Image.new("RGB", (24, 16), (200, 100, 50)), image_format) - (200, 100, 50)).max() <= 3


@pytest.mark.parametrize(("image_format", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
@pytest.mark.parametrize(("orientation", "expected"), [(2, NOISE[:, ::-1]), (6, np.rot90(NOISE, -1))])
def test_orientation_is_applied_once(decode_pixels, image_format, options, orientation, expected):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(decode_pixels(NOISE, image_format, exif=exif, **options), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exif", [b"junk", b"II*\0\x08\0\0\0\xff\xff"])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_corrupt_exif_is_ignored_without_warning(decode_pixels, image_format, exif):
    assert decode_pixels(NOISE, image_format, exif=b"Exif\0\0" + exif).shape == NOISE.shape


@pytest.mark.parametrize(
    ("mode", "value", "image_format", "expected"),
    [
        ("1", 1, "PNG", 255),
        ("L", 77, "PNG", 77),
        ("LA", (77, 51), "PNG", 219),
        ("P", (10, 20, 30), "PNG", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 254), "PNG", (10, 20, 30)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("I;16", 100 * 257, "PNG", 100),
        ("I;16B", 100 * 257, "TIFF", 100),
        ("I", 100 * 257, "TIFF", 100),
        ("I", 100 << 24, "TIFF", 100),
        ("F", 0.2, "TIFF", 51),
    ],
)
def test_all_pixel_modes_are_converted_to_rgb(decode_pixels, mode, value, image_format, expected):
    assert (decode_pixels(Image.new(mode, (8, 8), value), image_format) == expected).all()


@pytest.mark.parametrize(("background", "expected"), [("white", [255, 224, 100]), ("black", [0, 20, 100])])
@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_is_composited_over_background(decode_pixels, background, expected, channels):
    pixels = np.array([[[100] * channels + [alpha] for alpha in (0, 51, 255)]], np.uint8)
    assert decode_pixels(pixels, background=background)[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("image", "key"),
    [
        (Image.fromarray(np.array([[7, 100]], np.uint8)), 7),
        (Image.fromarray(np.array([[7, 100]], np.uint8)).convert("P"), 7),
        (Image.fromarray(np.array([[7, 100]], np.uint8)).convert("RGB"), (7, 7, 7)),
        (Image.fromarray(np.array([[700, 100 * 257]], np.uint16)), 700),
    ],
)
def test_color_key_is_composited_over_background(decode_pixels, image, key):
    assert decode_pixels(image, transparency=key)[0, :, 0].tolist() == [255, 100]


def test_icc_profile_is_applied(decode_pixels):
    assert np.abs(decode_pixels(NOISE, icc_profile=RED_GREEN_SWAP_PROFILE) - NOISE[..., [1, 0, 2]]).max() <= 2


@pytest.mark.parametrize("profile", [SRGB, SRGB[:200], b"invalid"], ids=["sRGB", "truncated", "invalid"])
def test_srgb_and_unusable_profiles_change_nothing(decode_pixels, profile):
    assert np.array_equal(decode_pixels(NOISE, icc_profile=profile), NOISE)
    assert np.array_equal(decode_pixels(NOISE[..., 0], icc_profile=profile)[..., 1], NOISE[..., 0])


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "TIFF"])
def test_animation_decodes_to_first_frame(decode_pixels, image_format):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    assert (decode_pixels(first, image_format, save_all=True, append_images=[second]) == (255, 0, 0)).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"some words", "not one of PNG, JPEG"),
        (encode_pixels(NOISE, "PPM"), "not one of PNG, JPEG"),
        (encode_pixels(NOISE)[:-200], "is damaged"),
        (encode_pixels(NOISE, "JPEG")[:-50], "is damaged"),
        (encode_pixels(NOISE, "WEBP")[:-50], "is damaged"),
        (build_png_with_declared_size(16385, 16384), "more pixels than 16384x16384"),
    ],
    ids=["missing", "empty", "text", "PPM", "truncated PNG", "truncated JPEG", "truncated WebP", "oversized"],
)
def test_invalid_file_raises_one_line_error_with_flag(path, data, message):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InvalidMediaError, match=message) as error_info:
        read_image("--mask", str(path)).open()
    assert str(error_info.value).startswith(f"--mask {path}: ") and "\n" not in str(error_info.value)


def test_file_above_size_limit_is_rejected(path, monkeypatch):
    monkeypatch.setattr(image_io, "MAX_BYTES", 100)
    path.write_bytes(encode_pixels(NOISE))
    with pytest.raises(InvalidMediaError, match="too large"):
        read_image("--mask", str(path))


def test_input_images_compare_by_content_and_detect_modification(path, tmp_path):
    for file in (path, tmp_path / "copy"):
        file.write_bytes(encode_pixels(NOISE))
    image = read_image("--init-img", str(path))
    assert (image.digest, image.piped_data) == (hashlib.sha256(encode_pixels(NOISE)).hexdigest()[:10], None)
    assert len({image, read_image("--mask", str(tmp_path / "copy"))}) == 1
    path.write_bytes(encode_pixels(255 - NOISE))
    assert image != read_image("--init-img", str(path))
    with pytest.raises(InvalidMediaError, match=r"^--init-img .*image: the file has changed"):
        image.open()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_a_fifo_is_read_once(path):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[encode_pixels(NOISE)], daemon=True).start()
    image = read_image("--init-img", str(path))
    path.unlink()
    assert np.array_equal(image.open(), NOISE) and np.array_equal(image.open(), NOISE)


def test_stdin_is_read_and_large_libraries_are_imported_lazily():
    script = """
import sys
from sdcli.media.image_io import read_image
assert not {"PIL", "numpy"} & sys.modules.keys()
sys.stdout.buffer.write(read_image("--init-img", "-").open().tobytes())
import sdcli.media.canny, sdcli.media.resize
assert "torch" not in sys.modules
"""
    root = Path(__file__).parents[2]
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=encode_pixels(NOISE), cwd=root) == NOISE.tobytes()
    )


def build_chunks(**payloads):
    chunks = PngImagePlugin.PngInfo()
    for chunk_type, payload in payloads.items():
        chunks.add(chunk_type.encode(), payload)
    return chunks


LINEAR_GAMMA, SRGB_GAMMA = struct.pack(">I", 100_000), struct.pack(">I", 45_455)
P3_CHROMATICITIES = struct.pack(">8I", 31_270, 32_900, 68_000, 32_000, 26_500, 69_000, 15_000, 6_000)
P3_OF_SRGB_RED = (234, 51, 35)


@pytest.mark.parametrize(
    ("payloads", "stored", "expected"),
    [
        ({"gAMA": LINEAR_GAMMA}, (0, 55, 128), (0, 128, 188)),
        ({"cICP": bytes([1, 8, 0, 1])}, (0, 55, 128), (0, 128, 188)),
        ({"cICP": bytes([1, 13, 0, 0])}, (16, 126, 235), (0, 128, 255)),
        ({"cICP": bytes([12, 13, 0, 1]), "gAMA": LINEAR_GAMMA}, P3_OF_SRGB_RED, (255, 0, 0)),
        ({"gAMA": SRGB_GAMMA, "cHRM": P3_CHROMATICITIES}, P3_OF_SRGB_RED, (255, 0, 0)),
    ],
)
def test_png_color_chunks_are_applied_except_to_data(decode_pixels, path, payloads, stored, expected):
    pixels = decode_pixels(Image.new("RGB", (4, 4), stored), pnginfo=build_chunks(**payloads))
    assert np.abs(pixels - expected).max() <= 2
    assert read_image("--mask", str(path)).open(is_data=True).getpixel((0, 0)) == stored


@pytest.mark.parametrize(
    "payloads",
    [
        {"gAMA": SRGB_GAMMA},
        {"gAMA": SRGB_GAMMA, "cHRM": bytes(32)},
        {"gAMA": bytes(4)},
        {"gAMA": LINEAR_GAMMA, "sRGB": b"\0"},
        {"cICP": bytes([1, 13, 0, 1])},
    ],
)
def test_png_chunks_that_mean_srgb_change_nothing(decode_pixels, payloads):
    assert np.array_equal(decode_pixels(NOISE, pnginfo=build_chunks(**payloads)), NOISE)


def test_an_hdr_png_is_rejected(decode_pixels):
    with pytest.raises(
        InvalidMediaError, match=r"^--init-img .*transfer 16\) is HDR or unsupported; export it as sRGB"
    ):
        decode_pixels(NOISE, pnginfo=build_chunks(cICP=bytes([9, 16, 0, 1])))


def test_an_exif_chunk_after_the_pixels_is_applied(path):
    exif, png = Image.Exif(), encode_pixels(NOISE)
    exif[ExifTags.Base.Orientation] = 6
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    path.write_bytes(png[:-12] + chunk.getvalue() + png[-12:])
    assert np.array_equal(read_image("--init-img", str(path)).open(), np.rot90(NOISE, -1))
