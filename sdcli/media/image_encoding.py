"""Encodes an image and its metadata as a PNG, JPEG or WebP file."""

import html
import io
import json
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from sdcli.errors import OutputError
from sdcli.media.alpha import flatten_alpha
from sdcli.media.output_files import IMAGE_FORMATS

QUALITY = 90
JPEG_TEXT_BYTES = 62_000  # of a segment's 65,533; the rest is for headers and for fields that are added later
XMP_TEMPLATE = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:sdcpp="https://github.com/leejet/stable-diffusion.cpp/ns/1.0/">'
    "{}</rdf:Description></rdf:RDF></x:xmpmeta>"
)
INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
LATIN_1_TEXT = re.compile("[\n -~\xa0-\xff]*")
UTF_8_SEQUENCE = re.compile("[\xc2-\xf4][\xa0-\xbf]")  # readers try UTF-8 first, as many writers put it in tEXt
EXIF_ASCII, EXIF_LONG, EXIF_UNDEFINED = 2, 4, 7
TIFF_HEADER = b"MM\0*\0\0\0\x08"
# The PNG keywords that are not lower-case.
PNG_KEYWORDS = {key.lower(): key for key in ("Comment", "Description", "Software", "Source", "Dream")}
COMMENT_KEYS = ("usercomment", "xpcomment", "imagedescription", "makernote")  # EXIF tags equivalent to `parameters`
# In order of precedence, the texts that can be a JPEG's or WebP's EXIF UserComment.
PRIMARY_KEYS = ("parameters", "invokeai_metadata", "sd-metadata", *COMMENT_KEYS, "comment", "description", "dream")
NOVELAI_KEYS = ("comment", "description", "software", "source")
COMFYUI_TAGS = {"workflow": ExifTags.Base.Make, "prompt": ExifTags.Base.Model}

Metadata = str | Mapping[str, str]  # the parameters text, or several texts by lower-case name
ExifTag = tuple[int, int, bytes]  # ID, type and value


def get_image_format(path: Path) -> str:
    return IMAGE_FORMATS.get(path.suffix.lower(), "PNG")


def check_embeddable(path: Path, metadata: Metadata) -> None:
    """Raise OutputError if `metadata` exceeds the size limit of the format of `path`."""
    if get_image_format(path) != "JPEG":
        return
    framing_bytes = len(_build_exif([], ""))
    if max(map(len, build_metadata_options("JPEG", metadata).values())) - framing_bytes > JPEG_TEXT_BYTES:
        subject = "the prompts are" if isinstance(metadata, str) else f"-o {path}: the input's metadata is"
        raise OutputError(f"{subject} too long to embed in a JPEG; save a PNG, or pass --disable-image-metadata")


def encode_image(image: Image.Image, path: Path, metadata: Metadata | None) -> bytes:
    """Return `image` and `metadata` encoded in the format that the extension of `path` selects."""
    image_format, buffer = get_image_format(path), io.BytesIO()
    image = flatten_alpha(image, "white") if image_format == "JPEG" else image
    options = {} if metadata is None else build_metadata_options(image_format, metadata)
    image.save(buffer, image_format, quality=QUALITY, **options)
    return buffer.getvalue()


def build_metadata_options(image_format: str, metadata: Metadata) -> dict[str, Any]:
    """Return the options of `Image.save` that store each text of `metadata` where its generator reads it."""
    texts = {"parameters": metadata} if isinstance(metadata, str) else dict(metadata)
    if image_format == "PNG":
        return {"pnginfo": _build_png_chunks(texts)}
    graph_tags: list[ExifTag] = [
        (tag_id, EXIF_ASCII, f"{key}:{texts.pop(key)}\0".encode())
        for key, tag_id in COMFYUI_TAGS.items()
        if texts.get(key, "").lstrip().startswith("{")
    ]
    if "comment" in texts and texts.keys() & NOVELAI_KEYS[1:]:  # NovelAI's layout for these formats
        record = {PNG_KEYWORDS[key]: texts.pop(key) for key in NOVELAI_KEYS if key in texts}
        texts.setdefault("usercomment", json.dumps(record))
    primary_text = next((texts.pop(key) for key in PRIMARY_KEYS if key in texts), None)
    # A1111 reads EXIF; sd-cli reads a JPEG's comment or a WebP's XMP.
    options = {"exif": _build_exif(graph_tags, primary_text)}
    if primary_text is not None and image_format == "JPEG":
        options["comment"] = f"parameters\0{primary_text}\0".encode()
    elif primary_text is not None:
        texts = {"parameters": primary_text} | texts
    return options | ({"xmp": _build_xmp(texts)} if texts else {})


def _build_png_chunks(texts: Mapping[str, str]) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    parameters_key = next((key for key in ("parameters", *COMMENT_KEYS) if key in texts), None)
    for key, text in texts.items():
        keyword = "parameters" if key == parameters_key else PNG_KEYWORDS.get(key, key)
        is_latin_1 = LATIN_1_TEXT.fullmatch(text) and not UTF_8_SEQUENCE.search(text)
        if is_latin_1:
            chunks.add_text(keyword, text)
        else:
            chunks.add_itxt(keyword, text)
    return chunks


def _build_xmp(texts: Mapping[str, str]) -> bytes:
    escaped = {
        key: html.escape(INVALID_XML_CHARACTER.sub("\ufffd", text)).replace("\r", "&#13;")
        for key, text in texts.items()
    }
    return XMP_TEMPLATE.format("".join(f"<sdcpp:{key}>{text}</sdcpp:{key}>" for key, text in escaped.items())).encode()


def _build_exif(tags: list[ExifTag], comment: str | None) -> bytes:
    """Return an EXIF block with `tags` in IFD0 and `comment` as the UserComment.

    Pillow would give the comment the type BYTE, not UNDEFINED, and other readers would show a list of numbers.
    """

    def build_first_ifd(exif_offset: int) -> bytes:
        return _build_ifd([*tags, (ExifTags.IFD.Exif, EXIF_LONG, exif_offset.to_bytes(4))], len(TIFF_HEADER))

    exif_tags: list[ExifTag] = [(ExifTags.Base.ExifVersion, EXIF_UNDEFINED, b"0232")]  # from 3.0, UNICODE means UTF-8
    if comment is not None:
        exif_tags.append((ExifTags.Base.UserComment, EXIF_UNDEFINED, b"UNICODE\0" + comment.encode("utf-16-be")))
    offset = len(TIFF_HEADER) + len(build_first_ifd(0))
    return b"Exif\0\0" + TIFF_HEADER + build_first_ifd(offset) + _build_ifd(exif_tags, offset)


def _build_ifd(tags: list[ExifTag], offset: int) -> bytes:
    """Return an IFD to be stored at `offset`, followed by the values that exceed an entry's four bytes."""
    entries, values, values_offset = b"", b"", offset + 2 + 12 * len(tags) + 4
    for tag_id, value_type, value in tags:
        count = len(value) // 4 if value_type == EXIF_LONG else len(value)
        is_inline = len(value) <= 4
        field = value if is_inline else (values_offset + len(values)).to_bytes(4)
        entries += struct.pack(">HHI4s", tag_id, value_type, count, field)
        values += b"" if is_inline else value + bytes(len(value) % 2)
    return struct.pack(">H", len(tags)) + entries + bytes(4) + values
