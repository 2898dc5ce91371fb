"""Detection of the compute devices and their free memory, without importing torch."""

import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from sdcli.errors import InvalidRequestError
from sdcli.planning import cgroups, nvidia

RAM = "ram"
MIB = 1 << 20
# The resident set size of Python with torch and the generation code loaded, for each build of torch.
CPU_TORCH_BYTES, CUDA_TORCH_BYTES = 340 * MIB, 660 * MIB


@dataclass(frozen=True)
class Device:
    name: str  # cpu, cuda0, mps
    description: str
    memory_pool: str  # its key in budgets and peaks; the CPU and Apple's GPU share `RAM`
    free_bytes: int
    has_bf16: bool = False
    scratch_bytes: int = 192 * MIB  # library workspaces and allocator fragmentation
    accelerated_8bit_format: str = ""  # the 8-bit format in which the hardware multiplies matrices faster, if any

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"


@dataclass(frozen=True)
class Machine:
    cpu: Device
    gpus: tuple[Device, ...] = ()
    torch_bytes: int = CPU_TORCH_BYTES
    driver: Callable[[Device], Any] | None = None  # opens a simulated device instead of torch's; opaque to the planner

    @property
    def devices(self) -> tuple[Device, ...]:
        return (*self.gpus, self.cpu)

    def find_device(self, flag: str, name: str, other_choices: Sequence[str] = ()) -> Device:
        """Return the device that `name` selects by sd-cli's rules. `flag` and `other_choices` are for the error."""
        if name in ("auto", "default"):
            return self.devices[0]
        aliases = {"metal": "mps", "gpu": self.gpus[0].name if self.gpus else name}
        prefix = aliases.get(name, name)
        matches = [device for device in self.devices if prefix and device.name.startswith(prefix)]
        if not matches:
            choices = ", ".join([*(device.name for device in self.devices), *other_choices])
            raise InvalidRequestError(f"{flag}: unknown device '{name}'; the choices are {choices}")
        return next((device for device in matches if device.name == name), matches[0])

    def assume_memory(self, free_bytes: Mapping[str, int]) -> "Machine":
        """Return a machine with exactly the GPUs in `free_bytes`. Its RAM changes only if that has the key `RAM`."""
        gpu_names = sorted(free_bytes.keys() - {RAM}, key=lambda name: (len(name), name))
        gpus = tuple(Device(name, "assumed", name, free_bytes[name], has_bf16=True) for name in gpu_names)
        cpu = replace(self.cpu, free_bytes=free_bytes.get(RAM, self.cpu.free_bytes))
        return Machine(cpu, gpus, CUDA_TORCH_BYTES if gpus else self.torch_bytes)


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity and any cgroup quota."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    physical_count = psutil.cpu_count(logical=False) or affinity_count
    return min([physical_count, affinity_count, *cgroups.iter_cpu_quotas()])


def limit_threads_to_quota() -> None:
    """Default OMP_NUM_THREADS to the usable cores if a cgroup has a CPU quota. Call this before importing torch.

    torch otherwise starts a thread per core, and each throttled thread blocks the others.
    """
    if any(cgroups.iter_cpu_quotas()):
        os.environ.setdefault("OMP_NUM_THREADS", str(count_usable_cores()))


def probe_machine() -> Machine:
    """Return this machine's CPU and the GPUs that the installed torch can use."""
    available_bytes = min([psutil.virtual_memory().available, *cgroups.iter_available_bytes()])
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    description = f"{platform.machine()}, {count_usable_cores()} cores"
    cpu = Device("cpu", description, RAM, available_bytes, accelerated_8bit_format="I8" if is_x86 else "")
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return Machine(cpu, (Device("mps", "Apple GPU", RAM, available_bytes),))
    if not (cuda_major := _read_torch_cuda_major()):
        return Machine(cpu)
    gpus = tuple(
        Device(
            name=f"cuda{index}",
            description=gpu.name,
            memory_pool=f"cuda{index}",
            free_bytes=gpu.free_bytes,
            has_bf16=gpu.compute_capability_major >= 8,
            accelerated_8bit_format="F8_E4M3" if gpu.has_fp8 else "",
        )
        for index, gpu in enumerate(nvidia.list_gpus(cuda_major))
    )
    return Machine(cpu, gpus, CUDA_TORCH_BYTES)


def _read_torch_cuda_major() -> int | None:
    """Return the major CUDA version that the installed torch was built for, or None for other builds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin).with_name("version.py").read_text("utf-8")
    match = re.search(r"^cuda\b.*= '(\d+)\.", source, re.MULTILINE)
    return int(match[1]) if match else None
