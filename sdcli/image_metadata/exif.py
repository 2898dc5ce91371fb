"""Parses EXIF data into the records that sd-cli lists."""

import struct
from typing import Any

from sdcli.image_metadata.payloads import Record, decode_text, format_hex_preview

MAX_IFD_COUNT = 32
MAX_LISTED_BYTES = 1 << 20  # of one file's tags and numbers, which need far more memory as a list
TAG_BYTES, USER_COMMENT, XP_COMMENT = 12, 0x9286, 0x9C9C
# The tags that generators put parameters in. Writers use them in any IFD and with any type.
TEXT_TAGS = {
    USER_COMMENT: "UserComment",
    XP_COMMENT: "XPComment",
    0x10E: "ImageDescription",
    0x10F: "Make",
    0x110: "Model",
    0x927C: "MakerNote",
}
BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")
FIELD_TYPES = {
    1: ("BYTE", "B"),
    2: ("ASCII", "c"),
    3: ("SHORT", "H"),
    4: ("LONG", "I"),
    5: ("RATIONAL", "II"),
    6: ("SBYTE", "b"),
    7: ("UNDEFINED", "c"),
    8: ("SSHORT", "h"),
    9: ("SLONG", "i"),
    10: ("SRATIONAL", "ii"),
    13: ("IFD", "I"),
    129: ("UTF-8", "c"),
}
_TAG_NAME_TABLES = {
    "IFD": """100 ImageWidth 101 ImageLength 102 BitsPerSample 103 Compression 106 PhotometricInterpretation
        10E ImageDescription 10F Make 110 Model 111 StripOffsets 112 Orientation 115 SamplesPerPixel 11A XResolution
        11B YResolution 128 ResolutionUnit 131 Software 132 DateTime 13B Artist 8298 Copyright 8769 ExifIFDPointer
        8825 GPSInfoIFDPointer""",
    "Exif": """829A ExposureTime 829D FNumber 8827 ISOSpeedRatings 9000 ExifVersion 9003 DateTimeOriginal
        9004 DateTimeDigitized 9201 ShutterSpeedValue 9202 ApertureValue 9204 ExposureBiasValue 9209 Flash
        920A FocalLength 927C MakerNote 9286 UserComment A001 ColorSpace A002 PixelXDimension A003 PixelYDimension
        A005 InteroperabilityIFDPointer A402 ExposureMode A403 WhiteBalance A404 DigitalZoomRatio
        A405 FocalLengthIn35mmFilm A430 CameraOwnerName A431 BodySerialNumber A432 LensSpecification A433 LensMake
        A434 LensModel A435 LensSerialNumber""",
    "GPS": """0 GPSVersionID 1 GPSLatitudeRef 2 GPSLatitude 3 GPSLongitudeRef 4 GPSLongitude 5 GPSAltitudeRef
        6 GPSAltitude 7 GPSTimeStamp D GPSSpeed 11 GPSImgDirection 1D GPSDateStamp""",
    "Interop": """1 InteroperabilityIndex 2 InteroperabilityVersion 1000 RelatedImageFileFormat 1001 RelatedImageWidth
        1002 RelatedImageLength""",
}
TAG_NAMES = {
    ifd_type: {int(tag, 16): name for tag, name in zip(table.split()[::2], table.split()[1::2], strict=True)}
    for ifd_type, table in _TAG_NAME_TABLES.items()
}
CHILD_IFD_NAMES = {0x8769: "Exif", 0x8825: "GPS", 0xA005: "Interop", 0x14A: "SubIFD"}
TAG_NAMES["SubIFD"] = TAG_NAMES["IFD"]


def _is_utf_16(data: bytes) -> bool:
    """Detect UTF-16 without an encoding label: by its byte order mark, or by a label such as `Steps: ` in it."""
    return data[:2] in BYTE_ORDER_MARKS or b":\0 \0" in data


