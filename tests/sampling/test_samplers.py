import math
from dataclasses import replace

import diffusers
import pytest
import torch
from torch.testing import assert_close

from dev.pipelines import BETAS
from sdcli.options import sampling as options
from sdcli.options.sampling_settings import NoiseScaling
from sdcli.sampling.brownian import BrownianPath
from sdcli.sampling.context import Prediction, SamplerContext
from sdcli.sampling.loop import SamplerInputs, build_sigma_schedule, run_sampler
from sdcli.sampling.rng import MersenneTwister
from sdcli.sampling.samplers import SAMPLERS
from tests.sampling.toy import SD_CLI_RESULTS, collect_steps, make_seeded_inputs, make_sine_network, resolve_settings

LARGE_SHAPE = (20_000,)


def collect_latents(line, predict_denoised, x, noise, sigmas=None):
    """Return the latent after each step of the sampler that `line` selects."""
    parameterization, settings = resolve_settings(line)
    sigmas = sigmas or build_sigma_schedule(parameterization, settings, 1024)

    def predict(x, sigma, is_predictor):
        return Prediction(*[predict_denoised(x, sigma)] * 2)

    context = SamplerContext(predict, sigmas, parameterization, noise, settings.eta, settings.extra_args)
    return list(SAMPLERS[settings.sampler](x, context))


def test_every_sampler_name_has_an_implementation_and_a_reference_result():
    assert set(SAMPLERS) == set(options.SAMPLERS)
    assert {resolve_settings(line)[1].sampler for line in SD_CLI_RESULTS["samplers"]} == set(SAMPLERS) - {
        "dpm++2m_sde_bt"
    }


@pytest.mark.parametrize("line", SD_CLI_RESULTS["samplers"])
def test_sampler_matches_sd_cli(line):
    expected = torch.tensor(SD_CLI_RESULTS["samplers"][line])
    assert_close(collect_steps(line)[-1].x.flatten(), expected, atol=1e-5 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("name", ["dpm++2m", "dpm++2m_sde", "dpm++2m_sde_bt"])
def test_dpmpp_2m_matches_diffusers(name):
    def predict_denoised(x, sigma):
        return torch.tanh(x / (1 + sigma))

    algorithm = "sde-dpmsolver++" if "sde" in name else "dpmsolver++"
    reference = diffusers.DPMSolverMultistepScheduler(
        **BETAS, use_karras_sigmas=True, prediction_type="sample", algorithm_type=algorithm
    )
    reference.set_timesteps(20)
    sigmas, actual_inputs, reference_inputs = reference.sigmas.tolist(), make_seeded_inputs(), make_seeded_inputs()
    expected = initial = actual_inputs.noise * sigmas[0]
    brownian_path = BrownianPath(reference_inputs.sample_noise(), sigmas[0]) if name.endswith("bt") else None
    for timestep, sigma, sigma_next in zip(reference.timesteps, sigmas, sigmas[1:], strict=False):
        # Diffusers keeps its latent at unit variance.
        normalized = expected / math.hypot(sigma, 1)
        noise = brownian_path.sample_increment(sigma, sigma_next) if brownian_path else reference_inputs.sample_noise()
        step = reference.step(predict_denoised(expected, sigma), timestep, normalized, variance_noise=noise)
        expected = step.prev_sample * math.hypot(sigmas[reference.step_index], 1)
    actual = collect_latents(
        f"eps --sampling-method {name}", predict_denoised, initial, actual_inputs.sample_noise, sigmas
    )[-1]
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)


# dpm++2mv2's two weights do not sum to 1, by design.
@pytest.mark.parametrize("name", sorted(set(SAMPLERS) - {"dpm++2mv2"}))
@pytest.mark.parametrize("model", ["eps", "flow"])
def test_signal_and_noise_levels_match_sigma_after_each_step(model, name):
    line, rng = f"{model} --sampling-method {name} --steps 6" + " --eta 0.5" * (name == "tcd"), MersenneTwister(0)
    parameterization, settings = resolve_settings(line)
    sigmas = build_sigma_schedule(parameterization, settings, 1024)
    initial = 3 * parameterization.get_alpha(sigmas[0]) + sigmas[0] * rng.sample_normal(LARGE_SHAPE)
    latents = collect_latents(line, lambda x, _: torch.full_like(x, 3), initial, lambda: rng.sample_normal(LARGE_SHAPE))
    for x, sigma in zip(latents[:-1], sigmas[1:], strict=False):
        noise = (x - 3 * parameterization.get_alpha(sigma)) / sigma
        assert [noise.mean(), noise.std()] == pytest.approx([0, 1], abs=0.03)  # four standard errors


# lcm needs a model that was distilled for it, and only the unshifted lms is a consistent method.
@pytest.mark.parametrize("name", sorted(set(SAMPLERS) - {"lcm", "dpm++2mv2"}))
@pytest.mark.parametrize("model", ["eps", "flow"])
def test_sampler_reproduces_a_normal_distribution(model, name):
    steps = 60 if name.endswith("bt") else 300
    scheduler = "karras" if model == "eps" else "sgm_uniform --flow-shift 1"
    line, rng = f"{model} --sampling-method {name} --scheduler {scheduler} --steps {steps}", MersenneTwister(0)
    line += " --extra-sample-args lms_shift=0" * (name == "lms")
    parameterization, shape = resolve_settings(line)[0], (10_000,)

    def predict_denoised(x, sigma):
        alpha = parameterization.get_alpha(sigma)
        return 2 + (x - 2 * alpha) * alpha / (alpha**2 + sigma**2)

    sigma_max = parameterization.sigmas[-1]
    initial = 2 * parameterization.get_alpha(sigma_max) + math.hypot(
        parameterization.get_alpha(sigma_max), sigma_max
    ) * rng.sample_normal(shape)
    result = collect_latents(line, predict_denoised, initial, lambda: rng.sample_normal(shape))[-1]
    assert [result.mean(), result.std()] == pytest.approx([2, 1], abs=0.04)  # four standard errors


