"""Retries, several addresses and resumed streams, message by message."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import crossfeed
from crossfeed._retries import RetryState
from crossfeed.proto import inference_pb2 as pb
from tests.sdk.routers import HANG, ORIGIN, WHOLE, Fail, piece
from tests.support.scripted import wait_for


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("INVALID_ARGUMENT", crossfeed.InvalidRequestError),
        ("NOT_FOUND", crossfeed.NotFoundError),
        ("UNAUTHENTICATED", crossfeed.AuthenticationError),
        ("PERMISSION_DENIED", crossfeed.PermissionDeniedError),
        ("FAILED_PRECONDITION", crossfeed.FailedPreconditionError),
        ("RESOURCE_EXHAUSTED", crossfeed.ResourceExhaustedError),
        ("DEADLINE_EXCEEDED", crossfeed.DeadlineExceededError),
        ("INTERNAL", crossfeed.CrossfeedError),
    ],
)
def test_an_error_that_would_recur_is_typed_and_not_retried(connect, router, code, kind):
    fake = router([Fail(code)], WHOLE)
    with pytest.raises(kind, match="the cause") as caught:
        connect(fake.address).generate("x")
    assert (type(caught.value), caught.value.request_id, len(fake.calls)) == (kind, "r-0", 1)


def test_retries_run_out_and_name_every_address(connect, router, closed_address):
    fake = router([Fail()])
    with pytest.raises(crossfeed.UnavailableError) as caught:
        connect([fake.address, closed_address], retries=2).generate("x")
    assert len(fake.calls) == 3
    assert f"{fake.address} is unavailable: the cause" in str(caught.value)
    assert closed_address in str(caught.value)


def test_a_retry_waits_for_the_hint_and_has_a_deadline(connect, router):
    fake = router([Fail("RESOURCE_EXHAUSTED", 150)], WHOLE)
    assert connect(fake.address).generate("x", timeout=1000).text == "<1>"
    refused, taken = fake.calls
    assert taken.time - refused.time >= 0.15
    assert taken.seconds_left < 1010


def test_a_hint_beyond_the_deadline_is_raised_at_once(connect, router):
    fake = router([Fail("RESOURCE_EXHAUSTED", 3_600_000)])
    with pytest.raises(crossfeed.ResourceExhaustedError) as caught:
        connect(fake.address).generate("x", timeout=1000)
    assert (caught.value.retry_after, len(fake.calls)) == (3600, 1)


def test_pauses_double_up_to_a_limit(router, monkeypatch):
    pauses, failed = [], RetryState.failed
    monkeypatch.setattr("crossfeed._retries._INITIAL_BACKOFF_SECONDS", 1)
    monkeypatch.setattr(RetryState, "failed", lambda *arguments: pauses.append(failed(*arguments)) or 0)
    with crossfeed.Client(router([Fail()]).address) as client, pytest.raises(crossfeed.UnavailableError):
        client.generate("x")
    assert all(1 <= pause / base <= 1.25 for pause, base in zip(pauses, (1, 2, 4, 5, 5), strict=True))


def test_calls_take_turns_and_avoid_a_router_that_failed(connect, router):
    first, broken, last = router(WHOLE), router([Fail()]), router(WHOLE)
    client = connect(f"{first.address}, {broken.address},{last.address}", retries=0)
    for _ in range(9):
        client.generate("x")
    assert (len(broken.calls), len(first.calls) + len(last.calls)) == (1, 9)
    assert min(len(first.calls), len(last.calls)) >= 3


@pytest.mark.parametrize("code", ["UNAVAILABLE", "CANCELLED"])
def test_a_broken_stream_goes_on_with_what_each_choice_has(connect, router, code):
    call = {"id": "c", "name": "f", "arguments": '{"a"'}
    before = [piece(1, first=True, tool_calls=[call]), piece(7, index=1, last=True), piece(2, reasoning="r")]
    first = router([*before, Fail(code)])
    second = router([piece(3, tool_calls=[{"arguments": ": 1}"}], last=True), piece(8, index=2, last=True)])
    stream = connect([first.address, second.address]).stream_chat([{"role": "user", "content": "x"}], n=3)
    assert [chunk.token_ids.pop() for chunk in stream] == [1, 7, 2, 3, 8]  # the lists are the caller's

    progress = [{"token_ids": [1, 2], "position": 2}, {"token_ids": [7], "position": 7, "finished": True}, {}]
    assert second.calls[0].request.resume == pb.Resume(origin=ORIGIN, choices=progress)
    assert second.calls[0].request.request == first.calls[0].request.request
    answer = stream.answer()
    assert [choice.text for choice in answer.choices] == ["<1><2><3>", "<7>", "<8>"]
    assert (answer.tool_calls, answer.reasoning) == ([crossfeed.ToolCall("c", "f", '{"a": 1}')], "r")
    assert stream.request_id == "r-1"


def test_a_stream_that_moves_on_has_its_retries_again(connect, router):
    breaks = ([piece(token, first=token == 1), Fail()] for token in range(1, 5))
    fake = router([Fail()], *breaks, [piece(5, last=True), Fail()])
    assert connect(fake.address, retries=1).generate("x").token_ids == [1, 2, 3, 4, 5]
    assert [call.request.HasField("resume") for call in fake.calls] == [False] * 2 + [True] * 4


def test_a_stream_that_cannot_go_on_never_looks_finished(connect, router):
    stream = connect(router([piece(1, first=True), Fail()], [Fail("FAILED_PRECONDITION")]).address).stream(
        "x"
    )
    for _ in range(2):
        with pytest.raises(crossfeed.FailedPreconditionError) as caught:
            list(stream)
    assert caught.value.request_id == "r-1"
    with pytest.raises(crossfeed.CrossfeedError, match="before the answer"):
        list(connect(router([piece(1, first=True)]).address).stream("x"))


@pytest.mark.parametrize("script", [[HANG], [Fail("UNAVAILABLE", 3_600_000)]], ids=["reading", "pausing"])
def test_closing_a_stream_wakes_its_reader(connect, router, script):
    fake = router(script)
    stream = connect(fake.address).stream("x")
    with ThreadPoolExecutor() as threads:
        chunks = threads.submit(list, stream)
        wait_for(lambda: fake.calls)
        stream.close()
        assert chunks.result() == []
    with pytest.raises(crossfeed.CrossfeedError, match="closed before"):
        stream.answer()
    wait_for(lambda: not fake.open)
    assert len(fake.calls) == 1


def test_closing_the_client_ends_its_calls_without_a_retry(connect, router):
    fake = router([HANG])
    client = connect(fake.address)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.generate, "x")
        wait_for(lambda: fake.calls)
        client.close()
        for attempt in (answer.result, client.status):
            with pytest.raises(crossfeed.CrossfeedError, match="the client was closed"):
                attempt()
    assert len(fake.calls) == 1


@pytest.mark.parametrize("method", ["generate", "tokenize"])
def test_closing_the_client_ends_a_backoff(connect, closed_address, monkeypatch, method):
    backing_off = threading.Event()
    monkeypatch.setattr(RetryState, "failed", lambda *_: backing_off.set() or 40)
    client = connect(closed_address)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(getattr(client, method), "x")
        assert backing_off.wait(30)
        client.close()
        with pytest.raises(crossfeed.CrossfeedError, match="the client was closed"):
            result.result(30)


def test_a_batch_keeps_its_order_and_its_bound(connect, router):
    together, max_open = threading.Barrier(3), []

    def echo(request):
        together.wait(30)  # passes only if three are open at once
        max_open.append(len(fake.open))
        together.wait(30)
        return [piece(request.request.tokens.ids[0], first=True, last=True)]

    fake = router(echo)
    answers = connect(fake.address).generate_batch(([token] for token in range(9)), concurrency=3)
    assert [answer.token_ids for answer in answers] == [[token] for token in range(9)]
    assert max(max_open) == 3


def test_a_failure_loses_none_of_a_batch(connect, router):
    client = connect(router(WHOLE, [Fail("INVALID_ARGUMENT")], WHOLE).address)
    with pytest.raises(
        crossfeed.BatchError, match=r"1 of 3 requests failed\. At index 1: the cause"
    ) as caught:
        client.chat_batch([[{"role": "user", "content": "x"}]] * 3, concurrency=1)
    assert list(map(type, caught.value.results)) == [
        crossfeed.Answer,
        crossfeed.InvalidRequestError,
        crossfeed.Answer,
    ]
    assert client.generate_batch([]) == []
    for prompts, concurrency in (("text", 1), (["text"], 0)):
        with pytest.raises(crossfeed.InvalidRequestError):
            client.generate_batch(prompts, concurrency=concurrency)


def test_a_batch_stops_at_a_failure_that_all_would_share(connect, router):
    fake = router([Fail("UNAUTHENTICATED")])
    with pytest.raises(crossfeed.BatchError, match="50 of 50"):
        connect(fake.address).generate_batch(["x"] * 50, concurrency=2)
    assert len(fake.calls) <= 2


def test_an_interrupted_batch_cancels_its_work(router, monkeypatch):
    fake = router([HANG])

    def interrupt(future, timeout=None):
        wait_for(lambda: len(fake.open) == 2)
        raise KeyboardInterrupt

    monkeypatch.setattr("concurrent.futures.Future.result", interrupt)
    with crossfeed.Client(fake.address) as client:
        with pytest.raises(KeyboardInterrupt):
            client.generate_batch(["x"] * 9, concurrency=2)
        wait_for(lambda: not fake.open)
    assert len(fake.calls) == 2
