"""Samples tokens from logits, on the device."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossfeed.core.protocol.request import Logprobs
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.sequence import REJECTED, ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.workers.native.runner.copies import Copier, Download
from crossfeed.workers.native.runner.inputs import LastTokens
from crossfeed.workers.native.runner.rejection_sampler import RejectionSampler

_SUPPRESSED = -1e30  # finite, so that a stop token is still sampled if a grammar allows nothing else


class GrammarMasks(NamedTuple):
    rows: list[int]
    allowed: NDArray[np.uint8]  # [len(rows), a bit for each token, the lowest first]
    disallowed: Collection[int] = ()  # rows of drafts that have no mask, and so must be rejected


class NotFiniteError(FloatingPointError):
    def __init__(self, finite: list[int]) -> None:
        super().__init__(
            f"{finite.count(0)} of a step's {len(finite)} rows of logits are not finite: "
            "the weights, the KV cache or the device are at fault"
        )
        self._finite = finite

    def request_ids(self, batch: ScheduledBatch) -> set[int]:
        rows = [seq for seq in batch.decodes for _ in range(seq.length)] + batch.chunks
        return {seq.sequence.request.id for seq, finite in zip(rows, self._finite, strict=True) if not finite}


class Sampled(NamedTuple):
    """A step's tokens, on their way to the host."""

    download: Download
    top_counts: dict[int, int]  # by row, for the rows that want logprobs
    prompt_logprobs: Download | None = None  # of the sequences in `scored`
    scored: Iterable[ScheduledSeq] = ()
    # A draft model's, by slot. Until they have arrived, it may still be writing to the step's pages.
    drafts: Download | None = None

    def wait(self) -> tuple[list[int], dict[int, Logprobs], list[bytes]]:
        """Waits for the tokens, logprobs and prompt logprobs that `Scheduler.commit` takes."""
        (token_ids, finite), *packed_rows = self.download.wait()
        if self.drafts:
            self.drafts.wait()
        if not all(finite):
            raise NotFiniteError(finite)
        logprobs = {
            row: Logprobs.unpack(packed_row, count)
            for (row, count), packed_row in zip(self.top_counts.items(), *packed_rows, strict=True)
        }
        return token_ids, logprobs, self._packed_prompt_logprobs()

    def _packed_prompt_logprobs(self) -> list[bytes]:
        if self.prompt_logprobs is None:
            return []
        table = self.prompt_logprobs.tensors()[0].numpy()  # [scored rows, chosen | top logprobs | top ids]
        widest = table.shape[1] // 2
        rows: list[bytes] = []
        for seq in self.scored:
            count = min(seq.sequence.request.sampling.prompt_logprobs or 0, widest)
            columns = np.r_[: 1 + count, 1 + widest : 1 + widest + count]
            rows += map(np.ndarray.tobytes, table[len(rows) : len(rows) + len(seq.predicted), columns])
        return rows


