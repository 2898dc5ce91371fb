"""Tests of previews, `--from-image`, jobs, `-M inspect` and error messages for image inputs."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dev.compare import compute_psnr, load_pixels
from sdcli.engine import previews as previews_module
from sdcli.engine.latent_codec import LatentCodec
from sdcli.planning import planner
from tests import tiny

IDENTICAL_PSNR = float("inf")
CONTROL_IMAGE, INPAINTING = ("--control-image", "hint.png"), ("-i", "in.png", "--mask", "mask.png", "--strength", 0.6)
IP_ADAPTER = ("--ip-adapter", "sd1-ip.bin", "--clip_vision", "image-encoder", "--ip-adapter-image", "in.png")
SHORT_TEXT = ("--model-args", "text_length=16")


@pytest.fixture
def previews(monkeypatch):
    copied_paths, write = [], previews_module.write_atomically

    def write_and_copy(path, *arguments, **options):
        write(path, *arguments, **options)
        copied_paths.append(shutil.copy(path, Path(f"preview_copy{len(copied_paths)}.png")))

    monkeypatch.setattr(previews_module, "write_atomically", write_and_copy)
    return copied_paths


def test_previews_converge_to_the_output_without_changing_it(sdcli, model_zoo, previews):
    flags = model_zoo("-m", "sd1", "--steps", 5, "--preview-interval", 2)
    baseline = sdcli.render_image(*flags)
    assert compute_psnr(sdcli.render_image(*flags, "--preview", "vae"), baseline) == IDENTICAL_PSNR
    assert len(previews) == 3 and compute_psnr(previews[-1], baseline) > 55 > compute_psnr(previews[0], baseline)
    tiny_vae = model_zoo("--taesd", "taesd")
    assert (
        compute_psnr(sdcli.render_image(*flags, *tiny_vae, "--taesd-preview-only", "--preview", "tae"), baseline)
        == IDENTICAL_PSNR
    )
    assert compute_psnr(previews[-1], sdcli.render_image(*flags, *tiny_vae)) > 55
    sdcli.render_image(*flags, "--preview", "proj")
    sdcli.render_image(*flags, "--preview", "proj", "--preview-noisy", "--hires")
    assert [len(load_pixels(path)) for path in previews[6:]] == [8] * 6 + [16] * 3
    assert compute_psnr(previews[6], previews[9]) < 40


@pytest.mark.parametrize(
    "flags",
    [
        ("-m", "sd1", *INPAINTING, "-W", 100, "--circularx", "--taesd", "taesd", "-s", 8, "--encoding-seed", 3),
        ("-m", "sd1", *IP_ADAPTER, "--ip-adapter-strength", 2, "--control-net", "sd1-net", *CONTROL_IMAGE, "--canny"),
        ("-m", "inpaint", *INPAINTING, "--hires", "--hires-upscaler", "x2", "--hires-denoising-strength", 0.4),
        ("-m", "sd1", "--hires", "--hires-sigmas", "3,1,0", "--upscale-model", "x2.pth", "--upscale-repeats", 2),
        ("-m", "pix2pix", "-r", "in.png", "--img-cfg-scale", 2, "--hires", "--hires-width", 100),
        (
            "-m",
            "flux",
            *SHORT_TEXT,
            "--control-net",
            "union-net",
            "--control-mode",
            0,
            *CONTROL_IMAGE,
            "--control-strength",
            2,
        ),
    ],
    ids=["mask", "ip-adapter-controlnet", "hires", "upscaled", "pix2pix", "union"],
)
def test_from_image_reproduces_identical_file(sdcli, model_zoo, flags):
    model_zoo("x2.pth")
    first = sdcli.render_image(*model_zoo(*flags), "--hires-upscalers-dir", model_zoo.directory)
    for path in model_zoo.directory.iterdir():
        Path(path.name).symlink_to(path)
    assert "cannot be applied" not in sdcli.expect_success("--from-image", first, "-o", "again.png").err
    assert Path("again.png").read_bytes() == first.read_bytes()


def test_jobs_equal_separate_commands(sdcli, model_zoo):
    common_flags = model_zoo(
        *tiny.QUICK_ARGUMENTS, "-m", "sd1", "--control-net", "sd1-net", *CONTROL_IMAGE, "--hires-upscaler", "Lanczos"
    )
    lines = [{"hires": True}, {"init-img": "in.png", "mask": "mask.png"}, {"control-image": "in.png", "canny": True}]
    lines += [{"hires": True, "hires-scale": 128}, {"mask": "mask.png"}]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    batch = *common_flags, "--jobs", "jobs.jsonl", "-o", "%d.png", "--max-ram", 1.5
    assert "2 of 5 jobs failed (line 4, 5)" in sdcli(*batch).err
    for index, job_flags in enumerate([["--hires"], INPAINTING[:4], ["--control-image", "in.png", "--canny"]]):
        assert compute_psnr(Path(f"{index}.png"), sdcli.render_image(*common_flags, *job_flags)) == IDENTICAL_PSNR
    assert "3 already there" in sdcli(*batch, "--resume").out


def test_job_too_large_to_upscale_does_not_fail_other_jobs(sdcli, model_zoo):
    Path("jobs.jsonl").write_text('{"width": 4096}\n{}')
    flags = model_zoo(
        *tiny.QUICK_ARGUMENTS, "-m", "sd1", "--upscale-model", "x4.safetensors", "--jobs", "jobs.jsonl", "-o", "%d.png"
    )
    assert "line 1: --upscale-model would give 16384x256" in sdcli(*flags).err
    assert load_pixels(Path("1.png")).shape == (256, 256, 3)


def test_hires_stretches_control_image_to_the_new_aspect_ratio(sdcli, model_zoo, inputs):
    """Cropping to the new aspect ratio would discard the top of the control image."""
    flags = model_zoo("-m", "sd1", "--control-net", "sd1-net", "--hires", "--hires-width", 128, "--hires-height", 64)
    flags += ["--hires-denoising-strength", 1, "--sigmas", "0.001,0"]
    control_image = inputs[0].resize((64, 64))
    control_image.save("a.png")
    control_image.paste("white", (0, 0, 64, 14))
    control_image.save("b.png")
    assert compute_psnr(*(sdcli.render_image(*flags, "--control-image", name) for name in ("a.png", "b.png"))) < 50


@pytest.mark.parametrize("name", ["flux2-klein", "sd3", "z-image-turbo", "qwen-image"])
def test_transformers_support_mask_hires_and_circular(sdcli, flow, name):
    flags = (
        "-m",
        flow(name)[1],
        *SHORT_TEXT,
        "--steps",
        1,
        *INPAINTING,
        "--hires",
        "--hires-scale",
        1.5,
        "--preview",
        "proj",
    )
    baseline, circular = sdcli.render_image(*flags), sdcli.render_image(*flags, "--circular")
    assert load_pixels(baseline).shape == (96, 96, 3) and compute_psnr(baseline, circular) < 45


def test_controlnet_combines_with_reference_image(sdcli, model_zoo):
    flags = model_zoo("-m", "flux", *SHORT_TEXT, "-r", "in.png", "--disable-auto-resize-ref-image")
    baseline, control = sdcli.render_image(*flags), model_zoo("--control-net", "flux-net", *CONTROL_IMAGE)
    assert compute_psnr(sdcli.render_image(*flags, *control, "--control-strength", 0), baseline) > 60
    assert compute_psnr(sdcli.render_image(*flags, *control), baseline) < 45


@pytest.mark.parametrize("vae_method", ["whole", "bands", "tiles"])
@pytest.mark.parametrize(("flag", "axis"), [("--circularx", 1), ("--circulary", 0)])
def test_circular_vae_output_has_no_seam(sdcli, model_zoo, inputs, monkeypatch, vae_method, flag, axis):
    """Rolling the input rolls the output. The denoiser's contribution is negligible at this sigma."""
    iter_strategies, used_strategies, load_network = planner.iter_strategies, [], LatentCodec._load_network
    monkeypatch.setattr(
        LatentCodec,
        "_load_network",
        lambda *arguments, **extra: used_strategies.append(arguments[2]) or load_network(*arguments, **extra),
    )
    if vae_method == "bands":
        monkeypatch.setattr(
            planner,
            "iter_strategies",
            lambda *arguments: [
                strategy for strategy in iter_strategies(*arguments) if strategy.bands or arguments[0] != "vae"
            ],
        )
    monkeypatch.setattr(
        LatentCodec, "sample_posterior", lambda self, moments, _: self.normalize_latent(moments[..., :4])
    )
    size = (192, 64) if axis else (64, 192)
    image = np.asarray(inputs[0].resize(size))
    Image.fromarray(image).save("a.png")
    Image.fromarray(np.roll(image, 64, axis)).save("b.png")
    flags = model_zoo("-m", "sd1", "-W", size[0], "-H", size[1], "--sigmas", "0.0001,0", "--cfg-scale", 1)
    if vae_method == "tiles":  # which repeat every 64 pixels
        flags += ["--vae-tiling", "--vae-tile-size", "16x16"]

    def measure_seam_error(*extra):
        first, second = (load_pixels(sdcli.render_image(*flags, "-i", name, *extra)) for name in ("a.png", "b.png"))
        return np.abs(np.roll(first, 64, axis) - second).take([63, 64], axis).mean()

    assert measure_seam_error(flag) < (measure_seam_error() / 3 if vae_method == "tiles" else 0.1)
    assert {"bands" if strategy.bands else "tiles" if strategy.tiles else "whole" for strategy in used_strategies} == {
        vae_method
    }


