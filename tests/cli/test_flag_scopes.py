"""Generated from the flag table: in every mode and family, a flag changes the result, warns, or fails."""

import hashlib
import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from dev import synth
from sdcli.conversion import writer
from sdcli.engine import generation_engine
from sdcli.engine.previews import PreviewWriter
from sdcli.generation.fingerprint import FINGERPRINT_LABEL
from sdcli.generation.path_guard import INPUT_FIELDS
from sdcli.image_metadata import a1111
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.options.scopes import MODES
from sdcli.options.table import FIELDS, FLAGS, GROUP_NAMES, SCOPES
from tests import tiny
from tests.families.hunyuan_image.conftest import model_directories, undistilled_weights, weights  # noqa: F401
from tests.families.wan.conftest import wan  # noqa: F401
from tests.input_images import write_test_image
from tests.test_pairwise import FAMILY_FLAGS, models, write_lora  # noqa: F401

IMAGE, LORA = "-i ../in.png --strength 1", "-p cat<lora:some:1> --lora-model-dir .."
CACHE = "--cache-mode easycache --steps 8 --scm-mask 1,1,0"
SKIP_LAYERS = "--slg-scale 3 --skip-layers 0 --skip-layer-end 1"
EXPERT_SKIP_LAYERS = "--high-noise-slg-scale 3 --high-noise-skip-layers 0 --high-noise-skip-layer-end 1"
WIDE = "-W 192 --steps 1 --cfg-scale 1"
TILES, UPSCALER = f"{WIDE} --vae-tiling --vae-relative-tile-size 0.5", "--upscale-model ../x4.safetensors"
HIRES = "--hires --hires-scale 1.5 --hires-steps 2"
GPU_PLAN = "--dry-run --assume-memory cuda0=8,cuda1=8,ram=16"
# By flag: a value other than the default, and the other flags that it needs in order to act.
# A switch needs no entry. Nor does an input file: a missing one must be an error.
SAMPLES = {
    "--prediction": ("v", ""),
    "--model-args": ("text_length=24", f"-p '{'red cat ' * 15}'"),
    "--type": ("bf16", ""),
    "--tensor-type-rules": (".=bf16", ""),
    "--prompt": ("dog", ""),
    "--negative-prompt": ("dog", ""),
    "--clip-skip": ("3", ""),
    "--lora-model-dir": ("../other", LORA),
    "--embd-dir": ("missing", ""),
    "--lora-partial": ("", "-p cat<lora:partial:1> --lora-model-dir .."),
    "--lora-apply-mode": ("forward", f"{LORA} --type f16"),
    "--width": ("128", ""),
    "--height": ("128", ""),
    "--batch-count": ("2", ""),
    "--seed": ("7", ""),
    "--rng": ("cpu", ""),
    "--sampler-rng": ("cpu", "--sampling-method euler_a"),
    "--init-img": ("../mask.png", ""),
    "--strength": ("0.1", IMAGE),
    "--mask": ("../mask.png", IMAGE),
    "--mask-composite": ("off", f"{IMAGE} --mask ../mask.png"),
    "--encoding-seed": ("7", "-i ../in.png --strength 0"),
    "--ref-image-args": ("ref_index_mode=decrease", "-r ../in.png -r ../mask.png --disable-auto-resize-ref-image"),
    "--control-strength": ("0.5", ""),
    "--control-mode": ("1", ""),
    "--ip-adapter-strength": ("0.5", ""),
    "--steps": ("3", ""),
    "--sampling-method": ("heun", ""),
    "--scheduler": ("kl_optimal", "--steps 3"),
    "--sigmas": ("1,0.3,0", ""),
    "--cfg-scale": ("6", ""),
    "--img-cfg-scale": ("3", ""),
    "--guidance": ("9", ""),
    "--eta": ("0.2", "--sampling-method euler_a"),
    "--flow-shift": ("0.3", "--steps 3"),
    "--timestep-shift": ("250", ""),
    "--slg-scale": ("9", SKIP_LAYERS),
    "--skip-layers": ("1", SKIP_LAYERS),
    "--skip-layer-start": ("1", SKIP_LAYERS),
    "--skip-layer-end": ("0", SKIP_LAYERS),
    "--extra-sample-args": ("guidance_schedule=9x2", ""),
    "--hires-scale": ("1", HIRES),
    "--hires-width": ("64", HIRES),
    "--hires-height": ("64", HIRES),
    "--hires-steps": ("1", HIRES),
    "--hires-denoising-strength": ("0.2", HIRES),
    "--hires-sigmas": ("0.5,0", HIRES),
    "--hires-upscaler": ("Lanczos", HIRES),
    "--hires-upscalers-dir": ("missing", f"{HIRES} --hires-upscaler x4 --hires-upscalers-dir .."),
    "--hires-upscale-tile-size": ("8", f"{HIRES} --hires-upscaler x4 --hires-upscalers-dir .. --dry-run"),
    "--upscale-repeats": ("2", f"{UPSCALER} --dry-run"),
    # Only the JSON plan shows the upscaler's peak memory when that of another component is higher.
    "--upscale-tile-size": ("8", f"{UPSCALER} -W 512 -H 256 --dry-run --json --assume-memory ram=16"),
    "--video-frames": ("9", ""),
    "--fps": ("5", "-o a.webp"),
    "--control-video": ("missing", ""),
    "--vace-strength": ("0.5", ""),
    "--moe-boundary": ("0", ""),
    "--high-noise-steps": ("2", ""),
    "--high-noise-sampling-method": ("heun", ""),
    "--high-noise-cfg-scale": ("9", ""),
    "--high-noise-eta": ("0.2", "--high-noise-sampling-method euler_a"),
    "--high-noise-slg-scale": ("9", EXPERT_SKIP_LAYERS),
    "--high-noise-skip-layers": ("1", EXPERT_SKIP_LAYERS),
    "--high-noise-skip-layer-start": ("1", EXPERT_SKIP_LAYERS),
    "--high-noise-skip-layer-end": ("0", EXPERT_SKIP_LAYERS),
    "--high-noise-extra-sample-args": ("guidance_schedule=9x2", ""),
    "--high-noise-guidance": ("2", ""),
    "--high-noise-img-cfg-scale": ("2", ""),
    "--cache-mode": ("spectrum", "--steps 16"),
    "--cache-option": ("threshold=1000", "--cache-mode easycache --steps 8 --cache-option threshold=0"),
    "--scm-mask": ("1,1,1", f"{CACHE} --scm-policy static"),
    "--scm-policy": ("static", f"{CACHE} --cache-option threshold=0"),
    "--preview": ("vae", ""),
    "--preview-path": ("other.png", "--preview vae"),
    "--preview-interval": ("2", "--preview vae --steps 6"),
    "--preview-noisy": ("", "--preview vae"),
    "--output": ("other.png", ""),
    "--output-begin-idx": ("5", "-o %d.png"),
    "--overwrite-input": ("", "-i in.png -o in.png"),
    "--min-psnr": ("0", "--expect ../in.png"),
    "--resume": ("", "--video-frames 1 -o ../resumed.png"),
    "--image": ("missing.png", ""),
    "--metadata-raw": ("", "--metadata-all"),
    "--metadata-format": ("command", ""),
    "--model-dir": ("missing", "--from-image ../source.png"),
    "--backend": ("cuda1", GPU_PLAN),
    "--params-backend": ("disk", "--dry-run"),
    "--split-mode": ("row", f"{GPU_PLAN} --backend cuda0&cuda1"),
    "--auto-fit": ("off", "--dry-run"),
    "--max-vram": ("4", GPU_PLAN),
    "--max-ram": ("0.001", ""),
    "--threads": ("3", ""),
    "--assume-memory": ("ram=9", "--dry-run"),
    "--dtype": ("f16", "--dry-run"),
    "--linear-scale": ("0.3", ""),
    "--attn-scale": ("0.3", ""),
    "--vae-tile-size": ("5", f"{WIDE} --vae-tiling"),
    "--vae-relative-tile-size": ("0.5", f"{WIDE} --vae-tiling"),
    "--vae-tile-overlap": ("0", TILES),
    "--vae-tiling": ("", f"{WIDE} --vae-relative-tile-size 0.5"),
    **dict.fromkeys(("--offload-to-cpu", "--clip-on-cpu", "--vae-on-cpu"), ("", GPU_PLAN)),
    **dict.fromkeys(("--disable-prefetch", "--disable-segmented-compute"), ("", "--dry-run")),
}
# These groups are tested in every family; the code that reads the others is the same for all.
FAMILY_GROUPS = ("models", "prompts", "image", "inputs", "sampling", "speed", "precision", "tiling")
# The general flags choose the mode and format the logs, and the inert ones are documented no-ops.
TESTED_FIELDS = [field for field in FLAGS if GROUP_NAMES[field] not in ("run", "no_op")]


