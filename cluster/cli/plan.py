"""`crossfeed plan`."""

import json
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crossfeed.cluster.cli import options, traffic
from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.planning.gpus import TOTAL_MIB, find_gpu
from crossfeed.core.errors import SetupError

if TYPE_CHECKING:
    from crossfeed.cluster.deployment import Deployment

log = logging.getLogger(__name__)

_KEPT_OF_A_ROLE = {"all_to_all", "fp8_dispatch"}
# These stand in for the planned keys while the others are validated. Two ranks admit the EP options.
_ANY_LAYOUT = "{groups: 1, ranks: 2, tensor_parallel: 1, pipeline_parallel: 1, context_parallel: 1}"
_PLACEHOLDERS = f"prefill={_ANY_LAYOUT}", f"decode={_ANY_LAYOUT}", "autoscaling.policy=fixed"
_MTP = {"method": "mtp", "tokens": 2, "max_batch": 128}


def plan(
    gpu: Annotated[str, Option(help=f"One of: {', '.join(TOTAL_MIB)}.")],
    model: options.Model = None,
    gpus_per_node: Annotated[int | None, Option(min=1, show_default="workers.gpus, or 8")] = None,
    ttft: Annotated[float | None, options.duration("The target for TTFT's 95th percentile.")] = None,
    itl: Annotated[float | None, options.duration("The same for a request's mean ITL.")] = None,
    max_gpus: Annotated[
        int | None, Option(min=1, help="Also the autoscaler's limit.", show_default="256")
    ] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", help="Helm values or a deployment file, whose other keys stay.")
    ] = None,
    assignments: options.Assignments = None,
    doctor: options.DoctorReport = None,
    acceptance: options.Acceptance = None,
    trace: traffic.TraceFile = None,
    speed: traffic.Speed = 1.0,
    rate: traffic.Rate = None,
    prompt_tokens: traffic.Tokens = None,
    output_tokens: traffic.Tokens = None,
    duration: traffic.Duration = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Where to write the values.", show_default="stdout")
    ] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML file with charts.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Find the fewest GPUs that meet latency targets, and write Helm values. Needs no GPU and no weights."""
    from crossfeed.cluster.deployment.helm_values import HelmValues, load_values
    from crossfeed.cluster.simulator.simulation import check_duration

    for path in (output, report):
        options.check_output(path)
    _refuse_planned_keys(assignments or [])
    values = load_values(file, [*(assignments or ()), *_PLACEHOLDERS], model=model)
    base = _without_planned_keys(values.deployment, ttft, itl, max_gpus)
    gpu_spec = find_gpu(gpu, gpus_per_node or values.gpus_per_node)
    log_progress()
    logging.getLogger("crossfeed.cluster.autoscaler").setLevel(logging.ERROR)
    requests = traffic.load_traffic(trace, speed, rate, prompt_tokens, output_tokens, duration)
    check_duration(requests)

    from crossfeed.cluster.capacity import report as reports  # these import torch, which takes seconds
    from crossfeed.cluster.capacity.planner import CapacityPlanner
    from crossfeed.cluster.capacity.values_file import as_yaml, helm_values
    from crossfeed.cluster.simulator.cost_model.estimated import Estimated
    from crossfeed.cluster.simulator.cost_model.links import DoctorFigures, read_doctor_report

    figures, bases = read_doctor_report(doctor) if doctor else DoctorFigures(), [base]
    if acceptance is not None and base.speculation.method == "none":
        bases.append(base.model_copy(update={"speculation": base.speculation.model_copy(update=_MTP)}))
    variants = [(each, Estimated(each, gpu_spec, figures, acceptance or 0.0)) for each in bases]
    if variants[-1][1].spec.checkpoint.speculation.has_model:
        variants[-1][1].spec.verify_headers()  # a config may announce a drafter that the shards lack
    found = CapacityPlanner(variants, requests).plan()

    written = text = None
    if not found.problem:
        written = helm_values(found.result.outcome.deployment, found.result.fleet.hardware, values.others)
        HelmValues(found.result.outcome.deployment, written).warn_of_unfit_workers(gpu_spec.architecture)
        given = f"--rate {rate or 0:g} --prompt-tokens {prompt_tokens} --output-tokens {output_tokens}"
        given = f"--trace {trace.name}" + f" --speed {speed:g}" * (speed != 1) if trace else given
        given += f" --duration {duration or 0:g}s" * bool(duration) + f" --acceptance {acceptance}" * bool(
            acceptance
        )
        comments = [f"From `crossfeed plan --gpu {gpu_spec.name} {given}`.", reports.summary(found)]
        if written["workers"].get("rdma") != (values.others.get("workers") or {}).get("rdma"):
            comments.append("Check workers.rdma: it must name your cluster's RDMA devices.")
        text = as_yaml(written, comments)
        if Path(base.model).expanduser().is_dir():
            log.warning(
                "deployment.model is a folder here. Before `helm install`, name the model as the cluster finds it"
            )
    if text and output:
        options.write_output(output, text)
    if report:
        options.write_output(report, reports.as_html(found, text))
    if as_json:
        print(json.dumps(reports.as_json(found, written), indent=2))
    elif text and not output:
        for note in reports.notes(found):
            log.warning(note)
        print(text, end="")
    else:
        print(reports.as_text(found), flush=True)
    if found.problem:
        raise SetupError(found.problem)


def _refuse_planned_keys(assignments: list[str]) -> None:
    from crossfeed.cluster.deployment.sources import read_assignment

    for key, value, origin in (setting for each in assignments for setting in read_assignment(each)):
        is_of_role = key[0] in ("prefill", "decode") and key[-1] not in _KEPT_OF_A_ROLE
        is_of_policy = key[0] == "autoscaling" and key[1:2] in (
            ("policy",),
            ("dry_run",),
            ("prefill",),
            ("decode",),
            ("switch_roles",),
        )
        if value != {} and (is_of_role or is_of_policy or key[0] == "experts"):
            raise SetupError(
                f"{origin}: `plan` chooses this key. Edit its values, and check them with `simulate`"
            )


def _without_planned_keys(
    given: "Deployment", ttft: float | None, itl: float | None, max_gpus: int | None
) -> "Deployment":
    from crossfeed.cluster.deployment import GroupLayout
    from crossfeed.cluster.deployment.autoscaling import RoleScaling, SloTargets
    from crossfeed.cluster.deployment.layout import ExpertsSection

    if given.engine != "native" or given.device == "cpu":
        raise SetupError("`plan` has costs only for the native engine on GPUs")
    if given.router.remote_prefill != "auto" or given.autoscaling.schedule:
        raise SetupError(
            "`plan` chooses the roles and their sizes: leave out router.remote_prefill and autoscaling.schedule"
        )
    if any(value is not None and not 0 < value < math.inf for value in (ttft, itl)):
        raise SetupError("--ttft and --itl must be above 0")
    policy = given.autoscaling
    targets = SloTargets(ttft_p95=ttft or policy.targets.ttft_p95, itl_p95=itl or policy.targets.itl_p95)
    if targets == SloTargets():
        raise SetupError("give a target: --ttft, --itl or both")
    fixed = {"policy": "fixed", "prefill": RoleScaling(), "decode": RoleScaling()}
    policy = policy.model_copy(update={"targets": targets, "max_gpus": max_gpus or policy.max_gpus, **fixed})
    roles = {
        name: GroupLayout(groups=0, **section.model_dump(include=_KEPT_OF_A_ROLE))
        for name, section in (("prefill", given.prefill), ("decode", given.decode))
    }
    return given.model_copy(update={"autoscaling": policy, "experts": ExpertsSection(), **roles})
