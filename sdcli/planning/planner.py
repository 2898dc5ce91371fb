"""Selection of a placement for each component, and replanning after a failure.

Components run sequentially: each is loaded for its stage and can be unloaded after it. Each may therefore use the whole
budget, and the peak of a memory pool is that of its largest stage.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import NamedTuple

from sdcli.options.devices import TilingOptions
from sdcli.planning.constraints import PARENT_COMPONENTS, PlacementConstraints, get_setting
from sdcli.planning.hardware_probe import MIB, RAM, Device
from sdcli.planning.memory_strategies import TileLayout, iter_strategies
from sdcli.planning.placement import ComponentRequirements, MemoryBudget, Placement, PlacementEnumerator
from sdcli.specs.model_part import DENOISER_COMPONENTS, ModelPart
from sdcli.specs.network_config import Workload

AUXILIARY_COMPONENTS = ("controlnet", "preview")  # loaded at the same time as a denoiser
COMPONENTS = (*DENOISER_COMPONENTS, "te", "vae", "clipvision", "upscaler", *AUXILIARY_COMPONENTS)
CUDA_PROCESS_BYTES = 1024 * MIB  # the host memory of the CUDA driver and libraries
BUDGET_GRANULARITY = 1024 * MIB / 100  # suggested budgets are multiples of 0.01 GiB
RETRY_MEMORY_FRACTION = 0.8  # of a placement's usage, as the budget after an out-of-memory error

JOB_BATCH_SIZE = 64  # the maximum number of jobs per load of the text encoder, and of images buffered between stages

Devices = Sequence[Device]


class ResourceRequirements(NamedTuple):
    family: str
    parts: Mapping[str, ModelPart]
    workload: Workload
    host_bytes: int = 0  # retained in RAM between stages
    component_workloads: Mapping[str, Workload] = {}  # overrides of `workload`, by component


@dataclass(frozen=True)
class Plan:
    family: str
    constraints: PlacementConstraints
    requirements: Mapping[str, ComponentRequirements]
    dtypes: Mapping[str, str]  # by component: the value of --dtype, or "promoted" after an overflow
    ram_budget: int
    process_bytes: int
    components: Mapping[str, Placement] = field(default_factory=dict)
    reduced_budgets: Mapping[str, MemoryBudget] = field(default_factory=dict)  # by component, set at run time
    is_interleaved: bool = False  # the denoiser and the VAE are loaded at the same time

    @property
    def usable_bytes(self) -> MemoryBudget:
        """`budgets`, reduced where necessary to leave the margin of each GPU free."""
        gpus = self.constraints.machine.gpus
        return {gpu.memory_pool: self.constraints.get_usable_bytes(gpu) for gpu in gpus} | {RAM: self.ram_budget}

    @property
    def budgets(self) -> MemoryBudget:
        gpus = self.constraints.machine.gpus
        return {gpu.memory_pool: self.constraints.get_gpu_budget(gpu) for gpu in gpus} | {RAM: self.ram_budget}

    @property
    def peaks(self) -> MemoryBudget:
        usages = [placement.usage for placement in self.components.values()]
        if self.is_interleaved and "vae" in self.components:
            denoiser, vae = self.components["diffusion"], self.components["vae"]
            shared_bytes = self.process_bytes
            if not (_uses_gpu(denoiser) or _uses_gpu(vae)):  # they run alternately, and reuse the scratch memory
                shards = (*denoiser.shards, *vae.shards)
                shared_bytes += min(min(shard.workspace_bytes, shard.device.scratch_bytes) for shard in shards)
            usages.append(Counter(denoiser.usage) + Counter(vae.usage) - Counter({RAM: shared_bytes}))
        return {pool: max(usage.get(pool, 0) for usage in usages) for pool in chain(*usages)}

    @property
    def tiles(self) -> TileLayout | None:
        return self.components["vae"].strategy.tiles if "vae" in self.components else None

    @property
    def excess_bytes(self) -> int:
        return sum(max(peak - self.usable_bytes[pool], 0) for pool, peak in self.peaks.items())

    @property
    def fits(self) -> bool:
        return not self.excess_bytes

    def get_component_budget(self, name: str) -> MemoryBudget:
        """Return `usable_bytes`, limited by any reduced budget of the component `name`."""
        reduced_budget = self.reduced_budgets.get(name, {})
        return {pool: min(nbytes, reduced_budget.get(pool, nbytes)) for pool, nbytes in self.usable_bytes.items()}

    def replace_placement(self, name: str, placement: Placement) -> "Plan":
        """Return a plan with `placement` for the component `name`, and without interleaving."""
        return replace(self, components={**self.components, name: placement}, is_interleaved=False)


def make_plan(
    requirements: ResourceRequirements, constraints: PlacementConstraints, dtype: str, tiling: TilingOptions
) -> Plan:
    """Return the first lossless plan that fits, else a tiled plan that fits, else the plan with the least excess."""
    components = _group_into_components(requirements, constraints, tiling)
    minimize_choices = (False, True) if components.keys() & AUXILIARY_COMPONENTS else (False,)
    machine = constraints.machine
    fallbacks = []
    for uses_gpus in (True, False) if machine.gpus else (False,):
        process_bytes = machine.torch_bytes + requirements.host_bytes
        if uses_gpus and machine.gpus[0].memory_pool != RAM:
            process_bytes += CUDA_PROCESS_BYTES
        for ram_budget, minimize_auxiliary in product(constraints.list_ram_budgets(), minimize_choices):
            dtypes = dict.fromkeys(components, dtype)
            plan = Plan(requirements.family, constraints, components, dtypes, ram_budget, process_bytes)
            plan = _place_components(plan, uses_gpus, minimize_auxiliary)
            if uses_gpus != any(map(_uses_gpu, plan.components.values())):
                continue
            is_lossy = any(placement.strategy.is_lossy_fallback for placement in plan.components.values())
            if plan.fits and not is_lossy:
                return plan
            fallbacks.append(plan)
    return min(fallbacks, key=lambda plan: (plan.excess_bytes, -plan.ram_budget))


def enable_interleaving(plan: Plan) -> Plan:
    """Return `plan` with the denoiser and the VAE loaded together if they fit, and otherwise unchanged.

    Each image is then decoded as soon as it is sampled, so an interruption loses at most one.
    """
    candidate = replace(plan, is_interleaved=True)
    needs_other_stages = bool(plan.components.keys() & {"upscaler", "high_noise"})
    return candidate if candidate.fits and not needs_other_stages else plan


def find_minimum_budget(plan: Plan) -> MemoryBudget:
    """Return the smallest budget in which the rejected `plan` fits.

    A split between devices depends on the budget, so this can take several iterations.
    """
    budget = dict(plan.usable_bytes)
    while any(placement.count_excess_bytes(budget) for placement in plan.components.values()):
        for pool, peak in plan.peaks.items():
            if peak > budget[pool]:
                budget[pool] = math.ceil(math.ceil(peak / BUDGET_GRANULARITY) * BUDGET_GRANULARITY)
        for name, placement in plan.components.items():
            plan = plan.replace_placement(name, _select_placement(plan, name, [placement.devices], budget))
    return budget


def can_fit_on_any_gpu(plan: Plan, name: str) -> bool:
    """Return whether some GPU's budget covers the minimum usage of the component `name`."""
    budget = plan.get_component_budget(name)
    gpus = plan.constraints.machine.gpus
    return any(_compute_min_gpu_bytes(plan, name, gpu) <= budget[gpu.memory_pool] for gpu in gpus)


