"""The Responses, Messages and tokenizing routes have the protections of the completions routes."""

import asyncio
import json

import pytest

from crossfeed.cluster.router.api import event_stream
from crossfeed.cluster.router.frontend import budgets
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.core.errors import ErrorCode, RequestError
from tests.cluster.router.api.test_openai import send
from tests.cluster.router.api.test_security import fetch
from tests.support.events import MESSAGES_EVENT, RESPONSES_EVENT, valid_events
from tests.support.scripted import HANG, ids, wait_for

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
BODIES = {
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
STREAMS = {"/v1/responses": RESPONSES_EVENT, "/v1/messages": MESSAGES_EVENT}


@pytest.mark.parametrize("path", BODIES)
def test_a_body_needs_budget_and_a_refusal_is_counted(front, backend, monkeypatch, path):
    def post(**fields):
        return fetch(front, path, body=json.dumps(BODIES[path] | fields).encode())

    def invalid():
        return REGISTRY.get_sample_value("crossfeed_requests_total", {"outcome": "invalid"})

    before = invalid()
    assert post(service_tier="flex")[0] == 200
    status, text = post(first=1, second=2)
    assert status == 400 and "first is not supported; second is not supported" in text
    assert invalid() == before + 1
    monkeypatch.setattr(budgets.REQUESTS, "limit", 0)
    assert post()[0] == 429


@pytest.mark.parametrize("path", STREAMS)
def test_a_waiting_stream_gets_comments_and_then_its_error(front, backend, monkeypatch, path):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.02)
    gate = asyncio.Event()
    backend.script = [gate, RequestError("late", ErrorCode.UNAVAILABLE)]
    with send(front, path, BODIES[path] | {"stream": True}) as connection:
        response = connection.getresponse()
        assert response.readline() + response.readline() == b": keep-alive\n\n"
        front.loop.call_soon_threadsafe(gate.set)
        (event,) = valid_events(response.read().decode(), STREAMS[path])
    assert (event["type"], event["error"]["message"]) == ("error", "late")


@pytest.mark.parametrize("path", STREAMS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request(front, backend, path, stream):
    backend.script = [ids(" one"), HANG]
    with send(front, path, BODIES[path] | {"stream": stream}):
        wait_for(lambda: backend.active == 1)
    wait_for(lambda: backend.active == 0)
