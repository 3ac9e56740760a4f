"""From logits to tokens, without leaving the device."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossfeed.core.protocol.request import Logprobs
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.sequence import REJECTED, ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.workers.native.runner.copies import Copier, Download
from crossfeed.workers.native.runner.inputs import LastTokens
from crossfeed.workers.native.runner.rejection_sampler import Verification


class Masks(NamedTuple):
    rows: list[int]
    allowed: NDArray[np.uint8]  # [len(rows), a bit for each token, the lowest first]
    barred: Collection[int] = ()  # rows of drafts that have no mask, and so must be rejected


class NotFiniteError(FloatingPointError):
    def __init__(self, sound: list[int]) -> None:
        super().__init__(
            f"{sound.count(0)} of a step's {len(sound)} rows of logits are not finite: "
            "the weights, the KV cache or the device are at fault"
        )
        self._sound = sound

    def request_ids(self, plan: ScheduledBatch) -> set[int]:
        rows = [work for work in plan.decodes for _ in range(work.length)] + plan.chunks
        return {work.sequence.request.id for work, sound in zip(rows, self._sound, strict=True) if not sound}


class Sampled(NamedTuple):
    """A step's tokens, on their way to the host."""

    download: Download
    top_counts: dict[int, int]  # by row, for the rows that want logprobs
    scores: Download | None = None  # of the prompts' tokens that `scored` predicts
    scored: Iterable[ScheduledSeq] = ()
    # A draft model's, by slot. Until they have arrived, it may still be writing to the step's pages.
    drafts: Download | None = None

    def wait(self) -> tuple[list[int], dict[int, Logprobs], list[Logprobs]]:
        """What `Scheduler.commit` takes."""
        (token_ids, sound), *scores = self.download.wait()
        if self.drafts:
            self.drafts.wait()
        if not all(sound):
            raise NotFiniteError(sound)
        logprobs = {
            row: _read_score(score, count)
            for (row, count), score in zip(self.top_counts.items(), *scores, strict=True)
        }
        counts = (w.sequence.request.sampling.prompt_logprobs or 0 for w in self.scored for _ in w.predicted)
        return (
            token_ids,
            logprobs,
            list(map(_read_score, self.scores.wait()[0], counts)) if self.scores else [],
        )


