"""Sizes the KV cache: how the ranks on one device split its memory."""

from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.scheduler.limits import SchedulerLimits

_MIN_KV_TOKENS = 256  # tokens


class Buffers(NamedTuple):
    """The bytes that a rank allocates whatever the size of its KV cache."""

    rings: int
    sampler: int
    page_table: int
    cpu_offload: int = 0  # CPU offload; counted only for a CPU rank, where it comes out of the same memory
    graphs: int = 0  # an estimate, since CUDA graphs are captured after the KV cache is allocated


def rank_buffers(limits: SchedulerLimits, layout: StateLayout, vocab_size: int) -> Buffers:
    slots = limits.max_running + 1  # one is for padding
    return Buffers(
        rings=limits.rings * layout.ring_bytes,
        sampler=slots * vocab_size * (4 + 1 + 4),  # a token's bias, presence in the prompt, and count
        page_table=slots * (limits.max_context // limits.page_size + 1) * 4,
    )


def check_cpu_offload_fits(byte_count: int, host: str, ranks: int, free_bytes: int) -> None:
    if byte_count * ranks > free_bytes:
        raise SetupError(
            f"cache.host_memory is {format_bytes(byte_count)} for each rank, and {ranks} rank(s) are starting "
            f"on {host}, which has {format_bytes(free_bytes)} free"
        )


@dataclass(frozen=True)
class DeviceBudget:
    name: str
    free_at_start: int
    memory_fraction: float
    weight_bytes: tuple[int, ...]  # of each rank on the device
    buffers: Buffers = Buffers(0, 0, 0)  # noqa: RUF009 (immutable; the same for each rank)

    @property
    def allowed(self) -> int:
        return int(self.free_at_start * self.memory_fraction)

    def check_weights_fit(self) -> None:
        if sum(self.weight_bytes) >= self.allowed:
            raise self._too_little(f"the weights need {format_bytes(sum(self.weight_bytes))}")

    def pages_per_rank(
        self, free_when_loaded: int, page_bytes: int, page_size: int, context: int | None
    ) -> int:
        """Splits what loading and warm-up have left into equal KV caches, each of which must hold `context` tokens."""
        # These are allocated with the KV cache. Host memory that has not been touched yet still shows as free.
        later = self.buffers.rings + self.buffers.cpu_offload + self.buffers.graphs
        measured = self.free_at_start - free_when_loaded + len(self.weight_bytes) * later
        used = max(measured, sum(weights + sum(self.buffers) for weights in self.weight_bytes))
        pages = (self.allowed - used) // len(self.weight_bytes) // page_bytes - 1  # one is scratch
        if pages * page_size < (context or _MIN_KV_TOKENS):
            tokens = f"limits.max_context ({context} tokens)" if context else f"{_MIN_KV_TOKENS} tokens"
            raise self._too_little(
                f"weights, buffers and working memory take {format_bytes(used)}, which leaves each rank "
                f"a KV cache of {max(pages, 0) * page_size} tokens, less than {tokens}"
            )
        return pages

    def pages_under_ulimit(self, free: int, page_bytes: int, page_size: int, context: int | None) -> int:
        """A ulimit holds for each process, and counts what is only mapped, such as thread stacks and malloc arenas.

        These and the activations get half of what is `free`.
        """
        pages = (free - sum(self.buffers)) // 2 // page_bytes
        if pages * page_size < (needed := context or _MIN_KV_TOKENS):
            raise SetupError(
                f"too little memory on {self.name}: ulimit -v or -d leaves a rank {format_bytes(max(free, 0))} after "
                f"loading, for a KV cache of {max(pages, 0) * page_size} tokens, less than {needed}"
            )
        return pages

    def _too_little(self, need: str) -> SetupError:
        return SetupError(
            f"too little memory on {self.name}: {need}; its {len(self.weight_bytes)} rank(s) may use "
            f"{format_bytes(self.allowed)}, which is limits.memory_fraction ({self.memory_fraction}) "
            f"of the {format_bytes(self.free_at_start)} that was free"
        )
