"""The sampling loop, which combines a sigma schedule, guidance, a step cache and a sampler around a denoiser.

Latents are CPU tensors of shape [frames, H, W, C]; an image has one frame.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sdcli.options.sampling_settings import SamplingSettings, count_steps, round_to_float32
from sdcli.options.speed import CacheSettings
from sdcli.sampling.caches.cache import DenoiserCall, StepCache
from sdcli.sampling.context import Prediction, SamplerContext
from sdcli.sampling.guidance import ForwardPass, Guider, StepRange
from sdcli.sampling.parameterizations import Parameterization
from sdcli.sampling.samplers import DISTINCT_SIGMA_SAMPLERS, SAMPLERS
from sdcli.sampling.schedules import SCHEDULES
from sdcli.sampling.spacing import get_final_sigma

# Takes a scaled latent, a timestep and the passes to run. Returns their outputs concatenated along the frames.
PredictFunction = Callable[[Tensor, float, Sequence[ForwardPass]], Tensor]


@dataclass(frozen=True)
class SamplerInputs:
    noise: Tensor  # the initial noise, at unit variance
    sample_noise: Callable[[], Tensor]  # returns the noise that a stochastic sampler adds after a step
    init_latent: Tensor | None = None  # the latent that `noise` is added to
    mask: Tensor | None = None  # [frames or 1, H, W, 1]: 1 where `init_latent` may change


class StepOutput(NamedTuple):
    x: Tensor  # the latent after the step
    denoised: Tensor  # the latest prediction of the final latent


def build_sigma_schedule(
    parameterization: Parameterization, settings: SamplingSettings, image_seq_len: int, strength: float = 1
) -> list[float]:
    """Return the sigma at the start of each step, followed by the final sigma.

    `image_seq_len` is the number of 16x16 pixel patches. A `strength` below 1 keeps only the last steps, and a
    `strength` of 0 only the final sigma.
    """
    sigmas = list(settings.sigmas) or [
        *SCHEDULES[settings.scheduler](parameterization, settings, image_seq_len),
        get_final_sigma(parameterization, settings),
    ]
    step_count = len(sigmas) - 1
    if 0 < strength < 1 and settings.extra_args.strength_as_noise_level:
        sigma_start = parameterization.noise_fraction_to_sigma(strength)
        skipped_count = sum(round_to_float32(sigma) > round_to_float32(sigma_start) for sigma in sigmas[:-2])
        sigmas = sigmas[skipped_count:]
        if settings.extra_args.force_first_sigma and sigma_start > sigmas[1]:
            sigmas[0] = sigma_start
    else:
        sigmas = sigmas[step_count - count_steps(step_count, strength) :]
    distinct_sigmas = list(dict.fromkeys(sigmas))
    return distinct_sigmas if settings.sampler in DISTINCT_SIGMA_SAMPLERS and len(distinct_sigmas) > 1 else sigmas


def run_sampler(
    predict: PredictFunction,
    parameterization: Parameterization,
    sigmas: Sequence[float],
    inputs: SamplerInputs,
    settings: SamplingSettings,
    cache: StepCache | None = None,
    step_range: StepRange | None = None,
) -> Iterator[StepOutput]:
    """Yield the output of each step of `sigmas`. The `x` of the last output is the final latent."""
    step_count = len(sigmas) - 1
    guider = Guider(settings, step_count, step_range)
    cache = cache or StepCache(CacheSettings("none"), parameterization, sigmas)
    completed_steps, denoised, has_added_noise = 0, inputs.noise, False
    # Samplers operate on the latent divided by `noise_std`, so the unit-variance noise they add is correctly scaled.
    noise_scaling = settings.flow.noise_scaling if settings.flow else None
    noise_std = noise_scaling.compute_std(math.prod(inputs.noise.shape[1:3])) if noise_scaling else 1

    def predict_denoised(x: Tensor, sigma: float, is_predictor: bool) -> Prediction:
        nonlocal denoised
        if settings.timestep_shift:
            scalings = parameterization.get_shifted_scalings(sigma, settings.timestep_shift)
        else:
            scalings = parameterization.get_scalings(sigma)
        model_input = x * (scalings.c_in * noise_std)
        call = DenoiserCall(model_input, x, sigma, completed_steps, is_predictor, has_added_noise, inputs.mask)

        def compute_prediction() -> Prediction:
            run_passes = partial(cache.get_outputs, partial(predict, model_input, scalings.timestep), call)
            outputs = guider(run_passes, completed_steps + 1, is_predictor)
            return Prediction(*((scalings.c_out / noise_std * output).add_(scalings.c_skip * x) for output in outputs))

        denoised, uncond_denoised = cache.get_prediction(compute_prediction, call)
        if inputs.init_latent is not None and inputs.mask is not None:
            denoised = torch.lerp(inputs.init_latent / noise_std, denoised, inputs.mask)
        return Prediction(denoised, uncond_denoised)

    def sample_noise() -> Tensor:
        nonlocal has_added_noise
        has_added_noise = True
        return inputs.sample_noise()

    x = inputs.noise * sigmas[0]
    if inputs.init_latent is not None:
        x = x + inputs.init_latent * (parameterization.get_alpha(sigmas[0]) / noise_std)
    context = SamplerContext(
        predict_denoised, sigmas, parameterization, sample_noise, settings.eta, settings.extra_args
    )
    latents = SAMPLERS[settings.sampler](x, context)
    for completed_steps, x in enumerate(latents, start=1):
        alpha = parameterization.get_alpha(sigmas[-1]) if completed_steps == step_count else 1
        yield StepOutput(x / (alpha / noise_std), denoised * noise_std)