def replan_within_budget(plan: Plan, name: str, free_bytes: MemoryBudget) -> Plan | None:
    """Return a plan in which the component `name` fits in `free_bytes`, or None.

    It tries the current devices, then the other GPUs, then the CPU. Pools absent from `free_bytes` keep their budget.
    """
    current_placement = plan.components[name]
    budget = {pool: min(size, free_bytes.get(pool, size)) for pool, size in plan.get_component_budget(name).items()}
    plan = replace(plan, reduced_budgets={**plan.reduced_budgets, name: budget})
    device_choices: list[Devices] = [current_placement.devices]
    if _can_choose_device(plan, name):
        if _uses_gpu(current_placement):
            device_choices += _list_gpu_choices(plan)
        device_choices.append((plan.constraints.machine.cpu,))
    placement = _select_placement(plan, name, device_choices, budget)
    return None if placement.count_excess_bytes(budget) else plan.replace_placement(name, placement)


def replan_after_oom(plan: Plan, name: str, exhausted_pools: Collection[str]) -> Plan | None:
    """Return a plan in which the component `name` uses less of `exhausted_pools`, or None if there is none."""
    current_placement = plan.components[name]
    current_budget = plan.get_component_budget(name)
    target_budget = dict(current_budget)
    for pool, used_bytes in current_placement.usage.items():
        if pool in exhausted_pools:
            fixed_bytes = plan.process_bytes if pool == RAM else 0
            target_budget[pool] = int(fixed_bytes + RETRY_MEMORY_FRACTION * (used_bytes - fixed_bytes))
    placement = _select_placement(plan, name, [current_placement.devices], target_budget)
    is_smaller = placement.count_excess_bytes(target_budget) < current_placement.count_excess_bytes(target_budget)
    if is_smaller and not placement.count_excess_bytes(current_budget):
        return plan.replace_placement(name, placement)
    return None if RAM in exhausted_pools else replan_within_budget(plan, name, dict.fromkeys(exhausted_pools, 0))


