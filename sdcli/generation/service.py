"""A long-lived service that runs generation requests and keeps loaded components between them.

torch is imported by the first request that generates something; validation and planning do not need it.
"""

import logging
import threading
import time
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, tee
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sdcli.engine.cancellation import CancellationToken, GenerationCanceledError
from sdcli.errors import InsufficientMemoryError, InvalidRequestError, SdcliError
from sdcli.generation import config_resolution
from sdcli.generation.events import GenerationEvents, OutputRecord
from sdcli.generation.inactive_flags import warn_about_inactive_flags
from sdcli.generation.output_writer import OutputWriter, find_mismatch
from sdcli.generation.resume import find_finished_images
from sdcli.generation.validated_request import ValidatedRequest, validate_request
from sdcli.generation.warning_collector import collect_warnings
from sdcli.generation.workload import plan_generation
from sdcli.options.devices import PrecisionOptions
from sdcli.options.groups import Request
from sdcli.planning import report
from sdcli.planning.constraints import resolve_constraints
from sdcli.planning.hardware_probe import Device, Machine, probe_machine
from sdcli.planning.planner import Plan

if TYPE_CHECKING:
    from sdcli.engine.executor import PlanExecutor
    from sdcli.engine.runtime_context import RuntimeContext
    from sdcli.generation.from_image import SourceImage

log = logging.getLogger(__name__)

Task = tuple[ValidatedRequest, Sequence[int]]  # with the indices of the images to generate


class RunStatistics(NamedTuple):
    plan: Plan  # as it was executed, after any fallback
    peak_bytes: dict[str, int]  # by memory
    seconds: dict[str, float]  # by stage, and "total"


class CacheStatistics(NamedTuple):
    hit_count: int = 0
    miss_count: int = 0
    component_count: int = 0
    total_bytes: int = 0


@dataclass
class GenerationResponse:
    """The outcome of one request. After an error or a cancellation, `outputs` lists what had been written."""

    outputs: list[OutputRecord] = field(default_factory=list)
    skipped_paths: list[Path] = field(default_factory=list)  # by --resume
    warnings: list[str] = field(default_factory=list)
    plan: Plan | None = None  # as it was planned
    statistics: RunStatistics | None = None  # None unless all images were generated, and at least one
    error: SdcliError | None = None
    is_canceled: bool = False


class GenerationService:
    """Runs one request at a time; a request from another thread waits. It never prints or handles signals."""

    def __init__(self, machine: Machine | None = None, max_cache_bytes: int | None = None) -> None:
        """Without `machine`, free memory is probed for each request.

        `max_cache_bytes` limits the component cache, and 0 disables it. The cache also stays within the part of each
        request's memory budget that the running stage does not need.
        """
        self.fixed_machine, self.max_cache_bytes = machine, max_cache_bytes
        self._runtime: RuntimeContext | None = None
        self._lock = threading.RLock()

    @property
    def cache_statistics(self) -> CacheStatistics:
        with self._lock:
            if self._runtime is None:
                return CacheStatistics()
            cache = self._runtime.component_cache
            return CacheStatistics(cache.hit_count, cache.miss_count, len(cache), cache.bytes_by_memory.total())

    def generate(
        self,
        request: Request,
        events: GenerationEvents | None = None,
        cancellation_token: CancellationToken | None = None,
        source_image: "SourceImage | None" = None,
    ) -> GenerationResponse:
        """Validate, plan and run `request`, writing each image as soon as it is finished.

        An `SdcliError` and a cancellation are returned in the response; any other exception propagates.
        `source_image` is the image of --from-image, whose recorded file hashes the request's files must match.
        """
        response = GenerationResponse()
        with self.open_session(events, cancellation_token) as session, collect_warnings() as response.warnings:
            try:
                session.run_request(request, source_image, response)
            except GenerationCanceledError:
                response.is_canceled = True
            except SdcliError as error:
                _clear_traceback_locals(error)
                response.error = error
        return response

    @contextmanager
    def open_session(
        self, events: GenerationEvents | None = None, cancellation_token: CancellationToken | None = None
    ) -> Iterator["GenerationSession"]:
        """Yield exclusive use of the engine, for a client that validates and plans its own tasks."""
        with self._lock:
            if self._runtime:
                self._runtime.prepare_next_request()
            machine = self.fixed_machine or self._probe_machine()
            yield GenerationSession(
                self, machine, events or GenerationEvents(), cancellation_token or CancellationToken()
            )

    def clear_cache(self) -> None:
        """Unload every cached component."""
        with self._lock:
            if self._runtime:
                self._runtime.clear_cache()

    def get_runtime(self) -> "RuntimeContext":
        """Return the state that requests share. The first call imports torch."""
        from sdcli.engine.runtime_context import RuntimeContext

        if self._runtime is None:
            driver = self.fixed_machine.driver if self.fixed_machine else None
            self._runtime = RuntimeContext(driver, self.max_cache_bytes)
        return self._runtime

    def _probe_machine(self) -> Machine:
        """Return the machine with the cache's memory counted as free, because any request may evict it."""
        machine = probe_machine()
        if self._runtime is None:
            return machine
        cached_bytes = self._runtime.component_cache.bytes_by_memory

        def add_cached_bytes(device: Device) -> Device:
            return replace(device, free_bytes=device.free_bytes + cached_bytes[device.memory_pool])

        return replace(machine, cpu=add_cached_bytes(machine.cpu), gpus=tuple(map(add_cached_bytes, machine.gpus)))


