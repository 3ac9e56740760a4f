"""The request path that gRPC and HTTP share: prompts go in, and one async iterator of output chunks comes out."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.frontend.answer_size import AnswerSize
from crossfeed.cluster.router.frontend.backend import Backend
from crossfeed.cluster.router.frontend.deployments import Deployments
from crossfeed.cluster.router.frontend.error_param import naming_param
from crossfeed.cluster.router.frontend.input_processor import InputProcessor, PromptInput, input_bytes
from crossfeed.cluster.router.frontend.output_processor import OutputChunk, OutputProcessor, join_chunks
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.router.policy.rate_limiter import RateLimitError, TenantUsage
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest, TokenDelta
from crossfeed.core.errors import ErrorCode, ModelReplaced, RequestError
from crossfeed.proto import inference_pb2 as pb

_REQUEST_BYTES_PER_TOKEN = 64  # more than any honest encoding of a prompt reserves
_HUGE_BYTES = 2**23  # even measuring such a request would stall the loop
_JOINED_CHUNKS = 64  # a chunk takes ten times the memory of its token
_BYTES_PER_TOKEN = 8  # as `run_in_thread_if_large` counts work


class AsyncLLM:
    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments
        self._input_processors: dict[tuple[str, Path], InputProcessor] = {}  # several during a rollout
        self._loading = asyncio.Lock()
        self._usage: dict[str, TenantUsage] = defaultdict(TenantUsage)  # by tenant

    def generate(
        self, parent: ParentRequest, inputs: Sequence[PromptInput]
    ) -> AsyncGenerator[OutputChunk, None]:
        """Yields the chunks of every choice, or raises RequestError. Closing it aborts the work, so use `aclosing`.

        If the model is replaced before any choice has a token, the call starts again on the model served now.
        """
        return self._generate(parent, inputs, streamed=True)

    async def collect(self, parent: ParentRequest, inputs: Sequence[PromptInput]) -> list[OutputChunk]:
        """Returns each choice as one chunk, in the order of their indexes."""
        joined, latest = defaultdict(list), defaultdict(list)
        async with aclosing(self._generate(parent, inputs, streamed=False)) as chunks:
            async for chunk in chunks:
                latest[chunk.index].append(chunk)
                if chunk.summary is not None or len(latest[chunk.index]) == _JOINED_CHUNKS:
                    joined[chunk.index].append(join_chunks(latest.pop(chunk.index)))
        return await run_in_thread_if_large(
            _JOINED_CHUNKS * sum(len(parts) - 1 for parts in joined.values()),
            lambda: [join_chunks(joined[index]) for index in sorted(joined)],
        )

    def choose_model(self, parent: ParentRequest, name: str) -> ServedModel:
        """Chooses the model of a call that only tokenizes, once. Raises RequestError."""
        if parent.model is None:
            with naming_param(pb.GenerateRequest()):
                deployment = self._deployments.serving(name)
                parent.metrics = deployment.metrics
                parent.model = deployment.backend.choose_model(name)
        return parent.model

    async def tokenize(self, parent: ParentRequest, prompt: PromptInput) -> Sequence[int]:
        model = self.choose_model(parent, prompt.model)
        with naming_param(prompt):
            processor = await self.input_processor(model)
            return await run_in_thread_if_large(
                prompt.ByteSize(),
                lambda: processor.tokenize(prompt, model, time.time(), may_overflow=True)[0],
            )

    async def input_processor(self, model: ServedModel) -> InputProcessor:
        """Loads it at first use. Raises SetupError."""
        key, loaded = (model.id, model.folder), self._input_processors
        if key not in loaded:
            async with self._loading:
                if key not in loaded:
                    # The newest stay, since a model is loaded before it is served.
                    served = {(each.id, each.folder) for each in self._deployments.models}
                    for retired in set(list(loaded)[: -len(self._deployments)]) - served:
                        await loaded.pop(retired).grammar_checker.close()
                    loaded[key] = await asyncio.to_thread(InputProcessor, model)
        return loaded[key]

    async def close(self) -> None:
        for processor in list(self._input_processors.values()):
            await processor.grammar_checker.close()

    async def _generate(
        self, parent: ParentRequest, inputs: Sequence[PromptInput], streamed: bool
    ) -> AsyncGenerator[OutputChunk, None]:
        replaced = None
        with self._within_limits(parent):
            while True:
                with naming_param(inputs[0]):
                    backend = await self._admit(parent, inputs)
                if parent.origin.model_id == replaced:  # no other model has the name that was asked for
                    raise ModelReplaced
                if replaced is None:
                    self._charge_prompts(parent)
                size = AnswerSize(parent, streamed, inputs[0].sampling.ignore_eos)
                try:
                    async with aclosing(self._run(backend, parent, None if streamed else size)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    return
                except ModelReplaced:
                    replaced = parent.origin.model_id

    @contextmanager
    def _within_limits(self, parent: ParentRequest) -> Iterator[None]:
        """Counts a call against its tenant's limits, or raises RateLimitError before it is tokenized."""
        name = parent.caller.tenant.name
        usage = self._usage[name]
        try:
            usage.check(name, parent.caller.limits, time.monotonic())
            usage.requests.used += 1
            usage.concurrency += 1
            try:
                yield
            finally:
                usage.concurrency -= 1
        except RateLimitError as refusal:
            metrics.RATE_LIMITED.labels(name, refusal.limit).inc()
            parent.metrics.requests.labels("invalid").inc()  # not an overload, which more groups would cure
            parent.is_counted = True
            raise

    def _charge_prompts(self, parent: ParentRequest) -> None:
        """Checks the token limit again, since other calls may have used it while this call was tokenized."""
        name, limits, now = parent.caller.tenant.name, parent.caller.limits, time.monotonic()
        if limits.tokens_per_minute:
            usage = self._usage[name]
            usage.check_tokens(name, limits, now)
            tokens = sum(len(child.prompt) for child in parent.children[:: parent.n])
            usage.add_tokens(tokens + sum(child.num_resumed for child in parent.children), limits, now)

    async def _admit(self, parent: ParentRequest, inputs: Sequence[PromptInput]) -> Backend:
        deployment = self._deployments.serving(inputs[0].model)
        parent.metrics = deployment.metrics
        model_id = parent.resume.origin.model_id if parent.resume else ""
        model = parent.model = deployment.backend.choose_model(inputs[0].model, model_id)
        processor = await self.input_processor(model)
        reserved = parent.request_bytes.size
        size = reserved if reserved > _HUGE_BYTES else input_bytes(inputs, parent.resume)
        await run_in_thread_if_large(size, lambda: processor.process(parent, inputs, model))
        if grammar := parent.children[0].sampling.grammar:
            await processor.grammar_checker.check(grammar)
        # From here the queue and the KV cache bound the prompts, so only the rest of the request stays reserved.
        tokens = sum(len(child.prompt) + child.num_resumed for child in parent.children[:: parent.n])
        parent.request_bytes.resize(max(parent.request_bytes.size - _REQUEST_BYTES_PER_TOKEN * tokens, 0))
        parent.admitted_at = time.monotonic()
        return deployment.backend

    async def _run(
        self, backend: Backend, parent: ParentRequest, kept: AnswerSize | None
    ) -> AsyncGenerator[OutputChunk, None]:
        unfinished = await _output_processors(parent)
        requests = [processor.request for processor in unfinished.values()]
        held: dict[int, list[TokenDelta]] = {
            first: [] for first in range(0, len(parent.children), parent.n) if not parent.resume
        }
        outcome, opened = "cancelled", False
        usage, limits = self._usage[parent.caller.tenant.name], parent.caller.limits
        try:
            with backend.open(requests) as deltas:
                opened = True
                parent.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
                async for arrived in deltas:
                    for delta in _first_choice_first(arrived, held, parent.n) if held else (arrived,):
                        if (processor := unfinished.get(delta.child_index)) is None:
                            continue  # a stop string in an earlier held delta has ended it
                        chunk = _process(parent, processor, delta)
                        if limits.tokens_per_minute:
                            usage.add_tokens(len(chunk.token_ids), limits, time.monotonic())
                        if kept:
                            kept.add(chunk)
                        if processor.finish_reason:
                            # Before the yield, so that a stop string frees the replica however slow the client is.
                            backend.abort(processor.request)
                            chunk.summary = _finish(parent, unfinished.pop(delta.child_index))
                        yield chunk
            if unfinished:
                raise RequestError("the output ended without a finish reason", ErrorCode.INTERNAL)
        except ModelReplaced:
            unfinished.clear()  # they start again, so they have not ended
            raise
        except Exception as error:
            outcome = "invalid" if isinstance(error, RequestError) and error.is_client_error else "error"
            raise
        finally:
            parent.is_counted = bool(unfinished or parent.summaries)
            for processor in unfinished.values():
                parent.metrics.requests.labels(outcome).inc()
                if opened:
                    _summarize(parent, processor)


