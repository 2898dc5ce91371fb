import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from dev.compare import compute_psnr
from sdcli.quoting import format_shell_command
from tests import tiny
from tests.image_metadata.test_reading import write_png

IDENTICAL_PSNR = float("inf")
SPECIAL_CHARACTER_PROMPT = (
    "a (red:1.2) \\(circle\\), 'it' \"is\" $(touch x) `y` café 猫 🐈\nNegative prompt: no\nSteps: 99"
)
SETTINGS = (
    *(
        "-p",
        SPECIAL_CHARACTER_PROMPT,
        "-n",
        "-blue, Seed: 1",
        "-s",
        -1,
        "-W",
        128,
        "-H",
        64,
        "--steps",
        3,
        "--cfg-scale",
        4.123456789,
    ),
    *("--eta", 0.3, "--scheduler", "karras", "--rng", "cpu", "--sampler-rng", "cuda"),
    *("--clip-skip", 2, "--prediction", "v"),
    *("--vae-tiling", "--vae-tile-size", "10x8", "--vae-tile-overlap", 0.25, "--linear-scale", 0.3, "--dtype", "bf16"),
)


def write_a1111_png(fields, prompt="a cat"):
    return write_png(tEXt=f"parameters\0{prompt}\nSteps: 2, Size: 64x64, {fields}".encode())


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_sdcli_images_replay_to_identical_pixels(sdcli, name):
    sdcli.expect_success("-m", "demo", *SETTINGS, "-o", name)
    assert (
        sdcli.expect_success("-M", "metadata", "--image", name, "--json").json["generation"]["prompt"]
        == SPECIAL_CHARACTER_PROMPT
    )
    assert sdcli.expect_success("--from-image", name, "-o", f"replayed-{name}", "--json").json["warnings"] == []
    command = sdcli.expect_success("-M", "metadata", "--image", name, "--metadata-format", "command").out
    assert command.count("\n") == 1
    sdcli.expect_success(*shlex.split(command)[1:], "-o", f"command-{name}")
    assert (
        compute_psnr(Path(name), Path(f"replayed-{name}"))
        == compute_psnr(Path(name), Path(f"command-{name}"))
        == IDENTICAL_PSNR
    )


def test_explicit_flags_override_and_models_are_found_by_name(sdcli, sd1):
    original = sdcli.render_image("-m", sd1, "--vae", sd1, "-s", 5)
    assert "pass -m, or --model-dir" in sdcli.expect_failure("--from-image", original)
    assert (
        sdcli.expect_success("--from-image", original, "--model-dir", sd1.parent, "-s", 6, "--json").json["warnings"]
        == []
    )
    assert compute_psnr(Path("output.png"), sdcli.render_image("-m", sd1, "-s", 6)) == IDENTICAL_PSNR


def test_warning_lists_settings_that_cannot_be_applied(sdcli):
    name = write_a1111_png(
        "Sampler: UniPC, Seed: 3, Model: big, VAE: other.pt, Refiner: x, Version: v1", "a <lora:ink:1> cat"
    )
    [warning] = sdcli.expect_success("--from-image", name, "-m", "demo", "--json").json["warnings"]
    assert (
        all(argument in warning for argument in ("UniPC", "<lora:ink:1>", "other.pt", "Refiner"))
        and "Version" not in warning
    )
    assert "no generation settings" in sdcli.expect_failure("--from-image", write_png("plain.png"), "-m", "demo")


@pytest.mark.parametrize(
    ("sampler", "flags"),
    [
        ("Euler a", "--sampling-method euler_a"),
        ("DPM++ 2M Karras", "--sampling-method dpm++2m --scheduler karras"),
        ("k_euler_ancestral, Scheduler: normal", "--sampling-method euler_a --scheduler discrete"),
        ("DPM++ 2M SDE, Schedule type: Automatic", "--sampling-method dpm++2m_sde --scheduler exponential"),
        ("Heun, Schedule type: Align Your Steps", "--sampling-method heun --scheduler ays"),
        ("dpmpp_2s_ancestral, Scheduler: sgm_uniform", "--sampling-method dpm++2s_a --scheduler sgm_uniform"),
        ("dpmpp_2m, RNG: CPU", "--sampling-method dpm++2m --rng cpu"),
    ],
)
def test_other_generators_sampler_names_map_to_flags(sdcli, sampler, flags):
    result = sdcli.expect_success(
        "-M", "metadata", "--metadata-format", "command", "--image", write_a1111_png(f"Sampler: {sampler}")
    )
    assert shlex.split(result.out)[-len(flags.split()) :] == flags.split() and not result.err


@pytest.mark.parametrize("model", ["{}", "../{}", "hf://owner/{}", "C:\\x\\{}", ".."])
def test_image_cannot_select_path_or_download(sdcli, sd1, model):
    shutil.copy(sd1, "..")
    name = write_a1111_png(
        f'Model: "{model.format(sd1 if model == "{}" else sd1.name)}", output: elsewhere.png, o: x'.replace(
            "\\", "\\\\"
        )
    )
    error_message = sdcli.expect_failure("--from-image", name, *tiny.QUICK_ARGUMENTS)
    assert "is not in '.'" in error_message or "no model was given" in error_message
    arguments = shlex.split(sdcli.expect_success("-M", "metadata", "--metadata-format", "command", "--image", name).out)
    assert not any("/" in argument or argument in ("-o", "--output") for argument in arguments)


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "fish"])
def test_quoted_command_round_trips_in_every_shell(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    arguments = [
        SPECIAL_CHARACTER_PROMPT.replace("\n", " "),
        "\\'; touch x #",
        "a\\",
        "\\\\",
        "=ls",
        "%self",
        "~",
        "*",
        "!!",
        "{a,b}",
        "",
    ]
    process = subprocess.run(
        [shell, "-c", format_shell_command(["printf", "%s|", *arguments])], capture_output=True, text=True
    )
    assert process.stdout.split("|")[:-1] == arguments and not Path("x").exists()


def test_recorded_defaults_do_not_apply_to_another_sampler_or_model(sdcli, sd1, sdxl):
    original = sdcli.render_image("-m", sd1, "--sampling-method", "euler", "--prediction", "v")
    replayed = sdcli.render_image("--from-image", original, "-m", sdxl, "--sampling-method", "euler_a")
    assert compute_psnr(replayed, sdcli.render_image("-m", sdxl)) == IDENTICAL_PSNR
    assert compute_psnr(sdcli.render_image("--from-image", original, "-m", sd1), original) == IDENTICAL_PSNR
