"""The noise levels that a model was trained on, and the step spacing that its configuration specifies."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Literal, NamedTuple

NUM_TRAIN_TIMESTEPS = 1000
BETA_SCHEDULES = ("scaled_linear", "linear", "squaredcos_cap_v2")
MAX_COSINE_BETA = 0.999
# Zero terminal SNR means an infinite last sigma; this cumulative alpha is the customary finite substitute.
LAST_ZERO_SNR_ALPHA = 4.8973451890853435e-08
EDM_PREDICTIONS = ("edm", "edm_v")


class EdmParameters(NamedTuple):
    sigma_min: float
    sigma_max: float
    sigma_data: float


DEFAULT_EDM_PARAMETERS = {"edm": EdmParameters(0.002, 80, 0.5), "edm_v": EdmParameters(0.002, 120, 1)}


class TrainingSchedule(NamedTuple):
    """The noise levels of a model that is not a flow model."""

    betas: tuple[float, ...] = ()  # empty: Stable Diffusion's, or the range of `edm` for an EDM prediction
    zero_terminal_snr: bool = False
    edm: EdmParameters | None = None  # None: the prediction's default


class SpacingConfig(NamedTuple):
    """How the `publisher` scheduler spaces its steps, with the meanings of diffusers' schedulers."""

    distribution: Literal["karras", "exponential", "beta"] | None = None  # respaces the sigmas between their extremes
    sigma_min: float | None = None  # with `sigma_max`, replaces those extremes
    sigma_max: float | None = None
    rho: float = 7
    timestep_spacing: str = "linspace"
    steps_offset: int = 0
    # Multistep solvers space one timestep more than they use, and respace the whole training range.
    is_multistep: bool = False
    lambda_min: float = -math.inf  # timesteps whose -ln(sigma) is lower are not used
    ends_at_sigma_min: bool = False
    distillation_steps: int = 50  # the timesteps that the `lcm` scheduler chooses from


def compute_betas(
    schedule: str = "scaled_linear", start: float = 0.00085, end: float = 0.012, count: int = NUM_TRAIN_TIMESTEPS
) -> tuple[float, ...]:
    """Return the betas of one of BETA_SCHEDULES. The defaults are Stable Diffusion's."""
    if schedule == "squaredcos_cap_v2":
        alphas = (math.cos((step / count + 0.008) / 1.008 * math.pi / 2) ** 2 for step in range(count + 1))
        return tuple(min(1 - alpha_next / alpha, MAX_COSINE_BETA) for alpha, alpha_next in pairwise(alphas))
    if schedule == "linear":
        return tuple(start + (end - start) * step / (count - 1) for step in range(count))
    sqrt_start, sqrt_end = math.sqrt(start), math.sqrt(end)
    return tuple((sqrt_start + (sqrt_end - sqrt_start) * step / (count - 1)) ** 2 for step in range(count))


def compute_alphas_cumprod(betas: Sequence[float]) -> list[float]:
    return list(accumulate((1 - beta for beta in betas), mul))


def compute_sigmas(training: TrainingSchedule) -> list[float]:
    """Return the sigma of each timestep, in increasing order."""
    alphas = compute_alphas_cumprod(training.betas or compute_betas())
    if training.zero_terminal_snr:
        sqrt_first, sqrt_last = math.sqrt(alphas[0]), math.sqrt(alphas[-1])
        alphas = [((math.sqrt(alpha) - sqrt_last) * sqrt_first / (sqrt_first - sqrt_last)) ** 2 for alpha in alphas]
    if alphas[-1] == 0:
        alphas[-1] = min(LAST_ZERO_SNR_ALPHA, alphas[-2] / 2)
    return [math.sqrt((1 - alpha) / alpha) for alpha in alphas]
