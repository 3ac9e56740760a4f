"""A model's forward pass as CUDA graphs, one for each bucket of tokens."""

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
    """The memory that a rank's graphs share, since they replay one at a time."""

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """Captures `run`, and returns the replay."""
        (memory, stream), graph = self._memory_and_stream, torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would give up the working memory that the warm-up reserved.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin(memory, capture_error_mode="thread_local")
            run()
            graph.capture_end()
        return graph.replay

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
            packed = torch.zeros(3, bucket, dtype=torch.int32, device=device)
            packed[2] = PADDING_SLOT
            inputs = packed, self._inputs.chunk_table((), bucket), *(each[:bucket] for each in rows)
            run = partial(self._run, (), StepShape((bucket,) * ranks, bucket), *inputs)
            example = run()  # compiles and loads whatever this size needs, which a capture could not
            outputs = torch.empty_like(example) if outputs is None else outputs
            output = outputs[:bucket]
            replay = self._pool.capture(partial(_run_into, output, run))
            self._by_bucket[bucket] = _Captured(replay, inputs, output)

    def _run(
        self, chunks: tuple[Span, ...], shape: StepShape, packed: Tensor, chunk_table: Tensor, *rows: Tensor
    ) -> Tensor:
        return self._forward(self._inputs.batch(packed, chunk_table, chunks, shape), *rows)


def _run_into(output: Tensor, run: Callable[[], Tensor]) -> None:
    output.copy_(run())
