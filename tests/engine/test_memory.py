"""End-to-end tests on a simulated GPU with limited memory."""

import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from dev.compare import compute_psnr
from sdcli.engine import generation_engine
from sdcli.networks.unet.model import UNet
from sdcli.planning.constraints import GPU_MARGIN
from sdcli.runtime.device_backends import MemoryReport
from tests import tiny
from tests.sim.gpu import Simulation
from tests.tiny import GIB

IDENTICAL = float("inf")
DEMO_FLAGS = ("-m", "demo", "-p", "a red circle on a blue background", "--steps", 3, "--dtype", "f32")


def run_simulated(sdcli, simulation, *arguments):
    with simulation:
        return sdcli.expect_success(*arguments, "-o", "a.png", "--json", machine=simulation.machine).json


def get_plan(sdcli, *arguments):
    return sdcli(*arguments, "--dry-run", "--json", machine=Simulation(GIB).machine).json


@pytest.fixture
def expected_image(sdcli):
    """The demo model's image, generated without a memory limit."""
    run_simulated(sdcli, Simulation(GIB), *DEMO_FLAGS)
    return Path("a.png").rename("expected.png")


@pytest.fixture
def add_pre_hook(monkeypatch):
    def patch_method(owner, name, hook):
        original, calls = getattr(owner, name), []

        def call_with_hook(*arguments):
            calls.append(None)
            hook(len(calls))
            return original(*arguments)

        monkeypatch.setattr(owner, name, call_with_hook)
        return calls

    return patch_method


@pytest.mark.parametrize("model", ["demo", "sdxl"])
def test_every_budget_from_the_minimum_is_respected(sdcli, request, model):
    flags = (
        *DEMO_FLAGS,
        "--steps",
        1,
        "-m",
        model if model == "demo" else request.getfixturevalue(model),
        "-W",
        256,
        "-H",
        192,
    )
    max_peak = run_simulated(sdcli, Simulation(GIB), *flags)["plan"]["peak_bytes"]["cuda0"]
    expected = Path("a.png").rename("expected.png")
    min_peak = get_plan(sdcli, *flags, "--max-vram", 1e-6)["peak_bytes"]["cuda0"]
    assert "does not fit" in sdcli.expect_failure(
        *flags, "--max-vram", (min_peak - 1) / GIB, machine=Simulation(GIB).machine
    )
    for index in range(8):
        budget, simulation = math.ceil(min_peak * (max_peak / min_peak) ** (index / 7)), Simulation(GIB)
        report = run_simulated(sdcli, simulation, *flags, "--max-vram", budget / GIB)
        assert report["peak_bytes"]["cuda0"] <= report["plan"]["peak_bytes"]["cuda0"] <= budget
        assert simulation.oom_count == 0
        if report["plan"]["components"]["vae"]["method"] != "tiles":
            assert compute_psnr(Path("a.png"), expected) > 50


def test_decode_over_budget_is_planned_in_exact_bands(sdcli, expected_image):
    unbanded_peak = get_plan(sdcli, *DEMO_FLAGS)["components"]["vae"]["peak_bytes"]["cuda0"]
    report = run_simulated(
        sdcli, Simulation(GIB), *DEMO_FLAGS, "--backend", "cuda0,te=cpu", "--max-vram", 0.8 * unbanded_peak / GIB
    )
    assert report["plan"]["components"]["vae"]["method"] == "bands" and report["warnings"] == []
    assert compute_psnr(Path("a.png"), expected_image) > 60


def test_decode_falls_back_to_bands_then_tiles_then_cpu(sdcli, expected_image, add_pre_hook):
    simulation = Simulation(GIB)
    steps = add_pre_hook(UNet, "__call__", lambda _: None)
    add_pre_hook(generation_engine.GenerationEngine, "_decode_latent", lambda _: simulation.gpus[0].set_memory_limit(0))
    report = run_simulated(sdcli, simulation, *DEMO_FLAGS)
    warnings = " ".join(report["warnings"])
    assert 0 < warnings.index("bands") < warnings.index("tiles") < warnings.index("with cpu")
    assert report["plan"]["components"]["vae"]["compute"] == "cpu" and len(steps) == 3
    assert compute_psnr(Path("a.png"), expected_image) > 60


def test_explicit_device_has_no_fallback_when_out_of_memory(sdcli, add_pre_hook):
    simulation = Simulation(GIB)
    add_pre_hook(generation_engine.GenerationEngine, "_decode_latent", lambda _: simulation.gpus[0].set_memory_limit(0))
    with simulation:
        assert "vae ran out of memory on cuda0" in sdcli.expect_failure(
            *DEMO_FLAGS, "--backend", "cuda0", machine=simulation.machine
        )


def test_out_of_memory_while_sampling_retries_only_the_failed_call(sdcli, expected_image, add_pre_hook):
    simulation = Simulation(GIB)

    def exhaust_free_memory(call):
        if call == 3:
            simulation.gpus[0].capacity = simulation.meter.live_bytes["cuda0"]

    calls = add_pre_hook(UNet, "__call__", exhaust_free_memory)
    report = run_simulated(sdcli, simulation, *DEMO_FLAGS)
    assert simulation.oom_count == 1 and len(calls) == 4
    assert report["plan"]["components"]["diffusion"]["params"] == "cpu"
    assert compute_psnr(Path("a.png"), expected_image) == IDENTICAL


