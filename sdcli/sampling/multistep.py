"""Multistep samplers, which reach a higher order with one denoiser call per step by reusing earlier predictions."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdcli.sampling.brownian import BrownianPath
from sdcli.sampling.context import SamplerContext
from sdcli.sampling.single_step import compute_second_order_weight

# One row for each order. A row is divided by its sum before use.
ADAMS_BASHFORTH_COEFFICIENTS = ((1,), (3, -1), (23, -16, 5), (55, -59, 37, -9))
ER_SDE_QUADRATURE_POINTS = 200

# Takes the sigmas of the stored derivatives, newest first, and `sigma_next`. Returns a coefficient for each derivative.
CoefficientFunction = Callable[[Sequence[float], float], Sequence[float]]


def sample_dpmpp_2m(x: Tensor, context: SamplerContext, use_brownian_noise: bool = False) -> Iterator[Tensor]:
    """DPM-Solver++(2M), from Lu et al. (2022), "DPM-Solver++". If eta > 0, its SDE solver in midpoint form."""
    brownian_path = BrownianPath(context.sample_noise(), context.sigmas[0]) if use_brownian_noise else None
    previous: tuple[Tensor, float] | None = None
    for sigma, sigma_next in context.sigma_pairs:
        step = context.parameterization.get_renoising_step(sigma_next * (sigma_next / sigma) ** context.eta, sigma_next)
        denoised = extrapolated = context.predict_denoised(x, sigma)
        if previous is not None and sigma_next > 0:
            denoised_prev, sigma_prev = previous
            h, h_prev = math.log(sigma / sigma_next), math.log(sigma_prev / sigma)
            extrapolated = denoised + (denoised - denoised_prev) * (h / h_prev / 2)
        x = torch.lerp(extrapolated, x, step.sigma_down / sigma)
        if brownian_path and step.sigma_up:
            x = step.alpha_ratio * x + step.sigma_up * brownian_path.sample_increment(sigma, sigma_next)
        else:
            x = context.add_noise(x, step)
        previous = denoised, sigma
        yield x


def sample_dpmpp_2m_v2(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """sd-cli's variant of DPM-Solver++(2M).

    Its extrapolation coefficient is at most 1/2, and it weights the prediction by the mean of the last two step sizes.
    """
    previous: tuple[Tensor, float] | None = None
    for sigma, sigma_next in context.sigma_pairs:
        denoised = context.predict_denoised(x, sigma)
        if previous is not None and sigma_next > 0:
            denoised_prev, sigma_prev = previous
            h_min, h_max = sorted((math.log(sigma_prev / sigma), math.log(sigma / sigma_next)))
            extrapolated = denoised + (denoised - denoised_prev) * (h_min / h_max / 2)
            x = x * (sigma_next / sigma) - extrapolated * math.expm1(-(h_min + h_max) / 2)
        else:
            x = torch.lerp(denoised, x, sigma_next / sigma)
        previous = denoised, sigma
        yield x


def sample_res_multistep(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """The multistep form of the refined exponential solver of Zhang et al. (2023); see `sample_res_2s`."""
    previous: tuple[Tensor, float] | None = None
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        denoised = context.predict_denoised(x, sigma)
        x = torch.lerp(denoised, x, step.sigma_down / sigma)
        h = math.log(sigma / step.sigma_down) if step.sigma_down else math.inf
        if previous is not None and step.sigma_down > 0:
            denoised_prev, h_prev = previous
            x += (denoised - denoised_prev) * (compute_second_order_weight(h) * h / h_prev)
        x = context.add_noise(x, step)
        previous = denoised, h
        yield x


def sample_gradient_estimation(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Euler's method with the derivative extrapolated by `gamma`.

    From Permenter and Yuan (2024), "Interpreting and Improving Diffusion Models from an Optimization Perspective".
    """
    derivative_prev: Tensor | None = None
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        derivative = extrapolated = (x - context.predict_denoised(x, sigma)) / sigma
        if derivative_prev is not None and sigma_next != 0:
            extrapolated = torch.lerp(derivative_prev, derivative, context.extra_args.gamma)
        x = context.add_noise(x + extrapolated * (step.sigma_down - sigma), step)
        derivative_prev = derivative
        yield x


def _sample_linear_multistep(
    x: Tensor, context: SamplerContext, order: int, compute_coefficients: CoefficientFunction
) -> Iterator[Tensor]:
    """Advance each step by a linear combination of the last `order` derivatives."""
    derivatives: deque[Tensor] = deque(maxlen=order)
    sigmas: deque[float] = deque(maxlen=order)
    for sigma, sigma_next in context.sigma_pairs:
        derivatives.appendleft((x - context.predict_denoised(x, sigma)) / sigma)
        sigmas.appendleft(sigma)
        for derivative, coefficient in zip(derivatives, compute_coefficients(sigmas, sigma_next), strict=True):
            x = x + derivative * (coefficient * (sigma_next - sigma))
        yield x


