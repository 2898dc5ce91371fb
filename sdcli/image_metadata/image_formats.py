"""Lists the chunks of a PNG or WebP file and the segments of a JPEG, with sd-cli's keys. Pixel data is skipped."""

import os
import struct
import zlib
from typing import BinaryIO

from sdcli.image_metadata.exif import ExifReader
from sdcli.image_metadata.payloads import BoundedDecompressor, Record, decode_text
from sdcli.image_metadata.reader import (
    MAX_ENTRIES,
    TOO_MANY_ENTRIES_MESSAGE,
    TRUNCATED_MESSAGE,
    ContainerReader,
    CorruptFileError,
    Entries,
)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_STRUCTURAL_CHUNKS = ("IHDR", "PLTE", "IDAT", "IEND")
PNG_FIELDS = {
    "IHDR": (">IIBBBBB", "width height bit_depth color_type compression_method filter_method interlace_method"),
    "gAMA": (">I", "gamma_times_100000"),
    "sRGB": (">B", "rendering_intent"),
    "pHYs": (">IIB", "pixels_per_unit_x pixels_per_unit_y unit_specifier"),
    "tIME": (">HBBBBB", "year month day hour minute second"),
    "cHRM": (">8I", "white_point_x white_point_y red_x red_y green_x green_y blue_x blue_y"),
}
PNG_TEXT_CHUNKS = ("tEXt", "comf")  # ComfyUI writes the second in animated PNGs
PNG_DECODED_CHUNKS = (*PNG_FIELDS, *PNG_TEXT_CHUNKS, "zTXt", "iTXt", "iCCP", "eXIf")
JPEG_END, SEARCH_BYTES = b"\xff\xd9", 1 << 20
JPEG_COMMENT_LABELS = ("parameters", "dgl")
JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
WEBP_METADATA_CHUNKS = ("ICCP", "EXIF", "XMP")
WEBP_FLAGS = {"icc_profile": 0x20, "alpha": 0x10, "exif": 0x08, "xmp": 0x04, "animation": 0x02}


def _unpack_fields(struct_format: str, names: str, payload: bytes) -> Record:
    return dict(zip(names.split(), struct.unpack_from(struct_format, payload), strict=True))


def _get_marker_name(marker: int) -> str:
    if marker == 0xFE:
        return "COM"
    return f"APP{marker - 0xE0}" if marker >> 4 == 0xE else f"0x{marker:X}"


