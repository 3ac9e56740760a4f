"""What abusive clients cost a router: its peak memory, and the longest pause of another client's stream.

Each row has a fresh router, with a real tokenizer and a scripted replica. The abuse is sent over HTTP and gRPC at once,
both beyond a limit and just within it, and then again at a tenth of the size. Run it on a quiet machine:

    python -m benchmarks.abuse
"""

import argparse
import asyncio
import gzip
import io
import json
import multiprocessing
import os
import resource
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import grpc
import uvloop

from benchmarks.metronome import serve_replicas
from benchmarks.relay import child, fetch_tokenizer
from crossfeed.cluster.router.api.connections import raise_file_limit
from crossfeed.cluster.router.api.grpc_services import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.process import prepare_process, tune_gc
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.protocol.channels import LOOPBACK, TOKEN_VARIABLE
from crossfeed.core.protocol.roles import Capability
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.control_pb2 import ClusterView

TOKENS_PER_SECOND = 100
MILLION = 10**6
Call = Callable[[], Awaitable[str]]


def serve_router(folder: str, addresses: list[str], context: int, parent: Connection) -> None:
    """Sends its ports and, when asked, its peak memory and the most CPU time that it spent in one pause."""

    async def main() -> None:
        view, dispatcher = ClusterView(failure_seconds=60), Dispatcher()
        view.models.add(
            names=["m"],
            folder=folder,
            vocab_size=49152,
            eos_token_ids=[2],
            max_context=context,
            capabilities=list(Capability),
        )
        view.groups.add(status={"name": "g", "role": "decode", "state": "ready"}, addresses=addresses)
        dispatcher.update(view)
        settings = ApiServerSettings(port=0, http_port=0)
        deployments = Deployments([RoutedDeployment(dispatcher)])
        server = await ApiServer.open(settings, deployments, AdminServicer(deployments))
        await server.prepare(dispatcher.models[0])
        await dispatcher.wait_for_cluster()
        tune_gc()
        asked, longest = asyncio.Event(), 0.0
        asyncio.get_running_loop().add_reader(parent.fileno(), asked.set)
        parent.send((server.port, server.http_port))
        while not asked.is_set():
            wall, cpu = time.monotonic(), time.process_time()
            await asyncio.sleep(0.002)
            longest = max(longest, min(time.monotonic() - wall, time.process_time() - cpu))
        parent.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, longest))
        await server.drain(0)

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    prepare_process()
    uvloop.run(main())


