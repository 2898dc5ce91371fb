"""Runs a step's guidance passes through a denoiser: batched or sequentially, and from a CUDA graph where possible."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.reference import Kernels
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass

# Takes the passes, and the latent and the timestep as device tensors.
DenoiserCall = Callable[[Sequence[ForwardPass], Tensor, Tensor], Tensor]


def make_default_passes(branch_count: int) -> list[ForwardPass]:
    """Return one pass per guidance branch, without skipped layers or a block cache."""
    return [ForwardPass(index) for index in range(branch_count)]


def split_batches[Item](
    passes: Sequence[Item], strategy: MemoryStrategy, branch_count: int
) -> Iterator[Sequence[Item]]:
    """Yield `passes` in batches of at most the planned size, so that additional passes need no additional memory."""
    batch_size = 1 if strategy.sequential_branches else branch_count
    return (passes[batch] for batch in iter_slices(len(passes), batch_size))


def wrap_with_cuda_graph(run_passes: DenoiserCall, kernels: Kernels, branch_count: int) -> DenoiserCall:
    """Return `run_passes` with the default passes captured in a graph, if `kernels` supports that.

    A call with other passes frees the graph permanently, because they cannot reuse its memory pool.
    """
    default_passes = make_default_passes(branch_count)
    graph: Callable[..., Tensor] | None = kernels.capture_graph(partial(run_passes, default_passes))

    def call_denoiser(passes: Sequence[ForwardPass], x: Tensor, time: Tensor) -> Tensor:
        nonlocal graph
        if list(passes) != default_passes:
            graph = None
        return run_passes(passes, x, time) if graph is None else graph(x, time)

    return call_denoiser
