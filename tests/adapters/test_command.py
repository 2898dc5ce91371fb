"""LoRAs through the command line, compared with checkpoints that the tests merge directly."""

import copy
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dev.compare import compute_psnr
from sdcli.engine.generation_engine import GenerationEngine
from tests import tiny
from tests.adapters.files import PEFT_SUFFIXES, create_lora_layer, sample_noise, save_adapter
from tests.sim.gpu import Simulation

IDENTICAL_PSNR = float("inf")
PREFIXES = {"model.diffusion_model.": "lora_unet_", "cond_stage_model.transformer.": "lora_te_"}
LORA_PROMPT_FLAGS = ("-p", "a <lora:ink:0.75>cat")
LAYER = "lora_unet_time_embed_0"


def create_full_lora(model):
    """Save a LoRA `ink` for every matrix and convolution of the UNet and CLIP, and return its deltas."""
    tensors, deltas = {}, {}
    for name, weight in load_file(model).items():
        for prefix, kohya_prefix in PREFIXES.items():
            if name.startswith(prefix) and weight.ndim > 1 and "embeddings" not in name:
                module = kohya_prefix + name.removeprefix(prefix).removesuffix(".weight").replace(".", "_")
                layer_tensors, deltas[name] = create_lora_layer(module, weight.shape, alpha=1.5)
                tensors |= layer_tensors
    save_adapter("ink", tensors)
    return deltas


@pytest.fixture
def lora_deltas(sd1):
    return create_full_lora(sd1)


def write_merged_model(source, deltas):
    def merge_deltas(tensors):
        tensors |= {name: tensors[name].float() + 0.75 * delta for name, delta in deltas.items()}

    return tiny.write_modified_copy(source, Path("merged.safetensors"), merge_deltas)


def write_cast_model(source, dtype):
    def cast_tensors(tensors):
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items() if tensor.ndim > 1}

    return tiny.write_modified_copy(source, Path("base.safetensors"), cast_tensors)