class ImageReader(ContainerReader):
    def __init__(self, file: BinaryIO, include_previews: bool) -> None:
        super().__init__(file, include_previews)
        self.decompressor = BoundedDecompressor()
        self.exif_reader = ExifReader(include_previews)
        self.has_alpha = False

    def read_png_entries(self) -> Entries:
        self.file.seek(len(PNG_SIGNATURE))
        name = ""
        while name != "IEND":
            length, chunk_type = struct.unpack(">I4s", self.read_exact(8))
            if not chunk_type.isalpha():
                raise CorruptFileError(f"the chunk header before byte {self.file.tell()} is invalid")
            name = chunk_type.decode()
            entry = {"entry_type": "chunk", "name": name, "length": length, "critical": name[0].isupper()}
            if name in PNG_DECODED_CHUNKS and self.file.tell() + length + 4 > self.file_size:
                payload = self.read_payload(min(length, self.file_size - self.file.tell()), read_all=True)
                yield entry | self._parse_png_chunk(name, payload), True
                raise CorruptFileError(TRUNCATED_MESSAGE)
            payload = self.read_payload(length, read_all=name in PNG_DECODED_CHUNKS)
            entry["crc"] = int.from_bytes(self.read_exact(4))
            if name in PNG_DECODED_CHUNKS and zlib.crc32(chunk_type + payload) != entry["crc"]:
                entry["error"] = "checksum mismatch"
            yield entry | self._parse_png_chunk(name, payload), name not in PNG_STRUCTURAL_CHUNKS

    def _parse_png_chunk(self, name: str, payload: bytes) -> Record:
        if name in PNG_FIELDS and len(payload) == struct.calcsize(PNG_FIELDS[name][0]):
            data = _unpack_fields(*PNG_FIELDS[name], payload)
            self.has_alpha |= data.get("color_type") in (4, 6)
            return {"data": data}
        if name == "eXIf":
            return self.exif_reader.parse_payload(payload)
        keyword, _, remainder = payload.partition(b"\0")
        if name in PNG_TEXT_CHUNKS:
            return {"data": {"keyword": decode_text(keyword), "text": decode_text(remainder)}}
        if name not in ("zTXt", "iTXt", "iCCP") or len(remainder) < 2:
            return self.build_preview(payload)
        data = {
            "profile_name" if name == "iCCP" else "keyword": decode_text(keyword),
            "compression_method": remainder[0],
        }
        body, is_compressed = remainder[1:], True
        if name == "iTXt":
            language, translated, body = [*remainder[2:].split(b"\0", 2), b"", b""][:3]
            data |= {"compression_flag": remainder[0], "compression_method": remainder[1]}
            data |= {"language_tag": decode_text(language), "translated_keyword": decode_text(translated)}
            is_compressed = remainder[0] == 1
        try:
            body = self.decompressor.decompress(body) if is_compressed else body
        except ValueError as error:
            return {"data": data | {"decompression_error": str(error)}}
        if name == "iCCP":
            return {"data": data | {"profile_size": len(body)} | self.build_preview(body, "profile_hex_preview")}
        return {"data": data | {"text": decode_text(body)}}

    def read_jpeg_entries(self) -> Entries:
        self.file.seek(2)
        for _ in range(MAX_ENTRIES):
            marker_prefix, marker = self.read_exact(2)
            if marker_prefix != 0xFF:
                raise CorruptFileError(f"the segment marker before byte {self.file.tell()} is invalid")
            if marker in (0xD9, 0xDA):  # end of image, or start of scan
                self.file.seek(-2, os.SEEK_CUR)
                self._check_jpeg_end()
                return
            if marker == 0xFF:  # padding
                self.file.seek(-1, os.SEEK_CUR)
            elif marker != 0x01 and not 0xD0 <= marker <= 0xD7:
                if (length := int.from_bytes(self.read_exact(2)) - 2) < 0:
                    raise CorruptFileError(f"the segment length before byte {self.file.tell()} is invalid")
                name = _get_marker_name(marker)
                content = self._parse_jpeg_segment(name, self.read_payload(length, read_all=True))
                yield {"entry_type": "segment", "marker": name, "length": length} | content, not name.startswith("0x")
        raise CorruptFileError(TOO_MANY_ENTRIES_MESSAGE)

    def _check_jpeg_end(self) -> None:
        """Raise CorruptFileError unless the rest of the file has an end-of-image marker. Data may follow it."""
        data = b""
        while JPEG_END not in data:
            data = data[-1:] + self.read_exact(1) + self.file.read(SEARCH_BYTES)

    def _parse_jpeg_segment(self, name: str, payload: bytes) -> Record:
        data: Record
        if name == "COM":
            text = decode_text(payload).rstrip("\0")
            label, separator, remainder = text.partition("\0")
            data = {"label": label, "text": remainder} if separator and label in JPEG_COMMENT_LABELS else {"text": text}
        elif name == "APP0" and payload.startswith(b"JFIF\0"):
            names = "version_major version_minor density_units x_density y_density"
            data = {"identifier": "JFIF"} | _unpack_fields(">5xBBBHH", names, payload.ljust(12, b"\0"))
        elif name == "APP1" and payload.startswith(b"Exif\0\0"):
            return self.exif_reader.parse_payload(payload)
        elif name == "APP1" and payload.startswith(JPEG_XMP):
            data = {"type": "XMP", "xml": decode_text(payload.removeprefix(JPEG_XMP))}
        elif name == "APP2" and payload.startswith(b"ICC_PROFILE\0") and len(payload) >= 14:
            data = {"type": "ICC_PROFILE", "profile_size": len(payload) - 14}
            data |= _unpack_fields("12xBB", "sequence_no sequence_count", payload)
            data |= self.build_preview(payload[14:], "profile_hex_preview")
        elif name == "APP14" and payload.startswith(b"Adobe") and len(payload) >= 12:
            data = {"identifier": "Adobe"} | _unpack_fields(">5xHHHB", "version flags0 flags1 color_transform", payload)
        else:
            return self.build_preview(payload)
        return {"data": data}

    def read_webp_entries(self) -> Entries:
        self.file.seek(4)
        end = int.from_bytes(self.read_exact(8)[:4], "little") + 8
        while self.file.tell() < end:
            chunk_type, length = struct.unpack("<4sI", self.read_exact(8))
            if not chunk_type.rstrip(b" ").isalnum():
                raise CorruptFileError(f"the chunk header before byte {self.file.tell()} is invalid")
            name = chunk_type.decode().rstrip(" ")
            payload = self.read_payload(length, name in WEBP_METADATA_CHUNKS)
            self.file.seek(length % 2, os.SEEK_CUR)
            entry = {"entry_type": "chunk", "name": name, "length": length}
            yield entry | self._parse_webp_chunk(name, payload), name in WEBP_METADATA_CHUNKS

    def _parse_webp_chunk(self, name: str, payload: bytes) -> Record:
        self.has_alpha |= name == "ALPH" or (name == "VP8L" and len(payload) > 4 and bool(payload[4] & 0x10))
        if name == "VP8X" and len(payload) >= 10:
            width, height = (int.from_bytes(payload[start : start + 3], "little") + 1 for start in (4, 7))
            flags = {key: bool(payload[0] & bit) for key, bit in WEBP_FLAGS.items()}
            return {"data": {**flags, "canvas_width": width, "canvas_height": height}}
        if name == "EXIF":
            return self.exif_reader.parse_payload(payload)
        if name == "XMP":
            return {"data": {"type": "XMP", "xml": decode_text(payload).rstrip("\0")}}
        if name == "ICCP":
            return {"data": {"profile_size": len(payload)} | self.build_preview(payload)}
        return self.build_preview(payload)