async def _output_processors(parent: ParentRequest) -> dict[int, OutputProcessor]:
    """Makes one for each unfinished choice, by index."""
    progress = parent.resume.choices if parent.resume else ()

    def make() -> dict[int, OutputProcessor]:
        processors = {child.index: OutputProcessor(parent, child) for child in parent.children}
        for index, choice in enumerate(progress):
            if choice.finished:
                del processors[index]
            else:
                processors[index].replay(choice)
        return processors

    return await run_in_thread_if_large(_BYTES_PER_TOKEN * sum(len(c.token_ids) for c in progress), make)


def _first_choice_first(delta: TokenDelta, held: dict[int, list[TokenDelta]], n: int) -> list[TokenDelta]:
    """Holds back a prompt's other choices until its first has a delta, whose chunk has what they all share.

    `held` is by the index of each first choice that has had no delta yet.
    """
    if delta.child_index in held:
        return [delta, *held.pop(delta.child_index)]
    if (first := delta.child_index - delta.child_index % n) in held:
        held[first].append(delta)
        return []
    return [delta]


def _process(parent: ParentRequest, processor: OutputProcessor, delta: TokenDelta) -> OutputChunk:
    request = processor.request
    is_first = processor.num_tokens == request.num_resumed
    chunk = processor.process(delta)
    parent.metrics.generated_tokens.inc(len(chunk.token_ids))
    if is_first and request.first_token_at is not None:
        parent.metrics.time_to_first_token.observe(request.first_token_at - parent.arrived_at)
        parent.metrics.cached_tokens.inc(request.cached_tokens or 0)
    if is_first and not (request.index % parent.n or parent.resume):
        chunk.prompt_logprobs = request.prompt_logprobs
    return chunk