def sample_ipndm(x: Tensor, context: SamplerContext, variable_step: bool = False) -> Iterator[Tensor]:
    """iPNDM, from Zhang and Chen (2023), "Fast Sampling of Diffusion Models with Exponential Integrator".

    As in sd-cli, `variable_step` accounts for unequal step sizes only at the second order.
    """

    def compute_coefficients(sigmas: Sequence[float], sigma_next: float) -> Sequence[float]:
        if variable_step and len(sigmas) == 2:
            half_step_ratio = (sigmas[0] - sigma_next) / (sigmas[1] - sigmas[0]) / 2
            return 1 + half_step_ratio, -half_step_ratio
        numerators = ADAMS_BASHFORTH_COEFFICIENTS[len(sigmas) - 1]
        return [numerator / sum(numerators) for numerator in numerators]

    return _sample_linear_multistep(x, context, len(ADAMS_BASHFORTH_COEFFICIENTS), compute_coefficients)


def sample_lms(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """k-diffusion's linear multistep method, which integrates the Lagrange polynomial through the derivatives.

    `lms_shift` moves the coefficient of each older derivative to a newer one, but never to the newest.
    """
    args = context.extra_args
    step_fractions = (np.arange(args.lms_divisions) + 0.5) / args.lms_divisions

    def compute_coefficients(sigmas: Sequence[float], sigma_next: float) -> Sequence[float]:
        quadrature_points = sigmas[0] + (sigma_next - sigmas[0]) * step_fractions
        coefficients = [0.0] * len(sigmas)
        for index, node in enumerate(sigmas):
            basis = math.prod((quadrature_points - other) / (node - other) for other in sigmas if other != node)
            shifted_index = max(index - args.lms_shift, 1) if index else 0
            coefficients[shifted_index] += float(np.mean(basis))
        return coefficients

    return _sample_linear_multistep(x, context, args.lms_max_order, compute_coefficients)


def _compute_er_sde_noise_scale(er_lambda: Any) -> Any:
    """Return the paper's noise scale function phi at `er_lambda`, a float or an array."""
    return er_lambda * (np.exp(er_lambda**0.3) + 10)


def sample_er_sde(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """The third-order ER-SDE solver. `er_lambda` is sigma / alpha.

    From Cui et al. (2023), "Elucidating the Solution Space of Extended Reverse-Time SDE for Diffusion Models".
    """
    parameterization = context.parameterization
    lambda_history: list[float] = []
    derivatives: list[Tensor] = []  # `denoised`, then its divided differences over `lambda_history`
    for sigma, sigma_next in context.sigma_pairs:
        denoised = context.predict_denoised(x, sigma)
        if sigma_next == 0:
            yield denoised
            return
        sigma, sigma_next = parameterization.clamp_sigma(sigma), parameterization.clamp_sigma(sigma_next)
        alpha, alpha_next = parameterization.get_alpha(sigma), parameterization.get_alpha(sigma_next)
        er_lambda, er_lambda_next = sigma / alpha, sigma_next / alpha_next
        if er_lambda_next == er_lambda:
            yield x
            continue
        history = zip(derivatives[:2], lambda_history, strict=True)
        derivatives = [denoised]
        for order, (derivative_prev, er_lambda_prev) in enumerate(history, start=1):
            derivatives.append((derivatives[-1] - derivative_prev) * (order / (er_lambda - er_lambda_prev)))
        lambda_history = [er_lambda, *lambda_history[:1]]

        h = er_lambda_next - er_lambda
        noise_scale_next = _compute_er_sde_noise_scale(er_lambda_next)
        scale_ratio = float(noise_scale_next / _compute_er_sde_noise_scale(er_lambda))
        quadrature_points = np.linspace(er_lambda_next, er_lambda, ER_SDE_QUADRATURE_POINTS, endpoint=False)
        integrand = noise_scale_next / _compute_er_sde_noise_scale(quadrature_points)
        coefficients = (
            1 - scale_ratio,
            h * (1 - integrand.mean()),
            h * (h / 2 - ((quadrature_points - er_lambda) * integrand).mean()),
        )
        x = x * (scale_ratio / alpha)
        for derivative, coefficient in zip(derivatives, coefficients, strict=False):
            x += derivative * float(coefficient)
        if context.eta > 0:
            x += context.sample_noise() * math.sqrt(max(er_lambda_next**2 - (er_lambda * scale_ratio) ** 2, 0))
        x *= alpha_next
        yield x
