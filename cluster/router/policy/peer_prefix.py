"""Whether a replica should pull a prompt's prefix from a peer, in place of computing it."""

import math
from itertools import chain
from typing import NamedTuple

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.scoring import Pick
from crossfeed.core.protocol.roles import Role

_MIN_TOKENS = 256
_HANDSHAKE_SECONDS = 0.02  # the fetch, the offer and the read's end, each of which may wait for a step


class PrefixPeer(NamedTuple):
    replica: ReplicaEntry
    peer_fetch_below: int  # the replica's own hit may have grown by the time that it admits the request


def find_prefix_peer(
    registry: ReplicaRegistry, chosen: Pick, prefix: Prefix, policy: str | None
) -> PrefixPeer | None:
    """Finds the peer with the longest prefix, if that is enough longer than the chosen replica's own."""
    replica, spec, load = chosen.replica, chosen.replica.group.spec, chosen.replica.load
    if policy is None:
        policy = "auto" if load.host_pages_free or load.host_pages_cached or load.host_pages_held else "never"
    if policy == "never" or not spec.pull_tokens_per_second:
        return None
    min_tokens = (
        1 if policy == "always" else _break_even(load.prefill_tokens_per_second, spec.pull_tokens_per_second)
    )
    keys = prefix[replica.paging]
    if chosen.cached_tokens + min_tokens > len(keys) * spec.page_size:
        return None
    pages = math.ceil((chosen.cached_tokens + min_tokens) / spec.page_size)
    peers = chain.from_iterable(
        registry.pool(spec.model_id, role).get(spec.transfer_format, ()) for role in Role
    )
    hits = {
        peer: peer.cache.count_pages(keys, pages)
        for peer in peers
        if keys[pages - 1] in peer.cache.keys and peer is not replica
    }
    if not hits:
        return None
    best = max(
        hits, key=lambda peer: (hits[peer], -peer.cache.count_in_host(keys, hits[peer]), -peer.load_score)
    )
    return PrefixPeer(best, hits[best] * spec.page_size - math.ceil(min_tokens) + 1)


def _break_even(computed_per_second: float, pulled_per_second: float) -> float:
    """The fewest tokens that are pulled sooner than computed. A replica of unknown speed is new, and likely slower."""
    if not computed_per_second:
        return _MIN_TOKENS
    saved_per_token = 1 / computed_per_second - 1 / pulled_per_second
    return max(_HANDSHAKE_SECONDS / saved_per_token, _MIN_TOKENS) if saved_per_token > 0 else math.inf
