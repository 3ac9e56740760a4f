"""A model on a rank of an ExpertGroup, stepped by hand."""

import itertools
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.parallel import expert_group, two_batch_overlap
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from tests.support.by_hand import batch_of, init_parallel_state, own_rank, pp_forward

_PAGE_SIZE, _PAGES = 128, 3  # for each sequence


class Script(NamedTuple):
    """A sequence. Step n computes its tokens from edge n to edge n + 1."""

    tokens: list[int]
    edges: list[int]

    def at(self, step):
        return range(*self.edges[step : step + 2]) if step + 1 < len(self.edges) else range(0)


class Served(NamedTuple):
    logprobs: list  # for each script, [steps, vocabulary]. Empty before the last PP rank
    placements: list  # after each step, [layers, ranks, slots]
    expert_load: dict
    description: str
    calls: list  # of the all-to-all, in the first step


def serve(folder, settings, layout, scripts, dtype="float32", machines=None, deterministic=False):
    """`scripts` has a list for each replica. Even steps of two tokens are overlapped."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        stack.enter_context(batch_invariant_mode(deterministic))
        stack.enter_context(patch.object(two_batch_overlap, "FEWEST_TOKENS", 2))
        if machines:
            nodes, _ = stack.enter_context(machines.installed())
            stack.enter_context(
                patch.object(expert_group, "detect_node_capabilities", lambda *_: nodes[own_rank()])
            )
        return _serve(Checkpoint(folder, deterministic=deterministic), settings, layout, scripts, dtype)


def _serve(checkpoint, settings, layout, scripts, dtype):
    coords, (parallel, ep_group) = layout.coords(own_rank()), init_parallel_state(layout)
    if parallel is None:
        return None
    experts = ExpertGroup.join(
        settings,
        ep_group,
        CPU,
        config=checkpoint.config,
        dtype=dtype,
        max_tokens=300,
        max_decodes=4,
        deterministic=checkpoint.deterministic,
    )
    watched = _Watched(experts.all_to_all)
    model = experts.attach(checkpoint.load(dtype, CPU.device, watched, parallel=parallel, experts=settings))
    own = scripts[coords.dp_rank]
    pool = StatePool(StateLayout(model.states, _PAGE_SIZE), _PAGES * (len(own) + 1), CPU.device, len(own) + 1)
    pool.memory[:] = 0xFF  # NaN, which spreads from any read of what was never written
    addresses = _addresses(model, settings)

    logprobs, placements, first_calls = [[] for _ in own], [], None
    for step in range(max(len(script.edges) for each in scripts for script in each) - 1):
        num_tokens_across_dp = tuple(sum(len(script.at(step)) for script in each) for each in scripts)
        if num_tokens_across_dp[coords.dp_rank]:
            batch, last_rows = _batch(own, step, pool, num_tokens_across_dp)
            hidden = pp_forward(model, batch, layout)
            for number, row in last_rows.items() if model.parallel.is_last else ():
                logprobs[number] += model.logits(hidden[row : row + 1]).float().log_softmax(-1).tolist()
        else:
            for idle_forward in model.idle_moe_forwards:
                idle_forward(num_tokens_across_dp)
        experts.after_step()
        placements.append([layer.placement.tolist() for layer in model.expert_layers])
        first_calls = first_calls or list(watched.calls)
    assert _addresses(model, settings) == addresses, "a captured graph would go on reading the old tensors"
    return Served(logprobs, placements, experts.take_load(), experts.description, first_calls)


def _batch(scripts, step, pool, num_tokens_across_dp):
    """With the row of each script's last token."""
    pieces = [
        (script.tokens, script.at(step), slot) for slot, script in enumerate(scripts, 1) if script.at(step)
    ]
    pieces.sort(key=lambda piece: len(piece[1]))
    ends = itertools.accumulate(len(positions) for _, positions, _ in pieces)
    last_rows = {slot - 1: end - 1 for (_, _, slot), end in zip(pieces, ends, strict=True)}
    page_table = [range(slot * _PAGES, (slot + 1) * _PAGES) for slot in range(len(scripts) + 1)]
    return batch_of(pieces, page_table, pool, num_tokens_across_dp), last_rows


def _addresses(model, settings):
    layers = model.expert_layers if settings.rebalance_every else ()
    return [tensor.data_ptr() for layer in layers for tensor in (*layer.stored_tensors(), layer._copies)]


class _Watched:
    """Notes when each exchange begins and when it has ended."""

    def __init__(self, inner):
        self._inner, self.rank, self.ranks, self.calls = inner, inner.rank, inner.ranks, []

    def dispatch(self, *arguments):
        return self._note("dispatch", "arrived", self._inner.dispatch(*arguments))

    def combine(self, *arguments):
        return self._note("combine", "returned", self._inner.combine(*arguments))

    def _note(self, beginning, end, wait):
        def noted():
            result = wait()
            self.calls.append(end)
            return result

        self.calls.append(beginning)
        return noted
