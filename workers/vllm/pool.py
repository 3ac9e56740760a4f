"""Sizes vLLM's pool of pages. vLLM's own measurement holds only on a GPU that no other rank is using."""

import psutil
import torch
from vllm.config import CacheConfig

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.workers.vllm.arguments import Arguments
from crossfeed.workers.vllm.settings import VllmSettings
from crossfeed.workers.worker import RankConfig

_POOL_SHARE = 0.75  # of what the weights leave; the rest is working memory
_CPU_POOL_BYTES = 2 * 2**30  # unless asked for more: vLLM writes to all of its pool at the start


class PoolBudget:
    def __init__(self, settings: VllmSettings, seat: RankConfig) -> None:
        self._tokens, self._on_cpu = settings.cache_tokens, settings.platform == "cpu"
        self._bytes = int(seat.surveys[seat.rank].free_bytes * settings.memory_fraction / seat.sharers)
        self._sets_bytes = (
            self._on_cpu or seat.sharers > 1
        ) and "kv_cache_memory_bytes" not in settings.arguments

    def arguments(self) -> Arguments:
        """vLLM must know early that the size will be given. Until `settle`, it is given as 1."""
        total = psutil.virtual_memory().total if self._on_cpu else torch.cuda.mem_get_info()[1]
        return (
            {"gpu_memory_utilization": self._bytes / total}
            | ({"kv_cache_memory_bytes": 1} if self._sets_bytes else {})
            | ({"num_gpu_blocks_override": 1} if self._tokens else {})
        )

    def used_bytes(self) -> int:
        """By this process."""
        return int(psutil.Process().memory_info().rss if self._on_cpu else torch.cuda.memory_reserved())

    def settle(self, cache: CacheConfig, weight_bytes: int) -> None:
        """Once the model is loaded, which fixes the size of a page."""
        if self._tokens:
            if self._tokens < cache.block_size:
                raise SetupError(
                    f"cache.max_tokens ({self._tokens}) is less than one page ({cache.block_size})"
                )
            cache.num_gpu_blocks_override = self._tokens // cache.block_size + 1  # vLLM keeps one for itself
        if self._sets_bytes:
            if weight_bytes >= self._bytes:
                raise SetupError(
                    f"the weights take {format_bytes(weight_bytes)}, "
                    f"but this rank's share of the memory is {format_bytes(self._bytes)}"
                )
            pool = int((self._bytes - weight_bytes) * _POOL_SHARE)
            cache.kv_cache_memory_bytes = (
                min(pool, _CPU_POOL_BYTES) if self._on_cpu and not self._tokens else pool
            )