def get_sample(field):
    """Return the arguments that set the flag in `field`, and those that it needs."""
    flag = FLAGS[field]
    if flag.name in SAMPLES or not flag.takes_value:
        value, context = SAMPLES.get(flag.name, ("", ""))
    else:
        assert field in INPUT_FIELDS, f"add {flag.name} to SAMPLES"
        value, context = "missing", ""
    return [flag.name, *filter(None, [value])], shlex.split(context)


class EffectRecorder:
    """Runs variations of one command, each in the same initial directory, and records every effect."""

    def __init__(self, sdcli, monkeypatch, command):
        self.sdcli, self.command, self.baselines, self.calls = sdcli, command, {}, []
        monkeypatch.setattr(torch, "set_num_threads", self.calls.append)
        write_preview, convert_pixels = PreviewWriter.__call__, generation_engine.convert_to_images

        def record_preview(preview, *arguments):
            write_preview(preview, *arguments)
            self.calls.append(preview.options.preview_path.exists())

        def record_pixels(pixels):
            """Hash `pixels` before rounding, which can hide a small effect."""
            self.calls.append(hashlib.sha256(pixels.contiguous().numpy()).hexdigest())
            return convert_pixels(pixels)

        def record_thread_pool(worker_count, *arguments):
            self.calls.append(worker_count)
            return ThreadPoolExecutor(worker_count, *arguments)

        monkeypatch.setattr(writer, "ThreadPoolExecutor", record_thread_pool)
        monkeypatch.setattr(PreviewWriter, "__call__", record_preview)
        monkeypatch.setattr(generation_engine, "convert_to_images", record_pixels)

    def run_command(self, *arguments):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copy("../in.png", "in.png")
        self.calls.clear()
        command_result = self.sdcli(*self.command, *arguments)
        assert "unexpected" not in command_result.err
        files = {path.name: path for path in Path().iterdir()}
        return {
            "status": command_result.status,
            "stdout": "".join(line for line in command_result.out.splitlines() if "seconds" not in line),
            "messages": [line for line in command_result.err.splitlines() if line.startswith(("[WARN", "[ERROR"))],
            "contents": {name: hash_contents(path) for name, path in files.items()},
            "fingerprints": {name: read_fingerprint(path) for name, path in files.items()},
            "calls": list(self.calls),
        }

    def find_problem(self, field, use_context=True):
        """Return what is wrong with the handling of the flag in `field`, if anything."""
        arguments, context = get_sample(field)
        context = tuple(context if use_context else ())
        if context not in self.baselines:
            self.baselines[context] = self.run_command(*context)
        baseline, result = self.baselines[context], self.run_command(*context, *arguments)
        is_named = any(name in line for line in result["messages"] for name in FLAGS[field].names.split())
        if result["status"] or is_named:
            return None
        if baseline["status"]:
            return None  # the flag is what makes the command valid
        for name, contents in result["contents"].items():
            fingerprint = result["fingerprints"][name]
            is_changed = contents != baseline["contents"].get(name, contents)
            if is_changed and fingerprint and fingerprint == baseline["fingerprints"][name]:
                return "changes the image but not its fingerprint"
        has_effect = any(result[key] != baseline[key] for key in ("stdout", "messages", "contents", "calls"))
        return None if has_effect else "is silently ignored"

    def assert_no_problems(self, fields, use_context=True):
        problems = {FLAGS[field].name: self.find_problem(field, use_context) for field in fields}
        report = "\n".join(f"{name} {problem}" for name, problem in problems.items() if problem)
        assert not report, report


