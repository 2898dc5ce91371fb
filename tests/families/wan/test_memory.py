"""Placements, and plans for the published sizes."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dev.wan import UMT5, VAE21, get_original_shapes
from tests.families.wan.common import compute_rms_error, make_noise_image
from tests.families.wan.published import LARGE
from tests.sim.gpu import Simulation
from tests.tiny import GIB, write_sparse

INPUTS = {"i2v-a14b": "-i a.png", "flf2v": "-i a.png --end-img a.png", "ti2v": "-i a.png", "vace": "-i a.png"}


@pytest.fixture(params=INPUTS)
def flags(request, wan):
    make_noise_image(1, "a.png")
    return "-m", wan(request.param)[1], *INPUTS[request.param].split(), "--video-frames", 5


def test_streamed_equals_resident(video, flags):
    resident = video(*flags)
    assert np.array_equal(video(*flags, "--params-backend", "disk"), resident)
    with Simulation(GIB, GIB) as simulation:
        placement = ("--backend", "cuda0&cuda1", "--offload-to-cpu", "--dtype", "f32")
        assert np.abs(video(*flags, *placement, machine=simulation.machine) - resident).max() <= 1


def test_bf16_gpu_run_stays_within_its_planned_peak(video, flags):
    exact = video(*flags)
    with Simulation(GIB) as simulation:
        assert (
            compute_rms_error(video(*flags, "--backend", "cuda0", machine=simulation.machine), exact) < exact.std() / 10
        )
    report = video.outcome.json
    assert report["plan"]["components"]["diffusion"]["dtype"] == "bf16" and report["warnings"] == []
    assert 0 < report["peak_bytes"]["cuda0"] <= report["plan"]["peak_bytes"]["cuda0"]


def test_tiled_vae_approximates_untiled_vae(wan, video):
    make_noise_image(1, "a.png")
    flags = ("-m", wan("i2v")[1], "-i", "a.png", "-W", 256, "--video-frames", 5, "--steps", 1)
    untiled, tiled = video(*flags), video(*flags, "--vae-tiling", "--vae-tile-size", 24)
    assert video.outcome.json["plan"]["components"]["vae"]["method"] == "tiles"
    assert 0 < compute_rms_error(tiled, untiled) < untiled.std() / 3


@pytest.fixture
def a14b():
    """Sparse files, in which every weight is 0."""

    def write_model(num_layers=None):
        denoiser, text_encoder = (
            replace(config, num_layers=num_layers or config.num_layers) for config in (LARGE, UMT5)
        )
        configs = {"--diffusion-model": denoiser, "--high-noise-diffusion-model": denoiser, "--t5xxl": text_encoder}
        files = {
            flag: write_sparse(f"{flag[2:]}.safetensors", get_original_shapes(config))
            for flag, config in (configs | {"--vae": VAE21}).items()
        }
        return (
            "-M",
            "vid_gen",
            "-p",
            "a cat",
            "-o",
            "a.webp",
            *(argument for pair in files.items() for argument in pair),
        )

    yield write_model
    for path in Path().glob("*.safetensors"):
        path.unlink()


def test_a14b_fits_a_16_gib_gpu(sdcli, a14b):
    flags = (*a14b(), "-W", 832, "-H", 480, "--video-frames", 81, "--assume-memory", "cuda0=16,ram=32")
    plan = sdcli.expect_success(*flags, "--dry-run", "--json").json
    assert plan["peak_bytes"]["cuda0"] <= 16 * GIB and plan["peak_bytes"]["ram"] <= 32 * GIB
    for name in ("diffusion", "high_noise", "vae"):
        assert plan["components"][name]["compute"] == "cuda0" and plan["components"][name]["method"] != "tiles"
    rejected = sdcli(*flags, "--video-frames", 4001, "-W", 1920, "-H", 1088, "--dry-run")
    assert rejected.status == 1 and re.search(r"needs [\d.]+ GiB.*lower --video-frames", rejected.err)


@pytest.mark.full_size
def test_full_hidden_size_runs_in_less_than_half_the_weight_memory(a14b):
    max_ram_gib = 2
    flags = (*a14b(2), "-W", 128, "-H", 128, "--video-frames", 9, "--steps", 1, "--high-noise-steps", 1)
    command = [
        sys.executable,
        "-m",
        "sdcli",
        *map(str, (*flags, "--backend", "cpu", "--max-ram", max_ram_gib, "--json")),
    ]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    peak, planned = report["peak_bytes"]["ram"], report["plan"]["peak_bytes"]["ram"]
    weights = sum(component["bytes"] for component in report["plan"]["components"].values())
    print(f"{weights >> 20} MiB of weights, {planned >> 20} planned, {peak >> 20} measured, {report['seconds']}")
    assert peak <= planned <= max_ram_gib * GIB < weights / 2
