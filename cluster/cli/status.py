"""`crossfeed status`."""

import dataclasses
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

import crossfeed
from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.core.errors import format_seconds

if TYPE_CHECKING:
    from rich.table import Table

_RANK_COLUMNS = ("host", "pid", "device", "running", "waiting", "pages_held", "pages_cached", "pages_free")
_STATE_COLOURS = {"ready": "green", "failed": "red"}
_MAX_LINKS = 12
_MAX_DECISIONS = 5


@connected
def status(
    connection: Connection,
    model: options.DeploymentName = "",
    as_json: options.AsJson = False,
    deployment: Annotated[
        bool, Option("--deployment", help="Print the deployment in force, as a file. Needs the admin key.")
    ] = False,
) -> None:
    """Show each deployment's groups, ranks and links, and what its controller is doing."""
    if deployment:
        if as_json:
            raise BadParameter("--deployment prints YAML, so it does not go with --json")
        with connection.client(model) as client:
            print(client.deployment(), end="")
        return

    def read(name: str) -> crossfeed.Status:
        with connection.client(name) as client:
            return client.status()

    clusters = [read(model)]
    clusters += [read(name) for name in clusters[0].deployments[1:] if not model]
    if as_json:
        documents = [dataclasses.asdict(cluster) for cluster in clusters]
        print(json.dumps(documents if len(documents) > 1 else documents[0], indent=2))
        return
    for index, cluster in enumerate(clusters):
        print(end="\n\n" if index else "")
        _print_report(cluster)


def _print_report(cluster: crossfeed.Status) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    state = f"ready, with a context of {cluster.max_context} tokens" if cluster.ready else "not ready"
    console.print(
        f"{', '.join(cluster.served_names) or cluster.deployment or 'the cluster'}: {state}", soft_wrap=True
    )
    console.print(_controller(cluster.controller), soft_wrap=True)
    for group in cluster.groups:
        heading = Text.assemble(
            (f"\n{group.name}", "bold"),
            f" ({group.role}): ",
            (group.state, _STATE_COLOURS.get(group.state, "yellow")),
            group.detail and f": {group.detail}",
            (", with a straggler" if group.slowdown else "", "yellow"),
        )
        console.print(heading, soft_wrap=True)
        if facts := "; ".join(_facts(group)):
            console.print(f" {facts}", style="dim", soft_wrap=True)
        if group.ranks:
            console.print(_rank_table(group))

    scaling = cluster.autoscaling
    sections = (
        ("KV links", list(_links(cluster.links)), ""),
        ("Autoscaling", list(_autoscaling(scaling)) if scaling else [], ""),
        (f"Failures ({cluster.controller.failed_groups} in all)", cluster.controller.failures, "red"),
        ("Warnings", cluster.warnings + (scaling.warnings if scaling else []), "yellow"),
    )
    for title, lines, colour in sections:
        if lines:
            console.print(f"\n{title}", style=f"bold {colour}")
            console.print("\n".join(f" {line}" for line in lines), soft_wrap=True)


def _controller(controller: crossfeed.ControllerStatus) -> str:
    if not controller.connected:
        return "The router does not hear from the controller. The groups are as it last heard."
    desired = f"{controller.prefill_groups} prefill and {controller.decode_groups} decode group(s)"
    line = f"Settled at {desired}." if controller.settled else f"Working towards {desired}."
    line += controller.blocked and f" No group is being started: {controller.blocked}"
    return line + (controller.reverted and f" Change {controller.change} was reverted: {controller.reverted}")


def _facts(group: crossfeed.GroupStatus) -> Iterator[str]:
    if group.engine:
        yield f"{group.engine} engine"
    if group.revision:
        yield f"revision {group.revision[:12]}"
    for kind in ("tensor", "pipeline", "context"):
        if (size := getattr(group, f"{kind}_parallel")) > 1:
            yield f"{kind} parallel {size}"
    if group.moe_backend:
        yield f"MoE backend: {group.moe_backend}"
    if group.all_to_all:
        yield f"all-to-all: {group.all_to_all}"
    if (tokens := group.max_graph_tokens) is not None:
        graphs = f"CUDA graphs up to {tokens:,} tokens" if tokens else "no CUDA graphs"
        prompts = "prompts that do not fit" if tokens else "prompts"
        yield graphs + f", so {prompts} go to prefill" * group.only_prompts_in_graphs
    if group.expert_imbalance:
        yield f"the busiest rank has {group.expert_imbalance:.2f}x the mean expert load"


def _rank_table(group: crossfeed.GroupStatus) -> "Table":
    from rich import box
    from rich.table import Column, Table

    names = list(_RANK_COLUMNS)
    if any(rank.host_pages_held + rank.host_pages_cached + rank.host_pages_free for rank in group.ranks):
        names += ["host_pages_cached", "host_pages_free"]
    times = ["step", "peer_wait"] * any(rank.step_seconds for rank in group.ranks)
    columns = (
        Column(name.replace("_", "\n"), justify="right", overflow="fold") for name in ("rank", *names, *times)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for index, rank in enumerate(group.ranks):
        cells = [str(getattr(rank, name)) for name in names]
        cells += [
            format_seconds(round(getattr(rank, f"{name}_seconds"), 4)).replace(" ", "") for name in times
        ]
        table.add_row(str(index), *cells, style="yellow" if rank.slowdown else None)
    return table


def _links(links: list[crossfeed.LinkStatus]) -> Iterator[str]:
    from rich.filesize import decimal

    for link in sorted(links, key=lambda link: link.bytes_per_second)[:_MAX_LINKS]:
        speed = f"{decimal(int(link.bytes_per_second))}/s"
        yield f"{link.source} -> {link.destination}: {speed}" + (" (slow)" if link.slow else "")
    if len(links) > _MAX_LINKS:
        yield f"and {len(links) - _MAX_LINKS} faster ones, which --json lists"


def _autoscaling(scaling: crossfeed.AutoscalingStatus) -> Iterator[str]:
    verb = "advises" if scaling.dry_run else "wants"
    desired = f"{scaling.prefill_groups} prefill and {scaling.decode_groups} decode group(s)"
    yield f"The {scaling.policy} policy {verb} {desired}" + (scaling.reason and f": {scaling.reason}")
    for decision in scaling.decisions[-_MAX_DECISIONS:]:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(decision.time))
        yield f"{when}  {decision.action}, to {decision.groups} {decision.role} group(s): {decision.reason}"