class Abuser:
    """Each public method prepares the calls of one kind of abuse. A call returns its status."""

    def __init__(self, ports: tuple[int, int], context: int, scale: float) -> None:
        self._ports, self._context, self._scale = ports, context, scale
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._channel = grpc.aio.insecure_channel(
            f"{LOOPBACK}:{ports[0]}", [("grpc.max_receive_message_length", -1)]
        )

    def logit_bias(self) -> list[Call]:
        counts = self._scaled(MILLION, limits.ITEMS - 100)
        return [self._http(prompt="x", logit_bias={f"t{n}": 1 for n in range(count)}) for count in counts] + [
            self._grpc(text="x", sampling={"logit_bias": dict.fromkeys(range(count // 3), 1)})
            for count in counts
        ]

    def unknown_keys(self) -> list[Call]:
        counts = self._scaled(MILLION, limits.ITEMS - 100)
        return [self._http(prompt="x", **{f"k{n}": 1 for n in range(count)}) for count in counts]

    def text_parts(self) -> list[Call]:
        counts, part = self._scaled(600_000, limits.ITEMS // 5 - 100), {"type": "text", "text": "a"}
        empty_messages = b"\x12\x00" * self._scaled(limits.REQUEST_BYTES // 2)[0]
        return [self._http(messages=[{"role": "user", "content": [part] * count}]) for count in counts] + [
            partial(self._call, "Chat", empty_messages)
        ]

    def echo_with_logprobs(self) -> list[Call]:
        short, long = ([4000] * count for count in self._scaled(4000, 24_000))
        return [
            self._http(prompt=short, echo=True, logprobs=20, n=128),
            *[self._http(prompt=short, echo=True, logprobs=20, n=6)] * 4,
            *[self._grpc(tokens={"ids": long}, sampling={"prompt_logprobs": 20, "max_tokens": 1})] * 4,
        ]

    def gzip_bodies(self) -> list[Call]:
        beyond, within = (" " * count for count in self._scaled(48 * MILLION, limits.REQUEST_BYTES - 100))
        calls = [self._http(compress=True, prompt="x", user=text) for text in (beyond, within)]
        return 24 * calls + [self._grpc(compress=True, text=within)] * 4

    def large_bodies(self) -> list[Call]:
        text = "x" * self._scaled(limits.REQUEST_BYTES - 100)[0]
        return [self._http(prompt="x", user=text), self._grpc(text=text)] * 24

    def spaces(self) -> list[Call]:
        texts = [" " * count for count in self._scaled(30 * MILLION, limits.prompt_characters(self._context))]
        return [*(self._http(prompt=text) for text in texts), self._grpc(text=texts[0])]

    def longest_prompts(self) -> list[Call]:
        tokens, ids = self._scaled(self._context - 100, limits.JSON_VALUES - 100)
        return [self._http(prompt=" word" * tokens), self._http(prompt=[4000] * ids)]

    def abandoned_schemas(self) -> list[Call]:
        async def leave(call: Call) -> str:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await call()
            return "left"

        fields = {"properties": {f"{n:x}": {} for n in range(2500)}}
        schemas = [{"properties": {f"p{k}-{n}": fields for n in range(4)}} for k in range(*self._scaled(40))]
        calls = [self._http(prompt="x", structured_outputs={"json": schema}) for schema in schemas[::2]]
        calls += [
            self._grpc(text="x", constraint={"json_schema": json.dumps(schema)}) for schema in schemas[1::2]
        ]
        return [partial(leave, call) for call in calls]

    def idle_connections(self) -> list[Call]:
        async def hold() -> str:
            held = [
                await asyncio.open_connection(LOOPBACK, port) for port in self._ports * self._scaled(1500)[0]
            ]
            async with self._session.get(f"http://{LOOPBACK}:{self._ports[1]}/healthz") as response:
                await asyncio.sleep(2)
            for _, writer in held:
                writer.close()
            return f"healthz {response.status}"

        return [hold]

    def all_at_once(self) -> list[Call]:
        return [call for kind in KINDS[:-1] for call in getattr(self, kind)()]

    def _scaled(self, *counts: int) -> list[int]:
        return [int(count * self._scale) for count in counts]

    def _http(self, compress: bool = False, **fields: Any) -> Call:
        body = json.dumps({"max_tokens": 1, **fields}, separators=(",", ":")).encode()
        path = "completions" if "prompt" in fields else "chat/completions"
        return partial(
            self._post,
            path,
            *((gzip.compress(body), {"Content-Encoding": "gzip"}) if compress else (body, {})),
        )

    def _grpc(self, compress: bool = False, **fields: Any) -> Call:
        return partial(self._call, "Generate", pb.GenerateRequest(**fields).SerializeToString(), compress)

    async def _post(self, path: str, body: bytes, headers: dict[str, str]) -> str:
        url = f"http://{LOOPBACK}:{self._ports[1]}/v1/{path}"
        async with self._session.post(url, data=io.BytesIO(body), headers=headers) as response:
            await response.read()
            return str(response.status)

    async def _call(self, method: str, message: bytes, compress: bool = False) -> str:
        send = self._channel.unary_unary(f"/crossfeed.v1.InferenceService/{method}")
        return (await send(message, compression=grpc.Compression.Gzip if compress else None).code()).name

    async def close(self) -> None:
        await self._session.close()
        await self._channel.close()


KINDS = [name for name in vars(Abuser) if not name.startswith("_") and name != "close"]


def abuse(kind: str, ports: tuple[int, int], context: int, scale: float, parent: Connection) -> None:
    async def main() -> None:
        abuser = Abuser(ports, context, scale)
        calls, began = getattr(abuser, kind)(), time.monotonic()
        results = await asyncio.gather(*(call() for call in calls), return_exceptions=True)
        statuses = Counter(each if isinstance(each, str) else type(each).__name__ for each in results)
        seconds = time.monotonic() - began
        await abuser.close()
        parent.send((seconds, statuses))

    raise_file_limit()
    uvloop.run(main())


async def bystander(http_port: int, during: Callable[[], Any]) -> tuple[float, float, Any]:
    """Another client, while `during` runs on a thread. It reads a stream, and sends a new `choice` every second.

    Returns the stream's longest pause, the slowest `choice`, and the result of `during`.
    """

    async def choose() -> float:
        began, outputs = time.monotonic(), {"choice": ["yes", secrets.token_hex(4)]}
        async with post(json={"prompt": "x", "max_tokens": 1, "structured_outputs": outputs}) as response:
            await response.read()
        return time.monotonic() - began

    async def keep_choosing() -> float:
        slowest = 0.0
        while not work.done():
            await asyncio.sleep(1)
            slowest = max(slowest, await choose())
        return slowest

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        post = partial(session.post, f"http://{LOOPBACK}:{http_port}/v1/completions")
        await choose()  # starts the grammar worker
        async with post(json={"prompt": "Once upon a time", "max_tokens": 50_000, "stream": True}) as stream:
            work, longest = asyncio.create_task(asyncio.to_thread(during)), 0.0
            choosing = asyncio.create_task(keep_choosing())
            while not work.done():
                before = time.monotonic()
                assert await stream.content.readany(), "the stream ended"
                longest = max(longest, time.monotonic() - before)
        return longest, await choosing, work.result()


def measure(kind: str, scale: float, context: int, folder: str, addresses: list[str]) -> None:
    def run_abuse() -> Any:
        with child(abuse, kind, ports, context, scale) as (_, result):
            return result

    ours, theirs = multiprocessing.Pipe()
    router = multiprocessing.get_context("spawn").Process(
        target=serve_router, args=(folder, addresses, context, theirs)
    )
    router.start()
    theirs.close()
    try:
        ports = ours.recv()
        pause, choice, (seconds, statuses) = uvloop.run(bystander(ports[1], run_abuse))
        ours.send(None)
        peak, cpu = ours.recv()
        router.join(5)
    finally:
        router.kill()
    answers = ", ".join(
        status if count == 1 else f"{count} x {status}" for status, count in sorted(statuses.items())
    )
    print(
        f"{kind:20} {scale:5g} {peak / 1e6:5.0f} MB",
        f"{1000 * pause:5.0f} ms {1000 * cpu:5.0f} ms {choice:6.2f} s {seconds:6.1f} s  {answers}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 0.1])
    parser.add_argument("--context", type=int, default=163_840)
    options = parser.parse_args()
    os.environ.update({TOKEN_VARIABLE: secrets.token_hex(), "GRPC_VERBOSITY": "NONE"})
    folder = fetch_tokenizer()
    print("abuse                scale     peak    pause  its CPU   choice     took  answers")
    with child(serve_replicas, 1, TOKENS_PER_SECOND, 1) as (_, addresses):
        for kind in options.kinds:
            for scale in options.scales:
                measure(kind, scale, options.context, folder, addresses)


if __name__ == "__main__":
    main()
