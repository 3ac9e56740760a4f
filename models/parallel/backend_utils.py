"""What the all-to-all backends share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.act_quant import LinearInput, QuantizedInput, to_fp8
from crossfeed.models.parallel.all_to_all import RoutedTokens, T, Wait
from crossfeed.models.quantization.quantized import ActQuant

Payload = Tensor | tuple[Tensor, Tensor]  # rows, or their FP8 values and scales


class CommStream:
    """A CUDA stream on which a library's communication overlaps the computation.

    The libraries' own asynchronous modes mark tensors with `record_stream`, which does not work in CUDA graphs.
    """

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-1) if is_gpu else None  # type: ignore[no-untyped-call]

    def run(self, call: Callable[[], T]) -> Wait[T]:
        stream = self._stream
        if stream is None:
            result = call()
            return lambda: result
        # This also keeps the stream from reusing memory that the computation still reads.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = call()
        ended, holds_the_inputs = stream.record_event(), [call]

        def finish() -> T:
            torch.cuda.current_stream().wait_event(ended)
            holds_the_inputs.clear()
            return result

        return finish


def outgoing(tokens: RoutedTokens, id_dtype: torch.dtype) -> RoutedTokens:
    """Makes tokens contiguous and never empty: a launch needs a tensor, so an idle rank sends one with ids of -1."""
    hidden, expert_ids, weights = tokens
    if not len(hidden):
        one_row = (0, 0, 0, 1)
        hidden, weights = F.pad(hidden, one_row), F.pad(weights, one_row)
        expert_ids = F.pad(expert_ids, one_row, value=-1)
    return RoutedTokens(hidden.contiguous(), expert_ids.to(id_dtype).contiguous(), weights.contiguous())


def pack(hidden: Tensor, quant: ActQuant | None) -> Payload:
    return to_fp8(hidden, *quant) if quant else hidden


def unpack(payload: Payload, dtype: torch.dtype, rows: int | None = None) -> LinearInput:
    """A payload, or its first `rows`, as the experts' input. `dtype` is the model's."""
    if isinstance(payload, Tensor):
        return payload[:rows]
    values, scales = (part[:rows] for part in payload)
    values = values.flatten(0, -2)
    return QuantizedInput(values, scales, len(values), dtype)


def only_first_rows(expert_ids: Tensor, count: Tensor) -> Tensor:
    """Sets the ids from row `count` on to -1, since those rows hold stale data."""
    is_received = torch.arange(len(expert_ids), device=expert_ids.device) < count
    return torch.where(is_received[:, None], expert_ids, -1)


def deepep_id_dtype(deep_ep: Any) -> torch.dtype:
    """The dtype of DeepEP's top-k ids, which is a build option after 1.2.1."""
    return getattr(deep_ep, "topk_idx_t", torch.int64)
