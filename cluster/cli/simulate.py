"""`crossfeed simulate` and `crossfeed profile`."""

import json
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.planning.gpus import TOTAL_MIB, find_gpu
from crossfeed.core.errors import SetupError

if TYPE_CHECKING:
    from crossfeed.cluster.deployment import Deployment
    from crossfeed.cluster.simulator.hardware import Hardware


def simulate(
    trace: Annotated[Path, Option(help="Requests to replay: Mooncake's, Azure's, or from --record-trace.")],
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    gpu: Annotated[
        str | None,
        Option(help=f"Estimate step costs for one of: {', '.join(TOTAL_MIB)}.", show_default="h200"),
    ] = None,
    profile: Annotated[Path | None, Option(help="Use step costs that `crossfeed profile` measured.")] = None,
    speed: Annotated[float, Option(help="Replay the trace this many times as fast.")] = 1.0,
    compare: Annotated[bool, Option("--compare", help="Run each of the three policies.")] = False,
    search: Annotated[
        bool, Option("--search", help="Find the cheapest fixed layout that meets the targets.")
    ] = False,
    report: Annotated[Path | None, Option(help="Also write an HTML file with charts.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay a trace against a deployment, in simulated time. Needs no GPU and no weights."""
    from crossfeed.cluster.deployment import load_deployment
    from crossfeed.cluster.simulator.report import as_html, as_text
    from crossfeed.cluster.simulator.study import study
    from crossfeed.cluster.traces.files import read_trace

    if not 0 < speed < math.inf:
        raise SetupError(f"--speed must be above 0, not {speed:g}")
    if report and not report.parent.is_dir():
        raise SetupError(f"cannot write {report}: there is no folder {report.parent}")
    deployment = load_deployment(file, assignments or (), model=model, prefill=prefill, decode=decode)
    if keys := deployment.cache_tiers:
        raise SetupError(
            f"the simulator has no CPU offload or peer prefix fetch: leave out {' and '.join(keys)}"
        )
    log_progress()
    logging.getLogger("crossfeed.cluster.autoscaler").setLevel(logging.ERROR)  # the result has its decisions
    requests = read_trace(trace).faster(speed)
    result = study(deployment, requests, _hardware(deployment, gpu, profile), compare, search)
    print(json.dumps(result.as_json(), indent=2) if as_json else as_text(result))
    if report:
        options.write_output(report, as_html(result))


@connected
def profile(
    connection: Connection,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Where to write it.", show_default="stdout")
    ] = None,
    model: options.DeploymentName = "",
) -> None:
    """Save the step costs that a running cluster has measured, for `simulate --profile`."""
    with connection.client(model) as client:
        text = client.profile()
    if output:
        options.write_output(output, text + "\n")
    else:
        print(text)


def _hardware(deployment: "Deployment", gpu: str | None, profile: Path | None) -> "Hardware":
    from crossfeed.cluster.simulator.hardware import Measured, read_profile

    if profile and gpu:
        raise SetupError("give --gpu or --profile, not both: a profile already describes its hardware")
    if profile:
        return Measured(read_profile(profile), str(profile), deployment)
    gpu_spec = find_gpu(gpu or "h200")

    from crossfeed.cluster.simulator.estimate import Estimated  # imports torch, which takes seconds

    return Estimated(deployment, gpu_spec)
