"""Reads the header of one weights file, or of the shards that an index lists."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from sdcli.checkpoints.directories import is_shard_index, list_gguf_shards
from sdcli.checkpoints.file_fingerprint import FileFingerprint, read_fingerprint
from sdcli.checkpoints.gguf import read_gguf
from sdcli.checkpoints.limits import MAX_NAME_CHARACTERS, MAX_TENSORS, LimitError, check_limit, parse_json
from sdcli.checkpoints.pickles import LEGACY_MAGIC, read_legacy_pickle, read_zipped_pickle
from sdcli.checkpoints.quantization_descriptions import merge_shard_descriptions
from sdcli.checkpoints.safetensors import read_safetensors
from sdcli.checkpoints.scales import attach_scales
from sdcli.checkpoints.settings import merge_settings, parse_embedded_settings
from sdcli.checkpoints.tensors import Checkpoint, TensorIndex
from sdcli.errors import ModelLoadError, SdcliError

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 50_000_000
SIGNATURE_BYTES = 64


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert any parser failure into a ModelLoadError that names `path`."""
    try:
        yield
    except (SdcliError, OSError):
        raise
    except EOFError as error:
        raise ModelLoadError(f"{path} is incomplete: it ends inside its header; download it again") from error
    except LimitError as error:
        raise ModelLoadError(f"{path} is damaged, or exceeds a size limit: {error}") from error
    except Exception as error:  # a damaged header can fail a parser in any way
        raise ModelLoadError(f"{path} is damaged or incomplete ({str(error)[:200]}); download it again") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        check_limit(MAX_JSON_BYTES, path.stat().st_size, "bytes")
        content = parse_json(path.read_bytes())
    except LimitError as error:
        raise ModelLoadError(f"{path} exceeds a size limit: {error}") from error
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} is not a JSON object")
    return content


def read_shard_names(index_path: Path) -> list[str]:
    """Return the sorted shard names in the index file at `index_path`."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(
            f"{index_path} is not a shard index: it has no weight_map; pass the model's directory or weights"
        )
    names = dict.fromkeys(map(str, weight_map.values()))
    for name in names:
        # Windows path syntax is a superset of POSIX syntax: it has both separators, and drives.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ModelLoadError(f"{index_path} lists a shard outside its directory: {name}")
    return sorted(names)


def read_weights(path: Path) -> Checkpoint:
    """Return the tensor references, metadata and embedded settings of the file or shard set at `path`."""
    shards = read_shard_names(path) if is_shard_index(path.name) else list_gguf_shards(path.name)
    checkpoint = _read_shards(path, shards) if shards else _read_file(path)
    with _translate_parse_errors(path):
        settings = merge_settings(checkpoint.settings, parse_embedded_settings(checkpoint.metadata))
        return attach_scales(replace(checkpoint, settings=settings))


def _read_shards(path: Path, names: Sequence[str]) -> Checkpoint:
    """Where shards disagree on a metadata key or a setting, the first takes precedence."""
    for name in names:
        if not (path.parent / name).is_file():
            raise ModelLoadError(f"the shard {name}, which {path} needs, is missing; download it")
    shards: list[Checkpoint] = []
    tensors: TensorIndex = {}
    with _translate_parse_errors(path):
        for name in names:
            shards.append(_read_file(path.parent / name))
            tensors |= shards[-1].tensors
            check_limit(MAX_TENSORS, len(tensors), "tensors")
        metadata = {key: value for shard in reversed(shards) for key, value in shard.metadata.items()}
        metadata |= merge_shard_descriptions(shard.metadata for shard in shards)
    settings = merge_settings(*(shard.settings for shard in reversed(shards)))
    files = tuple(dict.fromkeys((path, *(shard.path for shard in shards))))
    return Checkpoint(path, tensors, metadata, settings, files)


def _read_file(path: Path) -> Checkpoint:
    with path.open("rb") as file, _translate_parse_errors(path):
        fingerprint, read_header = read_fingerprint(file), _select_reader(path, file.read(SIGNATURE_BYTES))
        checkpoint = replace(read_header(path, file, fingerprint), files=(path,))
        check_limit(MAX_NAME_CHARACTERS, max(map(len, checkpoint.tensors), default=0), "characters in a tensor's name")
    expected_size = max((ref.offset + ref.span_bytes for ref in checkpoint.tensors.values()), default=0)
    if fingerprint.size < expected_size:
        raise ModelLoadError(
            f"{path} is incomplete: {fingerprint.size:,} of {expected_size:,} bytes; download it again"
        )
    # Both formats forbid overlaps, but sd-cli loads such files. A pickle's tensors may share their storage.
    if read_header in (read_safetensors, read_gguf) and (overlapping_names := _find_overlap(checkpoint.tensors)):
        log.warning("%s may be damaged: the bytes of %s overlap those of %s", path, *overlapping_names)
    return checkpoint


def _find_overlap(tensors: TensorIndex) -> tuple[str, str] | None:
    """Return the names of the first two tensors whose byte ranges overlap, if any."""
    spans = sorted((ref.offset, ref.span_bytes, name) for name, ref in tensors.items() if ref.element_count)
    for (offset, byte_count, name), (next_offset, _, next_name) in pairwise(spans):
        if offset + byte_count > next_offset:
            return name, next_name
    return None


def is_safetensors(signature: bytes) -> bool:
    return signature[4:8] == bytes(4) and signature[8:].lstrip().startswith(b"{")


def _select_reader(path: Path, signature: bytes) -> Callable[[Path, BinaryIO, FileFingerprint], Checkpoint]:
    """Select the header parser by `signature`, the first bytes, because files often have the wrong extension."""
    if is_safetensors(signature):
        return read_safetensors
    if signature.startswith(b"PK\x03\x04"):
        return read_zipped_pickle
    if signature.startswith(b"\x80") and LEGACY_MAGIC in signature:
        return read_legacy_pickle
    if signature.startswith(b"GGUF"):
        return read_gguf
    if signature.startswith(b"version https://git-lfs"):
        raise ModelLoadError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if signature.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelLoadError(f"{path} is a web page, not the model; use the site's download link")
    if len(signature) < 16:
        raise ModelLoadError(f"{path} is incomplete: it has only {len(signature)} bytes; download it again")
    raise ModelLoadError(f"{path} is not a model file: expected safetensors, GGUF or a PyTorch checkpoint")
