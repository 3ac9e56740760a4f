"""The groups and replicas that a router knows, and how busy each is."""

from collections.abc import Iterable
from typing import NamedTuple

from crossfeed.cluster.router.policy.cache_index import CacheIndex
from crossfeed.core.protocol.events import ReplicaLoad, RouterLoad
from crossfeed.core.protocol.roles import GroupState, Role, replica_name

# A replica's burden is in prompt tokens. One more request there counts as this many.
_REQUEST_TOKENS = 256
# Work lately given still counts a little, so that idle replicas take turns and fill their caches alike.
_RECENT_WEIGHT = 0.1
_RECENT_HALF_LIFE_SECONDS = 60.0


class GroupSpec(NamedTuple):
    """A group as the controller describes it."""

    name: str
    role: Role
    state: GroupState
    model_id: str
    addresses: tuple[str, ...]  # one for each replica. If they change, it is another group
    page_size: int  # 0: it reports no cache
    max_running: int  # 0: no limit
    transfer_format: str = ""
    lookahead: int = 0  # tokens after a page that its hash covers too
    pull_tokens_per_second: float = 0.0  # from a peer's cache. 0: its engine neither borrows nor lends


class ReplicaEntry:
    def __init__(self, group: "GroupEntry", index: int) -> None:
        self.group = group
        self.name = replica_name(group.spec.name, index)
        self.address = group.spec.addresses[index]
        self.page_size = group.spec.page_size
        self.paging = self.page_size, group.spec.lookahead
        running = group.spec.max_running
        # A few wait there, so that a slot is refilled at once. The rest wait where any replica can take them.
        self.limit = running + max(2, running // 4) if running else 2**31
        self.connected = False
        self.cache = CacheIndex()
        self.load = ReplicaLoad()
        self.own = RouterLoad()
        self.others = RouterLoad()
        self.isolated = 0  # own suspects that must be the only one in the group
        self._recent_tokens = 0.0
        # Kept up to date, since a choice reads them for every replica.
        self.requests = 0
        self.burden = 0.0
        self.spare_tokens = 0

    def hear(self, load: ReplicaLoad, others: RouterLoad) -> None:
        self.connected, self.load, self.others = True, load, others
        self._sum_up()

    def forget(self) -> None:
        self.connected, self.cache, self.load, self.others = False, CacheIndex(), ReplicaLoad(), RouterLoad()
        self._sum_up()

    def add(self, requests: int = 0, prompt_tokens: int = 0, poison_candidates: int = 0) -> None:
        own = self.own
        self.own = RouterLoad(
            own.requests + requests,
            own.prompt_tokens + prompt_tokens,
            own.poison_candidates + poison_candidates,
        )
        if requests > 0:
            self._recent_tokens += prompt_tokens
        self._sum_up()

    def age(self, seconds: float) -> None:
        self._recent_tokens *= 0.5 ** (seconds / _RECENT_HALF_LIFE_SECONDS)
        self._sum_up()

    @property
    def backlog(self) -> int:
        return self.own.prompt_tokens + self.others.prompt_tokens

    def _sum_up(self) -> None:
        backlog = self.backlog
        self.requests = self.own.requests + self.others.requests
        self.burden = backlog + _REQUEST_TOKENS * self.requests + _RECENT_WEIGHT * self._recent_tokens
        self.spare_tokens = (self.load.pages_free + self.load.pages_cached) * self.page_size - backlog


class GroupEntry:
    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.replicas = [ReplicaEntry(self, index) for index in range(len(spec.addresses))]
        self.hesitation = 0  # ticks until a suspect may be isolated here

    @property
    def whole(self) -> bool:
        """A group cannot step without one of its replicas, though the others still answer."""
        return all(replica.connected for replica in self.replicas)

    def is_still(self, spec: GroupSpec) -> bool:
        own = self.spec
        return own == spec._replace(
            role=own.role, state=own.state, pull_tokens_per_second=own.pull_tokens_per_second
        )


Pool = dict[str, list[ReplicaEntry]]  # by transfer format


class ReplicaRegistry:
    """Holds the groups that are ready or draining."""

    def __init__(self) -> None:
        self.groups: dict[str, GroupEntry] = {}
        self.replicas: dict[str, ReplicaEntry] = {}
        self._pools: dict[tuple[str, Role, GroupState], Pool] | None = None

    def update(self, specs: Iterable[GroupSpec]) -> list[GroupEntry]:
        """Returns the groups that have left. A new role or state keeps all that is known of a group."""
        before, self.groups = self.groups, {}
        for spec in specs:
            if spec.state in (GroupState.READY, GroupState.DRAINING) and spec.addresses:
                known = spec.name in before and before[spec.name].is_still(spec)
                self.groups[spec.name] = before.pop(spec.name) if known else GroupEntry(spec)
                self.groups[spec.name].spec = spec
        self.replicas = {
            replica.name: replica for group in self.groups.values() for replica in group.replicas
        }
        self.regroup()
        return list(before.values())

    def regroup(self) -> None:
        """Must follow any change in which replicas are connected."""
        self._pools = None

    def pool(self, model_id: str, role: Role, state: GroupState = GroupState.READY) -> Pool:
        """The replicas of whole groups."""
        if self._pools is None:
            self._pools = {}
            for group in self.groups.values():
                if group.whole:
                    pool = self._pools.setdefault(
                        (group.spec.model_id, group.spec.role, group.spec.state), {}
                    )
                    pool.setdefault(group.spec.transfer_format, []).extend(group.replicas)
        return self._pools.get((model_id, role, state), {})

    def count(self, model_id: str, role: Role, state: GroupState = GroupState.READY) -> int:
        return sum(map(len, self.pool(model_id, role, state).values()))
