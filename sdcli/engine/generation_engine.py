"""The generation loop: encodes the inputs of several jobs, then takes their images through each phase in rounds."""

import importlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, count
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from sdcli.engine.conditioning_inputs import (
    ClipImageEncoder,
    encode_image_inputs,
    load_mask_overlay,
    make_frame_encoder,
)
from sdcli.engine.denoising import DenoisingLoop, SamplingSchedule, create_schedule
from sdcli.engine.executor import PlanExecutor, Stage
from sdcli.engine.latent_codec import LatentCodec, convert_to_images, convert_to_pixels
from sdcli.engine.previews import PreviewWriter
from sdcli.engine.progress import ProgressTracker
from sdcli.engine.resampling import resize_image
from sdcli.engine.rounds import Phase, RoundScheduler
from sdcli.engine.upscaling import Upscaler
from sdcli.errors import SdcliError
from sdcli.media.header import Size
from sdcli.media.mask import Overlay
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.upscale import PreviewOptions, UpscaleOptions
from sdcli.pipelines.base import Conditioning, Denoiser, EncodedInputs, Pipeline, SamplingStage
from sdcli.planning.planner import JOB_BATCH_SIZE
from sdcli.sampling.rng import RNG_CLASSES, Rng
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings

log = logging.getLogger(__name__)

Task = tuple[GenerationSettings, Sequence[int]]  # with the seeds to generate


class GenerationResult(NamedTuple):
    frames: Sequence[Image.Image]
    prediction: str
    sampled_size: Size
    reused_steps: int


@dataclass
class JobInputs:
    """The encoded inputs that all seeds of a job share. Each list has one item for each pass."""

    encoded_inputs: list[EncodedInputs] = field(default_factory=list)
    conditionings: list[Conditioning] = field(default_factory=list)
    overlay: Overlay | None = None
    error: SdcliError | None = None


@dataclass
class GenerationState:
    """The intermediate results of one image."""

    index: int
    settings: GenerationSettings
    seed: int
    job: JobInputs
    error: SdcliError | None = None
    prediction: str = "flow"
    remaining_steps: SamplingSchedule | None = None  # after an earlier sampling stage
    rng: Rng | None = None  # after the encoding for --hires
    latent: Tensor = field(default_factory=torch.Tensor)
    frames: Sequence[Image.Image] = ()
    reused_steps: int = 0


def create_pipeline(model: Model) -> Pipeline:
    module, name = model.family.pipeline_path.split(":")
    pipeline: Pipeline = getattr(importlib.import_module(f"sdcli.families.{module}.pipeline"), name)(model)
    return pipeline


