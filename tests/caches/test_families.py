"""TeaCache in each transformer architecture. The weights are random, so masks choose the steps to reuse."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from dev.compare import compute_psnr, load_pixels
from sdcli.runtime.weight_streaming import WeightStream
from sdcli.sampling.caches.teacache import TeaCacheState
from tests import tiny
from tests.families.hunyuan_image.conftest import model_directories, undistilled_weights, weights  # noqa: F401
from tests.families.sensenova.conftest import model_directory, pipeline  # noqa: F401
from tests.families.wan.conftest import wan  # noqa: F401
from tests.sim.gpu import Simulation

TEACACHE = ("--cache-mode", "teacache")
NEVER_REUSE = (*TEACACHE, "--cache-option", "threshold=0,coefficients=1:0")
ALWAYS_REUSE = (*TEACACHE, "--cache-option", "threshold=1e6,coefficients=1:0")
LATER_BLOCKS = r"(blocks|\.layers)\.1\.(?!mlp.experts)|single_blocks"  # which experts are read depends on the input
T5_MODELS = ("flux1-dev", "chroma", "sd3.5")
FLOW_MODELS, WAN_MODELS = (
    (*T5_MODELS, "flux2-dev", "flux2-klein", "z-image-turbo", "qwen-image", "longcat"),
    ("t2v", "vace", "t2v-a14b"),
)
FAMILIES = (*FLOW_MODELS, *WAN_MODELS, "sensenova", "hunyuan")


@pytest.fixture
def render(sdcli, request):
    """A function that generates with the named model, and returns the path of the last frame."""

    def run_model(name, *flags, **options):
        if name in WAN_MODELS:
            model = (
                request.getfixturevalue("wan")(name)[1],
                "-M",
                "vid_gen",
                "--video-frames",
                5,
                "--model-args",
                "text_length=16",
            )
        elif name in FLOW_MODELS:
            model = request.getfixturevalue("flow")(name)[1], *["--model-args", "text_length=16"] * (name in T5_MODELS)
        elif name == "sensenova":
            model = [request.getfixturevalue("model_directory")]
        else:
            model = [request.getfixturevalue("model_directories")["base"]]
        output_directory = Path(f"run{len(list(Path().iterdir()))}")
        common_flags = *tiny.QUICK_ARGUMENTS, "--steps", 3, "--cfg-scale", 2, "-o", output_directory / "%d.png"
        run_model.log = sdcli.expect_success("-m", *model, *common_flags, *flags, **options).err
        return max(output_directory.iterdir())

    return run_model


@pytest.mark.parametrize("name", FAMILIES)
def test_zero_threshold_gives_the_uncached_image(render, name):
    exact = render(name)
    assert load_pixels(exact).std() > 5 and compute_psnr(render(name, *NEVER_REUSE), exact) == math.inf
    assert set(re.findall(r"teacache reused (\d+)/", render.log)) == {"0"}


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"t2v-a14b"}))
def test_reused_value_is_the_residual_of_the_blocks(render, name):
    """A step between equal sigmas leaves the input unchanged, so reusing its residual is exact."""
    sigmas = "--sigmas", "0.9,0.9,0.4,0", "--sampling-method", "euler"
    exact = render(name, *sigmas)
    assert np.abs(load_pixels(render(name, *sigmas, *ALWAYS_REUSE)) - load_pixels(exact)).max() <= 1
    assert "teacache reused 1/3 steps" in render.log


def test_each_expert_starts_with_an_empty_cache(render):
    render("t2v-a14b", *ALWAYS_REUSE, "--high-noise-steps", 4)
    assert re.findall(r"teacache reused (\S+)", render.log) == ["2/4", "1/3"]


def test_mask_indexes_the_steps_of_both_experts(render):
    render("t2v-a14b", *NEVER_REUSE, "--high-noise-steps", 4, "--scm-mask", "1,1,1,1,1,0,1", "--scm-policy", "static")
    assert re.findall(r"teacache reused (\S+)", render.log) == ["0/4", "1/3"]


def test_modulated_input_matches_the_first_block_in_diffusers(render, flow, monkeypatch):
    actual, expected, original_method, reference = [], [], TeaCacheState.lookup_residual, flow("flux1-dev")[0]
    monkeypatch.setattr(
        TeaCacheState, "lookup_residual", lambda *arguments: actual.append(arguments[-1]) or original_method(*arguments)
    )
    render("flux1-dev", *NEVER_REUSE, "--cfg-scale", 1, "-s", 5, "--rng", "cpu")
    with reference.transformer.transformer_blocks[0].norm1.register_forward_hook(
        lambda *arguments: expected.append(arguments[2][0])
    ):
        size = {"width": 64, "height": 64, "max_sequence_length": 16}
        reference("a cat", num_inference_steps=3, generator=torch.Generator().manual_seed(5), **size)
    torch.testing.assert_close(torch.stack(actual), torch.cat(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["flux1-dev", "z-image-turbo", "t2v", "sensenova", "hunyuan"])
def test_reused_step_fetches_no_skipped_block(render, monkeypatch, name):
    fetched_names, fetch = [], WeightStream.fetch_weight
    monkeypatch.setattr(
        WeightStream, "fetch_weight", lambda stream, weight: fetched_names.append(weight) or fetch(stream, weight)
    )

    def record_fetches(steps):
        fetched_names.clear()
        path = render(name, *ALWAYS_REUSE, "--steps", steps, "--params-backend", "diffusion=disk")
        return path, [weight_name for weight_name in fetched_names if re.search(LATER_BLOCKS, weight_name)]

    (_, without_reuse), (streamed, with_reuse) = record_fetches(2), record_fetches(5)
    assert "reused 3/5" in render.log and with_reuse == without_reuse != []
    assert compute_psnr(streamed, render(name, *ALWAYS_REUSE, "--steps", 5)) == math.inf


def test_teacache_on_two_gpus_matches_one_device(render):
    with Simulation(tiny.GIB, tiny.GIB) as simulation:
        split_image = render(
            "flux1-dev", *ALWAYS_REUSE, "--backend", "cuda0&cuda1", "--dtype", "f32", machine=simulation.machine
        )
    assert compute_psnr(split_image, render("flux1-dev", *ALWAYS_REUSE)) > 50


def test_teacache_supports_skip_layer_guidance_and_two_call_samplers(render):
    flags = "--slg-scale", 2, "--skip-layers", "[1]", "--skip-layer-end", 1, "--sampling-method", "heun", "--steps", 4
    assert compute_psnr(render("sd3.5", *flags, *NEVER_REUSE), render("sd3.5", *flags)) == math.inf
    render("sd3.5", *flags, *ALWAYS_REUSE)
    assert "reused 2/4" in render.log


@pytest.mark.parametrize(
    ("name", "source_families"), [("flux1-dev", []), ("chroma", ["FLUX.1"]), ("flux2-dev", ["Qwen-Image"])]
)
def test_a_borrowed_polynomial_is_logged(render, name, source_families):
    render(name, *TEACACHE)
    assert re.findall(r"borrowed from ([^,]+)", render.log) == source_families
    render(name, *NEVER_REUSE)
    assert "borrowed" not in render.log


def test_fit_accumulates_over_the_batch_and_logs_a_valid_option(render):
    fit_image = render("flux1-dev", *TEACACHE, "--cache-option", "fit=1", "-b", 3)
    fits = re.findall(r"fitted to (\d+) pairs: --cache-option (\S+)", render.log)
    assert [count for count, _ in fits] == ["8", "12"] and "needs 5 pairs for a fit and has 4" in render.log
    assert compute_psnr(fit_image, render("flux1-dev", "-b", 3)) == math.inf
    render("flux1-dev", *TEACACHE, "--cache-option", fits[-1][1])
    assert "teacache reused" in render.log