def test_brownian_noise_gives_similar_images_across_step_counts():
    def compute_correlation(name):
        line = f"eps --sampling-method {name} --scheduler karras --cfg-scale 1 --steps"
        results = [
            collect_steps(f"{line} {steps}", make_seeded_inputs((1, 16, 16, 4)))[-1].x.flatten() for steps in (20, 31)
        ]
        return torch.stack(results).corrcoef()[0, 1]

    assert compute_correlation("dpm++2m_sde_bt") > 0.95 and compute_correlation("dpm++2m_sde") < 0.7


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("model", ["eps", "edm_v", "flow"])
def test_one_and_two_steps_give_finite_latents_on_every_schedule(model, name):
    unsupported_schedulers = options.TABLE_SCHEDULERS if model == "flow" else options.FLOW_SCHEDULERS
    for scheduler in set(options.SCHEDULERS) - set(unsupported_schedulers):
        for count in (1, 2):
            steps = collect_steps(
                f"{model} --sampling-method {name} --scheduler {scheduler} --steps {count} --cfg-scale 2"
            )
            assert len(steps) == count and steps[-1].x.isfinite().all(), (scheduler, count)


@pytest.mark.parametrize("name", SAMPLERS)
def test_extreme_sigmas_and_etas_give_finite_latents(name):
    lines = ["flow --sigmas 1,1,0.99999,0.5,0.5,0.2,0.2,0", "flow --sigmas 0.9,0.5,0.1", "eps --sigmas 900,3,3,1e-4,0"]
    for line in lines:
        for eta in (0, 1, 1000)[: 2 if name == "tcd" else 3]:
            assert collect_steps(f"{line} --sampling-method {name} --eta {eta}")[-1].x.isfinite().all(), (line, eta)


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampler_does_not_mutate_yielded_latents(name):
    parameterization, settings = resolve_settings(f"eps --sampling-method {name} --steps 4")
    initial = make_seeded_inputs()
    context = SamplerContext(
        lambda x, *_: Prediction(x / 2, x / 3),
        build_sigma_schedule(parameterization, settings, 1),
        parameterization,
        initial.sample_noise,
        1,
    )
    for x, copy in [(x, x.clone()) for x in SAMPLERS[name](initial.noise, context)]:
        assert torch.equal(x, copy)


@pytest.mark.parametrize("model", ["eps", "flow"])
def test_mask_preserves_the_unmasked_region(model):
    init_latent, mask = torch.full((1, 2, 2, 1), 5.0), torch.eye(2).reshape(1, 2, 2, 1)
    result = collect_steps(f"{model} --steps 4", make_seeded_inputs(init_latent=init_latent, mask=mask))[-1].x
    assert torch.equal(result == 5, mask == 0)


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampling_frames_equals_sampling_their_vertical_concatenation(name):
    line = f"flow --sampling-method {name} --steps 4 --img-cfg-scale 2 --slg-scale 1 --skip-layer-end 1"
    parameterization, settings = resolve_settings(f"{line} --extra-sample-args apg_eta=0,apg_norm_threshold=9")
    settings, results = replace(settings, cfg_norm="match"), []
    for shape in ((3, 2, 4, 2), (1, 6, 4, 2)):
        initial = make_seeded_inputs(
            shape, init_latent=torch.ones(shape), mask=torch.linspace(0, 1, 24).view(*shape[:3], 1)
        )
        *_, last = run_sampler(
            make_sine_network(settings),
            parameterization,
            build_sigma_schedule(parameterization, settings, 1),
            initial,
            settings,
        )
        assert last.x.shape == last.denoised.shape == shape
        results.append(last.x.flatten())
    assert_close(*results)


@pytest.mark.parametrize("name", sorted(set(SAMPLERS) - {"dpm++2mv2"}))
@pytest.mark.parametrize(("base_area", "noise_std"), [(5000, 2), (50, 3)])
def test_noise_scaling_applies_to_initial_and_added_noise(name, base_area, noise_std):
    parameterization, settings = resolve_settings(f"flow --sampling-method {name} --sigmas 0.9,0.7,0.4,0 --cfg-scale 1")
    settings = replace(settings, flow=settings.flow._replace(noise_scaling=NoiseScaling(base_area, 3)))
    rng, shape = MersenneTwister(0), (1, 100, 200, 1)
    initial = SamplerInputs(rng.sample_normal(shape), lambda: rng.sample_normal(shape), torch.full(shape, 5.0))
    steps = run_sampler(
        lambda x, timestep, _: (x - 5) / (timestep / 1000), parameterization, settings.sigmas, initial, settings
    )
    for (x, denoised), sigma in zip(steps, settings.sigmas[1:-1], strict=False):
        noise = (x - 5 * (1 - sigma)) / sigma / noise_std
        assert [noise.mean(), noise.std()] == pytest.approx([0, 1], abs=0.03)  # four standard errors
        assert_close(denoised, initial.init_latent)
