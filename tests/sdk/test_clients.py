import asyncio
import dataclasses
import socket
import subprocess
import sys
import threading

import pytest

import crossfeed
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb
from tests.support.scripted import EOS, HANG, ids, reference_tokenizer, wait_for


@pytest.fixture(params=["Client", "AsyncClient"])
def call(request, front, backend):
    """Calls one method on a new client of either kind. A stream is read into a list."""

    def call_blocking(method, *args, address=front.address, model="", **options):
        with crossfeed.Client(address, model=model, retries=0) as client:
            result = getattr(client, method)(*args, **options)
            return list(result) if isinstance(result, crossfeed.Stream) else result

    def call_async(method, *args, address=front.address, model="", **options):
        async def use(client):
            async with client:
                result = getattr(client, method)(*args, **options)
                return (
                    [c async for c in result] if isinstance(result, crossfeed.AsyncStream) else await result
                )

        return asyncio.run(use(crossfeed.AsyncClient(address, model=model, retries=0)))

    return call_blocking if request.param == "Client" else call_async


@pytest.fixture
def closed_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_generate_gives_the_whole_answer(call):
    answer = call("generate", "Count:", seed=7, logprobs=1, temperature=None)
    assert (answer.text, answer.token_ids) == (" one two three", [*ids(" one two three"), EOS])
    one = crossfeed.Logprob(answer.token_ids[0], " one", -0.5)
    assert (len(answer.logprobs), answer.logprobs[0]) == (4, crossfeed.TokenLogprobs(one, [one]))
    summary = answer.summary
    assert (summary.finish_reason, summary.seed, summary.usage) == ("stop", 7, crossfeed.Usage(2, 4, 1))
    assert summary.route == crossfeed.Route("prefill-0/0", "decode-0/1", 2_500_000, 0.002)
    assert 0 < summary.first_token_seconds < summary.total_seconds
    with pytest.raises(dataclasses.FrozenInstanceError):
        answer.text = ""


def test_a_stream_of_token_ids_ends_with_the_summary(call, backend):
    chunks = call("stream", (5, 6), stop=" two", logit_bias={3: 1})
    assert [(chunk.text, chunk.summary is None) for chunk in chunks] == [(" one", True), ("", False)]
    assert (backend.opened[0][0], backend.opened[0][1].logit_bias) == ([5, 6], {3: 1})


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}}, "only text is served.*'image_url' part"),
        ({"type": "text", "text": "this"}, "one string, not a list of parts"),
    ],
)
def test_content_parts_are_refused(call, backend, part, expected):
    with pytest.raises(crossfeed.InvalidRequestError, match=expected):
        call("chat", [{"role": "user", "content": [{"type": "text", "text": "Describe"}, part]}])
    assert not backend.opened


def test_chat_goes_through_the_template(call, backend):
    messages = [{"role": "user", "content": "Hi"}]
    assert call("chat", messages, max_tokens=1).summary.finish_reason == "length"
    assert "".join(chunk.text for chunk in call("stream_chat", messages)) == " one two three"
    for prompt, _ in backend.opened:
        assert reference_tokenizer().decode(prompt).endswith("user\nHi\nassistant\n")


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (ErrorCode.INVALID_ARGUMENT, crossfeed.InvalidRequestError),
        (ErrorCode.RESOURCE_EXHAUSTED, crossfeed.ResourceExhaustedError),
        (ErrorCode.UNAVAILABLE, crossfeed.UnavailableError),
        (ErrorCode.INTERNAL, crossfeed.CrossfeedError),
    ],
)
def test_errors_are_typed(call, backend, code, error):
    backend.script = [[5], RequestError("the cause", code)]
    with pytest.raises(error, match="the cause") as caught:
        call("generate", "x")
    assert type(caught.value) is error


def test_mistakes_name_the_argument(call):
    with pytest.raises(crossfeed.NotFoundError):
        call("generate", "x", model="other")
    with pytest.raises(TypeError, match="max_token"):
        call("generate", "x", max_token=1)
    with pytest.raises(crossfeed.InvalidRequestError, match="max_tokens"):
        call("generate", "x", max_tokens=2**40)
    for prompt in ("\ud800", b"bytes", ["a", "b"]):
        with pytest.raises(crossfeed.InvalidRequestError, match="the prompt"):
            call("generate", prompt)


def test_a_timeout_cancels_the_work(call, backend):
    backend.script = [[5], HANG]
    with pytest.raises(crossfeed.DeadlineExceededError):
        call("generate", "x", timeout=0.1)
    wait_for(lambda: backend.active == 0)


def test_closing_or_dropping_a_stream_cancels_the_work(front, backend):
    backend.script = [[5], HANG]
    with crossfeed.Client(front.address) as client:
        with client.stream("x") as stream:
            next(stream)
            assert backend.active == 1
        wait_for(lambda: backend.active == 0)
        assert list(stream) == []
        next(client.stream("x"))
        wait_for(lambda: backend.active == 0)


def test_closing_dropping_or_cancelling_an_async_stream_cancels_the_work(front, backend):
    backend.script = [[5], HANG]

    async def until_active(count):
        await asyncio.to_thread(wait_for, lambda: backend.active == count)

    async def scenario():
        async with crossfeed.AsyncClient(front.address) as client:
            async with client.stream("x") as stream:
                await anext(stream)
            await until_active(0)
            assert [chunk async for chunk in stream] == []

            await anext(client.stream("x"))
            await until_active(0)

            task = asyncio.create_task(client.generate("x"))
            await until_active(1)
            task.cancel()
            await until_active(0)
            assert task.cancelled()

    asyncio.run(scenario())


def test_an_unreachable_cluster_is_named(call, closed_address):
    with pytest.raises(crossfeed.UnavailableError, match=closed_address):
        call("status", address=closed_address)
    with pytest.raises(crossfeed.DeadlineExceededError, match="nothing answers"):
        call("wait_until_ready", address=closed_address, timeout=0.1)


def test_wait_until_ready(call, backend):
    model, backend.model = backend.model, None
    with pytest.raises(crossfeed.DeadlineExceededError, match="decode-0 is starting"):
        call("wait_until_ready", timeout=0.3)
    threading.Timer(0.1, setattr, (backend, "model", model)).start()
    status = call("wait_until_ready")
    assert (status.ready, status.served_names, status.groups[0].ranks[0].pid) == (True, ["smol", "alias"], 41)


def test_loopback_bypasses_a_proxy(call, closed_address, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("grpc_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{closed_address}")
    assert call("status").ready


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (crossfeed.Chunk, pb.GenerateResponse),
        (crossfeed.Status, admin_pb2.GetStatusResponse),
        *(
            (getattr(crossfeed, name), getattr(pb, name, None) or getattr(admin_pb2, name))
            for name in ("Sampling", "Summary", "Usage", "Route", "GroupStatus", "RankStatus")
        ),
    ],
)
def test_the_types_have_every_field_of_the_protocol(result, message):
    assert set(result.__annotations__) == set(message.DESCRIPTOR.fields_by_name)


def test_imports_are_lazy_and_light():
    code = """
import sys, crossfeed.core.sampling
assert "grpc" not in sys.modules
from crossfeed import *
assert not {"pydantic", "aiohttp", "numpy", "crossfeed.cluster"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
