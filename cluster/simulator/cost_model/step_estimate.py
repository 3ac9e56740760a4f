"""A group's step time, from what each of its replicas computes."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

from crossfeed.cluster.simulator.cost_model.kernel_times import KernelTimes
from crossfeed.cluster.simulator.cost_model.links import COLLECTIVE_SECONDS, AllToAllCost
from crossfeed.cluster.simulator.cost_model.rank_shape import Matrices, RankShape
from crossfeed.cluster.simulator.hardware import CostSource, StepWork
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import chunk_padding
from crossfeed.models.parallel.two_batch_overlap import FEWEST_TOKENS

# For each weight matrix, on an H200. The first is what Granite 1B and DeepSeek V2-Lite take at batch 1 beyond their
# rooflines. The second is the host's time to launch an eager step, from the TTFT of short prompts without graphs.
_KERNEL_SECONDS, _LAUNCH_SECONDS = 3.8e-6, 190e-6
# The standard deviation of the experts' loads over their mean, and the part of the imbalance that EPLB leaves: both
# from Granite 1B on 4 to 16 ranks. What it leaves without redundant experts is assumed.
_EXPERT_SPREAD, _LEFT_BY_EPLB, _LEFT_WITHOUT_REDUNDANCY = 0.82, 0.1, 1 / 3
_LOST_TO_OVERLAP = 24 / 108  # DeepSeek gives 24 of 132 SMs to the high-throughput all-to-all


class StepParts(NamedTuple):
    """A step's seconds. The keys of `crossfeed plan --json` follow these fields."""

    attention: float
    dense: float
    experts: float
    communication: float  # that nothing overlaps
    overhead: float  # between kernels, and waiting for the host


