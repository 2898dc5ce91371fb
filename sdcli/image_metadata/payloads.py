"""Decodes the bytes of an untrusted file to text and values, within size limits."""

import zlib
from typing import Any

from sdcli.checkpoints.limits import parse_json

MAX_PAYLOAD_BYTES = 32 << 20  # of one file, as stored and again after decompression
MAX_DEFLATE_RATIO = 1032
PREVIEW_BYTES = 64

Record = dict[str, Any]


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, or else as Latin-1. Writers often use UTF-8 where a format requires Latin-1 or ASCII."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def format_hex_preview(data: bytes) -> str:
    return data[:PREVIEW_BYTES].hex(" ") + (" ..." if len(data) > PREVIEW_BYTES else "")


class BoundedDecompressor:
    """Decompresses the chunks of one file, which share the limit MAX_PAYLOAD_BYTES."""

    def __init__(self) -> None:
        self.remaining_bytes = MAX_PAYLOAD_BYTES

    def decompress(self, data: bytes) -> bytes:
        """Decompress zlib or gzip `data`. Raise ValueError if it is corrupt or exceeds the remaining limit."""
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            result = stream.decompress(data, self.remaining_bytes + 1)
        except zlib.error as error:
            self.remaining_bytes = max(self.remaining_bytes - MAX_DEFLATE_RATIO * len(data), 0)  # assume the worst case
            raise ValueError(str(error)) from error
        if len(result) > self.remaining_bytes:
            self.remaining_bytes = 0
            raise ValueError(f"the decompressed data exceeds {MAX_PAYLOAD_BYTES >> 20} MiB")
        self.remaining_bytes -= len(result)
        if not stream.eof:
            raise ValueError("the compressed data is truncated")
        return result


def parse_json_object(text: object) -> Record:
    """Return the JSON object in `text`, or an empty dict for anything else. NaN, which ComfyUI writes, becomes None."""
    if not isinstance(text, str) or not text.lstrip().startswith("{"):
        return {}
    try:
        return parse_json(text, parse_constant=lambda _: None, strict=False)
    except ValueError:
        return {}


def parse_json_list(text: str) -> list[Any]:
    """Return the JSON list in `text`, or an empty list for anything else."""
    items = parse_json_object(f'{{"items": {text}}}').get("items")
    return items if isinstance(items, list) else []
