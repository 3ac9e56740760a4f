"""A replica's scheduler limits, from which the sizes of its buffers follow."""

from dataclasses import dataclass
from typing import Literal

from crossfeed.core.scheduler.speculation import NO_SPECULATION, SpeculativeConfig

# Of all of a model's layers. It decides which contexts a CUDA graph takes:
# - gqa, dense or block-sparse: the prefill kernels take any prefix, since they read its pages in place.
# - sparse: they do too, and a prompt token costs about as much in the decode kernels.
# - other: their launches depend on the prefix, as MLA's up-projection does.
AttentionType = Literal["gqa", "sparse", "other"]


@dataclass(frozen=True)
class SchedulerLimits:
    page_size: int
    max_context: int
    max_running: int
    max_step_tokens: int
    prefix_caching: bool = True
    snapshot_interval: int | None = None  # tokens; None for a model without ring buffers
    pp_size: int = 1
    speculation: SpeculativeConfig = NO_SPECULATION
    attention_type: AttentionType = "other"
    max_graph_tokens: int = 0  # the largest CUDA graph's

    @property
    def max_decode_tokens(self) -> int:
        """The most decode tokens in a step, drafts included."""
        drafting = min(self.speculation.max_batch, self.max_running)
        return max(
            self.max_running, drafting * (1 + self.speculation.tokens), self.speculation.draft_rows(drafting)
        )

    def fits_block(self, position: int, blocks_before: int) -> bool:
        """Whether a block drafter's pass has room for one more block, which begins at `position`."""
        rows = self.speculation.draft_rows(blocks_before + 1)
        fits_context = position + self.speculation.block_size <= self.max_context
        return fits_context and rows <= min(self.max_decode_tokens, self.max_step_tokens)

    @property
    def snapshots(self) -> int:
        return max(self.max_running, 16) if self.snapshot_interval and self.prefix_caching else 0

    @property
    def rings(self) -> int:
        """The ring buffers to allocate: one for padding, one for each slot, and then the snapshots."""
        return self.max_running + 1 + self.snapshots if self.snapshot_interval else 0
