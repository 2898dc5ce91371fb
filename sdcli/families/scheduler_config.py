"""The keys of a diffusers scheduler configuration that flow and diffusion models have in common."""

import math
from dataclasses import replace
from typing import Literal

from sdcli.options.noise import (
    BETA_SCHEDULES,
    NUM_TRAIN_TIMESTEPS,
    SpacingConfig,
    compute_alphas_cumprod,
    compute_betas,
)
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.specs.config_section import ConfigSection
from sdcli.specs.model_part import ModelPart

DISTRIBUTIONS: dict[str, Literal["karras", "exponential", "beta"]] = {
    "use_karras_sigmas": "karras",
    "use_exponential_sigmas": "exponential",
    "use_beta_sigmas": "beta",
    "use_lu_lambdas": "exponential",  # uniform in log sigma
}
# These classes identify a distillation method. Other classes only select a solver, which --sampling-method sets.
CONSISTENCY_SAMPLERS = {"LCMScheduler": "lcm", "FlowMatchLCMScheduler": "lcm", "TCDScheduler": "tcd"}
# The only values of these solver options that the samplers implement.
SUPPORTED_SOLVER_OPTIONS = {"thresholding": False, "timestep_scaling": 10, "scale_factors": None}
MIN_TIMESTEPS, MAX_TIMESTEPS = 50, 10_000
MIN_CUMULATIVE_ALPHA = 1e-20


class SchedulerConfig(ConfigSection):
    def __init__(self, denoiser: ModelPart) -> None:
        super().__init__(denoiser, "scheduler")
        self.class_name = str(self.values.get("_class_name", ""))

    @property
    def is_flow_matching(self) -> bool:
        return self.class_name.startswith("FlowMatch")

    def read_betas(self) -> tuple[float, ...]:
        """Return the beta of each training timestep. Missing keys default to Stable Diffusion's values."""
        count = self.get_integer("num_train_timesteps", NUM_TRAIN_TIMESTEPS, MIN_TIMESTEPS, MAX_TIMESTEPS)
        key = "trained_betas" if "trained_betas" in self.values else "beta_end"
        betas = self.get_numbers("trained_betas", count, ()) or compute_betas(
            self.get_choice("beta_schedule", BETA_SCHEDULES),
            self.get_number("beta_start", 0.00085, 1e-9, 1),
            self.get_number("beta_end", 0.012, 1e-9, 1),
            count,
        )
        if not all(1e-12 < beta <= 1 for beta in betas) or compute_alphas_cumprod(betas)[-2] < MIN_CUMULATIVE_ALPHA:
            raise self.make_error(key, f"betas from 0 to 1 whose cumulative alphas exceed {MIN_CUMULATIVE_ALPHA}")
        return betas

    def find_distribution_keys(self) -> list[str]:
        return [key for key in DISTRIBUTIONS if self.get_boolean(key)]

    def read_distribution(self) -> SpacingConfig:
        keys = self.find_distribution_keys()
        if not keys:
            return SpacingConfig()
        if len(keys) > 1:
            raise self.make_error(keys[1], f"false, because {keys[0]} is true")
        sigma_min, sigma_max = self.get_positive_number("sigma_min", 0), self.get_positive_number("sigma_max", 0)
        if sigma_min >= (sigma_max or math.inf):
            raise self.make_error("sigma_min", "less than sigma_max")
        return SpacingConfig(DISTRIBUTIONS[keys[0]], sigma_min or None, sigma_max or None)

    def apply_sampler(self, sampling: SamplingSettings) -> SamplingSettings:
        """Return `sampling` with the configured sampler. `stochastic_sampling` renoises each prediction, like `lcm`."""
        sampler = "lcm" if self.get_boolean("stochastic_sampling") else CONSISTENCY_SAMPLERS.get(self.class_name)
        sampling = replace(sampling, sampler=sampler or sampling.sampler)
        for key, supported_value in SUPPORTED_SOLVER_OPTIONS.items():
            if self.values.get(key, supported_value) != supported_value:
                return replace(sampling, unsupported_sampler_setting=self.describe_key(key))
        return sampling
