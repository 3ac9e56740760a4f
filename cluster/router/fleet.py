"""The replicas that the router knows, and which of them a request should go to."""

import asyncio
import json

from crossfeed.cluster.router.link import Link, Replica
from crossfeed.core.request import Load
from crossfeed.core.roles import GroupState, Role, replica_name
from crossfeed.proto.admin_pb2 import GroupStatus, RankStatus
from crossfeed.proto.control_pb2 import ClusterView


class Fleet:
    def __init__(self) -> None:
        self.view = ClusterView()
        self.changed = asyncio.Event()
        self._links: dict[str, Link] = {}

    def update(self, view: ClusterView) -> None:
        self.view = view
        serving = {
            replica_name(group.status.name, index): Replica(
                group.status.name, Role(group.status.role), address
            )
            for group in view.groups
            if group.status.state == GroupState.READY
            for index, address in enumerate(group.addresses)
        }
        departed = [link for link in self._links.values() if serving.get(link.name) != link.replica]
        # All go before any is closed, since closing one sends its requests to those that remain.
        self._links = {name: link for name, link in self._links.items() if link not in departed}
        for link in departed:
            link.close()
        for name, replica in serving.items():
            if name not in self._links:
                self._links[name] = Link(name, replica, self.changed.set)
        self.changed.set()

    @property
    def remote_prefill(self) -> str:
        return str(json.loads(self.view.router_settings or "{}").get("remote_prefill", "auto"))

    @property
    def fully_connected(self) -> bool:
        return all(link.connected for link in self._links.values())

    def pick(self, role: Role) -> Link | None:
        """The least busy: prefill's work is its prompts' tokens, and decode's is its number of requests."""
        links = [link for link in self._links.values() if link.replica.role is role]
        # A group cannot step without one of its ranks, though the others still answer.
        broken = {link.replica.group for link in links if not link.connected}
        links = [link for link in links if link.replica.group not in broken]
        if role is Role.PREFILL:
            return min(links, key=lambda link: link.prompt_tokens, default=None)
        return min(links, key=lambda link: link.requests, default=None)

    def group_statuses(self) -> list[GroupStatus]:
        statuses = []
        for group in (group.status for group in self.view.groups):
            status = GroupStatus(name=group.name, role=group.role, state=group.state, detail=group.detail)
            for index, rank in enumerate(group.ranks):
                link = self._links.get(replica_name(group.name, index))
                load = link.meter.load if link else Load()
                status.ranks.append(
                    RankStatus(pid=rank.pid, host=rank.host, device=rank.device, **load._asdict())
                )
            statuses.append(status)
        return statuses
