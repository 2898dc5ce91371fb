"""The prediction and the sampling defaults that a scheduler configuration gives a UNet."""

import math
import re
from dataclasses import replace

from sdcli.errors import ModelLoadError
from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.flow_spec import make_constant_shift
from sdcli.families.scheduler_config import CONSISTENCY_SAMPLERS, SchedulerConfig
from sdcli.options.noise import DEFAULT_EDM_PARAMETERS, EDM_PREDICTIONS, EdmParameters, SpacingConfig, TrainingSchedule
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.specs.model_part import ModelPart

FINE_TUNED_FLOWS = {"sd3_flow": make_constant_shift(3), "flux_flow": make_constant_shift(math.e, flag_is_exponent=True)}
# The values of --prediction, by the spellings of diffusers, ModelSpec and the original YAML configurations.
PREDICTION_PATTERNS = {
    "eps": r"eps(ilon)?",
    "v": r"v([_-]?pred(iction)?)?",
    "x0": r"sample|x0",
    "sd3_flow": r"(rectified[_-])?flow([_-](prediction|matching))?",
}
EDM_FORMS = {"eps": "edm", "v": "edm_v"}
MULTISTEP_CLASSES = ("DPMSolverMultistep", "DPMSolverSinglestep", "DEISMultistep", "UniPCMultistep", "SASolver")
CLIPPING_CLASSES = ("DDIM", "DDPM", "HeunDiscrete", "LCM", "TCD")
LEADING_CLASSES = ("DDIM", "DDPM", "PNDM", "LCM", "TCD")  # whose default timestep_spacing is leading


def resolve_prediction(denoiser: ModelPart, requested_prediction: str | None) -> str | None:
    """Return the value of --prediction, or else the configured one, or else None."""
    config = SchedulerConfig(denoiser)
    if requested_prediction:
        return requested_prediction
    prediction = _read_prediction(config)
    if prediction is None and "prediction_type" in config.values:
        error_message = f"{config.describe_key('prediction_type')}, which is not supported"
        raise ModelLoadError(f"{error_message}; pass --prediction to override it")
    return prediction


def read_sampling(denoiser: ModelPart, prediction: str | None, can_clip: bool) -> SamplingSettings:
    """The configuration applies only if it is for the same kind of noise as `prediction`: flow, EDM or discrete.

    `can_clip` is false for a family whose diffusers pipeline overrides `clip_sample`.
    """
    config = SchedulerConfig(denoiser)
    configured_prediction = _read_prediction(config)
    is_applicable = bool(config.values) and _get_noise_kind(prediction) == _get_noise_kind(configured_prediction)
    if prediction in FINE_TUNED_FLOWS:
        defaults = SamplingSettings(flow=FINE_TUNED_FLOWS[prediction])
        if not is_applicable:
            return defaults
        return apply_flow_config(replace(defaults, sampler="euler"), denoiser, prediction)

    # Playground 2.5 is published with this sampler and scheduler; those of edm_v are sd-cli's.
    defaults = {
        "edm": SamplingSettings(sampler="dpm++2m", scheduler="karras"),
        "edm_v": SamplingSettings(scheduler="exponential"),
    }.get(prediction or "", SamplingSettings())
    if not is_applicable:
        return defaults
    sampling = config.apply_sampler(defaults)
    if can_clip and config.class_name.startswith(CLIPPING_CLASSES) and config.get_boolean("clip_sample"):
        sampling = replace(sampling, unsupported_sampler_setting=config.describe_key("clip_sample"))
    if prediction in EDM_PREDICTIONS and _is_edm(config):
        return _apply_edm_config(sampling, config, DEFAULT_EDM_PARAMETERS[prediction])
    # The rescaling belongs to the configured prediction, or to v, which it was designed for.
    is_rescaled = config.get_boolean("rescale_betas_zero_snr") and prediction in ("v", configured_prediction)
    training = TrainingSchedule(config.read_betas(), is_rescaled)
    return _apply_spacing(replace(sampling, training=training), config)


