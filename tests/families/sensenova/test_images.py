"""End-to-end tests of SenseNova against DiffSynth."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dev.compare import compute_psnr, load_pixels
from sdcli.planning import planner
from sdcli.planning.memory_strategies import MemoryStrategy
from tests import tiny
from tests.families.sensenova import oracle
from tests.sim.gpu import Simulation

PROMPT = 'a (café) [sign] {0} BREAK that says "開 OPEN" before a </img> tag, at dusk \U0001f319'
FLAGS = ("-p", PROMPT, "--steps", 3, "-W", 160, "-H", 96, "-s", 5, "--rng", "cpu")
IDENTICAL = float("inf")


def render_reference(pipeline, **options):
    default_options = {"num_inference_steps": 3, "width": 160, "height": 96, "seed": 5, "rand_device": "cpu"}
    pixels = pipeline(PROMPT, **default_options | options, progress_bar_cmd=list)
    assert pixels.std() > 20 and np.isin(pixels, (0, 255)).mean() < 0.2
    return pixels


def assert_equal_after_rounding(pixels, path):
    assert np.abs(load_pixels(path) - pixels).max() < 0.51


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), {}),
        (("--cfg-scale", 1, "--flow-shift", 1.5), {"cfg_scale": 1, "shift": 1.5}),
        (("-W", 250, "-H", 500, "--steps", 2), {"width": 256, "height": 512, "num_inference_steps": 2}),
    ],
)
def test_image_matches_diffsynth(sdcli, pipeline, model_directory, flags, options):
    assert_equal_after_rounding(
        render_reference(pipeline, **options), sdcli.render_image("-m", model_directory, *FLAGS, *flags)
    )


def test_a_negative_prompt_is_a_bare_user_turn(sdcli, pipeline, model_directory, monkeypatch):
    """DiffSynth's negative prompt is always empty, so its prompt builder is patched."""
    build_prompt = oracle.import_pipeline_module().build_conversation_prompt
    monkeypatch.setattr(
        oracle.import_pipeline_module(),
        "build_conversation_prompt",
        lambda text, **extra: build_prompt(text or "dull", **extra),
    )
    assert_equal_after_rounding(
        render_reference(pipeline), sdcli.render_image("-m", model_directory, *FLAGS, "-n", "dull")
    )


@pytest.mark.parametrize("embeds_noise_scale", [True, False])
def test_config_json_settings_match_diffsynth(sdcli, embeds_noise_scale):
    noise = {"noise_scale_base_image_seq_len": 2, "noise_scale_max_value": 2.0}  # this size reaches the maximum
    backbone = {"rope_theta": 100, "rope_theta_hw": 30.0, "rms_norm_eps": 0.01}
    pipeline = oracle.build_pipeline(
        **noise, **backbone, num_hidden_layers=1, add_noise_scale_embedding=embeds_noise_scale
    )
    model_directory = oracle.save_shards(pipeline.dit.state_dict(), Path("model"), noise | {"llm_config": backbone})
    assert_equal_after_rounding(render_reference(pipeline), sdcli.render_image("-m", model_directory, *FLAGS))


def test_velocity_is_divided_by_a_sigma_of_at_least_0_02(sdcli, pipeline, model_directory, monkeypatch):
    """As in sd-cli; DiffSynth has no such floor. At this shift the last step starts at 0.005."""
    predict_velocity = pipeline.model_fn

    def predict_with_sigma_floor(timestep, **inputs):
        return predict_velocity(timestep=timestep, **inputs) * min(timestep / 20, 1)

    image = sdcli.render_image("-m", model_directory, *FLAGS, "--flow-shift", 0.01)
    assert np.abs(load_pixels(image) - render_reference(pipeline, shift=0.01)).max() > 5
    monkeypatch.setattr(pipeline, "model_fn", predict_with_sigma_floor)
    assert_equal_after_rounding(render_reference(pipeline, shift=0.01), image)


