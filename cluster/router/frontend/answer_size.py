"""Bounds the part of an answer that a router holds at once: echoed prompts, and all output that is not streamed."""

from crossfeed.cluster.router.frontend.budgets import SMALL_BYTES
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError

_TOKEN_BYTES, _LOGPROB_BYTES = 4, 32  # about their size in JSON


class AnswerSize:
    def __init__(self, parent: ParentRequest, streamed: bool, ignores_eos: bool) -> None:
        """Reserves what an admitted call's answer is known to need, or raises RequestError."""
        self._reservation = parent.answer_bytes
        first_choices, copies = parent.children[:: parent.n], parent.n if parent.repeats_prompt else 1
        sampling = first_choices[0].sampling
        prompt_tokens = copies * sum(len(child.prompt) for child in first_choices)
        logprob_bytes = prompt_tokens * _logprob_bytes(sampling.prompt_logprobs)
        self._prompt_bytes = logprob_bytes + prompt_tokens * _TOKEN_BYTES * parent.repeats_prompt
        self._logprob_bytes = _logprob_bytes(sampling.logprobs)
        self._tokens = 0
        certain = ignores_eos and not streamed
        self._check(sum(child.sampling.max_tokens for child in parent.children) if certain else 0)
        # A stream writes one choice's prompt at a time.
        self._reservation.resize(logprob_bytes if streamed else self._prompt_bytes)

    def add(self, chunk: OutputChunk) -> None:
        """Counts output that is kept until the answer is complete. Raises RequestError."""
        self._tokens += len(chunk.token_ids)
        self._check(self._tokens)
        # What the replicas can run bounds ordinary outputs, which must not fail halfway for lack of budget.
        if (excess := self._tokens * self._logprob_bytes - SMALL_BYTES) > 0:
            self._reservation.resize(self._prompt_bytes + excess)

    def _check(self, output_tokens: int) -> None:
        size = self._prompt_bytes + output_tokens * (_TOKEN_BYTES + self._logprob_bytes)
        if size > limits.ANSWER_BYTES:
            raise RequestError(
                f"the answer would be larger than the limit of {limits.ANSWER_BYTES // 2**20} MiB: "
                f"ask for fewer logprobs or choices{', or stream it' if output_tokens else ''}",
                param="logprobs" if self._logprob_bytes else "n",
            )


def _logprob_bytes(top: int | None) -> int:
    return 0 if top is None else _LOGPROB_BYTES * (1 + top)
