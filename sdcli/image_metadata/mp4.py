"""Lists the top-level boxes and tags of an MP4 or QuickTime file, in sd-cli's layout. Frame data is not read."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from sdcli.image_metadata.reader import ContainerReader, CorruptFileError, Entries, build_tag_entry

BOX_NAME = re.compile("[ -~©]{4}")
# Old QuickTime files have no ftyp box. HEIF and AVIF images have one, but are not videos.
SIGNATURE = re.compile(rb".{4}(ftyp(?!avif|heic|heix|mif1)|moov|mdat|wide)", re.DOTALL)
REQUIRED_BOXES = ("moov", "mdat")
MAX_KEY_BYTES = 256  # every item that refers to a key repeats its name
TEXT_TYPES, UTF_16_TYPE = (0, 1), 2  # of a data box; other types are numbers and cover art


class Box(NamedTuple):
    name: str
    start: int  # of the payload
    end: int


class Mp4Reader(ContainerReader):
    def read_entries(self) -> Entries:
        names = set()
        for box in self._iterate_boxes(0, None):
            if not BOX_NAME.fullmatch(box.name):
                raise CorruptFileError(f"the box before byte {box.start} has an invalid name")
            names.add(box.name)
            entry = {"entry_type": "box", "name": box.name, "length": box.end - box.start}
            yield entry | self.read_preview(box.start, box.end), False
            if box.name == "moov":
                yield from self._read_user_data(box)
        for name in REQUIRED_BOXES:
            if name not in names:
                raise CorruptFileError(f"the file is truncated: it has no {name} box")

    def _read_user_data(self, parent: Box) -> Entries:
        for box in self._iterate_boxes(parent.start, parent.end):
            if box.name == "udta" and parent.name == "moov":
                yield from self._read_user_data(box)
            elif box.name == "meta":
                yield from self._read_meta_box(box)
            elif box.name.startswith("©"):  # QuickTime text: a 16-bit length, a 16-bit language code, then the text
                length = int.from_bytes(self.read_range(box.start, box.start + 2))
                # FFmpeg lets the length overflow for a text above 64 KiB.
                has_overflowed = (box.end - box.start - 4) % (1 << 16) == length
                end = box.end if has_overflowed else min(box.start + 4 + length, box.end)
                yield build_tag_entry(box.name, self.read_text(box.start + 4, end)), True

    def _read_meta_box(self, meta: Box) -> Entries:
        # MP4 puts a version and flags, all zero, before the children; QuickTime does not.
        has_version = self.read_range(meta.start, meta.start + 4) == bytes(4)
        keys: dict[int, str] = {}
        for box in self._iterate_boxes(meta.start + 4 * has_version, meta.end):
            if box.name == "keys":
                for index, key in enumerate(self._iterate_boxes(box.start + 8, box.end), start=1):
                    if key.end - key.start <= MAX_KEY_BYTES:
                        keys[index] = self.read_text(key.start, key.end)
            elif box.name == "ilst":
                for item in self._iterate_boxes(box.start, box.end):
                    key_index = int.from_bytes(item.name.encode("latin-1"))
                    yield from self._read_item(item, keys.get(key_index) or item.name)

    def _read_item(self, item: Box, name: str) -> Entries:
        for box in self._iterate_boxes(item.start, item.end):
            if box.name == "name" and box.end - box.start <= MAX_KEY_BYTES:  # of a freeform item
                name = self.read_text(box.start + 4, box.end)
            elif box.name == "data":
                data_type, start = int.from_bytes(self.read_range(box.start, box.start + 4)), box.start + 8
                if data_type in TEXT_TYPES:
                    yield build_tag_entry(name, self.read_text(start, box.end)), True
                elif data_type == UTF_16_TYPE:
                    yield build_tag_entry(name, self.read_range(start, box.end).decode("utf-16-be", "replace")), True
                else:
                    yield {"entry_type": "tag", "name": name} | self.read_preview(min(start, box.end), box.end), True
                return

    def _iterate_boxes(self, offset: int, parent_end: int | None) -> Iterator[Box]:
        """Yield the boxes from `offset` to `parent_end`, which is None at the top level.

        A box is yielded before it is checked for truncation.
        """
        # QuickTime may end a box's children with a 4-byte terminator.
        end, padding = (self.file_size, 0) if parent_end is None else (parent_end, 4)
        while offset + padding < end:
            self.seek_header(offset)
            size, name = struct.unpack(">I4s", self.read_exact(8))
            if size == 1:
                size = int.from_bytes(self.read_exact(8))
            box = Box(name.decode("latin-1"), self.file.tell(), offset + size if size else end)
            if box.end < box.start or (parent_end is not None and box.end > parent_end):
                raise CorruptFileError(f"the box at byte {offset} has an invalid size")
            yield box
            self.check_end(box.end)
            offset = box.end
