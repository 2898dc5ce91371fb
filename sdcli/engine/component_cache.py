"""Keeps the loaded weights of components between requests.

The cache stores weights, not networks. Every request builds its own networks around them, so encoded prompts, bound
conditioning and CUDA graphs never outlive a request.
"""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from sdcli.kernels.reference import Kernels
from sdcli.kernels.weight import Weight
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.devices import PrecisionOptions
from sdcli.planning.placement import MemoryBudget, Placement
from sdcli.runtime.weight_loader import WeightLoader
from sdcli.specs.model_part import ModelPart

FileVersion = tuple[int, ...]


class ComponentKey(NamedTuple):
    digest: str  # of the tensor references, LoRA patches, storage formats, devices, dtype and precision options
    file_versions: frozenset[tuple[Path, FileVersion]]  # of every file that the weights are read from

    @property
    def is_stale(self) -> bool:
        return any(_read_file_version(path) != version for path, version in self.file_versions)


def make_component_key(name: str, placement: Placement, precision: PrecisionOptions) -> ComponentKey:
    """Return a key that is equal for two components only if loading them gives identical weights and kernels."""
    paths: set[Path] = set()
    shards = [(shard.device.name, shard.layers) for shard in placement.shards]
    description = _convert_to_tuples((name, shards, placement.is_row_split, placement.dtype, precision), paths)
    file_versions = frozenset((path.absolute(), _read_file_version(path)) for path in paths)
    return ComponentKey(hashlib.sha256(ascii(description).encode()).hexdigest(), file_versions)


def _convert_to_tuples(value: object, paths: set[Path]) -> object:
    """Return `value` as nested tuples, also where a dataclass compares by identity. Add its paths to `paths`."""
    if value is None or isinstance(value, int | str | float):
        return value
    if isinstance(value, tuple | list):
        return tuple(_convert_to_tuples(item, paths) for item in value)
    if is_dataclass(value):
        return tuple(_convert_to_tuples(getattr(value, field.name), paths) for field in fields(value))
    if isinstance(value, Path):
        paths.add(value)
    return value


def _read_file_version(path: Path) -> FileVersion:
    """The inode and ctime detect a replacement that preserves size and mtime. A spurious change only costs a reload."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@dataclass
class MemoizedSource(TensorSource):
    """Loads each weight of `source` once. Vectors are small, and are read again because a network may modify them."""

    source: TensorSource
    weights: dict[str, Weight]

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def load_weight(self, name: str) -> Weight:
        if name not in self.weights:
            self.weights[name] = self.source.load_weight(name)
        return self.weights[name]

    def load_vector(self, name: str, kernels: Kernels) -> Tensor:
        return self.source.load_vector(name, kernels)

    def lookup_rows(self, name: str, row_indices: Tensor) -> Tensor:
        return self.source.lookup_rows(name, row_indices)

    def get_remote_kernels(self, block_prefix: str) -> Kernels | None:
        return self.source.get_remote_kernels(block_prefix)


class LoadedComponent:
    """A component's loader and the weights that it has loaded. `key` is None if it must not be cached."""

    def __init__(self, loader: WeightLoader, placement: Placement, key: ComponentKey | None) -> None:
        self.weight_loader: WeightLoader = loader
        self.key = key
        self.weights_by_role: dict[str, dict[str, Weight]] = {}
        self.bytes_by_memory: Counter[str] = Counter()
        for shard in placement.shards:
            self.bytes_by_memory[shard.device.memory_pool] += shard.resident_bytes

    def create_scope(self, part: ModelPart) -> Scope:
        scope = self.weight_loader.create_scope(part)
        if self.key is None:
            return scope
        return replace(scope, source=MemoizedSource(scope.source, self.weights_by_role.setdefault(part.role.name, {})))

    def close(self) -> None:
        self.weight_loader.close()
        self.weights_by_role.clear()


class ComponentCache:
    """An LRU cache of the components that no stage is using. `max_bytes` 0 disables it, and None means no limit."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.hit_count = self.miss_count = 0
        self._components: dict[ComponentKey, LoadedComponent] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._components)

    @property
    def is_enabled(self) -> bool:
        return self.max_bytes != 0

    @property
    def bytes_by_memory(self) -> Counter[str]:
        return sum((component.bytes_by_memory for component in self._components.values()), Counter[str]())

    def check_out(self, key: ComponentKey) -> LoadedComponent | None:
        """Remove and return the component for `key`, or return None."""
        component = self._components.pop(key, None)
        self.hit_count += component is not None
        self.miss_count += component is None
        return component

    def check_in(self, component: LoadedComponent) -> None:
        """Store `component` as the most recently used one, or close it if it cannot be cached."""
        is_too_large = self.max_bytes is not None and component.bytes_by_memory.total() > self.max_bytes
        if component.key is None or component.key in self._components or is_too_large:
            component.close()
            return
        self._components[component.key] = component
        while self.max_bytes is not None and self.bytes_by_memory.total() > self.max_bytes:
            self._components.pop(next(iter(self._components))).close()

    def evict_to_fit(self, max_bytes_by_memory: MemoryBudget) -> bool:
        """Evict the least recently used components of each memory that exceeds its limit. Return whether any was."""
        initial_count = len(self)
        for memory, max_bytes in max_bytes_by_memory.items():
            for key in list(self._components):
                if self._components[key].bytes_by_memory[memory] and self.bytes_by_memory[memory] > max_bytes:
                    self._components.pop(key).close()
        return len(self) < initial_count

    def evict_stale(self) -> bool:
        """Evict the components whose files were changed or deleted. Return whether there were any."""
        stale_keys = [key for key in self._components if key.is_stale]
        for key in stale_keys:
            self._components.pop(key).close()
        return bool(stale_keys)

    def evict_all(self) -> bool:
        """Return whether the cache had any entries."""
        was_populated = bool(self._components)
        while self._components:
            self._components.popitem()[1].close()
        return was_populated
