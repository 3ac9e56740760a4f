"""Follows vLLM's prefix cache, under the names by which routers know prefixes."""

from array import array
from collections import Counter
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, NullEventPublisher
from vllm.v1.engine.core import EngineCore

from crossfeed.core.kv_cache.page_hash import cache_key, hash_page, root_hash
from crossfeed.core.protocol.events import CacheTier, KVEvent


class CacheMirror(NullEventPublisher):
    """Learns our key for each of vLLM's hashes as vLLM computes it, and takes the place of its event publisher."""

    def __init__(self, core: EngineCore) -> None:
        self.page_size: int = core.scheduler.hash_block_size
        self.changes: list[KVEvent] = []
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self._keys: dict[bytes, int] = {}
        self._users: Counter[bytes] = Counter()  # the requests and cached pages that need an entry in _keys
        self._chains: dict[str, list[tuple[bytes, bytes]]] = {}  # a request's pages: vLLM's hash, and ours
        self._copies: Counter[int] = Counter()  # vLLM may cache one prefix in several pages
        self._cached_pages = 0
        core.scheduler.kv_event_publisher = self
        if core.vllm_config.cache_config.enable_prefix_caching:
            self._hash_for_vllm, core.request_block_hasher = core.request_block_hasher, self._hash

    def pages(self) -> tuple[int, int, int]:
        """Held, cached and free. Held pages are taken to be among the cached, which all full ones are."""
        total, unheld = (
            self._pool.num_gpu_blocks - 1,
            self._pool.get_num_free_blocks(),
        )  # one is vLLM's null page
        cached = min(max(self._cached_pages - (total - unheld), 0), unheld)
        return total - unheld, cached, unheld - cached

    def publish(self, batch: KVEventBatch) -> None:
        for event in batch.events:
            if isinstance(event, (BlockStored, BlockRemoved)):
                for theirs in filter(self._keys.__contains__, event.block_hashes):
                    self._count(theirs, stored=isinstance(event, BlockStored))

    def forget(self, name: str) -> None:
        """Only once the events of the request's last step have been published."""
        for theirs, _ in self._chains.pop(name, ()):
            self._release(theirs)

    def _hash(self, request: Any) -> list[bytes]:
        hashes: list[bytes] = self._hash_for_vllm(request)
        for index, theirs in enumerate(hashes, len(request.block_hashes)):
            chain = self._chains.setdefault(request.request_id, [])
            previous = chain[index - 1][1] if index else root_hash(bytes.fromhex(request.cache_salt or ""))
            tokens = request.all_token_ids[index * self.page_size : (index + 1) * self.page_size]
            ours = hash_page(previous, array("i", tokens).tobytes())
            chain.append((theirs, ours))
            self._keys[theirs] = cache_key(ours)
            self._users[theirs] += 1
        return hashes

    def _count(self, theirs: bytes, stored: bool) -> None:
        key, step = self._keys[theirs], 1 if stored else -1
        self._cached_pages += step
        self._copies[key] += step
        if self._copies[key] == stored:  # the first copy came, or the last went
            self.changes.append(KVEvent(key, CacheTier.DEVICE if stored else CacheTier.NONE))
        if not self._copies[key]:
            del self._copies[key]
        if stored:
            self._users[theirs] += 1
        else:
            self._release(theirs)

    def _release(self, theirs: bytes) -> None:
        self._users[theirs] -= 1
        if not self._users[theirs]:
            del self._users[theirs], self._keys[theirs]