class Sampler:
    """Applies bias, penalties, grammar, temperature, top-k, top-p and min-p, in that order. Only rows that ask pay."""

    def __init__(self, slots: int, vocab_size: int, copier: Copier) -> None:
        self._copier = copier
        # [slots, vocabulary]. They are on the device because the host learns each token a step late.
        self._bias = torch.empty(slots, vocab_size, device=copier.device)
        self._in_prompt = torch.empty_like(self._bias, dtype=torch.bool)
        self._answer_counts = torch.empty_like(self._bias, dtype=torch.int32)

    def sample(
        self,
        logits: Tensor,
        rows: list[ScheduledSeq],
        outcomes: LastTokens,
        masks: Masks | None = None,
        verification: Verification | None = None,
    ) -> Sampled:
        """logits: [len(rows), vocabulary], and a row more for each draft. The slots' `outcomes` are updated."""
        upload = self._copier.upload
        if verification:
            rows = verification.rows
        params = [work.sequence.request.sampling for work in rows]
        slots, positions = upload([[w.sequence.slot for w in rows], [w.position + w.length for w in rows]])
        if verification:
            positions[: len(verification.positions)] = verification.positions + 1
        temperatures = upload([0 if p.greedy else p.temperature for p in params], np.float32)
        seeds = upload([p.seed for p in params], np.int64)

        adjusted = [row for row, p in enumerate(params) if p.logit_bias or p.penalises]
        truncated = [row for row, p in enumerate(params) if p.truncates]
        scores = logits.to(torch.float32, copy=True) if adjusted or truncated or masks else logits
        if adjusted:
            adjusted_rows = upload(adjusted)
            works = [rows[row] for row in adjusted]
            counts = self._count_answers(slots[adjusted_rows], works)
            if verification:
                verification.count_drafts(counts, adjusted)
            scores[adjusted_rows] = self._adjust(scores[adjusted_rows], slots[adjusted_rows], counts, works)
        if masks:
            at = upload(masks.rows)
            bits = upload(masks.allowed, np.uint8)[:, :, None] & upload(1 << np.arange(8), np.uint8)
            scores[at] = scores[at].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        if truncated:
            at = upload(truncated)
            limits = upload([_truncation(params[row], logits.shape[1]) for row in truncated], np.float32)
            scores[at] = _truncate(scores[at], temperatures[at], limits)

        drawn = sample_tokens(scores, temperatures, seeds, positions)
        tokens = drawn[0]
        if verification:
            drawn = verification.judge(drawn, outcomes)
        else:
            outcomes.tokens[slots] = tokens
        if adjusted:
            kept = upload([work.samples for work in works])
            if verification:
                kept = kept * (drawn[0][adjusted_rows] != REJECTED)
            # Flat, since a sequence's rows may all add to one count.
            places = slots[adjusted_rows].long() * logits.shape[1] + tokens[adjusted_rows]
            self._answer_counts.view(-1).scatter_add_(0, places, kept)

        top_counts = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        if not top_counts:
            return Sampled(self._copier.download(drawn), {})
        at = upload(list(top_counts))
        logprobs = score_tokens(logits[at], tokens[at], max(top_counts.values()))
        return Sampled(self._copier.download(drawn, logprobs), top_counts)

    def skip(self) -> Sampled:
        """For a step in which this rank had no tokens, and only served its experts."""
        return Sampled(self._copier.download(torch.empty(2, 0)), {})

    def _count_answers(self, slots: Tensor, rows: list[ScheduledSeq]) -> Tensor:
        """[rows, vocabulary]: a copy of how often each token is in the answer so far."""
        for sequence in {work.sequence for work in rows if work.position == work.sequence.start}:
            self._rebuild_history(sequence)
        return self._answer_counts[slots]

    def _adjust(self, scores: Tensor, slots: Tensor, counts: Tensor, rows: list[ScheduledSeq]) -> Tensor:
        params = [work.sequence.request.sampling for work in rows]
        penalties = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params]
        repetition, presence, frequency = self._copier.upload(penalties, np.float32)[:, :, None].unbind(1)

        scores = scores + self._bias[slots]
        discouraged = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(self._in_prompt[slots] | (counts > 0), discouraged, scores)
        return scores - presence * (counts > 0) - frequency * counts

    def _rebuild_history(self, sequence: Sequence) -> None:
        """From the tokens alone, so that a handoff, a preemption or a failover changes nothing."""
        upload, slot, vocab_size = self._copier.upload, sequence.slot, self._bias.shape[1]
        prompt, answer = np.split(np.array(sequence.tokens), [sequence.request.prompt_length])
        bias = np.zeros(vocab_size, dtype=np.float32)
        for token, amount in sequence.request.sampling.logit_bias.items():
            bias[token] = amount
        self._bias[slot] = upload(bias, np.float32)
        self._in_prompt[slot] = upload(np.bincount(prompt, minlength=vocab_size), np.bool_)
        self._answer_counts[slot] = upload(np.bincount(answer, minlength=vocab_size))


def _truncation(params: SamplingParams, vocab_size: int) -> tuple[float, float, float]:
    # Rounding can take a cumulative sum to 1 early, so a top_p of 1 must be out of reach.
    return (
        params.top_k if params.top_k > 0 else vocab_size,
        params.top_p if params.top_p < 1 else 2,
        params.min_p,
    )


def _truncate(scores: Tensor, temperatures: Tensor, limits: Tensor) -> Tensor:
    """scores: [rows, vocabulary]; limits: [rows, top_k | top_p | min_p]. The best token always survives."""
    top_k, top_p, min_p = limits[:, :, None].unbind(1)
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    rank = torch.arange(scores.shape[1], device=scores.device)
    probabilities = (ranked / temperatures[:, None]).masked_fill(rank >= top_k, -torch.inf).softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    dropped = (rank >= top_k) | (mass_before >= top_p) | (probabilities < min_p * probabilities[:, :1])
    return scores.scatter(1, order, ranked.masked_fill(dropped & (rank > 0), -torch.inf))


def score_tokens(logits: Tensor, tokens: Tensor, top_count: int) -> Tensor:
    """[rows, the token's logprob | the best ones' logprobs | their ids], in float32, which holds any id."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(top_count, logits.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None].long()), top.values, top.indices.float()], dim=1)


def _read_score(score: list[float], count: int) -> Logprobs:
    ids = score[1 + len(score) // 2 :][:count]
    return Logprobs(score[0], list(zip(map(int, ids), score[1:], strict=False)))
