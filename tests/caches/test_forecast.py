"""The forecast cache, with the optimal denoiser for images with a photograph's spectrum, whose detail forms late."""

import pytest
import torch
from torch.testing import assert_close

from sdcli.options.sampling import SAMPLERS
from sdcli.options.speed import CacheSettings
from sdcli.sampling.caches.factory import create_step_cache
from sdcli.sampling.caches.forecast import ForecastCache
from sdcli.sampling.loop import run_sampler
from tests.caches.toy import run_with_cache
from tests.sampling.toy import make_seeded_inputs, resolve_settings

SHAPE, FORECAST = (1, 32, 32, 2), "--cache-mode forecast"
REUSE_FOURTH_STEP = (1, 1, 1, 0, 1, 1)
FREQUENCIES = torch.fft.fftfreq(SHAPE[1])
POWER_SPECTRUM = (1 / (FREQUENCIES[:, None] ** 2 + FREQUENCIES**2 + 1e-3))[None, :, :, None]
POWER_SPECTRUM /= POWER_SPECTRUM.mean()


def run_ideal_denoiser(line, flags=""):
    parameterization, settings = resolve_settings(line := f"{line} --cfg-scale 1")

    def predict(x, timestep, _):
        sigma = timestep / 1000 if settings.flow else parameterization.timestep_to_sigma(timestep)
        alpha, scalings = parameterization.get_alpha(sigma), parameterization.get_scalings(sigma)
        x, gain = x / scalings.c_in, alpha * POWER_SPECTRUM / (alpha**2 * POWER_SPECTRUM + sigma**2)
        denoised = torch.fft.ifft2(torch.fft.fft2(x, dim=(1, 2)) * gain, dim=(1, 2)).real
        return (denoised - scalings.c_skip * x) / scalings.c_out

    return run_with_cache(line, flags, lambda _: predict, make_seeded_inputs(SHAPE))


@pytest.mark.parametrize("line", ["flux", "flow", "eps --sampling-method dpm++2m --scheduler karras", "eps"])
def test_forecast_error_is_below_fewer_steps_and_other_caches(line):
    full_line = f"{line} --steps 28"
    exact, forecast = run_ideal_denoiser(full_line).x, run_ideal_denoiser(full_line, FORECAST)
    assert forecast.cache.reused_step_count == forecast.computed.count("0") >= 8
    error = (forecast.x - exact).std()
    assert error < (run_ideal_denoiser(f"{line} --steps {28 - forecast.cache.reused_step_count}").x - exact).std()
    for other in (run_ideal_denoiser(full_line, f"--cache-mode {mode}") for mode in ("ucache", "spectrum")):
        assert error / forecast.cache.reused_step_count < (other.x - exact).std() / other.cache.reused_step_count


@pytest.mark.parametrize(
    ("options", "computed"), [("", "111100100101"), (",warmup=0,run=4", "111000010001"), (",run=1", "111101010101")]
)
def test_warmup_and_last_steps_are_computed_and_consecutive_reuse_is_bounded(options, computed):
    assert (
        run_ideal_denoiser("flux --steps 12", f"{FORECAST} --cache-option threshold=1000{options}").computed == computed
    )


def test_linear_prediction_is_forecast_exactly():
    def make_network(_):
        return lambda x, timestep, passes: (x - 2 - timestep / 1000) / (timestep / 1000)

    result = run_with_cache("flow --steps 12 --cfg-scale 1", FORECAST, make_network)
    assert result.computed == "111100100101"
    assert_close(result.x, run_with_cache("flow --steps 12 --cfg-scale 1", "", make_network).x)


def test_random_network_is_never_forecast():
    def make_network(_):
        return lambda x, *_: torch.randn_like(x)

    assert (
        run_with_cache(
            "flow --steps 20 --cfg-scale 1", FORECAST, make_network, make_seeded_inputs(SHAPE)
        ).cache.reused_step_count
        == 0
    )


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("model", ["eps", "flow"])
def test_forecast_error_is_bounded_for_every_sampler(model, name):
    line = f"{model} --steps 14 --sampling-method {name}"
    exact, forecast = run_ideal_denoiser(line).x, run_ideal_denoiser(line, FORECAST).x
    assert torch.equal(run_ideal_denoiser(line, f"{FORECAST} --cache-option threshold=0").x, exact)
    assert (forecast - exact).std() < 0.15 * exact.std()


