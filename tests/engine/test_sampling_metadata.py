"""Sampling settings in a model file affect the image, and are preserved by --from-image and -M convert."""

import json
import shutil
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from dev.compare import compute_psnr
from dev.pipelines import BETAS
from sdcli.families.latent_config import get_tiny_vae_latent
from sdcli.families.model_loader import recognize_model
from sdcli.families.stable_diffusion.markers import PLAYGROUND_MEAN, PLAYGROUND_STD
from sdcli.options.models import ModelOptions
from sdcli.options.noise import compute_sigmas
from tests import oracles, tiny
from tests.engine import test_against_diffusers as unet_cases
from tests.engine import test_flow_families as flow_cases

IDENTICAL = float("inf")
MEAN, STD = [0.5, -0.25, 0.125, 0.0], [1.5, 0.75, 1.0, 2.0]


def write_checkpoint(source, metadata=None, tensors=None, config=None, name="annotated"):
    path = Path(f"{name}.safetensors")
    tiny.write_modified_copy(
        source, path, lambda stored: stored.update(tensors or {}), partial(save_file, metadata=metadata)
    )
    tiny.get_sidecar_path(path).write_text(json.dumps(tiny.SETTINGS | (config or {})))
    return path


def read_traits(path, **options):
    return recognize_model(ModelOptions(model=str(path), **options)).traits


def assert_reproducible(sdcli, image, model, *flags):
    assert (
        sdcli.expect_success("--from-image", image, "-m", model, "-o", "replayed.png", "--json").json["warnings"] == []
    )
    assert compute_psnr("replayed.png", image) == IDENTICAL
    sdcli.expect_success("-M", "convert", "-m", model, "-o", "converted.gguf")
    assert compute_psnr(sdcli.render_image("-m", "converted.gguf", *flags), image) == IDENTICAL


