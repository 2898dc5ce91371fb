"""Every placement of the networks produces the same image, within the planned peak memory."""

from itertools import product
from pathlib import Path

import pytest

from dev.compare import compute_psnr
from sdcli.planning import planner
from tests import tiny
from tests.sim.gpu import Simulation
from tests.tiny import GIB

CONTROL_IMAGE, SHORT_TEXT = ("--control-image", "hint.png"), ("--model-args", "text_length=16", "--cfg-scale", 2)
IP_ADAPTER = ("--ip-adapter", "sdxl-ip.bin", "--clip_vision", "image-encoder", "--ip-adapter-image", "in.png")
COMMANDS = {
    "unet": (
        "-m",
        "sdxl",
        "--control-net",
        "sdxl-net",
        *CONTROL_IMAGE,
        *IP_ADAPTER,
        "--preview",
        "tae",
        "--taesd",
        "taesdxl",
    ),
    "flux": ("-m", "flux", *SHORT_TEXT, "--control-net", "union-net", "--control-mode", 1, *CONTROL_IMAGE),
    "hires": ("-m", "inpaint", "-i", "in.png", "--mask", "mask.png", "--circular", "--preview", "vae", "--hires"),
}
COMMANDS["hires"] += ("--hires-upscaler", "x2", "--upscale-model", "x4.safetensors")
PLACEMENTS = {
    "resident": (),
    "streamed": ("--params-backend", "cpu"),
    "split": ("--backend", "cuda0&cuda1"),
    "rows": ("--backend", "cuda0&cuda1", "--split-mode", "row"),
    "control on the CPU": ("--control-net-cpu",),
    "control streamed on a second GPU": ("--backend", "cuda0,controlnet=cuda1", "--params-backend", "controlnet=disk"),
}


def build_arguments(model_zoo, name):
    model_zoo.get_network("x2.pth")
    return model_zoo(
        *tiny.QUICK_ARGUMENTS,
        "--steps",
        1,
        *COMMANDS[name],
        "--hires-upscalers-dir",
        model_zoo.directory,
        "--dtype",
        "f32",
    )


def run_on_simulated_gpus(sdcli, expected, *arguments):
    """Check the image against `expected` and the peak memory against the plan, and return the plan's components."""
    with Simulation(GIB, GIB) as simulation:
        report = sdcli.expect_success(*arguments, "-o", "a.png", "--json", machine=simulation.machine).json
    for gpu in simulation.gpus:
        assert gpu.get_peak_bytes() <= report["plan"]["peak_bytes"].get(gpu.name, 0)
    assert simulation.oom_count == 0 and compute_psnr(Path("a.png"), expected) > 45
    return report["plan"]["components"]


@pytest.mark.parametrize(
    ("name", "placement"),
    [*product(("unet", "flux"), PLACEMENTS), ("hires", "streamed")],
)
def test_gpu_placement_matches_cpu_image(sdcli, model_zoo, name, placement):
    flags = build_arguments(model_zoo, name)
    components = run_on_simulated_gpus(sdcli, sdcli.render_image(*flags), *flags, *PLACEMENTS[placement])
    if "control" in placement:
        assert components["controlnet"]["compute"] != components["diffusion"]["compute"]


@pytest.mark.parametrize("name", ["unet", "flux"])
def test_minimum_budget_runs_guidance_branches_sequentially(sdcli, model_zoo, monkeypatch, name):
    """The strategy is forced: sequential branches save too little on small networks for the planner to select it."""
    flags = *build_arguments(model_zoo, name), "-W", 128, "--backend", "cpu,diffusion=cuda0"
    expected, iter_strategies = sdcli.render_image(*flags, "--backend", "cpu,diffusion=cpu"), planner.iter_strategies
    monkeypatch.setattr(
        planner, "iter_strategies", lambda *arguments: list(iter_strategies(*arguments))[arguments[0] == "diffusion" :]
    )
    plan = sdcli(*flags, "--max-vram", 1e-6, "--dry-run", "--json", machine=Simulation(GIB).machine).json
    components = run_on_simulated_gpus(sdcli, expected, *flags, "--max-vram", (plan["peak_bytes"]["cuda0"] + 999) / GIB)
    assert "one guidance branch at a time" in components["diffusion"]["reason"]


def test_upscale_mode_on_gpu_matches_cpu_and_respects_budget(sdcli, model_zoo):
    flags = model_zoo("-M", "upscale", "-i", "in.png", "--upscale-model", "x4.safetensors", "--upscale-tile-size", 24)
    sdcli.expect_success(*flags, "-o", "cpu.png")
    assert run_on_simulated_gpus(sdcli, Path("cpu.png"), *flags, "--offload-to-cpu", "--dtype", "f32").keys() == {
        "upscaler"
    }
    message = sdcli.expect_failure(*flags, "--max-vram", 1e-6, machine=Simulation(GIB).machine)
    assert "--upscale-tile-size" in message and "-W" not in message
