"""What the adapters of all-to-all libraries share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.act_quant import from_fp8, to_fp8
from crossfeed.models.parallel.all_to_all import DispatchConfig, Routed, Wait
from crossfeed.models.platform import fp8_dtype

T = TypeVar("T")
Payload = Tensor | tuple[Tensor, Tensor]  # rows, or their FP8 values and scales


class Lane:
    """A stream on which a library's calls run beside the computation.

    The libraries' own asynchronous modes mark tensors with `record_stream`, which does not go with graphs.
    """

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-1) if is_gpu else None  # type: ignore[no-untyped-call]

    def run(self, call: Callable[[], T]) -> Wait[T]:
        stream = self._stream
        if stream is None:
            result = call()
            return lambda: result
        # This also keeps the lane from reusing memory that the computation still reads.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = call()
        ended, holds_the_inputs = stream.record_event(), [call]

        def finish() -> T:
            torch.cuda.current_stream().wait_event(ended)
            holds_the_inputs.clear()
            return result

        return finish


def outgoing(tokens: Routed, id_dtype: torch.dtype) -> Routed:
    """Contiguous, and never empty: an idle rank sends one token to no expert, as a launch needs a tensor."""
    hidden, expert_ids, weights = tokens
    if not len(hidden):
        one_row = (0, 0, 0, 1)
        hidden, weights = F.pad(hidden, one_row), F.pad(weights, one_row)
        expert_ids = F.pad(expert_ids, one_row, value=-1)
    return Routed(hidden.contiguous(), expert_ids.to(id_dtype).contiguous(), weights.contiguous())


def pack(hidden: Tensor, traffic: DispatchConfig) -> Payload:
    return to_fp8(hidden, fp8_dtype(hidden.device)) if traffic.fp8 else hidden


def unpack(payload: Payload, traffic: DispatchConfig, counts: Tensor | None = None) -> Tensor:
    return from_fp8(*payload, traffic.dtype, counts) if isinstance(payload, tuple) else payload


def only_first_rows(expert_ids: Tensor, count: Tensor) -> Tensor:
    """Rows from `count` on hold whatever was there before, so they go to no expert."""
    is_received = torch.arange(len(expert_ids), device=expert_ids.device) < count
    return torch.where(is_received[:, None], expert_ids, -1)


def deepep_id_dtype(deep_ep: Any) -> torch.dtype:
    """A build option since after 1.2.1."""
    return getattr(deep_ep, "topk_idx_t", torch.int64)
