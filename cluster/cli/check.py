"""`crossfeed check` and `crossfeed download`, which prepare a deployment without starting it."""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.planning.gpus import TOTAL_MIB, find_gpu
from crossfeed.core.errors import SetupError, format_bytes

if TYPE_CHECKING:
    from crossfeed.cluster.planning.memory_estimate import MemoryEstimate

_ROWS = {
    "weights": "weight_bytes",
    "ring buffers and snapshots": "ring_bytes",
    "sampler tables": "sampler_bytes",
    "page table": "page_table_bytes",
    "working memory (estimate)": "estimated_working_bytes",
    "CUDA graphs (estimate)": "estimated_graph_bytes",
    "all-to-all buffers": "all_to_all_bytes",
    "KV cache": "kv_bytes",
    "KV cache, in tokens": "kv_tokens",
    "CPU offload": "host_bytes",
    "CPU offload, in tokens": "host_tokens",
}


def check(
    model: options.Model = None,
    file: options.FileOrValues = None,
    assignments: options.Assignments = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    engine: Annotated[str | None, Option(help="native or vllm.", show_default="native")] = None,
    gpu: Annotated[str | None, Option(help=f"Each rank's GPU: {', '.join(TOTAL_MIB)}.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Validate a deployment, and say whether it fits a GPU. Fetches no weights."""
    from crossfeed.cluster.deployment.helm_values import load_values

    values = load_values(file, assignments or (), model=model, prefill=prefill, decode=decode, engine=engine)
    deployment, gpu_spec = values.deployment, None if gpu is None else find_gpu(gpu, values.gpus_per_node)
    if gpu_spec and deployment.engine != "native":
        raise SetupError("--gpu works only for engine: native; vLLM measures its memory as it starts")

    from crossfeed.cluster.planning.engines import resolve_spec
    from crossfeed.cluster.planning.memory_estimate import estimate_memory
    from crossfeed.cluster.planning.native_spec import NativeEngineSpec
    from crossfeed.cluster.simulator.hardware import roles_in_use

    log_progress()
    values.warn_of_unfit_workers(gpu_spec.architecture if gpu_spec else None)
    # A role that starts empty is sized as the group that the autoscaler would start.
    started = {
        role.value: deployment.section(role).model_copy(update={"groups": 1})
        for role in roles_in_use(deployment)
    }
    spec = resolve_spec(deployment.model_copy(update=started))
    if not isinstance(spec, NativeEngineSpec):
        _report_on_vllm(deployment.model, spec.facts.dtype, as_json)
        return
    result = estimate_memory(spec, gpu_spec)
    spec.verify_headers()
    roles = [replace(each, groups=getattr(deployment, each.role).groups) for each in result.roles]
    result = replace(result, roles=roles)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print_report(result)
    if result.fits is False:
        raise SetupError(_explain_no_fit(result))


def download(
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.", show_default="main")] = None,
    engine: Annotated[str | None, Option(help="native or vllm.", show_default="native")] = None,
) -> None:
    """Fetch and verify a checkpoint ahead of time, and print its folder."""
    from crossfeed.cluster.deployment import load_deployment

    deployment = load_deployment(file, assignments or (), model=model, revision=revision, engine=engine)

    from crossfeed.cluster.planning import vllm_spec
    from crossfeed.cluster.planning.native_spec import complete_checkpoint, find_draft
    from crossfeed.cluster.planning.speculation import resolve_speculation
    from crossfeed.models.checkpoint import Checkpoint, fetch_config

    log_progress()
    location, folder = fetch_config(deployment.model, deployment.revision, recheck=True)
    if deployment.engine == "vllm":
        vllm_spec.resolve_spec(deployment).fetch(recheck=True)
    else:
        draft, draft_folder = find_draft(deployment, recheck=True)
        speculation = resolve_speculation(deployment.speculation, location, folder, draft_folder)
        checkpoint = Checkpoint(folder, speculation=speculation, draft=draft_folder)
        complete_checkpoint(checkpoint, location, draft, deployment, recheck=True)
    print(folder)


def _report_on_vllm(model: str, dtype: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": model, "engine": "vllm", "dtype": dtype, "fits": None}, indent=2))
    else:
        print(f"{model} in {dtype}, on vLLM")
        print("The deployment is valid. vLLM checks the model, engine_args and its memory as it starts.")


def _print_report(result: "MemoryEstimate") -> None:
    print(f"{result.model} in {result.dtype}, with {result.kv_bytes_per_token:,} bytes of KV per token")
    print()
    _print_row("each rank", [f"{role.role} {role.groups}x{role.ranks}" for role in result.roles])
    if any(role.tensor_parallel * role.pipeline_parallel > 1 for role in result.roles):
        _print_row(
            "tensor x pipeline",
            [f"{role.tensor_parallel} x {role.pipeline_parallel}" for role in result.roles],
        )
    if any(role.context_parallel > 1 for role in result.roles):
        _print_row("context parallel", [str(role.context_parallel) for role in result.roles])
    for key in ("max_running", "max_step_tokens"):
        _print_row(key, [f"{getattr(role, key):,}" for role in result.roles])
    for label, field in _ROWS.items():
        values = [getattr(role.each_rank, field) for role in result.roles]
        show = format_bytes if field.endswith("bytes") else "{:,}".format
        if any(values):
            _print_row(label, ["-" if value is None else show(value) for value in values])

    if result.fits:
        count = sum(max(role.groups, 1) * role.ranks for role in result.roles)
        print(f"\nIt fits {count} x {result.gpu}. Prompt and output may total {result.max_context:,} tokens.")
    elif result.fits is None:
        print("\nThe deployment is valid. Add --gpu to see whether it fits.")
    print(end="", flush=True)


def _print_row(label: str, cells: list[str]) -> None:
    print(f"{label:<26}" + "".join(f"{cell:>16}" for cell in cells))


def _explain_no_fit(result: "MemoryEstimate") -> str:
    lines = [
        f"{role.role} does not fit: {role.each_rank.problem}"
        for role in result.roles
        if role.each_rank.problem
    ]
    layout = result.smallest_layout
    if layout is None:
        return "\n".join([*lines, f"No layout fits on {result.gpu} with these limits."])
    failing = next(role for role in result.roles if role.each_rank.problem)
    changes = [
        f"{failing.role}.{key}={getattr(layout, key)}"
        for key in ("tensor_parallel", "pipeline_parallel", "max_step_tokens")
        if getattr(layout, key) != getattr(failing, key)
    ]
    advice = f"the smallest layout that fits has {layout.ranks} rank(s) per group"
    advice = f"With {' and '.join(changes)}, {advice}" if changes else advice.capitalize()
    return "\n".join([*lines, f"{advice}, with a KV cache of {layout.kv_tokens:,} tokens on each rank."])
