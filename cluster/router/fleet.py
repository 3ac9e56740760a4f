"""The replicas that the router knows, and which of them a request should go to."""

import asyncio

from crossfeed.cluster.router.link import Link
from crossfeed.core.request import Load
from crossfeed.core.roles import GroupState, Role, replica_name
from crossfeed.proto.inference_pb2 import GroupStatus, RankStatus
from crossfeed.proto.internal_pb2 import ClusterView


class Fleet:
    def __init__(self) -> None:
        self.view = ClusterView()
        self.changed = asyncio.Event()
        self._links: dict[str, Link] = {}

    def update(self, view: ClusterView) -> None:
        self.view = view
        serving = {
            replica_name(group.name, index): (Role(group.role), rank.address)
            for group in view.groups
            if group.state == GroupState.READY
            for index, rank in enumerate(group.ranks)
        }
        for name, link in list(self._links.items()):
            if serving.get(name) != (link.role, link.address):
                self._links.pop(name).close()
        for name, (role, address) in serving.items():
            if name not in self._links:
                self._links[name] = Link(name, role, address, self.changed.set)
        self.changed.set()

    @property
    def fully_connected(self) -> bool:
        return all(link.connected for link in self._links.values())

    def pick(self, role: Role) -> Link | None:
        """The least busy: prefill's work is its prompts' tokens, and decode's is its number of requests."""
        links = [link for link in self._links.values() if link.role is role and link.connected]
        if role is Role.PREFILL:
            return min(links, key=lambda link: link.prompt_tokens, default=None)
        return min(links, key=lambda link: link.requests, default=None)

    def group_statuses(self) -> list[GroupStatus]:
        statuses = []
        for group in self.view.groups:
            status = GroupStatus(name=group.name, role=group.role, state=group.state, detail=group.detail)
            for index, rank in enumerate(group.ranks):
                link = self._links.get(replica_name(group.name, index))
                load = link.meter.load if link else Load()
                status.ranks.append(
                    RankStatus(pid=rank.pid, host=rank.host, device=rank.device, **load._asdict())
                )
            statuses.append(status)
        return statuses
