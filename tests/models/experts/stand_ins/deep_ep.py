"""DeepEP's `Buffer` and `ElasticBuffer`."""

import os
from collections import Counter
from types import SimpleNamespace

import torch

from tests.models.experts.stand_ins.wire import add_up, deliver, everyones, padded, same_everywhere

NODE = 8  # tests lower it, to have two nodes in four processes
HAS_GIN = True
topk_idx_t = torch.int64
calls = Counter()


def _dispatch(group, experts, x, topk_idx, topk_weights):
    values, *scales = x if isinstance(x, tuple) else (x,)
    assert values.dtype == (torch.float8_e4m3fn if scales else torch.bfloat16)
    assert not scales or (scales[0].dtype == torch.float32 and scales[0].shape[1] * 128 == values.shape[1])
    assert len(values) and values.shape[1] * values.itemsize % 16 == 0
    assert topk_idx.dtype == topk_idx_t and topk_weights.dtype == torch.float32
    assert experts % group.size() == 0
    slots = experts // group.size()
    delivery = deliver(group, slots, topk_idx, topk_weights, values, *scales)
    ids, weights, *payload = delivery.parts
    is_local = ids // slots == group.rank()
    return delivery, payload, torch.where(is_local, ids % slots, -1), weights * is_local


def _payload(parts):
    return tuple(parts) if len(parts) == 2 else parts[0]


class _Config:
    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return hidden_bytes * 128

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        assert num_ranks > NODE, "a build for one node may lack NVSHMEM"
        return hidden_bytes * 256


