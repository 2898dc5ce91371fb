import math
from itertools import pairwise

import diffusers
import pytest
import torch

from dev.pipelines import BETAS
from sdcli.options.noise import TrainingSchedule, compute_sigmas
from sdcli.options.sampling import FLOW_SCHEDULERS, SCHEDULERS, TABLE_SCHEDULERS
from sdcli.sampling.beta_distribution import compute_beta_cdf
from sdcli.sampling.schedules import SCHEDULES
from tests.sampling.toy import SD_CLI_RESULTS, get_sigmas, resolve_settings

EXTRA_SAMPLE_ARGS_FLAG = "--extra-sample-args"


def test_every_scheduler_name_has_an_implementation_and_a_reference_result():
    assert {*SCHEDULES, "normal"} == set(SCHEDULERS)
    assert {resolve_settings(command_line)[1].scheduler for command_line in SD_CLI_RESULTS["schedules"]} == set(
        SCHEDULES
    ) - {"publisher"}


@pytest.mark.parametrize("command_line", SD_CLI_RESULTS["schedules"])
def test_schedule_matches_sd_cli(command_line):
    assert get_sigmas(command_line) == pytest.approx(SD_CLI_RESULTS["schedules"][command_line], rel=1e-4)


@pytest.mark.parametrize("command_line", SD_CLI_RESULTS["schedules at 4096 cells"])
def test_shift_increases_with_image_size(command_line):
    assert get_sigmas(command_line, 4096) == pytest.approx(
        SD_CLI_RESULTS["schedules at 4096 cells"][command_line], rel=1e-5
    )


@pytest.mark.parametrize(
    ("name", "extra_args"),
    [
        ("flux", "base_shift=0.63,max_shift=3.23"),
        ("ltx2", "base_shift=2.05,max_shift=6.45"),
        ("logit_normal", "mu=0.69315"),
    ],
)
def test_documented_extra_args_reproduce_sd_cli_shift(name, extra_args):
    command_line = f"flow --scheduler {name} --steps 5"
    expected = SD_CLI_RESULTS["schedules at 4096 cells"][command_line]
    assert get_sigmas(f"{command_line} {EXTRA_SAMPLE_ARGS_FLAG} {extra_args}", 1024) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("zero_snr", [False, True])
def test_training_sigmas_match_diffusers(zero_snr):
    alphas = diffusers.EulerDiscreteScheduler(**BETAS, rescale_betas_zero_snr=zero_snr).alphas_cumprod[:-1]
    sigmas = compute_sigmas(TrainingSchedule(zero_terminal_snr=zero_snr))
    assert sigmas[:-1] == pytest.approx(((1 - alphas) / alphas).sqrt().tolist(), rel=1e-3)


@pytest.mark.parametrize("name", ["discrete", "karras", "exponential"])
def test_schedule_matches_diffusers(name):
    reference = diffusers.EulerDiscreteScheduler(**BETAS, **{} if name == "discrete" else {f"use_{name}_sigmas": True})
    reference.set_timesteps(20)
    parameterization, sigmas = resolve_settings("eps")[0], get_sigmas(f"eps --scheduler {name}")
    assert sigmas == pytest.approx(reference.sigmas.tolist(), rel=1e-4)
    assert [parameterization.sigma_to_timestep(sigma) for sigma in sigmas[:-1]] == pytest.approx(
        reference.timesteps.tolist(), abs=0.01
    )


def test_sd2_uses_the_sd1_ays_table():
    assert get_sigmas("sd2 --scheduler ays") == get_sigmas("eps --scheduler ays") != get_sigmas("sdxl --scheduler ays")


def test_edm_schedule_matches_diffusers():
    reference = diffusers.EDMEulerScheduler(sigma_max=120, sigma_data=1, sigma_schedule="exponential")
    reference.set_timesteps(20)
    for command_line in ("edm_v", "edm_v --scheduler discrete"):
        assert get_sigmas(command_line) == pytest.approx(reference.sigmas.tolist(), rel=1e-5)
    parameterization = resolve_settings("edm_v")[0]
    assert list(map(parameterization.sigma_to_timestep, get_sigmas("edm_v")[:-1])) == pytest.approx(
        reference.timesteps.tolist(), abs=1e-6
    )


