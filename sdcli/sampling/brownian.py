"""Noise as a function of sigma instead of the step index, so that a seed gives a similar image at any step count."""

import math

import torch
from torch import Tensor

TREE_DEPTH = 24


class BrownianPath:
    """One Brownian motion over sigmas from 0 to `sigma_max`. The standard normal `noise` sets its endpoint and seed.

    This is the virtual Brownian tree of Li et al. (2020), "Scalable Gradients for Stochastic Differential Equations":
    a value is located by bisection, with a seed for each interval.
    """

    def __init__(self, noise: Tensor, sigma_max: float) -> None:
        self.sigma_max = sigma_max
        self.endpoint = noise * math.sqrt(sigma_max)
        # The signs of `noise` are identical on every machine, whereas its low-order bits are not.
        self.seed = sum(int(value > 0) << bit for bit, value in enumerate(noise.flatten()[:32].tolist()))
        self.cached_sigma, self.cached_value = sigma_max, self.endpoint

    def compute_value(self, sigma: float) -> Tensor:
        """Return the value of the path at `sigma`."""
        if sigma == self.cached_sigma:
            return self.cached_value
        interval_start, interval_width, node_index = 0.0, self.sigma_max, 1
        start_value, end_value = torch.zeros_like(self.endpoint), self.endpoint
        for _ in range(TREE_DEPTH):
            noise = torch.randn(self.endpoint.shape, generator=torch.Generator().manual_seed(self.seed ^ node_index))
            middle_value = (start_value + end_value + math.sqrt(interval_width) * noise) / 2
            interval_width /= 2
            if sigma < interval_start + interval_width:
                end_value, node_index = middle_value, 2 * node_index
            else:
                interval_start += interval_width
                start_value, node_index = middle_value, 2 * node_index + 1
        self.cached_sigma = sigma
        self.cached_value = torch.lerp(start_value, end_value, (sigma - interval_start) / interval_width)
        return self.cached_value

    def sample_increment(self, sigma: float, sigma_next: float) -> Tensor:
        """Return the increment of the path between `sigma_next` and `sigma`, scaled to unit variance."""
        return (self.compute_value(sigma) - self.compute_value(sigma_next)) / math.sqrt(sigma - sigma_next)
