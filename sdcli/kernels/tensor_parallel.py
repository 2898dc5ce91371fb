"""Tensor parallelism: each weight is sharded by output row. All other operators run on the first device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sdcli.kernels.reference import AffineParameters, Kernels
from sdcli.kernels.weight import Weight


class ShardedWeight(Weight):
    """A weight whose rows are divided into `shards`, each paired with the kernels of its device."""

    def __init__(self, shape: torch.Size, shards: Sequence[tuple[Kernels, Weight]]) -> None:
        self.shape, self.shards = shape, shards

    def select_last_frame(self, dtype: torch.dtype) -> Weight:
        shards = [(kernels, shard.select_last_frame(dtype)) for kernels, shard in self.shards]
        return ShardedWeight(super().select_last_frame(dtype).shape, shards)


class TensorParallelKernels(Kernels):
    def apply_affine(self, x: Tensor, layer: AffineParameters) -> Tensor:
        if not isinstance(layer.weight, ShardedWeight):
            return super().apply_affine(x, layer)
        return self._run_sharded(x, layer.weight, layer.bias, Kernels.apply_affine)

    def apply_convolution(self, x: Tensor, layer: AffineParameters, stride: int, padding: int) -> Tensor:
        if not isinstance(layer.weight, ShardedWeight):
            return super().apply_convolution(x, layer, stride, padding)

        def convolve_shard(kernels: Kernels, x: Tensor, shard: AffineParameters) -> Tensor:
            return kernels.apply_convolution(x, shard, stride, padding)

        return self._run_sharded(x, layer.weight, layer.bias, convolve_shard)

    def _run_sharded(
        self,
        x: Tensor,
        weight: ShardedWeight,
        bias: Tensor | None,
        operator: Callable[[Kernels, Tensor, AffineParameters], Tensor],
    ) -> Tensor:
        """Run `operator` on each shard's device, and concatenate the outputs on this device."""
        # Copy the input to every device before launching any work, so that the devices compute concurrently.
        inputs = [kernels.to_device(x) for kernels, _ in weight.shards]
        outputs = [
            operator(kernels, shard_input, AffineParameters(shard, None))
            for shard_input, (kernels, shard) in zip(inputs, weight.shards, strict=True)
        ]
        y = torch.cat([self.to_device(output) for output in outputs], dim=-1)
        return y if bias is None else y.add_(bias)
