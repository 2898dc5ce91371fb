"""The interface of samplers. They see only denoised predictions, so each works with every parameterization."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from sdcli.options.sampling import ExtraSampleArgs
from sdcli.sampling.parameterizations import AncestralStep, Parameterization


class Prediction(NamedTuple):
    denoised: Tensor  # with guidance
    uncond_denoised: Tensor  # from the least conditioned branch alone


@dataclass(frozen=True)
class SamplerContext:
    # Takes a latent, its sigma and `is_predictor`, which is true for the first call of a two-call step. A step cache
    # may correct the latent in place.
    predict: Callable[[Tensor, float, bool], Prediction]
    sigmas: Sequence[float]
    parameterization: Parameterization
    sample_noise: Callable[[], Tensor]
    eta: float = 0
    extra_args: ExtraSampleArgs = field(default_factory=ExtraSampleArgs)

    @property
    def sigma_pairs(self) -> Iterator[tuple[float, float]]:
        """The `(sigma, sigma_next)` of each step."""
        return pairwise(self.sigmas)

    def predict_denoised(self, x: Tensor, sigma: float, is_predictor: bool = False) -> Tensor:
        return self.predict(x, sigma, is_predictor).denoised

    def get_ancestral_step(self, sigma: float, sigma_next: float) -> AncestralStep:
        return self.parameterization.get_ancestral_step(sigma, sigma_next, self.eta)

    def add_noise(self, x: Tensor, step: AncestralStep) -> Tensor:
        """Return `x`, a latent at `step.sigma_down`, with the noise of `step` added."""
        return step.alpha_ratio * x + step.sigma_up * self.sample_noise() if step.sigma_up > 0 else x


# Takes the initial latent, and yields the latent after every step.
Sampler = Callable[[Tensor, SamplerContext], Iterator[Tensor]]
