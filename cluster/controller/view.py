"""The cluster view: builds it, streams it to routers, and receives their reports."""

import asyncio
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from crossfeed.cluster.controller.folder_revisions import ROUTER_FILES
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.groups.link_probe import LinkProber
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.release import Release
from crossfeed.core.errors import format_bytes
from crossfeed.core.protocol.heartbeat import TrafficReport
from crossfeed.core.protocol.roles import Role
from crossfeed.proto import admin_pb2
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto.control_pb2_grpc import ControllerServiceServicer

# A large model's expert heat map has 15,000 cells, and a role's groups all see much the same traffic.
_HEAT_MAPS_PER_ROLE = 2
_FILE_PIECE_BYTES = 2**20
_ROUTER_TIMEOUT_SECONDS = 10.0  # a router that has not reported for this long is not waited for


def build_view(
    desired: DesiredState,
    older: Sequence[Release],
    groups: Sequence[Group],
    status: admin_pb2.GetStatusResponse,
    advised_backlog: int | None = None,
) -> pb.ClusterView:
    deployment = desired.release.deployment
    view = pb.ClusterView(
        router_settings=deployment.router.with_default_backlog(advised_backlog).model_dump_json(),
        failure_seconds=deployment.failures.timeout,
        status=status,
    )
    view.models.extend(_served_model(release, groups) for release in (desired.release, *older))
    heat_maps: Counter[Role] = Counter()
    link_speeds = _link_speeds(status)
    for group in groups:
        heat_maps[group.record.role] += bool(group.serves and group.experts)
        view.groups.append(
            _group_view(group, heat_maps[group.record.role] <= _HEAT_MAPS_PER_ROLE, link_speeds[group.name])
        )
    return view


def describe_links(
    links: LinkProber, serving: Collection[str], slow_below: float, status: admin_pb2.GetStatusResponse
) -> None:
    for (source, destination), speed in links.speeds.items():
        if source in serving and destination in serving:
            slow = speed < slow_below and source != destination  # no KV moves within a group
            status.links.add(source=source, destination=destination, bytes_per_second=speed, slow=slow)
            if slow:
                status.warnings.append(
                    f"the link from {source} to {destination} is slow: {format_bytes(int(speed))}/s, below "
                    f"failures.slow_link ({format_bytes(int(slow_below))}/s); "
                    "UCX may be using TCP, which `crossfeed doctor` checks"
                )
    status.warnings.extend(links.faults.values())


def _link_speeds(status: admin_pb2.GetStatusResponse) -> dict[str, float]:
    """Returns each group's median link speed. A group with no measured link counts as infinitely fast."""
    speeds = defaultdict(list)
    for link in status.links:
        for end in (link.source, link.destination):
            speeds[end].append(link.bytes_per_second)
    return defaultdict(lambda: math.inf, {name: statistics.median(each) for name, each in speeds.items()})


def _served_model(release: Release, groups: Sequence[Group]) -> pb.ServedModel:
    facts, deployment = release.facts, release.deployment
    serving = [group.record for group in groups if group.serves]
    infos = [record.engine_info for record in serving if record.release.model_id == release.model_id]
    return pb.ServedModel(
        id=release.model_id,
        names=deployment.served_names or [deployment.model],
        folder=str(facts.folder),
        vocab_size=facts.vocab_size,
        eos_token_ids=facts.eos_token_ids,
        max_context=min((info.max_context for info in infos if info), default=facts.max_context),
        capabilities=facts.capabilities,
    )


def _group_view(group: Group, with_heat_map: bool, link_speed: float) -> pb.GroupView:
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
        status.ranks.add(pid=rank.info.pid, host=rank.info.host, device=release.kind, role=rank.role or "")
    view = pb.GroupView(model=release.model_id, has_ring_buffers=release.facts.has_ring_buffers)
    if group.serves:
        _add_step_times(group, status, view)
    if group.serves and (engine_info := record.engine_info):
        if engine_info.max_graph_tokens is not None:
            status.max_graph_tokens = engine_info.max_graph_tokens
        status.all_to_all, status.moe_backend = engine_info.all_to_all, engine_info.moe_backend
        view.addresses.extend(rank.address for rank in record.ranks if rank.address)
        view.page_size, view.max_running = engine_info.page_size, engine_info.max_running
        view.transfer_format, view.lookahead = group.transfer_format, engine_info.lookahead
        view.extra_decode_tokens = engine_info.extra_decode_tokens
        if engine_info.supports_peer_fetch:
            view.pull_tokens_per_second = link_speed / engine_info.kv_bytes_per_token
        if group.experts:
            status.expert_imbalance = group.experts.imbalance
            status.expert_load.extend(
                admin_pb2.ExpertLoad(tokens=row) for row in group.experts.tokens if with_heat_map
            )
    view.status.CopyFrom(status)
    return view