class Sampler:
    """Applies logit bias, penalties, min_tokens, grammar, temperature, top-k, top-p and min-p, in that order.

    Each runs only on the rows that ask for it.
    """

    def __init__(self, slots: int, vocab_size: int, copier: Copier) -> None:
        self._copier = copier
        # [slots, vocabulary]. They are on the device because the host learns each token a step late.
        self._bias = torch.empty(slots, vocab_size, device=copier.device)
        self._in_prompt = torch.empty_like(self._bias, dtype=torch.bool)
        self._output_counts = torch.empty_like(self._bias, dtype=torch.int32)

    def sample(
        self,
        logits: Tensor,
        rows: list[ScheduledSeq],
        last_tokens: LastTokens,
        masks: GrammarMasks | None = None,
        verifier: RejectionSampler | None = None,
    ) -> Sampled:
        """Samples a step, and updates `last_tokens`. logits: [len(rows), vocabulary], and a row more per draft."""
        upload = self._copier.upload
        if verifier:
            rows = verifier.rows
        params = [seq.sequence.request.sampling for seq in rows]
        slots, positions, temperatures, seeds, limits = self._upload_rows(rows, params, logits.shape[1])
        if verifier:
            positions[: len(verifier.positions)] = verifier.positions + 1

        adjusted = [row for row, p in enumerate(params) if p.logit_bias or p.penalises]
        stops = _early_stops(rows)
        scores = logits.to(torch.float32, copy=True) if adjusted or masks or stops else logits
        if adjusted:
            adjusted_rows = upload(adjusted)
            seqs = [rows[row] for row in adjusted]
            counts = self._count_outputs(slots[adjusted_rows], seqs)
            if verifier:
                verifier.count_drafts(counts, adjusted)
            scores[adjusted_rows] = self._penalise(scores[adjusted_rows], slots[adjusted_rows], counts, seqs)
        if stops:
            at, stop_tokens, first_allowed = upload(stops).unbind(1)
            too_early = positions[at] < first_allowed
            scores[at, stop_tokens] = scores[at, stop_tokens].masked_fill(too_early, _SUPPRESSED)
        if masks:
            at = upload(masks.rows)
            bits = upload(masks.allowed, np.uint8)[:, :, None] & upload(1 << np.arange(8), np.uint8)
            scores[at] = scores[at].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

        drawn = sample_tokens(scores, temperatures, seeds, positions, limits)
        tokens = drawn[0]
        if verifier:
            drawn = verifier.verify(drawn, last_tokens)
        else:
            last_tokens.tokens.scatter_(0, slots, tokens)
        if adjusted:
            kept = upload([seq.samples for seq in seqs])
            if verifier:
                kept = kept * (drawn[0][adjusted_rows] != REJECTED)
            # Flat, since a sequence's rows may all add to one count.
            places = slots[adjusted_rows].long() * logits.shape[1] + tokens[adjusted_rows]
            self._output_counts.view(-1).scatter_add_(0, places, kept)

        top_counts = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        if not top_counts:
            return Sampled(self._copier.download(drawn), {})
        at = upload(list(top_counts))
        logprobs = compute_logprobs(logits[at], tokens[at], max(top_counts.values()))
        return Sampled(self._copier.download(drawn, logprobs), top_counts)

    def skip(self) -> Sampled:
        """An empty result, for a step in which this rank had no tokens and only ran its experts."""
        return Sampled(self._copier.download(torch.empty(2, 0)), {})

    def _upload_rows(
        self, rows: list[ScheduledSeq], params: list[SamplingParams], vocab_size: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Slots, and what `sample_tokens` takes. They share one copy, since a small step is bound by the host."""
        truncates = any(p.truncates for p in params)
        table = np.empty((8 if truncates else 5, len(rows)), np.int32)
        table[:2].reshape(-1).view(np.int64)[:] = [p.seed for p in params]
        table[2] = [seq.sequence.slot for seq in rows]
        table[3] = [seq.position + seq.length for seq in rows]
        floats = table[4:].view(np.float32)
        floats[0] = [0 if p.greedy else p.temperature for p in params]
        if truncates:
            floats[1:].T[:] = [_truncation(p, vocab_size) for p in params]
        on_device = self._copier.upload(table)
        limits = on_device[5:].view(torch.float32) if truncates else None
        seeds = on_device[:2].view(-1).view(torch.int64)
        return on_device[2], on_device[3], on_device[4].view(torch.float32), seeds, limits

    def _count_outputs(self, slots: Tensor, rows: list[ScheduledSeq]) -> Tensor:
        """[rows, vocabulary]: a copy of how often each token is in the output so far."""
        for sequence in {seq.sequence for seq in rows if seq.position == seq.sequence.start}:
            self._rebuild_history(sequence)
        return self._output_counts[slots]

    def _penalise(self, scores: Tensor, slots: Tensor, counts: Tensor, rows: list[ScheduledSeq]) -> Tensor:
        params = [seq.sequence.request.sampling for seq in rows]
        penalties = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params]
        repetition, presence, frequency = self._copier.upload(penalties, np.float32)[:, :, None].unbind(1)

        scores = scores + self._bias[slots]
        penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(self._in_prompt[slots] | (counts > 0), penalised, scores)
        return scores - presence * (counts > 0) - frequency * counts

    def _rebuild_history(self, sequence: Sequence) -> None:
        """Rebuilds a slot's penalty state from its tokens, so that handoff, preemption and failover change nothing."""
        upload, slot, vocab_size = self._copier.upload, sequence.slot, self._bias.shape[1]
        prompt, output = np.split(np.array(sequence.tokens), [sequence.request.prompt_length])
        bias = np.zeros(vocab_size, dtype=np.float32)
        for token, amount in sequence.request.sampling.logit_bias.items():
            bias[token] = amount
        self._bias[slot] = upload(bias, np.float32)
        self._in_prompt[slot] = upload(np.bincount(prompt, minlength=vocab_size), np.bool_)
        self._output_counts[slot] = upload(np.bincount(output, minlength=vocab_size))


def _early_stops(rows: list[ScheduledSeq]) -> list[tuple[int, int, int]]:
    """The row, token and first allowed position of each stop token that `min_tokens` may still suppress."""
    return [
        (row, token, first_allowed)
        for row, seq in enumerate(rows)
        if (request := seq.sequence.request).sampling.min_tokens
        and len(seq.sequence.tokens) < (first_allowed := request.prompt_length + request.sampling.min_tokens)
        for token in request.sampling.stop_token_ids
    ]


def _truncation(params: SamplingParams, vocab_size: int) -> tuple[float, float, float]:
    # Rounding can take a cumulative sum to 1 early, so a top_p of 1 must be out of reach.
    return (
        params.top_k if params.top_k > 0 else vocab_size,
        params.top_p if params.top_p < 1 else 2,
        params.min_p,
    )


def compute_logprobs(logits: Tensor, tokens: Tensor, top_count: int) -> Tensor:
    """[rows, the token's logprob | the best ones' logprobs | their ids], in float32, which holds any id."""
    logprobs = ops.log_softmax(logits.float())
    best, best_ids = ops.topk(logprobs, min(top_count, logits.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None].long()), best, best_ids.float()], dim=1)
