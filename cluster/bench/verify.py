"""Compares this cluster's greedy tokens and log-probabilities with another server's."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from crossfeed import AsyncClient, CrossfeedError, InvalidRequestError, Logprob
from crossfeed.cluster.bench.openai_client import OpenAiClient

_TOP_LOGPROBS = 5
# The second undoes a default that some checkpoints set. Not every server knows these.
_EXTENSIONS = {"return_token_ids": True, "repetition_penalty": 1}

# Long enough to pass the sliding windows and sparse attention's top-k of the families that we serve.
_LONG_TEXT = "".join(f"Crate {number} weighs {number * 37 % 91 + 9} kg. " for number in range(1, 500))

PROMPTS = (
    "The tide was already turning when the ferry left, and",
    "Question: A train covers 180 km in 2.5 hours. What is its mean speed?\nAnswer:",
    'def merge_sorted(left, right):\n    """Merges two sorted lists."""\n',
    '{"city": "Lisbon", "country": "Portugal", "landmarks": [',
    "Die drei größten Flüsse Europas sind",
    "भारत की सबसे लंबी नदी",
    "请用一句话解释为什么天空是蓝色的。",
    f"A ledger of the cargo. {_LONG_TEXT}\nAccording to the ledger, crate 12 weighs",
)


class ReferenceToken(NamedTuple):
    token_id: int | None  # OpenAI's own API names a token only by its text
    text: str
    logprob: float

    def matches(self, ours: Logprob) -> bool:
        if self.token_id is not None:
            return self.token_id == ours.token_id
        return _spelling(self.text) == _spelling(ours.text)


@dataclass
class Comparison:
    prompt: str  # its start
    prompt_tokens: int
    tokens: int = 0  # how many were compared
    ties: int = 0  # of them, how many differed within the tolerance
    largest_difference: float = 0  # between the two log-probabilities of one token
    mismatch: str | None = None


class Verifier:
    def __init__(
        self, client: AsyncClient, server: OpenAiClient, reference_model: str, tolerance: float
    ) -> None:
        self._client = client
        self._server = server
        self._reference_model = reference_model
        self._tolerance = tolerance

    async def compare(self, title: str, prompt: list[int], max_tokens: int) -> Comparison:
        """Compares one prompt. After a tie the outputs diverge, so ours restarts from the reference's token."""
        reference = await self._reference_output(prompt, max_tokens)
        result, context = Comparison(title, len(prompt)), list(prompt)
        while result.tokens < len(reference):
            answer = await self._client.generate(
                context,
                max_tokens=len(reference) - result.tokens,
                temperature=0,
                repetition_penalty=1,
                logprobs=_TOP_LOGPROBS,
                ignore_eos=True,
            )
            for ours in answer.logprobs:
                followed = self._compare_token(result, ours.chosen, ours.top, reference[result.tokens])
                if followed is None:
                    return result
                context.append(followed.token_id)
                if followed is not ours.chosen:
                    break
        return result

    def _compare_token(
        self, result: Comparison, chosen: Logprob, top: list[Logprob], their: ReferenceToken
    ) -> Logprob | None:
        """Adds one token to the result. Returns our entry for the reference's token, or None on a mismatch."""
        result.tokens += 1
        same = next((ours for ours in (chosen, *top) if their.matches(ours)), None)
        if same is not None:
            difference = abs(same.logprob - their.logprob)
            result.largest_difference = max(result.largest_difference, difference)
            if difference <= self._tolerance and chosen.logprob - same.logprob <= self._tolerance:
                result.ties += same is not chosen
                return same
        result.mismatch = (
            f"token {result.tokens} is {chosen.text!r} at {chosen.logprob:.4f} here, "
            f"and {their.text!r} at {their.logprob:.4f} there"
        )
        return None

    async def _reference_output(self, prompt: list[int], max_tokens: int) -> list[ReferenceToken]:
        body = {
            "model": self._reference_model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": 1,
        }
        try:
            response = await self._server.post("completions", body | _EXTENSIONS)
        except InvalidRequestError:
            response = await self._server.post("completions", body)
        try:
            return _tokens(response["choices"][0])
        except (LookupError, TypeError, ValueError):
            raise CrossfeedError(
                f"{self._server.url} gives no log-probabilities with its completions"
            ) from None


def _tokens(choice: dict[str, Any]) -> list[ReferenceToken]:
    texts, logprobs = choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]
    named = [re.fullmatch(r"token_id:(\d+)", text) for text in texts]
    token_ids = choice.get("token_ids") or [match and int(match[1]) for match in named]
    return [ReferenceToken(*token) for token in zip(token_ids, texts, map(float, logprobs), strict=True)]


def _spelling(text: str) -> str:
    """Normalizes a token's text: servers differ in how they write spaces and partial characters."""
    if "\ufffd" in text or text.startswith("bytes:"):
        return ""
    return text.replace("▁", " ").replace("Ġ", " ").replace("Ċ", "\n")
