"""The real gRPC and HTTP servers on loopback, in front of a backend that follows a script."""

import asyncio
import functools
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import uvloop

from crossfeed.cluster.router.api.admin_api import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.frontend.backend import ServedModel, TokenDelta, TTFTBreakdown, matching_models
from crossfeed.core.protocol.request import FinishReason, Logprobs
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EOS = 2  # SmolLM2's
HANG = "hang"


@functools.cache
def tokenizer_folder(name):
    """Also has config.json, by which transformers picks its tokenizer class."""
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        path = cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, file)
    return Path(path).parent


@functools.cache
def reference_tokenizer():
    return tokenizers.Tokenizer.from_file(str(tokenizer_folder(SMOLLM) / "tokenizer.json"))


def ids(text):
    return reference_tokenizer().encode(text).ids


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class ScriptedBackend:
    """Every request follows `script`. A step is a burst's token ids, an error to raise, an event to wait for, or HANG.

    Like a replica, it finishes at a stop token or at max_tokens, and says so in a burst of its own.
    A resumed answer goes on after the tokens that it has, and skips the errors and HANGs up to there.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.model = ServedModel(
            ("smol", "alias"), tokenizer_folder(SMOLLM), 49152, frozenset({EOS}), 256, id="first"
        )
        self.older_models = []
        self.say(" one two three")
        self.opened = []  # of Order
        self.active = 0

    @property
    def models(self):
        return [self.model, *self.older_models] if self.model else []

    @property
    def ready(self):
        return self.status().ready

    def choose_model(self, name="", model_id=""):
        return matching_models(self.models, name, model_id)[0]

    def say(self, text):
        self.script = [[token] for token in [*ids(text), EOS]]

    @contextmanager
    def open(self, order):
        self.opened.append(replace(order, prompt=list(order.prompt)))
        self.active += 1
        try:
            yield _Stream(self.script(order) if callable(self.script) else self.script, order)
        finally:
            self.active -= 1

    def status(self):
        if self.model is None:
            return admin_pb2.GetStatusResponse(
                groups=[{"name": "decode-0", "state": "starting", "detail": "[loading]"}]
            )
        rank = admin_pb2.RankStatus(
            pid=41, host="127.0.0.1", device="cpu", running=self.active, pages_free=2**40
        )
        group = admin_pb2.GroupStatus(name="decode-0", role="decode", state="ready", ranks=[rank])
        return admin_pb2.GetStatusResponse(
            ready=True, served_names=self.model.names, max_context=self.model.max_context, groups=[group]
        )


class _Stream:
    route = pb.Route(
        prefill_replica="prefill-0/0",
        decode_replica="decode-0/1",
        kv_transfer_bytes=2_500_000,
        kv_transfer_seconds=0.002,
    )
    cached_tokens = 1
    first_token = TTFTBreakdown(queue=0.00025, prefill=0.0005)
    failovers = 0

    def __init__(self, script, order):
        self._script = script
        self._order = order
        self.prompt_logprobs = _logprobs(order.prompt[1:], order.sampling.prompt_logprobs, -0.25)

    async def __aiter__(self):
        sampling, answer = self._order.sampling, self._order.answer
        count, last, steps = len(answer), answer[-1] if answer else None, self._remaining_steps()
        while last not in sampling.stop_token_ids and count < sampling.max_tokens:
            if (step := next(steps, None)) is None:
                return
            if isinstance(step, asyncio.Event):
                await step.wait()
                continue
            await asyncio.sleep(3600 if step == HANG else 0)
            if isinstance(step, Exception):
                raise step
            burst = step[: sampling.max_tokens - count]
            count, last = count + len(burst), burst[-1]
            yield TokenDelta(burst, _logprobs(burst, sampling.logprobs, -0.5), None)
        yield TokenDelta(
            [], [], FinishReason.STOP if last in sampling.stop_token_ids else FinishReason.LENGTH
        )

    def _remaining_steps(self):
        had, passed = len(self._order.answer), 0
        for step in self._script:
            if isinstance(step, list):
                if rest := step[max(had - passed, 0) :]:
                    yield rest
                passed += len(step)
            elif not had or passed > had:
                yield step


def _logprobs(tokens, count, logprob):
    if count is None:
        return []
    return [Logprobs(logprob, [(token, logprob), (token + 1, float("-inf"))][:count]) for token in tokens]


@contextmanager
def front_door(backend, admin=None, **settings):
    """Runs both servers on a thread. `start` runs a coroutine there, and gives a future."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def start(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    settings = ApiServerSettings(**{"port": 0, "http_port": 0, **settings})
    try:
        door = start(ApiServer.open(settings, backend, admin or AdminServicer(backend))).result()
        url = f"{'https' if settings.tls_cert else 'http'}://127.0.0.1:{door.http_port}"
        try:
            yield SimpleNamespace(
                backend=backend, address=f"127.0.0.1:{door.port}", url=url, door=door, start=start, loop=loop
            )
        finally:
            start(door.drain(0)).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextmanager
def serving(backend, admin=None, **settings):
    """Gives the gRPC address and the HTTP URL. Streams that are open at its end get UNAVAILABLE."""
    with front_door(backend, admin, **settings) as front:
        yield front.address, front.url


@pytest.fixture(scope="module")
def front():
    with front_door(ScriptedBackend()) as front:
        yield front


@pytest.fixture
def backend(front, caplog):
    """After every test, no work is left and nothing was logged that the test did not clear."""
    front.backend.reset()
    yield front.backend
    wait_for(lambda: front.backend.active == 0)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
