"""An interrupted or killed batch loses at most the image in progress and a minute of finished sampling."""

import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from dev import synth
from dev.compare import compute_psnr
from sdcli.engine import executor, rounds
from sdcli.engine.denoising import DenoisingLoop
from sdcli.engine.executor import Stage
from sdcli.engine.latent_codec import LatentCodec
from sdcli.generation import workload
from sdcli.networks.esrgan.config import EsrganConfig
from tests import tiny
from tests.families.wan.common import VIDEO_ARGUMENTS
from tests.families.wan.conftest import wan  # noqa: F401
from tests.faults.process import run_with_faults, send_signals

DENOISE_FUNCTION = "sdcli.engine.denoising.DenoisingLoop.denoise_latent"
MAX_LOST_SECONDS = 60


@pytest.mark.skipif(sys.platform == "win32", reason="these signals are POSIX's")
@pytest.mark.parametrize("placement", [(), ("--params-backend", "disk")], ids=["resident", "streamed"])
@pytest.mark.parametrize("source", [("-b", 100), ("--jobs", "../jobs.txt")], ids=["batch", "jobs"])
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_during_image_91_of_100_keeps_90(sdcli, sd1, signal_name, source, placement):
    Path("../jobs.txt").write_text("".join(f"cat {index}\n" for index in range(100)))
    signal_number = getattr(signal, signal_name)
    command = ("-m", sd1, "-W", 64, "-H", 64, "--steps", 1, "--cfg-scale", 1, *source, *placement, "-o", "%03d.png")
    status, _, _ = run_with_faults(command, (DENOISE_FUNCTION, 91, partial(send_signals, signal_number)))
    assert status == (-signal_number if signal_name == "SIGKILL" else 128 + signal_number)
    assert sorted(path.name for path in Path().iterdir()) == [f"{index:03}.png" for index in range(90)]
    assert "10/10 images saved, 90 already there" in sdcli.expect_success(*command, "--resume").out


class SimulatedTime:
    """A clock on which only loading and sampling take time. It records the most unsaved sampling at any moment."""

    def __init__(self, monkeypatch, load_seconds, sampler_seconds, runs_per_image):
        self.now, self.run_count, self.max_unsaved_seconds, self.loaded_names = 0, 0, 0, []
        for module in (rounds, executor):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))
        load, sample = Stage._load_network, DenoisingLoop.denoise_latent

        def load_slowly(stage):
            self.now += load_seconds
            self.loaded_names.append(stage.name)
            return load(stage)

        def sample_slowly(*arguments):
            result = sample(*arguments)
            self.now, self.run_count = self.now + sampler_seconds, self.run_count + 1
            saved_count = len(list(Path("out").glob("*")))
            unsaved_runs = self.run_count - runs_per_image * (saved_count + 1)  # one image is in progress
            self.max_unsaved_seconds = max(self.max_unsaved_seconds, unsaved_runs * sampler_seconds)
            return result

        monkeypatch.setattr(Stage, "_load_network", load_slowly)
        monkeypatch.setattr(DenoisingLoop, "denoise_latent", sample_slowly)


@pytest.fixture
def separate_stages(monkeypatch):
    """As under a budget that fits the denoiser and the VAE only one at a time."""
    monkeypatch.setattr(workload, "enable_interleaving", lambda plan: plan)


@pytest.mark.usefixtures("separate_stages")
@pytest.mark.parametrize(
    ("flags", "runs_per_image"),
    [("", 1), ("--hires --hires-scale 1 --hires-upscaler Lanczos", 2), ("--upscale-model ../x4.safetensors", 1)],
)
@pytest.mark.parametrize("sampler_seconds", [7, 100])
def test_rounds_bound_unsaved_sampling_and_change_no_pixel(
    sdcli, sd1, monkeypatch, flags, runs_per_image, sampler_seconds
):
    save_file(synth.make_random_weights(EsrganConfig(1, 8, 4)), "../x4.safetensors")
    command = ("-m", sd1, *tiny.QUICK_ARGUMENTS, *flags.split())
    sdcli.expect_success(*command, "-s", 42 + 11, "-o", "single.png")
    clock = SimulatedTime(monkeypatch, 30, sampler_seconds, runs_per_image)
    sdcli.expect_success(*command, "-b", 12, "-o", "out/%d.png")
    assert clock.max_unsaved_seconds <= MAX_LOST_SECONDS
    assert (clock.loaded_names.count("diffusion") < 12) == (sampler_seconds < MAX_LOST_SECONDS)
    assert clock.loaded_names.count("te") == 1
    assert compute_psnr(Path("out/11.png"), Path("single.png")) == float("inf")


def test_rounds_cover_both_experts_of_a_video_model(sdcli, wan, monkeypatch):  # noqa: F811
    clock = SimulatedTime(monkeypatch, 30, 10, runs_per_image=2)
    command = (*VIDEO_ARGUMENTS, "-m", wan("t2v-a14b")[1], "--video-frames", 1, "--high-noise-steps", 1, "--steps", 1)
    sdcli.expect_success(*command, "-b", 9, "-o", "out/%d.png")
    assert clock.run_count == 18 and clock.max_unsaved_seconds <= MAX_LOST_SECONDS
    assert clock.loaded_names.count("high_noise") == 3


@pytest.mark.usefixtures("separate_stages")
def test_rounds_are_short_where_reloading_is_cheap(sdcli, sd1, monkeypatch):
    clock = SimulatedTime(monkeypatch, 0.01, 1, runs_per_image=1)
    sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-b", 4, "-o", "out/%d.png")
    assert clock.max_unsaved_seconds == 0


def test_out_of_memory_beside_the_denoiser_unloads_it_instead_of_degrading_the_decode(sdcli, sd1, monkeypatch):
    load_decoder, failures = LatentCodec.load_decoder, [MemoryError()]

    def load_decoder_or_fail(*arguments):
        if failures:
            raise failures.pop()
        return load_decoder(*arguments)

    monkeypatch.setattr(LatentCodec, "load_decoder", load_decoder_or_fail)
    report = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-b", 3, "-o", "%d.png", "--json").json
    assert report["plan"]["components"]["vae"]["method"] == "whole" and report["warnings"] == []
    assert compute_psnr(Path("0.png"), sdcli.render_image("-m", sd1)) == float("inf")
