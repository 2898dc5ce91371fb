"""Resolves the settings of the --hires pass and of a video."""

import logging
import math
from dataclasses import replace

from sdcli.errors import InvalidRequestError
from sdcli.generation.input_validation import round_up_size
from sdcli.generation.sampling_resolution import check_sigmas
from sdcli.options.groups import Request
from sdcli.options.sampler_names import AUTO
from sdcli.options.sampling_settings import SamplingSettings, count_steps, round_to_float32
from sdcli.options.upscale import MAX_SIDE
from sdcli.options.video import HIGH_NOISE, VideoOptions, VideoSettings
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings, Hires

log = logging.getLogger(__name__)


def resolve_hires(request: Request, first_pass: GenerationSettings, model: Model) -> Hires | None:
    options, upscaler = request.hires, request.upscale.hires_upscaler
    if not options.hires or upscaler == "None":
        if options.hires:
            log.warning("--hires has no effect: --hires-upscaler is None")
        return None
    if first_pass.video:
        raise InvalidRequestError("--hires is for images; remove it, or upscale the frames with --upscale-model")
    if first_pass.inputs.is_size_deferred:
        raise InvalidRequestError("--hires needs the size of the first pass in advance; set -W and -H")
    width, height = options.hires_width, options.hires_height
    scale = (
        width / first_pass.width
        if width
        else height / first_pass.height
        if height
        else round_to_float32(options.hires_scale)
    )
    size = width or math.floor(first_pass.width * scale + 0.5), height or math.floor(first_pass.height * scale + 0.5)
    width, height = round_up_size((max(size[0], 1), max(size[1], 1)), model.traits.capabilities.size_multiple)
    if max(width, height) > (max_side := model.traits.capabilities.max_side or MAX_SIDE):
        raise InvalidRequestError(
            f"--hires gives {width}x{height}, more than {max_side} pixels a side; lower --hires-scale"
        )
    check_sigmas("--hires-sigmas", options.hires_sigmas, first_pass.sampling)

    sampling, strength = first_pass.sampling, options.hires_denoising_strength
    steps = options.hires_steps or count_steps(sampling.steps, first_pass.inputs.strength)
    total_steps = (
        len(options.hires_sigmas) - 1
        if options.hires_sigmas
        else max(int(round_to_float32(steps / round_to_float32(strength))), 1)
    )
    # Input images keep the first pass's crop, and are stretched like its output.
    requested_width, requested_height = first_pass.inputs.requested_size
    crop_scale = min(width / requested_width, height / requested_height)
    cropped_size = max(round(requested_width * crop_scale), 1), max(round(requested_height * crop_scale), 1)
    inputs = replace(
        first_pass.inputs, requested_size=cropped_size, strength=1 if options.hires_sigmas else strength if steps else 0
    )
    if model.traits.capabilities.concat_conditioning not in ("inpaint", "fill"):  # the first pass supplies both
        inputs = replace(inputs, init_image=None, mask=None)
    if model.traits.capabilities.concatenates_reference:
        inputs = replace(inputs, references=(inputs.references[0]._replace(size=(width, height)),))
    extras = replace(sampling.extra_args, strength_as_noise_level=False)
    sampling = replace(sampling, steps=total_steps, sigmas=options.hires_sigmas, extra_args=extras)
    return Hires(
        replace(first_pass, width=width, height=height, sampling=sampling, inputs=inputs), upscaler, steps, strength
    )


def resolve_video(
    request: Request, model: Model, sampling: SamplingSettings, high_noise: SamplingSettings | None
) -> VideoSettings | None:
    options, default_video, title = request.video, model.traits.capabilities.video, model.family.title
    if default_video is None:
        if request.run.mode == "vid_gen":
            raise InvalidRequestError(f"-M vid_gen: {title} generates images, not videos; remove it")
        if replace(options, video_frames=None if options.video_frames == 1 else options.video_frames) != VideoOptions():
            raise InvalidRequestError(f"the video flags require -M vid_gen and a video model, and this is {title}")
        return None
    if request.run.mode != "vid_gen":
        raise InvalidRequestError(f"{title} generates videos; add -M vid_gen, with --video-frames 1 for an image")
    video = default_video.apply_options(options)
    if options.vace_strength is not None and video.conditioning_mode != "control":
        raise InvalidRequestError("--vace-strength requires a VACE model")
    if video.high_noise is None:
        expert_values = (value for key, value in vars(options).items() if key.startswith((HIGH_NOISE, "moe_")))
        if any(value not in (None, AUTO) for value in expert_values):
            raise InvalidRequestError(
                "--moe-boundary and the --high-noise-* flags require --high-noise-diffusion-model"
            )
        return video
    if sampling.sigmas and (options.high_noise_steps or 0) >= sampling.steps:
        raise InvalidRequestError("--high-noise-steps leaves none of --sigmas to the low-noise model; lower it")
    return replace(video, high_noise=high_noise, high_noise_steps=options.high_noise_steps)
