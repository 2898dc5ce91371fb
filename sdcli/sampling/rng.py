"""sd-cli's noise generators. Noise is sampled on the CPU, so a seed gives the same values on every device."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

UINT32_MASK = 0xFFFFFFFF
CHUNK_SIZE = 1 << 14  # values generated at once; each needs a few hundred bytes of temporary memory


class Rng(Protocol):
    def sample_normal(self, shape: tuple[int, ...]) -> Tensor: ...


class Philox:
    """Philox4x32-10 with one counter per element, which is how A1111 and sd-cli emulate CUDA's generator.

    From Salmon et al. (2011), "Parallel Random Numbers: As Easy as 1, 2, 3".
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.call_count = seed, 0

    def sample_normal(self, shape: tuple[int, ...]) -> Tensor:
        values = np.empty(math.prod(shape), np.float32)
        for start in range(0, len(values), CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, len(values))
            values[start:stop] = self._generate_values(np.arange(start, stop, dtype=np.uint64))
        self.call_count += 1
        return torch.from_numpy(values).reshape(shape)

    def _generate_values(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return a standard normal value for each of the element `indices`."""
        # The four 32-bit words of the counter, and the two of the key.
        c0, c1, c2, c3 = np.full_like(indices, self.call_count), np.zeros_like(indices), indices, np.zeros_like(indices)
        k0, k1 = self.seed & UINT32_MASK, self.seed >> 32
        for _ in range(10):
            product0, product1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
            c0, c1 = (product1 >> 32) ^ c1 ^ k0, product1 & UINT32_MASK
            c2, c3 = (product0 >> 32) ^ c3 ^ k1, product0 & UINT32_MASK
            k0, k1 = (k0 + 0x9E3779B9) & UINT32_MASK, (k1 + 0xBB67AE85) & UINT32_MASK
        # The Box-Muller transform.
        uniform_scale = np.float32(2.3283064e-10)  # 2^-32
        angle_scale = uniform_scale * np.float32(6.2831855)
        uniform = c0.astype(np.float32) * uniform_scale + uniform_scale / 2
        angle = c1.astype(np.float32) * angle_scale + angle_scale / 2
        return np.sqrt(-2 * np.log(uniform)) * np.sin(angle)


class MersenneTwister:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed & UINT32_MASK)

    def sample_normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator)


RNG_CLASSES: dict[str, Callable[[int], Rng]] = {"cuda": Philox, "cpu": MersenneTwister}


def prefetch_noise(sample_noise: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Wrap `sample_noise` so that each result after the first is computed in a thread while the denoiser runs.

    The sequence is unchanged. Without prefetching, sampling noise takes a fifth of a step on a GPU.
    """
    executor = ThreadPoolExecutor(1, "sdcli-noise")
    pending: list[Future[Tensor]] = []

    def get_next_noise() -> Tensor:
        noise = pending.pop().result() if pending else sample_noise()
        pending.append(executor.submit(sample_noise))
        return noise

    return get_next_noise
