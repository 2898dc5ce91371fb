"""The high-noise expert's sampling, the order of the experts, and the default negative prompt."""

import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file

from sdcli.families.wan import negative_prompts
from sdcli.generation import config_resolution
from sdcli.generation.input_validation import InputImageCache
from tests import tiny
from tests.families.wan.common import VIDEO_ARGUMENTS, compute_rms_error, load_frames, make_noise_image

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"


def list_warnings(caplog):
    return [text for name, level, text in caplog.record_tuples if name.startswith("sdcli") and level >= logging.WARNING]


def resolve_settings(directory, flags=""):
    request = tiny.build_request(["-M", "vid_gen", "-m", str(directory), *flags.split()])
    return config_resolution.resolve_settings(
        request, config_resolution.open_model(request), config_resolution.read_prompts(request), InputImageCache()
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("euler", 4, 0)),
        ("--cfg-scale 1 --sampling-method euler_a --eta 0.5", ("euler_a", 1, 0.5)),
        ("--cfg-scale 1 --high-noise-cfg-scale 2", ("euler", 2, 0)),
        ("--cfg-scale 1 --high-noise-cfg-scale auto", ("euler", 4, 0)),
        ("--sampling-method euler_a --eta 0.5 --high-noise-sampling-method auto", ("euler", 4, 0)),
        ("--eta 0.5 --high-noise-sampling-method euler_a", ("euler_a", 4, 0.5)),
    ],
)
def test_the_high_noise_expert_inherits_flags_without_warnings(wan, caplog, flags, expected):
    high_noise = resolve_settings(wan("t2v-a14b")[1], flags).video.high_noise
    assert (high_noise.sampler, high_noise.cfg_scale, high_noise.eta) == expected
    assert list_warnings(caplog) == []


def test_high_noise_expert_inherits_skip_layer_guidance_and_extra_arguments(wan):
    settings = resolve_settings(wan("t2v-a14b")[1], "--slg-scale 2 --skip-layers 1 --extra-sample-args apg_eta=0")
    high_noise = settings.video.high_noise
    assert (high_noise.skip_layers, high_noise.extra_args.apg_eta) == ((2, {1}, 0.01, 0.2), 0)


@pytest.mark.parametrize("flag", ["--eta", "--high-noise-eta"])
def test_a_flag_that_neither_expert_uses_gets_one_warning(wan, caplog, flag):
    resolve_settings(wan("t2v-a14b")[1], f"{flag} 0.5")
    [message] = list_warnings(caplog)
    assert message.startswith(f"{flag} has no effect")


def test_auto_is_accepted_without_a_high_noise_expert(wan):
    assert resolve_settings(wan("t2v")[1], "--high-noise-cfg-scale auto") == resolve_settings(wan("t2v")[1])


def test_guidance_schedule_spans_both_experts(wan, video):
    flags = ("-m", wan("t2v-a14b")[1], "--high-noise-steps", 2, "--steps", 2)
    scheduled = video(*flags, "--extra-sample-args", "guidance_schedule=2x1+5x1")
    explicit = video(*flags, "--cfg-scale", 2, "--high-noise-extra-sample-args", "guidance_schedule=9x1+5x1+2.5x1")
    assert np.array_equal(scheduled, explicit)
    assert compute_rms_error(scheduled, video(*flags, "--cfg-scale", 2)) > 0.1


@pytest.mark.parametrize("flags", ["", "--eta 0.5 --high-noise-sampling-method euler_a --extra-sample-args apg_eta=0"])
def test_defaults_and_inherited_flags_are_replayed(sdcli, wan, flags):
    model = ("-m", wan("t2v-a14b")[1])
    sdcli.expect_success(
        *model, "-M", "vid_gen", *tiny.QUICK_ARGUMENTS, "--video-frames", 1, *flags.split(), "-o", "first/0.png"
    )
    assert (
        sdcli.expect_success(*model, "--from-image", "first/0.png", "-o", "again/0.png", "--json").json["warnings"]
        == []
    )
    assert np.array_equal(load_frames("again"), load_frames("first"))


def write_expert(directory, name, title=None):
    path = Path(f"{name}.safetensors")
    path.parent.mkdir(exist_ok=True)
    save_file(load_file(directory / "transformer" / WEIGHTS_NAME), path, title and {"modelspec.title": title})
    settings = {"num_attention_heads": 2, "attention_head_dim": 16}
    tiny.get_sidecar_path(path).write_text(json.dumps({"transformer": settings, "high_noise_model": settings}))
    return path