def hash_contents(path):
    """Hash the pixels and timing of an image, whose metadata records even a flag that has no effect."""
    if path.suffix not in (".png", ".webp"):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    with Image.open(path) as image:
        return (
            hashlib.sha256(image.tobytes()).hexdigest(),
            image.size,
            image.info.get("duration"),
            "parameters" in image.info,
        )


def read_fingerprint(path):
    if path.suffix != ".png":
        return None
    with Image.open(path) as image:
        text = image.text.get("parameters", "")
    generation = a1111.parse_parameters(text)
    return generation.other.get(FINGERPRINT_LABEL) if generation else None


@pytest.fixture
def build_command(sdcli, models):  # noqa: F811
    """Writes the files that the samples name, and returns a function from a mode and family to a small command."""
    write_test_image("../in.png", 64, 64).point(lambda level: 255 * (level > 128)).convert("L").save("../mask.png")
    save_file(synth.make_random_weights(EsrganConfig(1, 8, 4)), "../x4.safetensors")

    def build(mode, family="sd1"):
        model = models(family)
        write_lora(model)
        shutil.move("some.safetensors", "../some.safetensors")
        Path("../other").mkdir()
        write_lora(model)
        shutil.move("some.safetensors", "../other/some.safetensors")
        write_partial_lora()
        size = 32 if "text_length" in FAMILY_FLAGS[family] or family == "hunyuan" else 64
        family_flags = FAMILY_FLAGS[family].replace("--high-noise-steps 3 --steps 1", "").replace("=16", "=64").split()
        generation = ["-m", model, "-p", "cat", "-W", size, "-H", size, "--steps", 2, "--cfg-scale", 3, "-o", "%d.png"]
        if mode == "metadata" or family == "sd1":
            sdcli.expect_success(*generation, "-n", "long " * 99, "--vae", model, "-o", "../source.png")
        return {
            "img_gen": [*generation, *family_flags],
            "vid_gen": [*generation, *family_flags],
            "upscale": ["-M", "upscale", "-i", "../in.png", *UPSCALER.split()],
            "convert": ["-M", "convert", "-m", model],
            "metadata": ["-M", "metadata", "--image", "../source.png"],
            "inspect": ["-M", "inspect", "-m", model],
        }[mode]

    return build


