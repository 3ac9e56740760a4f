"""The real gRPC and HTTP servers on loopback, in front of a backend that follows a script."""

import asyncio
import functools
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import uvloop

from crossfeed.cluster.api.grpc_api import start_grpc
from crossfeed.cluster.api.http_api import start_http
from crossfeed.cluster.router.backend import Burst, ServedModel
from crossfeed.cluster.router.generation import Generator
from crossfeed.core.request import FinishReason, Logprobs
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
    """Every request follows `script`. A step is a burst's token ids, an error to raise, or HANG.

    Like a replica, it finishes at a stop token or at max_tokens, and says so in a burst of its own.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.model = ServedModel(("smol", "alias"), tokenizer_folder(SMOLLM), 49152, frozenset({EOS}), 256)
        self.say(" one two three")
        self.opened = []  # (prompt, sampling)
        self.active = 0

    @property
    def models(self):
        return [self.model] if self.model else []

    def say(self, text):
        self.script = [[token] for token in [*ids(text), EOS]]

    @contextmanager
    def open(self, prompt, sampling):
        self.opened.append((prompt, sampling))
        self.active += 1
        try:
            yield _Stream(self.script, sampling)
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

    def __init__(self, script, sampling):
        self._script = script
        self._sampling = sampling

    async def __aiter__(self):
        room = self._sampling.max_tokens
        for step in self._script:
            await asyncio.sleep(3600 if step == HANG else 0)
            if isinstance(step, Exception):
                raise step
            burst = step[:room]
            room -= len(burst)
            yield Burst(burst, self._logprobs(burst), None)
            if burst[-1] in self._sampling.stop_token_ids:
                yield Burst([], [], FinishReason.STOP)
                return
            if not room:
                yield Burst([], [], FinishReason.LENGTH)
                return

    def _logprobs(self, burst):
        count = self._sampling.logprobs
        if count is None:
            return []
        return [Logprobs(-0.5, [(token, -0.5), (token + 1, float("-inf"))][:count]) for token in burst]


@contextmanager
def serving(backend):
    """Runs both servers on a thread, and gives the gRPC address and the HTTP URL."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    generator = Generator(backend)
    server, port = run(start_grpc(generator, backend, "127.0.0.1", 0))
    runner, http_port = run(start_http(generator, backend, "127.0.0.1", 0))
    try:
        yield f"127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
    finally:
        run(server.stop(None))
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture(scope="module")
def front():
    backend = ScriptedBackend()
    with serving(backend) as (address, url):
        yield SimpleNamespace(backend=backend, address=address, url=url)


@pytest.fixture
def backend(front, caplog):
    """After every test, no work is left and nothing was logged that the test did not clear."""
    front.backend.reset()
    yield front.backend
    wait_for(lambda: front.backend.active == 0)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