def list_flags(directory, low_noise, high_noise):
    parts = ("--t5xxl", directory / "text_encoder", "--vae", directory / "vae", "--dry-run", "-o", "a.webp")
    return *VIDEO_ARGUMENTS, *parts, "--diffusion-model", low_noise, "--high-noise-diffusion-model", high_noise


@pytest.mark.parametrize(
    ("low_noise", "high_noise"),
    [
        (("wan2.2_t2v_low_noise_14B",), ("wan2.2_t2v_high_noise_14B",)),
        (("A14B-LowNoise-Q8_0",), ("A14B-HighNoise-Q8_0",)),
        (("Wan2_2-A14B-LOW_fp8",), ("Wan2_2-A14B-HIGH_fp8",)),
        (("mixV2Low",), ("mixV2High",)),
        (("low_noise_model/weights",), ("high_noise_model/weights",)),
        (("high_quality_lownoise",), ("other",)),
        (("slow_noise_high_noise", "Wan 2.2 low noise"), ("low_noise", "Wan 2.2 high noise")),
    ],
    ids=lambda expert: expert[0],
)
def test_swapped_experts_are_rejected(sdcli, wan, low_noise, high_noise):
    directory = wan("t2v-a14b")[1]
    paths = write_expert(directory, *low_noise), write_expert(directory, *high_noise)
    sdcli.expect_success(*list_flags(directory, *paths))
    assert "labeled as the low-noise expert" in sdcli.expect_failure(*list_flags(directory, *reversed(paths)))


def test_swapped_diffusers_directories_and_one_file_twice_are_rejected(sdcli, wan):
    directory = wan("t2v-a14b")[1]
    high_noise, low_noise = directory / "transformer", directory / "transformer_2"
    sdcli.expect_success(*list_flags(directory, low_noise, high_noise))
    assert "swap the two" in sdcli.expect_failure(*list_flags(directory, high_noise, low_noise))
    assert "also the low-noise expert" in sdcli.expect_failure(*list_flags(directory, low_noise, low_noise))


def test_one_bare_label_is_not_an_error(sdcli, wan):
    directory = wan("t2v-a14b")[1]
    paths = write_expert(directory, "a_low_vram"), write_expert(directory, "b_low_vram")
    assert "Wan 2.2 T2V" in sdcli.expect_success(*list_flags(directory, *paths)).err


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("t2v", "", negative_prompts.WAN),
        ("t2v-a14b", "--cfg-scale 1 --high-noise-cfg-scale 2", negative_prompts.WAN),
        ("i2v", "-i a.png", negative_prompts.WAN21_I2V),
        ("t2v", "--negative-prompt=", ""),
        ("t2v", "--negative-prompt-file empty.txt", ""),
        ("t2v-a14b", "--cfg-scale 1", ""),
    ],
    ids=range(6),
)
def test_default_negative_prompt_depends_on_variant_and_flags(wan, caplog, name, flags, expected):
    make_noise_image(1, "a.png")
    Path("empty.txt").touch()
    assert resolve_settings(wan(name)[1], flags).negative_prompt.text == expected
    assert "no effect" not in caplog.text


def test_the_vae_configuration_sets_the_latent_statistics(wan):
    directory = shutil.copytree(wan("t2v")[1], Path("wan"))
    path = directory / "vae/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"latents_mean": [0.5] * 16, "latents_std": [2] * 16}))
    latent = config_resolution.open_model(tiny.build_request(["-m", str(directory)])).traits.latent
    assert (latent.mean, latent.std) == ((0.5,) * 16, (2,) * 16)


def test_video_of_version_0_1_replays_without_inheritance_or_default_negative_prompt(sdcli, wan):
    model = ("-m", wan("t2v-a14b")[1])
    flags = (
        "-M",
        "vid_gen",
        *tiny.QUICK_ARGUMENTS,
        "--video-frames",
        1,
        "--cfg-scale",
        9,
        "--sampling-method",
        "heun",
        "-n",
        "",
    )
    old_defaults = ("--high-noise-cfg-scale", "auto", "--high-noise-sampling-method", "auto")
    sdcli.expect_success(*model, *flags, *old_defaults, "-o", "first/0.png")
    with Image.open("first/0.png") as image:
        text = re.sub(r"High noise [\w ]+: [\w.]+, ", "", image.text["parameters"])
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("parameters", re.sub(r"File hashes: .*", "Version: sdcli 0.1.0", text))
        image.save("old.png", pnginfo=chunks)
    sdcli.expect_success(*model, "--from-image", "old.png", "-o", "again/0.png")
    assert np.array_equal(load_frames("again"), load_frames("first"))
