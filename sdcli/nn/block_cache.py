"""The interface through which a step cache observes a transformer and skips its blocks."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor


class BlockCache(Protocol):
    """Caches the residual that a transformer's blocks add to the image tokens, for one guidance branch."""

    def lookup_residual(self, network: object, probe: Tensor) -> Tensor | None:
        """Return the cached residual if `probe` indicates that it is still valid, and otherwise None."""

    def store_residual(self, residual: Tensor) -> None:
        """Cache the `residual` that the blocks have just computed."""


def run_cached_blocks(
    network: object,
    caches: Sequence[BlockCache | None],
    get_image_tokens: Callable[[int], Tensor],
    compute_probe: Callable[[int], Tensor],
    run_blocks: Callable[[Sequence[int]], Sequence[Tensor]],
) -> list[Tensor]:
    """Return each branch's image tokens after the blocks, calling `run_blocks` only for branches that miss the cache.

    `caches` has one item per guidance branch, and the three callbacks take branch indices.
    """
    outputs, inputs = {}, {}
    for index, cache in enumerate(caches):
        if cache and (residual := cache.lookup_residual(network, compute_probe(index))) is not None:
            outputs[index] = get_image_tokens(index) + residual.to(get_image_tokens(index))
        elif cache:
            inputs[index] = get_image_tokens(index).clone()
    if missed_indices := [index for index in range(len(caches)) if index not in outputs]:
        for index, output in zip(missed_indices, run_blocks(missed_indices), strict=True):
            outputs[index] = output
            if cache := caches[index]:
                cache.store_residual(output - inputs.pop(index))
    return [outputs[index] for index in range(len(caches))]
