"""The cache of --fast, which extrapolates the denoised latent while the measured extrapolation error is small.

A forecast adds two terms to the last computed prediction. The trend extrapolates the last two predictions linearly. The
innovation, for stochastic samplers only, is the difference between the latent and the one that the last prediction
implies. Their weights are fitted at every computed step.

Without added noise the predictions vary smoothly, so a computed step also gives better, interpolated, estimates for the
forecast steps before it. The latent is corrected by the difference.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sdcli.sampling.caches.cache import DenoiserCall, StepCache
from sdcli.sampling.context import Prediction

DEFAULT_WARMUP_STEPS = 4
DEFAULT_THRESHOLD = 0.015
# The effect of new noise is unpredictable, so DEFAULT_THRESHOLD would allow almost no forecasts.
DEFAULT_STOCHASTIC_THRESHOLD = 0.06
MAX_TERM_WEIGHT = 1.5


class PredictionRecord(NamedTuple):
    call: DenoiserCall
    noise_fraction: float  # sigma / (sigma + alpha), which is comparable across parameterizations
    predictions: Tensor  # the two fields of `Prediction`, stacked


def _compute_rms(x: Tensor) -> float:
    return math.sqrt(x.square().mean())


class ForecastCache(StepCache):
    history: tuple[PredictionRecord, ...] = ()  # the last two computed predictions, newest first
    forecasts: tuple[PredictionRecord, ...] = ()  # those since `history[0]` that may be corrected, oldest first
    term_weights: tuple[float, ...] = ()
    error_rate = math.inf  # the relative error of the last fit, per unit of noise fraction
    accumulated_error = 0.0
    last_predictor_step = -1

    def get_prediction(self, compute_prediction: Callable[[], Prediction], call: DenoiserCall) -> Prediction:
        if call.is_predictor:
            self.last_predictor_step = call.step_index
            return compute_prediction()
        noise_fraction = call.sigma / (call.sigma + self.parameterization.get_alpha(call.sigma))
        history = self.history
        if len(history) < 2 or not noise_fraction < history[0].noise_fraction < history[1].noise_fraction:
            self.error_rate = math.inf
            return self._store_record(PredictionRecord(call, noise_fraction, torch.stack(compute_prediction())))

        terms = self._compute_terms(call, noise_fraction)
        should_reuse = self.get_mask_override(call.step_index)
        if should_reuse is None:
            should_reuse = self._should_forecast_step(call, history[0].noise_fraction - noise_fraction)
        if should_reuse:
            self.reused_step_count += 1
            weighted_terms = (weight * term for weight, term in zip(self.term_weights, terms, strict=False))
            forecast = PredictionRecord(call, noise_fraction, sum(weighted_terms, history[0].predictions.clone()))
            # The latent of a step's second call is only an intermediate estimate, so its forecast is not corrected.
            if not call.has_added_noise and call.step_index != self.last_predictor_step:
                self.forecasts += (forecast,)
            return Prediction(*forecast.predictions)

        current = PredictionRecord(call, noise_fraction, torch.stack(compute_prediction()))
        self._fit_term_weights(current, terms)
        if self.forecasts:
            # Only the latent is corrected: a multistep sampler would extrapolate a change to the prediction.
            call.latent.add_(self._compute_correction(current))
        return self._store_record(current)

    def _store_record(self, record: PredictionRecord) -> Prediction:
        """Add a computed `record` to `history`, and return its prediction."""
        self.history = (record, *self.history[:1])
        self.forecasts, self.accumulated_error = (), 0
        return Prediction(*record.predictions)

    def _fit_term_weights(self, current: PredictionRecord, terms: list[Tensor]) -> None:
        """Fit the weights of `terms` to `current` by least squares, one at a time, and update `error_rate`."""
        last, denoised = self.history[0], current.predictions[0]
        residual = denoised - last.predictions[0]
        self.term_weights = ()
        for guided_term, _ in terms:
            optimal_weight = float((guided_term * residual).mean()) / (_compute_rms(guided_term) ** 2 or math.inf)
            weight = min(max(optimal_weight, 0), MAX_TERM_WEIGHT)
            self.term_weights += (weight,)
            residual -= weight * guided_term
        relative_error = _compute_rms(residual) / (_compute_rms(denoised) + 1e-8)
        self.error_rate = relative_error / (last.noise_fraction - current.noise_fraction)

    def _compute_correction(self, current: PredictionRecord) -> Tensor:
        """Return the change in the latent if Euler steps had used interpolated predictions instead of `forecasts`."""
        last, correction = self.history[0], torch.zeros_like(current.call.latent)
        for call, noise_fraction, predictions in self.forecasts:
            weight = (last.noise_fraction - noise_fraction) / (last.noise_fraction - current.noise_fraction)
            interpolated = last.predictions[0].lerp(current.predictions[0], weight)
            sigma_ratio = self.sigmas[call.step_index + 1] / call.sigma
            correction = torch.lerp(interpolated - predictions[0], correction, sigma_ratio)
        return correction if current.call.mask is None else correction * current.call.mask

    def _compute_terms(self, call: DenoiserCall, noise_fraction: float) -> list[Tensor]:
        """Return the trend and, if the sampler has added noise, the innovation."""
        last, second_last = self.history
        step_ratio = (noise_fraction - last.noise_fraction) / (last.noise_fraction - second_last.noise_fraction)
        trend = (last.predictions - second_last.predictions) * step_ratio
        if not call.has_added_noise:  # the innovation would contain only rounding errors
            return [trend]

        def estimate_noise(latent: Tensor, sigma: float) -> Tensor:
            return (latent - self.parameterization.get_alpha(sigma) * last.predictions[0]) / sigma

        noise_change = estimate_noise(call.latent, call.sigma) - estimate_noise(last.call.latent, last.call.sigma)
        return [trend, (noise_change * call.sigma).expand_as(trend)]

    def _should_forecast_step(self, call: DenoiserCall, distance: float) -> bool:
        """Accumulate a forecast's expected error over `distance` in noise fraction, and test it against `threshold`."""
        args = self.args
        sigma, sigma_next = self.sigmas[call.step_index : call.step_index + 2]
        # The error is weighted by this prediction's fraction of the signal in the next latent, which is large in the
        # first steps of a flow model.
        alpha_next = self.parameterization.get_alpha(sigma_next) or 1
        self.accumulated_error += self.error_rate * distance * (1 - sigma_next / sigma) / alpha_next
        warmup_steps = DEFAULT_WARMUP_STEPS if args.warmup is None else args.warmup
        default_threshold = DEFAULT_STOCHASTIC_THRESHOLD if call.has_added_noise else DEFAULT_THRESHOLD
        threshold = default_threshold if args.threshold is None else args.threshold
        return (
            warmup_steps <= call.step_index < self.step_count - 1
            and call.step_index - self.history[0].call.step_index <= args.run
            and self.accumulated_error < threshold
        )
