"""Memory and CPU limits from Linux control groups. A container's limits are not in /proc/meminfo or /proc/cpuinfo."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# By controller ("" in cgroup v2): the limit file, the usage file, and the prefix of the keys in memory.stat.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def iter_available_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes available under each memory limit. The page cache counts as available."""
    for controller, directory in _iter_cgroup_directories(root, MEMORY_FILES):
        limit_filename, usage_filename, key_prefix = MEMORY_FILES[controller]
        with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
            limit_bytes = int((directory / limit_filename).read_bytes())
            yield max(limit_bytes - _read_used_bytes(directory, usage_filename, key_prefix), 0)


def iter_cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield each CPU quota as a number of cores, rounded down but at least 1."""
    for controller, directory in _iter_cgroup_directories(root, QUOTA_FILES):
        with suppress(OSError, ValueError, ZeroDivisionError):
            contents = b" ".join((directory / filename).read_bytes() for filename in QUOTA_FILES[controller])
            quota, period = map(int, contents.split())
            if quota > 0:
                yield max(quota // period, 1)


def _iter_cgroup_directories(root: Path, controllers: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Yield (controller, directory) for this process's cgroup and its ancestors, for each of `controllers`."""
    memberships = ""
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape")
    for line in memberships.splitlines():
        _, controller_list, path = line.split(":", 2)
        cgroup = PurePosixPath(path.lstrip("/"))
        for controller in set(controller_list.split(",")).intersection(controllers):
            for ancestor in (cgroup, *cgroup.parents):
                yield controller, root / "sys/fs/cgroup" / controller / ancestor


def _read_used_bytes(directory: Path, usage_filename: str, key_prefix: str) -> int:
    """Return the memory usage of the cgroup in `directory` without its page cache, or 0 if it is unreadable."""
    try:
        tokens = (directory / "memory.stat").read_text("ascii").split()
        used_bytes = int((directory / usage_filename).read_bytes())
    except OSError:
        return 0
    statistics = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    page_cache_bytes = statistics.get(f"{key_prefix}active_file", 0) + statistics.get(f"{key_prefix}inactive_file", 0)
    return max(used_bytes - page_cache_bytes, 0)
