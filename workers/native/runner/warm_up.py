"""Dummy runs that compile every kernel, and reach the peak of activation memory, before a request does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.core.scheduler.speculation import DraftTokens
from crossfeed.core.scheduler.step_shape import shape_step
from crossfeed.workers.native.runner.model_runner import ModelRunner

_PLAIN = SamplingParams(max_tokens=1, temperature=0)
_TOP_P = SamplingParams(max_tokens=1, top_p=0.9)  # without penalties, the logits stay in the model's dtype
_EVERY_OPTION = SamplingParams(max_tokens=1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=5)
_LONG_CONTEXT = 2**14  # after which a chunk takes other attention kernels than at the start


def warm_up(runner: ModelRunner, ranks: int, barrier: Callable[[], None] = lambda: None) -> None:
    """Runs the dummy batches, on every rank of a group together. Only the padding slot is used.

    A `barrier` precedes each step, so that a rank that loads or compiles slowly is not awaited in an all-to-all.
    """
    for batch in _plans(runner):
        if runner.model.drafter:
            _ask_for_drafts(batch, runner)
        barrier()
        shape = shape_step([batch.dp_metadata] * ranks, ())
        assert shape is not None
        runner.dummy_run(batch, shape)


def precompile_kernels(runner: ModelRunner, ranks: int, barrier: Callable[[], None] = lambda: None) -> None:
    """A warm-up in which no kernel runs, so that they compile in parallel. `warm_up` must follow."""
    # Imported here, since a CPU's torch comes without Triton.
    from crossfeed.models.kernels.triton.precompile import compiling_only

    with compiling_only(), ExitStack() as layers:
        for layer in runner.model.expert_layers:
            layers.enter_context(layer.cut_off())
        warm_up(runner, ranks, barrier)


def _plans(runner: ModelRunner) -> Iterator[ScheduledBatch]:
    limits = runner.limits
    yield _batch(runner, limits.max_running, 0, _EVERY_OPTION)
    yield _batch(runner, 1, 0, _TOP_P)
    if limits.speculation.tokens:
        yield _verifying_batch(runner)
    for decodes in _doublings(limits.max_decode_tokens):
        yield _batch(runner, decodes, 0, _PLAIN)
        yield _batch(runner, decodes, 2, _PLAIN)
    for tokens in _doublings(limits.max_step_tokens):
        yield _batch(runner, 0, tokens, _PLAIN)
        yield _batch(runner, 1, tokens - 1, _PLAIN, _LONG_CONTEXT)
    # With two-batch overlap, each half must end at a long context too.
    yield _batch(runner, 0, limits.max_step_tokens, _PLAIN, _LONG_CONTEXT, pieces=2)


def _doublings(limit: int) -> list[int]:
    """The limit, and the powers of two below it, by which kernels choose their tiles."""
    return [limit, *(2**power for power in range((limit - 1).bit_length()))]


def _batch(
    runner: ModelRunner,
    decodes: int,
    chunked_tokens: int,
    sampling: SamplingParams,
    context: int = 0,
    pieces: int = 1,
) -> ScheduledBatch:
    """A dummy batch. A chunk that is shorter than `context` ends there, or at the longest context."""

    def scheduled(length: int, context: int = 0) -> ScheduledSeq:
        end = max(length, min(context, longest))
        tokens = [index % runner.model.vocab_size for index in range(end)]
        return ScheduledSeq(
            Sequence(EngineRequest(0, tokens, end, sampling)), end - length, length, samples=True
        )

    longest = runner.limits.max_context
    each = max(1, min(longest, -(-chunked_tokens // pieces)))
    chunks = [scheduled(min(each, chunked_tokens - done), context) for done in range(0, chunked_tokens, each)]
    return ScheduledBatch([scheduled(1) for _ in range(decodes)], chunks, decodes + chunked_tokens)


def _verifying_batch(runner: ModelRunner) -> ScheduledBatch:
    """A batch with as many drafts as a step may have. To the model they are decodes, whose other sizes are covered."""
    limits = runner.limits
    drafts = min(limits.speculation.tokens, limits.max_context - 1)
    batch = _batch(runner, limits.max_decode_tokens // (1 + drafts), 0, _EVERY_OPTION)
    for index, seq in enumerate(batch.decodes):
        seq.sequence.draft_tokens = DraftTokens(1, [0] * drafts)
        batch.decodes[index] = seq._replace(length=1 + drafts)
    batch.drafts = drafts * len(batch.decodes)
    batch.tokens += batch.drafts
    return batch


def _ask_for_drafts(batch: ScheduledBatch, runner: ModelRunner) -> None:
    """Asks the draft model for two drafts, since every later pass is like the second."""
    limits = runner.limits
    for sequence, position, length, _ in batch.work:
        if limits.speculation.block_size and not limits.fits_block(position + length, len(batch.drafting)):
            continue
        sequence.num_model_drafts = min(limits.speculation.tokens, 2 if length < limits.max_context else 1)
        batch.drafting.append(sequence)
    batch.draft_rows = limits.speculation.draft_rows(len(batch.drafting))