def test_publisher_schedule_matches_diffusers():
    reference = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
    reference.set_timesteps(sigmas=torch.linspace(1, 1 / 8, 8).tolist(), mu=1.15)
    sigmas = get_sigmas(f"flux --scheduler publisher --steps 8 {EXTRA_SAMPLE_ARGS_FLAG} terminal=0.02", 4096)
    assert sigmas == pytest.approx(reference.sigmas.tolist(), abs=1e-6)


@pytest.mark.parametrize("x", [0.0005, 0.3, 0.5, 0.9995])
def test_beta_cdf_matches_closed_forms(x):
    assert compute_beta_cdf(x, 0.5, 0.5) == pytest.approx(2 / math.pi * math.asin(x**0.5))
    assert compute_beta_cdf(x, 100, 1) == pytest.approx(x**100)
    assert compute_beta_cdf(x, 1, 0.01) == pytest.approx(1 - (1 - x) ** 0.01)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("model", ["eps", "edm_v", "flow"])
def test_sigmas_decrease_to_zero_at_any_step_count(model, name):
    if name not in (TABLE_SCHEDULERS if model == "flow" else FLOW_SCHEDULERS):
        for steps in (1, 2, 3, 51, 1500):
            sigmas = get_sigmas(f"{model} --scheduler {name} --steps {steps}")
            assert len(sigmas) == steps + 1 or (name, steps) == ("beta", 1500)
            assert sigmas[-2] > sigmas[-1] == 0 and all(high >= low for high, low in pairwise(sigmas))
            assert model != "flow" or sigmas[0] <= 1


@pytest.mark.parametrize("name", sorted(set(SCHEDULES) - set(TABLE_SCHEDULERS)))
def test_flow_shift_affects_every_schedule(name):
    low, high = (get_sigmas(f"flow --scheduler {name} --steps 6 --flow-shift {shift}") for shift in (2, 5))
    assert high[3] > low[3]


def test_flow_shift_is_an_exponent_for_flux():
    assert get_sigmas("flux --steps 4 --flow-shift 0") == [1, 0.75, 0.5, 0.25, 0]
    assert get_sigmas("flux --steps 4 --flow-shift 1.15") == pytest.approx(get_sigmas("flux --steps 4", 4096))


@pytest.mark.parametrize(("strength", "steps"), [(1, 20), (0.999, 20), (0.75, 16), (0.35, 8), (0.001, 1), (0, 0)])
def test_strength_selects_the_last_steps(strength, steps):
    assert get_sigmas("eps", strength=strength) == get_sigmas("eps")[-steps - 1 :]


@pytest.mark.parametrize(
    ("model", "strength", "force_first_sigma", "expected"),
    [
        ("flow", 0.6, 0, [0.6, 0.3, 0]),
        ("flow", 0.7, 0, [0.6, 0.3, 0]),
        ("flow", 0.7, 1, [0.7, 0.3, 0]),
        ("flow", 0.1, 1, [0.1, 0]),
        ("flow", 0, 1, [0]),
        ("eps", 0, 0, [0]),
        ("eps", 0.4, 1, [2 / 3, 0.3, 0]),
        ("eps", 1, 1, [1, 0.6, 0.3, 0]),
    ],
)
def test_strength_as_noise_level_selects_the_first_sigma(model, strength, force_first_sigma, expected):
    base_command_line = f"{model} --sigmas 1,0.6,0.3,0"
    command_line = (
        f"{base_command_line} {EXTRA_SAMPLE_ARGS_FLAG} strength_as_noise_level=1,force_first_sigma={force_first_sigma}"
    )
    assert get_sigmas(command_line, strength=strength) == pytest.approx(expected)
