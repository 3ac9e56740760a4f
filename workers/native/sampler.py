"""From logits to tokens, without leaving the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossfeed.core.request import Logprobs
from crossfeed.core.sampling import SamplingParams
from crossfeed.core.sequence import Sequence, Work
from crossfeed.models.kernels.sampling import draw_tokens
from crossfeed.workers.native.copies import Copier, Download


class Sampled(NamedTuple):
    """A step's tokens, on their way to the host."""

    download: Download
    top_counts: dict[int, int]  # by row, for the rows that want logprobs

    def wait(self) -> tuple[list[int], dict[int, Logprobs]]:
        token_ids, *columns = self.download.wait()
        logprobs = {
            row: Logprobs(chosen, list(zip(top_ids[:count], top_logprobs, strict=False)))
            for (row, count), chosen, top_logprobs, top_ids in zip(
                self.top_counts.items(), *columns, strict=True
            )
        }
        return token_ids, logprobs


class Sampler:
    """Applies bias, penalties, temperature, top-k, top-p and min-p, in that order. Only rows that ask pay."""

    def __init__(self, slots: int, vocab_size: int, copier: Copier) -> None:
        self._copier = copier
        # [slots, vocabulary]. They are on the device because the host learns each token a step late.
        self._bias = torch.empty(slots, vocab_size, device=copier.device)
        self._in_prompt = torch.empty_like(self._bias, dtype=torch.bool)
        self._answer_counts = torch.empty_like(self._bias, dtype=torch.int32)

    def sample(self, logits: Tensor, rows: list[Work], last_tokens: Tensor) -> Sampled:
        """logits: [len(rows), vocabulary]. Each token is also left in `last_tokens`, at its slot."""
        upload = self._copier.upload
        params = [work.sequence.request.sampling for work in rows]
        slots, positions = upload([[w.sequence.slot for w in rows], [w.position + w.length for w in rows]])
        temperatures = upload([0 if p.greedy else p.temperature for p in params], np.float32)
        seeds = upload([p.seed for p in params], np.int64)

        adjusted = [row for row, p in enumerate(params) if p.logit_bias or p.penalises]
        truncated = [row for row, p in enumerate(params) if p.truncates]
        scores = logits.to(torch.float32, copy=True) if adjusted or truncated else logits
        if adjusted:
            adjusted_rows = upload(adjusted)
            scores[adjusted_rows] = self._adjust(
                scores[adjusted_rows], slots[adjusted_rows], [rows[r] for r in adjusted]
            )
        if truncated:
            at = upload(truncated)
            limits = upload([_truncation(params[row], logits.shape[1]) for row in truncated], np.float32)
            scores[at] = _truncate(scores[at], temperatures[at], limits)

        tokens = draw_tokens(scores, temperatures, seeds, positions)
        last_tokens[slots] = tokens
        if adjusted:
            kept = upload([rows[row].samples for row in adjusted])
            self._answer_counts[slots[adjusted_rows], tokens[adjusted_rows]] += kept

        top_counts = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        columns: tuple[Tensor, ...] = ()
        if top_counts:
            at = upload(list(top_counts))
            columns = _logprobs(logits[at], tokens[at], max(top_counts.values()))
        return Sampled(self._copier.download(tokens, *columns), top_counts)

    def skip(self) -> Sampled:
        """For a step in which this rank had no tokens, and only served its experts."""
        return Sampled(self._copier.download(torch.empty(0)), {})

    def _adjust(self, scores: Tensor, slots: Tensor, rows: list[Work]) -> Tensor:
        for work in rows:
            if work.position == work.sequence.start:
                self._rebuild_history(work.sequence)
        params = [work.sequence.request.sampling for work in rows]
        penalties = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params]
        repetition, presence, frequency = self._copier.upload(penalties, np.float32)[:, :, None].unbind(1)

        counts = self._answer_counts[slots]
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


def _logprobs(logits: Tensor, tokens: Tensor, top_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen tokens' [rows], then the best ones' logprobs and ids, each [rows, top_count]."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(top_count, logits.shape[1]))
    return logprobs.gather(1, tokens[:, None].long())[:, 0], top.values, top.indices
