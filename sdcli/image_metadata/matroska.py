"""Lists the top-level elements and tags of a Matroska or WebM file, in sd-cli's layout. Frame data is not read."""

from collections.abc import Iterator
from typing import NamedTuple

from sdcli.image_metadata.payloads import Record
from sdcli.image_metadata.reader import ContainerReader, CorruptFileError, Entries, build_tag_entry

SIGNATURE = b"\x1a\x45\xdf\xa3"
EBML_HEADER, DOC_TYPE = int.from_bytes(SIGNATURE), 0x4282
SEGMENT, CLUSTER = 0x18538067, 0x1F43B675
TAGS, TAG, SIMPLE_TAG, TAG_NAME, TAG_STRING = 0x1254C367, 0x7373, 0x67C8, 0x45A3, 0x4487
MIN_TOP_LEVEL_ID = 0x10000000  # a segment's children have 4-byte IDs; a cluster's have shorter ones
MAX_TAG_DEPTH = 16
DOC_TYPES = ("webm", "matroska")


class Element(NamedTuple):
    id: int
    start: int  # of the payload
    end: int
    has_unknown_size: bool


class MatroskaReader(ContainerReader):
    doc_type = "matroska"  # the specification's default

    def read_entries(self) -> Entries:
        for element in self._iterate_elements(0, self.file_size, is_root=True):
            yield self._build_entry(element), False
            if element.id == EBML_HEADER:
                self._read_doc_type(element)
            elif element.id == SEGMENT:
                yield from self._read_segment_entries(element)
                return
        raise CorruptFileError("the file has no Segment element")

    def _read_doc_type(self, header: Element) -> None:
        for element in self._iterate_elements(header.start, header.end):
            if element.id == DOC_TYPE:
                if (doc_type := self.read_text(element.start, element.end)) not in DOC_TYPES:
                    raise CorruptFileError(f"the EBML document type is {doc_type[:40]!r}, not webm or matroska")
                self.doc_type = doc_type

    def _read_segment_entries(self, segment: Element) -> Entries:
        has_frames = False
        for element in self._iterate_elements(segment.start, segment.end):
            yield self._build_entry(element), False
            has_frames |= element.id == CLUSTER
            if element.id == TAGS:
                yield from self._read_tag_entries(element, depth=0)
        if not has_frames:
            raise CorruptFileError("the file has no Cluster element, which contains the frames")

    def _read_tag_entries(self, parent: Element, depth: int) -> Entries:
        if depth > MAX_TAG_DEPTH:
            raise CorruptFileError(f"the tags have more than {MAX_TAG_DEPTH} levels of nesting")
        strings = {}
        for element in self._iterate_elements(parent.start, parent.end):
            if element.id in (TAG, SIMPLE_TAG):
                yield from self._read_tag_entries(element, depth + 1)
            elif element.id in (TAG_NAME, TAG_STRING):
                strings[element.id] = self.read_text(element.start, element.end)
        if TAG_STRING in strings:
            yield build_tag_entry(strings.get(TAG_NAME, ""), strings[TAG_STRING]), True

    def _build_entry(self, element: Element) -> Record:
        entry: Record = {"entry_type": "element", "name": f"0x{element.id:X}", "length": element.end - element.start}
        if element.has_unknown_size:
            entry["unknown_size"] = True
        return entry | self.read_preview(element.start, element.end)

    def _iterate_elements(self, offset: int, end: int, is_root: bool = False) -> Iterator[Element]:
        """Yield each element before checking it for truncation, so that its complete children are read."""
        while offset < end:
            element = self._read_header(offset, end)
            if element.has_unknown_size and element.id == CLUSTER:
                element = element._replace(end=self._find_cluster_end(element))
            if element.end > end and not is_root:
                self.check_end(element.end)
                raise CorruptFileError(f"the element at byte {offset} is longer than its parent")
            yield element
            self.check_end(element.end)
            offset = element.end

    def _find_cluster_end(self, cluster: Element) -> int:
        """Return the end of a streamed `cluster` of unknown size: the next element that cannot be its child."""
        offset = cluster.start
        while offset < cluster.end and (child := self._read_header(offset, cluster.end)).id < MIN_TOP_LEVEL_ID:
            offset = child.end
        return offset

    def _read_header(self, offset: int, parent_end: int) -> Element:
        self.seek_header(offset)
        element_id, _ = self._read_variable_integer(max_length=4)
        encoded_size, marker = self._read_variable_integer(max_length=8)
        size, start = encoded_size - marker, self.file.tell()
        if size != marker - 1:
            return Element(element_id, start, start + size, False)
        if element_id not in (SEGMENT, CLUSTER):
            raise CorruptFileError(f"the element at byte {offset} has no size")
        return Element(element_id, start, max(start, parent_end), True)

    def _read_variable_integer(self, max_length: int) -> tuple[int, int]:
        """Return the integer including its length marker bit, and the value of that bit."""
        first_byte = self.read_exact(1)
        length = 9 - first_byte[0].bit_length()
        if length > max_length:
            raise CorruptFileError(f"the element header at byte {self.file.tell() - 1} is invalid")
        return int.from_bytes(first_byte + self.read_exact(length - 1)), 1 << 7 * length
