"""Formatting of a plan as JSON, a plain-text table, warnings, or an error message."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from sdcli.errors import TROUBLESHOOTING
from sdcli.options.placement import DISK, GIB
from sdcli.planning.constraints import GPU_MARGIN, PARENT_COMPONENTS, PlacementConstraints, get_setting
from sdcli.planning.hardware_probe import MIB, RAM
from sdcli.planning.placement import Placement
from sdcli.planning.planner import Plan, can_fit_on_any_gpu, find_minimum_budget

BAR_WIDTH = 24  # in characters


def format_mib(nbytes: int) -> str:
    return f"{nbytes / MIB:,.0f} MiB"


def _format_gib_argument(nbytes: int) -> str:
    """Return `nbytes` in GiB without the unit, as --max-ram and --max-vram accept it."""
    return f"{nbytes / GIB:.6g}"


def format_compute_devices(placement: Placement) -> str:
    """Return the --backend value of `placement`."""
    return "&".join(device.name for device in placement.devices)


def format_params_device(placement: Placement) -> str:
    """Return the --params-backend value of `placement`."""
    if not placement.is_streamed:
        return placement.devices[0].name
    return placement.offload_device.name if placement.offload_device else DISK


def explain_placement(plan: Plan, name: str) -> str:
    """Return the `reason` of the component `name` in the plan's JSON and table."""
    placement = plan.components[name]
    clauses = [_explain_compute_device(plan, name)]
    if len(placement.shards) > 1:
        clauses.append("split by row" if placement.is_row_split else "split by layer")
    clauses.append(_explain_weight_location(plan, placement))
    if placement.strategy.description:
        clauses.append(placement.strategy.description)
    if placement.uses_8bit_matmul:
        clauses.append("eight-bit products")
    return "; ".join(clauses)


def _explain_compute_device(plan: Plan, name: str) -> str:
    if get_setting(plan.constraints.compute_devices, name, ()):
        return "set by --backend"
    if not plan.constraints.machine.gpus:
        return "no GPU"
    if not plan.constraints.auto_fit:
        return "the default device"
    if plan.components[name].devices[0].is_gpu:
        return "the GPU with the most room"
    return _explain_cpu_fallback(plan, name)


def _explain_cpu_fallback(plan: Plan, name: str) -> str:
    return "RAM is too short to drive a GPU" if can_fit_on_any_gpu(plan, name) else "no GPU has room to work"


def _explain_weight_location(plan: Plan, placement: Placement) -> str:
    if not placement.is_streamed:
        return "its weights stay there" if placement.count_excess_bytes(plan.usable_bytes) else "its weights fit"
    cause = "its weights do not all fit, so" if plan.constraints.auto_fit else "as asked,"
    suffix = "" if any(shard.slot_count > 1 for shard in placement.shards) else " without prefetch"
    return f"{cause} {format_mib(placement.streamed_bytes)} stream from {format_params_device(placement)}{suffix}"


def format_flags(plan: Plan) -> str:
    """Return the command-line flags that reproduce the placements of `plan`."""
    constraints, options = plan.constraints, plan.constraints.options
    placements = {name: placement for name, placement in plan.components.items() if name not in PARENT_COMPONENTS}
    streamed = {name: placement for name, placement in placements.items() if placement.is_streamed}
    arguments = []

    def add_flag(flag: str, values: Mapping[str, str]) -> None:
        if values:
            arguments.extend([flag, ",".join(f"{key}={value}" for key, value in values.items())])

    add_flag("--backend", {name: format_compute_devices(placement) for name, placement in placements.items()})
    add_flag("--params-backend", {name: format_params_device(placement) for name, placement in streamed.items()})
    if not streamed and not constraints.auto_fit:
        arguments += ["--auto-fit", "off"]
    # With --params-backend, weights stay resident only under a --max-vram, so a partly resident plan needs one.
    streaming_devices = {device for placement in streamed.values() for device in placement.devices}
    vram_limits = {
        gpu.name: _format_gib_argument(constraints.get_gpu_budget(gpu))
        for gpu in constraints.machine.gpus
        if constraints.get_vram_limit(gpu) or (constraints.auto_fit and gpu in streaming_devices)
    }
    add_flag("--max-vram", vram_limits)
    add_flag("--split-mode", {name: "row" for name, placement in placements.items() if placement.is_row_split})
    if options.max_ram:
        arguments += ["--max-ram", _format_gib_argument(options.max_ram)]
    if options.disable_prefetch:
        arguments.append("--disable-prefetch")
    if options.disable_segmented_compute:
        arguments.append("--disable-segmented-compute")
    return shlex.join(arguments)


