"""Extracts the named texts of an image or video from its chunks, tags, EXIF, XMP and alpha channel."""

import html
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

from sdcli.image_metadata.exif import TEXT_TAGS
from sdcli.image_metadata.payloads import BoundedDecompressor, Record, decode_text
from sdcli.image_metadata.settings_line import iterate_numbered_keys

Texts = dict[str, str]  # by lower-case name; a repeated name is numbered, as in `comment 2`
MAX_TEXTS_PER_NAME = 8
VIDEO_TAG_NAMES = {
    "ICMT": "comment",
    "©cmt": "comment",
    "com.apple.quicktime.comment": "comment",
    "desc": "description",
    "©des": "description",
    "com.apple.quicktime.description": "description",
}

# As an element, which may wrap its text in a list of languages, or as an attribute.
XMP_PROPERTY = re.compile(
    r"[<\s](?:sdcpp|exif|dc):(parameters|UserComment|description)"
    r"""(?:>(?:\s*+<rdf:[^<>]*>)*+([^<]*)|="([^<"]*)"|='([^<']*)')"""
)
OVERLONG_CHARACTER_REFERENCE = re.compile(r"&(?=#\d{9})")  # html.unescape raises on very long ones
COMFYUI_LABEL = re.compile(r"(prompt|workflow):\s*(?=\{)", re.IGNORECASE)  # ComfyUI's prefix in EXIF camera tags
STEALTH_PLAIN, STEALTH_COMPRESSED = b"stealth_pnginfo", b"stealth_pngcomp"
LOWEST_BIT = bytes(b"01"[value & 1] for value in range(256))
MAX_STEALTH_PIXELS = 64 << 20


def extract_texts(entries: Iterable[Record]) -> Texts:
    """Return the texts in `entries` that are not blank, up to MAX_TEXTS_PER_NAME for each name."""
    texts: Texts = {}
    for entry in entries:
        for name, text in _extract_entry_texts(entry):
            keys = islice(iterate_numbered_keys(name.lower()), MAX_TEXTS_PER_NAME)
            if text.strip() and (key := next((key for key in keys if key not in texts), None)):
                texts[key] = text
    return texts


def _extract_entry_texts(entry: Record) -> Iterator[tuple[str, str]]:
    data = entry.get("data", {})
    if xml := data.get("xml") or (data.get("keyword") == "XML:com.adobe.xmp" and data.get("text")):
        for match in XMP_PROPERTY.finditer(xml):
            yield match[1], html.unescape(OVERLONG_CHARACTER_REFERENCE.sub("&amp;", match[match.lastindex or 0]))
    elif "text" in data:
        name = data.get("keyword") or data.get("label") or entry.get("name") or "comment"
        yield VIDEO_TAG_NAMES.get(name, name), data["text"]
    for ifd in data.get("ifds", ()):
        yield from _extract_exif_texts(ifd)


def _extract_exif_texts(ifd: Record) -> Iterator[tuple[str, str]]:
    """Yield the texts of an IFD and of every IFD that it links to."""
    for tag in ifd["tags"]:
        value = tag.get("text", tag.get("value"))
        value = value["decoded"] if isinstance(value, dict) else value
        if isinstance(value, str):
            label = COMFYUI_LABEL.match(value)
            name = label[1] if label else TEXT_TAGS.get(tag["id"], tag["name"])
            yield name, value[label.end() if label else 0 :].strip("\0")
    for linked_ifd in filter(None, (*ifd.get("children", ()), ifd.get("next_ifd"))):
        yield from _extract_exif_texts(linked_ifd)


def read_alpha_channel_text(file: BinaryIO) -> str | None:
    """Return the text that NovelAI and A1111 extensions store in the alpha channel of `file`, or None.

    It is stored in the least significant bits, in column-major order.
    """
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=("PNG", "WEBP")) as image:
            if image.width * image.height > MAX_STEALTH_PIXELS:
                return None
            bits = image.getchannel("A").transpose(Image.Transpose.TRANSPOSE).tobytes()

        def read_bytes(start: int, byte_count: int) -> bytes:
            return int(bits[8 * start : 8 * (start + byte_count)].translate(LOWEST_BIT), 2).to_bytes(byte_count)

        signature, header_length = read_bytes(0, len(STEALTH_PLAIN)), len(STEALTH_PLAIN) + 4
        length = int.from_bytes(read_bytes(len(signature), 4)) // 8
        if signature not in (STEALTH_PLAIN, STEALTH_COMPRESSED) or 8 * (header_length + length) > len(bits):
            return None
        payload = read_bytes(header_length, length)
        return decode_text(payload if signature == STEALTH_PLAIN else BoundedDecompressor().decompress(payload))
    except Exception:  # Pillow's decoders share no exception type, and an undecodable image has no text
        return None
