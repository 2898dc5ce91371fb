"""--fast and the step cache flags, through the CLI."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dev import synth
from dev.compare import compute_psnr
from tests import tiny
from tests.adapters.files import create_lora_layer, save_adapter

DEMO = ("-m", "demo", "-p", "a red circle on a blue background")
requires_int8 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs an x86 CPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose layers are wide enough for quantization blocks of 32 values."""
    unet = synth.make_unet_config((32, 64), (1, 1), (2, 2), 16, blocks=1, groups=4)
    return tiny.write_checkpoint({**tiny.SD1, synth.UNET: unet}, tmp_path_factory.mktemp("models") / "sd1.safetensors")


@requires_int8
def test_fast_meets_the_minimum_psnr_on_the_demo_model(sdcli):
    sdcli.expect_success(*DEMO, "-o", "exact.png")
    result = sdcli.expect_success(*DEMO, "--fast", "--json", "-o", "fast.png")
    reused_count = result.json["outputs"][0]["reused_steps"]
    assert (
        reused_count >= 5
        and f"forecast reused {reused_count}/20 steps" in result.err
        and "eight-bit products" in result.err
    )
    sdcli.expect_success(*DEMO, "--steps", 20 - reused_count, "-o", "fewer.png")
    assert compute_psnr(Path("fast.png"), Path("exact.png")) > max(
        30, compute_psnr(Path("fewer.png"), Path("exact.png"))
    )


