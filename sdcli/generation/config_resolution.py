"""Resolves a request to its settings. Every check that needs no weights runs here, before torch is imported."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdcli.adapters.file_search import resolve_lora_file
from sdcli.adapters.textual_inversion import resolve_embeddings
from sdcli.errors import InvalidRequestError, ModelLoadError
from sdcli.families.addons import attach_addons
from sdcli.families.model_loader import recognize_model
from sdcli.generation.expert_resolution import record_expert_flags, resolve_expert_sampling
from sdcli.generation.input_validation import InputImageCache, resolve_inputs, round_up_size
from sdcli.generation.pass_resolution import resolve_hires, resolve_video
from sdcli.generation.sampling_resolution import SamplingCapabilities, resolve_sampling
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.options.devices import TilingOptions
from sdcli.options.groups import Request
from sdcli.options.inputs import MAX_SEED
from sdcli.options.noise import EDM_PREDICTIONS
from sdcli.options.prompt import Prompt, parse_prompt, read_prompt
from sdcli.options.sampling_settings import SamplingSettings, count_steps
from sdcli.options.scopes import Capability
from sdcli.options.speed import FAST_CACHE, MIN_FAST_CACHE_STEPS, CacheSettings, resolve_cache_settings
from sdcli.options.upscale import MAX_SIDE
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings, Inputs
from sdcli.specs.traits import ModelTraits

log = logging.getLogger(__name__)

EMPTY_PROMPT = parse_prompt("")


def read_prompts(
    request: Request, read_prompt: Callable[[str, str, Path | None], Prompt] = read_prompt
) -> tuple[Prompt, Prompt]:
    options = request.prompts
    prompt = read_prompt("--prompt", options.prompt, options.prompt_file)
    negative = EMPTY_PROMPT
    if options.negative_prompt or options.negative_prompt_file:
        negative = read_prompt("--negative-prompt", options.negative_prompt or "", options.negative_prompt_file)
    if negative.loras:
        raise InvalidRequestError("--negative-prompt: a LoRA changes the whole model; move its tag to --prompt")
    for tag in prompt.loras:
        resolve_lora_file(tag.name, request.adapters.lora_model_dir)
    return prompt, negative


def open_model(request: Request) -> Model:
    model = recognize_model(request.models)
    if model.traits.unsupported_reason:
        raise ModelLoadError(
            f"{model.parts[model.family.denoiser.name].source.path}: {model.traits.unsupported_reason}"
        )
    for assumption in model.traits.assumptions:
        log.info("%s", assumption)
    return attach_addons(model, request.models, request.upscale, request.preview)


def list_capabilities(model: Model) -> frozenset[Capability]:
    traits = model.traits
    components = {part.role.component for part in model.parts.values()}
    has_sampled_vae = "vae" in model.parts and not isinstance(model.parts["vae"].config, TinyVaeConfig)
    is_supported = {
        Capability.VAE: "vae" in components,
        Capability.SAMPLED_ENCODING: has_sampled_vae and traits.latent.samples_posterior,
        Capability.TEXT_ENCODER: "te" in components,
        Capability.CLIP_SKIP: traits.text.default_clip_skip is not None,
        Capability.EMBEDDINGS: traits.defaults.sampling.flow is None,
        Capability.FLOW: traits.defaults.sampling.flow is not None,
        Capability.GUIDANCE: traits.defaults.sampling.guidance is not None,
        Capability.TIMESTEP_SHIFT: traits.capabilities.supports_timestep_shift
        and traits.prediction not in EDM_PREDICTIONS,
        Capability.SKIP_LAYERS: traits.capabilities.skippable_layer_count > 0,
        Capability.REFERENCE_IMAGES: traits.capabilities.reference_images is not None
        or traits.capabilities.concatenates_reference,
    }
    return frozenset(capability for capability in Capability if is_supported[capability])


def log_settings(model: Model, settings: GenerationSettings) -> None:
    sampling, high_noise = settings.sampling, settings.video and settings.video.high_noise
    negative_text = settings.negative_prompt.text
    model_title = f"{model.family.title} {model.traits.variant}".strip()
    steps = f"{sampling.steps} step{'s' * (sampling.steps > 1)}"
    scheduler = "on your sigmas" if sampling.sigmas else sampling.scheduler
    details = [f"{steps} of {sampling.sampler} {scheduler}", f"CFG {sampling.cfg_scale:g}"]
    if sampling.guidance is not None:
        details.append(f"guidance {sampling.guidance:g}")
    if high_noise:
        details.append(f"high-noise expert {high_noise.sampler} at CFG {high_noise.cfg_scale:g}")
    if negative_text and negative_text == model.traits.defaults.negative_prompt:
        details.append("the publisher's negative prompt")
    log.info("%s: %dx%d, %s", model_title, settings.width, settings.height, ", ".join(details))


def resolve_seed(requested_seed: int) -> int:
    """Return `requested_seed`, or a random seed if it is negative."""
    return requested_seed if requested_seed >= 0 else secrets.randbelow(2**31)


def resolve_settings(
    request: Request, model: Model, prompts: tuple[Prompt, Prompt], images: InputImageCache
) -> GenerationSettings:
    return apply_prompts_and_seed(resolve_base_settings(request, model, images), request, model, prompts)


def apply_prompts_and_seed(
    base_settings: GenerationSettings, request: Request, model: Model, prompts: tuple[Prompt, Prompt]
) -> GenerationSettings:
    """Return `base_settings`, which many jobs may share, with the prompts and the seeds of `request`."""
    seed, batch_count = resolve_seed(request.image.seed), request.image.batch_count
    if seed + batch_count - 1 > MAX_SEED:
        raise InvalidRequestError(f"--seed {seed}: the batch's seeds would exceed {MAX_SEED}; choose a smaller seed")
    prompt, negative = (
        resolve_embeddings(prompt, model, request.adapters.embd_dir) if prompt.text else prompt for prompt in prompts
    )
    if len(base_settings.branch_kinds) == 1:
        if negative.text:
            log.warning("the negative prompt has no effect at --cfg-scale 1")
    elif request.prompts.negative_prompt is None and request.prompts.negative_prompt_file is None:
        negative = (
            parse_prompt(model.traits.defaults.negative_prompt)
            if model.traits.defaults.negative_prompt
            else EMPTY_PROMPT
        )
    changes: dict[str, Any] = {"prompt": prompt, "negative_prompt": negative, "seeds": range(seed, seed + batch_count)}
    hires = base_settings.hires
    hires = hires and hires._replace(settings=replace(hires.settings, **changes))
    settings = replace(base_settings, hires=hires, **changes)
    model.family.count_prompt_tokens(settings)  # so that a prompt that is too long fails only its own job
    return settings


def resolve_base_settings(request: Request, model: Model, images: InputImageCache) -> GenerationSettings:
    """Return the settings of `request` without its prompts and seeds."""
    image, traits = request.image, model.traits
    inputs = resolve_inputs(request, model, images)
    width, height = round_up_size(inputs.requested_size, traits.capabilities.size_multiple)
    if (width, height) != inputs.requested_size and inputs.requested_size != traits.defaults.size:
        log.warning(
            "%dx%d is rounded up to %dx%d, a multiple of %d",
            *inputs.requested_size,
            width,
            height,
            traits.capabilities.size_multiple,
        )
    if max(width, height) > (traits.capabilities.max_side or MAX_SIDE):
        raise InvalidRequestError(
            f"this model generates at most {traits.capabilities.max_side} pixels a side; lower -W and -H"
        )

    clip_skip, clip_skip_range = (
        traits.text.default_clip_skip and (request.prompts.clip_skip or traits.text.default_clip_skip),
        traits.text.clip_skip_range,
    )
    if clip_skip and clip_skip not in clip_skip_range:
        raise InvalidRequestError(
            f"--clip-skip {clip_skip}: this text encoder allows {clip_skip_range.start} to {clip_skip_range.stop - 1}"
        )

    defaults = (
        traits.capabilities.reference_images.sampling
        if traits.capabilities.reference_images and inputs.references
        else traits.defaults.sampling
    )
    capabilities = SamplingCapabilities(
        skippable_layers=traits.capabilities.skippable_layer_count,
        has_image_guidance=bool(traits.capabilities.concat_conditioning or inputs.references),
        shifts_timesteps=traits.capabilities.supports_timestep_shift,
        is_edm=traits.prediction in EDM_PREDICTIONS,
        has_init_image=bool(inputs.init_image and not traits.capabilities.video),
    )
    if traits.capabilities.video and traits.capabilities.video.high_noise:
        sampling, high_noise = resolve_expert_sampling(
            request, defaults, traits.capabilities.video.high_noise, capabilities
        )
    else:
        sampling, high_noise = resolve_sampling(request.sampling, defaults, capabilities), None
    _warn_if_init_image_is_erased(inputs, sampling, traits)
    tiling = request.tiling
    if "vae" not in model.parts and tiling != TilingOptions():
        raise InvalidRequestError(f"{model.family.title} has no VAE; remove --vae-tiling and its settings")
    settings = GenerationSettings(
        prompt=EMPTY_PROMPT,
        negative_prompt=EMPTY_PROMPT,
        clip_skip=clip_skip,
        width=width,
        height=height,
        seeds=range(0),
        rng=image.rng,
        sampler_rng=image.sampler_rng or image.rng,
        sampling=sampling,
        prediction=traits.prediction,
        precision=request.precision,
        inputs=inputs,
        recorded_flags=record_expert_flags(request, high_noise),
        video=resolve_video(request, model, sampling, high_noise),
        caching=_resolve_step_cache(request, traits, sampling),
    )
    return replace(settings, hires=resolve_hires(request, settings, model))


def _warn_if_init_image_is_erased(inputs: Inputs, sampling: SamplingSettings, traits: ModelTraits) -> None:
    """A flow model's first step starts from pure noise, and with few steps even the default strength includes it."""
    is_only_initial_latent = inputs.init_image and not (
        inputs.mask or traits.capabilities.concat_conditioning or traits.capabilities.video
    )
    has_default_start = sampling.flow and not (sampling.sigmas or sampling.extra_args.strength_as_noise_level)
    if is_only_initial_latent and has_default_start and count_steps(sampling.steps, inputs.strength) == sampling.steps:
        log.warning(
            "--init-img sets only the size: --strength %g runs all %d steps from pure noise; lower it or raise --steps",
            *(inputs.strength, sampling.steps),
        )


def _resolve_step_cache(request: Request, traits: ModelTraits, sampling: SamplingSettings) -> CacheSettings | None:
    steps = min(sampling.steps, traits.defaults.sampling.steps)
    caching = resolve_cache_settings(
        request.speed, FAST_CACHE if steps >= MIN_FAST_CACHE_STEPS else None, traits.capabilities.teacache_polynomial
    )
    uses_default_polynomial = (
        caching
        and traits.capabilities.teacache_polynomial
        and caching.args.coefficients == traits.capabilities.teacache_polynomial.coefficients
    )
    if (
        uses_default_polynomial
        and traits.capabilities.teacache_polynomial
        and traits.capabilities.teacache_polynomial.fitted_family
    ):
        log.info(
            "TeaCache's polynomial is borrowed from %s, not fitted to this model",
            traits.capabilities.teacache_polynomial.fitted_family,
        )
    return caching
