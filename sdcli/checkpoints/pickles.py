"""Reads the tensor table of a `.ckpt` or `.pt` file, without torch and without executing the file's code."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from sdcli.checkpoints.file_fingerprint import FileFingerprint
from sdcli.checkpoints.limits import MAX_HEADER_BYTES, MAX_TENSORS, HeaderStream, check_limit
from sdcli.checkpoints.tensors import Checkpoint, TensorIndex, TensorRef, compute_row_major_strides, validate_sizes
from sdcli.checkpoints.unpickling import Instance, Storage, TensorView, unpickle
from sdcli.errors import ModelLoadError

WRAPPER_KEYS = ("state_dict", "model", "module", "model_state_dict", "params_ema", "params", "string_to_param")
MAX_WRAPPER_DEPTH = 8
IP_ADAPTER_KEYS = ("image_proj", "ip_adapter")
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def read_zipped_pickle(path: Path, file: BinaryIO, fingerprint: FileFingerprint) -> Checkpoint:
    if not zipfile.is_zipfile(file):
        raise ModelLoadError(f"{path} is incomplete: its zip central directory is missing; download it again")
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise ModelLoadError(f"{path} is a zip archive, not a model; unpack it and pass the model inside")

    def find_data_offset(entry: zipfile.ZipInfo) -> int:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ModelLoadError(f"{path} was compressed after it was saved; load it with PyTorch and save it again")
        file.seek(max(entry.header_offset, 0))
        signature, name_bytes, padding = struct.unpack("<4s22xHH", file.read(30))
        if signature != b"PK\x03\x04" or entry.header_offset < 0:
            raise ValueError(f"{entry.filename} has no valid local header at offset {entry.header_offset}")
        return file.tell() + name_bytes + padding

    def read_archive_entry(entry: zipfile.ZipInfo) -> bytes:
        file.seek(find_data_offset(entry))
        data = file.read(check_limit(MAX_HEADER_BYTES, entry.file_size, "bytes of header"))
        if entry.CRC not in (0, zlib.crc32(data)):  # torch can omit checksums, which zipfile would reject
            raise ValueError(f"the checksum of {entry.filename} is wrong")
        return data

    if "byteorder" in entries and read_archive_entry(entries["byteorder"]) != b"little":
        raise ModelLoadError(f"{path} is big-endian, which is not supported; convert it to safetensors")
    storages: dict[str, Storage] = {}
    content = unpickle(io.BytesIO(read_archive_entry(entries["data.pkl"])), storages)
    offsets = {}
    for key, storage in storages.items():
        offsets[key] = find_data_offset(entry := entries[f"data/{key}"])
        if entry.file_size < storage.nbytes:
            raise ValueError(f"storage {key} is shorter than its tensors")
    return Checkpoint(path, _build_tensor_index(path, content, offsets, fingerprint))


def read_legacy_pickle(path: Path, file: BinaryIO, fingerprint: FileFingerprint) -> Checkpoint:
    """Read the format before torch 1.6: three preamble pickles, the object, the storage keys, then the storage data."""
    stream, storages = HeaderStream(file), dict[str, Storage]()
    *_, content, storage_keys = (unpickle(stream, storages) for _ in range(5))
    offsets, position = {}, stream.position
    for key in storage_keys:
        if type(key) is not str:
            raise ValueError("a storage has no name")
        offsets[key] = position + 8  # after the 8-byte length field
        position = offsets[key] + storages[key].nbytes
    return Checkpoint(path, _build_tensor_index(path, content, offsets, fingerprint))


def _may_contain_weights(value: Any) -> bool:
    """Return whether `value` may contain tensors. A trainer's settings can also be stored under a wrapper key."""
    return isinstance(value, dict) and any(
        isinstance(member, TensorView) or key in WRAPPER_KEYS or key in IP_ADAPTER_KEYS for key, member in value.items()
    )


def _unwrap_state_dict(content: dict[str, Any]) -> dict[str, Any]:
    """Return the weights in `content`, without the wrapper dictionaries and their optimizer and EMA tensors."""
    for _ in range(MAX_WRAPPER_DEPTH):
        content = next((content[key] for key in WRAPPER_KEYS if _may_contain_weights(content.get(key))), content)
    if all(isinstance(content.get(key), dict) for key in IP_ADAPTER_KEYS):
        return {f"{key}.{name}": view for key in IP_ADAPTER_KEYS for name, view in content[key].items()}
    return content


def _build_tensor_index(
    path: Path, content: Any, offsets: Mapping[str, int], fingerprint: FileFingerprint
) -> TensorIndex:
    """Return a reference to each tensor in `content`. `offsets` maps storage keys to file offsets."""
    if not isinstance(content, dict) or (isinstance(content, Instance) and not content):
        raise ModelLoadError(
            f"{path} contains a Python object, not a dictionary of tensors; save the model's state_dict"
        )
    views = {name: view for name, view in _unwrap_state_dict(content).items() if isinstance(view, TensorView)}
    check_limit(MAX_TENSORS, len(views), "tensors")
    tensors: TensorIndex = {}
    for name, view in views.items():
        shape, strides, [storage_offset] = map(validate_sizes, (view.shape, view.strides, [view.storage_offset]))
        start_byte = view.format.count_bytes(storage_offset)
        custom_strides = None if strides == compute_row_major_strides(shape) else strides
        offset = offsets[view.storage.key] + start_byte
        ref = tensors[name] = TensorRef(path, offset, shape, view.format, custom_strides, fingerprint=fingerprint)
        if start_byte + ref.span_bytes > view.storage.nbytes:
            raise ValueError(f"{name} extends beyond its storage")
    return tensors
