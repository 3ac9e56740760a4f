"""The admin API: scale, drain, switch and apply. A change is validated and persisted before the RPC returns."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.model_resolver import ModelResolver
from crossfeed.cluster.controller.remote_code import check_remote_code
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.reconcile import Eviction, GroupPhase, ObservedGroup, preview
from crossfeed.cluster.deployment import Deployment, parse_deployment
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.proto import admin_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

log = logging.getLogger(__name__)

_MAX_GROUPS = 4096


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
        is_leaving = record.eviction or (record.state is GroupState.DRAINING and not record.next_role)
        desired = (
            self._resized({role: desired.groups[role] - 1})
            if request.shrink and not is_leaving
            else desired.scaled({})
        )

        def evict() -> None:
            record.eviction = record.eviction or Eviction.ASKED

        altered = self._observe(group)._replace(eviction=Eviction.ASKED)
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
            return pb.ApplyResponse(plan=await self.apply(deployment, request.dry_run, by_call=True))
        except SetupError as error:
            raise RequestError(str(error)) from None

    async def apply(self, deployment: Deployment, dry_run: bool = False, by_call: bool = False) -> pb.Plan:
        """Applies a new deployment. If it raises, nothing has changed."""
        async with self._applying:
            current = self._controller.desired.release
            if by_call:
                check_remote_code(self._controller.deployment, deployment)
            release = await self._resolver.resolve(deployment, current_kind=current.kind)
            if by_call:  # the same branch may now name another commit
                check_remote_code(current.pinned, release.pinned)
            before = self._controller.deployment
            plan = await self._commit(self._controller.desired.applied(release), dry_run)
        if changed := [key for key, value in deployment if value != getattr(before, key)]:
            plan.steps.insert(0, f"change {', '.join(changed)}")
        return plan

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
        steps = preview(observed, controller.goal(desired))
        if dry_run:
            return pb.Plan(steps=steps)
        log.info("Change %d: %s", desired.change, "; ".join(steps) or "no group is affected")
        alter()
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
            raise RequestError(
                f"there is no group {name!r}; there are {', '.join(groups) or 'none'}", ErrorCode.NOT_FOUND
            )
        return groups[name]

    def _observe(self, group: Group) -> ObservedGroup:
        return self._controller.observe_group(group, self._controller.desired)


def _failed_precondition(message: str) -> RequestError:
    return RequestError(message, ErrorCode.FAILED_PRECONDITION)
