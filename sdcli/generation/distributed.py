"""Coordinates torchrun's workers through torch.distributed. Without torchrun there is a single worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from sdcli.errors import InvalidRequestError
from sdcli.generation.events import GenerationEvents
from sdcli.options.devices import PlacementOptions
from sdcli.options.groups import Request
from sdcli.planning.hardware_probe import Machine, count_usable_cores

PROCESS_GROUP_TIMEOUT = timedelta(days=30)  # the fastest worker waits until the slowest has finished all its jobs


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every worker, ordered by rank."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def partition_machine(self, machine: Machine, options: PlacementOptions) -> tuple[Machine, PlacementOptions]:
        """Return this worker's resources: a GPU assigned round-robin, and an equal part of the host's RAM and cores."""
        if self.local_size == 1:
            return machine, options
        gpus = machine.gpus
        if gpus and not options.backend:
            gpu, workers_per_gpu = gpus[self.local_rank % len(gpus)], -(-self.local_size // len(gpus))
            gpus = (replace(gpu, free_bytes=gpu.free_bytes // workers_per_gpu),)
        cpu = replace(machine.cpu, free_bytes=machine.cpu.free_bytes // self.local_size)
        threads = options.threads or max(count_usable_cores() // self.local_size, 1)
        return replace(machine, cpu=cpu, gpus=gpus), replace(options, threads=threads)


def get_worker_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def check_worker_count(request: Request) -> None:
    """Raise if torchrun has started several workers for a command that each of them would run in full."""
    if get_worker_count() > 1 and not request.batch.jobs:
        raise InvalidRequestError(
            f"torchrun started {get_worker_count()} workers, which share only job files; add --jobs, or run one process"
        )


@contextmanager
def join_process_group(events: GenerationEvents) -> Iterator[ProcessGroup]:
    if get_worker_count() == 1:
        yield ProcessGroup()
        return
    with events.guard_torch_import():
        from torch import distributed

    distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield ProcessGroup(
            *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )
    finally:
        distributed.destroy_process_group()
