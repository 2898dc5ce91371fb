"""sd-cli's caches that reuse each branch's residual, `output - input`, by adding it to the new input."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sdcli.options.sampling_settings import round_to_float32
from sdcli.sampling.caches.cache import DenoiserCall, StepCache, compute_mean_abs
from sdcli.sampling.guidance import ForwardPass, RunPasses


class CacheEntry(NamedTuple):
    step_index: int
    model_input: Tensor
    outputs: dict[int, Tensor]  # by branch index


class ResidualCache(StepCache, ABC):
    """Subclasses differ in the error estimate that `should_reuse_output` compares with `threshold`."""

    default_threshold: float
    history: tuple[CacheEntry, ...] = ()  # newest first

    @cached_property
    def threshold(self) -> float:
        return self.default_threshold if self.args.threshold is None else self.args.threshold

    def progress_to_sigma(self, progress: float) -> float:
        """Return the sigma at `progress`, which is 0 at the start of the schedule and 1 at its end."""
        step_index = int(round_to_float32(round_to_float32(progress) * self.step_count))
        return self.sigmas[min(step_index, self.step_count - 1)]

    @abstractmethod
    def should_reuse_output(self, call: DenoiserCall, input_change: float) -> bool:
        """Decide from `input_change`, the mean absolute change of the input since the last computed call."""

    def update_statistics(self, entry: CacheEntry) -> None:
        """Account for a computed `entry`, before it is added to `history`."""

    def get_outputs(self, run_passes: RunPasses, call: DenoiserCall, passes: Sequence[ForwardPass]) -> Tensor:
        should_reuse = self.get_mask_override(call.step_index)
        is_in_range = self.progress_to_sigma(self.args.end) < call.sigma <= self.progress_to_sigma(self.args.start)
        if call.is_predictor or (should_reuse is None and not is_in_range):
            return run_passes(passes)
        if self.history and should_reuse is None:
            input_change = compute_mean_abs(call.model_input - self.history[0].model_input)
            should_reuse = self.should_reuse_output(call, input_change)
        if self.history and should_reuse:
            self.reused_step_count += 1
            residuals = (self._extrapolate_residual(index, call.step_index) for index, *_ in passes)
            return torch.cat([call.model_input + residual for residual in residuals])
        outputs = run_passes(passes)
        self._store_outputs(call, passes, outputs)
        return outputs

    def _store_outputs(self, call: DenoiserCall, passes: Sequence[ForwardPass], outputs: Tensor) -> None:
        outputs_by_branch: dict[int, Tensor] = {}
        for forward_pass, output in zip(passes, outputs.chunk(len(passes)), strict=True):
            # The skip-layer pass comes last, and must not replace the complete pass of its branch.
            outputs_by_branch.setdefault(forward_pass.branch_index, output)
        new_entry = CacheEntry(call.step_index, call.model_input, outputs_by_branch)
        self.update_statistics(new_entry)
        older_entries = [entry for entry in self.history if entry.step_index != call.step_index]
        self.history = new_entry, *older_entries[: self.args.order]

    def _extrapolate_residual(self, branch_index: int, step_index: int) -> Tensor:
        """Evaluate the Lagrange polynomial through the stored residuals. At `order` 0 it is the newest residual."""
        residual = torch.zeros(())
        for entry in self.history:
            other_indices = (other.step_index for other in self.history if other.step_index != entry.step_index)
            weight = math.prod((step_index - other) / (entry.step_index - other) for other in other_indices)
            residual = residual + weight * (entry.outputs[branch_index] - entry.model_input)
        return residual


class EasyCache(ResidualCache):
    """Accumulates the output change that the latest ratio of output change to input change predicts.

    From Zhou et al. (2025), "Less is Enough: Training-Free Video Diffusion Acceleration via Runtime-Adaptive Caching".
    """

    default_threshold = 0.2
    change_ratio = accumulated_error = output_magnitude = output_change = 0.0

    def progress_to_sigma(self, progress: float) -> float:
        if progress <= 0:
            return math.inf
        if progress >= 1:
            return 0
        return self.parameterization.timestep_to_sigma((1 - progress) * self.parameterization.last_timestep)

    def update_statistics(self, entry: CacheEntry) -> None:
        self.output_magnitude = compute_mean_abs(entry.outputs[0])
        self.accumulated_error *= 0 if self.args.reset else 1
        if self.history and (input_change := compute_mean_abs(entry.model_input - self.history[0].model_input)):
            self.output_change = compute_mean_abs(entry.outputs[0] - self.history[0].outputs[0])
            self.change_ratio = self.output_change / input_change or self.change_ratio

    def should_reuse_output(self, call: DenoiserCall, input_change: float) -> bool:
        if not (self.change_ratio and input_change and self.output_magnitude):
            return False
        step_error = self.estimate_error(self.change_ratio * input_change)
        self.accumulated_error = self.accumulated_error * self.args.decay + step_error
        return self.accumulated_error < self.get_error_limit()

    def estimate_error(self, output_change: float) -> float:
        return output_change / self.output_magnitude

    def get_error_limit(self) -> float:
        return self.threshold


class UCache(EasyCache):
    """EasyCache with a lower limit early in the schedule, and a penalty for each consecutive reuse."""

    default_threshold = 1.0
    progress_to_sigma = ResidualCache.progress_to_sigma
    output_change_ema = 0.0
    computed_step_count = 0
    reused_count_at_last_compute = 0

    def update_statistics(self, entry: CacheEntry) -> None:
        super().update_statistics(entry)
        self.computed_step_count += 1
        self.reused_count_at_last_compute = self.reused_step_count
        self.output_change_ema = 0.8 * (self.output_change_ema or self.output_change) + 0.2 * self.output_change

    def estimate_error(self, output_change: float) -> float:
        magnitude = self.output_magnitude
        scale = math.sqrt(magnitude * (1.6 * self.output_change_ema or magnitude)) if self.args.relative else 1
        consecutive_reuse_count = self.reused_step_count - self.reused_count_at_last_compute
        return output_change / scale * (1 + consecutive_reuse_count / 2)

    def get_error_limit(self) -> float:
        progress = self.computed_step_count / self.step_count
        factor = 0.5 if progress < 0.2 else 1.5 if progress > 0.8 else 1
        return self.threshold * factor * (1 if self.args.relative else self.output_magnitude)


class InputChangeCache(ResidualCache):
    """sd-cli's `dbcache`, `taylorseer` and `cache-dit`: reuse while the relative input change is below a threshold.

    `Fn` and `Bn` only scale that threshold.
    """

    default_threshold = 0.08

    def should_reuse_output(self, call: DenoiserCall, input_change: float) -> bool:
        fn_factor = min(1 + 0.02 * (self.args.Fn - 8), 2) if self.args.Fn else 1
        bn_factor = max(1 - 0.03 * self.args.Bn, 0.5)
        if call.step_index < (self.args.warmup or 0):
            return False
        return input_change < self.threshold * fn_factor * bn_factor * compute_mean_abs(self.history[0].model_input)
