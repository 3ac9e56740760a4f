"""The options that give `simulate` and `plan` their traffic: a trace, or Poisson arrivals."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.core.errors import SetupError

if TYPE_CHECKING:
    from crossfeed.cluster.traces.trace import Trace

_MIN_REQUESTS, _MAX_REQUESTS = 300, 2_000_000  # fewer say little of a 95th percentile
_MIN_SECONDS, _SECONDS_PER_OUTPUT_TOKEN = 120, 0.4  # several outputs in a row, so that the batches fill
_PANEL = "Traffic"

TraceFile = Annotated[
    Path | None,
    Option(help="Requests to replay: Mooncake's, Azure's, or from --record-trace.", rich_help_panel=_PANEL),
]
Speed = Annotated[float, Option(help="Replay the trace this many times as fast.", rich_help_panel=_PANEL)]
Rate = Annotated[
    float | None, Option(help="In place of a trace: Poisson arrivals a second.", rich_help_panel=_PANEL)
]
Tokens = Annotated[int | None, Option(min=1, help="Of each request, with --rate.", rich_help_panel=_PANEL)]
Duration = Annotated[float | None, options.duration("How long --rate lasts.", "2m, or more for long outputs")]


def load_traffic(
    trace: Path | None,
    speed: float,
    rate: float | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    duration: float | None,
) -> "Trace":
    from crossfeed.cluster.bench.workload import synthetic
    from crossfeed.cluster.traces.files import read_trace

    for flag, value in (("--speed", speed), ("--rate", rate), ("--duration", duration)):
        if value is not None and not 0 < value < math.inf:
            raise SetupError(f"{flag} must be above 0, not {value:g}")
    if trace:
        if rate or prompt_tokens or output_tokens or duration:
            raise SetupError("give --trace, or --rate with its lengths and --duration, not both")
        return read_trace(trace).faster(speed)
    if not (rate and prompt_tokens and output_tokens):
        raise SetupError("give --trace, or all of --rate, --prompt-tokens and --output-tokens")
    if speed != 1:
        raise SetupError("--speed needs --trace; raise --rate instead")
    seconds = duration or max(_MIN_SECONDS, output_tokens * _SECONDS_PER_OUTPUT_TOKEN, _MIN_REQUESTS / rate)
    if rate * seconds > _MAX_REQUESTS:
        raise SetupError(
            f"--rate {rate:g} for {seconds:g} s is over {_MAX_REQUESTS:,} requests: lower --duration"
        )
    return synthetic(math.ceil(rate * seconds), prompt_tokens, output_tokens, 0, rate, seed=0)