def test_skip_layer_guidance_matches_diffsynth(sdcli, pipeline, model_directory, monkeypatch):
    predict_guided, backbone = pipeline.cfg_guided_model_fn, pipeline.dit.language_model.model

    def predict_with_skipped_layers(model, scale, *inputs, **extra):
        conditional = predict_guided(model, 1, *inputs, **extra)
        layers, backbone.layers = backbone.layers, backbone.layers[::2]
        skipped, backbone.layers = predict_guided(model, 1, *inputs, **extra), layers
        return predict_guided(model, scale, *inputs, **extra) + 0.5 * (conditional - skipped)

    monkeypatch.setattr(pipeline, "cfg_guided_model_fn", predict_with_skipped_layers)
    flags = ("--slg-scale", 0.5, "--skip-layers", 1, "--skip-layer-end", 1)
    assert_equal_after_rounding(render_reference(pipeline), sdcli.render_image("-m", model_directory, *FLAGS, *flags))


def test_index_single_file_and_prefixed_file_give_the_same_image(sdcli, pipeline, model_directory):
    tensors, expected = pipeline.dit.state_dict(), sdcli.render_image("-m", model_directory, *FLAGS)
    save_file({f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}, "prefixed.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "lm_head" not in name}, "one.safetensors")
    for files in (
        ("-m", model_directory / "model.safetensors.index.json"),
        ("-m", "one.safetensors"),
        ("--diffusion-model", "prefixed.safetensors"),
    ):
        assert compute_psnr(sdcli.render_image(*files, *FLAGS), expected) == IDENTICAL


def test_streamed_equals_resident(sdcli, model_directory, monkeypatch):
    arguments = ("-m", model_directory, *FLAGS)
    resident = sdcli.render_image(*arguments)
    for flags in (("--params-backend", "disk"), ("--params-backend", "disk", "--disable-prefetch")):
        assert compute_psnr(sdcli.render_image(*arguments, *flags), resident) == IDENTICAL
    for flags in (("--offload-to-cpu",), ("--split-mode", "row")):
        with Simulation(tiny.GIB, tiny.GIB) as simulation:
            placement = ("--backend", "cuda0&cuda1", "--dtype", "f32", *flags)
            assert compute_psnr(sdcli.render_image(*arguments, *placement, machine=simulation.machine), resident) > 70
    monkeypatch.setattr(planner, "iter_strategies", lambda *_: [MemoryStrategy(sequential_branches=True)])
    assert compute_psnr(sdcli.render_image(*arguments), resident) > 70


@pytest.mark.parametrize("flags", [("--dtype", "bf16"), ("--type", "q8_0")])
def test_lower_precision_gives_a_similar_image(sdcli, model_directory, flags):
    exact, approximate = (sdcli.render_image("-m", model_directory, *FLAGS, *extra) for extra in ((), flags))
    assert 35 < compute_psnr(approximate, exact) < 70


def test_from_image_reproduces_the_image(sdcli, model_directory):
    first = sdcli.render_image(
        "-m", model_directory, *FLAGS, "--sampling-method", "euler_a", "--flow-shift", 2, "--scheduler", "beta"
    )
    sdcli.expect_success("--from-image", first, "-m", model_directory, "-o", "again.png")
    assert compute_psnr("again.png", first) == IDENTICAL


def test_jobs_do_not_share_a_prefix_cache(sdcli, model_directory):
    jobs = [{"prompt": "a cat"}, {"prompt": "a dog", "negative-prompt": "a cat", "width": 96}]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    sdcli.expect_success("-m", model_directory, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.jsonl", "-o", "job%d.png")
    single_images = (
        sdcli.render_image("-m", model_directory),
        sdcli.render_image("-m", model_directory, "-p", "a dog", "-n", "a cat", "-W", 96),
    )
    assert [compute_psnr(*pair) for pair in zip(sorted(Path().glob("job*.png")), single_images, strict=True)] == [
        IDENTICAL,
        IDENTICAL,
    ]


def test_nan_weights_are_reported(sdcli, pipeline):
    tensors = pipeline.dit.state_dict()
    tensors["language_model.model.layers.2.self_attn.k_norm.weight"] = torch.full((16,), torch.nan)
    save_file(tensors, "damaged.safetensors")
    assert "(te) gave NaN" in sdcli.expect_failure("-m", "damaged.safetensors", *tiny.QUICK_ARGUMENTS)
