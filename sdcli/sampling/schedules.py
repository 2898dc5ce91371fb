"""Sigma schedules. Each function returns the sigma at the start of every step, without the final sigma."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from sdcli.options.noise import NUM_TRAIN_TIMESTEPS, SpacingConfig
from sdcli.options.sampling_settings import FlowConfig, SamplingSettings, round_to_float32
from sdcli.sampling.beta_distribution import compute_beta_cdf
from sdcli.sampling.parameterizations import Parameterization, shift_sigma
from sdcli.sampling.sigma_tables import AYS_SIGMAS, GITS_SIGMAS
from sdcli.sampling.spacing import compute_spaced_sigmas, respace_flow_sigmas

KARRAS_RHO = 7
FLUX_FLOW = FlowConfig(1, (0.5, 1.15))
LTX2_FLOW = FlowConfig(1, (0.95, 2.05), base_image_seq_len=1024, terminal=0.1)
MAX_LOG_SHIFT = 20


def _space_evenly(start: float, stop: float, count: int) -> list[float]:
    return [start + (stop - start) * index / max(count - 1, 1) for index in range(count)]


def _space_transformed_sigmas(
    transform: Callable[[float], float],
    inverse: Callable[[float], float],
    parameterization: Parameterization,
    step_count: int,
) -> list[float]:
    """Return sigmas from the model's highest to its lowest, evenly spaced under `transform`."""
    sigma_min, sigma_max = parameterization.sigmas[0], parameterization.sigmas[-1]
    return [sigma_max, *map(inverse, _space_evenly(transform(sigma_max), transform(sigma_min), step_count)[1:])]


