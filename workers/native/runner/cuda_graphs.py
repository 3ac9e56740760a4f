"""A model's forward pass as CUDA graphs, one for each bucket of tokens."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.batch import Span
from crossfeed.workers.native.runner.inputs import InputBuilder


class GraphPool:
    """A rank's graphs, and the memory that they share, since they replay one at a time."""

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._is_released = False
        self._lock = threading.Lock()  # no graph is destroyed during its launch

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """Captures `run`, and returns the replay."""
        (memory, stream), graph = self._memory_and_stream, torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would give up the working memory that the warm-up reserved.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin(memory, capture_error_mode="thread_local")
            run()
            graph.capture_end()
        self._graphs.append(graph)
        return partial(self._replay, graph)

    def release(self) -> None:
        """Destroys the graphs once the device is idle, whoever still refers to them. Safe on any thread."""
        with self._lock:
            self._is_released = True
            if self._graphs:
                torch.cuda.synchronize()
            while self._graphs:
                self._graphs.pop().reset()

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        with self._lock:
            if self._is_released:
                raise InterruptedError("its CUDA graphs were released")
            graph.replay()

    @cached_property
    def _memory_and_stream(self) -> tuple["torch.cuda._POOL_HANDLE", torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]


class _Captured(NamedTuple):
    replay: Callable[[], object]
    inputs: Sequence[Tensor]
    output: Tensor


class GraphedForward:
    """Runs a forward pass in the graph of a step's bucket. Before `capture`, a padded step runs eagerly too."""

    def __init__(self, forward: Callable[..., Tensor], inputs: InputBuilder, pool: GraphPool) -> None:
        """`forward` takes a Batch, and then any tensors with a row for each token."""
        self._forward = forward
        self._inputs = inputs
        self._pool = pool
        self._by_bucket: dict[int, _Captured] = {}
        self.capture_seconds: dict[int, float] = {}  # by bucket

    def __call__(self, packed: Tensor, chunks: tuple[Span, ...], shape: StepShape, *rows: Tensor) -> Tensor:
        """With a bucket, the result is valid until the next call."""
        inputs = packed, self._inputs.chunk_table(chunks, shape.bucket), *rows
        if not (shape.bucket and self._by_bucket):
            return self._run(chunks, shape, *inputs)
        captured = self._by_bucket[shape.bucket]
        for static, new in zip(captured.inputs, inputs, strict=True):
            static.copy_(new)
        captured.replay()
        return captured.output

    def capture(self, buckets: Sequence[int], ranks: int, device: torch.device, *rows: Tensor) -> None:
        """A group's ranks capture together. `rows` are for the largest bucket, and all graphs share them."""
        outputs = None
        for bucket in sorted(buckets, reverse=True):  # so that the others fit into the largest's memory
            began = time.perf_counter()
            packed = torch.zeros(3, bucket, dtype=torch.int32, device=device)
            packed[2] = PADDING_SLOT
            inputs = packed, self._inputs.chunk_table((), bucket), *(each[:bucket] for each in rows)
            run = partial(self._run, (), StepShape((bucket,) * ranks, bucket), *inputs)
            example = run()  # compiles and loads whatever this size needs, which a capture could not
            outputs = torch.empty_like(example) if outputs is None else outputs
            output = outputs[:bucket]
            replay = self._pool.capture(partial(_run_into, output, run))
            self._by_bucket[bucket] = _Captured(replay, inputs, output)
            self.capture_seconds[bucket] = time.perf_counter() - began

    def _run(
        self, chunks: tuple[Span, ...], shape: StepShape, packed: Tensor, chunk_table: Tensor, *rows: Tensor
    ) -> Tensor:
        return self._forward(self._inputs.batch(packed, chunk_table, chunks, shape), *rows)


def _run_into(output: Tensor, run: Callable[[], Tensor]) -> None:
    output.copy_(run())
