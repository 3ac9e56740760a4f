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

from crossfeed.cluster.router.api.grpc_services import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.policy.replica_registry import ServedModel, matching_models
from crossfeed.cluster.router.policy.request import TokenDelta, TTFTBreakdown
from crossfeed.core.protocol.events import FinishReason, Logprobs
from crossfeed.proto import admin_pb2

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
    """Every request follows `script`. A step is a delta's token ids, an error to raise, an event to wait for, or HANG.

    Like a replica, it finishes at a stop token or at max_tokens, and says so in a delta of its own.
    A resumed request goes on after the tokens that it has, and skips the errors and HANGs up to there.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.model = ServedModel(
            ("smol", "alias"), tokenizer_folder(SMOLLM), 49152, frozenset({EOS}), 256, id="first"
        )
        self.older_models = []
        self.say(" one two three")
        self.opened = []  # a copy of each ChildRequest
        self._running = {}  # each open request's task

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

    @property
    def active(self):
        return len(self._running)

    @contextmanager
    def open(self, requests):
        outputs = asyncio.Queue(1)

        async def run(request, script):
            try:
                async for delta in _follow(script, request):
                    await outputs.put((request, delta))
                await outputs.put((request, None))
            except Exception as error:
                await outputs.put((request, error))

        async def deltas():
            while any(request in self._running for request in requests):
                request, output = await outputs.get()
                if request not in self._running:
                    continue
                if isinstance(output, Exception):
                    raise output
                if output is None:
                    self.abort(request)
                else:
                    yield output

        try:
            for request in requests:
                self.opened.append(replace(request, prompt=list(request.prompt)))
                script = self.script(request) if callable(self.script) else self.script
                self._running[request] = asyncio.create_task(run(request, script))
            yield deltas()
        finally:
            for request in requests:
                self.abort(request)

    def abort(self, request):
        if task := self._running.pop(request, None):
            task.cancel()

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


async def _follow(script, request):
    sampling, resumed = request.sampling, request.output_ids
    request.prefill_replica, request.decode_replica = "prefill-0/0", "decode-0/1"
    request.transfer_bytes, request.transfer_seconds = 2_500_000, 0.002
    request.cached_tokens, request.ttft = 1, TTFTBreakdown(queue=0.00025, prefill=0.0005)
    request.prompt_logprobs = _logprobs(request.prompt[1:], sampling.prompt_logprobs, -0.25)
    count, last, steps = (
        len(resumed),
        resumed[-1] if resumed else None,
        _remaining_steps(script, len(resumed)),
    )
    while last not in sampling.stop_token_ids and count < sampling.max_tokens:
        if (step := next(steps, None)) is None:
            return
        if isinstance(step, asyncio.Event):
            await step.wait()
            continue
        await asyncio.sleep(3600 if step == HANG else 0)
        if isinstance(step, Exception):
            raise step
        tokens = step[: sampling.max_tokens - count]
        count, last = count + len(tokens), tokens[-1]
        request.first_token_at = request.first_token_at or time.monotonic()
        yield TokenDelta(tokens, _logprobs(tokens, sampling.logprobs, -0.5), None, request.index)
    finish = FinishReason.STOP if last in sampling.stop_token_ids else FinishReason.LENGTH
    yield TokenDelta([], [], finish, request.index)


def _remaining_steps(script, resumed):
    passed = 0
    for step in script:
        if isinstance(step, list):
            if rest := step[max(resumed - passed, 0) :]:
                yield rest
            passed += len(step)
        elif not resumed or passed > resumed:
            yield step


def _logprobs(tokens, count, logprob):
    if count is None:
        return []
    return [Logprobs(logprob, [(token, logprob), (token + 1, float("-inf"))][:count]) for token in tokens]


@contextmanager
def api_server(backend, admin=None, **settings):
    """Runs both servers on a thread. `start` runs a coroutine there, and gives a future."""
    loop = uvloop.new_event_loop()

    def run():
        # Left to the garbage collector, a loop would close descriptors that later tests have opened.
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()

    def start(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    settings = ApiServerSettings(**{"port": 0, "http_port": 0, **settings})
    try:
        deployments = (
            backend if isinstance(backend, Deployments) else Deployments([RoutedDeployment(backend)])
        )
        server = start(ApiServer.open(settings, deployments, admin or AdminServicer(deployments))).result()
        url = f"{'https' if settings.tls_cert else 'http'}://127.0.0.1:{server.http_port}"
        try:
            yield SimpleNamespace(
                backend=backend,
                address=f"127.0.0.1:{server.port}",
                url=url,
                server=server,
                start=start,
                loop=loop,
            )
        finally:
            start(server.drain(0)).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextmanager
def serving(backend, admin=None, **settings):
    """Gives the gRPC address and the HTTP URL. Streams that are open at its end get UNAVAILABLE."""
    with api_server(backend, admin, **settings) as front:
        yield front.address, front.url


@pytest.fixture(scope="module")
def front():
    with api_server(ScriptedBackend()) as front:
        yield front


@pytest.fixture
def backend(front, caplog):
    """After every test, no work is left and nothing was logged that the test did not clear."""
    front.backend.reset()
    yield front.backend
    wait_for(lambda: front.backend.active == 0)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
