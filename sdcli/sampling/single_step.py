"""Samplers that keep no history between steps.

`lerp(denoised, x, sigma_next / sigma)` is an Euler step in every parameterization. Karras et al. (2022) is "Elucidating
the Design Space of Diffusion-Based Generative Models".
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sdcli.options.sampling_settings import round_to_float32
from sdcli.sampling.context import SamplerContext


def sample_euler(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Euler's method, which is DDIM (Song et al., 2021, "Denoising Diffusion Implicit Models"); eta adds noise."""
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        denoised = context.predict_denoised(x, sigma)
        x = context.add_noise(torch.lerp(denoised, x, step.sigma_down / sigma), step)
        yield x


def sample_euler_cfg_pp(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Euler's method with the noise estimate of the unconditional prediction.

    From Chung et al. (2024), "CFG++: Manifold-constrained Classifier Free Guidance for Diffusion Models".
    """
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        denoised, uncond_denoised = context.predict(x, sigma, False)
        x = context.add_noise(denoised + (x - uncond_denoised) * (step.sigma_down / sigma), step)
        yield x


def sample_heun(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Heun's second-order method: Algorithm 1 of Karras et al. (2022)."""
    for sigma, sigma_next in context.sigma_pairs:
        derivative = (x - context.predict_denoised(x, sigma, is_predictor=True)) / sigma
        if sigma_next > 0:
            x_euler = x + derivative * (sigma_next - sigma)
            derivative = (derivative + (x_euler - context.predict_denoised(x_euler, sigma_next)) / sigma_next) / 2
        x = x + derivative * (sigma_next - sigma)
        yield x


def sample_dpm_2(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """The midpoint method in log sigma: k-diffusion's variant of DPM-Solver-2 (Lu et al., 2022, "DPM-Solver")."""
    for sigma, sigma_next in context.sigma_pairs:
        denoised = context.predict_denoised(x, sigma, is_predictor=True)
        if sigma_next > 0:
            sigma_mid = math.sqrt(sigma * sigma_next)
            x_mid = torch.lerp(denoised, x, sigma_mid / sigma)
            x = x + (x_mid - context.predict_denoised(x_mid, sigma_mid)) * ((sigma_next - sigma) / sigma_mid)
        else:
            x = denoised
        yield x


def sample_dpmpp_2s_ancestral(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """DPM-Solver++(2S), from Lu et al. (2022), "DPM-Solver++", with ancestral noise."""
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        sigma_mid = context.parameterization.get_midpoint_sigma(sigma, step.sigma_down) if step.sigma_down else 0
        # At pure noise `sigma_mid` equals `sigma`, so a second call would repeat the first.
        denoised = context.predict_denoised(x, sigma, is_predictor=sigma_mid != sigma)
        if 0 < sigma_mid < sigma:
            denoised = context.predict_denoised(torch.lerp(denoised, x, sigma_mid / sigma), sigma_mid)
        x = context.add_noise(torch.lerp(denoised, x, step.sigma_down / sigma), step)
        yield x


def compute_second_order_weight(h: float) -> float:
    """Return h * phi_2(-h): the weight of the change in `denoised` over an exact step of size `h` in log sigma."""
    return 1 + math.expm1(-h) / h if h else 0


def sample_res_2s(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """The second-order refined exponential solver (RES).

    From Zhang et al. (2023), "Improved Order Analysis and Design of Exponential Integrator for Diffusion Models
    Sampling".
    """
    for sigma, sigma_next in context.sigma_pairs:
        step = context.get_ancestral_step(sigma, sigma_next)
        denoised = context.predict_denoised(x, sigma, is_predictor=True)
        sigma_ratio = step.sigma_down / sigma
        x_down = torch.lerp(denoised, x, sigma_ratio)
        if step.sigma_down > 0:
            mid_ratio = math.sqrt(sigma_ratio)
            denoised_mid = context.predict_denoised(torch.lerp(denoised, x, mid_ratio), sigma * mid_ratio)
            x_down += (denoised_mid - denoised) * (2 * compute_second_order_weight(-math.log(sigma_ratio)))
        x = context.add_noise(x_down, step)
        yield x


def sample_lcm(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Add new noise to each prediction, as in Luo et al. (2023), "Latent Consistency Models"."""
    args = context.extra_args
    scale_change = 0 if args.noise_scale_end is None else args.noise_scale_end - args.noise_scale_start
    scale_increment = scale_change / max(len(context.sigmas) - 2, 1)
    for step_index, (sigma, sigma_next) in enumerate(context.sigma_pairs):
        x = context.predict_denoised(x, sigma)
        if sigma_next > 0:
            noise = context.sample_noise()
            if args.noise_clip_std:
                limit = args.noise_clip_std * float(noise.std(correction=0))
                noise = noise.clamp(-limit, limit)
            noise_scale = args.noise_scale_start + scale_increment * step_index
            x = context.parameterization.get_alpha(sigma_next) * x + sigma_next * noise_scale * noise
        yield x


def sample_tcd(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
    """Denoise to (1 - eta) times the next timestep, then add noise to reach `sigma_next`.

    From Zheng et al. (2024), "Trajectory Consistency Distillation", where eta is named gamma.
    """
    parameterization = context.parameterization
    for sigma, sigma_next in context.sigma_pairs:
        sigma_down = parameterization.get_sigma_at_scaled_timestep(sigma_next, 1 - round_to_float32(context.eta))
        x = torch.lerp(context.predict_denoised(x, sigma), x, sigma_down / sigma)
        if context.eta > 0 and sigma_next > 0:
            x = context.add_noise(x, parameterization.get_renoising_step(sigma_down, sigma_next))
        else:
            # `sigma_down` belongs to an integer timestep, so it differs slightly from `sigma_next`.
            x = x * (parameterization.get_input_std(sigma_next) / parameterization.get_input_std(sigma_down))
        yield x
