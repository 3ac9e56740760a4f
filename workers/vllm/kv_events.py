"""Translates vLLM's KV events to the page keys that routers use."""

from array import array
from collections import Counter
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, NullEventPublisher
from vllm.v1.engine.core import EngineCore

from crossfeed.core.kv_cache.page_hash import cache_key, hash_page, root_hash
from crossfeed.core.protocol.events import CacheTier, KVEvent


class KVEventTranslator(NullEventPublisher):
    """Replaces vLLM's event publisher, and computes our key for each block hash as vLLM computes the hash."""

    def __init__(self, core: EngineCore) -> None:
        self.page_size: int = core.scheduler.hash_block_size
        self.changes: list[KVEvent] = []
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self._keys: dict[bytes, int] = {}
        self._ref_counts: Counter[bytes] = (
            Counter()
        )  # the requests and cached pages that need an entry in _keys
        self._chains: dict[str, list[tuple[bytes, bytes]]] = {}  # a request's pages: vLLM's hash, and ours
        self._copies: Counter[int] = Counter()  # vLLM may cache one prefix in several pages
        self._cached_pages = 0
        core.scheduler.kv_event_publisher = self
        if core.vllm_config.cache_config.enable_prefix_caching:
            self._hash_for_vllm, core.request_block_hasher = core.request_block_hasher, self._hash

    def pages(self) -> tuple[int, int, int]:
        """Counts held, cached and free pages. Held pages are taken to be among the cached, which all full ones are."""
        total = self._pool.num_gpu_blocks - 1  # without vLLM's null block
        unheld = self._pool.get_num_free_blocks()
        cached = min(max(self._cached_pages - (total - unheld), 0), unheld)
        return total - unheld, cached, unheld - cached

    def publish(self, batch: KVEventBatch) -> None:
        for event in batch.events:
            if isinstance(event, (BlockStored, BlockRemoved)):
                for block_hash in filter(self._keys.__contains__, event.block_hashes):
                    self._count(block_hash, stored=isinstance(event, BlockStored))

    def forget(self, vllm_id: str) -> None:
        """Drops a request's hashes, once the events of its last step have been published."""
        for block_hash, _ in self._chains.pop(vllm_id, ()):
            self._release(block_hash)

    def _hash(self, request: Any) -> list[bytes]:
        hashes: list[bytes] = self._hash_for_vllm(request)
        for index, block_hash in enumerate(hashes, len(request.block_hashes)):
            chain = self._chains.setdefault(request.request_id, [])
            previous = chain[index - 1][1] if index else root_hash(bytes.fromhex(request.cache_salt or ""))
            tokens = request.all_token_ids[index * self.page_size : (index + 1) * self.page_size]
            page_hash = hash_page(previous, array("i", tokens).tobytes())
            chain.append((block_hash, page_hash))
            self._keys[block_hash] = cache_key(page_hash)
            self._ref_counts[block_hash] += 1
        return hashes

    def _count(self, block_hash: bytes, stored: bool) -> None:
        key, step = self._keys[block_hash], 1 if stored else -1
        self._cached_pages += step
        self._copies[key] += step
        if self._copies[key] == stored:  # the first copy came, or the last went
            self.changes.append(KVEvent(key, CacheTier.DEVICE if stored else CacheTier.NONE))
        if not self._copies[key]:
            del self._copies[key]
        if stored:
            self._ref_counts[block_hash] += 1
        else:
            self._release(block_hash)

    def _release(self, block_hash: bytes) -> None:
        self._ref_counts[block_hash] -= 1
        if not self._ref_counts[block_hash]:
            del self._ref_counts[block_hash], self._keys[block_hash]
