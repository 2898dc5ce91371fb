"""The interface through which a network's constructor gets its weights and kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from torch import Tensor

from sdcli.kernels.reference import AffineParameters, GroupNorm, Kernels, Norm
from sdcli.kernels.weight import Weight

NormResolver = Callable[[Tensor], Norm]  # returns the norm to apply to the given input


class TensorSource:
    """One network's tensors, already in memory. The runtime's subclass reads them from files onto their devices."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def load_weight(self, name: str) -> Weight:
        return Weight.from_tensor(self.tensors[name])

    def load_vector(self, name: str, kernels: Kernels) -> Tensor:
        return kernels.cast_to_device(self.tensors[name])

    def lookup_rows(self, name: str, row_indices: Tensor) -> Tensor:
        return self.tensors[name][row_indices]

    def get_remote_kernels(self, block_prefix: str) -> Kernels | None:
        """Return the kernels of the block at `block_prefix`, or None if it runs on the network's primary device."""
        return None


def make_constant_norm_resolver(norm: GroupNorm, kernels: Kernels) -> NormResolver:
    return lambda x: norm


@dataclass(frozen=True)
class Scope:
    """A prefix of a network's tensor names. Only the tensors that a layer requests are read."""

    source: TensorSource
    kernels: Kernels
    prefix: str = ""
    # Called for each group norm that precedes a convolution. `BandedRunner` replaces it.
    make_norm_resolver: Callable[[GroupNorm, Kernels], NormResolver] = make_constant_norm_resolver
    circular_padding: tuple[bool, bool] = (False, False)  # of convolutions: (vertical, horizontal)

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def load_weight(self) -> Weight:
        return self.source.load_weight(f"{self.prefix}weight")

    def load_vector(self, name: str) -> Tensor:
        return self.source.load_vector(self.prefix + name, self.kernels)

    def make_row_lookup(self, name: str = "weight") -> Callable[[Tensor], Tensor]:
        """Return a function from row indices to those rows of the embedding table `name`, on the host."""
        return partial(self.source.lookup_rows, self.prefix + name)

    def load_affine(self) -> AffineParameters:
        return AffineParameters(self.load_weight(), self.load_vector("bias") if "bias" in self else None)

    def load_group_norm(self, num_groups: int, eps: float) -> GroupNorm:
        return GroupNorm(num_groups, self.load_vector("weight"), self.load_vector("bias"), eps)

    def build_block[Block: Callable[..., Any]](self, constructor: Callable[..., Block], *arguments: object) -> Block:
        """Return `constructor(self, *arguments)`, for a block that the network's config declares.

        If the block is placed on another device, return a wrapper that copies its inputs there and its outputs back.
        """
        local_kernels, remote_kernels = self.kernels, self.source.get_remote_kernels(self.prefix)
        if remote_kernels is None:
            return constructor(self, *arguments)
        block = constructor(replace(self, kernels=remote_kernels), *arguments)

        def call_remote_block(*inputs: Any) -> Any:
            return _move_tensors(block(*_move_tensors(inputs, remote_kernels)), local_kernels)

        return cast(Block, call_remote_block)


def _move_tensors(value: Any, kernels: Kernels) -> Any:
    """Return `value` with every tensor in it, including those in nested sequences, on the device of `kernels`."""
    if isinstance(value, list | tuple):
        return [_move_tensors(item, kernels) for item in value]
    return kernels.to_device(value) if isinstance(value, Tensor) else value
