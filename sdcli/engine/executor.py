"""Executes a plan: loads each component for its stage, and replans when a call fails."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

from sdcli.engine.cancellation import CancellationToken
from sdcli.engine.component_cache import ComponentKey, LoadedComponent, make_component_key
from sdcli.engine.runtime_context import RuntimeContext
from sdcli.errors import TROUBLESHOOTING, InsufficientMemoryError, NonFiniteError, SdcliError
from sdcli.nn.scope import Scope
from sdcli.options.devices import PrecisionOptions
from sdcli.pipelines.base import PartLoader
from sdcli.planning import planner, report
from sdcli.planning.constraints import GPU_MARGIN
from sdcli.planning.hardware_probe import MIB, RAM, Device
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.planning.placement import MemoryBudget
from sdcli.planning.planner import Plan
from sdcli.runtime import device_backends
from sdcli.runtime.device_backends import DeviceBackend
from sdcli.runtime.process_settings import override_thread_count
from sdcli.runtime.weight_loader import WeightLoader
from sdcli.specs.model_part import ModelPart

log = logging.getLogger(__name__)

# The time of any other component is reported as "sample".
TIMER_BY_COMPONENT = {"te": "encode", "clipvision": "encode", "vae": "decode", "upscaler": "decode"}


class StageFailure(NamedTuple):
    error_type: type[SdcliError]  # that is raised if there is no `fallback_plan`
    error_message: str
    remedy: str
    fallback_plan: Plan | None


class PlanExecutor:
    """A context manager. On exit it unloads its stages, and restores the thread count and the GPU memory caps."""

    def __init__(
        self,
        plan: Plan,
        precision: PrecisionOptions,
        circular_axes: tuple[bool, bool],
        runtime: RuntimeContext,
        cancellation_token: CancellationToken,
    ) -> None:
        self.plan: Plan = plan  # replaced by each fallback plan
        self.precision, self.circular_axes = precision, circular_axes
        self.runtime, self.cancellation_token = runtime, cancellation_token
        self.seconds = dict.fromkeys(("load", "encode", "sample", "decode"), 0.0)
        self.backends: dict[Device, DeviceBackend] = {}  # that this plan has used
        self.stages: list[Stage[Any]] = []
        self.streaming_stages: set[Stage[Any]] = set()  # loaded stages whose weight transfers may be in flight
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(override_thread_count(self.plan.constraints.options.threads))
        self.trim_cache({})  # input images are decoded before the first stage loads
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._exit_stack:
            self.unload_stages()

    def get_backend(self, device: Device) -> DeviceBackend:
        if device not in self.backends:
            constraints = self.plan.constraints
            backend = self.backends[device] = self.runtime.get_backend(device)
            if device.is_gpu and constraints.get_vram_limit(device):
                backend.set_memory_limit(constraints.get_gpu_budget(device))
                self._exit_stack.callback(backend.set_memory_limit, sys.maxsize)
        return self.backends[device]

    def measure_peak_bytes(self) -> dict[str, int]:
        """Return the measured peak of each memory that the plan has used."""
        peaks = {device.memory_pool: backend.get_peak_bytes() for device, backend in self.backends.items()}
        peaks[RAM] = DeviceBackend().get_peak_bytes()
        for memory, peak in peaks.items():
            log.debug("%s: %d MiB planned, %d MiB measured", memory, self.plan.peaks.get(memory, 0) / MIB, peak / MIB)
        return peaks

    @contextmanager
    def measure_time(self, timer_name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[timer_name] += time.perf_counter() - start_time

    def create_stage[Network](
        self, name: str, build: Callable[[PartLoader, MemoryStrategy], Network]
    ) -> "Stage[Network]":
        """Return an unloaded stage for the component `name`, whose network `build` creates."""
        stage = Stage(self, name, build)
        self.stages.append(stage)
        return stage

    @contextmanager
    def open_stage[Network](
        self, name: str, build: Callable[[PartLoader, MemoryStrategy], Network]
    ) -> Iterator["Stage[Network]"]:
        """Yield a stage that is unloaded and discarded on exit."""
        stage = self.create_stage(name, build)
        try:
            yield stage
        finally:
            stage.unload()
            self.stages.remove(stage)

    def unload_stages(self, keep: Collection["Stage[Any]"] = ()) -> None:
        for stage in self.stages:
            if stage not in keep:
                stage.unload()

    def free_unused_memory(self) -> None:
        """This unloads the streaming stages first, because memory must not be released during their transfers."""
        while self.streaming_stages:
            self.streaming_stages.pop().release_components()
        self.runtime.free_unused_memory()

    def stop_interleaving(self) -> bool:
        """Unload every stage and run them one at a time from now on. Return False if they already run that way."""
        if not self.plan.is_interleaved:
            return False
        log.debug("the denoiser and the VAE no longer stay loaded together")
        self.unload_stages()
        self.plan = replace(self.plan, is_interleaved=False)
        return True

    def trim_cache(self, available_bytes: MemoryBudget) -> None:
        """Evict cached components until they fit beside the loaded stages, in the budget and in `available_bytes`."""
        if not self.runtime.component_cache:
            return
        plan = self.plan
        required_bytes = Counter(plan.peaks if plan.is_interleaved else {RAM: plan.process_bytes})
        for stage in self.stages:
            if stage.has_memory:
                required_bytes |= Counter(plan.components[stage.name].usage)
        limits = {
            memory: min(budget, available_bytes.get(memory, budget)) - required_bytes[memory]
            for memory, budget in plan.usable_bytes.items()
        }
        if self.runtime.component_cache.evict_to_fit(limits):
            self.free_unused_memory()

    def clear_cache(self) -> bool:
        """Evict every cached component. Return False if there was none."""
        if not self.runtime.component_cache.evict_all():
            return False
        self.free_unused_memory()
        return True


class Stage[Network]:
    """One component, loaded on first use. Only a failed call is repeated, so finished steps are never lost."""

    def __init__(
        self, executor: PlanExecutor, name: str, build: Callable[[PartLoader, MemoryStrategy], Network]
    ) -> None:
        self.executor, self.name, self.build = executor, name, build
        # By name: a denoiser may also load a ControlNet that has its own placement.
        self.loaded_components: dict[str, LoadedComponent] = {}
        self.network: Network | None = None
        self.has_memory = False  # also after a partial load
        self.is_cacheable = False  # False after a failure, which may have left a weight unread
        self.load_seconds = 0.0  # of its latest load

    def call_network[Result](self, function: Callable[[Network], Result], timer_name: str = "") -> Result:
        """Return `function(network)`. After an overflow or a failed allocation, retry it with a fallback plan."""
        executor = self.executor
        while True:
            executor.cancellation_token.raise_if_canceled()
            try:
                return self._call_once(function, timer_name or TIMER_BY_COMPONENT.get(self.name, "sample"))
            except NonFiniteError as error:
                failure = self._diagnose_overflow(str(error))
            except (RuntimeError, MemoryError) as error:
                if not (pool_kind := device_backends.classify_memory_error(error)):
                    raise
                failure = self._diagnose_out_of_memory(pool_kind)
            # Outside the handlers, the traceback and the tensors that it references have been freed.
            self.unload()
            is_out_of_memory = failure.error_type is InsufficientMemoryError
            if is_out_of_memory and (executor.clear_cache() or executor.stop_interleaving()):
                continue  # either may free enough memory, and neither changes pixels
            self._apply_fallback_plan(failure, logging.WARNING)

    def run_network[Input, Result](
        self: "Stage[Callable[[Input], Result]]", network_input: Input, timer_name: str = ""
    ) -> Result:
        return self.call_network(lambda network: network(network_input), timer_name)

    def unload(self) -> None:
        if self.has_memory:
            self.release_components()
            self.executor.free_unused_memory()

    def release_components(self) -> None:
        """Drop the network, and pass its components to the cache or close them."""
        self.network, self.has_memory = None, False
        while self.loaded_components:
            _, component = self.loaded_components.popitem()
            if self.is_cacheable:
                self.executor.runtime.component_cache.check_in(component)
            else:
                component.close()

    def _call_once[Result](self, function: Callable[[Network], Result], timer_name: str) -> Result:
        executor = self.executor
        self.is_cacheable = False
        if self.network is None:
            previous_load_seconds = executor.seconds["load"]
            with executor.measure_time("load"):
                self.network = self._load_network()
            self.load_seconds = executor.seconds["load"] - previous_load_seconds
        with executor.measure_time(timer_name):
            result = function(self.network)
        self.is_cacheable = True
        return result

    def _diagnose_overflow(self, error_message: str) -> StageFailure:
        plan = self.executor.plan
        remedy = "its weights may be damaged, or a setting too extreme"
        if plan.components[self.name].dtype == "f16":
            remedy = "a wider type does not fit; allow more memory, or try --linear-scale 0.0078125"
        return StageFailure(NonFiniteError, error_message, remedy, planner.promote_dtype(plan, self.name))

    def _diagnose_out_of_memory(self, pool_kind: str) -> StageFailure:
        plan, name = self.executor.plan, self.name
        usage = plan.components[name].usage
        pools = [pool for pool in usage if (pool == RAM) == (pool_kind == "host")] or [RAM]
        required_mib = sum(usage[pool] for pool in pools) / MIB
        remedies = ", ".join(filter(None, ("free some", report.suggest_smaller_workload(name), "or set --backend")))
        return StageFailure(
            InsufficientMemoryError,
            f"{name} ran out of memory on {' or '.join(pools)}",
            f"it needs {required_mib:,.0f} MiB; {remedies}",
            planner.replan_after_oom(plan, name, pools),
        )

    def _apply_fallback_plan(self, failure: StageFailure, log_level: int) -> None:
        plan = failure.fallback_plan
        if plan is None:
            raise failure.error_type(f"{failure.error_message}; {failure.remedy} ({TROUBLESHOOTING})")
        placement, previous_warnings = plan.components[self.name], set(report.iter_plan_warnings(self.executor.plan))
        description = f"{report.format_compute_devices(placement)} in {placement.dtype}"
        log.log(
            log_level,
            "%s; continuing with %s (%s)",
            failure.error_message,
            description,
            report.explain_placement(plan, self.name),
        )
        for warning in report.iter_plan_warnings(plan):
            if warning not in previous_warnings:
                log.warning("%s", warning)
        self.executor.stop_interleaving()
        self.executor.plan = plan

    def _load_network(self) -> Network:
        executor = self.executor
        available_bytes = self._ensure_capacity()
        self.has_memory = True
        placement = executor.plan.components[self.name]
        for device in placement.devices:  # a cached component does not open them, but needs their memory caps
            executor.get_backend(device)
        self._acquire_component(self.name, available_bytes)
        network = self.build(self._create_scope, placement.strategy)
        for component in self.loaded_components.values():
            component.weight_loader.wait_for_reads()
        for backend in executor.backends.values():  # only now, because it frees memory that any reader may be using
            backend.free_reader_workspaces()
        return network

    def _create_scope(self, part: ModelPart) -> Scope:
        name = part.role.component if part.role.component in self.executor.plan.components else self.name
        if name not in self.loaded_components:
            self._acquire_component(name)
        return replace(self.loaded_components[name].create_scope(part), circular_padding=self.executor.circular_axes)

    def _acquire_component(self, name: str, available_bytes: MemoryBudget | None = None) -> None:
        """Take the component `name` from the cache or create it. With `available_bytes`, trim the cache in between."""
        executor, cache = self.executor, self.executor.runtime.component_cache
        placement = executor.plan.components[name]
        key: ComponentKey | None = None
        if cache.is_enabled and not placement.is_streamed:
            key = make_component_key(name, placement, executor.precision)
            if component := cache.check_out(key):
                self.loaded_components[name] = component
        if available_bytes is not None:
            executor.trim_cache(available_bytes)
        if name not in self.loaded_components:
            loader = WeightLoader(placement, executor.precision, executor.get_backend)
            self.loaded_components[name] = LoadedComponent(loader, placement, key)
        if placement.is_streamed:
            executor.streaming_stages.add(self)

    def _ensure_capacity(self) -> MemoryBudget:
        """Replan if free GPU memory has shrunk since planning. Return each GPU's free and cached bytes."""
        executor = self.executor
        available_bytes: dict[str, int] = {}
        while True:
            plan = executor.plan
            usage = plan.components[self.name].usage
            for gpu in plan.constraints.machine.gpus:  # a fallback plan may use another GPU
                if gpu.memory_pool in usage and (memory_report := executor.get_backend(gpu).get_memory_report()):
                    cached_bytes = executor.runtime.component_cache.bytes_by_memory[gpu.memory_pool]
                    free_bytes = memory_report.plausible_free_bytes + cached_bytes
                    available_bytes.setdefault(gpu.memory_pool, max(free_bytes - GPU_MARGIN, 0))
            memory = next((name for name, nbytes in available_bytes.items() if usage.get(name, 0) > nbytes), None)
            if memory is None:
                return available_bytes
            if executor.clear_cache() or executor.stop_interleaving():
                available_bytes.clear()
                continue
            required_mib, available_mib = usage[memory] // MIB, available_bytes[memory] // MIB
            failure = StageFailure(
                InsufficientMemoryError,
                f"{self.name} needs {required_mib} MiB of {memory}, which now has {available_mib} MiB free",
                "free some, or change --backend",
                planner.replan_within_budget(plan, self.name, available_bytes),
            )
            self._apply_fallback_plan(failure, logging.INFO)
