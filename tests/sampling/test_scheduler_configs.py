"""A scheduler configuration's keys give the sigmas of the diffusers scheduler that it describes."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

from dev.pipelines import BETAS
from sdcli.checkpoints.tensors import Checkpoint
from sdcli.errors import SdcliError
from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.flow_spec import make_constant_shift, make_euler_sampling
from sdcli.families.flux1.spec import FLUX_FLOW
from sdcli.families.stable_diffusion.schedule import read_sampling, resolve_prediction
from sdcli.generation.sampling_resolution import SamplingCapabilities, resolve_sampling
from sdcli.options.sampling import SamplingOptions
from sdcli.sampling.loop import build_sigma_schedule
from sdcli.sampling.parameterizations import build_parameterization

STEPS, IMAGE_SEQ_LEN = 7, 1000
Euler, Dpm = diffusers.EulerDiscreteScheduler, diffusers.DPMSolverMultistepScheduler
FlowEuler = diffusers.FlowMatchEulerDiscreteScheduler


def make_denoiser(config):
    config = config if isinstance(config, dict) else json.loads(config.to_json_string())
    return SimpleNamespace(source=Checkpoint(Path("model"), {}, settings={"scheduler": config}))


def resolve_unet(config, prediction=None, **flags):
    denoiser = make_denoiser(config)
    prediction = resolve_prediction(denoiser, prediction) or "eps"
    defaults = read_sampling(denoiser, prediction, can_clip=True)
    settings = resolve_sampling(SamplingOptions(steps=STEPS, **flags), defaults, SamplingCapabilities())
    return settings, build_sigma_schedule(build_parameterization(prediction, settings), settings, IMAGE_SEQ_LEN)


def resolve_flow(config, flow=FLUX_FLOW, default_scheduler="flux", **flags):
    defaults = apply_flow_config(make_euler_sampling(STEPS, 1, flow, default_scheduler), make_denoiser(config), None)
    settings = resolve_sampling(SamplingOptions(**flags), defaults, SamplingCapabilities())
    return settings, build_sigma_schedule(build_parameterization("flow", settings), settings, IMAGE_SEQ_LEN)


def integrate_beta_quantile(probability, alpha=0.6, beta=0.6):
    """A substitute for SciPy's ppf. With x = sin(angle)^2 the density has no singularity."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    midpoints = (angles[1:] + angles[:-1]) / 2
    cumulative = np.cumsum([0, *np.sin(midpoints) ** (2 * alpha - 1) * np.cos(midpoints) ** (2 * beta - 1)])
    return math.sin(np.interp(probability, cumulative / cumulative[-1], angles)) ** 2


@pytest.fixture
def scipy_substitute(monkeypatch):
    scipy = SimpleNamespace(stats=SimpleNamespace(beta=SimpleNamespace(ppf=integrate_beta_quantile)))
    for scheduler_class in (Euler, Dpm, FlowEuler):
        monkeypatch.setattr(f"{scheduler_class.__module__}.scipy", scipy, raising=False)
        monkeypatch.setattr(f"{scheduler_class.__module__}.is_scipy_available", lambda: True)


