"""sd-cli's Spectrum cache, which forecasts the denoised latent by a Chebyshev fit blended with linear extrapolation."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander

from sdcli.options.sampling_settings import round_to_float32
from sdcli.sampling.caches.cache import DenoiserCall, StepCache
from sdcli.sampling.context import Prediction

DEFAULT_WARMUP_CALLS = 4
MIN_HISTORY_CAPACITY = 6
DOMAIN_CALL_COUNT = 50  # this many calls map to the Chebyshev domain [-1, 1], regardless of the length of the schedule


class SpectrumCache(StepCache):
    history: tuple[tuple[int, Prediction], ...] = ()  # each computed prediction with its call index, oldest first
    call_count = 0
    window_growth = 0.0

    def get_prediction(self, compute_prediction: Callable[[], Prediction], call: DenoiserCall) -> Prediction:
        args, call_index = self.args, self.call_count
        self.call_count += 1
        is_past_warmup = call_index >= (DEFAULT_WARMUP_CALLS if args.warmup is None else args.warmup)
        if len(self.history) > 1:
            stop_index = int(round_to_float32(round_to_float32(args.stop) * self.step_count)) or self.call_count
            is_window_end = (call_index - self.history[-1][0]) % int(args.window + self.window_growth) == 0
            should_reuse = self.get_mask_override(call.step_index)
            if should_reuse is None:
                should_reuse = is_past_warmup and call_index < stop_index and not is_window_end
            if should_reuse:
                self.reused_step_count += 1
                return self._forecast_prediction(call_index)
        prediction = compute_prediction()
        self.history = (*self.history, (call_index, prediction))[-max(args.m + 1, MIN_HISTORY_CAPACITY) :]
        if is_past_warmup:
            self.window_growth += args.flex
        return prediction

    def _forecast_prediction(self, call_index: int) -> Prediction:
        """Blend a ridge regression of degree `m`, with weight `w`, and an extrapolation of the last two predictions."""
        args = self.args
        call_indices, predictions = zip(*self.history, strict=True)
        basis = chebvander(np.array([*call_indices, call_index]) * 2 / DOMAIN_CALL_COUNT - 1, args.m)
        design_matrix, ridge = basis[:-1], args.lam * np.eye(args.m + 1)
        weights = args.w * design_matrix @ np.linalg.lstsq(design_matrix.T @ design_matrix + ridge, basis[-1])[0]
        weights[-2:] += (1 - args.w) * np.array([-0.5, 1.5])
        weight_vector = torch.from_numpy(weights).float()
        return Prediction(*(torch.stack(series, -1) @ weight_vector for series in zip(*predictions, strict=True)))