def test_memory_allocated_after_planning_is_detected_before_loading(sdcli, expected_image):
    simulation = Simulation(GIB)
    simulation.gpus[0].capacity = get_plan(sdcli, *DEMO_FLAGS)["components"]["diffusion"]["peak_bytes"]["cuda0"] - 1
    diffusion = run_simulated(sdcli, simulation, *DEMO_FLAGS)["plan"]["components"]["diffusion"]
    assert simulation.oom_count == 0 and diffusion["params"] == "cpu"
    assert compute_psnr(Path("a.png"), expected_image) > 60


@pytest.mark.parametrize(
    "report",
    [MemoryReport(9 * GIB, 2 * GIB, 0), MemoryReport(2 * GIB, 2 * GIB, 2 * GIB - GPU_MARGIN)],
    ids=["free exceeds total", "stale"],
)
def test_inconsistent_memory_report_falls_back_to_cpu(sdcli, report):
    simulation = Simulation(GIB)
    simulation.gpus[0].report = report
    result = run_simulated(sdcli, simulation, *DEMO_FLAGS)
    assert result["peak_bytes"]["cuda0"] == 0 and "runs on the CPU" in result["warnings"][0]


def test_pinning_failure_leaves_remaining_weights_in_pageable_memory(sdcli, expected_image):
    simulation = Simulation(GIB)
    simulation.gpus[0].pinnable_count = 4
    assert run_simulated(sdcli, simulation, *DEMO_FLAGS, "--params-backend", "diffusion=cpu")["warnings"] == []
    assert [succeeded for kind, succeeded in simulation.gpus[0].events if kind == "pin"] == [True] * 4 + [False]
    assert compute_psnr(Path("a.png"), expected_image) == IDENTICAL


def test_memory_is_constant_across_steps_and_released_at_the_end(sdcli, add_pre_hook):
    simulation, live_bytes = Simulation(GIB), []
    add_pre_hook(UNet, "__call__", lambda _: live_bytes.append(simulation.meter.live_bytes["cuda0"]))
    run_simulated(sdcli, simulation, *DEMO_FLAGS, "--steps", 6, "--offload-to-cpu")
    assert len(set(live_bytes[1:])) == 1
    assert simulation.meter.live_bytes["cuda0"] == 0


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_split_distributes_weights_by_free_memory(sdcli, mode):
    report = run_simulated(
        sdcli, Simulation(GIB, 2 * GIB), *DEMO_FLAGS, "--backend", "cpu,diffusion=cuda0&cuda1", "--split-mode", mode
    )
    weights, peaks = report["plan"]["components"]["diffusion"]["bytes"], report["peak_bytes"]
    assert 0.5 * weights < peaks["cuda1"] <= report["plan"]["peak_bytes"]["cuda1"]
    assert 0.2 * weights < peaks["cuda0"] <= report["plan"]["peak_bytes"]["cuda0"]


def test_fallback_to_tiles_is_logged_and_recorded_in_metadata(sdcli, monkeypatch):
    load_decoder = generation_engine.LatentCodec.load_decoder

    def fail_unless_tiled(self, load, method):
        if not method.tiles:
            raise torch.OutOfMemoryError
        return load_decoder(self, load, method)

    monkeypatch.setattr(generation_engine.LatentCodec, "load_decoder", fail_unless_tiled)
    warnings = run_simulated(sdcli, Simulation(GIB), *DEMO_FLAGS)["warnings"]
    assert "changes the image" in warnings[-1]
    with Image.open("a.png") as image:
        assert "VAE tile size: 8x8" in image.text["parameters"]


@pytest.mark.parametrize("model", ["sd1", "sdxl"])
@pytest.mark.parametrize("prefetch", [(), ("--disable-prefetch",)], ids=["prefetch", "no prefetch"])
def test_cpu_streaming_from_disk_gives_identical_pixels(sdcli, request, model, prefetch):
    flags = ("-m", request.getfixturevalue(model), "--clip-skip", 2)
    assert (
        compute_psnr(sdcli.render_image(*flags, "--params-backend", "disk", *prefetch), sdcli.render_image(*flags))
        == IDENTICAL
    )


def test_file_truncated_while_streaming_is_an_error(sdcli, sd1, add_pre_hook):
    model = tiny.write_modified_copy(sd1, Path("model.safetensors"), lambda _: None)
    add_pre_hook(UNet, "__call__", lambda call: call == 2 and model.write_bytes(b""))
    assert "became shorter" in sdcli.expect_failure(*tiny.QUICK_ARGUMENTS, "-m", model, "--params-backend", "disk")


@pytest.mark.parametrize(("failing_count", "expected"), [(1, "cuda1"), (2, "cpu")])
def test_repeatedly_failing_gpu_falls_back_to_the_next_device(sdcli, failing_count, expected):
    simulation = Simulation(GIB, GIB)
    for gpu in simulation.gpus[:failing_count]:
        gpu.set_memory_limit(0)
    components = run_simulated(sdcli, simulation, *DEMO_FLAGS)["plan"]["components"]
    assert {component["compute"] for component in components.values()} == {expected}
