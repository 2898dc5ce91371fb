"""The sampling defaults that a scheduler configuration gives a flow model."""

import math
from dataclasses import replace

from sdcli.errors import ModelLoadError
from sdcli.families.scheduler_config import SchedulerConfig
from sdcli.options.noise import NUM_TRAIN_TIMESTEPS, SpacingConfig, TrainingSchedule, compute_sigmas
from sdcli.options.sampling_settings import FlowConfig, SamplingSettings
from sdcli.specs.model_part import ModelPart

SHIFT_KEYS = {"shift", "flow_shift", "use_dynamic_shifting"}


def apply_flow_config(
    defaults: SamplingSettings, denoiser: ModelPart, requested_prediction: str | None, can_invert: bool = True
) -> SamplingSettings:
    """Return `defaults` updated from the scheduler configuration of `denoiser`.

    `can_invert` is false for a pipeline that computes with the timestep's value.
    """
    config = SchedulerConfig(denoiser)
    if not config.values or not defaults.flow:
        return defaults
    config.get_choice("num_train_timesteps", (NUM_TRAIN_TIMESTEPS,))
    # FlowMatch schedulers have no such key; in their configuration it remains from another scheduler's.
    prediction = "flow_prediction" if config.is_flow_matching else config.values.get("prediction_type")
    if prediction not in (None, "flow_prediction") and not requested_prediction:
        error_message = f"{config.describe_key('prediction_type')}, which is not supported for this model"
        raise ModelLoadError(f"{error_message}; correct it, or pass --prediction to run it as a flow model")

    flow = _apply_shift(defaults.flow, config) if SHIFT_KEYS & config.values.keys() else defaults.flow
    flow = flow._replace(
        terminal=config.get_number("shift_terminal", flow.terminal, 0, 0.999),
        is_inverted=bool(config.get_choice("invert_sigmas", (False, True) if can_invert else (False,))),
    )
    spacing, unsupported_key = _read_spacing(config)
    sampling = replace(config.apply_sampler(defaults), flow=flow, scheduler="publisher", spacing=spacing)
    if unsupported_key:
        return replace(sampling, unsupported_schedule_setting=config.describe_key(unsupported_key))
    if defaults.scheduler != "flux2":
        return sampling
    # These pipelines compute the dynamic shift themselves, and read none of the keys of its ramp.
    is_dynamic = flow.is_dynamic or not SHIFT_KEYS & config.values.keys()
    if is_dynamic and not (flow.terminal or flow.has_linear_shift or spacing.distribution):
        return replace(
            sampling, scheduler=defaults.scheduler, flow=defaults.flow._replace(is_inverted=flow.is_inverted)
        )
    return replace(sampling, flow=flow._replace(has_fitted_shift=is_dynamic))


def _apply_shift(flow: FlowConfig, config: SchedulerConfig) -> FlowConfig:
    flow = flow._replace(terminal=0)
    if not config.get_boolean("use_dynamic_shifting"):
        key = "flow_shift" if "flow_shift" in config.values and not config.is_flow_matching else "shift"
        exponent = math.log(config.get_positive_number(key, 1))
        return flow._replace(mu_range=(exponent, exponent))
    base_shift, max_shift = config.get_number("base_shift", 0.5), config.get_number("max_shift", 1.15)
    base_seq_len, max_seq_len = (
        config.get_positive_number("base_image_seq_len", 256),
        config.get_positive_number("max_image_seq_len", 4096),
    )
    slope = (max_shift - base_shift) / max(max_seq_len - base_seq_len, 1)
    return flow._replace(
        mu_range=(
            base_shift + slope * (flow.base_image_seq_len - base_seq_len),
            base_shift + slope * (flow.max_image_seq_len - base_seq_len),
        ),
        is_dynamic=True,
        has_linear_shift=config.get_choice("time_shift_type", ("exponential", "linear")) == "linear",
    )


def _read_spacing(config: SchedulerConfig) -> tuple[SpacingConfig, str | None]:
    """Return the spacing, and the key that it cannot represent, if there is one."""
    spacing = config.read_distribution()
    if config.is_flow_matching or not config.get_boolean("use_flow_sigmas"):
        return SpacingConfig(spacing.distribution), None
    if config.values.get("final_sigmas_type", "zero") != "zero":
        return spacing, "final_sigmas_type"
    if not spacing.distribution:
        return spacing, None
    # Multistep solvers respace a diffusion model's sigmas. Only UniPC's Karras spacing converts them to a flow's.
    if spacing.distribution != "karras" or not config.class_name.startswith("UniPC"):
        return spacing, config.find_distribution_keys()[0]
    sigmas = compute_sigmas(TrainingSchedule(config.read_betas()))
    sigma_min, sigma_max = spacing.sigma_min or sigmas[0], spacing.sigma_max or sigmas[-1]
    return SpacingConfig("karras", sigma_min, sigma_max, is_multistep=True), None
