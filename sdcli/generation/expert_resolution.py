"""Resolves the sampling of a high-noise expert, which inherits each flag that no --high-noise-* flag overrides."""

from dataclasses import replace

from sdcli.generation.sampling_resolution import SamplingCapabilities, collect_sampling, log_warnings
from sdcli.options.groups import Request
from sdcli.options.sampler_names import AUTO
from sdcli.options.sampling import SamplingOptions
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.table import FLAGS
from sdcli.options.video import HIGH_NOISE, HIGH_NOISE_SAMPLING_FIELDS


def resolve_expert_sampling(
    request: Request,
    low_defaults: SamplingSettings,
    high_defaults: SamplingSettings,
    capabilities: SamplingCapabilities,
) -> tuple[SamplingSettings, SamplingSettings]:
    """Return the low-noise and the high-noise expert's sampling. A shared flag has an effect if either uses it."""
    overrides = request.video.high_noise_overrides
    values = {name: getattr(SamplingOptions, name) if value == AUTO else value for name, value in overrides.items()}
    low_noise, low_warnings = collect_sampling(request.sampling, low_defaults, capabilities)
    high_noise, high_warnings = collect_sampling(replace(request.sampling, **values), high_defaults, capabilities)

    expert_flags = {FLAGS[name].name: FLAGS[HIGH_NOISE + name].name for name in overrides}
    for warning in low_warnings:
        is_unused_by_both = any(other.subject == warning.subject for other in high_warnings)
        if not warning.is_no_effect or is_unused_by_both or warning.flag in expert_flags:
            log_warnings([warning])
    for warning in high_warnings:
        if warning.flag in expert_flags:
            log_warnings([warning._replace(subject=warning.subject.replace(warning.flag, expert_flags[warning.flag]))])
        elif not warning.is_no_effect and warning not in low_warnings:
            log_warnings([warning])
    return low_noise, high_noise


def record_expert_flags(request: Request, high_noise: SamplingSettings | None) -> tuple[tuple[str, str], ...]:
    """Return `request.metadata_fields` with a high-noise field for each inherited flag.

    An absent field then always means the model's default, whatever the low-noise fields contain.
    """
    recorded = dict(request.metadata_fields)
    resolved_values = {}
    if high_noise:
        resolved_values = {"sampling_method": high_noise.sampler, "cfg_scale": high_noise.cfg_scale}
        resolved_values |= {} if request.sampling.eta is None else {"eta": high_noise.eta}
    for name in HIGH_NOISE_SAMPLING_FIELDS:
        label = FLAGS[HIGH_NOISE + name].label
        text = recorded.pop(label, None) or recorded.get(FLAGS[name].label)
        if high_noise and (value := resolved_values.get(name, text)) is not None:
            recorded[label] = str(value)
    return tuple(recorded.items())