def test_plan_lists_every_component(sdcli, model_zoo):
    flags = model_zoo(
        "-m",
        "sd1",
        "-p",
        "a",
        *IP_ADAPTER,
        "--control-net",
        "sd1-net",
        *CONTROL_IMAGE,
        "--control-net-cpu",
        "--preview",
        "vae",
    )
    flags += [*model_zoo("--upscale-model", "x2.pth"), "--dry-run", "--json"]
    plan = sdcli.expect_success(*flags, machine=tiny.make_machine(gpus=[8])).json
    compute_devices = {name: component["compute"] for name, component in plan["components"].items()}
    assert compute_devices == dict.fromkeys(
        ("diffusion", "te", "vae", "clipvision", "upscaler", "preview"), "cuda0"
    ) | {"controlnet": "cpu"}
    pinned_plan = sdcli.expect_success(*flags, *shlex.split(plan["flags"]), machine=tiny.make_machine(gpus=[8])).json
    assert pinned_plan["peak_bytes"] == plan["peak_bytes"] and not Path("preview.png").exists()


@pytest.mark.parametrize(
    ("name", "kind", "model"),
    [
        ("sd1-net", "controlnet", "sd1"),
        ("union-net", "controlnet", "flux"),
        ("x2.pth", "upscaler", "sd1"),
        ("taef1", "vae", "flux"),
        ("sd1-ip.bin", "other", "sd1"),
        ("image-encoder", "other", "sd1"),
        ("pix2pix", "checkpoint", "sd1"),
    ],
)
def test_inspect_suggests_a_valid_command(sdcli, model_zoo, name, kind, model):
    assert "not a model" not in sdcli.expect_success(*model_zoo("-M", "inspect", "-m", name)).out
    report = sdcli.expect_success(*model_zoo("-M", "inspect", "-m", name), "--json").json
    assert (report["kind"], report["obstacle"]) == (kind, None)
    placeholders = {
        "MODEL": model,
        "IMAGE": "in.png",
        "CLIP_VISION": "image-encoder",
        "IP_ADAPTER": "sd1-ip.bin",
        "CONTROL_MODE": 1,
    }
    sdcli.expect_success(
        *model_zoo(*(placeholders.get(argument, argument) for argument in shlex.split(report["command"])[1:])),
        "--dry-run",
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mask mask.png", "requires --init-img"),
        ("-i absent.png", "--init-img"),
        ("-m pix2pix -i in.png", "--ref-image"),
        ("--control-net sd1-net", "--control-image"),
        ("--control-image in.png", "--control-net"),
        ("--control-net sdxl-net --control-image in.png", "does not fit"),
        ("--control-net flux-net --control-image in.png", "does not fit"),
        ("--control-net taesd --control-image in.png", "no ControlNet"),
        ("--control-net sd1-net --control-image in.png --control-mode 1", "Union"),
        ("-m flux --control-net union-net --control-image in.png --control-mode 3", "from 0 to 2"),
        ("-m flux-control", "--control-image"),
        ("--ip-adapter sd1-ip.bin --ip-adapter-image in.png", "--clip_vision"),
        ("--ip-adapter sd1-ip.bin --clip_vision image-encoder", "--ip-adapter-image"),
        ("--ip-adapter sdxl-ip.bin --clip_vision image-encoder --ip-adapter-image in.png", "another model"),
        (f"{' '.join(IP_ADAPTER)} --preview proj --preview-path in.png", "input files"),
        ("--clip_vision image-encoder", "does not use --clip_vision without --ip-adapter"),
        ("--taesd taef1", "another model"),
        ("-m flux --taesd taesd", "another model"),
        ("--preview tae", "--taesd"),
        ("--preview proj --preview-path a.txt", "end the name"),
        ("--hires --hires-upscaler lanczos", "Lanczos"),
        ("--hires --hires-scale 100 -W 128", "more than 8192"),
        ("--upscale-model taesd", "no ESRGAN"),
        ("--upscale-model x4.safetensors --upscale-repeats 5", "more than 16383"),
        ("-M upscale -i in.png", "--upscale-model"),
        ("-M upscale -i in.png --upscale-model x2.pth", "no diffusion model"),
    ],
)
def test_invalid_flags_are_rejected_with_explanation(sdcli, model_zoo, flags, expected):
    assert expected in sdcli.expect_failure(*tiny.QUICK_ARGUMENTS, *model_zoo("-m", "sd1", *flags.split()))


def test_a_truncated_input_fails_before_loading(sdcli, sd1):
    Path("in.png").write_bytes(Path("in.png").read_bytes()[:-200])
    for flag in ("-i", "--expect"):
        assert "in.png: the image is damaged" in sdcli.expect_failure(
            *tiny.QUICK_ARGUMENTS, "-m", sd1, flag, "in.png", "--dry-run"
        )