@pytest.mark.usefixtures("scipy_substitute")
@pytest.mark.parametrize(
    ("scheduler_class", "config", "expected_scheduler"),
    [
        (Euler, {}, "discrete"),
        (Euler, {"beta_schedule": "linear"}, "discrete"),
        (Euler, {"beta_start": 0.0001, "beta_end": 0.02}, "discrete"),
        (Euler, {"trained_betas": np.linspace(0.001, 0.01, 1000).tolist()}, "discrete"),
        (Euler, {"num_train_timesteps": 601}, "discrete"),
        (Euler, {"use_karras_sigmas": True}, "karras"),
        (Euler, {"use_exponential_sigmas": True}, "exponential"),
        (Euler, {"use_beta_sigmas": True}, "publisher"),
        (Euler, {"timestep_spacing": "trailing"}, "publisher"),
        (Euler, {"timestep_spacing": "leading", "use_karras_sigmas": True}, "publisher"),
        (Euler, {"use_karras_sigmas": True, "sigma_min": 0.1, "sigma_max": 9.0}, "publisher"),
        (Euler, {"final_sigmas_type": "sigma_min", "timestep_spacing": "trailing"}, "publisher"),
        (Dpm, {"use_karras_sigmas": True, "timestep_spacing": "leading"}, "karras"),
        (Dpm, {"use_lu_lambdas": True}, "exponential"),
        (Dpm, {"use_beta_sigmas": True, "timestep_spacing": "trailing"}, "publisher"),
        (Dpm, {"beta_schedule": "squaredcos_cap_v2", "lambda_min_clipped": -5.1}, "publisher"),
        (diffusers.EDMEulerScheduler, {}, "karras"),
        (diffusers.EDMEulerScheduler, {"sigma_max": 50.0, "sigma_min": 0.01, "rho": 3.0}, "publisher"),
        (diffusers.EDMDPMSolverMultistepScheduler, {"sigma_schedule": "exponential"}, "exponential"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_unet_sigmas_match_diffusers(scheduler_class, config, expected_scheduler):
    reference = scheduler_class(**config if "EDM" in scheduler_class.__name__ else BETAS | config)
    reference.set_timesteps(STEPS)
    settings, sigmas = resolve_unet(reference)
    assert settings.scheduler == expected_scheduler
    assert sigmas == pytest.approx(reference.sigmas.tolist(), rel=1e-4)


@pytest.mark.parametrize("scheduler_class", [Euler, Dpm])
def test_leading_spacing_is_available_but_not_the_default(scheduler_class):
    reference = scheduler_class(**BETAS, timestep_spacing="leading")
    reference.set_timesteps(STEPS)
    assert resolve_unet(reference)[1] == resolve_unet({})[1]
    assert resolve_unet(reference, scheduler="publisher")[1] == pytest.approx(reference.sigmas.tolist(), rel=1e-4)


def test_consistency_scheduler_selects_its_sampler_and_timesteps():
    reference = diffusers.LCMScheduler(original_inference_steps=30)
    reference.set_timesteps(STEPS)
    settings, sigmas = resolve_unet(reference)
    alphas = reference.alphas_cumprod[reference.timesteps]
    assert (settings.sampler, settings.scheduler) == ("lcm", "lcm")
    assert sigmas[:-1] == pytest.approx(((1 - alphas) / alphas).sqrt().tolist(), rel=1e-4)


FLOW_CONFIGS = [
    {"shift": 2.0},
    {"shift": 2.0, "use_karras_sigmas": True},
    {"shift": 2.0, "use_exponential_sigmas": True},
    {"shift": 2.0, "use_beta_sigmas": True},
    {"shift": 2.0, "shift_terminal": 0.0},
    {"use_dynamic_shifting": True, "use_beta_sigmas": True, "shift_terminal": 0.1},
    {"use_dynamic_shifting": True, "time_shift_type": "linear"},
    {"use_dynamic_shifting": True, "base_shift": 0.0, "max_image_seq_len": 2048},
]


@pytest.mark.usefixtures("scipy_substitute")
@pytest.mark.parametrize("config", FLOW_CONFIGS, ids=",".join)
@pytest.mark.parametrize("family", ["flux1", "flux2", "sd3"])
def test_flow_sigmas_match_diffusers(family, config):
    reference = FlowEuler(**config)
    shift_parameters = (
        reference.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    )
    mu = (
        compute_empirical_mu(IMAGE_SEQ_LEN, STEPS)
        if family == "flux2"
        else calculate_shift(IMAGE_SEQ_LEN, *shift_parameters)
    )
    reference.set_timesteps(STEPS, mu=mu, sigmas=None if family == "sd3" else np.linspace(1, 1 / STEPS, STEPS))
    flow = make_constant_shift(3, ends_at_sigma_min=True) if family == "sd3" else FLUX_FLOW
    _, sigmas = resolve_flow(reference, flow, "flux2" if family == "flux2" else "publisher")
    assert sigmas == pytest.approx(reference.sigmas.tolist(), abs=2e-6)


def test_unipc_karras_flow_sigmas_match_diffusers():
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "use_karras_sigmas": True}
    reference = diffusers.UniPCMultistepScheduler(**options)
    reference.set_timesteps(STEPS)
    assert resolve_flow(reference)[1] == pytest.approx(reference.sigmas.tolist(), abs=1e-5)


def test_the_scheduler_class_decides_between_shift_and_flow_shift():
    for class_name, shift in (("FlowMatchEulerDiscreteScheduler", 2), ("UniPCMultistepScheduler", 5)):
        config = {"_class_name": class_name, "shift": 2, "flow_shift": 5}
        assert resolve_flow(config)[1] == pytest.approx(resolve_flow({"shift": shift})[1])


def test_explicit_flags_override_the_configuration():
    config = {"shift": 2, "use_karras_sigmas": True, "stochastic_sampling": True}
    assert (resolve_flow(config)[0].sampler, resolve_flow(config)[0].scheduler) == ("lcm", "publisher")
    assert resolve_flow(config, sampling_method="heun")[0].sampler == "heun"
    assert resolve_flow(config, scheduler="simple")[1] == resolve_flow({}, scheduler="simple")[1]
    assert resolve_flow(config, flow_shift=0)[1][-2] == pytest.approx(1 / STEPS)
    assert resolve_unet({"use_karras_sigmas": True}, scheduler="discrete")[1] == resolve_unet({})[1]
    assert resolve_unet(diffusers.EDMEulerScheduler(), "eps")[1] == resolve_unet({})[1]


@pytest.mark.parametrize(
    ("resolve", "config", "override"),
    [
        (resolve_unet, {"thresholding": True}, {"sampling_method": "euler"}),
        (resolve_unet, {"clip_sample": True, "_class_name": "DDIMScheduler"}, {"sampling_method": "euler"}),
        (resolve_unet, {"interpolation_type": "log_linear"}, {"scheduler": "karras"}),
        (resolve_unet, {"prediction_type": "score"}, {"prediction": "eps"}),
        (resolve_flow, {"scale_factors": [2]}, {"sampling_method": "euler"}),
        (resolve_flow, {"use_beta_sigmas": True, "use_flow_sigmas": True}, {"scheduler": "beta"}),
        (resolve_flow, {"final_sigmas_type": "sigma_min", "use_flow_sigmas": True}, {"sigmas": (1, 0)}),
    ],
)
def test_an_unsupported_key_is_an_error_unless_a_flag_overrides_it(resolve, config, override):
    with pytest.raises(SdcliError, match=f"sets {next(iter(config))} to .*not supported; pass"):
        resolve(config)
    assert resolve(config, **override)[1][-1] == 0


@pytest.mark.parametrize(
    ("resolve", "config"),
    [
        (resolve_unet, {"beta_schedule": "sigmoid"}),
        (resolve_unet, {"trained_betas": [0.1, 0.2]}),
        (resolve_unet, {"trained_betas": torch.ones(1000).tolist()}),
        (resolve_unet, {"use_beta_sigmas": True, "use_karras_sigmas": True}),
        (resolve_unet, {"sigma_max": 0.001, "sigma_data": 0.5}),
        (resolve_unet, {"timestep_spacing": ["trailing"]}),
        (resolve_flow, {"num_train_timesteps": 1}),
        (resolve_flow, {"prediction_type": "epsilon"}),
        (resolve_flow, {"shift": "3"}),
        (resolve_flow, {"shift_terminal": 1}),
        (resolve_flow, {"stochastic_sampling": "no"}),
    ],
)
def test_an_invalid_value_is_rejected_by_name(resolve, config):
    with pytest.raises(SdcliError, match=f"sets {next(iter(config))} to"):
        resolve(config)
