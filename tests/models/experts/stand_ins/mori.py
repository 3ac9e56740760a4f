"""MoRI's `ops` and `shmem`, as one module."""

import os
from collections import Counter
from dataclasses import dataclass
from enum import Enum

import torch
import torch.distributed as dist

from tests.models.experts.stand_ins.wire import add_up, deliver, padded, same_everywhere

MORI_SHMEM_INIT_WITH_UNIQUEID = 1
EpDispatchCombineKernelType = Enum("EpDispatchCombineKernelType", "IntraNode InterNodeV1")
calls = Counter()
_heap = {}


def shmem_get_unique_id():
    return os.urandom(128)


def shmem_init_attr(flags, rank, nranks, unique_id):
    assert flags == MORI_SHMEM_INIT_WITH_UNIQUEID and len(unique_id) == 128
    assert (rank, nranks) == (dist.get_rank(), dist.get_world_size())
    same_everywhere(dist.group.WORLD, unique_id)
    _heap["free"] = int(os.environ["MORI_SHMEM_HEAP_SIZE"].removesuffix("G")) * 2**30
    return 0


@dataclass
class EpDispatchCombineConfig:
    data_type: torch.dtype
    rank: int
    world_size: int
    hidden_dim: int
    scale_dim: int
    scale_type_size: int
    max_token_type_size: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    warp_num_per_block: int = 8
    block_num: int = 80
    kernel_type: Enum = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0


def symmetric_bytes(config):
    """What an operator takes from the heap."""
    tokens, nodes = config.max_num_inp_token_per_rank, config.world_size // config.gpu_per_node
    row, ids = config.hidden_dim * config.max_token_type_size, 4 * config.num_experts_per_token
    scales = config.scale_dim * config.scale_type_size
    message = row + 2 * ids + 4 + scales
    each_received = message + row + 5 * ids + 2 * scales + 4 * config.num_experts_per_rank
    staged = (3 * nodes + 1) * message + 8 * nodes if nodes > 1 else 0
    return tokens * (config.world_size * each_received + row + staged)


class EpDispatchCombineOp:
    def __init__(self, config):
        assert config.gpu_per_node.bit_count() == 1 and config.world_size % config.gpu_per_node == 0
        if config.kernel_type is EpDispatchCombineKernelType.IntraNode:
            assert config.world_size == config.gpu_per_node
        else:
            assert 0 < config.rdma_block_num < config.block_num
        self._config, self._capacity = config, config.world_size * config.max_num_inp_token_per_rank
        _heap["free"] -= symmetric_bytes(config)
        assert _heap["free"] > 0
        self._combined = torch.empty(
            config.max_num_inp_token_per_rank, config.hidden_dim, dtype=torch.bfloat16
        )
        self._dispatched = None

    def dispatch(self, input, weights, scales, indices):
        config = self._config
        assert self._dispatched is None, "an operator remembers only its last dispatch"
        assert 0 < len(input) <= config.max_num_inp_token_per_rank and input.shape[1] == config.hidden_dim
        assert input.itemsize <= config.max_token_type_size and weights.dtype == torch.float32
        assert indices.dtype == torch.int32 and indices.shape[1] == config.num_experts_per_token
        assert (scales is not None) == (input.itemsize == 1)
        assert scales is None or (scales.shape[1], scales.itemsize) == (
            config.scale_dim,
            config.scale_type_size,
        )
        calls[config.kernel_type.name] += 1
        parts = (weights, input) if scales is None else (weights, input, scales)
        delivery = deliver(dist.group.WORLD, config.num_experts_per_rank, indices, *parts)
        self._dispatched = delivery, indices.clone()
        self._combined.fill_(torch.nan)  # the last result was a view
        ids, *rest = delivery.parts  # they stay global, and the unused ones look like this rank's
        weights, rows, *scales = (padded(part, self._capacity) for part in rest)
        stale_ids = padded(ids, self._capacity, config.rank * config.num_experts_per_rank)
        return (
            rows,
            weights,
            scales[0] if scales else None,
            stale_ids,
            torch.tensor([len(ids)], dtype=torch.int32),
        )

    def combine(self, input, weights, indices):
        (delivery, sent), self._dispatched = self._dispatched, None
        assert weights is None and torch.equal(indices, sent), "it takes the ids that this rank dispatched"
        self._combined[: len(sent)] = add_up(dist.group.WORLD, delivery, input)
        return self._combined, None
