"""Structured output, tool calls, text and usage across the handoff and a lost decode replica, on real engines."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

import jsonschema
import pytest

from crossfeed.cluster.router.frontend.async_llm import AsyncLLM
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.frontend.output_processor import join_chunks
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.protocol.request import TokenOutput
from crossfeed.proto import inference_pb2 as pb
from tests.support.families import END_ID, write_family
from tests.support.tiny import write_checkpoint
from tests.workers.rig import PAGE_SIZE, Side, empty_rig, settings_for

WORDS = ["हि", "தமி", "北京", "🙂"]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": WORDS}, "b": {"type": "string", "minLength": 2, "maxLength": 3}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
SAMPLING = {"seed": 7, "n": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
QUESTION = [{"role": "user", "content": "Which?"}]
TOOL = {"name": "f", "parameters": json.dumps({"properties": {"a": {"enum": WORDS}}, "required": ["a"]})}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights, with a token for each byte."""
    folder = write_checkpoint(
        "granite", tmp_path_factory.mktemp("model"), vocab_size=288, eos_token_id=END_ID
    )
    config = (folder / "config.json").read_text()
    served, _ = write_family(folder, "sarvam")
    (folder / "config.json").write_text(config)
    (folder / "chat_template.jinja").write_text(
        "{# <tool_call><arg_key></think> #}{{ tools[0].function.name if tools }}{{ messages[0].content }}"
    )
    return served


class Cluster:
    def __init__(self, rig, model):
        self.rig, self.model = rig, model
        self.llm = AsyncLLM(Deployments([RoutedDeployment(rig.dispatcher)]))
        update = rig.dispatcher.update

        def update_with_the_model(view):
            for named in view.models:
                named.names[:], named.eos_token_ids[:] = model.names, [END_ID]
                named.folder, named.vocab_size, named.max_context = str(model.folder), model.vocab_size, 128
            update(view)

        rig.dispatcher.update = update_with_the_model
        self.prefill, self.decode = self.start("prefill"), self.start("decode")

    def start(self, name):
        return self.rig.own(Side(name, self.rig, settings_for(self.model.folder)))

    async def show(self, *decodes):
        await self.rig.show(self.prefill, *decodes, remote_prefill="always")

    async def ask(self, request, received=None):
        parent, received = ParentRequest("id"), [] if received is None else received
        async for chunk in self.llm.generate(parent, [request]):
            received.append(chunk)
        return [join_chunks([c for c in received if c.index == index]) for index in range(parent.n)]

    async def ask_and_lose_decode(self, request, position):
        """The request goes to a new replica, which is lost once some choice has that many tokens."""
        victim, passed, received = self.start(f"decode-{position}"), Counter(), []
        distribute = victim._server._batcher._send

        def distribute_until_then(news):
            events = []
            for event in news.events:
                if max(passed.values(), default=0) + 1 >= position and isinstance(event, TokenOutput):
                    passed["withheld"] = position
                if "withheld" not in passed:
                    passed[event.request_id] += isinstance(event, TokenOutput)
                    events.append(event)
            distribute(news._replace(events=events))

        victim._server._batcher._send = distribute_until_then
        await self.show(victim)
        answer = asyncio.create_task(self.ask(request, received))

        def has_arrived():
            counts = Counter(chunk.index for chunk in received for _ in chunk.token_ids)
            return "withheld" in passed and max(counts.values(), default=0) >= position

        await self.rig.until(lambda: has_arrived() or answer.done())
        await self.show(victim, self.decode)
        await asyncio.to_thread(victim.stop)
        self.rig.started.remove(victim)
        choices = await answer
        await self.show(self.decode)
        assert any(choice.summary.route.failovers for choice in choices)
        return choices


@asynccontextmanager
async def running(model):
    async with empty_rig() as rig:
        cluster = Cluster(rig, model)
        await cluster.show(cluster.decode)
        try:
            yield cluster
        finally:
            await cluster.llm.close()


def given(choices):
    return [
        (c.token_ids, c.text, [(call.name, call.arguments) for call in c.calls], c.summary.finish_reason)
        for c in choices
    ]