def get_sigmas_karras(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """From Karras et al. (2022), "Elucidating the Design Space of Diffusion-Based Generative Models"."""
    return _space_transformed_sigmas(
        lambda sigma: sigma ** (1 / KARRAS_RHO), lambda root: root**KARRAS_RHO, parameterization, settings.steps
    )


def get_sigmas_exponential(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return sigmas that are evenly spaced in log sigma."""
    return _space_transformed_sigmas(math.log, math.exp, parameterization, settings.steps)


def get_sigmas_kl_optimal(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """The KL-optimal schedule for Gaussian data, from Sabour et al. (2024), "Align Your Steps"."""
    return _space_transformed_sigmas(math.atan, math.tan, parameterization, settings.steps)


def get_sigmas_bong_tangent(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return two arctangent segments, which meet at the middle sigma and are steepest there."""
    point_count = settings.steps + 2
    upper_count = point_count * 3 // 5

    def build_segment(length: int, pivot: int, start: float, stop: float) -> list[float]:
        angles = [math.atan((index - pivot) * 8 / point_count) for index in range(length)]
        return [start + (stop - start) * (angle - angles[0]) / (angles[-1] - angles[0]) for angle in angles[:-1]]

    sigma_min, sigma_max = parameterization.sigmas[0], parameterization.sigmas[-1]
    sigma_mid = (sigma_min + sigma_max) / 2
    upper_segment = build_segment(upper_count, upper_count, sigma_max, sigma_mid)
    return upper_segment + build_segment(point_count - upper_count, 0, sigma_mid, sigma_min)


def get_sigmas_discrete(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return the sigmas of evenly spaced timesteps, from the last one to 0."""
    timesteps = _space_evenly(parameterization.last_timestep, 0, settings.steps)
    return list(map(parameterization.timestep_to_sigma, timesteps))


def get_sigmas_sgm_uniform(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return the sigmas of evenly spaced timesteps that end one step before 0."""
    timesteps = _space_evenly(parameterization.last_timestep, 0, settings.steps + 1)[:-1]
    return list(map(parameterization.timestep_to_sigma, timesteps))


def get_sigmas_simple(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return the sigmas of evenly spaced integer timesteps that end one step before 0."""
    stride = round_to_float32(len(parameterization.sigmas) / settings.steps)
    offsets = (int(round_to_float32(step * stride)) for step in range(settings.steps))
    return [parameterization.sigmas[parameterization.last_timestep - offset] for offset in offsets]


def get_sigmas_lcm(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Select among the distillation timesteps, as in Luo et al. (2023), "Latent Consistency Models"."""
    distillation_steps = (settings.spacing or SpacingConfig()).distillation_steps
    stride = len(parameterization.sigmas) // distillation_steps
    indices = (distillation_steps - step * distillation_steps // settings.steps for step in range(settings.steps))
    return [parameterization.sigmas[index * stride - 1] for index in indices]


def get_sigmas_smoothstep(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return the sigmas of timesteps that follow the smoothstep function, 3t^2 - 2t^3."""
    t = 1 - np.arange(settings.steps, dtype=np.float32) / settings.steps
    timesteps = t * t * (3 - 2 * t) * parameterization.last_timestep
    return [parameterization.sigmas[int(timestep + 0.5)] for timestep in timesteps.tolist()]


def get_sigmas_beta(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Return the sigmas of the distinct timesteps at evenly spaced quantiles of a beta distribution.

    From Lee et al. (2024), "Beta Sampling is All You Need".
    """
    last_timestep, args = parameterization.last_timestep, settings.extra_args
    cdf = [compute_beta_cdf((index + 0.5) / last_timestep, args.alpha, args.beta) for index in range(last_timestep)]
    timesteps = {bisect_right(cdf, 1 - step / settings.steps + 1e-12) for step in range(settings.steps)}
    return [parameterization.sigmas[timestep] for timestep in sorted(timesteps, reverse=True)]


def _interpolate_log_linear(table: Sequence[float], step_count: int) -> list[float]:
    positions = np.linspace(0, len(table) - 1, step_count, endpoint=False)
    return np.exp(np.interp(positions, range(len(table)), np.log(table))).tolist()


def get_sigmas_ays(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Interpolate a table from Sabour et al. (2024), "Align Your Steps"."""
    return _interpolate_log_linear(AYS_SIGMAS.get(settings.ays_table, AYS_SIGMAS["sd1"]), settings.steps)


def get_sigmas_gits(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Interpolate a table from Chen et al. (2024), "On the Trajectory Regularity of ODE-based Diffusion Sampling"."""
    return _interpolate_log_linear(GITS_SIGMAS[min(settings.steps, max(GITS_SIGMAS))], settings.steps)


def _get_shifted_sigmas(mu: float, flow: FlowConfig, settings: SamplingSettings) -> list[float]:
    """Return evenly spaced sigmas, shifted by exp(`mu`), or by `mu` itself if `flow.has_linear_shift`."""
    log_shift = math.log(max(mu, math.exp(-MAX_LOG_SHIFT))) if flow.has_linear_shift else mu
    shift = settings.fixed_shift or math.exp(min(max(log_shift, -MAX_LOG_SHIFT), MAX_LOG_SHIFT))
    sigma_min = shift_sigma(1 / NUM_TRAIN_TIMESTEPS, 1 if flow.is_dynamic else shift)
    last_sigma = sigma_min if flow.ends_at_sigma_min else 1 / settings.steps
    return [shift_sigma(sigma, shift) for sigma in _space_evenly(1, last_sigma, settings.steps)]


def _compute_empirical_mu(step_count: int, image_seq_len: int) -> float:
    """Return FLUX.2's log shift, which its reference implementation fits at 10 and at 200 steps."""
    mu_10 = 8.73809524e-05 * image_seq_len + 1.89833333
    mu_200 = 0.00016927 * image_seq_len + 0.45666666
    return mu_200 if image_seq_len > 4300 else mu_200 + (mu_200 - mu_10) * (step_count - 200) / 190


def _get_dynamic_shift_sigmas(flow: FlowConfig, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Return sigmas whose shift depends on `image_seq_len`."""
    args = settings.extra_args
    if flow.has_fitted_shift and args.base_shift is None and args.max_shift is None:
        return _get_shifted_sigmas(_compute_empirical_mu(settings.steps, image_seq_len), flow, settings)
    base_shift = flow.mu_range[0] if args.base_shift is None else args.base_shift
    max_shift = flow.mu_range[1] if args.max_shift is None else args.max_shift
    seq_len_range = flow.max_image_seq_len - flow.base_image_seq_len
    mu = base_shift + (max_shift - base_shift) * (image_seq_len - flow.base_image_seq_len) / seq_len_range
    return _get_shifted_sigmas(mu, flow, settings)


def _get_stretched_sigmas(flow: FlowConfig, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    """Return the dynamically shifted sigmas, stretched so that the last one equals `terminal` if that is set."""
    sigmas = _get_dynamic_shift_sigmas(flow, settings, image_seq_len)
    terminal = settings.extra_args.terminal or flow.terminal
    if not (terminal and settings.extra_args.stretch and sigmas[-1] < 1):
        return sigmas
    return [1 - (1 - sigma) * (1 - terminal) / (1 - sigmas[-1]) for sigma in sigmas]


def get_sigmas_publisher(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return the schedule of the model's reference implementation or scheduler configuration."""
    if not settings.flow:
        return compute_spaced_sigmas(parameterization, settings)
    return respace_flow_sigmas(_get_stretched_sigmas(settings.flow, settings, image_seq_len), settings)


def get_sigmas_ltx2(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    return _get_stretched_sigmas(LTX2_FLOW, settings, image_seq_len)


def get_sigmas_flux(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    return _get_dynamic_shift_sigmas(FLUX_FLOW, settings, image_seq_len)


def get_sigmas_flux2(parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int) -> list[float]:
    return _get_shifted_sigmas(_compute_empirical_mu(settings.steps, image_seq_len), FLUX_FLOW, settings)


def get_sigmas_logit_normal(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int
) -> list[float]:
    """Return evenly spaced quantiles of a logit-normal distribution."""
    args = settings.extra_args
    shift = settings.fixed_shift or (math.sqrt(image_seq_len / 1024) if args.resolution_aware else 1)
    distribution = NormalDist(args.mu + math.log(shift), args.std)
    logits = [math.inf, *(distribution.inv_cdf(1 - step / settings.steps) for step in range(1, settings.steps))]
    clamped_logits = (min(max(logit, args.logsnr_min / 2), args.logsnr_max / 2) for logit in logits)
    return [1 / (1 + math.exp(-logit)) for logit in clamped_logits]


# Keyed by the value of --scheduler. The last parameter, `image_seq_len`, is the number of 16x16 pixel patches.
SCHEDULES: dict[str, Callable[[Parameterization, SamplingSettings, int], list[float]]] = {
    "karras": get_sigmas_karras,
    "exponential": get_sigmas_exponential,
    "kl_optimal": get_sigmas_kl_optimal,
    "bong_tangent": get_sigmas_bong_tangent,
    "discrete": get_sigmas_discrete,
    "sgm_uniform": get_sigmas_sgm_uniform,
    "simple": get_sigmas_simple,
    "lcm": get_sigmas_lcm,
    "smoothstep": get_sigmas_smoothstep,
    "beta": get_sigmas_beta,
    "ays": get_sigmas_ays,
    "gits": get_sigmas_gits,
    "publisher": get_sigmas_publisher,
    "ltx2": get_sigmas_ltx2,
    "flux": get_sigmas_flux,
    "flux2": get_sigmas_flux2,
    "logit_normal": get_sigmas_logit_normal,
}
