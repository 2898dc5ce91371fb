"""Bounded reads from an untrusted file, shared by the parsers of all container formats."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from sdcli.image_metadata.payloads import MAX_PAYLOAD_BYTES, PREVIEW_BYTES, Record, decode_text, format_hex_preview

MAX_ENTRIES = 200_000
TOO_MANY_ENTRIES_MESSAGE = f"the file has more than {MAX_ENTRIES:,} entries"
MAX_HEADERS = 1_000_000  # of one video, including the nested structures that are not listed
TRUNCATED_MESSAGE = "the file is truncated"

Entries = Iterator[tuple[Record, bool]]  # each entry, and whether it is metadata rather than structure


class CorruptFileError(Exception):
    """The file is truncated or malformed, or exceeds a limit, so parsing cannot continue."""


class ContainerReader:
    def __init__(self, file: BinaryIO, include_previews: bool) -> None:
        self.file = file
        self.include_previews = include_previews
        self.file_size = file.seek(0, os.SEEK_END)
        self.decoded_byte_count = 0
        self.header_count = 0

    def read_exact(self, byte_count: int) -> bytes:
        if len(data := self.file.read(byte_count)) < byte_count:
            raise CorruptFileError(TRUNCATED_MESSAGE)
        return data

    def read_payload(self, length: int, read_all: bool) -> bytes:
        """Return the next `length` bytes if `read_all`, or else enough of them for a preview, and seek past them."""
        end = self.file.tell() + length
        if end > self.file_size:
            raise CorruptFileError(TRUNCATED_MESSAGE)
        if read_all:
            self.decoded_byte_count += length
        if self.decoded_byte_count > MAX_PAYLOAD_BYTES:
            raise CorruptFileError(f"the file has more than {MAX_PAYLOAD_BYTES >> 20} MiB of metadata")
        data = self.file.read(length if read_all else min(length, PREVIEW_BYTES + 1))
        self.file.seek(end)
        return data

    def build_preview(self, payload: bytes, key: str = "raw_hex_preview") -> Record:
        return {key: format_hex_preview(payload)} if self.include_previews else {}

    def read_range(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` to `end`, which count toward MAX_PAYLOAD_BYTES."""
        self.file.seek(start)
        return self.read_payload(max(end - start, 0), read_all=True)

    def read_text(self, start: int, end: int) -> str:
        return decode_text(self.read_range(start, end).rstrip(b"\0"))

    def read_preview(self, start: int, end: int) -> Record:
        if not self.include_previews:
            return {}
        self.file.seek(start)
        return self.build_preview(self.file.read(min(end - start, PREVIEW_BYTES + 1)))

    def seek_header(self, offset: int) -> None:
        """Seek to the header of a chunk, box or element, which counts toward MAX_HEADERS."""
        self.header_count += 1
        if self.header_count > MAX_HEADERS:
            raise CorruptFileError(f"the file has more than {MAX_HEADERS:,} chunks, boxes or elements")
        if offset > self.file_size:
            raise CorruptFileError(TRUNCATED_MESSAGE)
        self.file.seek(offset)

    def check_end(self, end: int) -> None:
        """Raise DamageError if a structure extends past the end of the file."""
        if end > self.file_size:
            raise CorruptFileError(TRUNCATED_MESSAGE)


def build_tag_entry(name: str, text: str) -> Record:
    return {"entry_type": "tag", "name": name, "data": {"text": text}}