@pytest.mark.parametrize(
    ("metadata", "prediction", "zero_terminal_snr"),
    [
        ({"modelspec.prediction_type": "v"}, "v", False),
        ({"modelspec.prediction_type": "V-Prediction"}, "v", False),
        ({"modelspec.prediction_type": "epsilon"}, "eps", False),
        ({"modelspec.predict_key": "v"}, "v", False),
        ({"modelspec.architecture": "stable-diffusion-v2-768-v"}, "v", False),
        ({"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, "v", True),
        ({"ss_v_parameterization": "False", "ss_zero_terminal_snr": "False"}, "eps", False),
        ({"modelspec.prediction_type": "sample"}, "x0", False),
        ({"modelspec.prediction_type": "rectified_flow"}, "sd3_flow", False),
    ],
    ids=str,
)
def test_header_metadata_sets_the_prediction(sd1, metadata, prediction, zero_terminal_snr):
    traits = read_traits(write_checkpoint(sd1, metadata))
    assert (traits.prediction, traits.defaults.sampling.training.zero_terminal_snr) == (prediction, zero_terminal_snr)


def test_header_metadata_gives_the_image_of_marker_tensors(sdcli, sdxl):
    model = write_checkpoint(sdxl, {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"})
    marked = write_checkpoint(sdxl, tensors={"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, name="marked")
    image = sdcli.render_image("-m", model)
    assert compute_psnr(image, sdcli.render_image("-m", marked)) == IDENTICAL
    assert (
        compute_psnr(sdcli.render_image("-m", model, "--prediction", "eps"), sdcli.render_image("-m", sdxl))
        == IDENTICAL
    )
    assert_reproducible(sdcli, image, model)


def test_precedence_of_prediction_sources(sd1):
    metadata, config = {"modelspec.prediction_type": "sample"}, {"scheduler": {"prediction_type": "epsilon"}}
    Path("annotated.yaml").write_text('model:\n  params:\n    # parameterization: "eps"\n    parameterization: "v"\n')
    assert read_traits(write_checkpoint(sd1, metadata)).prediction == "v"
    assert read_traits(write_checkpoint(sd1, metadata, config=config)).prediction == "eps"
    assert read_traits(write_checkpoint(sd1, metadata, {"v_pred": torch.zeros(0)}, config)).prediction == "v"


def test_a_replaced_denoiser_keeps_the_markers_unless_it_has_its_own(sd1):
    model = write_checkpoint(sd1, tensors={"v_pred": torch.zeros(0)})
    denoiser = write_checkpoint(sd1, {"modelspec.prediction_type": "epsilon"}, name="denoiser")
    assert read_traits(model, diffusion_model=str(sd1)).prediction == "v"
    assert read_traits(model, diffusion_model=str(denoiser)).prediction == "eps"


def test_an_unknown_header_prediction_is_rejected(sdcli, sd1):
    model = write_checkpoint(sd1, {"modelspec.prediction_type": "score"})
    assert "prediction_type to 'score'" in sdcli.expect_failure("-m", model)
    assert read_traits(model, prediction="v").prediction == "v"


def test_edm_v_markers_set_the_sigma_range(sdxl):
    tensors = {"edm_vpred.sigma_max": torch.tensor(60.0), "edm_vpred.sigma_min": torch.tensor(0.01)}
    traits = read_traits(write_checkpoint(sdxl, tensors=tensors))
    assert (traits.prediction, traits.defaults.sampling.scheduler) == ("edm_v", "exponential")
    assert traits.defaults.sampling.training.edm == (0.01, 60, 1)


def test_playground_markers_equal_its_diffusers_configuration(sdcli, sdxl):
    tensors = {
        "edm_mean": torch.tensor(MEAN).view(1, 4, 1, 1),
        "edm_std": torch.tensor(STD).view(1, 4, 1, 1).bfloat16(),
    }
    scheduler = json.loads(diffusers.EDMDPMSolverMultistepScheduler().to_json_string())
    vae = tiny.SETTINGS["vae"] | {"latents_mean": MEAN, "latents_std": STD, "scaling_factor": 0.5}
    model = write_checkpoint(sdxl, tensors=tensors)
    configured = write_checkpoint(sdxl, config={"scheduler": scheduler, "vae": vae}, name="configured")
    image = sdcli.render_image("-m", model)
    assert compute_psnr(image, sdcli.render_image("-m", configured)) == IDENTICAL
    assert_reproducible(sdcli, image, model)


def test_playground_markers_without_values_mean_the_published_statistics(sdxl):
    tensors = {"edm_mean": torch.zeros(1, 4, 1, 1), "edm_std": torch.zeros(1, 4, 1, 1)}
    traits = read_traits(write_checkpoint(sdxl, tensors=tensors))
    assert (traits.prediction, traits.defaults.sampling.sampler, traits.defaults.sampling.scheduler) == (
        "edm",
        "dpm++2m",
        "karras",
    )
    assert traits.latent[2:4] == (tuple(PLAYGROUND_MEAN), tuple(2 * std for std in PLAYGROUND_STD))


def test_alphas_cumprod_sets_the_sigmas(sdcli, sd1):
    alphas = diffusers.EulerDiscreteScheduler(beta_schedule="linear").alphas_cumprod.double()
    model = write_checkpoint(sd1, tensors={"alphas_cumprod": alphas})
    expected = ((1 - alphas) / alphas).sqrt().tolist()
    assert compute_sigmas(read_traits(model).defaults.sampling.training) == pytest.approx(expected, rel=1e-9)
    assert_reproducible(sdcli, sdcli.render_image("-m", model), model)


@pytest.mark.parametrize("convert", [torch.Tensor.half, torch.Tensor.bfloat16, torch.zeros_like])
def test_a_standard_or_invalid_alphas_cumprod_changes_nothing(sd1, convert):
    alphas = convert(diffusers.EulerDiscreteScheduler(**BETAS).alphas_cumprod)
    assert read_traits(write_checkpoint(sd1, tensors={"alphas_cumprod": alphas})) == read_traits(sd1)


@pytest.mark.parametrize(
    ("scheduler_class", "config"),
    [
        (diffusers.EDMEulerScheduler, {"sigma_max": 400.0}),
        (diffusers.EDMEulerScheduler, {"sigma_max": 400.0, "prediction_type": "v_prediction"}),
        (diffusers.EulerDiscreteScheduler, {"beta_schedule": "linear", "timestep_spacing": "trailing"}),
        (diffusers.EulerDiscreteScheduler, BETAS | {"prediction_type": "sample"}),
        (diffusers.EulerDiscreteScheduler, BETAS | {"prediction_type": "v_prediction", "timestep_type": "continuous"}),
    ],
    ids=["edm", "edm_v", "trailing", "sample", "continuous"],
)
def test_unet_image_matches_diffusers(sdcli, scheduler_class, config):
    pipeline = oracles.build_pipeline("sdxl")
    pipeline.scheduler = scheduler_class(**config)
    pipeline.vae.register_to_config(latents_mean=MEAN, latents_std=STD, scaling_factor=1.0)
    pipeline.save_pretrained("model")
    image = sdcli.render_image("-m", "model", *unet_cases.FLAGS)
    assert compute_psnr(image, unet_cases.render_reference(pipeline)) > unet_cases.MIN_PSNR
    assert_reproducible(sdcli, image, "model", *unet_cases.FLAGS)


def test_force_zeros_for_empty_prompt_false_encodes_the_empty_prompt(sdcli):
    pipeline = oracles.build_pipeline("sdxl")
    pipeline.register_to_config(force_zeros_for_empty_prompt=False)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained("model")
    options = {"guidance_scale": 7, "generator": torch.Generator().manual_seed(5)} | unet_cases.PIPELINE_OPTIONS
    expected = pipeline(unet_cases.PROMPT, **options).images[0]
    assert compute_psnr(sdcli.render_image("-m", "model", *unet_cases.FLAGS, "-n", ""), expected) > unet_cases.MIN_PSNR


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("sd3", {"stochastic_sampling": True}),
        ("sd3", {"invert_sigmas": True}),
        ("flux1-schnell", {"use_karras_sigmas": True}),
        ("flux2-klein", {"use_exponential_sigmas": True}),
    ],
    ids=str,
)
def test_flow_image_matches_diffusers(sdcli, flow, monkeypatch, name, config):
    pipeline, directory = flow(name)
    monkeypatch.setattr(
        pipeline, "scheduler", type(pipeline.scheduler).from_config(pipeline.scheduler.config, **config)
    )
    shutil.copytree(directory, name)
    pipeline.scheduler.save_pretrained(Path(name, "scheduler"))
    negative_prompt = None if name in flow_cases.UNGUIDED_MODELS else flow_cases.NEGATIVE_PROMPT
    generator = torch.Generator().manual_seed(5)
    pipeline.scheduler.step = partial(pipeline.scheduler.step, generator=generator)  # the pipelines do not pass it
    options = flow_cases.CASES[name] | {"negative_prompt": negative_prompt, "generator": generator}
    expected = flow_cases.render_reference(pipeline, **options)
    image = sdcli.render_image("-m", name, *flow_cases.get_flags(name))
    assert compute_psnr(image, expected) > flow_cases.MIN_PSNR
    assert_reproducible(sdcli, image, name, *flow_cases.get_flags(name))


def test_tiny_vae_gets_sdxl_latents_from_playground(sdxl):
    markers = {"edm_mean": torch.tensor(MEAN).view(1, 4, 1, 1), "edm_std": torch.tensor(STD).view(1, 4, 1, 1)}
    latent = get_tiny_vae_latent(read_traits(write_checkpoint(sdxl, tensors=markers)).latent)
    assert latent.mean == pytest.approx([0.13025 * mean for mean in MEAN])
    assert latent.std == pytest.approx([0.13025 * std / 0.5 for std in STD])
    assert get_tiny_vae_latent(read_traits(sdxl).latent)[2:4] == ((0,), (1,))