def _get_noise_kind(prediction: str | None) -> str:
    return "flow" if prediction in FINE_TUNED_FLOWS else "edm" if prediction in EDM_PREDICTIONS else "discrete"


def _is_edm(config: SchedulerConfig) -> bool:
    return config.class_name.startswith("EDM") or "sigma_data" in config.values


def _read_prediction(config: SchedulerConfig) -> str | None:
    if config.is_flow_matching or config.get_boolean("use_flow_sigmas"):
        return "sd3_flow"
    # Epsilon is the default of every scheduler class. Without a class, the family decides.
    name = str(config.values.get("prediction_type", "epsilon" if config.class_name or _is_edm(config) else ""))
    prediction = next((key for key, pattern in PREDICTION_PATTERNS.items() if re.fullmatch(pattern, name)), None)
    if _is_edm(config):
        return EDM_FORMS.get(prediction or "")
    return "edm_v" if prediction == "v" and config.values.get("timestep_type") == "continuous" else prediction


def _apply_edm_config(sampling: SamplingSettings, config: SchedulerConfig, defaults: EdmParameters) -> SamplingSettings:
    edm = EdmParameters(*(config.get_positive_number(key, default) for key, default in defaults._asdict().items()))
    if edm.sigma_min >= edm.sigma_max:
        raise config.make_error("sigma_max", f"more than sigma_min, which is {edm.sigma_min:g}")
    spacing = SpacingConfig(
        distribution=config.get_choice("sigma_schedule", ("karras", "exponential")),
        rho=config.get_number("rho", 7, 0.1, 100),
        is_multistep=True,
        ends_at_sigma_min=_is_final_sigma_min(config),
    )
    return replace(sampling, training=TrainingSchedule(edm=edm), spacing=spacing, scheduler=_select_scheduler(spacing))


def _apply_spacing(sampling: SamplingSettings, config: SchedulerConfig) -> SamplingSettings:
    timestep_count = len(sampling.training.betas)
    is_leading = config.class_name.startswith(LEADING_CLASSES)
    spacings = ("leading", "linspace", "trailing") if is_leading else ("linspace", "leading", "trailing")
    spacing = config.read_distribution()._replace(
        timestep_spacing=config.get_choice("timestep_spacing", spacings),
        steps_offset=config.get_integer("steps_offset", 0, 0, timestep_count - 1),
        is_multistep=config.class_name.startswith(MULTISTEP_CLASSES),
        lambda_min=config.get_number("lambda_min_clipped", -math.inf, -math.inf, 0),
        ends_at_sigma_min=_is_final_sigma_min(config),
        distillation_steps=config.get_integer("original_inference_steps", 50, 1, timestep_count),
    )
    scheduler = "lcm" if config.class_name in CONSISTENCY_SAMPLERS else _select_scheduler(spacing)
    sampling = replace(sampling, spacing=spacing, scheduler=scheduler)
    if config.values.get("interpolation_type", "linear") != "linear":
        setting = config.describe_key("interpolation_type")
        return replace(sampling, scheduler="publisher", unsupported_schedule_setting=setting)
    return sampling


def _is_final_sigma_min(config: SchedulerConfig) -> bool:
    return config.get_choice("final_sigmas_type", ("zero", "sigma_min")) == "sigma_min"


def _select_scheduler(spacing: SpacingConfig) -> str:
    """Return the equivalent sd-cli scheduler, whose name other programs know, or `publisher` if there is none."""
    if spacing.ends_at_sigma_min or spacing.sigma_min or spacing.sigma_max or spacing.rho != SpacingConfig().rho:
        return "publisher"
    if spacing.distribution is None:
        # Every base model's directory has linspace or leading, and must give the same image as its single file.
        is_default = spacing.timestep_spacing != "trailing" and spacing.lambda_min == -math.inf
        return "discrete" if is_default else "publisher"
    spans_all_timesteps = spacing.is_multistep or spacing.timestep_spacing == "linspace"
    return spacing.distribution if spans_all_timesteps and spacing.distribution != "beta" else "publisher"
