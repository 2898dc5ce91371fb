"""Engine and planner behavior for a model with a prefix cache and no VAE."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dev.compare import compute_psnr, load_pixels
from tests import tiny
from tests.families.sensenova.test_images import FLAGS, assert_equal_after_rounding, render_reference


def test_img2img_matches_diffsynth_and_mask_limits_the_change(sdcli, pipeline, model_directory, monkeypatch):
    Image.radial_gradient("L").resize((160, 96)).save("in.png")
    image = torch.tensor(load_pixels(Path("in.png"))).float().permute(2, 0, 1) / 127.5 - 1
    generate_noise = pipeline.generate_noise
    set_timesteps = pipeline.scheduler.set_timesteps

    def skip_first_timestep(*arguments, **options):
        set_timesteps(*arguments, **options)
        pipeline.scheduler.sigmas = pipeline.scheduler.sigmas[1:]
        pipeline.scheduler.timesteps = pipeline.scheduler.timesteps[1:]

    sigma, deviation = 6 / 7, (15 / 64) ** 0.5
    monkeypatch.setattr(pipeline.scheduler, "set_timesteps", skip_first_timestep)
    monkeypatch.setattr(
        pipeline,
        "generate_noise",
        lambda *args, **kwargs: sigma * generate_noise(*args, **kwargs) + (1 - sigma) * image / deviation,
    )
    flags = ("-m", model_directory, *FLAGS, "-i", "in.png", "--strength", 0.5)
    assert_equal_after_rounding(render_reference(pipeline), sdcli.render_image(*flags))

    mask = Image.new("L", (160, 96))
    mask.paste(255, (0, 0, 50, 96))
    mask.save("mask.png")
    difference = np.abs(load_pixels(sdcli.render_image(*flags, "--mask", "mask.png")) - load_pixels(Path("in.png")))
    assert difference[:, 50:].max() == 0 and difference[:, :50].mean() > 10


def test_schedules_count_tokens_of_16_pixels(sdcli, model_directory):
    """At 256 tokens, the logarithm of FLUX's shift is 0.5."""
    flags = ("-m", model_directory, "-W", 256, "-H", 256)
    flux_image = sdcli.render_image(*flags, "--scheduler", "flux")
    assert compute_psnr(flux_image, sdcli.render_image(*flags, "--flow-shift", np.exp(0.5))) > 70


def test_planned_workspace_grows_with_the_prompt_length(sdcli, model_directory):
    def get_workspace_bytes(digit_count):
        plan = sdcli.expect_success(
            "-m", model_directory, *tiny.QUICK_ARGUMENTS, "-n", "1" * digit_count, "--dry-run", "--json"
        ).json
        return plan["components"]["te"]["workspace_bytes"]

    assert get_workspace_bytes(1) < get_workspace_bytes(2) < get_workspace_bytes(3)
    assert "12288 fit" in sdcli.expect_failure("-m", model_directory, "-p", "1" * 12288, "--dry-run")


def test_a_long_prompt_fails_only_its_own_job(sdcli, model_directory):
    Path("jobs.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in ("1" * 12288, "a cat")))
    outcome = sdcli("-m", model_directory, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.jsonl", "-o", "job%d.png")
    assert outcome.status and "12288 fit" in outcome.err and len(list(Path().glob("job*.png"))) == 1


def test_flags_of_other_families_are_rejected(sdcli, model_directory):
    assert "has no VAE" in sdcli.expect_failure("-m", model_directory, "--vae-tiling")
    assert "is not supported by" in sdcli.expect_failure("-m", "demo", "--prediction", "sensenova_u1_flow")
    sdcli.render_image("-m", model_directory, "--prediction", "sensenova_u1_flow")
