"""The admin API: changes, each validated and persisted before its RPC returns, and a group's logs and traces."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import yaml

from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.rank_logs import read_logs
from crossfeed.cluster.controller.model_resolver import ModelResolver
from crossfeed.cluster.controller.remote_code import check_remote_code
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.state.in_place import check_only_weights_differ
from crossfeed.cluster.controller.state.plan import describe_changes, describe_steps
from crossfeed.cluster.controller.state.reconcile import Eviction, GroupPhase, ObservedGroup, preview
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment, parse_deployment
from crossfeed.core.errors import ErrorCode, RequestError, SetupError, format_bytes
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.proto import admin_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

log = logging.getLogger(__name__)

_MAX_GROUPS = 4096
_LOG_WAIT_SECONDS, _LOG_POLL_SECONDS = 10.0, 0.5
_MAX_TRACE_STEPS, _MAX_TRACE_SECONDS, _MAX_TRACE_BYTES = 50, 600, 2**27


class ControllerAdmin(AdminServiceServicer):
    """RPCs raise RequestError, which the server turns into a gRPC status."""

    def __init__(self, controller: Controller, resolver: ModelResolver) -> None:
        self._controller, self._resolver = controller, resolver
        self._applying = asyncio.Lock()

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.GetStatusResponse:
        return self._controller.publisher.view.status

    async def GetProfile(self, request: pb.GetProfileRequest, context: object) -> pb.GetProfileResponse:
        manager = self._controller.manager
        try:
            profile = self._controller.scaler.profile(manager.live, manager.links.speeds.values())
        except SetupError as error:
            raise _failed_precondition(str(error)) from None
        return pb.GetProfileResponse(profile=profile)

    async def GetDeployment(
        self, request: pb.GetDeploymentRequest, context: object
    ) -> pb.GetDeploymentResponse:
        desired = self._controller.desired
        keys = desired.in_force.model_dump(mode="json") | {"revision": desired.release.facts.commit}
        return pb.GetDeploymentResponse(deployment=yaml.safe_dump(keys, sort_keys=False, allow_unicode=True))

    async def GetLogs(self, request: pb.GetLogsRequest, context: object) -> pb.GetLogsResponse:
        manager, deadline = self._controller.manager, time.monotonic() + _LOG_WAIT_SECONDS * request.wait
        records = {
            each.name: each for each in (*manager.stopped, *(g.record for g in manager.groups.values()))
        }
        if not (record := records.get(request.group)):
            raise _no_such_group(request.group, list(records))
        wanted = _ranks(record, request)
        while True:
            has_ended = all(group.record is not record for group in manager.live)
            placed = [rank for rank in wanted if rank < len(record.ranks)]
            page = await read_logs(record, placed, request.cursor, has_ended)
            if page.lines or page.more or page.ended or time.monotonic() >= deadline:
                return page
            await asyncio.sleep(_LOG_POLL_SECONDS)

    async def Trace(self, request: pb.TraceRequest, context: object) -> pb.TraceResponse:
        group = self._find(request.group)
        ranks = _ranks(group.record, request)
        if not 1 <= request.steps <= _MAX_TRACE_STEPS:
            raise RequestError(f"the steps must be between 1 and {_MAX_TRACE_STEPS}, not {request.steps}")
        if not 0 < request.wait_seconds <= _MAX_TRACE_SECONDS:
            raise RequestError(f"the wait must be above 0 and at most {_MAX_TRACE_SECONDS} s")
        if not group.serves or group.tracing:
            raise _failed_precondition(
                f"{group.name} is {'being traced' if group.serves else 'still starting'}"
            )
        try:
            # The ranks go on if the caller leaves, and so must their longer heartbeat timeout.
            traces = await asyncio.shield(group.trace(ranks, request.steps, request.wait_seconds))
        except GroupFailure as failure:
            raise _failed_precondition(str(failure)) from None
        if (size := sum(map(len, traces))) > _MAX_TRACE_BYTES:
            raise _failed_precondition(
                f"the trace has {format_bytes(size)}, above the limit of {format_bytes(_MAX_TRACE_BYTES)}; "
                "record fewer steps, or one rank"
            )
        return pb.TraceResponse(
            ranks=[
                pb.RankTrace(rank=rank, gzipped_json=trace) for rank, trace in zip(ranks, traces, strict=True)
            ]
        )

    async def Scale(self, request: pb.ScaleRequest, context: object) -> pb.ScaleResponse:
        sizes = {Role.PREFILL: request.prefill_groups} if request.HasField("prefill_groups") else {}
        sizes |= {Role.DECODE: request.decode_groups} if request.HasField("decode_groups") else {}
        if not sizes:
            raise RequestError("give a number of prefill groups, of decode groups, or both")
        return pb.ScaleResponse(plan=await self._commit(self._resized(sizes), request.dry_run))

    async def Drain(self, request: pb.DrainRequest, context: object) -> pb.DrainResponse:
        group, desired = self._find(request.group), self._controller.desired
        record = group.record
        role = record.next_role or record.role
        is_leaving = record.must_leave or self._observe(group).phase is GroupPhase.DRAINING
        desired = (
            self._resized({role: desired.groups[role] - 1})
            if request.shrink and not is_leaving
            else desired.scaled({})
        )

        def evict() -> None:
            record.eviction = record.eviction if record.must_leave else Eviction.ASKED

        altered = self._observe(group)._replace(eviction=Eviction.ASKED, needs_update=False)
        return pb.DrainResponse(plan=await self._commit(desired, request.dry_run, altered, evict))

    async def Switch(self, request: pb.SwitchRequest, context: object) -> pb.SwitchResponse:
        group, desired = self._find(request.group), self._controller.desired
        record = group.record
        if request.role not in list(Role):
            raise RequestError(f"the role must be prefill or decode, not {request.role!r}")
        role = Role(request.role)
        if role is (record.next_role or record.role):
            return pb.SwitchResponse(plan=await self._commit(desired.scaled({}), request.dry_run))
        if Capability.SWITCH_ROLE not in record.release.facts.capabilities:
            raise _failed_precondition(
                f"a group of the {record.release.facts.engine} engine cannot switch roles; use `scale`"
            )
        if record.state is not GroupState.READY or record.eviction:
            raise _failed_precondition(
                f"{group.name} is {'leaving' if record.eviction else record.state}; only a ready group can switch"
            )
        sizes = desired.groups
        desired = self._resized({record.role: sizes[record.role] - 1, role: sizes[role] + 1})
        altered = self._observe(group)._replace(role=role, phase=GroupPhase.SWITCHING)
        plan = await self._commit(desired, request.dry_run, altered, lambda: group.begin_switch(role))
        return pb.SwitchResponse(plan=plan)

    async def Apply(self, request: pb.ApplyRequest, context: object) -> pb.ApplyResponse:
        try:
            deployment = parse_deployment(request.deployment, request.file_name or "the deployment")
            plan = await self.apply(deployment, request.dry_run, by_call=True, in_place=request.in_place)
            return pb.ApplyResponse(plan=plan)
        except SetupError as error:
            raise RequestError(str(error)) from None

    async def apply(
        self, deployment: Deployment, dry_run: bool = False, by_call: bool = False, in_place: bool = False
    ) -> pb.Plan:
        """Applies a new deployment. If it raises, nothing has changed."""
        async with self._applying:
            current = self._controller.desired.release
            if by_call:
                check_remote_code(self._controller.deployment, deployment)
            release = await self._resolver.resolve(deployment, current=current)
            if by_call:  # the same branch may now name another commit
                check_remote_code(current.pinned, release.pinned)
            desired = await self._in_place(release) if in_place else self._controller.desired.applied(release)
            changes = describe_changes(self._controller.desired, desired)
            plan = await self._commit(desired, dry_run)
        plan.steps[:0] = changes
        return plan

    async def _in_place(self, release: Release) -> DesiredState:
        controller = self._controller
        check_only_weights_differ(controller.desired, release)
        await self._resolver.check_tensors(release)
        desired = controller.desired
        check_only_weights_differ(desired, release)  # a rollback may have come in between
        return desired.applied_in_place(release, [group.name for group in controller.updatable(release)])

    async def _commit(
        self,
        desired: DesiredState,
        dry_run: bool,
        altered: ObservedGroup | None = None,
        alter: Callable[[], None] = lambda: None,
    ) -> pb.Plan:
        """Plans a change and, unless it is a dry run, commits it. `altered` is the group as `alter` leaves it."""
        controller = self._controller
        observed = [
            altered if altered and altered.name == group.name else group
            for group in controller.observe(desired)
        ]
        steps = describe_steps(preview(observed, controller.goal(desired)))
        if dry_run:
            return pb.Plan(steps=steps)
        log.info("Change %d: %s", desired.change, "; ".join(steps) or "no group is affected")
        alter()
        controller.blocked.clear()  # a change gets its own try
        controller.set_desired(desired)
        await controller.save()
        return pb.Plan(steps=steps, change=desired.change)

    def _resized(self, sizes: Mapping[Role, int]) -> DesiredState:
        desired = self._controller.desired
        if desired.release.autoscales:
            raise _failed_precondition(
                "the autoscaler sets the number of groups; change its bounds, or its policy, with `apply`"
            )
        for role, size in sizes.items():
            if not 0 <= size <= _MAX_GROUPS:
                raise RequestError(
                    f"the number of {role} groups must be between 0 and {_MAX_GROUPS}, not {size}"
                )
            if not size and role in desired.release.essential_roles:
                raise _failed_precondition(f"no {role} group would be left, and no request could be served")
        return desired.scaled(sizes)

    def _find(self, name: str) -> Group:
        groups = {group.name: group for group in self._controller.manager.live}
        if name not in groups:
            raise _no_such_group(name, list(groups))
        return groups[name]

    def _observe(self, group: Group) -> ObservedGroup:
        return self._controller.observe_group(group, self._controller.desired)


def _ranks(record: GroupRecord, request: pb.GetLogsRequest | pb.TraceRequest) -> Sequence[int]:
    ranks = range(record.layout.ranks)
    if not request.HasField("rank"):
        return ranks
    if request.rank not in ranks:
        raise RequestError(f"{record.name} has no rank {request.rank}; its last is {ranks[-1]}")
    return [request.rank]


def _no_such_group(name: str, names: Sequence[str]) -> RequestError:
    return RequestError(
        f"there is no group {name!r}; there are {', '.join(names) or 'none'}", ErrorCode.NOT_FOUND
    )


def _failed_precondition(message: str) -> RequestError:
    return RequestError(message, ErrorCode.FAILED_PRECONDITION)