class Buffer:
    num_sms = 20

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        *,
        explicitly_destroy=False,
    ):
        self._group, self._between_nodes = group, group.size() > NODE
        assert group.size() < NODE or group.size() % NODE == 0
        assert num_nvl_bytes % 128 == num_rdma_bytes % 128 == 0
        assert not num_rdma_bytes or self._between_nodes or low_latency_mode
        self._nvl_bytes, self._rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self._low_latency_mode, self._queue_pairs = low_latency_mode, num_qps_per_rank
        self._queue_depth = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))
        self._is_dirty, self._unreceived = False, False

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
        return _Config()

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        message = max(16 + 2 * hidden, hidden // 128 * 4 + 2 * hidden)
        signals = -(-4 * num_experts // 128) * 128
        return (4 * num_experts * num_max_dispatch_tokens_per_rank * message + 2 * signals + 128) // 128 * 128

    def get_dispatch_layout(self, topk_idx, num_experts):
        assert topk_idx.dtype == topk_idx_t and topk_idx.is_contiguous()
        ranks = self._group.size()
        is_for_rank = (topk_idx[:, :, None] // (num_experts // ranks) == torch.arange(ranks)).any(1)
        per_node = (
            is_for_rank.view(len(topk_idx), -1, NODE).any(2).sum(0).int() if self._between_nodes else None
        )
        per_expert = topk_idx[topk_idx >= 0].bincount(minlength=num_experts).int()
        return is_for_rank.sum(0).int(), per_node, per_expert, is_for_rank, None

    def dispatch(
        self,
        x,
        *,
        num_tokens_per_rank,
        num_tokens_per_rdma_rank,
        is_token_in_rank,
        num_tokens_per_expert,
        topk_idx,
        topk_weights,
        num_worst_tokens=0,
    ):
        assert num_tokens_per_rank.shape == (self._group.size(),) == is_token_in_rank.shape[1:]
        assert (num_tokens_per_rdma_rank is not None) == self._between_nodes
        assert not (self._between_nodes and num_worst_tokens), "only within a node"
        assert num_worst_tokens or not calls["captured"], (
            "a dispatch that was not waited for may write the count"
        )
        self._high_throughput("captured" if num_worst_tokens else "counted")
        delivery, payload, ids, weights = _dispatch(
            self._group, len(num_tokens_per_expert), x, topk_idx, topk_weights
        )
        assert self._nvl_bytes >= _Config().get_nvl_buffer_size_hint(
            2 * payload[0].shape[1], self._group.size()
        )
        if not self._between_nodes:
            assert len(num_tokens_per_expert) <= 128 * self._group.size()
            assert payload[0].shape[1] * payload[0].itemsize // 2 + 8 <= 8192
        rows = num_worst_tokens or len(ids)
        received = _payload([padded(part, rows) for part in payload])
        return received, padded(ids, rows, -1), padded(weights, rows), [], (delivery, rows), None

    def combine(self, x, handle):
        delivery, rows = handle
        assert len(x) == rows
        self._high_throughput("combine")
        return add_up(self._group, delivery, x), None, None

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank, hidden, num_experts):
        assert self._low_latency_mode
        same_everywhere(self._group, "clean")
        self._is_dirty = False

    def low_latency_dispatch(
        self,
        x,
        topk_idx,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        *,
        use_fp8=True,
        round_scale=False,
        return_recv_hook=False,
    ):
        cap, ranks, hidden = num_max_dispatch_tokens_per_rank, self._group.size(), x.shape[1]
        slots = num_experts // ranks
        self._low_latency(cap, num_experts)
        assert x.dtype == torch.bfloat16 and 0 < len(x) <= cap and ranks * cap % 4 == 0
        assert hidden in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
        assert topk_idx.dtype == topk_idx_t and topk_idx.shape[1] <= 9
        assert self._rdma_bytes >= self.get_low_latency_rdma_size_hint(cap, hidden, ranks, num_experts)
        assert self._queue_pairs >= slots and self._queue_depth >= 2 * (cap + 1)
        (ids, rows), origins, _ = deliver(self._group, slots, topk_idx, x)
        chosen = [(ids == self._group.rank() * slots + slot).any(1) for slot in range(slots)]
        arrived = [torch.stack([padded(rows[mask], ranks * cap) for mask in chosen])]
        if use_fp8:  # the scales are column-major
            runs = arrived[0].float().unflatten(2, (-1, 128))
            scales = runs.abs().amax(3).clamp(min=1e-4) / 448
            scales = 2 ** scales.log2().ceil() if round_scale else scales
            arrived = [
                (runs / scales[..., None]).flatten(2).to(torch.float8_e4m3fn),
                scales.mT.contiguous().mT,
            ]
        handle = [[origins[row] for row in mask.nonzero().flatten()] for mask in chosen], cap, num_experts
        (*payload, counts), hook = self._later([*arrived, torch.stack(chosen).sum(1).int()], return_recv_hook)
        return _payload(payload), counts, handle, None, hook

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, *, return_recv_hook=False):
        origins, cap, experts = handle
        self._low_latency(cap, experts)
        assert (
            x.dtype == torch.bfloat16
            and x.is_contiguous()
            and x.shape[:2] == (len(origins), self._group.size() * cap)
        )
        assert topk_idx.dtype == topk_idx_t and topk_weights.dtype == torch.float32
        own = {
            (self._group.rank() * len(origins) + slot, *origin): x[slot, row].float().numpy()
            for slot, listed in enumerate(origins)
            for row, origin in enumerate(listed)
        }
        outputs = {key: row for theirs in everyones(self._group, own) for key, row in theirs.items()}
        total = torch.zeros(len(topk_idx), x.shape[2])
        for token, choice in (topk_idx >= 0).nonzero().tolist():
            row = outputs[int(topk_idx[token, choice]), self._group.rank(), token]
            # In float64, so that it rounds once, as an FMA does.
            total[token] += topk_weights[token, choice] * torch.from_numpy(row).double()
        [combined], hook = self._later([total.bfloat16()], return_recv_hook)
        return combined, None, hook

    def _high_throughput(self, name):
        same_everywhere(self._group, "high throughput")
        assert not self._between_nodes or (
            0 < self._rdma_bytes < 2**31 - 1 and self._queue_pairs >= self.num_sms
        )
        assert not (self._between_nodes and self._unreceived), "the modes share the RDMA buffer"
        self._is_dirty |= self._between_nodes
        calls[name] += 1

    def _low_latency(self, cap, experts):
        same_everywhere(self._group, "low latency", cap, experts)
        assert self._low_latency_mode and not self._is_dirty
        assert not self._unreceived, "this call clears the signals that the last one's hook waits for"
        calls["low latency"] += 1

    def _later(self, results, hooked):
        """Nothing has arrived until the hook is called."""
        early, self._unreceived = [torch.zeros_like(result) for result in results], True

        def hook():
            assert self._unreceived
            self._unreceived = False
            for target, result in zip(early, results, strict=True):
                target.copy_(result)

        return early, hook if hooked else hook()


class ElasticBuffer:
    def __init__(
        self,
        group,
        *,
        num_max_tokens_per_rank,
        hidden,
        num_topk,
        use_fp8_dispatch=False,
        explicitly_destroy=False,
    ):
        has_gin = HAS_GIN and group.size() > NODE  # a lone node may have no NIC
        if not has_gin and os.environ.get("EP_DISABLE_GIN") != "1":
            raise RuntimeError(
                'Assertion exception (nccl.cu:87): props.railedGinType and "NCCL GIN is unavailable."'
            )
        assert hidden % 256 == 0 and num_topk <= 32 and num_max_tokens_per_rank > 0
        self._group, self._largest_cap, self._shape = (
            group,
            num_max_tokens_per_rank,
            (hidden, num_topk, use_fp8_dispatch),
        )

    def get_theoretical_num_sms(self, num_experts, num_topk, *, rdma_gbs=0, nvlink_gbs=0):
        """Without ibstat, or a card named mlx5_0, it finds a speed of 0."""
        if self._group.size() <= NODE:
            return 64
        return 2 * round(rdma_gbs / 8) if 1 / rdma_gbs > 1 / nvlink_gbs else 64

    def dispatch(
        self, x, *, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank, num_sms=0, do_cpu_sync=True
    ):
        num_sms = num_sms or self.get_theoretical_num_sms(num_experts, topk_idx.shape[1])
        same_everywhere(self._group, num_max_tokens_per_rank, num_experts, num_sms)
        assert not do_cpu_sync, "this holds the GIL until the last rank arrives"
        assert len(topk_idx) <= num_max_tokens_per_rank <= self._largest_cap
        assert num_max_tokens_per_rank == self._largest_cap or num_max_tokens_per_rank.bit_count() == 1, (
            "compiles anew"
        )
        delivery, payload, ids, weights = _dispatch(self._group, num_experts, x, topk_idx, topk_weights)
        assert (payload[0].shape[1], ids.shape[1], len(payload) == 2) == self._shape
        rows = num_max_tokens_per_rank * self._group.size()
        senders = torch.tensor([rank for rank, _ in delivery.origins], dtype=torch.int64)
        handle = SimpleNamespace(
            psum_num_recv_tokens_per_scaleup_rank=senders.bincount(minlength=self._group.size())
            .cumsum(0)
            .int(),
            recv_src_metadata=torch.empty(rows, ids.shape[1] + 2),
            delivery=delivery,
            rows=rows,
        )
        received = _payload([padded(part, rows) for part in payload])
        return received, padded(ids, rows, 10**6), padded(weights, rows), handle, None

    def combine(self, x, handle):
        """It takes the worst case's number of rows to mean the count on the device, and any other to be the count."""
        assert len(x) == len(handle.recv_src_metadata) and len(x) in (
            handle.rows,
            len(handle.delivery.origins),
        )
        calls["captured" if len(x) == handle.rows else "counted"] += 1
        calls["combine"] += 1
        return add_up(self._group, handle.delivery, x), None, None
