"""A router's copy of the controller's view: settings, models, groups and replicas, with each replica's load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.policy.cache_index import CacheIndex
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import ReplicaLoad, RouterLoad
from crossfeed.core.protocol.roles import Capability, GroupState, Role, replica_name
from crossfeed.core.scheduler.step_shape import chunks_fit_graph

# A replica's load score is in prompt tokens. One more request there counts as this many.
_REQUEST_TOKENS = 256
# Work lately given still counts a little, so that idle replicas take turns and fill their caches alike.
_RECENT_WEIGHT = 0.1
_RECENT_HALF_LIFE_SECONDS = 60.0


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...] = ()
    folder: Path = Path()  # holds the tokenizer's files
    vocab_size: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    max_context: int = 0  # 0 until a group has started. It may change while the id stays
    id: str = ""  # equal for groups that compute the same tokens
    capabilities: frozenset[Capability] = frozenset(Capability)


def matching_models(models: Sequence[ServedModel], name: str, model_id: str) -> list[ServedModel]:
    """Returns at least one model, or raises RequestError. An empty name or id matches any."""
    if not models:
        raise RequestError("the cluster is still starting", ErrorCode.UNAVAILABLE)
    if model_id and not (models := [model for model in models if model.id == model_id]):
        raise RequestError(
            "the weights that this stream began on are no longer served, so it cannot be resumed",
            ErrorCode.FAILED_PRECONDITION,
        )
    if named := [model for model in models if not name or name in model.names]:
        return named
    served = ", ".join(dict.fromkeys(name for model in models for name in model.names))
    raise RequestError(f"model {name!r} is not served here; use {served}", ErrorCode.NOT_FOUND)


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
    pull_tokens_per_second: float = 0.0  # from a peer's cache. 0: its engine cannot fetch a peer's prefix
    max_graph_tokens: int | None = None  # a larger step runs eagerly on all its replicas. None: no such limit
    slowdowns: Mapping[int, float] = {}  # by index, of the replicas that a straggler holds back
    has_ring_buffers: bool = False  # a prefix hit then also needs a state snapshot, which routers do not see
    extra_decode_tokens: int = 0  # that drafts add to a full decode batch

    @property
    def max_decode_tokens(self) -> int:
        return self.max_running + self.extra_decode_tokens

    @property
    def has_prompt_graphs(self) -> bool:
        """False if its graphs end at a full decode batch, as where its all-to-all captures nothing larger."""
        return self.max_graph_tokens is None or self.max_graph_tokens > self.max_decode_tokens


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
        self.overfill_limit = self.limit + running  # for requests that will pass or preempt those
        self.connected = False
        self.slowdown = 1.0
        self.cache = CacheIndex()
        self.load = ReplicaLoad()
        self.own = RouterLoad()
        self.others = RouterLoad()
        self.isolated = 0  # own poison candidates that must be the only one in the group
        self._recent_tokens = 0.0
        # Kept up to date, since a choice reads them for every replica.
        self.requests = 0
        self.load_score = 0.0
        self.spare_tokens = 0

    def set_load(self, load: ReplicaLoad, others: RouterLoad) -> None:
        self.load, self.others = load, others
        self._update_totals()

    def add_load(
        self, requests: int = 0, prompt_tokens: int = 0, poison_candidates: int = 0, isolated: int = 0
    ) -> None:
        """Changes this router's own load on the replica."""
        self.isolated += isolated
        own = self.own
        self.own = RouterLoad(
            own.requests + requests,
            own.prompt_tokens + prompt_tokens,
            own.poison_candidates + poison_candidates,
        )
        if requests > 0:
            self._recent_tokens += prompt_tokens
        self._update_totals()

    def age(self, seconds: float) -> None:
        self._recent_tokens *= 0.5 ** (seconds / _RECENT_HALF_LIFE_SECONDS)
        self._update_totals()

    @property
    def backlog(self) -> int:
        return self.own.prompt_tokens + self.others.prompt_tokens

    def room(self, overfill: bool) -> int:
        """How many more requests it takes."""
        return max((self.overfill_limit if overfill else self.limit) - self.requests, 0)

    def stays_in_graph(self, cached: int, uncached: int) -> bool:
        """Whether a step with its requests and this further prompt would fit a CUDA graph.

        A replica's graphs may take longer prefixes, but the attention over those would stall decode too.
        """
        spec = self.group.spec
        if spec.max_graph_tokens is None:
            return True
        has_room = self.requests + self.backlog + uncached <= spec.max_graph_tokens
        spare_rows = max(spec.max_decode_tokens - self.requests, 0)  # drafts give way to a prompt
        return has_room and chunks_fit_graph([(cached, uncached)], spare_rows)

    def _update_totals(self) -> None:
        backlog = self.backlog
        self.requests = self.own.requests + self.others.requests
        self.load_score = backlog + _REQUEST_TOKENS * self.requests + _RECENT_WEIGHT * self._recent_tokens
        self.spare_tokens = (self.load.pages_free + self.load.pages_cached) * self.page_size - backlog


