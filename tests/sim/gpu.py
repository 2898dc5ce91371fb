"""Simulated GPUs, backed by CPU tensors. They do not model speed, but they detect memory and synchronization errors.

Exceeding a GPU's capacity raises `torch.OutOfMemoryError`. The target of a queued copy reads as NaN until its fence is
waited on, and a copy must wait for the last operation that read its target.
"""

import math
import threading
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sdcli.planning.constraints import GPU_MARGIN
from sdcli.planning.hardware_probe import Device
from sdcli.runtime.device_backends import DeviceBackend, MemoryReport
from tests import tiny
from tests.sim.meter import HOST, Meter, get_storage_id

POISON = 0xFF  # NaN in every float type


@dataclass(eq=False)
class PendingCopy:
    target: Tensor | None
    source: Tensor | None


class SimulatedHost(DeviceBackend):
    def __init__(self, meter, name=HOST):
        self.meter, self.name = meter, name

    def copy_to_device(self, x):
        return self._copy_tensor(x, self.name)

    def copy_to_host(self, x):
        return self._copy_tensor(x, HOST)

    def _copy_tensor(self, x, device_name):
        if self.meter.get_device_name(x) == device_name:
            return x
        with _disable_current_modes():
            return self.meter.track_tensor(x.clone(), device_name)


class SimulatedGpu(SimulatedHost):
    def __init__(self, meter, name, capacity):
        super().__init__(meter, name)
        self.capacity, self.memory_limit, self.pinnable_count = capacity, math.inf, math.inf
        self.total, self.report = capacity + GPU_MARGIN, None
        self.queue, self.events, self.lock = [], [], threading.Lock()

    def allocate_bytes(self, nbytes):
        return self.meter.track_tensor(torch.full((nbytes,), POISON, dtype=torch.uint8), self.name)

    def record_fence(self):
        return self.meter.clock

    def copy_async(self, target, source, after):
        assert self.meter.get_device_name(target) == self.name
        assert self.meter.last_use.get(get_storage_id(target), 0) <= after, "the slot's reader may still be running"
        with _disable_current_modes(), self.lock:
            self.queue.append(copy := PendingCopy(target.fill_(POISON), source))
            self.events.append(("copy", get_storage_id(source)))
        return copy

    def enqueue_wait(self, fence):
        self.events.append(("wait", None))
        self.synchronize_fence(fence)

    def synchronize_fence(self, fence):
        with _disable_current_modes(), torch.inference_mode(), self.lock:
            while fence in self.queue:
                copy = self.queue.pop(0)
                copy.target.copy_(copy.source)
                copy.target = copy.source = None

    def pin_memory(self, buffer):
        self.pinnable_count -= 1
        self.events.append(("pin", self.pinnable_count >= 0))
        return self.pinnable_count >= 0

    def set_memory_limit(self, nbytes):
        self.memory_limit = nbytes

    def get_memory_report(self):
        reserved_bytes = self.meter.live_bytes[self.name]
        return self.report or MemoryReport(self.capacity + GPU_MARGIN - reserved_bytes, self.total, reserved_bytes)

    def release_memory(self):
        assert not self.queue, "memory was released during a pending copy"

    def get_peak_bytes(self):
        return self.meter.peak_bytes[self.name]


class Simulation:
    """A context manager that simulates one GPU for each of `capacities`, in bytes beyond `GPU_MARGIN`."""

    def __init__(self, *capacities, ram=64, has_bf16=True):
        self.meter = Meter()
        self.meter.on_allocation = self._check_capacity
        self.gpus = [SimulatedGpu(self.meter, f"cuda{index}", capacity) for index, capacity in enumerate(capacities)]
        self.backends = {"cpu": SimulatedHost(self.meter)} | {gpu.name: gpu for gpu in self.gpus}
        devices = tuple(
            Device(gpu.name, "simulated", gpu.name, gpu.total, has_bf16, scratch_bytes=0) for gpu in self.gpus
        )
        self.machine = replace(tiny.make_machine(ram), gpus=devices, driver=lambda device: self.backends[device.name])
        self.oom_count = 0

    def _check_capacity(self, name, nbytes):
        if nbytes > min(self.backends[name].capacity, self.backends[name].memory_limit):
            self.oom_count += 1
            raise torch.OutOfMemoryError(f"{name} is out of memory")

    def __enter__(self):
        self.meter.__enter__()
        return self

    def __exit__(self, *exception_info):
        self.meter.__exit__(*exception_info)
