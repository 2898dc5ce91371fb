"""Runs a sampler over a denoiser's stage, with progress, previews and the step cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from sdcli.engine.executor import Stage
from sdcli.engine.latent_codec import sample_noise
from sdcli.engine.previews import PreviewWriter
from sdcli.engine.progress import ProgressTracker
from sdcli.errors import NonFiniteError
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.pipelines.base import Conditioning, Denoiser, EncodedInputs, Pipeline, check_finite
from sdcli.sampling.caches.factory import create_step_cache, log_cache_summary
from sdcli.sampling.caches.teacache import ChangePair
from sdcli.sampling.guidance import ForwardPass, StepRange
from sdcli.sampling.loop import SamplerInputs, build_sigma_schedule, run_sampler
from sdcli.sampling.parameterizations import Parameterization, build_parameterization
from sdcli.sampling.rng import RNG_CLASSES, Rng, prefetch_noise
from sdcli.specs.generation_config import GenerationSettings

PIXELS_PER_TOKEN = 16**2  # resolution-dependent schedules measure an image in these tokens


@dataclass(frozen=True)
class SamplingSchedule:
    """A schedule, or a consecutive range of its steps."""

    parameterization: Parameterization
    sigmas: Sequence[float]
    initial_state: SamplerInputs
    total_step_count: int  # of the whole schedule
    first_step_index: int = 0

    def take_steps(self, step_count: int) -> "SamplingSchedule":
        return replace(self, sigmas=self.sigmas[: step_count + 1])

    def skip_steps(self, step_count: int, latent: Tensor) -> "SamplingSchedule":
        """Return the steps after the first `step_count`. They continue from `latent` without adding noise to it."""
        return replace(
            self,
            sigmas=self.sigmas[step_count:],
            initial_state=SamplerInputs(torch.zeros_like(latent), self.initial_state.sample_noise, latent),
            first_step_index=self.first_step_index + step_count,
        )


def create_schedule(
    settings: GenerationSettings,
    pipeline: Pipeline,
    prediction: str,
    inputs: EncodedInputs,
    seed: int,
    rng: Rng | None = None,
) -> SamplingSchedule:
    """Return the sigmas and the initial noise for `seed`. `rng` is its generator, if that has been used already."""
    traits = pipeline.traits
    parameterization = build_parameterization(prediction, settings.sampling)
    shape = settings.height // traits.latent.stride, settings.width // traits.latent.stride, settings.latent_frames
    initial_rng = rng or RNG_CLASSES[settings.rng](seed)
    sampler_rng = initial_rng if settings.sampler_rng == settings.rng else RNG_CLASSES[settings.sampler_rng](seed)
    sampling = replace(settings.sampling, steps=pipeline.count_total_steps(settings))
    token_count = settings.width * settings.height // PIXELS_PER_TOKEN
    sigmas = build_sigma_schedule(parameterization, sampling, token_count, settings.inputs.strength)
    initial_noise = sample_noise(initial_rng, traits.latent, *shape)
    noise_sampler = prefetch_noise(partial(sample_noise, sampler_rng, traits.latent, *shape))
    initial_state = SamplerInputs(initial_noise, noise_sampler, inputs.init_latent, inputs.denoise_mask)
    return SamplingSchedule(parameterization, sigmas, initial_state, len(sigmas) - 1)


@dataclass
class StepPredictor:
    """The model function that a sampler calls."""

    denoiser: Stage[Denoiser]
    conditioning: Conditioning
    latest_input: Tensor
    step_number: int = 1

    def __call__(self, x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
        self.latest_input = x
        return self.denoiser.call_network(
            lambda network: check_finite(
                network.predict(self.conditioning, x, timestep, passes), "diffusion", f" at step {self.step_number}"
            )
        )


@dataclass
class DenoisingLoop:
    track_progress: ProgressTracker
    write_preview: PreviewWriter | None
    calibration_pairs: dict[str, list[ChangePair]] = field(default_factory=dict)  # by denoiser, for fitting TeaCache

    def denoise_latent(
        self, denoiser: Stage[Denoiser], conditioning: Conditioning, steps: SamplingSchedule, sampling: SamplingSettings
    ) -> tuple[Tensor, int]:
        """Return the latent after `steps`, and how many of them reused a cached output."""
        step_count, settings = len(steps.sigmas) - 1, conditioning.settings
        if not step_count:
            assert steps.initial_state.init_latent is not None
            return steps.initial_state.init_latent, 0
        if sampling.branches != settings.branch_kinds:  # another sampling stage needs more branches
            indices = map(settings.branch_kinds.index, sampling.branches)
            conditioning = replace(conditioning, branches=[conditioning.branches[index] for index in indices])

        predictor = StepPredictor(denoiser, conditioning, steps.initial_state.noise)
        caching = settings.caching and settings.caching._replace(mask=settings.caching.mask[steps.first_step_index :])
        step_cache = create_step_cache(caching, steps.parameterization, steps.sigmas)
        step_range = StepRange(steps.first_step_index, steps.total_step_count)
        with self.track_progress(step_count) as advance_progress:
            for x, denoised in run_sampler(
                predictor, steps.parameterization, steps.sigmas, steps.initial_state, sampling, step_cache, step_range
            ):
                step_number = predictor.step_number
                if not x.isfinite().all():
                    raise NonFiniteError(f"the sampler gave NaN or infinity at step {step_number}; lower --cfg-scale")
                if self.write_preview:
                    frames = slice(settings.reference_frame_count, None)
                    self.write_preview(step_number, step_count, denoised[frames], predictor.latest_input[frames])
                predictor.step_number += 1
                advance_progress()
        log_cache_summary(step_cache, self.calibration_pairs.setdefault(denoiser.name, []))
        return x, step_cache.reused_step_count