def write_partial_lora():
    unmatched = {f"absent.lora_{half}.weight": torch.ones(2, 2) for half in ("down", "up")}
    save_file(load_file("../some.safetensors") | unmatched, "../partial.safetensors")


def test_samples_name_existing_flags():
    assert SAMPLES.keys() <= FIELDS.keys()


@pytest.mark.parametrize("mode", MODES)
def test_flags_have_an_effect_or_warn_in_every_mode(sdcli, monkeypatch, build_command, mode):
    recorder = EffectRecorder(
        sdcli, monkeypatch, build_command(mode, {"vid_gen": "wan", "convert": "sd3"}.get(mode, "sd1"))
    )
    recorder.assert_no_problems(field for field in TESTED_FIELDS if mode in SCOPES[field].modes)
    for field in (field for field in TESTED_FIELDS if mode not in SCOPES[field].modes):
        result = recorder.run_command(*get_sample(field)[0])
        has_warning = any(f"{FLAGS[field].name} has no effect" in line for line in result["messages"])
        assert result["status"] == 1 or has_warning, FLAGS[field].name


@pytest.mark.parametrize("family", [family for family in FAMILY_FLAGS if family not in ("sd1", "wan")])
def test_flags_have_an_effect_or_warn_in_every_family(sdcli, monkeypatch, build_command, family):
    recorder = EffectRecorder(sdcli, monkeypatch, build_command("img_gen", family))
    recorder.assert_no_problems(field for field in TESTED_FIELDS if GROUP_NAMES[field] in FAMILY_GROUPS)


def test_flag_without_its_required_flags_is_not_silently_ignored(sdcli, monkeypatch, build_command):
    recorder = EffectRecorder(sdcli, monkeypatch, build_command("img_gen"))
    fields = [field for field in TESTED_FIELDS if set(SCOPES[field].required_flags) - {FLAGS[field].name}]
    recorder.assert_no_problems(fields, use_context=False)


def test_flag_of_the_command_line_warns_only_if_no_job_uses_it(sdcli, sd1):
    def list_warnings(lines, *arguments):
        name = "jobs.jsonl" if isinstance(lines[0], dict) else "jobs.txt"
        Path(name).write_text("\n".join(json.dumps(line) if isinstance(line, dict) else line for line in lines))
        command_result = sdcli.expect_success("-m", sd1, "--jobs", name, "--dry-run", *arguments)
        return [line.removeprefix("[WARN ] ") for line in command_result.err.splitlines() if line.startswith("[WARN")]

    assert list_warnings(["a", "b"], "-p", "cat") == ["--prompt has no effect: every job sets its own"]
    assert list_warnings([{"prompt": "a"}, {"seed": 1}], "-p", "cat") == []
    assert list_warnings([{"hires": True}, {}], "--hires-scale", 1) == []
    assert list_warnings([{}, {}], "--hires-scale", 1) == ["--hires-scale has no effect: it needs --hires"]
    assert list_warnings([{}, {"hires-scale": 1}]) == ["line 2: --hires-scale has no effect: it needs --hires"]


def test_torchrun_without_jobs_is_an_error(sdcli, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--jobs" in sdcli.expect_failure("-m", "demo", "-p", "a circle")


def test_f16_on_a_transformer_warns(sdcli, models):  # noqa: F811
    assert (
        "--dtype f16 has no effect"
        in sdcli.expect_success("-m", models("flux1-dev"), "--dtype", "f16", "--dry-run").err
    )


def test_init_image_that_a_flow_model_would_erase_warns(sdcli, models):  # noqa: F811
    write_test_image("in.png", 32, 32)
    command = ("-m", models("flux1-dev"), "-i", "in.png", "--steps", 4, "--dry-run")
    assert "--init-img sets only the size" in sdcli.expect_success(*command).err
    assert "WARN" not in sdcli.expect_success(*command, "--strength", 0.7).err


@pytest.mark.parametrize("flag", ["--guidance", "--flow-shift", "--timestep-shift", "--slg-scale"])
def test_flag_outside_its_family_gives_one_warning_and_changes_nothing(sdcli, sd1, flag):
    [warning] = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, flag, 3, "--json").json["warnings"]
    assert warning.startswith(f"{flag} has no effect: it needs")
    assert hash_contents(Path("output.png")) == hash_contents(sdcli.render_image("-m", sd1))
