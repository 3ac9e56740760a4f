"""From both public servers to the replicas' servers."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from crossfeed import Client
from crossfeed.cluster.router.dispatcher import Dispatcher
from tests.cluster.routing.live import view_of
from tests.support.scripted import SMOLLM, front_door, ids, tokenizer_folder, wait_for


@contextmanager
def front_of(engines, **options):
    dispatcher = Dispatcher()
    addresses = (engine.server.address for engine in engines)
    view = view_of(*addresses, folder=str(tokenizer_folder(SMOLLM)), vocab_size=49152, **options)

    async def connect():
        dispatcher.update(view)
        await dispatcher.wait_for_cluster()

    with front_door(dispatcher) as front, Client(front.address) as front.client:
        try:
            front.start(connect()).result(60)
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
        answer = stream.answer()
    assert (answer.text, answer.summary.finish_reason, answer.summary.route.failovers) == (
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
        answers = [pool.submit(*call) for call in [(over_http, front.url), (over_grpc, front.client)] * 24]
        wait_for(lambda: sum(engine.load.waiting for engine in engines) == 48)
        assert 12 < engines[0].load.waiting <= 1.2 * 12 + 5
        for engine in engines:
            engine.go_on()
        assert [answer.result() for answer in answers] == [2] * 48
        assert not any(any(replica.own) for replica in front.backend._board.fleet.replicas.values())