def promote_dtype(plan: Plan, name: str) -> Plan | None:
    """Return a plan that computes the component `name` in bf16 or f32, or None if it is not in f16 or does not fit."""
    if plan.components[name].dtype != "f16":
        return None
    return replan_within_budget(replace(plan, dtypes={**plan.dtypes, name: "promoted"}), name, {})


def _group_into_components(
    requirements: ResourceRequirements, constraints: PlacementConstraints, tiling: TilingOptions
) -> dict[str, ComponentRequirements]:
    """Return the requirements of each component that has parts, in the order of `COMPONENTS`."""

    def get_component_name(part: ModelPart) -> str:
        """A ControlNet belongs to its denoiser, unless --backend or --params-backend names it."""
        name = part.role.component
        is_named_by_flag = name in constraints.compute_devices or name in constraints.offload_devices
        return "diffusion" if name == "controlnet" and not is_named_by_flag else name

    components = {}
    for name in COMPONENTS:
        if parts := [part for part in requirements.parts.values() if get_component_name(part) == name]:
            workload_key = PARENT_COMPONENTS.get(name, name) if name in DENOISER_COMPONENTS else name
            workload = requirements.component_workloads.get(workload_key, requirements.workload)
            strategies = list(iter_strategies(name, parts, workload, tiling))
            components[name] = ComponentRequirements(name, parts, strategies, workload)
    return components


def _place_components(plan: Plan, uses_gpus: bool, minimize_auxiliary: bool) -> Plan:
    """Return `plan` with a placement for each component.

    `minimize_auxiliary` gives the auxiliary components their smallest placement, which leaves more for the denoiser.
    """
    for name in sorted(plan.requirements, key=lambda name: name not in AUXILIARY_COMPONENTS):
        placement = _select_placement(plan, name, _iter_device_choices(plan, name, uses_gpus), plan.usable_bytes)
        if minimize_auxiliary and name in AUXILIARY_COMPONENTS:
            placement = _select_placement(plan, name, [placement.devices], dict.fromkeys(plan.usable_bytes, 0))
        plan = plan.replace_placement(name, placement)
    return replace(plan, components={name: plan.components[name] for name in plan.requirements})