def read_parameters(path):
    with Image.open(path) as image:
        return image.info["parameters"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_image_matches_merged_weights(sdcli, sd1, lora_deltas, dtype):
    base = write_cast_model(sd1, dtype)
    expected = sdcli.render_image("-m", write_merged_model(base, lora_deltas))
    assert compute_psnr(sdcli.render_image("-m", base, *LORA_PROMPT_FLAGS), expected) > 55
    assert compute_psnr(sdcli.render_image("-m", base), expected) < 30


@pytest.mark.parametrize("weight_flags", [(), ("--type", "q8_0"), ("--lora-apply-mode", "forward")])
def test_placement_does_not_change_lora_image(sdcli, sd1, lora_deltas, weight_flags):
    flags = ("-m", sd1, *LORA_PROMPT_FLAGS, *weight_flags, "--dtype", "f32")
    expected = sdcli.render_image(*flags)
    assert compute_psnr(sdcli.render_image(*flags, "--params-backend", "disk"), expected) == IDENTICAL_PSNR
    for placement in (("--params-backend", "cpu"), ("--backend", "diffusion=cuda0&cuda1", "--split-mode", "row")):
        with Simulation(tiny.GIB, tiny.GIB) as simulation:
            assert compute_psnr(sdcli.render_image(*flags, *placement, machine=simulation.machine), expected) > 55


def test_at_runtime_mode_is_exact_and_within_planned_memory(sdcli, sd1, lora_deltas):
    flags = (
        "-m",
        sd1,
        *tiny.QUICK_ARGUMENTS,
        *LORA_PROMPT_FLAGS,
        "--lora-apply-mode",
        "at_runtime",
        "--dtype",
        "f32",
        "--json",
    )
    with Simulation(tiny.GIB) as simulation:
        report = sdcli.expect_success(*flags, machine=simulation.machine).json
    assert 0 < report["peak_bytes"]["cuda0"] <= report["plan"]["peak_bytes"]["cuda0"]
    assert compute_psnr(Path("output.png"), sdcli.render_image("-m", write_merged_model(sd1, lora_deltas))) > 70
    assert "LoRA mode: at_runtime" in read_parameters("output.png")


@pytest.mark.parametrize("mode", ["immediately", "at_runtime"])
def test_transformer_lora_image_matches_diffusers(sdcli, flow, mode):
    pipeline, directory = flow("flux1-schnell")
    layers = {name: layer for name, layer in pipeline.transformer.named_modules() if isinstance(layer, torch.nn.Linear)}
    tensors = {}
    for name, layer in layers.items():
        tensors |= create_lora_layer(f"transformer.{name}", layer.weight.shape, PEFT_SUFFIXES)[0]
    save_adapter("ink", tensors)
    adapted = type(pipeline)(**pipeline.components | {"transformer": copy.deepcopy(pipeline.transformer)})
    adapted.load_lora_weights(tensors, "ink")
    adapted.set_adapters("ink", 0.75)
    generator = torch.Generator().manual_seed(42)
    [expected] = adapted(
        "a cat", width=64, height=64, num_inference_steps=2, max_sequence_length=256, generator=generator
    ).images
    flags = ("-m", directory, "--rng", "cpu", "--lora-apply-mode", mode)
    assert (
        compute_psnr(sdcli.render_image(*flags, *LORA_PROMPT_FLAGS), expected) > 55
        and compute_psnr(sdcli.render_image(*flags), expected) < 40
    )


def test_a_dry_run_counts_the_layers_and_the_bytes(sdcli, sd1, lora_deltas):
    flags = ("-m", write_cast_model(sd1, torch.bfloat16), *tiny.QUICK_ARGUMENTS, "--dry-run", "--json")
    plain, patched = sdcli.expect_success(*flags), sdcli.expect_success(*flags, *LORA_PROMPT_FLAGS)
    assert f"{len(lora_deltas)} of {len(lora_deltas)} layers matched" in patched.err and "0 unmatched" in patched.err
    before, after = (outcome.json["components"]["diffusion"]["peak_bytes"] for outcome in (plain, patched))
    assert sum(after.values()) > sum(before.values())


def test_tag_and_hash_are_embedded_and_replayed(sdcli, sd1, lora_deltas):
    save_adapter("idle", create_lora_layer(LAYER, (64, 16))[0])
    image_path = sdcli.render_image("-m", sd1, "-p", "a <lora:ink:0.75>cat<lora:idle:0>")
    data = Path("ink.safetensors").read_bytes()
    digest = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()[:12]
    parameters = read_parameters(image_path)
    assert parameters.startswith("a <lora:ink:0.75>cat") and f'Lora hashes: "ink: {digest}"' in parameters
    Path("loras").mkdir()
    for name in ("ink", "idle"):
        shutil.move(f"{name}.safetensors", "loras")
    for flag in ("--lora-model-dir", "--model-dir"):
        report = sdcli.expect_success(
            "--from-image", image_path, "-m", sd1, flag, "loras", "-o", "a.png", "--json"
        ).json
        assert report["warnings"] == []
        assert compute_psnr(Path("a.png"), image_path) == IDENTICAL_PSNR
    assert "<lora:ink:0.75> (not in '.')" in sdcli.expect_failure("--from-image", image_path, "-m", sd1, "-o", "a.png")


def test_embedded_tag_cannot_name_lora_outside_directory(sdcli, sd1, lora_deltas):
    image_path = sdcli.render_image("-m", sd1, "-p", f"<lora:{Path('ink').absolute()}:1><lora:../here/ink:1>")
    assert (
        "'<lora:ink:1><lora:ink:1>'"
        in sdcli.expect_success("-M", "metadata", "--image", image_path, "--metadata-format", "command").out
    )


def test_jobs_load_once_for_each_set_of_loras(sdcli, sd1, lora_deltas, monkeypatch):
    prompts = ["a <lora:ink:1>cat", "a cat", "a dog<lora:ink:1>", "a <lora:absent:1>", "a <lora:ink:0.5>cat", "a dog"]
    Path("jobs.jsonl").write_text("".join(json.dumps({"prompt": prompt, "seed": 1}) + "\n" for prompt in prompts))
    loads, original_init = [], GenerationEngine.__init__
    monkeypatch.setattr(GenerationEngine, "__init__", lambda *arguments: loads.append(original_init(*arguments)))
    flags = ("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.jsonl", "-o", "job%d.png")
    outcome = sdcli(*flags)
    assert outcome.status == 1 and "1 of 6 jobs failed (line 4)" in outcome.err and len(loads) == 3
    assert "5 already there" in sdcli(*flags, "--resume").out
    for job_index in (0, 1, 2, 4):
        assert (
            compute_psnr(Path(f"job{job_index}.png"), sdcli.render_image("-m", sd1, "-p", prompts[job_index], "-s", 1))
            == IDENTICAL_PSNR
        )


def test_missing_lora_error_names_directory(sdcli, lora_deltas):
    assert f"is not in '{Path.cwd() / 'loras'}'" in sdcli.expect_failure(
        "-m", "no", *LORA_PROMPT_FLAGS, "--lora-model-dir", "loras"
    )
    assert "did you mean ink?" in sdcli.expect_failure("-m", "no", "-p", "<lora:Inc:1>")


def test_partially_matching_lora_requires_lora_partial(sdcli, sd1, lora_deltas):
    expected = sdcli.render_image("-m", sd1, *LORA_PROMPT_FLAGS)
    save_adapter("ink", load_file("ink.safetensors") | create_lora_layer("lora_unet_nowhere", (4, 4))[0])
    message = sdcli.expect_failure("-m", sd1, *LORA_PROMPT_FLAGS)
    assert (
        f"{len(lora_deltas)} of {len(lora_deltas) + 1} layers" in message
        and "nowhere" in message
        and "--lora-partial" in message
    )
    partial = sdcli.render_image("-m", sd1, *LORA_PROMPT_FLAGS, "--lora-partial")
    sdcli.expect_success("--from-image", partial, "-m", sd1)
    assert compute_psnr(partial, expected) == compute_psnr(Path("output.png"), expected) == IDENTICAL_PSNR


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ({"lora_down.weight": (2, 16)}, "lacks some of its tensors"),
        ({"lora_down.weight": (2, 16), "lora_up.weight": (64, 3)}, "incompatible shapes"),
        ({"lora_down.weight": (2, 16), "lora_up.weight": (32, 2)}, "is 32x16, and the model's is 64x16"),
        ({"lora_down.weight": (0, 16), "lora_up.weight": (64, 0)}, "which is invalid"),
        ({"lora_down.weight": (2, 16), "lora_up.weight": (64, 2), "alpha": (2,)}, "which is invalid"),
        ({"lora_down.weight": (2, 16), "lora_up.weight": (64, 2), "diff": (64, 16)}, "conflicting or missing tensors"),
        ({"oft_blocks": (8, 8, 4), "alpha": ()}, "incompatible shapes"),
        ({"oft_blocks": (3, 6, 4, 4)}, "incompatible shapes"),
        ({"oft_blocks": (4, 8, 8)}, "is 32x16, and the model's is 64x16"),
        ({"weight": (8,), "on_input": ()}, "is 64x8, and the model's is 64x16"),
        ({"hada_w1_a": (64, 2), "hada_w1_b": (2, 16), "diff_b": (64,)}, "hada_w1_a is unused"),
        ({"unknown": (8, 8)}, "not a supported LoRA type"),
        ({"q_layer.weight": (2, 16), "p_layer.weight": (64, 2), "lambda_layer": (1, 2)}, "uses T-LoRA"),
        ({"oft_R.weight": (4, 6)}, "uses PEFT's OFT"),
        ({"boft_R": (1, 4, 4, 4), "boft_s": (64, 1)}, "uses PEFT's BOFT"),
        ({"ia3_l": (64, 1)}, "uses PEFT's (IA)^3"),
        ({"lora_A": (2, 16), "lora_B": (64, 2), "lora_E": (2, 1)}, "uses AdaLoRA"),
    ],
)
def test_lora_without_matching_layers_fails_even_with_lora_partial(sdcli, sd1, shapes, reason):
    save_adapter("ink", {f"{LAYER}.{name}": sample_noise(*shape) for name, shape in shapes.items()})
    assert reason in sdcli.expect_failure("-m", sd1, *LORA_PROMPT_FLAGS, "--lora-partial")


def test_invalid_tags_and_files_are_rejected(sdcli, sd1, lora_deltas):
    for tag in ("<lora:ink:>", "<lora:ink:much>", "<lora:ink:1:1:4>", "<lora::1>", "<lora:ink:1e99>", "<lora:ink:1"):
        assert "<lora:NAME:" in sdcli.expect_failure("-m", sd1, "-p", tag)
    assert "move its tag to --prompt" in sdcli.expect_failure("-m", sd1, "-p", "a", "-n", "<lora:ink:1>")
    assert "high-noise model" in sdcli.expect_failure("-m", sd1, "-p", "<lora:|high_noise|ink:1>")
    assert "is a checkpoint" in sdcli.expect_failure("-m", sd1, "-p", f"<lora:{sd1}:1>")
    Path("ink.safetensors").write_bytes(Path("ink.safetensors").read_bytes()[:-9])
    assert "incomplete" in sdcli.expect_failure("-m", sd1, *LORA_PROMPT_FLAGS)
