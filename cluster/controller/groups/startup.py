"""Takes a group from nothing to ready."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from ray.util.placement_group import PlacementGroup

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.groups.health_check import wait_attentively
from crossfeed.cluster.controller.groups.link_probe import LinkProber, check_pairing
from crossfeed.cluster.controller.groups.startup_barrier import StartupBarrier
from crossfeed.cluster.controller.state.failures import GroupFailure, RankFailure, Symptom
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.devices import RankResources
from crossfeed.cluster.planning.engine_spec import EngineSpec, Sharing
from crossfeed.cluster.planning.memory_budget import check_host_tier_fits
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.worker import RankConfig

log = logging.getLogger(__name__)

PROMPT_PLACEMENT_SECONDS = 5.0  # a group that has no place by then is waiting for nodes
_LOADING_PATIENCE = 30  # times failures.timeout: a compiler may hold the GIL for long


@dataclass
class GroupStartup:
    group: Group
    blueprint: EngineSpec
    deployment: Deployment  # the newest, for its time limits
    cohort: StartupBarrier
    links: LinkProber
    others: Collection[Group]  # a live view of all groups
    suspect_nodes: Collection[str]
    on_progress: Callable[[], None]

    async def run(self) -> None:
        """Raises GroupFailure or SetupError."""
        spots = await self._place()
        limit = self.deployment.failures.start_timeout
        try:
            async with asyncio.timeout(limit):
                sharings = await self._survey(spots)
                await self._load(sharings)
                await self._listen(sharings)
                self._report("checking a transfer")
                check_pairing(self.group, self.others)
                await self.links.admit(self.group, self.others)
        except TimeoutError:
            raise GroupFailure(
                f"{self.group.name} was still {self.group.record.detail} after failures.start_timeout ({limit:g} s)"
            ) from None

    async def _place(self) -> list[placement.Spot]:
        group, release, limit = self.group, self.group.record.release, self.deployment.placement.timeout
        need = RankResources(group.record.layout, "CPU" if release.kind == "cpu" else "GPU", release.share)

        async def reserve(avoided: Collection[str]) -> PlacementGroup:
            claim = partial(placement.reserve, group.reservation_name, need, avoided)
            return await in_thread(lambda: group.unless_destroyed(claim))

        avoided = self.suspect_nodes
        reservation = await reserve(avoided)
        group.placing_since = started = time.monotonic()
        while (spots := await in_thread(partial(placement.spots, reservation, need))) is None:
            waited = time.monotonic() - started
            if waited > min(limit, PROMPT_PLACEMENT_SECONDS):
                self.cohort.leave(group)
                if avoided:  # another group has taken the room that there was elsewhere
                    reservation, avoided = await reserve(()), ()
                    continue
                shortage = await in_thread(lambda: placement.explain_shortage(need))
                if waited > limit:
                    raise GroupFailure(
                        f"Ray could not place {group.name} within placement.timeout ({limit:g} s): {shortage}"
                    )
                self._report(f"waiting for nodes: {shortage}")
            await asyncio.sleep(min(1, 0.05 + waited / 4))
        group.placing_since = None
        return spots

    async def _survey(self, spots: list[placement.Spot]) -> list[Sharing]:
        group, record = self.group, self.group.record
        self._report("starting its processes")
        settings = await in_thread(
            lambda: self.blueprint.host_settings(record.built_for, record.release.kind)
        )
        weight_bytes = await in_thread(lambda: self.blueprint.rank_weight_bytes(record.built_for))
        await in_thread(lambda: group.unless_destroyed(lambda: group.create_actors(spots, settings)))
        for rank, survey in zip(
            record.ranks, await group.on_every_rank(lambda rank: group.ask(rank, "survey")), strict=True
        ):
            rank.survey = survey
        self._weight_bytes = weight_bytes
        sharings = await self.cohort.share_devices(group, weight_bytes)
        for sharing in set(sharings):
            self.blueprint.check_fit(sharing)
        host_memory = record.release.deployment.cache.host_memory
        for host, free_bytes in {
            rank.survey.host: rank.survey.free_host_bytes for rank in record.ranks
        }.items():
            check_host_tier_fits(host_memory, host, self.cohort.count_on_host(host), free_bytes)
        return sharings

    async def _load(self, sharings: list[Sharing]) -> None:
        group, surveys = self.group, [rank.survey for rank in self.group.record.ranks]
        release, rendezvous = group.record.release, None
        if len(surveys) > 1:
            (rendezvous,) = await group.on_every_rank(lambda rank: group.ask(0, "open_rendezvous"), ranks=1)
        living = [other for other in self.others if other.serves or other.record.started is None]
        on_host = Counter(rank.survey.host for other in living for rank in other.record.ranks)

        def seat(rank: int) -> RankConfig:
            threads = max(1, surveys[rank].cores // on_host[surveys[rank].host])
            if release.kind == "cpu" and release.share >= 1:  # in a container, the cores are the whole node's
                threads = min(threads, int(release.share))
            return RankConfig(
                rank, group.record.layout, surveys, rendezvous, threads, len(sharings[rank].weight_bytes)
            )

        loading = asyncio.create_task(group.on_every_rank(lambda rank: group.ask(rank, "load", seat(rank))))
        try:
            while not (await asyncio.wait([loading], timeout=1))[0]:
                await self._report_loading()
            loading.result()
        finally:
            loading.cancel()

    async def _report_loading(self) -> None:
        group, patience = self.group, self.deployment.failures.timeout * _LOADING_PATIENCE
        answers = [group.ask(rank, "loaded_bytes", lane="progress") for rank in range(len(group.actors))]
        for rank, answer in enumerate(answers):
            if not await wait_attentively(answer, patience):
                raise group.failure(
                    RankFailure(Symptom.SILENT, 0, rank, f"it was silent for {patience:g} s while loading")
                )
        loaded = max((answer.result() for answer in answers if not answer.exception()), default=0)
        if not self._weight_bytes:
            self._report("loading weights")
        elif loaded < self._weight_bytes:
            self._report(f"loading weights, {loaded * 10 // self._weight_bytes * 10}%")
        else:
            self._report("warming up")

    async def _listen(self, sharings: list[Sharing]) -> None:
        group, record = self.group, self.group.record
        free = await self.cohort.free_when_loaded(group)
        sizes = [self.blueprint.size_pool(*each) for each in zip(sharings, free, strict=True)]
        # A replica's ranks share one page table. Host memory shows as free until it is touched,
        # so a latecomer takes no more than its like did.
        sizes += [
            other.record.pages
            for other in self.others
            if other.serves and other.record.build == record.build and record.release.kind == "cpu"
        ]
        record.pages = min((size for size in sizes if size is not None), default=None)

        answers = await group.on_every_rank(lambda rank: group.ask(rank, "listen", record.pages))
        record.started = answers[0][0]._replace(
            max_context=min(started.max_context for started, _ in answers)
        )
        for rank, (_, address) in zip(record.ranks, answers, strict=True):
            rank.address = address
        await confirm_role(group, record.role)
        for index in range(len(record.ranks)):
            group.ask(index, "serve", [rank.address for rank in record.ranks if rank.address])
        if record.pages:
            log.info(
                "%s: each replica's KV cache holds %s tokens",
                group.name,
                f"{record.pages * record.started.page_size:,}",
            )
        if record.started.all_to_all:
            log.info("%s: all-to-all over %s", group.name, record.started.all_to_all)

    def _report(self, detail: str) -> None:
        if detail != self.group.record.detail:
            self.group.record.detail = detail
            log.info("%s: %s", self.group.name, detail)
            self.on_progress()


async def confirm_role(group: Group, role: Role) -> None:
    confirmed = await group.on_every_rank(lambda rank: group.ask(rank, "take_role", role, lane="progress"))
    for rank, taken in zip(group.record.ranks, confirmed, strict=True):
        rank.role = taken