class GroupEntry:
    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.replicas = [ReplicaEntry(self, index) for index in range(len(spec.addresses))]

    @property
    def connected(self) -> bool:
        """Whether all its replicas are. A group cannot step without one, though the others still respond."""
        return all(replica.connected for replica in self.replicas)

    def set_spec(self, spec: GroupSpec) -> None:
        self.spec = spec
        for index, replica in enumerate(self.replicas):
            replica.slowdown = spec.slowdowns.get(index, 1.0)

    def is_same_group(self, spec: GroupSpec) -> bool:
        own = self.spec
        return own == spec._replace(
            role=own.role,
            state=own.state,
            pull_tokens_per_second=own.pull_tokens_per_second,
            slowdowns=own.slowdowns,
        )


Pool = dict[str, list[ReplicaEntry]]  # by transfer format


class ReplicaRegistry:
    """Of the groups, it holds those that are ready or draining."""

    def __init__(self) -> None:
        self.settings = RouterSection()
        self.models: dict[str, ServedModel] = {}  # by id, newest first
        self.groups: dict[str, GroupEntry] = {}
        self.replicas: dict[str, ReplicaEntry] = {}
        self._pools: dict[tuple[str, Role, GroupState], Pool] | None = None  # None when out of date

    def update(
        self, settings: RouterSection, models: Iterable[ServedModel], specs: Iterable[GroupSpec]
    ) -> list[GroupEntry]:
        """Returns the groups that have left. A new role or state keeps all that is known of a group."""
        self.settings, self.models = settings, {model.id: model for model in models}
        before, self.groups = self.groups, {}
        for spec in specs:
            if spec.state in (GroupState.READY, GroupState.DRAINING) and spec.addresses:
                known = spec.name in before and before[spec.name].is_same_group(spec)
                self.groups[spec.name] = before.pop(spec.name) if known else GroupEntry(spec)
                self.groups[spec.name].set_spec(spec)
        self.replicas = {
            replica.name: replica for group in self.groups.values() for replica in group.replicas
        }
        self._pools = None
        return list(before.values())

    def record(self, replica: ReplicaEntry, load: ReplicaLoad, others: RouterLoad) -> None:
        """Notes a replica's update. Its first makes it connected."""
        if not replica.connected:
            replica.connected, self._pools = True, None
        replica.set_load(load, others)

    def disconnect(self, replica: ReplicaEntry) -> None:
        replica.connected, replica.cache, self._pools = False, CacheIndex(), None
        replica.set_load(ReplicaLoad(), RouterLoad())

    def is_newest(self, model_id: str) -> bool:
        return model_id == next(iter(self.models), None)

    def retiring_models(self) -> set[str]:
        """The ids of the older models that have lost the last group of a required role."""
        present = {(group.spec.model_id, group.spec.role) for group in self.groups.values()}
        return {
            model_id
            for model_id in self.models
            if not self.is_newest(model_id)
            and any((model_id, role) not in present for role in self.settings.required_roles)
        }

    def capacity(self, model_id: str) -> int:
        """The number of ready decode replicas, or 0 if a new request could not be served."""
        is_served = all(self.count(model_id, role) for role in self.settings.required_roles)
        return self.count(model_id, Role.DECODE) if is_served else 0

    def keeps_prompts_off(self, spec: GroupSpec) -> bool:
        """Whether a decode group gets only the prompts that fit its CUDA graphs."""
        if spec.role is not Role.DECODE or spec.has_prompt_graphs or self.settings.remote_prefill == "never":
            return False
        return spec.transfer_format in self.pool(spec.model_id, Role.PREFILL)

    def pool(self, model_id: str, role: Role, state: GroupState = GroupState.READY) -> Pool:
        """The replicas of the connected groups."""
        if self._pools is None:
            self._pools = {}
            for group in self.groups.values():
                if group.connected:
                    pool = self._pools.setdefault(
                        (group.spec.model_id, group.spec.role, group.spec.state), {}
                    )
                    pool.setdefault(group.spec.transfer_format, []).extend(group.replicas)
        return self._pools.get((model_id, role, state), {})

    def count(self, model_id: str, role: Role, state: GroupState = GroupState.READY) -> int:
        return sum(map(len, self.pool(model_id, role, state).values()))