def _finish(parent: ParentRequest, processor: OutputProcessor) -> pb.Summary:
    summary = _summarize(parent, processor)
    parent.metrics.requests.labels(
        "length" if summary.finish_reason == pb.FINISH_REASON_LENGTH else "stop"
    ).inc()
    parent.metrics.request_duration.observe(summary.total_seconds)
    return summary


def _summarize(parent: ParentRequest, processor: OutputProcessor) -> pb.Summary:
    """Adds a choice's summary to the parent's, for the log, even if the choice is unfinished."""
    request = processor.request
    summary = pb.Summary(
        request_id=parent.request_id,
        finish_reason=processor.finish_reason,
        usage=pb.Usage(
            prompt_tokens=len(request.prompt),
            completion_tokens=processor.num_tokens,
            cached_tokens=parent.cached_tokens(request.index),
            reasoning_tokens=processor.num_reasoning_tokens,
        ),
        route=request.route,
        seed=request.sampling.seed,
        first_token_seconds=(request.first_token_at or parent.arrived_at) - parent.arrived_at,
        total_seconds=time.monotonic() - parent.arrived_at,
        stop_string=processor.stop_string,
        system_fingerprint=parent.system_fingerprint,
    )
    parent.summaries.append(summary)
    _count_usage(parent, request, summary.usage)
    return summary


def _count_usage(parent: ParentRequest, request: ChildRequest, usage: pb.Usage) -> None:
    """Counts what a choice cost its tenant. A prompt counts once for all its choices, and only if it was computed."""
    assert parent.model
    tokens = {"completion": usage.completion_tokens - request.num_resumed}
    prompt = request.index // parent.n
    if request.first_token_at is not None and prompt not in parent.counted_prompts:
        parent.counted_prompts.add(prompt)
        tokens["prompt"], tokens["cached"] = parent.prompt_usage(prompt)
    for kind, count in tokens.items():
        metrics.TENANT_TOKENS.labels(parent.caller.tenant.name or "default", parent.model.names[0], kind).inc(
            count
        )
