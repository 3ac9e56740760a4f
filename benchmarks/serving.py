"""What a client sees of one rank over HTTP: TTFT, prefill throughput, ITL at a fixed batch, and Poisson arrivals.

python -m benchmarks.serving SHAPE [--first 32 512] [--prefill 4096] [--batches 1 128] [--rates 10] [--set KEY=VALUE]...
python -m benchmarks.serving SHAPE --write FOLDER, and then --url URL for any OpenAI server that serves that folder

The weights are random. A `-rank` shape has the published widths and formats but an eighth of the experts: one rank's
work in a group of eight, without the all-to-all. The server has default settings. Prompts share a prefix only in
--follow-ups, which times the first token of 200 new tokens after a cached prefix of each length.
--csv adds the rows of --rates to a file, which benchmarks.arrival_curves draws.
"""

import argparse
import asyncio
import csv
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import torch
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shapes import RANK_SHAPES, SHAPES, write_quantized_shape, write_shape
from crossfeed.cluster.bench.endpoints import EndpointModel, HttpEndpoint
from crossfeed.cluster.bench.openai_client import OpenAiClient
from crossfeed.cluster.bench.report import time_per_token
from crossfeed.cluster.bench.run import BenchTiming, run
from crossfeed.cluster.bench.workload import PromptGenerator, PromptKind, synthetic
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from tests.support.published import RELATIVE_SHAPES
from tests.support.serving import serving
from tests.support.tiny_configs import CONFIGS

_TINY = CONFIGS["granite"] | {"max_position_embeddings": 8192}
_ALL_SHAPES = SHAPES | RANK_SHAPES | {"qwen3-30b-fp8": RELATIVE_SHAPES["qwen3-30b-fp8"], "tiny": _TINY}
_SAMPLED = {"temperature": 0.7, "top_p": 0.95}
_TIMED_TOKENS, _SETTLING_TOKENS, _BACKGROUND_TOKENS = 150, 20, 1500
_FOLLOW_UP_TOKENS = 200


class ArrivalFigures(NamedTuple):
    rate: float
    ms_per_token: float
    ttft_p50_ms: int
    ttft_p95_ms: int
    percent_in_graphs: float | None  # of Crossfeed's steps

    def __str__(self) -> str:
        graphs = "" if self.percent_in_graphs is None else f"; {self.percent_in_graphs}% of steps in graphs"
        return f"{self.ms_per_token} ms a token; TTFT {self.ttft_p50_ms} ms, p95 {self.ttft_p95_ms}{graphs}"


