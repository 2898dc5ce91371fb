"""TeaCache: reuses the residual of a transformer's blocks while the first block's modulated input changes little.

From Liu et al. (2024), "Timestep Embedding Tells: It's Time to Cache for Video Diffusion Model".
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from sdcli.sampling.caches.cache import DenoiserCall, StepCache, compute_mean_abs
from sdcli.sampling.guidance import ForwardPass, RunPasses

DEFAULT_THRESHOLD = 0.2
POLYNOMIAL_DEGREE = 4

ChangePair = tuple[float, float]  # the relative changes of the modulated input and of the residual


def _compute_relative_change(previous: Tensor, current: Tensor) -> float:
    return compute_mean_abs(current - previous.to(current)) / (compute_mean_abs(previous) + 1e-8)


class TeaCacheState:
    """The state of one guidance branch. It resets if the network is reloaded, for example after an overflow.

    If `change_pairs` is a list, nothing is reused, and the measured changes are appended to it.
    """

    def __init__(
        self, coefficients: Sequence[float], threshold: float, change_pairs: list[ChangePair] | None = None
    ) -> None:
        self.coefficients, self.threshold, self.change_pairs = coefficients, threshold, change_pairs
        self.accumulated_change, self.input_change = 0.0, 0.0
        self.network_ref: Callable[[], object] = lambda: None
        self.previous_input: Tensor | None = None
        self.residual: Tensor | None = None
        self.reuse_override: bool | None = None
        self.is_reused = False

    def lookup_residual(self, network: object, probe: Tensor) -> Tensor | None:
        """Return the cached residual, or None if the blocks must run."""
        previous_input, self.previous_input = self.previous_input, probe
        self.is_reused = False
        if previous_input is None or self.network_ref() is not network:
            self.network_ref, self.residual = weakref.ref(network), None
        elif self.residual is not None:
            self.input_change = _compute_relative_change(previous_input, probe)
            if self.change_pairs is not None:
                return None
            self.accumulated_change += abs(float(np.polyval(self.coefficients, self.input_change)))
            is_below_threshold = self.accumulated_change < self.threshold
            self.is_reused = is_below_threshold if self.reuse_override is None else self.reuse_override
        if not self.is_reused:
            self.accumulated_change, self.residual = 0, None
        return self.residual

    def store_residual(self, residual: Tensor) -> None:
        if self.change_pairs is not None and self.residual is not None:
            self.change_pairs.append((self.input_change, _compute_relative_change(self.residual, residual)))
        self.residual = residual


class TeaCache(StepCache):
    @cached_property
    def states(self) -> dict[ForwardPass, TeaCacheState]:
        return {}

    @cached_property
    def change_pairs(self) -> list[ChangePair]:
        return []

    def get_outputs(self, run_passes: RunPasses, call: DenoiserCall, passes: Sequence[ForwardPass]) -> Tensor:
        is_last_step = call.step_index == self.step_count - 1
        states, cached_passes = [], []
        for forward_pass in passes:
            state = self._get_state(forward_pass)
            state.reuse_override = False if is_last_step else self.get_mask_override(call.step_index)
            states.append(state)
            cached_passes.append(forward_pass._replace(block_cache=state))
        outputs = run_passes(cached_passes)
        if not call.is_predictor and all(state.is_reused for state in states):
            self.reused_step_count += 1
        return outputs

    def _get_state(self, forward_pass: ForwardPass) -> TeaCacheState:
        if forward_pass not in self.states:
            threshold = DEFAULT_THRESHOLD if self.args.threshold is None else self.args.threshold
            change_pairs = self.change_pairs if self.args.fit else None
            self.states[forward_pass] = TeaCacheState(self.args.coefficients, threshold, change_pairs)
        return self.states[forward_pass]


def fit_polynomial(change_pairs: Sequence[ChangePair]) -> list[float]:
    """Return the least-squares coefficients that map input change to residual change, highest power first."""
    finite_pairs = [pair for pair in change_pairs if np.isfinite(pair).all()]  # a call may have overflowed
    input_changes, residual_changes = np.array(finite_pairs).T
    return np.linalg.lstsq(np.vander(input_changes, POLYNOMIAL_DEGREE + 1), residual_changes)[0].tolist()