class GenerationSession:
    """The state of one request or job file: its file hashes, output count, timers and memory peaks."""

    def __init__(
        self,
        service: GenerationService,
        machine: Machine,
        events: GenerationEvents,
        cancellation_token: CancellationToken,
    ) -> None:
        self.service, self.events, self.cancellation_token = service, events, cancellation_token
        self.machine: Machine = machine
        self.output_writer = OutputWriter(events)
        self.start_time = time.perf_counter()
        self.stage_seconds: dict[str, float] = {}
        self.latest_executor: PlanExecutor | None = None

    def run_request(self, request: Request, source_image: "SourceImage | None", response: GenerationResponse) -> None:
        """Run `request`, and add each result to `response` as soon as it is known."""
        if request.run.mode not in ("img_gen", "vid_gen") or request.batch.jobs:
            raise InvalidRequestError("a generation request needs -M img_gen or -M vid_gen, without --jobs")
        if request.metadata.from_image is not None and source_image is None:
            raise InvalidRequestError("--from-image: merge the image's flags into the request, and pass source_image")
        self.cancellation_token.raise_if_canceled()
        constraints, hashes = resolve_constraints(request.placement, self.machine), self.output_writer.hashes
        validated = validate_request(request)
        if source_image:
            source_image.verify_inputs(validated, hashes)
        warn_about_inactive_flags(request, config_resolution.list_capabilities(validated.model))
        config_resolution.log_settings(validated.model, validated.settings)
        response.plan = plan = plan_generation(validated.model, {validated.estimate_load(): 1}, request, constraints)
        self.check_plan(plan, request.placement.dry_run)
        if request.placement.dry_run:
            return

        indices = list(range(len(validated.paths)))
        if request.batch.resume:
            finished_indices = find_finished_images(validated, plan, hashes)
            indices = [index for index in indices if index not in finished_indices]
            response.skipped_paths = [validated.paths[index] for index in sorted(finished_indices)]
            self.events.on_resume(response.skipped_paths)
        with closing(self.generate_outputs([(validated, indices)] if indices else [], plan, len(indices))) as outcomes:
            for _, outcome in outcomes:
                if isinstance(outcome, SdcliError):
                    raise outcome
                response.outputs.append(outcome)
                self.events.on_output(outcome)
        response.statistics = self.collect_statistics()
        response.error = find_mismatch(response.outputs)

    def check_plan(self, plan: Plan, is_dry_run: bool) -> None:
        """Report `plan` and its warnings. Raise `InsufficientMemoryError` if it does not fit."""
        for warning in report.iter_plan_warnings(plan) if plan.fits else ():
            log.warning("%s", warning)
        if is_dry_run:
            self.events.on_dry_run_plan(plan)
        else:
            for line in report.iter_table_lines(plan):
                log.info("%s", line)
        if not plan.fits:
            raise InsufficientMemoryError(report.format_memory_error(plan))

    @contextmanager
    def open_executor(
        self, plan: Plan, precision: PrecisionOptions, circular_axes: tuple[bool, bool]
    ) -> Iterator["PlanExecutor"]:
        """Yield an executor for `plan`, whose times and peaks `collect_statistics` then reports."""
        with self.events.guard_torch_import():
            from sdcli.engine.executor import PlanExecutor

        runtime = self.service.get_runtime()
        with PlanExecutor(plan, precision, circular_axes, runtime, self.cancellation_token) as executor:
            self.latest_executor = executor
            yield executor
        for name, seconds in executor.seconds.items():
            self.stage_seconds[name] = self.stage_seconds.get(name, 0) + seconds

    def generate_outputs(
        self, tasks: Iterable[Task], plan: Plan, image_count: int
    ) -> Generator[tuple[ValidatedRequest, OutputRecord | SdcliError]]:
        """Yield the output or the error of each of the `image_count` images of `tasks`, in order.

        The tasks share one model, and are consumed a batch at a time. Close the generator to end it early.
        """
        pending_tasks, unsaved_tasks = tee(map(self._hash_inputs, tasks))
        if (first_task := next(pending_tasks, None)) is None:
            return
        with self.events.guard_torch_import():
            from sdcli.engine.generation_engine import GenerationEngine

        model, request = first_task[0].model, first_task[0].request
        engine_tasks = (
            (validated.settings, [validated.settings.seeds[index] for index in indices])
            for validated, indices in chain([first_task], pending_tasks)
        )
        images = ((validated, index) for validated, indices in unsaved_tasks for index in indices)
        with self.open_executor(plan, request.precision, model.circular_padding) as executor:
            engine = GenerationEngine(model, executor, request.upscale, request.preview, self.events.track_progress)
            with closing(engine.generate_images(engine_tasks, image_count)) as results:
                for result, (validated, index) in zip(results, images, strict=True):
                    if isinstance(result, SdcliError):
                        yield validated, result
                        continue
                    try:
                        yield validated, self.output_writer.save_result(validated, index, result, plan, executor.plan)
                    except SdcliError as error:
                        yield validated, error

    def collect_statistics(self) -> RunStatistics | None:
        """Log and return the times and peaks so far. Return None if nothing has been executed."""
        if self.latest_executor is None:
            return None
        seconds = {**self.stage_seconds, "total": time.perf_counter() - self.start_time}
        log.debug("seconds: %s", ", ".join(f"{name} {value:.2f}" for name, value in seconds.items()))
        log.info("generate_image completed in %.2fs", seconds["total"])
        return RunStatistics(self.latest_executor.plan, self.latest_executor.measure_peak_bytes(), seconds)

    def _hash_inputs(self, task: Task) -> Task:
        self.output_writer.start_hashing(task[0])
        return task


def _clear_traceback_locals(error: BaseException | None) -> None:
    """A response may be kept for a long time, so its error must not reference tensors through its frames."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
