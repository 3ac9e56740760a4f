"""A model's steps, with a checksum of each token's result after every kernel that the layers call."""

import sys
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.batch import Span
from crossfeed.models.kernels.act_quant import QuantizedInput
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import GraphedForward, GraphPool
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.sampler import compute_logprobs

_CALLERS = tuple(f"crossfeed.models.{folder}." for folder in ("layers", "families", "parallel"))
GRAPH_DECODES = 16


class TracedModel:
    """Has `slots` sequences, from slot 1, of up to `context` tokens. State that was never written is NaN."""

    def __init__(self, model, platform, slots, context, monkeypatch):
        self._model, self._copier, self._calls = model, Copier(platform), []
        layout = StateLayout(model.states, choose_page_size(model.states, None))
        interval = 4096 if layout.ring_bytes else None  # without one, the pool has no ring buffers
        limits, pages = (
            SchedulerLimits(layout.page_size, context, GRAPH_DECODES, context, snapshot_interval=interval),
            context // layout.page_size + 1,
        )
        pool = StatePool(layout, slots * pages, platform.device, limits.rings)
        pool.memory[: pool.pages * layout.page_bytes] = pool.rings[1:] = 0xFF
        pool.rings[:1] = 0
        inputs = InputBuilder(pool, limits, self._copier)
        shuffled = enumerate(torch.randperm(pool.pages).tolist())
        inputs.map_pages([(1 + index // pages, index % pages, page) for index, page in shuffled])
        self._forward = GraphedForward(self._checksums, inputs, GraphPool())
        for module in [module for name, module in sys.modules.items() if name.startswith(_CALLERS)]:
            for name, function in list(vars(module).items()):
                if hasattr(function, "__wrapped__") and ".kernels." in function.__module__:
                    monkeypatch.setattr(module, name, partial(self._call, function))

    @property
    def operations(self):
        """The names of a step's columns."""
        return [f"call {number}, {name}" for number, (name, _) in enumerate(self._calls)]

    def prepare(self, steps):
        """Compiles the kernels of `steps` in parallel, and captures their CUDA graphs."""
        from crossfeed.models.kernels.triton.precompile import compiling_only

        with compiling_only():
            for arguments in steps:
                self.step(*arguments)
        buckets = {bucket for _, _, bucket in steps if bucket}
        with torch.inference_mode(), batch_invariant_mode(self._model.deterministic):
            self._forward.capture(buckets, 1, self._copier.device)

    def step(self, decodes, chunks, bucket):
        """Each is a list of (a sequence's tokens, positions, slot). Returns checksums: [tokens, operations]."""
        rows, spans = [], []
        for index, (tokens, positions, slot) in enumerate([*decodes, *chunks]):
            spans += [Span(len(rows), len(positions), slot, positions[0])] * (index >= len(decodes))
            rows += [(tokens[position], position, slot) for position in positions]
        size = bucket or len(rows)
        packed = self._copier.upload(list(zip(*rows, *[(0, 0, 0)] * (size - len(rows)), strict=True)))
        with torch.inference_mode(), batch_invariant_mode(self._model.deterministic):
            return self._forward(packed, tuple(spans), StepShape((size,), bucket))[: len(rows)].cpu()

    def _checksums(self, batch):
        self._calls, self._tokens = [], len(batch.positions)
        logits, ones = (
            self._model.logits(self._model.forward(batch)),
            torch.ones_like(batch.positions).float(),
        )
        limits = torch.stack([50 * ones, 0.9 * ones, 0 * ones])
        sampled = sample_tokens(logits, ones, batch.token_ids.long(), batch.positions, limits)
        self._note("sample_tokens", sampled.T)
        self._note("compute_logprobs", compute_logprobs(logits, sampled[0], 5))
        # The last column says whether the logits were finite, since NaNs would be equal too.
        return torch.stack([*(checksum for _, checksum in self._calls), sampled[1]], dim=1)

    def _call(self, kernel, *arguments, **keywords):
        result, caller = (
            kernel(*arguments, **keywords),
            sys._getframe(2 if kernel.__name__ == "linear" else 1),
        )
        self._note(f"{kernel.__name__} in {caller.f_code.co_qualname}:{caller.f_lineno}", result)
        return result

    def _note(self, name, result):
        for leaf in tree_leaves(result):
            for rows in (
                (leaf.values[: len(leaf)], leaf.scales[: len(leaf)])
                if isinstance(leaf, QuantizedInput)
                else (leaf,)
            ):
                if torch.is_tensor(rows):
                    self._calls.append((f"{name}, {rows.dtype}{list(rows.shape[1:])}", self._checksum(rows)))

    def _checksum(self, rows):
        raw = (
            rows.clone(memory_format=torch.contiguous_format)
            .view(-1)
            .view(torch.uint8)
            .view(self._tokens, -1)
        )
        words = raw.int() if raw.shape[1] % 4 else raw.view(torch.int32)
        factors = torch.arange(1, 2 * words.shape[1], 2, dtype=torch.int32, device=words.device)
        return words.mul_(factors).sum(1, dtype=torch.int32)
