"""Checks that a cluster gives the same tokens and log-probabilities, bit for bit, alone and under load."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from crossfeed import AsyncClient, CrossfeedError, TokenLogprobs
from crossfeed.cluster.bench.verify import Comparison

_TOP_LOGPROBS = 5
_CONCURRENCY = 32


@dataclass
class _Reference:
    """A prompt's output alone, and how the others compare with it."""

    prompt: list[int]
    seed: int
    output: list[TokenLogprobs]
    result: Comparison


class DeterminismCheck:
    def __init__(self, client: AsyncClient, max_tokens: int) -> None:
        self._client, self._max_tokens = client, max_tokens
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._fingerprints: set[str] = set()

    async def run(self, prompts: Sequence[tuple[str, list[int]]]) -> list[Comparison]:
        """Takes titles and token ids. Under load, each prompt runs anew, from a prefix hit, and as if resumed."""
        references = []
        for seed, (title, prompt) in enumerate(prompts):
            output = await self._generate(prompt, seed, self._max_tokens, secrets.token_hex())
            references.append(_Reference(prompt, seed, output, Comparison(title, len(prompt))))
        runs = [run(each) for each in references for run in (self._repeat, self._resume)]
        await asyncio.gather(*runs)
        if len(self._fingerprints) > 1:
            raise CrossfeedError("the cluster's system_fingerprint changed during the check; run it again")
        return [each.result for each in references]

    async def _repeat(self, reference: _Reference) -> None:
        salt = secrets.token_hex()
        for how in ("under load", "when repeated"):
            output = await self._generate(reference.prompt, reference.seed, self._max_tokens, salt)
            _compare(reference, output, 0, how)

    async def _resume(self, reference: _Reference) -> None:
        """Half of the output joins the prompt, so prefill computes what decode did, as after a failover."""
        kept = len(reference.output) // 2
        prompt = reference.prompt + [entry.chosen.token_id for entry in reference.output[:kept]]
        output = await self._generate(prompt, reference.seed, self._max_tokens - kept, secrets.token_hex())
        _compare(reference, output, kept, "when resumed")

    async def _generate(self, prompt: list[int], seed: int, tokens: int, salt: str) -> list[TokenLogprobs]:
        """Every other prompt is greedy. A new `salt` rules out a prefix hit."""
        async with self._slots:
            answer = await self._client.generate(
                prompt,
                max_tokens=tokens,
                seed=seed,
                temperature=1 - seed % 2,
                logprobs=_TOP_LOGPROBS,
                ignore_eos=True,
                cache_salt=salt,
            )
        self._fingerprints.add(answer.summary.system_fingerprint)
        return answer.logprobs


def _compare(reference: _Reference, output: list[TokenLogprobs], skipped: int, how: str) -> None:
    """Adds an output that began after `skipped` tokens to the result, up to its first difference."""
    result, expected = reference.result, reference.output[skipped:]
    for number, (alone, other) in enumerate(zip(expected, output, strict=False), skipped + 1):
        result.tokens += 1
        pairs = zip((alone.chosen, *alone.top), (other.chosen, *other.top), strict=False)
        for rank, (ours, theirs) in enumerate(pairs):
            if (ours.token_id, ours.logprob) != (theirs.token_id, theirs.logprob):
                result.largest_difference = max(result.largest_difference, abs(ours.logprob - theirs.logprob))
                what = f"top logprob {rank} of token {number}" if rank else f"token {number}"
                result.mismatch = result.mismatch or (
                    f"{what} is {ours.text!r} at {ours.logprob:.9g} alone, "
                    f"and {theirs.text!r} at {theirs.logprob:.9g} {how}"
                )
                return
    if len(output) != len(expected):
        lengths = f"{len(reference.output)} tokens alone, and {skipped + len(output)} {how}"
        result.mismatch = result.mismatch or f"the output has {lengths}"
