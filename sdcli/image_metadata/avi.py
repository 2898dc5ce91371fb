"""Lists the top-level chunks and INFO tags of an AVI file, in sd-cli's layout. Frame data is not read."""

import re
import struct
from collections.abc import Iterator

from sdcli.image_metadata.payloads import Record
from sdcli.image_metadata.reader import ContainerReader, CorruptFileError, Entries

CHUNK_NAME = re.compile(rb"[ -~]{4}")


class AviReader(ContainerReader):
    def read_entries(self) -> Entries:
        offset = 0
        while offset < self.file_size:  # above 1 GiB, further RIFF chunks of type AVIX follow the first
            self.seek_header(offset)
            if not b"RIFF".startswith(self.file.read(4)):
                return  # trailing data that is not part of the video
            end = offset + 8 + int.from_bytes(self.read_exact(4), "little")
            yield from self._read_riff_entries(offset + 12, end, is_first=offset == 0)
            self.check_end(end)
            offset = end + end % 2

    def _read_riff_entries(self, start: int, end: int, is_first: bool) -> Entries:
        has_frames = False
        for entry, chunk_start, chunk_end in self._iterate_chunks(start, end):
            if entry["name"] != "LIST":
                yield entry | self.read_preview(chunk_start, chunk_end), False
                continue
            list_type = self.read_exact(4).decode("latin-1")
            has_frames |= list_type == "movi"
            if list_type == "INFO":
                for tag, text_start, text_end in self._iterate_chunks(chunk_start + 4, chunk_end):
                    yield tag | {"data": {"text": self.read_text(text_start, text_end)}}, True
            yield entry | {"data": {"list_type": list_type}}, False
        if is_first and not has_frames:
            raise CorruptFileError("the file has no movi list, which contains the frames")

    def _iterate_chunks(self, offset: int, end: int) -> Iterator[tuple[Record, int, int]]:
        """Yield each chunk's entry and payload range, with the file positioned at the payload."""
        while offset < end:
            self.seek_header(offset)
            name, length = struct.unpack("<4sI", self.read_exact(8))
            payload_end = offset + 8 + length
            if not CHUNK_NAME.fullmatch(name) or payload_end > end:
                raise CorruptFileError(f"the chunk at byte {offset} has an invalid name or length")
            yield {"entry_type": "chunk", "name": name.decode(), "length": length}, offset + 8, payload_end
            self.check_end(payload_end)
            offset = payload_end + length % 2