def _add_step_times(group: Group, status: admin_pb2.GroupStatus, view: pb.GroupView) -> None:
    for rank, step_time in group.step_times.items():
        status.ranks[rank].step_seconds, status.ranks[rank].peer_wait_seconds = step_time
    for straggler in sorted(group.stragglers, key=lambda each: each.slowdown):
        status.slowdown = straggler.slowdown
        if straggler.rank is not None:
            status.ranks[straggler.rank].slowdown = straggler.slowdown
        if not straggler.probing:
            view.slowdowns.update(dict.fromkeys(straggler.replicas, straggler.slowdown))


class _RouterConnection:
    def __init__(self) -> None:
        self.report = pb.RouterReport()
        self.reported_at = time.monotonic()
        self.changed = asyncio.Event()
        self.has_left = False


class ViewPublisher(ControllerServiceServicer):
    def __init__(self, on_report: Callable[[str, TrafficReport | None], None]) -> None:
        self.view = pb.ClusterView()
        self._on_report = on_report
        self._routers: set[_RouterConnection] = set()

    def publish(self, view: pb.ClusterView) -> None:
        view.version = self.view.version
        if view != self.view:
            view.version = max(self.view.version + 1, time.time_ns() // 1000)  # above an earlier controller's
            self.view = view
            for router in self._routers:
                router.changed.set()

    @property
    def acked_version(self) -> float:
        """The newest view version that every connected router has acknowledged."""
        return min((each.report.version for each in self._recent() if not each.has_left), default=math.inf)

    @property
    def busy_models(self) -> set[str]:
        """The ids of the models for which some router has unfinished requests."""
        return {model for each in self._recent() for model, count in each.report.requests.items() if count}

    async def Watch(
        self, reports: AsyncIterator[pb.RouterReport], context: object
    ) -> AsyncIterator[pb.ClusterView]:
        router = _RouterConnection()
        self._routers.add(router)
        listener = asyncio.create_task(self._listen(reports, router))
        listener.add_done_callback(lambda _: router.changed.set())
        try:
            while not listener.done():
                router.changed.clear()
                yield self.view
                await router.changed.wait()
        finally:
            listener.cancel()
            # Its streams may go on, there or on another router, before any report shows them again.
            router.has_left = True
            asyncio.get_running_loop().call_later(_ROUTER_TIMEOUT_SECONDS, self._routers.discard, router)

    async def FetchFiles(
        self, request: pb.FetchFilesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.FilePiece]:
        folders = {model.id: Path(model.folder) for model in self.view.models}
        if request.model not in folders:
            await context.abort(grpc.StatusCode.NOT_FOUND, "that model is no longer served")
        for piece in _file_pieces(folders[request.model]):
            yield piece

    async def _listen(self, reports: AsyncIterator[pb.RouterReport], router: _RouterConnection) -> None:
        async for report in reports:
            router.report, router.reported_at = report, time.monotonic()
            values: list[Any] = [getattr(report.traffic, name) for name in TrafficReport._fields]
            self._on_report(str(id(router)), TrafficReport(*values) if report.HasField("traffic") else None)

    def _recent(self) -> list[_RouterConnection]:
        now = time.monotonic()
        return [router for router in self._routers if now - router.reported_at < _ROUTER_TIMEOUT_SECONDS]


def _file_pieces(folder: Path) -> Iterator[pb.FilePiece]:
    for path in (path for pattern in ROUTER_FILES for path in folder.glob(pattern)):
        if not path.name.endswith(".index.json"):
            name, content = str(path.relative_to(folder)), path.read_bytes()
            for start in range(0, len(content) or 1, _FILE_PIECE_BYTES):
                yield pb.FilePiece(name=name, content=content[start : start + _FILE_PIECE_BYTES])
