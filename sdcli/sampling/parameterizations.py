"""Denoiser parameterizations: how a network's input is scaled, and how its output gives the denoised latent."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdcli.options.noise import DEFAULT_EDM_PARAMETERS, EDM_PREDICTIONS, NUM_TRAIN_TIMESTEPS, compute_sigmas
from sdcli.options.sampling_settings import SamplingSettings, round_to_float32


class Scalings(NamedTuple):
    """The coefficients of denoised = c_skip * x + c_out * network(c_in * x, timestep)."""

    c_in: float
    c_skip: float
    c_out: float
    timestep: float


class AncestralStep(NamedTuple):
    """A step that denoises to `sigma_down`, multiplies by `alpha_ratio`, then adds noise scaled by `sigma_up`."""

    sigma_down: float
    alpha_ratio: float
    sigma_up: float


@dataclass(frozen=True)
class Parameterization:
    """x = denoised + sigma * noise. This base class is for a network that predicts the noise (eps)."""

    sigmas: Sequence[float]  # indexed by timestep, in increasing order

    @property
    def last_timestep(self) -> int:
        return len(self.sigmas) - 1

    def get_alpha(self, sigma: float) -> float:
        """Return the coefficient of the denoised latent in x at `sigma`."""
        return 1

    def get_input_std(self, sigma: float) -> float:
        """Return the divisor that normalizes x at `sigma` for the network."""
        return math.hypot(sigma, 1)

    def timestep_to_sigma(self, timestep: float) -> float:
        index = min(int(timestep), len(self.sigmas) - 2)
        return self.sigmas[index] * math.pow(self.sigmas[index + 1] / self.sigmas[index], timestep - index)

    def sigma_to_timestep(self, sigma: float) -> float:
        index = min(max(bisect_right(self.sigmas, sigma) - 1, 0), len(self.sigmas) - 2)
        fraction = math.log(sigma / self.sigmas[index]) / math.log(self.sigmas[index + 1] / self.sigmas[index])
        return index + min(max(fraction, 0), 1)

    def get_scalings(self, sigma: float) -> Scalings:
        return Scalings(1 / self.get_input_std(sigma), 1, -sigma, self.sigma_to_timestep(sigma))

    def get_shifted_scalings(self, sigma: float, max_timestep: int) -> Scalings:
        """Return the scalings for a network that was distilled with its timesteps rescaled to [0, `max_timestep`]."""
        original = self.get_scalings(sigma)
        timestep_count = len(self.sigmas)
        scaled_timestep = round_to_float32(original.timestep) * max_timestep / timestep_count
        timestep = min(math.floor(scaled_timestep + 0.5), timestep_count - 1)
        shifted = self.get_scalings(self.timestep_to_sigma(timestep))
        return Scalings(original.c_in, shifted.c_skip * original.c_in / shifted.c_in, shifted.c_out, timestep)

    def noise_fraction_to_sigma(self, noise_fraction: float) -> float:
        """Return the sigma at which sigma / (sigma + alpha) equals `noise_fraction`."""
        return noise_fraction / (1 - noise_fraction)

    def clamp_sigma(self, sigma: float) -> float:
        """Return the value nearest to `sigma` whose log signal-to-noise ratio is finite."""
        return sigma

    def get_midpoint_sigma(self, sigma: float, sigma_next: float) -> float:
        """Return the midpoint of `sigma` and `sigma_next` in log signal-to-noise ratio."""
        return math.sqrt(sigma * sigma_next)

    def get_sigma_at_scaled_timestep(self, sigma: float, scale: float) -> float:
        """Return the sigma at `scale` times the timestep of `sigma`. Both timesteps are integers."""
        upper_index = min(max(bisect_left(self.sigmas, sigma), 1), len(self.sigmas) - 1)
        nearest_timestep = min(upper_index - 1, upper_index, key=lambda timestep: abs(self.sigmas[timestep] - sigma))
        return self.sigmas[int(round_to_float32(round_to_float32(scale) * nearest_timestep))]

    def get_renoising_step(self, sigma_down: float, sigma_next: float) -> AncestralStep:
        """Return the step that gives a latent at `sigma_down` the signal and noise coefficients of `sigma_next`."""
        if sigma_down >= sigma_next:
            return AncestralStep(sigma_down, 1, 0)
        alpha_ratio = self.get_alpha(sigma_next) / self.get_alpha(sigma_down)
        sigma_up = math.sqrt(max(sigma_next**2 - (alpha_ratio * sigma_down) ** 2, 0))
        return AncestralStep(sigma_down, alpha_ratio, sigma_up)

    def get_ancestral_step(self, sigma: float, sigma_next: float, eta: float) -> AncestralStep:
        """Return the step from `sigma` to `sigma_next` whose added noise is scaled by `eta`."""
        sigma_down = sigma_next * math.sqrt(max(1 - eta**2 * (1 - (sigma_next / sigma) ** 2), 0))
        return self.get_renoising_step(sigma_down, sigma_next)


class VelocityParameterization(Parameterization):
    """For a network that predicts v, as in Salimans and Ho (2022), "Progressive Distillation"."""

    def get_scalings(self, sigma: float) -> Scalings:
        std = self.get_input_std(sigma)
        return Scalings(1 / std, 1 / std**2, -sigma / std, self.sigma_to_timestep(sigma))


class SampleParameterization(Parameterization):
    """For a network that predicts the denoised latent (x0)."""

    def get_scalings(self, sigma: float) -> Scalings:
        return Scalings(1 / self.get_input_std(sigma), 0, 1, self.sigma_to_timestep(sigma))


@dataclass(frozen=True)
class EdmParameterization(Parameterization):
    """The preconditioning of Karras et al. (2022). The network receives ln(sigma) / 4 as its timestep."""

    sigma_data: float
    output_sign: int  # -1 for a network that predicts v

    def get_input_std(self, sigma: float) -> float:
        return math.hypot(sigma, self.sigma_data)

    def sigma_to_timestep(self, sigma: float) -> float:
        return math.log(sigma) / 4

    def get_scalings(self, sigma: float) -> Scalings:
        std = self.get_input_std(sigma)
        c_out = self.output_sign * sigma * self.sigma_data / std
        return Scalings(1 / std, self.sigma_data**2 / std**2, c_out, self.sigma_to_timestep(sigma))


def shift_sigma(sigma: float, shift: float) -> float:
    """Multiply the noise-to-signal ratio of a flow model's `sigma` by `shift`.

    From Esser et al. (2024), "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis".
    """
    return shift * sigma / (shift * sigma + (1 - sigma))  # this form maps 1 to exactly 1


@dataclass(frozen=True)
class FlowParameterization(Parameterization):
    """x = (1 - sigma) * denoised + sigma * noise, for a network that predicts noise - denoised.

    This is the rectified flow of Liu et al. (2023), "Flow Straight and Fast".
    """

    shift: float

    def get_alpha(self, sigma: float) -> float:
        return 1 - sigma

    def get_input_std(self, sigma: float) -> float:
        return 1

    def timestep_to_sigma(self, timestep: float) -> float:
        return shift_sigma((timestep + 1) / NUM_TRAIN_TIMESTEPS, self.shift)

    def sigma_to_timestep(self, sigma: float) -> float:
        return sigma * NUM_TRAIN_TIMESTEPS

    def get_scalings(self, sigma: float) -> Scalings:
        return Scalings(1, 1, -sigma, self.sigma_to_timestep(sigma))

    def noise_fraction_to_sigma(self, noise_fraction: float) -> float:
        return noise_fraction

    def clamp_sigma(self, sigma: float) -> float:
        return min(sigma, round_to_float32(1 - 1e-4))

    def get_midpoint_sigma(self, sigma: float, sigma_next: float) -> float:
        if sigma > 1 - 1e-6:
            return sigma
        return 1 / (1 + math.sqrt((1 / sigma - 1) * (1 / sigma_next - 1)))

    def get_sigma_at_scaled_timestep(self, sigma: float, scale: float) -> float:
        return sigma if scale == 1 else shift_sigma(scale * shift_sigma(sigma, 1 / self.shift), self.shift)

    def get_ancestral_step(self, sigma: float, sigma_next: float, eta: float) -> AncestralStep:
        sigma_down = sigma_next * (1 - min(eta, 1) * (1 - sigma_next / sigma))
        return self.get_renoising_step(sigma_down, sigma_next)


class InvertedFlowParameterization(FlowParameterization):
    """For a flow network whose timestep increases as the noise decreases, and which predicts denoised - noise."""

    def get_scalings(self, sigma: float) -> Scalings:
        return Scalings(1, 1, sigma, self.sigma_to_timestep(1 - sigma))


def build_parameterization(prediction: str, settings: SamplingSettings) -> Parameterization:
    """Return the parameterization for `prediction`, a value of --prediction. `settings.flow` takes precedence."""
    training = settings.training
    if settings.flow:
        shift = settings.fixed_shift or settings.flow.shift
        sigmas = [shift_sigma(step / NUM_TRAIN_TIMESTEPS, shift) for step in range(1, NUM_TRAIN_TIMESTEPS + 1)]
        flow_class = InvertedFlowParameterization if settings.flow.is_inverted else FlowParameterization
        return flow_class(sigmas, shift)
    if prediction in EDM_PREDICTIONS:
        sigma_min, sigma_max, sigma_data = training.edm or DEFAULT_EDM_PARAMETERS[prediction]
        if training.betas:
            sigmas = compute_sigmas(training)
        else:
            exponents = (step / (NUM_TRAIN_TIMESTEPS - 1) for step in range(NUM_TRAIN_TIMESTEPS))
            sigmas = [sigma_min * (sigma_max / sigma_min) ** exponent for exponent in exponents]
        return EdmParameterization(sigmas, sigma_data, output_sign=-1 if prediction == "edm_v" else 1)
    discrete_class = {"v": VelocityParameterization, "x0": SampleParameterization}.get(prediction, Parameterization)
    return discrete_class(compute_sigmas(training))
