"""Translates a request for vLLM, and vLLM's outputs into events."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from vllm import sampling_params as vllm_sampling
from vllm.v1 import engine as vllm_engine
from vllm.v1.outputs import LogprobsLists

from crossfeed.core.errors import ErrorCode
from crossfeed.core.protocol.events import (
    Event,
    Failed,
    Finished,
    FinishReason,
    Logprobs,
    PackedLogprobs,
    PromptLogprobs,
    TokenOutput,
)
from crossfeed.core.protocol.request import DisaggMode, EngineRequest
from crossfeed.workers.vllm.structured_output import TokenConstraint

_MAX_SUPPRESSED_STOPS = 128  # with more, `min_tokens` raises in vLLM's worker
_REASONS = {
    vllm_engine.FinishReason.STOP: FinishReason.STOP,
    vllm_engine.FinishReason.LENGTH: FinishReason.LENGTH,
}


class VllmRequest:
    """One request in vLLM. vLLM cannot resume an output, so earlier attempts' tokens become part of its prompt.

    Presence and frequency penalties count only output tokens. With those, vLLM is forced to generate them again.
    """

    def __init__(self, request: EngineRequest) -> None:
        sampling = request.sampling
        self.request = request
        self.prior_output = list(request.tokens[request.prompt_length :])
        self.replays = bool(self.prior_output and (sampling.presence_penalty or sampling.frequency_penalty))
        self.prompt = request.tokens[: request.prompt_length] if self.replays else request.tokens
        self.final_length = request.prompt_length + sampling.max_tokens
        # With one token to go there is nothing to hand over.
        self.hands_off = (
            request.disagg_mode is DisaggMode.PREFILL and self.final_length - len(request.tokens) > 1
        )
        many_stops = sampling.min_tokens > 0 and len(sampling.stop_token_ids) > _MAX_SUPPRESSED_STOPS
        self.constrained = (sampling.needs_bitmask or self.replays or many_stops) and not self.hands_off
        self.constraint: Future[TokenConstraint] | None = None
        self._repeats = len(self.prior_output) if self.replays else 0  # tokens that the router already has

    def to_vllm(self, vllm_id: str, transfer: dict[str, Any] | None) -> vllm_engine.EngineCoreRequest:
        tenant, priority = self.request.tenant, self.request.priority
        return vllm_engine.EngineCoreRequest(
            request_id=vllm_id,
            prompt_token_ids=list(self.prompt),  # the connector may shorten it
            mm_features=None,
            sampling_params=self._sampling(transfer),
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=self.request.cache_salt.hex() or None,
            data_parallel_rank=None,
            priority=-(tenant.level(priority) if tenant.name else priority),  # vLLM's applies across tenants
        )

    def events(self, output: vllm_engine.EngineCoreOutput, sampled: LogprobsLists | None) -> Iterator[Event]:
        request, sampling = self.request, self.request.sampling
        if (scores := output.new_prompt_logprobs_tensors) is not None:
            rows = _logprobs(scores, sampling.prompt_logprobs or 0)[: request.prompt_length - 1]
            yield PromptLogprobs(request.id, PackedLogprobs([row.pack() for row in rows]))
        if output.finished and output.finish_reason not in _REASONS:
            yield self._failure()
            return
        if self.hands_off:
            return  # its token is dropped: for some models vLLM has left the prompt's end to decode
        logprobs = None if sampling.logprobs is None else _logprobs(sampled, sampling.logprobs)
        for index, token in enumerate(output.new_token_ids):
            if self._repeats:
                self._repeats -= 1
            else:
                yield TokenOutput(request.id, token, logprobs[index] if logprobs else None)
        if output.finished:
            yield Finished(request.id, _REASONS[output.finish_reason])

    def _sampling(self, transfer: dict[str, Any] | None) -> vllm_sampling.SamplingParams:
        ours = self.request.sampling
        # This only makes vLLM ask for masks, which then come from the TokenConstraint.
        structured = vllm_sampling.StructuredOutputsParams(regex=".*") if self.constrained else None
        max_tokens = 1 if self.hands_off else self.final_length - len(self.prompt)
        min_tokens = 0 if self.constrained or self.hands_off else ours.min_tokens - len(self.prior_output)
        return vllm_sampling.SamplingParams(
            max_tokens=max_tokens,
            min_tokens=min(max(min_tokens, 0), max_tokens),
            seed=None if ours.greedy else ours.seed % 2**63,
            temperature=0 if ours.greedy else ours.temperature,
            top_k=max(ours.top_k, 0) if ours.top_p else 1,
            top_p=ours.top_p or 1,
            min_p=ours.min_p,
            repetition_penalty=ours.repetition_penalty,
            presence_penalty=ours.presence_penalty,
            frequency_penalty=ours.frequency_penalty,
            logit_bias=dict(ours.logit_bias) or None,
            logprobs=ours.logprobs,
            prompt_logprobs=None if self.request.disagg_mode is DisaggMode.DECODE else ours.prompt_logprobs,
            stop_token_ids=list(ours.stop_token_ids),
            detokenize=False,
            structured_outputs=structured,
            extra_args={"kv_transfer_params": transfer} if transfer else None,
        )

    def _failure(self) -> Failed:
        """Infers the cause of a failure, which vLLM's outputs do not give."""
        constraint = self.constraint
        if (
            constraint
            and constraint.done()
            and (error := constraint.exception() or constraint.result().error)
        ):
            return Failed(self.request.id, ErrorCode.INVALID_ARGUMENT, f"the grammar failed: {error}")
        if self.request.disagg_mode is DisaggMode.DECODE:
            return Failed(
                self.request.id, ErrorCode.UNAVAILABLE, "the KV transfer failed; vLLM's log says why"
            )
        return Failed(self.request.id, ErrorCode.INTERNAL, "vLLM ended the request; its log says why")


def sample_logprobs(outputs: vllm_engine.EngineCoreOutputs, index: int) -> LogprobsLists | None:
    """The logprobs of one output's new tokens. From 0.36, vLLM packs those of a step into one batch."""
    packed = getattr(outputs, "packed_logprobs", None)
    return packed.slice_request(index) if packed else getattr(outputs.outputs[index], "new_logprobs", None)


def _logprobs(table: Any, count: int) -> list[Logprobs]:
    """Reads vLLM's logprobs: [tokens, 1 + the max that any request asked for], with the chosen token first."""
    rows = zip(table.logprob_token_ids.tolist(), table.logprobs.tolist(), strict=True)
    return [
        Logprobs(values[0], [(ids[i], values[i]) for i in range(1, count + 1) if values[i] > -math.inf])
        for ids, values in rows
    ]