def test_losing_decode_at_any_token_changes_no_structured_answer(model):
    request = pb.ChatRequest(
        messages=QUESTION, sampling=SAMPLING, constraint={"json_schema": json.dumps(SCHEMA)}
    )

    async def scenario():
        async with running(model) as cluster:
            undisturbed = await cluster.ask(request)
            assert undisturbed[0].text != undisturbed[1].text
            for choice in undisturbed:
                jsonschema.validate(json.loads(choice.text), SCHEMA)
                assert choice.summary.route.decode_replica
            for position in range(1, max(len(choice.token_ids) for choice in undisturbed)):
                assert given(await cluster.ask_and_lose_decode(request, position)) == given(undisturbed), (
                    position
                )

    asyncio.run(scenario())


def test_required_calls_and_every_script_cross_the_handoff_and_a_failover(model):
    async def scenario():
        async with running(model) as cluster:
            for word in WORDS:  # prefill gives a character's first byte, and decode the rest
                request = pb.GenerateRequest(text="Say", constraint={"choice": {"texts": [word]}})
                assert (await cluster.ask(request))[0].text == word
            assert (await cluster.ask_and_lose_decode(request, 2))[0].text == "🙂"

            request = pb.ChatRequest(messages=QUESTION, sampling=SAMPLING, tools=[TOOL], tool_name="f")
            undisturbed = await cluster.ask(request)
            for choice in undisturbed:
                assert json.loads(choice.calls[0].arguments)["a"] in WORDS
                assert choice.summary.finish_reason == pb.FINISH_REASON_TOOL_CALLS
            for position in (1, 5, 10):
                assert given(await cluster.ask_and_lose_decode(request, position)) == given(undisturbed)

            request.sampling.max_tokens = 1
            assert [choice.token_ids for choice in await cluster.ask(request)] == [
                undisturbed[0].token_ids[:1]
            ] * 2

    asyncio.run(scenario())


def test_the_reasoning_budget_and_token_filters_cross_the_handoff_and_a_failover(model):
    think, end_think, a, b = (
        Tokenizer(model.folder).encode(text)[0] for text in ("<think>", "</think>", "a", "b")
    )
    sampling = {"temperature": 0, "min_tokens": 12, "bad_words": ["aaa"]}
    sampling["logit_bias"] = {END_ID: 100, think: 80, a: 60, b: 40}
    sampling["bad_words"] += ["</think><think>", "a<think>", "b<think>"]
    request = pb.ChatRequest(messages=QUESTION, sampling=sampling, thinking_token_budget=5)

    async def scenario():
        async with running(model) as cluster:
            (undisturbed,) = await cluster.ask(request)
            assert undisturbed.token_ids == [think, a, a, b, a, a, end_think, a, a, b, a, a, END_ID]
            assert (undisturbed.reasoning, undisturbed.text) == ("aabaa", "aabaa")
            for position in (1, 3, 6, 9):
                assert given(await cluster.ask_and_lose_decode(request, position)) == given([undisturbed])

    asyncio.run(scenario())


def test_cached_tokens_are_true_cold_warm_salted_and_after_a_failover(model):
    def request(salt):
        sampling = {"max_tokens": 20, "ignore_eos": True}
        return pb.GenerateRequest(
            tokens={"ids": range(3 * PAGE_SIZE + 2)}, sampling=sampling, cache_salt=salt
        )

    async def scenario():
        async with running(model) as cluster:
            answers = [await cluster.ask(request(salt)) for salt in ("", "", "tenant", "tenant")]
            answers += [
                await cluster.ask_and_lose_decode(request(salt), 17 + len(salt)) for salt in ("", "b")
            ]
            assert answers[0][0].summary.route.kv_transfer_bytes
            cached = [choice.summary.usage.cached_tokens for (choice,) in answers]
            assert cached == [0, 3 * PAGE_SIZE, 0, 3 * PAGE_SIZE, 3 * PAGE_SIZE, 0]

    asyncio.run(scenario())