def serialize_plan(plan: Plan) -> dict[str, Any]:
    """Return the JSON object of `--dry-run --json`."""

    def serialize_component(name: str, placement: Placement) -> dict[str, Any]:
        return {
            "compute": format_compute_devices(placement),
            "params": format_params_device(placement),
            "dtype": placement.dtype,
            "bytes": placement.weight_bytes,
            "resident_bytes": placement.weight_bytes - placement.streamed_bytes,
            "workspace_bytes": placement.shards[0].workspace_bytes,
            "peak_bytes": placement.usage,
            "method": "tiles" if placement.strategy.tiles else "bands" if placement.strategy.bands else "whole",
            "reason": explain_placement(plan, name),
        }

    return {
        "family": plan.family,
        "fits": plan.fits,
        "budget_bytes": plan.budgets,
        "peak_bytes": plan.peaks,
        "components": {name: serialize_component(name, placement) for name, placement in plan.components.items()},
        "flags": format_flags(plan),
    }


def format_title(plan: Plan) -> str:
    return "auto-fit plan:" if plan.constraints.auto_fit else "plan:"


def format_footer(plan: Plan) -> str:
    return f"{'auto-fit' if plan.constraints.auto_fit else 'as flags'}: {format_flags(plan)}"


def format_peak(peak_bytes: int, budget_bytes: int) -> str:
    return f"peak {format_mib(peak_bytes)} of {format_mib(budget_bytes)}"


def count_filled_characters(peak_bytes: int, budget_bytes: int) -> int:
    """Return how many of the `BAR_WIDTH` characters of a memory bar are filled."""
    return min(math.ceil(BAR_WIDTH * peak_bytes / max(budget_bytes, 1)), BAR_WIDTH)


def iter_table_lines(plan: Plan) -> Iterator[str]:
    """Yield the lines of the plain-text plan table."""
    yield format_title(plan)
    for name, placement in plan.components.items():
        yield (
            f"  {name:<10}  compute {format_compute_devices(placement):<5}  "
            f"params {format_params_device(placement):<5}  "
            f"{placement.dtype:<4} {format_mib(placement.weight_bytes):>10}  {explain_placement(plan, name)}"
        )
    for pool, budget_bytes in plan.budgets.items():
        peak_bytes = plan.peaks.get(pool, 0)
        bar = "#" * count_filled_characters(peak_bytes, budget_bytes)
        yield f"  {pool:<10}  [{bar:.<{BAR_WIDTH}}]  {format_peak(peak_bytes, budget_bytes)}"
    yield format_footer(plan)