def _is_utf_8(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8 that has NUL bytes only at its end."""
    return b"\0" not in data.rstrip(b"\0") and decode_text(data).encode() == data


def _decode_comment(data: bytes, byte_order: str) -> str:
    """Return the text of a UserComment. `byte_order` is that of the TIFF container.

    Writers disagree on what follows `UNICODE`: UTF-16 in either byte order, regardless of the container's, or UTF-8.
    """
    label, body = data[:8], data[8:]
    if label == b"JIS\0\0\0\0\0":
        return body.decode("iso2022_jp", "replace").strip("\0")
    if label not in (b"UNICODE\0", b"ASCII\0\0\0", bytes(8)):
        body = data
    if body[:2] in BYTE_ORDER_MARKS:
        return body.decode("utf-16", "replace").strip("\0")
    if _is_utf_16(body) or (label == b"UNICODE\0" and not _is_utf_8(body)):
        # High bytes are zero more often than low bytes. On a tie, as without ASCII, use the container's order.
        zero_count_difference = body[::2].count(0) - body[1::2].count(0)
        is_big_endian = zero_count_difference > 0 if zero_count_difference else byte_order == ">"
        return body.decode("utf-16-be" if is_big_endian else "utf-16-le", "replace").strip("\0")
    return decode_text(body).strip("\0").removeprefix("\ufeff")


class ExifReader:
    """Parses the EXIF payloads of one file, which share the limit MAX_LISTED_BYTES."""

    def __init__(self, include_previews: bool) -> None:
        self.include_previews, self.remaining_listed_bytes = include_previews, MAX_LISTED_BYTES

    def parse_payload(self, payload: bytes) -> Record:
        """Return the `data` field of a container entry, or its `error` field if the header of `payload` is invalid."""
        self.data = payload.removeprefix(b"Exif\0\0")  # JPEG's label, which some writers put in other containers too
        if len(self.data) < 8 or self.data[:4] not in (b"II*\0", b"MM\0*"):
            return {"error": "Exif payload too small" if len(self.data) < 8 else "invalid TIFF header"}
        self.byte_order, order_name = ("<", "little_endian") if self.data[:2] == b"II" else (">", "big_endian")
        self.visited_offsets, self.warning = set[int](), ""
        self.remaining_value_bytes = 2 * len(self.data)  # values may overlap, so their sum could far exceed the file
        first_ifd = self._parse_ifd(self._unpack_values("I", 4)[0], "IFD0")
        data: Record = {"byte_order": order_name, "ifds": [first_ifd] if first_ifd else []}
        return {"data": data | ({"warning": self.warning} if self.warning else {})}

    def _unpack_values(self, struct_format: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack_from(self.byte_order + struct_format, self.data, offset)

    def _parse_ifd(self, offset: int, name: str) -> Record | None:
        """Return the IFD at `offset` with the IFDs that it links to; None if `offset` is 0 or invalid."""
        if not offset:
            return None
        if warning := self._validate_ifd(offset):
            self.warning = warning
            return None
        self.visited_offsets.add(offset)
        ifd_type, size = name.rstrip("01"), TAG_BYTES * self._unpack_values("H", offset)[0]
        self.remaining_listed_bytes -= size
        end = offset + 2 + size
        tags = {tag_offset: self._parse_tag(tag_offset, ifd_type) for tag_offset in range(offset + 2, end, TAG_BYTES)}
        children = [
            self._parse_ifd(self._unpack_values("I", tag_offset + 8)[0], CHILD_IFD_NAMES[tag["id"]])
            for tag_offset, tag in tags.items()
            if tag["id"] in CHILD_IFD_NAMES and "value" in tag and tag["count"] == 1
        ]
        has_next_offset = ifd_type == "IFD" and end + 4 <= len(self.data)  # some writers omit the last one
        next_ifd = self._parse_ifd(self._unpack_values("I", end)[0], "IFD1") if has_next_offset else None
        links = {"children": list(filter(None, children)), "next_ifd": next_ifd}
        return {"name": name, "tags": list(tags.values())} | {key: value for key, value in links.items() if value}

    def _validate_ifd(self, offset: int) -> str:
        """Return why the IFD at `offset` cannot be listed, or an empty string if it can."""
        if offset in self.visited_offsets:
            return "detected recursive IFD pointer"
        if len(self.visited_offsets) >= MAX_IFD_COUNT:
            return f"more than {MAX_IFD_COUNT} IFDs"
        if offset + 2 > len(self.data):
            return "IFD offset out of range"
        size = TAG_BYTES * self._unpack_values("H", offset)[0]
        if offset + 2 + size > len(self.data):
            return "IFD entries exceed Exif payload size"
        return "too many tags to list" if size > self.remaining_listed_bytes else ""

    def _parse_tag(self, tag_offset: int, ifd_type: str) -> Record:
        tag_id, type_code, count, pointer = self._unpack_values("HHII", tag_offset)
        type_name, struct_format = FIELD_TYPES.get(type_code, ("UNKNOWN", ""))
        tag = {
            "id": tag_id,
            "name": TAG_NAMES[ifd_type].get(tag_id, f"0x{tag_id:04X}"),
            "type": type_name,
            "count": count,
        }
        if not struct_format:
            return tag | {"error": "unsupported Exif type"}
        size = count * struct.calcsize(self.byte_order + struct_format)
        start = tag_offset + 8 if size <= 4 else pointer
        if start + size > len(self.data) or size > self.remaining_value_bytes:
            return tag | {"error": "Exif value points outside payload"}
        self.remaining_value_bytes -= size
        raw = self.data[start : start + size]
        if tag_id == XP_COMMENT:
            tag["text"] = raw.decode("utf-16-le", "replace").strip("\0")
        elif tag_id == USER_COMMENT or (tag_id in TEXT_TAGS and (struct_format != "c" or _is_utf_16(raw))):
            tag["text"] = _decode_comment(raw, self.byte_order)
        value: Any
        if struct_format == "c":
            value = decode_text(raw if type_name == "UNDEFINED" else raw.rstrip(b"\0"))
        elif size > self.remaining_listed_bytes:
            return tag | {"error": "too many numbers to list"}
        else:
            self.remaining_listed_bytes -= size
            values = [_format_number(*parts) for parts in struct.iter_unpack(self.byte_order + struct_format, raw)]
            value = values[0] if count == 1 else values
        if self.include_previews and raw:
            value = {"decoded": value, "raw_hex_preview": format_hex_preview(raw)}
        return tag | {"value": value}


def _format_number(value: int, denominator: int | None = None) -> int | str:
    if denominator is None:
        return value
    return f"{value}/{denominator}" + (f" ({value / denominator:f})" if denominator else "")
