"""From both public servers to the replicas' servers."""

import copy
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from crossfeed import Client, UnavailableError
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.core.protocol.sampling import SamplingParams
from tests.cluster.router.live import view_of
from tests.cluster.router.toy import undisturbed
from tests.support.scripted import SMOLLM, api_server, ids, tokenizer_folder, wait_for


@contextmanager
def front_of(engines, **options):
    """Its client tries nothing twice."""
    dispatcher = Dispatcher()

    async def show(engines, newer=None, older=None):
        """The engines have the model "m". `newer` and `older` are the fields of one that has no group."""
        addresses = (engine.server.address for engine in engines)
        view = view_of(*addresses, folder=str(tokenizer_folder(SMOLLM)), vocab_size=49152, **options)
        if other := newer or older:
            model = copy.deepcopy(view.models[0])
            model.id, model.names[:] = other["id"], other["names"]
            view.models.insert(0 if newer else 1, model)
        dispatcher.update(view)
        if engines:
            await dispatcher.wait_for_cluster()

    with api_server(dispatcher) as front, Client(front.address, retries=0) as front.client:
        front.show = lambda *engines, **other: front.start(show(engines, **other)).result(60)
        try:
            front.show(*engines)
            yield front
        finally:
            front.start(dispatcher.close()).result()


@pytest.mark.parametrize(
    "before, after, expected, reason",
    [
        (ids(" one two"), ids(" three four"), " one", "stop"),
        (ids(" one two"), ids(" four five"), " one two four five", "length"),
        (ids(" one 🙂")[:-1], [ids(" one 🙂")[-1], *ids(" two")], " one 🙂 two", "length"),
    ],
    ids=["a stop string completed", "a stop string abandoned", "half a character"],
)
def test_text_that_is_held_back_outlives_the_replica(start_engine, before, after, expected, reason):
    script = [1, *before, *after]
    doomed, other = (start_engine(rule=lambda tokens, _: script[len(tokens)]) for _ in range(2))
    doomed.stop_after(len(before))
    with front_of([doomed, other]) as front:
        chunks, stream = [], front.client.stream([1], max_tokens=len(script) - 1, stop=[" two three"])
        while sum(len(chunk.token_ids) for chunk in chunks) < len(before):
            chunks.append(next(stream))
        assert "".join(chunk.text for chunk in chunks).rstrip() == " one"
        doomed.stop()
        result = stream.answer()
    assert (result.text, result.summary.finish_reason, result.summary.route.failovers) == (
        expected,
        reason,
        1,
    )


def test_a_burst_on_one_prefix_is_spread_and_leaves_no_count_behind(start_engine):
    engines = [start_engine(pages=1000, max_running=64, step_tokens=512) for _ in range(4)]
    prompt = list(range(100, 900))

    def over_http(url):
        body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": 2}).encode()
        request = urllib.request.Request(f"{url}/v1/completions", body, {"content-type": "application/json"})
        return json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"]

    def over_grpc(client):
        return len(client.generate(prompt, max_tokens=2).token_ids)

    with front_of(engines, max_running=64) as front, ThreadPoolExecutor(48) as pool:
        over_grpc(front.client)
        for engine in engines:
            engine.stop_after(0)
        results = [pool.submit(*call) for call in [(over_http, front.url), (over_grpc, front.client)] * 24]
        wait_for(lambda: sum(engine.load.waiting for engine in engines) == 48)
        assert 12 < engines[0].load.waiting <= 1.2 * 12 + 5
        for engine in engines:
            engine.go_on()
        assert [result.result() for result in results] == [2] * 48
        assert not any(any(replica.own) for replica in front.backend._registry.replicas.values())


def test_requests_that_waited_for_a_release_that_is_undone_are_served_by_the_one_before(start_engine):
    prompt, release = [7, 8, 9], {"id": "failed", "names": ["m", "new name"]}
    options = {"max_tokens": 3, "n": 2}

    def over_http(stream):
        body = json.dumps({"prompt": prompt, "stream": stream, "return_token_ids": True, **options}).encode()
        text = urllib.request.urlopen(f"{front.url}/v1/completions", body).read().decode()
        events = [json.loads(part.removeprefix("data:")) for part in text.split("\n\n") if "{" in part]
        choices = [choice for event in events for choice in event["choices"]]
        return [token for choice in choices if choice["index"] for token in choice["token_ids"]]

    def by_new_name():
        with Client(front.address, model="new name", retries=0) as client:
            return client.generate(prompt)

    with ThreadPoolExecutor(5) as pool, front_of([]) as front:
        front.show(newer=release)
        results = [
            pool.submit(over_http, True),
            pool.submit(over_http, False),
            pool.submit(lambda: front.client.generate(prompt, max_tokens=3).token_ids),
            pool.submit(lambda: front.client.stream(prompt, max_tokens=3).answer().token_ids),
        ]
        refused = pool.submit(by_new_name)
        wait_for(lambda: front.backend.requests_by_model() == {"failed": 7})
        front.show(start_engine(), older=release)
        assert [list(result.result()) for result in results] == [undisturbed(prompt, SamplingParams(3))] * 4
        with pytest.raises(UnavailableError, match="is being replaced"):
            refused.result()


def test_a_choice_that_has_no_token_yet_keeps_the_weights_of_the_one_that_has(start_engine):
    old, release = start_engine(max_running=1), {"id": "next", "names": ["m"]}
    old.stop_after(2)
    with front_of([old]) as front:
        stream = front.client.stream([7], max_tokens=5, n=2)
        chunks = [next(stream)]
        front.show(newer=release)
        waiting = sorted(front.backend._core.requests, key=lambda request: request.index)
        assert [(r.has_token, r.is_bound_to_model) for r in waiting] == [(True, True), (False, True)]
        front.show(start_engine(), newer=release)
        chunks += stream
    for index in (0, 1):
        tokens = [token for chunk in chunks if chunk.index == index for token in chunk.token_ids]
        assert tokens == undisturbed([7], SamplingParams(5))
