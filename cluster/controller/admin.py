"""The operators' changes: each is checked, planned, and stored before it is answered."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from crossfeed.cluster.controller.controller import Controller
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.reconcile import Eviction, GroupPhase, ObservedGroup, preview
from crossfeed.cluster.deployment import Deployment, parse_deployment
from crossfeed.cluster.planning.model_resolver import ModelResolver
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.proto import admin_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

log = logging.getLogger(__name__)

_MAX_GROUPS = 4096


class Admin(AdminServiceServicer):
    """Its methods raise RequestError, which the server turns into a status."""

    def __init__(self, controller: Controller, library: ModelResolver) -> None:
        self._controller, self._library = controller, library
        self._applying = asyncio.Lock()

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.GetStatusResponse:
        return self._controller.publisher.view.status

    async def GetProfile(self, request: pb.GetProfileRequest, context: object) -> pb.GetProfileResponse:
        roster = self._controller.roster
        try:
            profile = self._controller.sizing.profile(roster.living, roster.links.speeds.values())
        except SetupError as error:
            raise _refusal(str(error)) from None
        return pb.GetProfileResponse(profile=profile)

    async def Scale(self, request: pb.ScaleRequest, context: object) -> pb.ScaleResponse:
        sizes = {Role.PREFILL: request.prefill_groups} if request.HasField("prefill_groups") else {}
        sizes |= {Role.DECODE: request.decode_groups} if request.HasField("decode_groups") else {}
        if not sizes:
            raise RequestError("give a number of prefill groups, of decode groups, or both")
        return pb.ScaleResponse(plan=await self._change(self._resized(sizes), request.dry_run))

    async def Drain(self, request: pb.DrainRequest, context: object) -> pb.DrainResponse:
        group, intent = self._find(request.group), self._controller.intent
        record = group.record
        role = record.next_role or record.role
        is_leaving = record.eviction or (record.state is GroupState.DRAINING and not record.next_role)
        intent = (
            self._resized({role: intent.groups[role] - 1})
            if request.shrink and not is_leaving
            else intent.scaled({})
        )

        def evict() -> None:
            record.eviction = record.eviction or Eviction.ASKED

        altered = self._member(group)._replace(eviction=Eviction.ASKED)
        return pb.DrainResponse(plan=await self._change(intent, request.dry_run, altered, evict))

    async def Switch(self, request: pb.SwitchRequest, context: object) -> pb.SwitchResponse:
        group, intent = self._find(request.group), self._controller.intent
        record = group.record
        if request.role not in list(Role):
            raise RequestError(f"the role must be prefill or decode, not {request.role!r}")
        role = Role(request.role)
        if role is (record.next_role or record.role):
            return pb.SwitchResponse(plan=await self._change(intent.scaled({}), request.dry_run))
        if Capability.SWITCH_ROLE not in record.release.facts.capabilities:
            raise _refusal(
                f"a group of the {record.release.facts.engine} engine cannot switch roles; use `scale`"
            )
        if record.state is not GroupState.READY or record.eviction:
            raise _refusal(
                f"{group.name} is {'leaving' if record.eviction else record.state}; only a ready group can switch"
            )
        intent = self._resized({record.role: intent.groups[record.role] - 1, role: intent.groups[role] + 1})
        altered = self._member(group)._replace(role=role, status=GroupPhase.SWITCHING)
        return pb.SwitchResponse(
            plan=await self._change(intent, request.dry_run, altered, lambda: group.begin_switch(role))
        )

    async def Apply(self, request: pb.ApplyRequest, context: object) -> pb.ApplyResponse:
        try:
            deployment = parse_deployment(request.deployment, request.file_name or "the deployment")
            return pb.ApplyResponse(plan=await self.apply(deployment, request.dry_run))
        except SetupError as error:
            raise RequestError(str(error)) from None

    async def apply(self, deployment: Deployment, dry_run: bool = False) -> pb.Plan:
        """Raises SetupError, and then nothing has changed."""
        async with self._applying:
            release = await self._library.resolve(
                deployment, kind_so_far=self._controller.intent.release.kind
            )
            before = self._controller.deployment
            plan = await self._change(self._controller.intent.applied(release), dry_run)
        if changed := [key for key, value in deployment if value != getattr(before, key)]:
            plan.steps.insert(0, f"change {', '.join(changed)}")
        return plan

    async def _change(
        self,
        intent: DesiredState,
        dry_run: bool,
        altered: ObservedGroup | None = None,
        alter: Callable[[], None] = lambda: None,
    ) -> pb.Plan:
        controller = self._controller
        members = [
            altered if altered and altered.name == member.name else member
            for member in controller.members(intent)
        ]
        steps = preview(members, controller.goal(intent))
        if dry_run:
            return pb.Plan(steps=steps)
        log.info("Change %d: %s", intent.change, "; ".join(steps) or "no group is affected")
        alter()
        controller.set_intent(intent)
        await controller.save()
        return pb.Plan(steps=steps, change=intent.change)

    def _resized(self, sizes: Mapping[Role, int]) -> DesiredState:
        intent = self._controller.intent
        if intent.release.autoscales:
            raise _refusal(
                "the autoscaler sets the number of groups; change its bounds, or its policy, with `apply`"
            )
        for role, size in sizes.items():
            if not 0 <= size <= _MAX_GROUPS:
                raise RequestError(
                    f"the number of {role} groups must be between 0 and {_MAX_GROUPS}, not {size}"
                )
            if not size and role in intent.release.essential_roles:
                raise _refusal(f"no {role} group would be left, and no request could be served")
        return intent.scaled(sizes)

    def _find(self, name: str) -> Group:
        groups = {group.name: group for group in self._controller.roster.living}
        if name not in groups:
            raise RequestError(
                f"there is no group {name!r}; there are {', '.join(groups) or 'none'}", ErrorCode.NOT_FOUND
            )
        return groups[name]

    def _member(self, group: Group) -> ObservedGroup:
        return next(
            member
            for member in self._controller.members(self._controller.intent)
            if member.name == group.name
        )


def _refusal(message: str) -> RequestError:
    return RequestError(message, ErrorCode.FAILED_PRECONDITION)
