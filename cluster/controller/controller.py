"""Starts the groups together, and watches them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from crossfeed.cluster.controller.group import Group, RankHandle
from crossfeed.cluster.controller.native_blueprint import NativeBlueprint
from crossfeed.cluster.controller.resources import choose_platform, rank_resources
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.memory import DeviceBudget
from crossfeed.core.roles import GroupState, Role
from crossfeed.proto.control_pb2 import ClusterView, ServedModel
from crossfeed.workers.host import Rendezvous, Seat
from crossfeed.workers.native.host import NativeSettings

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_PEERS_SECONDS = 0.5


class Controller:
    def __init__(self, blueprint: NativeBlueprint, publish: Callable[[ClusterView], None]) -> None:
        self._blueprint = blueprint
        self._publish = publish
        available = ray.available_resources()
        self._platform = choose_platform(blueprint.deployment.device, available)
        resources = rank_resources(self._platform, sum(group.ranks for group in blueprint.groups), available)
        self._groups = [Group(group, resources) for group in blueprint.groups]
        self._max_context = 0
        self._serving: dict[Any, RankHandle] = {}  # by its call to `serve`

    def start(self) -> None:
        blueprint = self._blueprint
        limits = blueprint.scheduler_limits(self._platform)
        layouts = ", ".join(f"{group.name} with {group.ranks} rank(s)" for group in blueprint.groups)
        log.info("Starting %s, on %s in %s", layouts, self._platform.kind, blueprint.dtype)
        for group in self._groups:
            group.start_actors(
                NativeSettings(
                    blueprint.location,
                    self._platform.kind,
                    blueprint.dtype,
                    limits,
                    group.blueprint.shares_experts,
                )
            )
        self._announce()

        budgets = self._survey()
        self._load()
        pages = self._size_pools(budgets)
        max_context = min(blueprint.max_context, min(pages.values()) * limits.page_size)
        log.info("A prompt and its answer may have %s tokens", f"{max_context:,}")

        addresses = self._on_every_rank(lambda rank: rank.actor.listen.remote(pages[rank.survey.device]))
        for rank, (_, address) in addresses.items():
            rank.address = address
        for group in self._groups:
            for rank in group.ranks:
                self._serving[rank.actor.serve.remote([peer.address for peer in group.ranks])] = rank
            group.state, group.detail = GroupState.READY, ""
        self._max_context = max_context
        self._announce()

    def watch(self, seconds: float) -> None:
        """Takes a group that fails in that time out of service. Raises if no request could be served any more."""
        always_splits = self._blueprint.deployment.router.remote_prefill == "always"
        for call in ray.wait(list(self._serving), timeout=seconds)[0]:
            failed, error = self._first_to_fail(call)
            self._remove(failed.group, failed.explain(error))
            role = failed.group.blueprint.role
            is_last = all(rank.group.blueprint.role is not role for rank in self._serving.values())
            if is_last and (role is Role.DECODE or always_splits):
                raise SetupError(f"no {role} group is left: {failed.group.detail}")

    def _first_to_fail(self, call: Any) -> tuple[RankHandle, RayError]:
        """A rank's death makes its peers' collectives raise, and one of those may be heard of first."""
        group = self._serving[call].group
        peers = [other for other, rank in self._serving.items() if rank.group is group and other != call]
        ended = ray.wait(peers, num_returns=len(peers), timeout=_PEERS_SECONDS)[0] if peers else []
        failures = []
        for each in (call, *ended):
            try:
                ray.get(each)
            except RayError as error:
                failures.append((self._serving[each], error))
        return min(failures, key=lambda failure: isinstance(failure[1], RayTaskError))

    def _remove(self, group: Group, cause: str) -> None:
        log.error("%s", cause)
        group.fail(cause)
        self._serving = {call: rank for call, rank in self._serving.items() if rank.group is not group}
        self._announce()

    def _survey(self) -> list[DeviceBudget]:
        """Finds out who shares which device, and refuses weights that cannot fit before any is read."""
        sharing = defaultdict(list)
        for rank, survey in self._on_every_rank(lambda rank: rank.actor.survey.remote()).items():
            rank.survey = survey
            sharing[survey.device].append(rank)
        return [
            self._blueprint.budget(
                device,
                min(rank.survey.free_bytes for rank in ranks),
                (rank.group.blueprint.rank_weight_bytes for rank in ranks),
                self._blueprint.scheduler_limits(self._platform),
            )
            for device, ranks in sharing.items()
        ]

    def _load(self) -> None:
        rendezvous = {group: self._rendezvous(group) for group in self._groups}
        ranks_on_host = Counter(rank.survey.host for group in self._groups for rank in group.ranks)

        def load(rank: RankHandle) -> Any:
            threads = max(1, rank.survey.cores // ranks_on_host[rank.survey.host])
            surveys = [peer.survey for peer in rank.group.ranks]
            return rank.actor.load.remote(
                Seat(rank.index, Layout(len(surveys)), surveys, rendezvous[rank.group], threads, 1)
            )

        self._on_every_rank(load, meanwhile=self._report_loading)

    def _rendezvous(self, group: Group) -> Rendezvous | None:
        if not group.blueprint.shares_experts:
            return None
        first = group.ranks[0]
        rendezvous: Rendezvous = _result(first, first.actor.open_rendezvous.remote())
        return rendezvous

    def _report_loading(self) -> None:
        loaded = self._on_every_rank(
            lambda rank: rank.actor.loaded_bytes.options(concurrency_group="progress").remote()
        )
        before = [group.detail for group in self._groups]
        for group in self._groups:
            share = min(loaded[rank] for rank in group.ranks) / group.blueprint.rank_weight_bytes
            group.detail = f"loading weights, {int(share * 10) * 10}%" if share < 1 else "warming up"
        if before != [group.detail for group in self._groups]:
            log.info("%s", "; ".join(f"{group.blueprint.name}: {group.detail}" for group in self._groups))
            self._announce()

    def _size_pools(self, budgets: list[DeviceBudget]) -> dict[str, int]:
        """Each rank's number of pages, by device."""
        answers = self._on_every_rank(lambda rank: rank.actor.free_bytes.remote())
        free = {rank.survey.device: free_bytes for rank, free_bytes in answers.items()}
        pages = {}
        for budget in budgets:
            pages[budget.name] = self._blueprint.pool_pages(budget, free[budget.name])
            tokens = pages[budget.name] * self._blueprint.state_layout.page_size
            log.info("KV cache of each rank on %s: %s tokens", budget.name, f"{tokens:,}")
        return pages

    def _on_every_rank(
        self, call: Callable[[RankHandle], Any], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[RankHandle, Any]:
        """Raises at the first failure, since the other ranks may be waiting for that one forever."""
        pending = {call(rank): rank for group in self._groups for rank in group.ranks}
        results = {}
        while pending:
            ended, _ = ray.wait(list(pending), timeout=_POLL_SECONDS)
            for reference in ended:
                rank = pending.pop(reference)
                results[rank] = _result(rank, reference)
            if not ended:
                meanwhile()
        return results

    def _announce(self) -> None:
        deployment, checkpoint = self._blueprint.deployment, self._blueprint.checkpoint
        model = ServedModel(
            names=deployment.served_names or [deployment.model],
            folder=str(checkpoint.folder),
            vocab_size=checkpoint.config.vocab_size,
            eos_token_ids=checkpoint.eos_token_ids,
            max_context=self._max_context,
        )
        groups = [group.view(self._platform.kind) for group in self._groups]
        self._publish(
            ClusterView(models=[model], groups=groups, router_settings=deployment.router.model_dump_json())
        )


def _result(rank: RankHandle, reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise SetupError(rank.explain(error)) from None
