"""What a router's CPU time buys: tokens relayed to many streams, and the choice among many replicas.

The router is the real one, with a real tokenizer. The workers only emit tokens at a fixed rate.

    scripts/setup-vllm-router    # optional
    python -m benchmarks.relay
"""

import argparse
import asyncio
import math
import multiprocessing
import os
import random
import resource
import secrets
import socket
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import huggingface_hub
import uvloop

from benchmarks.metronome import age_in_milliseconds, serve_completions, serve_replicas
from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.api.grpc_services import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaRegistry, ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.router.process import tune_gc
from crossfeed.core.protocol.channels import LOOPBACK, TOKEN_VARIABLE
from crossfeed.core.protocol.events import KVEvents, ReplicaLoad, ReplicaUpdate, RouterLoad
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.control_pb2 import ClusterView
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_ROUTER = Path(__file__).parents[1] / "build/vllm-router/bin/vllm-router"


def time_choices(replicas: int, prompt_tokens: int, page_size: int = 16) -> float:
    """Median CPU seconds to place a request, hashing included. All replicas have its start, and some have more."""
    rng, registry = random.Random(0), ReplicaRegistry()
    core = RouterCore(registry)
    roles = [Role.PREFILL, Role.DECODE]
    groups = [
        GroupSpec(f"g{n}", roles[n % 2], GroupState.READY, "m", ("",) * 4, page_size, 256)
        for n in range(replicas // 4)
    ]
    core.configure(RouterSection(), [ServedModel(id="m")], groups, 0)
    prompt = rng.choices(range(50_000), k=prompt_tokens)
    keys = Prefix(prompt, b"")[page_size, 0]
    for replica in registry.replicas.values():
        cache = KVEvents(1, keys[: rng.randint(8, len(keys) // 2) if rng.random() < 0.1 else 8])
        others = RouterLoad(rng.randint(90, 110), rng.randint(0, 8000))
        core.on_update(replica, ReplicaUpdate([], ReplicaLoad(pages_free=100_000), others, cache), 0)
    seconds = []
    for _ in range(300):
        request = ChildRequest("m", prompt, SamplingParams(100))
        start = time.thread_time()
        core.add_request(request, 0)
        seconds.append(time.thread_time() - start)
        assert request.attempt
        core.abort(request)
    return statistics.median(seconds)


def serve_router(folder: str, addresses: list[str], parent: Connection) -> None:
    async def main() -> None:
        view, dispatcher = ClusterView(failure_seconds=60), Dispatcher()
        view.models.add(names=["m"], folder=folder, vocab_size=49152, max_context=100_000)
        view.groups.add(status={"name": "g", "role": "decode", "state": "ready"}, addresses=addresses)
        dispatcher.update(view)
        deployments = Deployments([RoutedDeployment(dispatcher)])
        server = await ApiServer.open(
            ApiServerSettings(port=0, http_port=0), deployments, AdminServicer(deployments)
        )
        await server.prepare(dispatcher.models[0])
        await dispatcher.wait_for_cluster()
        tune_gc()
        parent.send((f"{LOOPBACK}:{server.port}", f"http://{LOOPBACK}:{server.http_port}"))
        await asyncio.Future()

    uvloop.run(main())


@contextmanager
def child(serve: Callable[..., None], *arguments: object) -> Iterator[tuple[int, Any]]:
    """Its pid, and what it sent once it was ready."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        yield process.pid or 0, ours.recv()
    finally:
        process.kill()
        process.join()


@contextmanager
def vllm_router(worker: str) -> Iterator[tuple[int, str]]:
    with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
        port, metrics_port = first.getsockname()[1], second.getsockname()[1]
    flags = f"--host {LOOPBACK} --port {port} --prometheus-host {LOOPBACK} --prometheus-port {metrics_port}"
    flags += (
        f" --worker-urls {worker} --policy round_robin --log-level error --worker-startup-check-interval 1"
    )
    with subprocess.Popen([VLLM_ROUTER, *flags.split()], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection((LOOPBACK, port)):
                    break
                time.sleep(0.2)
            yield process.pid, f"http://{LOOPBACK}:{port}"
        finally:
            process.kill()


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in the kernel too."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@dataclass
class Reading:
    messages: int = 0
    first_at: float = math.inf  # the workers begin when all the streams are open
    ages: list[int] = field(default_factory=list)  # of each message's oldest token


async def read_grpc(address: str, streams: int, tokens: int) -> Reading:
    request = pb.GenerateRequest(text="Once upon a time", sampling=pb.Sampling(max_tokens=tokens))
    reading = Reading()

    async def read(stub: Any) -> None:
        count = 0
        async for message in stub.GenerateStream(pb.GenerateStreamRequest(request=request)):
            if not reading.messages:
                reading.first_at = time.monotonic()
            reading.messages += 1
            reading.ages.extend(map(age_in_milliseconds, message.delta.token_ids[:1]))
            count += len(message.delta.token_ids)
        assert count == tokens

    async with grpc.aio.insecure_channel(address) as channel:
        await asyncio.gather(*(read(InferenceServiceStub(channel)) for _ in range(streams)))
    return reading


async def read_http(url: str, streams: int, tokens: int) -> Reading:
    reading = Reading()
    body = {"model": "m", "prompt": "Once upon a time", "max_tokens": tokens, "stream": True}

    async def read(session: aiohttp.ClientSession) -> None:
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            events = await response.content.readany()
            reading.first_at = min(reading.first_at, time.monotonic())
            events += await response.read()
        assert events.endswith(b"data: [DONE]\n\n") and b'"error"' not in events[-400:]
        reading.messages += events.count(b"\n\ndata: ")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(read(session) for _ in range(streams)))
    return reading


Reader = Callable[[str, int, int], Awaitable[Reading]]


def measure(
    name: str, pid: int, read: Reader, address: str, rate: float, options: argparse.Namespace
) -> None:
    each = round(rate * options.seconds)
    start, cpu_start = time.monotonic(), cpu_seconds(pid)
    reading = uvloop.run(read(address, options.streams, each))
    end, cpu, tokens = time.monotonic(), cpu_seconds(pid) - cpu_start, each * options.streams
    relayed = (tokens - options.streams) / (end - reading.first_at)
    age = f"{statistics.median(reading.ages):.0f} ms" if reading.ages else ""
    print(
        f"{name:16} {rate * options.streams:9,.0f} {relayed:9,.0f} {cpu / (end - start):6.2f}"
        f" {tokens / cpu:14,.0f} {tokens / reading.messages:16.1f} {age:>12} {reading.first_at - start:8.1f} s",
        flush=True,
    )


def fetch_tokenizer() -> str:
    files = ("tokenizer.json", "tokenizer_config.json", "config.json")
    return os.path.commonpath([huggingface_hub.hf_hub_download(TOKENIZER, name) for name in files])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[5, 50, 75], help="tokens a second on each stream"
    )
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--replicas", type=int, default=8)
    options = parser.parse_args()
    os.environ[TOKEN_VARIABLE] = secrets.token_hex()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    folder = fetch_tokenizer()

    for prompt_tokens in (1000, 4000):
        few, many = (time_choices(replicas, prompt_tokens) * 1000 for replicas in (8, 1000))
        print(f"placing {prompt_tokens:,} tokens: {many:.2f} ms among 1,000 replicas, {few:.2f} ms among 8")
    print(
        "router           offered/s  tokens/s  cores  tokens/CPU s.  tokens/message   oldest age    opening"
    )
    for rate in options.rates:
        with (
            child(serve_replicas, options.replicas, rate, options.streams) as (_, addresses),
            child(serve_router, folder, addresses) as (pid, (address, url)),
        ):
            measure("crossfeed gRPC", pid, read_grpc, address, rate, options)
            measure("crossfeed HTTP", pid, read_http, url, rate, options)
        if VLLM_ROUTER.exists():
            with (
                child(serve_completions, rate, options.streams) as (_, worker),
                vllm_router(worker) as (pid, url),
            ):
                measure("vllm-router HTTP", pid, read_http, url, rate, options)


if __name__ == "__main__":
    main()
