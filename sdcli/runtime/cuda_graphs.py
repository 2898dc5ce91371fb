"""Replaying a denoising step as one CUDA graph, so that Python's launch overhead does not limit a small model."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from sdcli.kernels.reference import TensorFunction

log = logging.getLogger(__name__)


class CudaGraphRunner:
    """Runs `function` eagerly once, to compile kernels and fill caches, then captures it on `stream` and replays it."""

    def __init__(self, function: TensorFunction, stream: torch.cuda.Stream) -> None:
        self.function, self.stream, self.call_count = function, stream, 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.call_count += 1
        with torch.cuda.device(self.stream.device):
            if self.call_count == 2:
                self._capture_graph(inputs)
            if self.graph is None:
                return self.function(*inputs)
            for static_input, x in zip(self.static_inputs, inputs, strict=True):
                static_input.copy_(x)
            self.graph.replay()
        return self.static_output

    def _capture_graph(self, inputs: Sequence[Tensor]) -> None:
        self.static_inputs, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            # A failed capture leaves the capture stream current, so the outer context restores the previous stream.
            with torch.cuda.stream(torch.cuda.current_stream()), capture:
                self.static_output = self.function(*self.static_inputs)
        except RuntimeError as error:  # the graph's memory pool may not fit, or a library may not support capture
            log.debug("CUDA graph capture failed, so the step runs eagerly: %s", error)
        else:
            self.graph = graph
        finally:  # otherwise the stream's cuBLAS workspace keeps the graph's memory pool allocated
            torch._C._cuda_clearCublasWorkspaces()
