"""Made-up steps that meet every kernel, and the peak of working memory, before a request does."""

from collections.abc import Iterator

from crossfeed.core.request import Request
from crossfeed.core.sampling import SamplingParams
from crossfeed.core.sequence import Plan, Sequence, Work
from crossfeed.core.step_shape import StepShape
from crossfeed.workers.native.runner import Runner

_PLAIN = SamplingParams(max_tokens=1, temperature=0)
_EVERY_OPTION = SamplingParams(max_tokens=1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=5)


def warm_up(runner: Runner, ranks: int) -> None:
    """Every rank of a group must call this together. Only the padding slot is used."""
    for plan in _plans(runner):
        runner.launch(plan, StepShape((plan.tokens,) * ranks, None)).wait()


def _plans(runner: Runner) -> Iterator[Plan]:
    limits = runner.limits
    yield _plan(runner, limits.max_running, 0, _EVERY_OPTION)
    for decodes in _doublings(limits.max_running):
        yield _plan(runner, decodes, 0, _PLAIN)
        yield _plan(runner, decodes, 2, _PLAIN)
    for tokens in _doublings(limits.max_step_tokens):
        yield _plan(runner, 0, tokens, _PLAIN)
        yield _plan(runner, 1, tokens - 1, _PLAIN)


def _doublings(limit: int) -> list[int]:
    """Kernels choose their tiles by powers of two."""
    return [limit, *(2**power for power in range((limit - 1).bit_length()))]


def _plan(runner: Runner, decodes: int, chunked_tokens: int, sampling: SamplingParams) -> Plan:
    def work(length: int) -> Work:
        tokens = [index % runner.model.vocab_size for index in range(length)]
        return Work(Sequence(Request(0, tokens, length, sampling)), 0, length, samples=True)

    longest = runner.limits.max_context
    chunks = [work(min(longest, chunked_tokens - done)) for done in range(0, chunked_tokens, longest)]
    return Plan([work(1) for _ in range(decodes)], chunks, decodes + chunked_tokens)
