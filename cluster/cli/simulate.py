"""`crossfeed simulate` and `crossfeed profile`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crossfeed.cluster.cli import options, traffic
from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.planning.gpus import TOTAL_MIB, find_gpu
from crossfeed.core.errors import SetupError

if TYPE_CHECKING:
    from crossfeed.cluster.deployment.helm_values import HelmValues
    from crossfeed.cluster.simulator.hardware import Hardware


def simulate(
    model: options.Model = None,
    file: options.FileOrValues = None,
    assignments: options.Assignments = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    gpu: Annotated[
        str | None,
        Option(help=f"Estimate step costs for one of: {', '.join(TOTAL_MIB)}.", show_default="h200"),
    ] = None,
    profile: Annotated[Path | None, Option(help="Use step costs that `crossfeed profile` measured.")] = None,
    doctor: options.DoctorReport = None,
    acceptance: options.Acceptance = None,
    trace: traffic.TraceFile = None,
    speed: traffic.Speed = 1.0,
    rate: traffic.Rate = None,
    prompt_tokens: traffic.Tokens = None,
    output_tokens: traffic.Tokens = None,
    duration: traffic.Duration = None,
    compare: Annotated[bool, Option("--compare", help="Run each of the three policies.")] = False,
    search: Annotated[
        bool, Option("--search", help="Find the cheapest fixed layout that meets the targets.")
    ] = False,
    report: Annotated[Path | None, Option(help="Also write an HTML file with charts.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay traffic against a deployment, in simulated time. Needs no GPU and no weights."""
    from crossfeed.cluster.deployment.helm_values import load_values
    from crossfeed.cluster.simulator.report import as_html, as_text
    from crossfeed.cluster.simulator.simulation import check_duration
    from crossfeed.cluster.simulator.study import study

    options.check_output(report)
    values = load_values(file, assignments or (), model=model, prefill=prefill, decode=decode)
    deployment = values.deployment
    log_progress()
    logging.getLogger("crossfeed.cluster.autoscaler").setLevel(logging.ERROR)  # the result has its decisions
    requests = traffic.load_traffic(trace, speed, rate, prompt_tokens, output_tokens, duration)
    check_duration(requests)
    result = study(deployment, requests, _hardware(values, gpu, profile, doctor, acceptance), compare, search)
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


def _hardware(
    values: "HelmValues", gpu: str | None, profile: Path | None, doctor: Path | None, acceptance: float | None
) -> "Hardware":
    from crossfeed.cluster.simulator.hardware import Measured, read_profile

    if profile:
        for flag, value in (("--gpu", gpu), ("--doctor", doctor), ("--acceptance", acceptance)):
            if value is not None:
                raise SetupError(f"give {flag} or --profile, not both: a profile has its own measurements")
        values.warn_of_unfit_workers(None)
        return Measured(read_profile(profile), str(profile))
    if acceptance is not None and values.deployment.speculation.method == "none":
        raise SetupError("--acceptance needs a speculation.method")
    gpu_spec = find_gpu(gpu or "h200", values.gpus_per_node)
    values.warn_of_unfit_workers(gpu_spec.architecture)

    from crossfeed.cluster.simulator.cost_model.estimated import (
        Estimated,  # imports torch, which takes seconds
    )
    from crossfeed.cluster.simulator.cost_model.links import DoctorFigures, read_doctor_report

    figures = read_doctor_report(doctor) if doctor else DoctorFigures()
    return Estimated(values.deployment, gpu_spec, figures, acceptance or 0.0)