@dataclass(frozen=True)
class StepEstimator:
    """The replicas of an EP group wait for each other in every layer, but share the work of the experts.

    PP stages run one after another.
    """

    shape: RankShape
    layout: Layout
    times: KernelTimes
    experts: ExpertOptions
    all_to_all: AllToAllCost | None
    buckets: tuple[int, ...]  # the token counts of a replica's CUDA graphs
    limits: SchedulerLimits
    node_bytes_per_second: float
    acceptance: float  # of a draft token, if those before it were accepted
    drafter_layers: int

    @property
    def max_graph_tokens(self) -> int:
        return self.limits.max_graph_tokens

    def __call__(self, work: Sequence[StepWork]) -> float:
        """A step that only decodes is divided by the tokens that it yields, as in a measured profile."""
        seconds = sum(self.parts(work))
        if self._drafts and not any(each[0] or each[2] > self.limits.speculation.max_batch for each in work):
            return seconds / sum(self.acceptance**count for count in range(self._drafts + 1))
        return seconds

    def parts(self, work: Sequence[StepWork]) -> StepParts:
        shape, layout = self.shape, self.layout
        tokens = graph_tokens = total = sampled = 0
        chunked, longest, is_eager = [], (0, 0, 0), False
        for (prompt_tokens, pairs, decodes, context), replicas in Counter(work).items():
            rows = decodes * (1 + self._drafts) if decodes <= self.limits.speculation.max_batch else decodes
            tokens, sampled = max(tokens, prompt_tokens + rows), max(sampled, rows, 1)
            total += replicas * (prompt_tokens + rows)
            if prompt_tokens:
                position = max(pairs // prompt_tokens - prompt_tokens // 2, 0)
                padding = chunk_padding(rows, [(position, prompt_tokens)], self.limits)
                is_eager |= padding is None
                graph_tokens = max(graph_tokens, rows + (padding or 0) + prompt_tokens)
                spare_rows = 0 if padding else max(self.limits.max_decode_tokens - rows, 0)
                decoding = self._decode_attention(context, decodes, rows)
                chunked.append((prompt_tokens, max(pairs, prompt_tokens), position, spare_rows, decoding))
            elif context > longest[0]:
                longest = context, decodes, rows
        is_eager |= tokens > self.max_graph_tokens or bool(chunked and layout.cp_size > 1)

        attention = self._decode_attention(*longest)
        for prompt_tokens, pairs, position, spare_rows, decoding in chunked:
            own = self._prompt_attention(prompt_tokens, pairs, position, 0 if is_eager else spare_rows)
            attention = max(attention, own + decoding)
        # Attention and the routed experts skip a graph's padding, which the all-to-all does not send.
        padded = tokens if is_eager else self.buckets[bisect_left(self.buckets, max(tokens, graph_tokens))]

        batches = 2 if self.experts.two_batch_overlap and padded >= FEWEST_TOKENS else 1
        dense = batches * shape.layers * self._gemm(shape.dense, padded / batches / layout.cp_size)
        dense += shape.layers * padded / layout.cp_size * shape.elementwise_bytes * self.times.byte_seconds
        experts = batches * shape.moe_layers * self._routed_experts(total / batches)
        overhead = batches * shape.matrices * _KERNEL_SECONDS
        exchange = 0.0
        if self.all_to_all:
            sent = tokens / batches / (layout.tp_size * layout.cp_size)
            exchange = batches * shape.moe_layers * self.all_to_all.seconds(sent)
            if batches == 2:
                compute = attention + dense + experts + overhead
                takes_sms = sent > self.all_to_all.max_small_tokens
                exchange = max(exchange - compute, min(exchange, takes_sms * _LOST_TO_OVERLAP * compute))
        communication = exchange + self._collectives(padded)

        # A drafter's layer counts as one of the target's. Its first pass runs even while it proposes nothing.
        passes = self.limits.speculation.has_model * max(self._drafts * (sampled > 1), 1)
        if self.limits.speculation.block_size:
            passes = 1
        more = 1 + passes * self.drafter_layers / shape.layers
        head = (1 + passes) * self._gemm(shape.head, sampled)
        parts = [more * attention, more * dense + head, more * experts, more * communication, more * overhead]
        if is_eager:
            parts[-1] += max(more * batches * shape.matrices * _LAUNCH_SECONDS - sum(parts), 0)
        return StepParts(*parts)

    def sources(self) -> list[CostSource]:
        layout, shape = self.layout, self.shape
        kernels = ["dense", *["experts"] * bool(shape.experts)]
        kernels += [name for kernel in shape.attention for name in (kernel.decode, kernel.prefill)]
        sources = self.times.sources(kernels)
        sources.append(
            CostSource("kernel launches", "scaled", "from small models on one H200, by weight matrices")
        )
        if any(kernel.selects for kernel in shape.attention):
            sources.append(CostSource("the indexer's top-k", "assumed", "three passes over the scores"))
        if self.all_to_all:
            detail = f"{self._imbalance:.2f} on {layout.ep_size} ranks, from Granite 1B's routing"
            sources += [self.all_to_all.source, CostSource("expert imbalance", "scaled", detail)]
        if self.experts.two_batch_overlap:
            detail = "all compute hides the all-to-all, which takes 24 of 132 SMs in large steps"
            sources.append(CostSource("two_batch_overlap", "assumed", detail))
        if layout.replica_ranks > 1:
            detail = f"{self.node_bytes_per_second / 1e9:.0f} GB/s and {COLLECTIVE_SECONDS * 1e6:.0f} µs each"
            sources.append(CostSource("TP, PP and CP collectives", "assumed", detail))
        if self.limits.speculation.tokens:
            detail = f"{self.acceptance:.0%} of drafts are accepted (--acceptance), in steps without prompts"
            sources.append(CostSource("speculation", "assumed", detail))
        return sources

    @cached_property
    def _drafts(self) -> int:
        """The drafts that the scheduler would verify for a request."""
        chances = (self.acceptance**count for count in range(1, self.limits.speculation.tokens + 1))
        return sum(chance >= self.limits.speculation.min_acceptance for chance in chances)

    @cached_property
    def _slots(self) -> float:
        return (self.shape.experts + self.experts.redundant) / self.layout.ep_size

    @cached_property
    def _imbalance(self) -> float:
        """The busiest rank's rows over the mean, by Blom's estimate of the largest of normal draws."""
        ranks, options = self.layout.ep_size, self.experts
        excess = (
            _EXPERT_SPREAD * NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25)) / math.sqrt(self._slots)
        )
        if options.rebalance_every:
            redundancy = min(options.redundant / ranks, 1)
            excess *= redundancy * _LEFT_BY_EPLB + (1 - redundancy) * _LEFT_WITHOUT_REDUNDANCY
        return 1 + excess

    def _decode_attention(self, context: int, decodes: int, rows: int) -> float:
        if not decodes:
            return 0.0
        return sum(
            [kernel.decode_seconds(self.times, rows, context / decodes) for kernel in self.shape.attention]
        )

    def _prompt_attention(self, tokens: int, pairs: int, position: int, spare_rows: int) -> float:
        """The tokens that fall into a graph's `spare_rows` go through the decode kernels, each reading its context."""
        head = min(tokens, spare_rows)
        head_pairs = min(head * (position + (head + 1) // 2), pairs)
        seconds = self._decode_attention(head_pairs, head, head)
        if rest := tokens - head:
            mean, cp_size = max((pairs - head_pairs) / rest, 1), self.layout.cp_size
            seconds += sum([k.prefill_seconds(self.times, rest, mean, cp_size) for k in self.shape.attention])
        return seconds

    def _gemm(self, matrices: Matrices, rows: float, kernel: str = "dense", copies: float = 1) -> float:
        memory = copies * matrices.weight_bytes * self.times.byte_seconds
        return self.times.seconds(
            kernel, memory, rows * matrices.macs * self.times.mac_seconds(matrices.fp8_share)
        )

    def _routed_experts(self, tokens: float) -> float:
        """One layer on the busiest rank, which reads only the experts that got a row."""
        if not (shape := self.shape).experts:
            return 0.0
        chance = shape.top_k / (self._slots * self.layout.ep_size)
        touched = max(self._slots * (1 - (1 - chance) ** tokens), 1)
        return self._gemm(
            shape.expert, tokens * shape.top_k / self.layout.ep_size * self._imbalance, "experts", touched
        )

    def _collectives(self, tokens: int) -> float:
        """TP's ring all-reduces, CP's all-gathers of the new KV and of the outputs, and PP's sends."""
        shape, (_, tp_size, pp_size, cp_size) = self.shape, self.layout
        row_bytes = shape.hidden * shape.item_bytes
        calls, token_bytes = pp_size - 1, float((pp_size - 1) * row_bytes)
        if tp_size > 1:
            calls += 2 * shape.layers
            token_bytes += 2 * shape.layers * 2 * (1 - 1 / tp_size) * row_bytes / cp_size
        if cp_size > 1:
            calls += sum(kernel.layers for kernel in shape.attention) + 1
            kv_bytes = sum(
                kernel.layers * kernel.key_bytes / kernel.tokens_per_key for kernel in shape.attention
            )
            token_bytes += (1 - 1 / cp_size) * (kv_bytes + row_bytes)
        return calls * COLLECTIVE_SECONDS + tokens * token_bytes / self.node_bytes_per_second