def _uses_gpu(placement: Placement) -> bool:
    return any(device and device.is_gpu for device in (*placement.devices, placement.offload_device))


def _can_choose_device(plan: Plan, name: str) -> bool:
    """Return whether the flags let the planner choose the compute device of the component `name`."""
    return plan.constraints.auto_fit and not get_setting(plan.constraints.compute_devices, name, ())


def _list_gpu_choices(plan: Plan) -> list[Devices]:
    """Return each GPU as a single-device choice, by decreasing budget."""
    return [(gpu,) for gpu in sorted(plan.constraints.machine.gpus, key=plan.constraints.get_gpu_budget, reverse=True)]


def _iter_device_choices(plan: Plan, name: str, uses_gpus: bool) -> Iterator[Devices]:
    """Yield the candidate compute devices of the component `name`, in order of preference."""
    constraints, machine = plan.constraints, plan.constraints.machine
    if not _can_choose_device(plan, name):
        yield get_setting(constraints.compute_devices, name, machine.devices[:1])
        return
    if uses_gpus:
        yield from _list_gpu_choices(plan)
    # A GPU with too little free memory falls back to the CPU. A --max-vram that is too small for every placement does
    # not: it is a usage error, which a slow run on the CPU would hide.
    is_limit_too_small = bool(machine.gpus) and all(
        0 < constraints.get_vram_limit(gpu) < _compute_min_gpu_bytes(plan, name, gpu) for gpu in machine.gpus
    )
    if not is_limit_too_small:
        yield (machine.cpu,)
    elif not uses_gpus:
        yield from _list_gpu_choices(plan)


def _compute_min_gpu_bytes(plan: Plan, name: str, gpu: Device) -> int:
    placements = _iter_placements(plan, name, (gpu,), dict.fromkeys(plan.usable_bytes, 0))
    return min(placement.usage[gpu.memory_pool] for placement in placements)


def _resolve_dtype(plan: Plan, name: str, devices: Devices) -> str:
    requested_dtype = plan.dtypes[name]
    is_on_gpus = all(device.is_gpu for device in devices)
    promoted_dtype = "bf16" if is_on_gpus and all(device.has_bf16 for device in devices) else "f32"
    aliases = {"auto": "f16" if is_on_gpus else "f32", "promoted": promoted_dtype}
    dtype = aliases.get(requested_dtype, requested_dtype)
    if dtype == "f16" and any(part.role.overflows_f16 for part in plan.requirements[name].parts):
        return promoted_dtype
    return dtype


def _iter_placements(plan: Plan, name: str, devices: Devices, budget: MemoryBudget) -> Iterator[Placement]:
    dtype = _resolve_dtype(plan, name, devices)
    reserved_bytes = Counter({RAM: plan.process_bytes})
    if name in DENOISER_COMPONENTS:
        for auxiliary_name in plan.components.keys() & AUXILIARY_COMPONENTS:
            reserved_bytes += Counter(plan.components[auxiliary_name].usage) - Counter({RAM: plan.process_bytes})
    enumerator = PlacementEnumerator(plan.requirements[name], devices, dtype, plan.constraints, budget, reserved_bytes)
    return enumerator.iter_placements()


def _select_placement(plan: Plan, name: str, device_choices: Iterable[Devices], budget: MemoryBudget) -> Placement:
    """Return the first lossless placement that fits `budget`, else the one with the least excess."""
    fallbacks = []
    for devices in device_choices:
        for placement in _iter_placements(plan, name, devices, budget):
            if not placement.count_excess_bytes(budget) and not placement.strategy.is_lossy_fallback:
                return placement
            fallbacks.append(placement)
    return min(fallbacks, key=lambda placement: placement.count_excess_bytes(budget))
