"""Property tests of the planner, over generated models, machines and flags."""

import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from dev import synth
from sdcli.checkpoints.formats import FORMATS
from sdcli.checkpoints.tensors import FusedTensor, TensorRef
from sdcli.families.stable_diffusion import spec as sd
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.planning import planner, report
from sdcli.planning.constraints import GPU_MARGIN, resolve_constraints
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Workload
from tests import tiny
from tests.tiny import GIB, build_request

DETERMINISTIC = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
    phases=[Phase.explicit, Phase.generate],  # shrinking takes minutes
)

memory_sizes = st.integers(-100, 400).map(lambda exponent: 2 ** (exponent / 100))  # log-uniform from 0.5 to 16 GiB
workloads = st.builds(
    Workload, st.sampled_from([32, 64, 160]), st.sampled_from([32, 128]), st.sampled_from([(77,), (154, 77)])
)


@st.composite
def draw_configs(draw):
    """Return the (role, config, file format name) of each part of a Stable Diffusion model."""
    base_channels, level_count = draw(st.sampled_from([64, 320, 640])), draw(st.integers(2, 3))
    channels = [base_channels << level for level in range(level_count)]
    depths = [draw(st.integers(0, 2)) for _ in range(level_count - 1)] + [1]
    clip_hidden_size, clip_layer_count = draw(st.sampled_from([768, 2048])), draw(st.sampled_from([2, 6]))
    configs = {
        sd.UNET: synth.make_unet_config(channels, depths, [8] * level_count, 768, blocks=1),
        sd.CLIP_L: ClipConfig(clip_hidden_size, clip_layer_count, 8, 4096, quick_gelu=True),
        draw(st.sampled_from([sd.VAE, sd.XL_VAE])): VaeConfig(4, (128, 256, 512, 512), 1, 32),
    }
    format_names = st.sampled_from(["F32", "F16", "BF16", "F8_E4M3"])
    return [(role, config, draw(format_names)) for role, config in configs.items()]


def build_parts(configs):
    """Return parts by role name, whose tensors have shapes but no data."""
    parts = {}
    for role, config, format_name in configs:
        file_format = FORMATS[format_name]
        tensors = {
            name: FusedTensor((TensorRef(Path(), 0, shape, file_format),))
            for name, shape in config.iter_tensor_shapes()
        }
        parts[role.name] = ModelPart(role, config, tensors, {}, None)
    return parts


@st.composite
def draw_placement_flags(draw, gpu_count):
    device_names = [*list_gpu_names(gpu_count), "cpu"]
    compute_prefix = draw(st.sampled_from(["", "diffusion=", "vae="]))
    compute_devices = draw(st.lists(st.sampled_from(device_names), min_size=1, unique=True))
    offload_prefix = draw(st.sampled_from(["", "diffusion="]))
    offload_device = draw(st.sampled_from([*device_names, "disk"]))
    candidates = [
        f"--backend {compute_prefix}{'&'.join(compute_devices)}",
        f"--params-backend {offload_prefix}{offload_device}",
        "--split-mode row",
        draw(st.sampled_from(["--auto-fit off", "--disable-prefetch", "--disable-segmented-compute", "--vae-tiling"])),
    ]
    selected = [flag for flag in candidates if draw(st.sampled_from([False, False, True]))]
    return " ".join(selected).split()


def list_gpu_names(gpu_count):
    return [f"cuda{index}" for index in range(gpu_count)]


def make_plan(parts, workload, flags, ram_gib, gpu_gibs):
    request = build_request(flags)
    constraints = resolve_constraints(request.placement, tiny.make_machine(ram_gib, gpu_gibs))
    return planner.make_plan(planner.ResourceRequirements("sd1", parts, workload), constraints, "auto", request.tiling)


def make_plan_with_free_memory(parts, workload, flags, free_gib):
    ram_gib, *gpu_gibs = free_gib.values()
    return make_plan(parts, workload, flags, ram_gib, gpu_gibs)


def apply_advice(message, flags, free_gib):
    """Return `flags` and `free_gib` after following the advice in the memory error `message`."""
    flags, free_gib = list(flags), dict(free_gib)
    for gib, pool in re.findall(r"free ([\d.]+) GiB of (\w+)", message):
        free_gib[pool] += float(gib) + 1e-8
    for flag, value in re.findall(r"pass (\S+) (\S+)", message):
        flags += [flag, value.rstrip(",")]
    return flags, free_gib


def assert_peaks_within_limits(plan, sizes_gib):
    """`sizes_gib` has the free memory of each pool, and the value of each limit flag that is set."""
    summary = report.serialize_plan(plan)
    for pool, peak_bytes in summary["peak_bytes"].items():
        free_bytes = sizes_gib[pool] * GIB - (0 if pool == "ram" else GPU_MARGIN)
        limit_bytes = sizes_gib.get("--max-ram" if pool == "ram" else "--max-vram", 99) * GIB + 1
        assert peak_bytes <= min(summary["budget_bytes"][pool], free_bytes, limit_bytes)


