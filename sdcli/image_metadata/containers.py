"""Detects the container format of an image or video, and lists its entries."""

from dataclasses import dataclass, field
from typing import BinaryIO

from sdcli.errors import InvalidMediaError
from sdcli.image_metadata import avi, matroska, mp4
from sdcli.image_metadata.image_formats import PNG_SIGNATURE, ImageReader
from sdcli.image_metadata.payloads import Record
from sdcli.image_metadata.reader import (
    MAX_ENTRIES,
    TOO_MANY_ENTRIES_MESSAGE,
    ContainerReader,
    CorruptFileError,
    Entries,
)

VIDEO_SUFFIXES = (".avi", ".webm", ".mkv", ".mp4", ".m4v", ".mov")
FORMAT_NAMES = "PNG, JPEG, WebP, AVI, WebM, Matroska, MP4 or MOV"


@dataclass
class ContainerListing:
    format: str
    entries: list[Record] = field(default_factory=list)
    metadata: list[Record] = field(default_factory=list)  # the entries that are not structural
    has_alpha: bool = False
    doc_type: str | None = None  # of a Matroska or WebM file
    parse_error: str | None = None  # why the entries stop early


def list_entries(file: BinaryIO, include_previews: bool = False) -> ContainerListing:
    """Return the entries of `file`, with hex previews of their payloads if `include_previews`.

    Raise InvalidMediaError for an unknown format. For a corrupt file, set `parse_error` and return the entries that
    precede the error.
    """
    format_name, reader, entries = _open_container(file, include_previews)
    listing = ContainerListing(format_name)
    try:
        for entry, is_metadata in entries:
            if len(listing.entries) == MAX_ENTRIES:
                raise CorruptFileError(TOO_MANY_ENTRIES_MESSAGE)
            listing.entries.append(entry)
            if is_metadata:
                listing.metadata.append(entry)
    except CorruptFileError as error:
        listing.parse_error = str(error)
    if isinstance(reader, ImageReader):
        listing.has_alpha = reader.has_alpha
    elif isinstance(reader, matroska.MatroskaReader):
        listing.format, listing.doc_type = reader.doc_type.upper(), reader.doc_type
    return listing


def _open_container(file: BinaryIO, include_previews: bool) -> tuple[str, ContainerReader, Entries]:
    header = file.read(12)
    riff_type = header[8:] if header.startswith(b"RIFF") else None
    image_reader = ImageReader(file, include_previews)
    if header.startswith(PNG_SIGNATURE):
        return "PNG", image_reader, image_reader.read_png_entries()
    if header.startswith(b"\xff\xd8"):
        return "JPEG", image_reader, image_reader.read_jpeg_entries()
    if riff_type == b"WEBP":
        return "WEBP", image_reader, image_reader.read_webp_entries()
    if riff_type == b"AVI ":
        avi_reader = avi.AviReader(file, include_previews)
        return "AVI", avi_reader, avi_reader.read_entries()
    if header.startswith(matroska.SIGNATURE):
        matroska_reader = matroska.MatroskaReader(file, include_previews)
        return "MATROSKA", matroska_reader, matroska_reader.read_entries()
    if mp4.SIGNATURE.match(header):
        mp4_reader = mp4.Mp4Reader(file, include_previews)
        return "MP4", mp4_reader, mp4_reader.read_entries()
    raise InvalidMediaError(f"the input is not a {FORMAT_NAMES} file")
