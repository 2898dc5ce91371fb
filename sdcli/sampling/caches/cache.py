"""The base class of step caches, which may replace either the network's outputs or the guided prediction."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from sdcli.options.speed import CacheSettings
from sdcli.sampling.context import Prediction
from sdcli.sampling.guidance import ForwardPass, RunPasses
from sdcli.sampling.parameterizations import Parameterization


class DenoiserCall(NamedTuple):
    """The arguments of one call from a sampler to the denoiser."""

    model_input: Tensor  # `latent`, scaled for the network
    latent: Tensor  # the sampler's tensor, which a cache may correct in place
    sigma: float
    step_index: int  # from 0
    is_predictor: bool  # true for the first call of a two-call step
    has_added_noise: bool  # true once the sampler has added noise
    mask: Tensor | None  # the inpainting mask: 1 where the prediction is used


def compute_mean_abs(x: Tensor) -> float:
    return float(x.abs().float().mean())


class StepCache:
    """The cache of one sampler run. This base class reuses nothing."""

    def __init__(self, settings: CacheSettings, parameterization: Parameterization, sigmas: Sequence[float]) -> None:
        self.settings, self.args = settings, settings.args
        self.parameterization, self.sigmas = parameterization, sigmas
        self.step_count = len(sigmas) - 1
        self.reused_step_count = 0

    def get_outputs(self, run_passes: RunPasses, call: DenoiserCall, passes: Sequence[ForwardPass]) -> Tensor:
        """Return the network's outputs for `passes`, before guidance."""
        return run_passes(passes)

    def get_prediction(self, compute_prediction: Callable[[], Prediction], call: DenoiserCall) -> Prediction:
        """Return the prediction for `call`, after guidance."""
        return compute_prediction()

    def get_mask_override(self, step_index: int) -> bool | None:
        """Return True if --scm-mask forces reuse at `step_index`, False if it forces computation, otherwise None."""
        mask = self.settings.mask
        if step_index >= len(mask):
            return None
        if mask[step_index]:
            return False
        return True if self.settings.is_static else None