@requires_int8
@pytest.mark.parametrize("weight_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("prompt", ["a cat", "a cat<lora:ink:1>"])
def test_8bit_matmuls_match_for_resident_and_streamed_weights(sdcli, model, weight_type, prompt):
    tensors = {}
    for name, weight in load_file(model).items():
        if name.startswith(synth.UNET) and "transformer_blocks" in name and weight.ndim == 2:
            module = "lora_unet_" + name.removeprefix(synth.UNET).removesuffix(".weight").replace(".", "_")
            tensors |= create_lora_layer(module, weight.shape)[0]
    save_adapter("ink", tensors)
    sdcli.expect_success("-M", "convert", "-m", model, "--type", weight_type, "-o", "model.gguf")
    flags = "-m", "model.gguf", "-p", prompt, "--cfg-scale", 1
    exact, fast = sdcli.render_image(*flags), sdcli.render_image(*flags, "--fast")
    assert 35 < compute_psnr(fast, exact) < math.inf
    assert compute_psnr(sdcli.render_image(*flags, "--fast", "--params-backend", "disk"), fast) == math.inf
    if "lora" in prompt:
        assert compute_psnr(sdcli.render_image(*flags, "-p", "a cat", "--fast"), exact) < compute_psnr(fast, exact) - 10


@requires_int8
@pytest.mark.parametrize("extra_flags", [(), ("--circular",), ("--type", "q4_0", "--tensor-type-rules", "weight=q4_0")])
def test_deep_unet_uses_8bit_convolutions(sdcli, tmp_path, extra_flags):
    unet = synth.make_unet_config((8, 8, 64, 64), (1, 0, 0, 0), (2,) * 4, 16, blocks=1, groups=4)
    deep_model = tiny.write_checkpoint(tiny.SD1 | {synth.UNET: unet}, tmp_path / "deep.safetensors")
    flags = "-m", deep_model, "-W", 128, "-H", 192, "--cfg-scale", 2, *extra_flags
    fast = sdcli.render_image(*flags, "--fast")
    assert 35 < compute_psnr(fast, sdcli.render_image(*flags)) < math.inf
    assert compute_psnr(sdcli.render_image(*flags, "--fast", "--params-backend", "disk"), fast) == math.inf


@requires_int8
@pytest.mark.parametrize("name", ["flux1-schnell", "z-image-turbo"])
def test_fast_enables_no_cache_for_few_step_models(sdcli, flow, name):
    flags = "-m", flow(name)[1], *["--model-args", "text_length=16"] * (name == "flux1-schnell")
    assert 30 < compute_psnr(sdcli.render_image(*flags, "--fast"), sdcli.render_image(*flags)) < math.inf
    assert "reused" not in sdcli.expect_success(*tiny.QUICK_ARGUMENTS, *flags, "--steps", 12, "--fast").err


@pytest.mark.parametrize(
    ("flags", "cache"),
    [
        ("--steps 12", "forecast"),
        ("--steps 11", ""),
        ("--steps 12 --cache-mode none", ""),
        ("--cache-mode ucache",) * 2,
    ],
)
def test_fast_selects_the_cache_by_step_count_and_flags(sdcli, sd1, flags, cache):
    log = sdcli.expect_success(*tiny.QUICK_ARGUMENTS, "-m", sd1, "--fast", *flags.split()).err
    assert re.findall(r"(\w+) reused \d+/", log) == cache.split()[-1:] and "eight-bit products" in log


@pytest.mark.parametrize(
    ("flags", "expected_metadata"),
    [
        ("--fast --steps 12", "Fast: true"),
        ("--fast --steps 12 --cache-mode none", "Cache: none"),
        ("--steps 6 --cache-mode spectrum --cache-option warmup=2,w=0.9", 'Cache options: "warmup=2,w=0.9"'),
        ("--steps 4 --cache-mode easycache --scm-mask 1,1,0,1 --scm-policy static", 'SCM: "1,1,0,1"'),
    ],
)
def test_cache_flags_are_embedded_and_replayed(sdcli, sd1, flags, expected_metadata):
    first = sdcli.render_image("-m", sd1, *flags.split())
    with Image.open(first) as image:
        assert expected_metadata in image.info["parameters"]
    sdcli.expect_success("--from-image", first, "-m", sd1, "-o", "again.png")
    assert (
        compute_psnr(Path("again.png"), first)
        == math.inf
        > compute_psnr(first, sdcli.render_image("-m", sd1, "--steps", 12))
    )


def test_cache_state_is_not_shared_between_jobs(sdcli, sd1):
    flags = "-m", sd1, "--steps", 8, "--cache-mode", "forecast", "--cache-option", "threshold=9"
    Path("jobs.jsonl").write_text("".join(json.dumps({"seed": seed}) + "\n" for seed in (1, 2)))
    lines = sdcli.expect_success(
        *tiny.QUICK_ARGUMENTS, *flags, "--jobs", "jobs.jsonl", "--json", "-o", "job%d.png"
    ).out.splitlines()
    assert [json.loads(line)["outputs"][0]["reused_steps"] for line in lines[:2]] == [2, 2]
    assert compute_psnr(Path("job1.png"), sdcli.render_image(*flags, "-s", 2)) == math.inf


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--cache-mode tea", "supported values are"),
        ("--cache-option threshold=1", "require --cache-mode"),
        ("--scm-mask 1,0", "require --cache-mode"),
        ("--cache-mode teacache", "does not support this model"),
        ("--cache-mode ucache --cache-option limit=1", "no key 'limit'"),
        ("--cache-mode ucache --cache-option threshold=-1", "threshold: expected a number from 0"),
        ("--cache-mode ucache --cache-option threshold=nan", "threshold: expected a number from 0"),
        ("--cache-mode ucache --cache-option start=0.6,end=0.5", "start=0.6 must be less than end=0.5"),
        ("--cache-mode ucache --cache-option order=1", "ucache has no key 'order'"),
        ("--cache-mode spectrum --cache-option window=0", "window: expected an integer from 1"),
        ("--cache-mode teacache --cache-option coefficients=1:x", "coefficients: expected a number"),
        ("--cache-mode dbcache --scm-mask 1,2", "--scm-mask"),
        ("--cache-mode dbcache --scm-policy static", "requires --scm-mask"),
    ],
)
def test_invalid_cache_flags_are_rejected(sdcli, sd1, flags, expected_message):
    assert expected_message in sdcli.expect_failure(*tiny.QUICK_ARGUMENTS, "-m", sd1, *flags.split())
