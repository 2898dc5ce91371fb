"""Resolves the sampling flags against a model's defaults, and warns about each flag that has no effect."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import NamedTuple

from sdcli.errors import InvalidRequestError
from sdcli.options.sampling import (
    DYNAMIC_SHIFT_SCHEDULERS,
    ETA_SAMPLERS,
    EXTRA_KEYS,
    FLOW_SCHEDULERS,
    STRETCHED_SCHEDULERS,
    TABLE_SCHEDULERS,
    SamplingOptions,
    get_default_eta,
)
from sdcli.options.sampling_settings import FlowConfig, SamplingSettings, SkipLayerGuidance

log = logging.getLogger(__name__)

SCHEDULER_BY_SAMPLER = {"lcm": "lcm", "tcd": "lcm", "ddim_trailing": "simple"}
MIN_FLOW_SHIFT, MAX_FLOW_SHIFT = 0.01, 1000
MAX_CFG_PP_SCALE = 2


class SamplingCapabilities(NamedTuple):
    """The sampling features that a model and its inputs support."""

    skippable_layers: int = 0
    has_image_guidance: bool = False
    shifts_timesteps: bool = False  # SDXL
    is_edm: bool = False  # its prediction is edm or edm_v
    has_init_image: bool = False


class FlagWarning(NamedTuple):
    subject: str  # starts with the name of the flag that it concerns
    detail: str
    is_no_effect: bool = True  # `detail` is then the reason, and otherwise the rest of the sentence

    @property
    def flag(self) -> str:
        return self.subject.split()[0]


def check_sigmas(flag: str, sigmas: tuple[float, ...], defaults: SamplingSettings) -> None:
    if defaults.flow and sigmas and sigmas[0] > 1:
        raise InvalidRequestError(f"{flag} starts at {sigmas[0]:g}, but a flow model's sigmas are 1 at most")


def resolve_sampling(
    options: SamplingOptions, defaults: SamplingSettings, capabilities: SamplingCapabilities
) -> SamplingSettings:
    settings, warnings = collect_sampling(options, defaults, capabilities)
    log_warnings(warnings)
    return settings


def log_warnings(warnings: Iterable[FlagWarning]) -> None:
    for warning in warnings:
        log.warning("%s has no effect: %s" if warning.is_no_effect else "%s %s", warning.subject, warning.detail)


def collect_sampling(
    options: SamplingOptions, defaults: SamplingSettings, capabilities: SamplingCapabilities
) -> tuple[SamplingSettings, list[FlagWarning]]:
    """Return the settings, and the warnings about them without logging any."""
    warnings: list[FlagWarning] = []
    check_sigmas("--sigmas", options.sigmas, defaults)
    sampler = options.sampling_method or defaults.sampler
    settings = replace(
        defaults,
        steps=len(options.sigmas) - 1 if options.sigmas else options.steps or defaults.steps,
        sampler=sampler,
        scheduler=_resolve_scheduler(options, sampler, defaults, capabilities),
        cfg_scale=defaults.cfg_scale if options.cfg_scale is None else options.cfg_scale,
        guidance=defaults.guidance if None in (defaults.guidance, options.guidance) else options.guidance,
        eta=_resolve_eta(options.eta, sampler, defaults.flow, warnings),
        sigmas=options.sigmas,
        fixed_shift=_resolve_flow_shift(options.flow_shift, defaults.flow),
        extra_args=options.extra_sample_args or defaults.extra_args,
    )
    _check_checkpoint_settings(options, settings)
    if capabilities.has_image_guidance and options.img_cfg_scale is not None:
        settings = replace(settings, img_cfg_scale=options.img_cfg_scale)
    elif options.img_cfg_scale not in (None, 1):
        warnings.append(FlagWarning("--img-cfg-scale", "it needs an inpainting or edit model and its image"))
    if capabilities.shifts_timesteps and not capabilities.is_edm:
        settings = replace(settings, timestep_shift=options.timestep_shift)
    settings = replace(
        settings, skip_layers=_resolve_skip_layers(options, settings, capabilities.skippable_layers, warnings)
    )
    return settings, [*warnings, *_check_flags(options, settings), *_check_extra_keys(settings, capabilities)]


def _check_checkpoint_settings(options: SamplingOptions, settings: SamplingSettings) -> None:
    if settings.unsupported_sampler_setting and not options.sampling_method:
        error_message = f"{settings.unsupported_sampler_setting}, which is not supported"
        raise InvalidRequestError(f"{error_message}; pass --sampling-method to sample without it")
    if settings.unsupported_schedule_setting and settings.scheduler == "publisher" and not settings.sigmas:
        error_message = f"{settings.unsupported_schedule_setting}, which is not supported"
        raise InvalidRequestError(f"{error_message}; pass another --scheduler, such as discrete")


def _resolve_scheduler(
    options: SamplingOptions, sampler: str, defaults: SamplingSettings, capabilities: SamplingCapabilities
) -> str:
    uses_default_scheduler = capabilities.is_edm or sampler == defaults.sampler
    default = defaults.scheduler if uses_default_scheduler else SCHEDULER_BY_SAMPLER.get(sampler, defaults.scheduler)
    if options.sigmas or options.scheduler is None:
        return default
    if options.scheduler == "publisher" and not defaults.flow:
        if not defaults.spacing:
            raise InvalidRequestError(
                "--scheduler publisher needs a flow model or a scheduler configuration; try karras"
            )
    elif defaults.flow is None and options.scheduler in FLOW_SCHEDULERS:
        raise InvalidRequestError(f"--scheduler {options.scheduler} is for flow models; try karras")
    if defaults.flow and options.scheduler in TABLE_SCHEDULERS:
        raise InvalidRequestError(
            f"--scheduler {options.scheduler} is a table of a UNet's noise levels; for a flow model try beta"
        )
    return options.scheduler


def _resolve_eta(eta: float | None, sampler: str, flow: FlowConfig | None, warnings: list[FlagWarning]) -> float:
    default = get_default_eta(sampler)
    if eta is None or eta == default:
        return default
    if sampler not in ETA_SAMPLERS:
        warnings.append(FlagWarning("--eta", f"{sampler} does not use it"))
        return default
    if sampler == "er_sde" and eta > 0:
        warnings.append(FlagWarning("--eta", "er_sde adds all of its noise, or none with --eta 0"))
        return default
    if eta > 1 and sampler == "tcd":
        raise InvalidRequestError("--eta is from 0 to 1 for tcd")
    if eta > 1 and flow and not sampler.startswith("dpm++2m_sde"):
        detail = f"is lowered to 1, the maximum that {sampler} can use on a flow model"
        warnings.append(FlagWarning("--eta", detail, is_no_effect=False))
        return 1
    return eta


def _resolve_flow_shift(value: float | None, flow: FlowConfig | None) -> float | None:
    if value is None or flow is None:
        return None
    factor = math.exp(value) if flow.flag_is_exponent else value
    if not MIN_FLOW_SHIFT <= factor <= MAX_FLOW_SHIFT:
        quantity = "the log of a factor, for this model," if flow.flag_is_exponent else "a factor"
        raise InvalidRequestError(
            f"--flow-shift is {quantity} from {MIN_FLOW_SHIFT} to {MAX_FLOW_SHIFT}, and {factor:g} is outside that"
        )
    return factor


def _resolve_skip_layers(
    options: SamplingOptions, settings: SamplingSettings, layer_count: int, warnings: list[FlagWarning]
) -> SkipLayerGuidance | None:
    start, end, layers = options.skip_layer_start, options.skip_layer_end, options.skip_layers
    if not layer_count and not settings.extra_args.slg_uncond:  # the scopes of the flags give the warnings
        return None
    if not options.slg_scale and not (settings.extra_args.slg_uncond and "negative" in settings.branches):
        for flag, value in (("--skip-layers", layers), ("--skip-layer-start", start), ("--skip-layer-end", end)):
            if value is not None:
                warnings.append(FlagWarning(flag, "it needs --slg-scale"))
        return None
    skip_layers = SkipLayerGuidance(
        options.slg_scale,
        frozenset((7, 8, 9) if layers is None else layers),
        0.01 if start is None else start,
        0.2 if end is None else end,
    )
    subject = "--slg-scale" if options.slg_scale else "--extra-sample-args slg_uncond"
    if not layer_count or not skip_layers.layers:
        warnings.append(
            FlagWarning(subject, "--skip-layers is empty" if layer_count else "this model has no blocks to skip")
        )
        return None
    if max(skip_layers.layers) >= layer_count:
        raise InvalidRequestError(
            f"--skip-layers names block {max(skip_layers.layers)}, but this model's are 0 to {layer_count - 1}"
        )
    if not skip_layers.get_active_steps(settings.steps):
        warnings.append(
            FlagWarning(subject, f"none of {settings.steps} steps lies in its window; raise --skip-layer-end")
        )
    return skip_layers


def _check_flags(options: SamplingOptions, settings: SamplingSettings) -> Iterator[FlagWarning]:
    overridden_flags = {
        "--steps": options.steps not in (None, settings.steps),
        "--scheduler": options.scheduler not in (None, settings.scheduler),
        "--flow-shift": settings.fixed_shift is not None and settings.sampler != "tcd",
    }
    for flag, is_specified in overridden_flags.items():
        if is_specified and options.sigmas:
            yield FlagWarning(flag, "--sigmas sets the schedule")
    if settings.sampler.endswith("cfg_pp") and settings.cfg_scale > MAX_CFG_PP_SCALE:
        detail = f"needs a --cfg-scale up to {MAX_CFG_PP_SCALE}; a higher one oversaturates the image"
        yield FlagWarning(f"--sampling-method {settings.sampler}", detail, is_no_effect=False)
    if (entry_count := len(settings.extra_args.guidance_schedule)) > settings.steps + 1:
        detail = f"has {entry_count} entries; only the first {settings.steps} count"
        yield FlagWarning("--extra-sample-args guidance_schedule", detail, is_no_effect=False)


def _check_extra_keys(settings: SamplingSettings, capabilities: SamplingCapabilities) -> Iterator[FlagWarning]:
    extras, has_guidance = settings.extra_args, len(settings.branches) > 1
    scheduler = "" if settings.sigmas else settings.scheduler
    distribution = settings.spacing.distribution if settings.spacing and scheduler == "publisher" else scheduler
    scheduler = scheduler if settings.flow else ""
    has_shift_ramp = scheduler in DYNAMIC_SHIFT_SCHEDULERS and settings.fixed_shift is None
    is_stretchable = scheduler in STRETCHED_SCHEDULERS
    ramp_flags, stretch_flags = (
        f"--scheduler {' or '.join(names)}" for names in (DYNAMIC_SHIFT_SCHEDULERS, STRETCHED_SCHEDULERS)
    )
    requirements = {
        "": (True, ""),
        "guidance": (has_guidance, "a --cfg-scale other than 1"),
        "threshold": (
            has_guidance and extras.apg_norm_threshold > 0,
            "apg_norm_threshold and a --cfg-scale other than 1",
        ),
        "negative": ("negative" in settings.branches, "a --cfg-scale other than 1"),
        "ramp": (has_shift_ramp, f"{ramp_flags}, without --flow-shift"),
        "stretching": (is_stretchable, stretch_flags),
        "stretch": (is_stretchable and extras.stretch, f"{stretch_flags}, with stretch on"),
        "image": (capabilities.has_init_image, "--init-img"),
        "noise level": (
            capabilities.has_init_image and extras.strength_as_noise_level,
            "--init-img and strength_as_noise_level=1",
        ),
        **{name: (settings.sampler == name, f"--sampling-method {name}") for name in ("lcm", "euler_ge", "lms")},
        **{name: (distribution == name, f"--scheduler {name}") for name in ("beta", "logit_normal")},
    }
    for key in fields(extras):
        is_satisfied, requirement = requirements[EXTRA_KEYS[key.name][1]]
        if not is_satisfied and getattr(extras, key.name) != key.default:
            yield FlagWarning(f"--extra-sample-args {key.name}", f"it needs {requirement}")
