"""KV-aware choice among the replicas that could do the work: filter, score, and pick the lowest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry

# The weights of an uncached token in a replica's score, where a prompt token that waits there has 1.
# Computing it again also delays all who come later, and evicts another.
COMPUTE_WEIGHT = 8.0
TRANSFER_WEIGHT = 0.25
_NO_PAGE_WEIGHT = 16.0
_FROM_HOST = 1 / 8  # of that, for a token that must come back from host memory

# Whatever it has cached, a replica gets nothing while it is this far above the mean.
_MAX_OVER_MEAN, _SLACK_REQUESTS = 1.2, 4


class Pick(NamedTuple):
    replica: ReplicaEntry
    cached_tokens: int  # as predicted


def pick(
    replicas: Sequence[ReplicaEntry], prefix: Prefix, weight: float, overfill: bool = False
) -> Pick | None:
    """Picks the replica with the lowest score, or None if all are full. `weight` is that of an uncached token."""
    if not overfill:
        replicas = [replica for replica in replicas if replica.requests < replica.limit]
    if not replicas:
        return None
    replicas = _without_busy_stragglers(replicas)
    max_requests = (
        _MAX_OVER_MEAN * sum([replica.requests for replica in replicas]) / len(replicas) + _SLACK_REQUESTS
    )
    length = len(prefix.tokens)
    best, best_cached, best_score = replicas[0], 0, math.inf
    for replica in replicas:
        if replica.requests > max_requests:
            continue
        score = replica.load_score + weight * length
        if replica.spare_tokens < length:
            score += _NO_PAGE_WEIGHT * (length - replica.spare_tokens)
        keys, pages = prefix[replica.paging] if replica.cache.keys else (), 0  # which spares the hashing
        if score >= best_score:
            # Only a hit of this many pages could win, so one look settles most replicas.
            pages = int((score - best_score) / (weight * replica.page_size)) + 1 if keys else 1
            if pages > len(keys) or keys[pages - 1] not in replica.cache.keys:
                continue
        pages = replica.cache.count_pages(keys, pages)
        score -= weight * replica.page_size * (pages - _FROM_HOST * replica.cache.count_in_host(keys, pages))
        if score < best_score:
            best, best_cached, best_score = replica, pages * replica.page_size, score
    return Pick(best, best_cached)


def _without_busy_stragglers(replicas: Sequence[ReplicaEntry]) -> Sequence[ReplicaEntry]:
    """Weighted least requests: whatever it has cached, a straggler takes only its speed's share of the others' mean."""
    requests = [replica.requests for replica in replicas if replica.slowdown == 1]
    if len(requests) in (0, len(replicas)):
        return replicas
    mean = sum(requests) / len(requests)
    return [
        each for each in replicas if each.slowdown == 1 or (each.requests + 1) * each.slowdown <= mean + 1
    ]
