"""Scheduling a batch over networks that cannot stay loaded together, so that an interruption discards few results.

The images pass through a sequence of phases. A round takes several images through one phase and then through all later
ones. Longer rounds reload the networks less often; shorter rounds write the images sooner.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sdcli.engine.executor import PlanExecutor, Stage
from sdcli.planning.planner import JOB_BATCH_SIZE

MAX_UNSAVED_SECONDS = 50  # of sampling that an interruption may discard; the documented limit is 60
RELOAD_AMORTIZATION = 20  # a round ends early when its compute time reaches this multiple of the reload time


@dataclass(frozen=True)
class Phase[Item]:
    process: Callable[[Item], None]
    stages: Sequence[Stage[Any]]  # the stages that `process` may load
    is_sampling: bool = False


class RoundScheduler[Item]:
    def __init__(
        self, executor: PlanExecutor, phases: Sequence[Phase[Item]], resident_stages: Sequence[Stage[Any]]
    ) -> None:
        """`resident_stages` stay loaded together while the plan of `executor` interleaves them."""
        self.executor, self.phases, self.resident_stages = executor, phases, set(resident_stages)
        self.max_round_seconds = MAX_UNSAVED_SECONDS / sum(phase.is_sampling for phase in phases)

    def process_items(self, items: Iterable[Item], phase_index: int = 0) -> Iterator[Item]:
        """Yield `items` in order, each as soon as it has passed every phase from `phase_index` on."""
        if phase_index == len(self.phases):
            yield from items
            return
        remaining = iter(items)
        while processed := self._run_round(remaining, phase_index):
            yield from self.process_items(processed, phase_index + 1)

    def _run_round(self, items: Iterator[Item], phase_index: int) -> list[Item]:
        phase, processed, compute_seconds = self.phases[phase_index], [], 0.0
        for item in items:
            self.executor.unload_stages(keep=self._list_compatible_stages(phase))
            start_time, previous_load_seconds = time.perf_counter(), self.executor.seconds["load"]
            phase.process(item)
            compute_seconds += (
                time.perf_counter() - start_time - (self.executor.seconds["load"] - previous_load_seconds)
            )
            processed.append(item)
            if compute_seconds >= self._get_round_seconds(phase_index) or len(processed) == JOB_BATCH_SIZE:
                break
        return processed

    def _list_compatible_stages(self, phase: Phase[Item]) -> set[Stage[Any]]:
        """Return the stages that may be loaded during `phase`."""
        stages = set(phase.stages)
        return self.resident_stages if self.executor.plan.is_interleaved and stages <= self.resident_stages else stages

    def _get_round_seconds(self, phase_index: int) -> float:
        """Return the compute time after which a round of `phase_index` ends: 0 if later phases need no reload."""
        stages = {stage for phase in self.phases[phase_index:] for stage in phase.stages}
        if stages <= self._list_compatible_stages(self.phases[phase_index]):
            return 0
        return min(self.max_round_seconds, RELOAD_AMORTIZATION * sum(stage.load_seconds for stage in stages))