def iter_plan_warnings(plan: Plan) -> Iterator[str]:
    """Yield warnings for a plan that fits: low RAM, fallbacks, and flags that have no effect."""
    constraints, machine = plan.constraints, plan.constraints.machine
    if plan.ram_budget > constraints.list_ram_budgets()[0] and plan.peaks[RAM] > machine.cpu.free_bytes / 2:
        peak, available = format_mib(plan.peaks[RAM]), format_mib(machine.cpu.free_bytes)
        yield f"RAM is low: this run needs {peak} of the {available} available"
    for name, placement in plan.components.items():
        if machine.gpus and not get_setting(constraints.compute_devices, name, ()) and not placement.devices[0].is_gpu:
            yield f"{name} runs on the CPU, because {_explain_cpu_fallback(plan, name)}"
        offload_device = get_setting(constraints.offload_devices, name, placement.devices[0])
        device_names = format_compute_devices(placement)
        if constraints.options.disable_segmented_compute and offload_device not in placement.devices:
            yield f"--disable-segmented-compute keeps the {name} weights on {device_names}, not offloaded"
        elif offload_device in placement.devices[1:]:
            yield f"--params-backend is ignored for {name}: each of {device_names} stores its shard of the weights"
        if placement.strategy.is_lossy_fallback:
            yield f"memory is low, so {name} runs {placement.strategy.description}, which changes the image slightly"


def suggest_smaller_workload(name: str) -> str:
    """Return advice on the flags that reduce the workload of the component `name`, or "" if there are none."""
    return {"te": "", "clipvision": "", "upscaler": "lower --upscale-tile-size"}.get(name, "lower -W and -H")


def format_memory_error(plan: Plan) -> str:
    """Return the error message for a plan that does not fit, with the smallest budget that does."""
    constraints, machine, usable_bytes = plan.constraints, plan.constraints.machine, plan.usable_bytes
    required_bytes = {pool: nbytes for pool, nbytes in find_minimum_budget(plan).items() if nbytes > usable_bytes[pool]}
    free_bytes = {gpu.memory_pool: gpu.free_bytes - GPU_MARGIN for gpu in machine.gpus} | {RAM: machine.cpu.free_bytes}
    error_messages, remedies, component_names = [], [], []
    for pool, nbytes in required_bytes.items():
        name, label = _find_largest_component(plan, pool), "RAM" if pool == RAM else pool
        component_names.append(name)
        error_messages.append(
            f"{name} needs {_format_gib_argument(nbytes)} GiB of {label} and may use {usable_bytes[pool] / GIB:.2f}"
        )
        if nbytes > free_bytes[pool]:
            remedies.append(f"free {math.ceil(100 * (nbytes - free_bytes[pool]) / GIB) / 100:g} GiB of {label}")
    remedies += _suggest_higher_limits(constraints, required_bytes)

    alternatives = list(dict.fromkeys(filter(None, map(suggest_smaller_workload, component_names))))
    if alternatives and any(component.workload.latent_frames > 1 for component in plan.requirements.values()):
        alternatives.append("lower --video-frames")
    if constraints.options.disable_segmented_compute:
        alternatives.append("drop --disable-segmented-compute")
    elif not constraints.auto_fit:
        alternatives.append("let auto-fit place the weights")
    remedy_text = ", or ".join([" and ".join(remedies), *alternatives])
    return f"the run does not fit: {'; '.join(error_messages)}; {remedy_text} ({TROUBLESHOOTING})"


def _find_largest_component(plan: Plan, pool: str) -> str:
    return max(plan.components, key=lambda name: plan.components[name].usage.get(pool, 0))


def _suggest_higher_limits(constraints: PlacementConstraints, required_bytes: Mapping[str, int]) -> Iterator[str]:
    """Yield advice to raise --max-ram and --max-vram, if they are set below `required_bytes`."""
    if 0 < constraints.options.max_ram < required_bytes.get(RAM, 0):
        yield f"pass --max-ram {_format_gib_argument(required_bytes[RAM])}"
    gpus = constraints.machine.gpus
    limits = {gpu: limit for gpu in gpus if (limit := constraints.get_vram_limit(gpu))}
    raised_limits = {
        gpu: required_bytes[gpu.memory_pool]
        for gpu, limit in limits.items()
        if max(limit, 0) < required_bytes.get(gpu.memory_pool, 0)
    }
    if raised_limits:
        values = (
            (f"{gpu.name}=" if len(gpus) > 1 else "") + _format_gib_argument(limit)
            for gpu, limit in (limits | raised_limits).items()
        )
        yield f"pass --max-vram {','.join(values)}"
