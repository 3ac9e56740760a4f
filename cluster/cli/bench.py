"""`crossfeed bench`."""

import random
import sys
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import BadParameter, Context, Exit, Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.cluster.cli.progress import progress_bar
from crossfeed.core.errors import SetupError

if TYPE_CHECKING:
    from crossfeed.cluster.bench.endpoints import BenchEndpoint
    from crossfeed.cluster.bench.run import BenchTiming
    from crossfeed.cluster.traces.trace import Trace

_synthetic = partial(Option, rich_help_panel="Synthetic load")
_replay = partial(Option, rich_help_panel="A trace")
_SYNTHETIC_DEFAULTS = {"prompt_tokens": 512, "output_tokens": 128, "shared_tokens": 0, "rate": None}
_TRACE_DEFAULTS = {"speed": 1, "shrink": 1}
_REQUESTS, _CONCURRENCY = 100, 16


@connected
def bench(
    connection: Connection,
    context: Context,
    url: Annotated[
        str | None, Option(help="Measure this OpenAI-compatible server instead, over HTTP.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model name to request.", show_default="the first listed")
    ] = None,
    requests: Annotated[int | None, Option(min=1, show_default=f"{_REQUESTS}, or the whole trace")] = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            help="Maximum concurrent requests.",
            show_default=f"{_CONCURRENCY}, or all of a rate or trace",
        ),
    ] = None,
    prompt_tokens: Annotated[int | None, _synthetic(min=1, show_default="512")] = None,
    output_tokens: Annotated[int | None, _synthetic(min=1, show_default="128")] = None,
    shared_tokens: Annotated[int | None, _synthetic(min=0, help="Length of the shared prefix.")] = None,
    rate: Annotated[float | None, _synthetic(help="Requests per second, with Poisson arrivals.")] = None,
    trace: Annotated[
        Path | None, _replay(metavar="FILE", help="Replay this, as `simulate` reads it.")
    ] = None,
    speed: Annotated[float | None, _replay(help="Replay this many times as fast.")] = None,
    shrink: Annotated[int | None, _replay(min=1, help="Divide its lengths by this.")] = None,
    send: Annotated[Literal["tokens", "text", "chat"], Option(help="What a prompt is sent as.")] = "tokens",
    ignore_eos: Annotated[bool, Option(help="Ignore EOS, so that output lengths are exact.")] = True,
    seed: Annotated[
        int | None, Option(min=0, help="Repeats a run's prompts and times.", show_default="new")
    ] = None,
    target_ttft: Annotated[float, options.duration("The TTFT target for goodput.", "2s")] = 2.0,
    target_itl: Annotated[float, options.duration("The mean ITL (TPOT) target for goodput.", "50ms")] = 0.05,
    as_json: options.AsJson = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write charts.")] = None,
) -> None:
    """Measure TTFT, ITL, throughput and goodput, of this cluster or of any OpenAI-compatible server."""
    from crossfeed.cluster.bench.report import BenchReport, LatencyTargets
    from crossfeed.cluster.signals import run_until_interrupted

    settings = _settings(context.params) | {"url": url, "send": send, "ignore_eos": ignore_eos}
    load = _load(settings)
    if report is not None and (report.is_dir() or not report.parent.is_dir()):
        raise SetupError(f"cannot write {report}: it must be a file in a folder that exists")
    timings: list[BenchTiming] = []
    try:
        run_until_interrupted(_measure(_endpoint(connection, model, settings), load, settings, timings))
    except KeyboardInterrupt:
        if not timings:
            raise
        print(f"Interrupted. This is of the {len(timings)} requests that had ended.", file=sys.stderr)

    result = BenchReport(settings, LatencyTargets(target_ttft, target_itl), timings)
    print(result.as_json() if as_json else result.as_text(), flush=True)
    if report is not None:
        options.write_output(report, result.as_html())
    if not result.summary.succeeded:
        raise SetupError("every request failed")
    if len(timings) < len(load.requests):
        raise Exit(130)


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """The workload's settings, with defaults filled in."""
    trace = given["trace"]
    used, unused = (_TRACE_DEFAULTS, _SYNTHETIC_DEFAULTS) if trace else (_SYNTHETIC_DEFAULTS, _TRACE_DEFAULTS)
    for name in unused:
        if given[name] is not None:
            raise BadParameter(
                f"--{name.replace('_', '-')} has no effect {'with' if trace else 'without'} --trace"
            )
    for name in ("rate", "speed"):
        if given[name] is not None and not given[name] > 0:
            raise BadParameter(f"--{name} must be above 0")
    defaults: dict[str, Any] = {
        "trace": None,
        "requests": None if trace else _REQUESTS,
        "concurrency": None if trace or given["rate"] else _CONCURRENCY,
        **used,
        "seed": random.randrange(2**31),
    }
    settings = {name: default if given[name] is None else given[name] for name, default in defaults.items()}
    return settings | {"trace": trace and str(trace)}


def _load(settings: dict[str, Any]) -> "Trace":
    from crossfeed.cluster.bench.workload import rescaled, synthetic
    from crossfeed.cluster.traces.files import read_trace

    if settings["trace"]:
        return rescaled(
            read_trace(Path(settings["trace"])), settings["requests"], settings["speed"], settings["shrink"]
        )
    if settings["shared_tokens"] > settings["prompt_tokens"]:
        raise BadParameter("--shared-tokens is more than --prompt-tokens")
    return synthetic(
        settings["requests"], seed=settings["seed"], **{name: settings[name] for name in _SYNTHETIC_DEFAULTS}
    )


def _endpoint(
    connection: Connection, model: str | None, settings: dict[str, Any]
) -> AbstractAsyncContextManager["BenchEndpoint"]:
    from crossfeed.cluster.bench.endpoints import over_grpc, over_http
    from crossfeed.cluster.bench.openai_client import OpenAiClient

    how = model, settings["send"] == "chat", settings["ignore_eos"]
    if settings["url"] is None:
        # With no retries, a refusal is counted instead of hidden in a latency.
        return over_grpc(connection.async_client(model=model or "", retries=0), *how)
    if connection.address:
        raise BadParameter("--url and --address name two servers")
    tls = connection.https_context(settings["url"])
    return over_http(
        OpenAiClient(settings["url"], connection.api_key(), tls, connection.tls_server_name), *how
    )


async def _measure(
    connecting: AbstractAsyncContextManager["BenchEndpoint"],
    load: "Trace",
    settings: dict[str, Any],
    timings: "list[BenchTiming]",
) -> None:
    from crossfeed.cluster.bench.run import run
    from crossfeed.cluster.bench.workload import PromptGenerator, PromptKind

    async with connecting as endpoint:
        settings["model"], context, vocab_size = endpoint.served
        longest = max(request.prompt_tokens + request.output_tokens for request in load.requests)
        if context and longest > context:
            remedy = "--shrink" if settings["trace"] else "--prompt-tokens and --output-tokens"
            raise SetupError(
                f"a request has {longest:,} tokens, but the context has {context:,}: see {remedy}"
            )
        prompts = PromptGenerator(load, PromptKind(settings["send"]), vocab_size, settings["seed"])
        await endpoint.send(prompts.warm_up(), 2, lambda: None)  # a wrong key or model fails here, once
        with progress_bar(len(load.requests)) as advance:
            failed = 0

            def ended(timing: "BenchTiming") -> None:
                nonlocal failed
                timings.append(timing)
                failed += timing.error is not None
                advance(failed)

            await run(endpoint, load, prompts, settings["concurrency"], ended)
