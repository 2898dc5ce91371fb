"""The sigmas of the `publisher` scheduler under a scheduler configuration."""

import math

import numpy as np

from sdcli.options.noise import SpacingConfig
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.sampling.beta_distribution import compute_beta_quantile
from sdcli.sampling.parameterizations import Parameterization


def compute_spaced_sigmas(parameterization: Parameterization, settings: SamplingSettings) -> list[float]:
    """Return the sigmas that `settings.spacing` specifies for a model that is not a flow model."""
    spacing = settings.spacing or SpacingConfig()
    if spacing.distribution and spacing.is_multistep:
        return _distribute_sigmas(parameterization.sigmas[-1], parameterization.sigmas[0], spacing, settings)
    timestep_count = max(sum(-math.log(sigma) >= spacing.lambda_min for sigma in parameterization.sigmas), 1)
    timesteps = _space_timesteps(timestep_count, settings.steps, spacing)
    sigmas = np.interp(timesteps, range(len(parameterization.sigmas)), parameterization.sigmas).tolist()
    return _distribute_sigmas(sigmas[0], sigmas[-1], spacing, settings) if spacing.distribution else sigmas


def respace_flow_sigmas(sigmas: list[float], settings: SamplingSettings) -> list[float]:
    """Return a flow model's `sigmas`, redistributed if `settings.spacing` specifies a distribution."""
    spacing = settings.spacing
    if not spacing or not spacing.distribution:
        return sigmas
    sigmas = _distribute_sigmas(sigmas[0], sigmas[-1], spacing, settings)
    if not spacing.is_multistep:
        return sigmas
    # For a multistep solver these values are noise-to-signal ratios, which the shift multiplies.
    ratios = (sigma * (settings.fixed_shift or 1) for sigma in sigmas)
    return [ratio / (1 + ratio) for ratio in ratios]


def get_final_sigma(parameterization: Parameterization, settings: SamplingSettings) -> float:
    spacing = settings.spacing
    if settings.scheduler != "publisher" or not spacing or not spacing.ends_at_sigma_min:
        return 0
    return min(parameterization.sigmas[0], spacing.sigma_min or math.inf)


def _space_timesteps(timestep_count: int, steps: int, spacing: SpacingConfig) -> np.ndarray:
    """Return `steps` decreasing timesteps below `timestep_count`."""
    if spacing.timestep_spacing == "trailing":
        return np.arange(timestep_count, 0, -timestep_count / steps)[:steps].round() - 1
    point_count = steps + spacing.is_multistep
    if spacing.timestep_spacing == "leading":
        stride = max(timestep_count // point_count, 1)
        return np.arange(point_count)[::-1][:steps] * stride + spacing.steps_offset
    timesteps = np.linspace(timestep_count - 1, 0, point_count)[:steps]
    return timesteps.round() if spacing.is_multistep else timesteps


def _distribute_sigmas(
    sigma_max: float, sigma_min: float, spacing: SpacingConfig, settings: SamplingSettings
) -> list[float]:
    sigma_max = spacing.sigma_max or sigma_max
    sigma_min = min(spacing.sigma_min or sigma_min, sigma_max)
    if spacing.distribution == "beta":
        probabilities, extras = np.linspace(1, 0, settings.steps).tolist(), settings.extra_args
        quantiles = (compute_beta_quantile(probability, extras.alpha, extras.beta) for probability in probabilities)
        return [sigma_min + quantile * (sigma_max - sigma_min) for quantile in quantiles]
    if spacing.distribution == "exponential":
        return np.geomspace(sigma_max, sigma_min, settings.steps).tolist()
    roots = np.linspace(sigma_max ** (1 / spacing.rho), sigma_min ** (1 / spacing.rho), settings.steps)
    return np.clip(roots**spacing.rho, sigma_min, sigma_max).tolist()
