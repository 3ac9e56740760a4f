"""Decode steps as CUDA graphs, one for each batch size."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Tensor


class DecodeGraphs:
    def __init__(self) -> None:
        self._by_bucket: dict[int, _Captured] = {}

    def capture(self, forward: Callable[..., Tensor], examples: Iterable[Sequence[Tensor]]) -> None:
        """Captures a graph per example, whose first input is [3, bucket]. A group's ranks capture together."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Largest first, so that the others fit into its memory.
        for inputs in sorted(examples, key=lambda example: -example[0].shape[1]):
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            # Not `torch.cuda.graph`, which would give up the working memory that the warm-up reserved.
            with torch.cuda.stream(stream):
                forward(*inputs)  # compiles and loads whatever this size needs, which a capture could not
                stream.synchronize()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                outputs = forward(*inputs)
                graph.capture_end()
            self._by_bucket[inputs[0].shape[1]] = _Captured(graph, inputs, outputs)

    def replay(self, *inputs: Tensor) -> Tensor:
        """Replays the graph of the inputs' batch size. The result is valid until the next replay."""
        captured = self._by_bucket[inputs[0].shape[1]]
        for static, new in zip(captured.inputs, inputs, strict=True):
            static.copy_(new)
        captured.graph.replay()
        return captured.outputs
