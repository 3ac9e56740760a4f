"""The cluster as routers are told it."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.groups.link_probe import LinkProber
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.release import Release
from crossfeed.core.errors import format_bytes
from crossfeed.core.protocol.roles import Role
from crossfeed.proto import admin_pb2
from crossfeed.proto.control_pb2 import ClusterView, GroupView, ServedModel

# A large model's map has 15,000 cells, and a role's groups all see much the same traffic.
_HEAT_MAPS_PER_ROLE = 2


def build_view(
    intent: DesiredState,
    older: Sequence[Release],
    groups: Sequence[Group],
    status: admin_pb2.GetStatusResponse,
) -> ClusterView:
    deployment = intent.release.deployment
    view = ClusterView(
        router_settings=deployment.router.model_dump_json(),
        failure_seconds=deployment.failures.timeout,
        status=status,
    )
    view.models.extend(_model(release, groups) for release in (intent.release, *older))
    heat_maps: Counter[Role] = Counter()
    link_speeds = _link_speeds(status)
    for group in groups:
        heat_maps[group.record.role] += bool(group.serves and group.experts)
        view.groups.append(
            _group(group, heat_maps[group.record.role] <= _HEAT_MAPS_PER_ROLE, link_speeds[group.name])
        )
    return view


def describe_links(
    links: LinkProber, serving: Collection[str], floor: float, status: admin_pb2.GetStatusResponse
) -> None:
    for (source, destination), speed in links.speeds.items():
        if source in serving and destination in serving:
            slow = speed < floor and source != destination  # no request's state moves within a group
            status.links.add(source=source, destination=destination, bytes_per_second=speed, slow=slow)
            if slow:
                status.warnings.append(
                    f"the link from {source} to {destination} is slow: {format_bytes(int(speed))}/s, below "
                    f"failures.slow_link ({format_bytes(int(floor))}/s); "
                    "UCX may be using TCP, which `crossfeed doctor` checks"
                )
    status.warnings.extend(links.faults.values())


def _link_speeds(status: admin_pb2.GetStatusResponse) -> dict[str, float]:
    """The median of each group's links. Until one is measured, a link counts as fast."""
    speeds = defaultdict(list)
    for link in status.links:
        for end in (link.source, link.destination):
            speeds[end].append(link.bytes_per_second)
    return defaultdict(lambda: math.inf, {name: statistics.median(each) for name, each in speeds.items()})


def _model(release: Release, groups: Sequence[Group]) -> ServedModel:
    facts, deployment = release.facts, release.deployment
    own = [
        group.record for group in groups if group.serves and group.record.release.model_id == release.model_id
    ]
    return ServedModel(
        id=release.model_id,
        names=deployment.served_names or [deployment.model],
        folder=str(facts.folder),
        vocab_size=facts.vocab_size,
        eos_token_ids=facts.eos_token_ids,
        max_context=min(
            (record.started.max_context for record in own if record.started), default=facts.max_context
        ),
        capabilities=facts.capabilities,
    )


def _group(group: Group, with_heat_map: bool, link_speed: float) -> GroupView:
    record, release = group.record, group.record.release
    status = admin_pb2.GroupStatus(
        name=record.name,
        role=record.role,
        state=record.state,
        detail=record.detail,
        tensor_parallel=record.layout.tp_size,
        pipeline_parallel=record.layout.pp_size,
        context_parallel=record.layout.cp_size,
        engine=release.facts.engine,
        revision=release.revision,
    )
    for rank in record.ranks:
        status.ranks.add(
            pid=rank.survey.pid, host=rank.survey.host, device=release.kind, role=rank.role or ""
        )
    view = GroupView(model=release.model_id)
    if group.serves and (started := record.started):
        status.all_to_all = started.all_to_all
        view.addresses.extend(rank.address for rank in record.ranks if rank.address)
        view.page_size, view.max_running = started.page_size, started.max_running
        view.transfer_format, view.lookahead = group.transfer_format, started.lookahead
        if started.lends_prefixes:
            view.pull_tokens_per_second = link_speed / started.kv_bytes_per_token
        if group.experts:
            status.expert_imbalance = group.experts.imbalance
            status.expert_load.extend(
                admin_pb2.ExpertLoad(tokens=row) for row in group.experts.tokens if with_heat_map
            )
    view.status.CopyFrom(status)
    return view
