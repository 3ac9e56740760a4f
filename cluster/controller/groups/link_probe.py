"""Verifies and times NIXL transfers between groups."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection

from ray.exceptions import RayError

from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.ray_utils import describe_actor_error
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.workers.worker import NUMERICS, Probe

log = logging.getLogger(__name__)

_PROBE_SECONDS = 30.0
LINKS_PER_GROUP = 8  # all pairs would swamp a large cluster, and its status
_PEERS_TO_TRY = 2  # a failed transfer may be the other end's fault


class LinkProber:
    def __init__(self) -> None:
        self.speeds: dict[tuple[str, str], float] = {}  # bytes per second, by source and destination
        self.faults: dict[tuple[str, str], str] = {}

    async def admit(self, group: Group, others: Collection[Group]) -> None:
        """Probes a transfer to each rank of a new group. Raises GroupFailure unless the bytes arrive unchanged."""
        peers = [other for other in others if _is_listening(other) and _can_pair(group, other)]
        peers.sort(key=lambda peer: peer.record.role is group.record.role)
        faults = []
        for peer in peers[:_PEERS_TO_TRY]:
            try:
                await self._measure(peer, group)
                return
            except GroupFailure as failure:
                faults.append((peer, failure))
        for peer, fault in faults:
            if _is_listening(peer) and peer in others:
                raise fault
        await self._measure(group, group)

    def forget(self, name: str) -> None:
        """Has a group's links measured again."""
        self.speeds = {pair: speed for pair, speed in self.speeds.items() if name not in pair}
        self.faults = {pair: fault for pair, fault in self.faults.items() if name not in pair}

    async def measure_next(self, groups: Collection[Group]) -> bool:
        """Times one unmeasured link from prefill to decode. Returns False if there is none."""
        names = {group.name for group in groups if not group.has_failed}
        self.speeds = {pair: speed for pair, speed in self.speeds.items() if names.issuperset(pair)}
        self.faults = {pair: fault for pair, fault in self.faults.items() if names.issuperset(pair)}
        if not (pair := _next_pair(groups, {*self.speeds, *self.faults})):
            return False
        try:
            await self._measure(*pair)
        except GroupFailure as failure:
            self.faults[pair[0].name, pair[1].name] = str(failure)
        return True

    async def _measure(self, source: Group, destination: Group) -> None:
        """Probes the ranks one at a time, since they may share a NIC."""
        sources, destinations = len(source.actors), len(destination.actors)
        speeds = []
        for index in range(max(sources, destinations)):
            sender, receiver = (index + 1) % sources, index % destinations
            try:
                async with asyncio.timeout(2 * _PROBE_SECONDS):
                    offer = await source.rpc(sender, "offer_probe", threads="probes")
                    probe: Probe = await destination.rpc(
                        receiver, "read_probe", offer, _PROBE_SECONDS, threads="probes"
                    )
            except (RayError, TimeoutError) as error:
                cause = "timed out" if isinstance(error, TimeoutError) else describe_actor_error(error)
                raise GroupFailure(
                    f"a test transfer from rank {sender} of {source.name} "
                    f"to rank {receiver} of {destination.name} failed: {cause}"
                ) from None
            speeds.append(probe.byte_count / probe.seconds)
        self.speeds[source.name, destination.name] = min(speeds)


def check_pairing(group: Group, others: Collection[Group]) -> None:
    """Raises GroupFailure if the group's transfer format differs from that of a group of the same release.

    Streams also move to another release of the same model, so there the hosts' numerics must still be equal.
    """
    own, release = group.record.engine_info, group.record.release
    for other in others:
        theirs = other.record.engine_info
        if own and theirs and _is_listening(other) and other.record.release.model_id == release.model_id:
            is_same_release = other.record.release.builds == release.builds
            for field in (
                sorted({*own.transfer_format, *theirs.transfer_format}) if is_same_release else [NUMERICS]
            ):
                values = own.transfer_format.get(field), theirs.transfer_format.get(field)
                if values[0] != values[1]:
                    raise GroupFailure(
                        f"{group.name} cannot pair with {other.name}: its {field} is {values[0]}, not {values[1]}"
                    )


def _is_listening(group: Group) -> bool:
    has_actors = len(group.actors) == len(group.record.ranks)  # an adopted group's are looked up first
    return has_actors and group.record.engine_info is not None and not group.has_failed


def _can_pair(one: Group, other: Group) -> bool:
    return one is not other and one.transfer_format == other.transfer_format


def _next_pair(groups: Collection[Group], known: set[tuple[str, str]]) -> tuple[Group, Group] | None:
    ready = [group for group in groups if group.record.state is GroupState.READY and _is_listening(group)]
    outgoing, incoming = Counter(source for source, _ in known), Counter(end for _, end in known)
    decoders = sorted(
        (group for group in ready if group.record.role is Role.DECODE), key=lambda group: incoming[group.name]
    )
    for source in ready:
        if source.record.role is Role.PREFILL and outgoing[source.name] < LINKS_PER_GROUP:
            for destination in decoders:
                if (source.name, destination.name) not in known and _can_pair(source, destination):
                    return source, destination
    return None
