"""Reads a safetensors header without torch. Like sd-cli, it allows gaps and trailing bytes."""

import json
from pathlib import Path
from typing import BinaryIO

from sdcli.checkpoints.file_fingerprint import FileFingerprint
from sdcli.checkpoints.formats import SAFETENSORS_FORMATS, make_unreadable_format
from sdcli.checkpoints.limits import MAX_TENSORS, HeaderStream, check_limit, parse_json
from sdcli.checkpoints.tensors import Checkpoint, TensorIndex, TensorRef, validate_sizes


def read_safetensors(path: Path, file: BinaryIO, fingerprint: FileFingerprint) -> Checkpoint:
    stream = HeaderStream(file)
    header = parse_json(stream.read(int.from_bytes(stream.read(8), "little")).rstrip(b"\0"))
    metadata = header.pop("__metadata__", None)
    check_limit(MAX_TENSORS, len(header), "tensors")
    tensors: TensorIndex = {}
    for name, entry in header.items():
        storage_format = SAFETENSORS_FORMATS.get(entry["dtype"]) or make_unreadable_format(str(entry["dtype"]))
        start, end = validate_sizes(entry["data_offsets"])
        shape = validate_sizes(entry["shape"])
        tensors[name] = TensorRef(path, stream.position + start, shape, storage_format, fingerprint=fingerprint)
        if storage_format.name in SAFETENSORS_FORMATS and tensors[name].span_bytes != end - start:
            raise ValueError(f"the size of {name} disagrees with its shape")
    # Values must be strings, but some tools write objects and numbers.
    entries = metadata.items() if isinstance(metadata, dict) else ()
    text_metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in entries}
    return Checkpoint(path, tensors, text_metadata)