def count_rows_by_weight(layers):
    row_counts = Counter()
    for layer in layers:
        for entry in layer.entries:
            row_counts[entry.name] += entry.tensor.shape[0]
    return row_counts


def assert_shards_cover_weights(plan):
    for name, placement in plan.components.items():
        expected_rows = count_rows_by_weight(plan.requirements[name].get_layout(placement.dtype).layers)
        assert count_rows_by_weight(layer for shard in placement.shards for layer in shard.layers) == expected_rows
        for shard in placement.shards:
            assert all(segment.nbytes <= shard.slot_bytes for segment in shard.streamed)


@settings(DETERMINISTIC, max_examples=150)
@given(data=st.data(), workload=workloads, gpu_count=st.integers(0, 3))
def test_plan_respects_budgets_and_still_fits_with_more_memory(data, workload, gpu_count):
    parts, flags = build_parts(data.draw(draw_configs())), data.draw(draw_placement_flags(gpu_count))
    limit_flags = [flag for flag in ("--max-ram", "--max-vram") if data.draw(st.booleans(), label=flag)]
    gpu_names = list_gpu_names(gpu_count)
    sizes_gib = {name: data.draw(memory_sizes, label=name) for name in ("ram", *gpu_names, *limit_flags)}
    previous_plan_fits = False
    for _ in range(6):
        limit_arguments = [argument for flag in limit_flags for argument in (flag, str(sizes_gib[flag]))]
        gpu_gibs = [sizes_gib[name] for name in gpu_names]
        plan = make_plan(parts, workload, flags + limit_arguments, sizes_gib["ram"], gpu_gibs)
        if plan.fits:
            assert_peaks_within_limits(plan, sizes_gib)
            assert_shards_cover_weights(plan)
        else:
            assert not previous_plan_fits
            assert "does not fit" in report.format_memory_error(plan)
        previous_plan_fits = plan.fits
        sizes_gib[data.draw(st.sampled_from(list(sizes_gib)))] *= data.draw(st.sampled_from([1.02, 1.3, 3]))


@settings(DETERMINISTIC, max_examples=60)
@given(data=st.data(), gpu_count=st.integers(0, 2), max_ram=memory_sizes, max_vram_percent=st.integers(-100, 100))
def test_plan_fits_after_applying_memory_error_advice(data, gpu_count, max_ram, max_vram_percent):
    parts, workload = build_parts(data.draw(draw_configs())), Workload(128, 128, (77, 77))
    free_gib = {pool: data.draw(memory_sizes, label=pool) / 4 for pool in ("RAM", *list_gpu_names(gpu_count))}
    limit_arguments = ["--max-ram", str(max_ram / 4), "--max-vram", str(max_vram_percent / 100)]
    flags = data.draw(draw_placement_flags(gpu_count)) + limit_arguments
    plan = make_plan_with_free_memory(parts, workload, flags, free_gib)
    if not plan.fits:
        message = report.format_memory_error(plan)
        new_plan = make_plan_with_free_memory(parts, workload, *apply_advice(message, flags, free_gib))
        if not new_plan.fits and max_vram_percent < 0 and "pass --max-vram" in message:
            # Exclude only the known failure of the next test.
            assume(not any("runs on the CPU" in warning for warning in report.iter_plan_warnings(plan)))
        assert new_plan.fits, message


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the suggested positive --max-vram ignores the components whose CPU fallback it disables",
)
def test_advice_for_negative_max_vram_covers_components_on_the_cpu():
    parts = build_parts(
        [
            (sd.UNET, synth.make_unet_config([64, 128], [0, 1], [8, 8], 768, blocks=1), "F32"),
            (sd.VAE, VaeConfig(4, (128, 256, 512, 512), 1, 32), "F32"),
        ]
    )
    workload = Workload(128, 128, (77, 77))
    flags, free_gib = ["--backend", "vae=cuda0", "--max-vram", "-0.01"], {"RAM": 8, "cuda0": 0.25}
    message = report.format_memory_error(make_plan_with_free_memory(parts, workload, flags, free_gib))
    assert make_plan_with_free_memory(parts, workload, *apply_advice(message, flags, free_gib)).fits, message


@settings(DETERMINISTIC, max_examples=20)
@given(data=st.data(), flags=draw_placement_flags(gpu_count=2))
def test_repeated_replanning_after_oom_terminates(data, flags):
    initial_plan = make_plan(build_parts(data.draw(draw_configs())), Workload(64, 64, (77, 77)), flags, 256, [24, 24])
    for name in initial_plan.components:
        plan, retry_count = initial_plan, 0
        while plan:
            assert plan.fits and retry_count < 30
            exhausted_pools = [pool for pool in plan.components[name].usage if pool != "ram"] or ["ram"]
            plan = planner.replan_after_oom(plan, name, exhausted_pools)
            retry_count += 1
