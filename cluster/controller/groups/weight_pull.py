"""Has a new rank pull its weights from the same rank of a group that serves them."""

import asyncio
import logging
import random
import time
from collections.abc import Iterable

from crossfeed.cluster.controller.groups.group import Group, rank_failure_from
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.ray_utils import describe_actor_error, raised_in_actor
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.worker import RankConfig

log = logging.getLogger(__name__)

_LENDERS_TO_TRY = 2
_POLL_SECONDS = 0.5


def find_lenders(release: Release, built_for: Role, groups: Iterable[Group]) -> list[Group]:
    """The serving groups whose ranks hold what those of such a group need."""
    wanted = release.rank_weights[built_for]
    return [group for group in groups if wanted and group.serves and group.record.rank_weights == wanted]


async def pull_weights(group: Group, config: RankConfig, others: Iterable[Group]) -> bool:
    """Returns whether the rank has its weights now. Raises GroupFailure if it died."""
    record, rank = group.record, config.rank
    lenders = find_lenders(record.release, record.built_for, others)
    for lender in random.sample(lenders, min(len(lenders), _LENDERS_TO_TRY)):
        began = time.monotonic()
        if (cause := await _pull_from(lender, group, config)) is None:
            took = time.monotonic() - began
            log.info("%s: rank %d pulled its weights from %s in %.1f s", group.name, rank, lender.name, took)
            return True
        log.warning(
            "%s: rank %d could not pull its weights from %s: %s", group.name, rank, lender.name, cause
        )
    if lenders:
        log.warning("%s: rank %d falls back to storage", group.name, rank)
    return False


async def _pull_from(lender: Group, group: Group, config: RankConfig) -> str | None:
    """Returns why it failed. The lender's own health check ends the wait for one that is frozen."""

    def still_lends() -> bool:
        return lender.serves and lender.record.rank_weights == group.record.rank_weights

    offer = lender.rpc(config.rank, "offer_weights", threads="probes")
    while still_lends() and not offer.done():
        await asyncio.wait([offer], timeout=_POLL_SECONDS)
    if not still_lends():  # the offer might be of the weights that it has taken in place since
        return "it has stopped serving them"
    if error := offer.exception():
        return describe_actor_error(error)
    group.has_pulled = True
    await asyncio.wait([pull := group.rpc(config.rank, "pull_weights", config, offer.result())])
    if (error := pull.exception()) and raised_in_actor(error) is None:
        raise group.failure(rank_failure_from(config.rank, error))
    return describe_actor_error(error) if error else None