class GenerationEngine:
    def __init__(
        self,
        model: Model,
        executor: PlanExecutor,
        upscale_options: UpscaleOptions,
        preview_options: PreviewOptions,
        track_progress: ProgressTracker,
    ) -> None:
        self.model: Model = model
        self.executor = executor
        self.pipeline = create_pipeline(model)
        self.codec = LatentCodec(model, self.pipeline)
        self.vae_encoder = executor.create_stage("vae", self.codec.load_encoder)
        self.vae_decoder = executor.create_stage("vae", self.codec.load_decoder)
        *self.earlier_denoisers, (_, self.final_denoiser) = (
            (stage, executor.create_stage(stage.component, stage.load_denoiser))
            for stage in self.pipeline.list_sampling_stages()
        )
        preview_codec = LatentCodec(model, self.pipeline, "preview")
        self.preview_decoder = executor.create_stage("preview", preview_codec.load_decoder)
        self.upscaler = executor.create_stage(
            "upscaler", lambda load, _: Upscaler(load, model.parts, upscale_options, track_progress)
        )
        has_preview = preview_options.preview != "none"
        preview_writer = PreviewWriter(preview_options, model, self.preview_decoder) if has_preview else None
        self.denoising_loop = DenoisingLoop(track_progress, preview_writer)

    @torch.inference_mode()
    def generate_images(self, tasks: Iterable[Task], image_count: int) -> Generator[GenerationResult | SdcliError]:
        """Yield the outcome of each seed of `tasks` in order, as soon as it is known. A failure affects no other."""
        self.image_count, indices = image_count, count()
        for task_batch in batched(tasks, JOB_BATCH_SIZE):
            self.executor.unload_stages()
            jobs = {settings: JobInputs() for settings, _ in task_batch}
            self._encode_images(jobs)
            self._embed_images(jobs)
            self._encode_prompts(jobs)
            states = _create_states(task_batch, jobs, indices)
            resident_stages = self.final_denoiser, self.preview_decoder, self.vae_decoder
            scheduler = RoundScheduler(self.executor, self._list_phases(list(jobs)), resident_stages)
            for state in scheduler.process_items(states):
                size = state.settings.width, state.settings.height
                yield state.error or GenerationResult(state.frames, state.prediction, size, state.reused_steps)
                state.frames, state.latent, state.job = (), torch.Tensor(), JobInputs()
            jobs.clear()

    def _list_phases(self, batch_settings: Sequence[GenerationSettings]) -> list[Phase[GenerationState]]:
        phases = []
        for stage, denoiser in self.earlier_denoisers:
            sample_steps = partial(self._sample_earlier_stage, stage, denoiser)
            phases.append(Phase(_chain_steps(sample_steps), [denoiser, self.preview_decoder], is_sampling=True))
        sampling_stages = self.final_denoiser, self.preview_decoder
        if any(settings.hires and settings.hires.is_pixel_space for settings in batch_settings):
            phases += [
                Phase(_chain_steps(self._sample_first_pass), sampling_stages, is_sampling=True),
                Phase(_chain_steps(self._decode_first_pass), [self.vae_decoder]),
                Phase(_chain_steps(self._upscale_first_pass), [self.upscaler]),
                Phase(_chain_steps(self._encode_upscaled_image), [self.vae_encoder]),
                Phase(_chain_steps(self._sample_hires_pass), sampling_stages, is_sampling=True),
            ]
        else:
            sample_passes = _chain_steps(self._sample_first_pass, self._sample_hires_pass)
            phases.append(Phase(sample_passes, sampling_stages, is_sampling=True))
        # A model without a VAE samples pixels, so its denoiser can stay loaded.
        decoding_stages = [self.vae_decoder] if self.codec.part else sampling_stages
        phases.append(Phase(_chain_steps(self._decode_latent, self._composite_overlay), decoding_stages))
        if "upscale_model" in self.model.parts:
            phases.append(Phase(_chain_steps(self._upscale_frames), [self.upscaler]))
        return phases

    def _encode_images(self, jobs: Mapping[GenerationSettings, JobInputs]) -> None:
        for settings, job in jobs.items():
            with _capture_error(job):
                job.encoded_inputs = [self._encode_pass_inputs(pass_settings) for pass_settings in settings.passes]
                job.overlay = load_mask_overlay(settings)
        self.vae_encoder.unload()

    def _encode_pass_inputs(self, settings: GenerationSettings) -> EncodedInputs:
        if settings.video:
            frame_encoder = make_frame_encoder(settings, self.codec, self._encode_pixels)
            return self.pipeline.encode_video_inputs(settings, frame_encoder)
        return encode_image_inputs(settings, self.model, self.codec, self._encode_pixels)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.vae_encoder.run_network(pixels, timer_name="encode") if self.codec.part else pixels

    def _embed_images(self, jobs: Mapping[GenerationSettings, JobInputs]) -> None:
        if "clip_vision" not in self.model.parts:
            return
        with self.executor.open_stage("clipvision", lambda load, _: ClipImageEncoder(load, self.model)) as encoder:
            for settings, job in jobs.items():
                if job.error:
                    continue
                with _capture_error(job):
                    embeds = encoder.call_network(partial(ClipImageEncoder.__call__, settings=settings))
                    job.encoded_inputs = [
                        replace(inputs, image_conditioning=inputs.image_conditioning._replace(image_embeds=embeds))
                        for inputs in job.encoded_inputs
                    ]

    def _encode_prompts(self, jobs: Mapping[GenerationSettings, JobInputs]) -> None:
        with self.executor.open_stage("te", lambda load, _: self.pipeline.load_text_encoder(load, [*jobs])) as encoder:
            for settings, job in jobs.items():
                if job.error:
                    continue
                with _capture_error(job):
                    text_conditions = encoder.run_network(settings)
                    for pass_settings, inputs in zip(settings.passes, job.encoded_inputs, strict=True):
                        job.conditionings.append(inputs.build_conditioning(pass_settings, text_conditions))

    def _resume_schedule(self, state: GenerationState) -> SamplingSchedule:
        """Return the steps of the first pass that no sampling stage has run yet."""
        steps, state.remaining_steps = state.remaining_steps, None
        inputs = state.job.encoded_inputs[0]
        return steps or create_schedule(state.settings, self.pipeline, state.prediction, inputs, state.seed)

    def _denoise_latent(
        self,
        state: GenerationState,
        denoiser: Stage[Denoiser],
        conditioning: Conditioning,
        steps: SamplingSchedule,
        sampling: SamplingSettings,
    ) -> None:
        state.latent, reused_steps = self.denoising_loop.denoise_latent(denoiser, conditioning, steps, sampling)
        state.reused_steps += reused_steps

    def _sample_earlier_stage(self, stage: SamplingStage, denoiser: Stage[Denoiser], state: GenerationState) -> None:
        steps = self._resume_schedule(state)
        if step_count := stage.count_steps(state.settings, steps.sigmas):
            sampling = stage.get_sampling(state.settings)
            self._denoise_latent(state, denoiser, state.job.conditionings[0], steps.take_steps(step_count), sampling)
            steps = steps.skip_steps(step_count, state.latent)
        state.remaining_steps = steps

    def _sample_first_pass(self, state: GenerationState) -> None:
        denoiser, conditioning = self.final_denoiser, state.job.conditionings[0]
        log.info("generating image: %d/%d - seed %d", state.index + 1, self.image_count, state.seed)
        if state.remaining_steps is None:
            state.prediction = denoiser.call_network(lambda network: network.prediction) or ""
            size = denoiser.call_network(lambda network: network.get_output_size(conditioning))
            state.settings = state.settings.resolve_size(size)
        self._denoise_latent(state, denoiser, conditioning, self._resume_schedule(state), state.settings.sampling)

    def _decode_first_pass(self, state: GenerationState) -> None:
        if state.settings.hires and state.settings.hires.is_pixel_space:
            self._decode_latent(state)

    def _upscale_first_pass(self, state: GenerationState) -> None:
        if (hires := state.settings.hires) and state.frames:
            image, resize_method = state.frames[0], hires.upscaler
            if "hires_upscaler" in self.model.parts:
                image, resize_method = (
                    self.upscaler.call_network(partial(Upscaler.upscale_for_hires, image=image)),
                    "Nearest",
                )
            state.frames = [
                resize_image(
                    image, hires.settings.width, hires.settings.height, resize_method, self.model.circular_padding
                )
            ]

    def _encode_upscaled_image(self, state: GenerationState) -> None:
        if state.frames:
            state.rng = RNG_CLASSES[state.settings.rng](state.seed)
            moments = self._encode_pixels(convert_to_pixels(state.frames[0]))
            state.latent, state.frames = self.codec.sample_posterior(moments, state.rng), ()

    def _sample_hires_pass(self, state: GenerationState) -> None:
        if not (hires := state.settings.hires):
            return
        settings, latent = hires.settings, state.latent
        if not hires.is_pixel_space:
            latent = self.codec.resize_latent(latent, settings.height, settings.width, hires.upscaler)
        first_pass_mask, mask = (inputs.denoise_mask for inputs in state.job.encoded_inputs)
        if mask is None and first_pass_mask is not None:
            mask = self.codec.resize_latent(first_pass_mask, settings.height, settings.width, "Latent (nearest)")
        inputs = EncodedInputs(latent, mask)
        steps = create_schedule(settings, self.pipeline, state.prediction, inputs, state.seed, state.rng)
        self._denoise_latent(state, self.final_denoiser, state.job.conditionings[1], steps, settings.sampling)

    def _decode_latent(self, state: GenerationState) -> None:
        latent = state.latent[state.settings.reference_frame_count :]
        state.frames = convert_to_images(self.vae_decoder.run_network(latent) if self.codec.part else latent)

    def _composite_overlay(self, state: GenerationState) -> None:
        if overlay := state.job.overlay:
            state.frames = [overlay.composite(frame) for frame in state.frames]

    def _upscale_frames(self, state: GenerationState) -> None:
        state.frames = [
            self.upscaler.call_network(partial(Upscaler.upscale_output, image=frame)) for frame in state.frames
        ]


@contextmanager
def _capture_error(target: JobInputs | GenerationState) -> Iterator[None]:
    """Store an `SdcliError` in `target.error`, so that the other jobs and images continue."""
    try:
        yield
    except SdcliError as error:
        target.error = error


def _chain_steps(*steps: Callable[[GenerationState], None]) -> Callable[[GenerationState], None]:
    """Return a function that applies `steps` to a state until one of them fails."""
    return partial(_run_steps, steps)


def _run_steps(steps: Sequence[Callable[[GenerationState], None]], state: GenerationState) -> None:
    if state.error:
        return
    with _capture_error(state):
        for step in steps:
            step(state)


def _create_states(
    tasks: Sequence[Task], jobs: Mapping[GenerationSettings, JobInputs], indices: Iterator[int]
) -> Iterator[GenerationState]:
    for settings, seeds in tasks:
        for seed in seeds:
            yield GenerationState(next(indices), settings, seed, jobs[settings], jobs[settings].error)