@pytest.mark.parametrize("mode", ["forecast", "easycache", "ucache", "taylorseer", "spectrum"])
@pytest.mark.parametrize("flags", ["--steps 1", "--steps 2", "--sigmas 1,1,1,0.9,0.8,0.7,0.7,0.7,0.5,0.4,0.4,0.2,0.1"])
def test_short_and_repeating_schedules_give_finite_latents(mode, flags):
    for sampler in ("euler", "heun", "euler_a"):
        assert (
            run_ideal_denoiser(f"flow {flags} --sampling-method {sampler}", f"--cache-mode {mode}").x.isfinite().all()
        )


def run_quadratic_denoiser(flags="", step_mask=(), **input_options):
    """Return the output of each step for a network that predicts 4 * sigma^2 for every latent."""
    parameterization, settings = resolve_settings(f"flow --cfg-scale 1 --sigmas 1,0.8,0.6,0.4,0.2,0.1,0 {flags}")
    cache = create_step_cache(
        CacheSettings("forecast", mask=step_mask, is_static=True) if step_mask else None,
        parameterization,
        settings.sigmas,
    )

    def predict(x, timestep, _):
        return (x - 4 * (timestep / 1000) ** 2) / (timestep / 1000)

    return list(
        run_sampler(predict, parameterization, settings.sigmas, make_seeded_inputs(**input_options), settings, cache)
    )


def test_computed_step_corrects_the_previous_forecast():
    exact, steps = run_quadratic_denoiser(), run_quadratic_denoiser(step_mask=REUSE_FOURTH_STEP)
    # At sigma 0.4 the exact prediction is 0.64, and interpolation from 0.6 to 0.2 gives 0.8. Its weight is 1/2.
    correction = exact[3].x + (0.8 - 0.64) / 2 - steps[3].x
    assert correction.abs().min() > 0.1
    assert_close(steps[4].denoised, exact[4].denoised)
    assert_close(steps[4].x, (steps[3].x + correction + exact[4].denoised) / 2)


def test_correction_is_limited_to_the_inpainting_mask():
    input_options = {"init_latent": torch.ones(1, 2, 2, 1), "mask": torch.eye(2).view(1, 2, 2, 1)}
    exact, steps = (
        run_quadratic_denoiser(step_mask=step_mask, **input_options)[4].x for step_mask in ((), REUSE_FOURTH_STEP)
    )
    assert torch.equal(steps != exact, input_options["mask"] == 1)


def disable_correction(monkeypatch):
    monkeypatch.setattr(ForecastCache, "_compute_correction", lambda *_: 0)


@pytest.mark.parametrize("sampler", ["euler_a", "dpm++2m_sde", "heun", "dpm++2s_a --eta 0"])
def test_no_correction_after_added_noise_or_a_second_call(monkeypatch, sampler):
    exact, steps = (
        run_quadratic_denoiser(f"--sampling-method {sampler}", step_mask)[4].x for step_mask in ((), REUSE_FOURTH_STEP)
    )
    disable_correction(monkeypatch)
    assert not torch.allclose(steps, exact)
    assert torch.equal(steps, run_quadratic_denoiser(f"--sampling-method {sampler}", REUSE_FOURTH_STEP)[4].x)


@pytest.mark.parametrize("sampler", ["euler", "dpm++2m", "res_multistep", "ipndm", "lms"])
@pytest.mark.parametrize("model", ["flow", "flux", "eps"])
def test_correction_reduces_the_error(monkeypatch, model, sampler):
    line = f"{model} --steps 28 --sampling-method {sampler} --eta 0"
    exact, corrected = run_ideal_denoiser(line).x, run_ideal_denoiser(line, FORECAST).x
    disable_correction(monkeypatch)
    assert (corrected - exact).norm() < (run_ideal_denoiser(line, FORECAST).x - exact).norm()
