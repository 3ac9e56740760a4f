"""Made-up steps that meet every kernel, and the peak of working memory, before a request does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.core.scheduler.speculation import DraftTokens
from crossfeed.core.scheduler.step_shape import shape_step
from crossfeed.workers.native.runner.model_runner import ModelRunner

_PLAIN = SamplingParams(max_tokens=1, temperature=0)
_EVERY_OPTION = SamplingParams(max_tokens=1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=5)
_LONG_CONTEXT = 2**14  # after which a chunk takes other attention kernels than at the start


def warm_up(stage: ModelRunner, ranks: int, meet: Callable[[], None] = lambda: None) -> None:
    """Every rank of a group must call this together. Only the padding slot is used.

    The ranks `meet` before each step, so that one that loads or compiles slowly is not awaited in an all-to-all.
    """
    for plan in _plans(stage):
        if stage.model.drafter:
            _ask_for_drafts(plan, stage)
        meet()
        shape = shape_step([plan.dp_metadata] * ranks, ())
        assert shape is not None
        stage.dummy_run(plan, shape)


def precompile_kernels(stage: ModelRunner, ranks: int, meet: Callable[[], None] = lambda: None) -> None:
    """A warm-up in which no kernel runs, so that they compile side by side. The real one must follow."""
    from crossfeed.models.kernels.triton.precompile import (
        compiling_only,  # a CPU's torch comes without Triton
    )

    with compiling_only(), ExitStack() as layers:
        for layer in stage.model.expert_layers:
            layers.enter_context(layer.cut_off())
        warm_up(stage, ranks, meet)


def _plans(stage: ModelRunner) -> Iterator[ScheduledBatch]:
    limits = stage.limits
    yield _plan(stage, limits.max_running, 0, _EVERY_OPTION)
    if limits.speculation.tokens:
        yield _verifying_plan(stage)
    for decodes in _doublings(limits.max_decode_tokens):
        yield _plan(stage, decodes, 0, _PLAIN)
        yield _plan(stage, decodes, 2, _PLAIN)
    for tokens in _doublings(limits.max_step_tokens):
        yield _plan(stage, 0, tokens, _PLAIN)
        yield _plan(stage, 1, tokens - 1, _PLAIN, _LONG_CONTEXT)
    # With two-batch overlap, each half must end at a long context too.
    yield _plan(stage, 0, limits.max_step_tokens, _PLAIN, _LONG_CONTEXT, pieces=2)


def _doublings(limit: int) -> list[int]:
    """Kernels choose their tiles by powers of two."""
    return [limit, *(2**power for power in range((limit - 1).bit_length()))]


def _plan(
    stage: ModelRunner,
    decodes: int,
    chunked_tokens: int,
    sampling: SamplingParams,
    context: int = 0,
    pieces: int = 1,
) -> ScheduledBatch:
    """A chunk that is shorter than `context` ends there, or at the longest context."""

    def work(length: int, context: int = 0) -> ScheduledSeq:
        end = max(length, min(context, longest))
        tokens = [index % stage.model.vocab_size for index in range(end)]
        return ScheduledSeq(
            Sequence(EngineRequest(0, tokens, end, sampling)), end - length, length, samples=True
        )

    longest = stage.limits.max_context
    each = max(1, min(longest, -(-chunked_tokens // pieces)))
    chunks = [work(min(each, chunked_tokens - done), context) for done in range(0, chunked_tokens, each)]
    return ScheduledBatch([work(1) for _ in range(decodes)], chunks, decodes + chunked_tokens)


def _verifying_plan(stage: ModelRunner) -> ScheduledBatch:
    """As many drafts as a step may have. To the model they are decodes, whose other sizes are met as such."""
    limits = stage.limits
    drafts = min(limits.speculation.tokens, limits.max_context - 1)
    plan = _plan(stage, limits.max_decode_tokens // (1 + drafts), 0, _EVERY_OPTION)
    for index, work in enumerate(plan.decodes):
        work.sequence.guesses = DraftTokens(1, [0] * drafts)
        plan.decodes[index] = work._replace(length=1 + drafts)
    plan.drafts = drafts * len(plan.decodes)
    plan.tokens += plan.drafts
    return plan


def _ask_for_drafts(plan: ScheduledBatch, stage: ModelRunner) -> None:
    """Two, since every further pass is like the second."""
    for sequence, _, length, _ in plan.work:
        sequence.drafted = min(stage.limits.speculation.tokens, 2 if length < stage.limits.max_context else 1)
        plan.drafting.append(sequence)
