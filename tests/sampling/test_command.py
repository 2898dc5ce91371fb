"""The sampling flags through the CLI: their effect on the image, and their replay from its metadata."""

import json
from pathlib import Path

import pytest
from PIL import Image

from dev import contact_sheet, shapes
from dev.compare import compute_psnr
from sdcli.options.flag import list_group_flags
from sdcli.options.sampling import SamplingOptions
from sdcli.pipelines.base import Denoiser

IDENTICAL_PSNR = float("inf")
FLOW_FLAGS = "--steps 6 --cfg-scale 2 --model-args text_length=16"
SKIP_LAYER_FLAGS = f"{FLOW_FLAGS} --slg-scale 2 --skip-layers [1] --skip-layer-end 0.6"
# The model, the baseline flags, and the added flags.
FLAG_CHANGES = [
    ("sdxl", "", "--timestep-shift 250"),
    ("sd1", "", "--steps 3"),
    ("sd1", "", "--cfg-scale 2.5"),
    ("sd1", "", "--eta 0.25"),
    ("sd1", "", "--sampler-rng cpu"),
    ("sd1", "--steps 3", "--sampling-method euler_a_cfg_pp"),
    ("sd1", "--steps 3", "--sampling-method dpm++2m_sde_bt"),
    ("sd1", "--steps 3", "--scheduler kl_optimal"),
    ("sd1", "", "--sigmas [14.6,3.00001 --sigmas 0]"),
    ("sd1", "--steps 3", "--extra-sample-args apg_eta=0;guidance_schedule=2x1+5x2 --extra-sample-args apg_momentum=-1"),
    ("sd1", "-i in.png --steps 4", "--extra-sample-args strength_as_noise_level=1"),
    ("flux1-kontext", f"{FLOW_FLAGS} -r in.png --disable-auto-resize-ref-image", "--img-cfg-scale 1.5"),
    ("flux1-kontext", FLOW_FLAGS, "--guidance 8"),
    ("flux1-kontext", FLOW_FLAGS, "--flow-shift 0"),
    ("flux1-kontext", SKIP_LAYER_FLAGS, "--slg-scale 0.5"),
    ("flux1-kontext", SKIP_LAYER_FLAGS, "--skip-layers [0,2]"),
    ("flux1-kontext", SKIP_LAYER_FLAGS, "--skip-layer-start 0.3"),
    ("flux1-kontext", SKIP_LAYER_FLAGS, "--skip-layer-end 1"),
]


def test_flag_changes_cover_every_sampling_flag():
    assert {flag.name for _, flag, _ in list_group_flags(SamplingOptions)} <= {
        change.split()[0] for *_, change in FLAG_CHANGES
    }


@pytest.mark.parametrize(("name", "flags", "change"), FLAG_CHANGES, ids=[change for *_, change in FLAG_CHANGES])
def test_flag_changes_the_image_and_is_replayed(sdcli, request, flow, name, flags, change):
    model = ("-m", request.getfixturevalue(name) if name.startswith("sd") else flow(name)[1])
    Image.radial_gradient("L").resize((64, 64)).save("in.png")
    before, after = (sdcli.render_image(*model, *flags.split(), *extra_flags) for extra_flags in ((), change.split()))
    stderr = sdcli.expect_success("--from-image", after, *model, "-o", "again.png").err
    assert compute_psnr(after, before) < compute_psnr(after, "again.png") == IDENTICAL_PSNR
    assert "cannot be applied" not in stderr


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--mask in.png",
        "--hires",
        "--hires --hires-upscaler Lanczos",
        "--sigmas 3,1,0.5",
        "--extra-sample-args strength_as_noise_level=1",
    ],
)
def test_zero_strength_runs_no_step(sdcli, sd1, monkeypatch, flags):
    Image.radial_gradient("L").resize((64, 64)).save("in.png")
    monkeypatch.delattr(Denoiser, "predict")
    arguments = ("-m", sd1, "-i", "in.png", "--strength", 0, *flags.split())
    first, second = (sdcli.render_image(*arguments, "-p", prompt) for prompt in ("a cat", "a red kite"))
    sdcli.expect_success("--from-image", first, "-m", sd1, "-o", "again.png")
    assert compute_psnr(first, second) == compute_psnr(first, "again.png") == IDENTICAL_PSNR


def test_zero_strength_is_the_limit_of_a_small_sigma(sdcli, sd1):
    Image.radial_gradient("L").resize((64, 64)).save("in.png")
    arguments = ("-m", sd1, "-i", "in.png", "--strength")
    assert (
        compute_psnr(sdcli.render_image(*arguments, 0), sdcli.render_image(*arguments, 1, "--sigmas", "0.000001,0"))
        > 60
    )


@pytest.mark.parametrize("heading", contact_sheet.list_jobs_by_section())
def test_contact_sheet_images_match_the_prompt(sdcli, heading):
    jobs = contact_sheet.list_jobs_by_section()[heading]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs.values())))
    sdcli.expect_success("-m", "demo", "-p", contact_sheet.SCENE.prompt, "--jobs", "jobs.jsonl", "-o", "%03d.png")
    named_paths = zip(jobs, sorted(Path().glob("*.png")), strict=True)
    assert [name for name, path in named_paths if shapes.classify_image(Image.open(path)) != contact_sheet.SCENE] == []
