"""Memory limits and CPU quotas from cgroups."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sdcli.planning import cgroups, hardware_probe
from tests.tiny import GIB

V1_MEMBERSHIP, V2_MEMBERSHIP = "5:cpu:/\n4:memory,hugetlb:/jobs/one\n0::/\n", "0::/jobs/one\n"


def write_cgroup_files(membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(text))


@pytest.mark.parametrize(
    ("membership", "files", "expected_gib"),
    [
        (V2_MEMBERSHIP, {"jobs/one/memory.max": 32 * GIB}, 32),
        (V2_MEMBERSHIP, {"jobs/one/memory.max": "max", "jobs/memory.max": 32 * GIB, "memory.max": 40 * GIB}, 32),
        (V2_MEMBERSHIP, {"memory.max": 32 * GIB}, 32),  # a container sees its cgroup as the root
        (V2_MEMBERSHIP, {"jobs/one/memory.max": "max"}, 58),
        (
            V2_MEMBERSHIP,
            {"memory.max": 32 * GIB, "memory.current": 30 * GIB, "memory.stat": f"inactive_file {28 * GIB}"},
            30,
        ),
        (V1_MEMBERSHIP, {"memory/jobs/memory.limit_in_bytes": 32 * GIB}, 32),
        (V1_MEMBERSHIP, {"memory/jobs/one/memory.limit_in_bytes": 9223372036854771712}, 58),
        ("", {}, 58),
    ],
)
def test_ram_budget_respects_cgroup_memory_limit(sdcli, monkeypatch, membership, files, expected_gib):
    write_cgroup_files(membership, files)
    monkeypatch.setattr(cgroups.iter_available_bytes, "__defaults__", (Path(),))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=58 * GIB))
    report = sdcli.expect_success("-m", "demo", "--dry-run", "--json", machine=hardware_probe.probe_machine()).json
    assert report["budget_bytes"]["ram"] == pytest.approx(0.9 * expected_gib * GIB)


@pytest.mark.parametrize(
    ("membership", "files", "expected_threads"),
    [
        (V2_MEMBERSHIP, {"jobs/one/cpu.max": "max 100000", "jobs/cpu.max": "250000 100000"}, "2"),
        (V2_MEMBERSHIP, {"cpu.max": "50000 100000"}, "1"),
        (V2_MEMBERSHIP, {"cpu.max": "9900000 100000"}, "16"),
        (V2_MEMBERSHIP, {"cpu.max": "max 100000"}, None),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, "4"),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_thread_count_respects_cgroup_cpu_quota(monkeypatch, membership, files, expected_threads):
    write_cgroup_files(membership, files)
    monkeypatch.setattr(cgroups.iter_cpu_quotas, "__defaults__", (Path(),))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "environ", {})
    hardware_probe.limit_threads_to_quota()
    assert os.environ.get("OMP_NUM_THREADS") == expected_threads