@dataclass
class ServingLoad:
    url: str
    server: OpenAiClient
    model: str
    vocab_size: int
    seeds: Iterator[int] = field(default_factory=lambda: iter(range(1, 2**31)))

    async def replay(
        self, trace: Trace, concurrency: int | None = None, **sampling: float
    ) -> list[BenchTiming]:
        endpoint = HttpEndpoint(self.server, EndpointModel(self.model, None, None), False, True, sampling)
        timings: list[BenchTiming] = []
        await run(endpoint, trace, self._prompts(trace), concurrency, timings.append)
        if errors := {timing.error for timing in timings} - {None}:
            raise SystemExit(f"requests failed: {errors}")
        return timings

    async def first_token(self, length: int) -> str:
        """The median of seven, on an idle server."""
        timings = await self.replay(synthetic(8, length, 3, 0, None, 0), concurrency=1)
        return f"{statistics.median(timing.ttft or 0 for timing in timings[1:]) * 1e3:.1f} ms"

    async def follow_up(self, cached: int) -> str:
        """The median of seven, on an idle server. It includes encoding and sending the whole prompt."""
        draw, seconds = random.Random(next(self.seeds)), []
        history = draw.choices(range(self.vocab_size), k=cached)
        await self.server.post("completions", self._body(history, 1))
        for _ in range(7):
            body = self._body(history + draw.choices(range(self.vocab_size), k=_FOLLOW_UP_TOKENS), 1)
            start = time.perf_counter()
            await self.server.post("completions", body)
            seconds.append(time.perf_counter() - start)
        return f"{statistics.median(seconds) * 1e3:.1f} ms"

    async def prefill(self, length: int) -> str:
        """The better of two bursts."""
        burst = synthetic(min(16, 2**17 // length), length, 1, 0, None, 0)
        seconds = min([max(t.sent + t.latency for t in await self.replay(burst)) for _ in range(2)])
        return f"{len(burst.requests) * length / seconds:,.0f} tokens/s"

    async def decode(self, batch: int, context: int, **sampling: float) -> str:
        """One stream's mean ITL. It is the last in the queue, and the others outlast it."""
        prompts = self._prompts(synthetic(batch, context, 1, 0, None, 0))
        bodies = [self._body(prompts[index], _BACKGROUND_TOKENS) | sampling for index in range(batch)]
        others = [asyncio.create_task(self.server.post("completions", body)) for body in bodies[1:]]
        await asyncio.sleep(0.1 + 0.002 * batch)
        options = {"include_usage": True, "continuous_usage_stats": True}
        timed = bodies[0] | {"max_tokens": _TIMED_TOKENS, "stream": True, "stream_options": options}
        arrivals: dict[int, float] = {}
        async for event in self.server.events("completions", timed):
            arrivals.setdefault(event["usage"]["completion_tokens"], time.perf_counter())
        if any(task.done() for task in others):
            raise SystemExit("the batch shrank while it was timed")
        for task in others:
            task.cancel()
        await asyncio.sleep(0.7)
        first = min(count for count in arrivals if count >= _SETTLING_TOKENS)
        return f"{(arrivals[_TIMED_TOKENS] - arrivals[first]) / (_TIMED_TOKENS - first) * 1e3:.2f} ms"

    async def arrivals(self, rate: float, seconds: float) -> ArrivalFigures:
        before = await self._steps()
        timings = await self.replay(chat_trace(rate, seconds), None, **_SAMPLED)
        steps = await self._steps() - before
        p50, p95 = p50_and_p95(timing.ttft or 0 for timing in timings)
        per_token = statistics.mean(filter(None, map(time_per_token, timings)))
        in_graphs = round(100 * steps["graph"] / steps.total(), 1) if steps else None
        return ArrivalFigures(rate, round(per_token * 1e3, 2), round(p50 * 1e3), round(p95 * 1e3), in_graphs)

    async def _steps(self) -> Counter[str]:
        """Crossfeed's steps so far, by mode. Other servers give none."""
        async with aiohttp.request("GET", f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text() if reply.ok else "")
        steps: Counter[str] = Counter()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name == "crossfeed_steps_total":
                steps[sample.labels["mode"]] += int(sample.value)
        return steps

    def _prompts(self, trace: Trace) -> PromptGenerator:
        return PromptGenerator(trace, PromptKind.TOKENS, self.vocab_size, next(self.seeds))

    def _body(self, prompt: object, tokens: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
        }


def p50_and_p95(values: Iterable[float]) -> tuple[float, float]:
    """NumPy interpolates differently, which moves the p95 of a few dozen requests by up to a fifth."""
    quantiles = statistics.quantiles(values, n=20)
    return quantiles[9], quantiles[18]


def chat_trace(rate: float, seconds: float) -> Trace:
    """Poisson arrivals with log-normal lengths, whose medians are 700 tokens in and 160 out."""
    draw, requests, due = random.Random(0), [], 0.0
    while (due := due + draw.expovariate(rate)) < seconds:
        prompt, output = int(draw.lognormvariate(6.55, 0.9)) + 8, int(draw.lognormvariate(5.07, 0.6)) + 8
        requests.append(TraceRequest(due, min(prompt, 6000), min(output, 500), ()))
    return Trace(requests, 1)


async def measure(url: str, vocab_size: int, arguments: argparse.Namespace) -> None:
    async with OpenAiClient(url, None) as server:
        load = ServingLoad(url, server, (await server.model(None))[0], vocab_size)
        warm_up = [TraceRequest(0, length, 24, ()) for length in (9, 100, 700, 3000) * 2]
        await load.replay(Trace(warm_up, 1), None, **_SAMPLED)
        parts: list[tuple[str, list[Any], Callable[[Any], Any]]] = [
            ("TTFT, prompt of {}", arguments.first, load.first_token),
            ("TTFT, follow-up after {}", arguments.follow_ups, load.follow_up),
            ("Prefill, prompts of {}", arguments.prefill, load.prefill),
            ("Decode ITL, batch {}", arguments.batches, lambda batch: load.decode(batch, arguments.context)),
            (
                "Decode ITL with top-p, batch {}",
                arguments.sampled,
                lambda batch: load.decode(batch, arguments.context, **_SAMPLED),
            ),
            ("{:g} requests/s", arguments.rates, lambda rate: load.arrivals(rate, arguments.seconds)),
        ]
        for name, values, part in parts:
            for value in values:
                result = await part(value)
                print(f"| {arguments.shape} | {name.format(value)} | {result} |", flush=True)
                if arguments.csv and isinstance(result, ArrivalFigures):
                    append_row(
                        arguments.csv,
                        {"shape": arguments.shape, "server": arguments.server} | result._asdict(),
                    )


def append_row(path: Path, row: dict[str, object]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def write(shape: str, folder: Path) -> Path:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    folder.mkdir(parents=True, exist_ok=True)
    config = _ALL_SHAPES[shape]
    (write_quantized_shape if "quantization_config" in config else write_shape)(config, folder, device)
    torch.cuda.empty_cache()
    return folder


def parse(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=_ALL_SHAPES)
    for name in ("first", "follow-ups", "prefill", "batches", "sampled", "rates"):
        parser.add_argument(f"--{name}", type=float if name == "rates" else int, nargs="+", default=[])
    parser.add_argument("--context", type=int, default=2048, help="the prompts of --batches and --sampled")
    parser.add_argument("--seconds", type=float, default=15, help="for each of --rates")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--write", type=Path, metavar="FOLDER")
    parser.add_argument("--url")
    parser.add_argument("--csv", type=Path, metavar="FILE")
    parser.add_argument("--server", default="Crossfeed", help="its name in --csv")
    return parser.parse_args(flags)


def main() -> None:
    arguments = parse()
    if arguments.write:
        write(arguments.shape, arguments.write)
        return
    with ExitStack() as stack:
        if not (url := arguments.url):
            folder = write(
                arguments.shape, Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            )
            flags = "--prefill", "0", *(f"--set={setting}" for setting in arguments.set)
            start = time.perf_counter()
            url = stack.enter_context(serving(folder, *flags)).url
            print(f"| {arguments.shape} | Start | {time.perf_counter() - start:.0f} s |", flush=True)
        config = _ALL_SHAPES[arguments.shape]
        uvloop.run(measure(url, config.get("text_config", config)["vocab_size"], arguments))


if __name__ == "__main__":
    main()
