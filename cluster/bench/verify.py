"""Compares this cluster's greedy tokens and log-probabilities with another server's."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from crossfeed import AsyncClient, CrossfeedError, InvalidRequestError, Logprob
from crossfeed.cluster.bench.openai_server import OpenAiServer

_ALTERNATIVES = 5
# The second undoes a default that some checkpoints set. Not every server knows these.
_EXTENSIONS = {"return_token_ids": True, "repetition_penalty": 1}


class TheirToken(NamedTuple):
    token_id: int | None  # OpenAI's own API names a token only by its text
    text: str
    logprob: float

    def is_(self, ours: Logprob) -> bool:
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
    def __init__(self, client: AsyncClient, server: OpenAiServer, their_model: str, tolerance: float) -> None:
        self._client = client
        self._server = server
        self._their_model = their_model
        self._tolerance = tolerance

    async def compare(self, title: str, prompt: list[int], max_tokens: int) -> Comparison:
        """After a tie the answers part ways, so ours starts again from their token."""
        theirs = await self._their_answer(prompt, max_tokens)
        result, context = Comparison(title, len(prompt)), list(prompt)
        while result.tokens < len(theirs):
            answer = await self._client.generate(
                context,
                max_tokens=len(theirs) - result.tokens,
                temperature=0,
                repetition_penalty=1,
                logprobs=_ALTERNATIVES,
                ignore_eos=True,
            )
            for ours in answer.logprobs:
                followed = self._judge(result, ours.chosen, ours.top, theirs[result.tokens])
                if followed is None:
                    return result
                context.append(followed.token_id)
                if followed is not ours.chosen:
                    break
        return result

    def _judge(
        self, result: Comparison, chosen: Logprob, top: list[Logprob], their: TheirToken
    ) -> Logprob | None:
        """Adds one token to the result. Returns their token as we see it, or None if the servers disagree."""
        result.tokens += 1
        same = next((ours for ours in (chosen, *top) if their.is_(ours)), None)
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

    async def _their_answer(self, prompt: list[int], max_tokens: int) -> list[TheirToken]:
        body = {
            "model": self._their_model,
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


def _tokens(choice: dict[str, Any]) -> list[TheirToken]:
    texts, logprobs = choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]
    named = [re.fullmatch(r"token_id:(\d+)", text) for text in texts]
    token_ids = choice.get("token_ids") or [match and int(match[1]) for match in named]
    return [TheirToken(*token) for token in zip(token_ids, texts, map(float, logprobs), strict=True)]


def _spelling(text: str) -> str:
    """Servers differ in how they write a token's space, and a token that is part of a character."""
    if "\ufffd" in text or text.startswith("bytes:"):
        return ""
    return text.replace("▁", " ").replace("Ġ", " ").replace("Ċ", "\n")
