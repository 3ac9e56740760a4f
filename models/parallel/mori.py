"""The MoRI all-to-all backend for AMD GPUs (`EpDispatchCombineOp`), within a node or between nodes."""

import importlib
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.parallel.all_to_all import (
    Arrival,
    DispatchConfig,
    ReceivedTokens,
    RoutedTokens,
    Wait,
    local_ids,
)
from crossfeed.models.parallel.backend_utils import CommStream, only_first_rows, outgoing, pack, unpack
from crossfeed.models.parallel.node_capabilities import (
    NodeCapabilities,
    gather_bytes,
    own_rdma_device,
    ranks_per_node,
    spans_nodes,
)

_ARCHITECTURES = ("gfx942", "gfx950")
_GIB = 2**30
_HEAP_RESERVE = _GIB // 4  # for signals, and for alignment
_LAUNCH_BETWEEN_NODES = {"block_num": 96, "rdma_block_num": 64, "warp_num_per_block": 8}


def unsupported_reason(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> str | None:
    if others := {node.architecture for node in nodes} - set(_ARCHITECTURES):
        return f"it needs {' or '.join(_ARCHITECTURES)}, not {min(others)}"
    per_node = ranks_per_node(nodes)
    if per_node is None or per_node.bit_count() != 1:
        return "it needs the same number of ranks on each node, and a power of two"
    return None


def heap_bytes(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """The size of MoRI's symmetric heap, in whole GiB. MoRI allocates all of it at the start."""
    ranks, hosts = len(nodes), len({node.host for node in nodes})
    # Two buffers hold every rank's tokens, and between nodes three hold every node's.
    rows = (2 * ranks + 1 + (hosts > 1) * (3 * hosts + 1)) * config.max_tokens
    metadata = 16 * config.top_k + 8 * config.hidden // QUANT_GROUP + 2 * config.slots + 8  # at most
    used = config.at_once * rows * (config.hidden * config.dtype.itemsize + metadata)
    return -(-(used + _HEAP_RESERVE) // _GIB) * _GIB


class MoRIAllToAll:
    def __init__(
        self,
        group: dist.ProcessGroup,
        config: DispatchConfig,
        nodes: Sequence[NodeCapabilities],
        device: torch.device,
    ) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self._config, self._quant = config, config.act_quant(device)
        self._join_heap(group, nodes, device)
        ops, per_node = importlib.import_module("mori.ops"), ranks_per_node(nodes)
        kinds, is_one_node = ops.EpDispatchCombineKernelType, per_node == self.ranks
        op_config = ops.EpDispatchCombineConfig(
            data_type=config.dtype,
            rank=self.rank,
            world_size=self.ranks,
            hidden_dim=config.hidden,
            scale_dim=config.hidden // QUANT_GROUP if config.fp8 else 0,
            scale_type_size=torch.float32.itemsize,
            max_token_type_size=config.dtype.itemsize,
            max_num_inp_token_per_rank=config.max_tokens,
            num_experts_per_rank=config.slots,
            num_experts_per_token=config.top_k,
            kernel_type=kinds.IntraNode if is_one_node else kinds.InterNodeV1,
            gpu_per_node=per_node,
            **({} if is_one_node else _LAUNCH_BETWEEN_NODES),
        )
        # An operator remembers one dispatch, and its results are views of its own buffers.
        self._idle = deque(ops.EpDispatchCombineOp(op_config) for _ in range(config.at_once))
        self._comm_stream = CommStream(device)

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        operator, sent = self._idle.popleft(), outgoing(tokens, torch.int32)
        payload = pack(sent.hidden, self._quant)
        values, scales = payload if isinstance(payload, tuple) else (payload, None)
        received = self._comm_stream.run(
            lambda: operator.dispatch(values, sent.weights, scales, sent.expert_ids)
        )

        def arrive() -> Arrival:
            rows, weights, row_scales, expert_ids, count = received()
            max_rows = sum(tokens_per_rank)  # its buffers are for the largest step
            hidden = unpack(rows if scales is None else (rows, row_scales), self._config.dtype, max_rows)
            own_ids = only_first_rows(local_ids(expert_ids[:max_rows], self.rank, slots), count)
            handle = operator, sent.expert_ids, len(tokens.hidden)
            return ReceivedTokens(hidden, own_ids, weights[:max_rows]), handle

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[Any, Tensor, int]) -> Wait[Tensor]:
        operator, sent_ids, tokens = handle
        returned = self._comm_stream.run(lambda: operator.combine(outputs, None, sent_ids)[0])

        def finish() -> Tensor:
            rows: Tensor = returned()[:tokens].clone()
            self._idle.append(operator)
            return rows

        return finish

    def _join_heap(
        self, group: dist.ProcessGroup, nodes: Sequence[NodeCapabilities], device: torch.device
    ) -> None:
        """Sets up the heap by hand: MoRI's helper for process groups takes the group's rank 0 to be the world's."""
        os.environ.setdefault("MORI_SHMEM_HEAP_SIZE", f"{heap_bytes(self._config, nodes) // _GIB}G")
        if (
            spans_nodes(nodes)
            and "MORI_RDMA_DEVICES" not in os.environ
            and (nic := own_rdma_device(nodes, self.rank))
        ):
            # MoRI spreads NICs over the visible GPUs only, so ranks behind one PCIe switch would share a NIC.
            os.environ.update(MORI_RDMA_DEVICES=nic, MORI_DISABLE_TOPO="1")
        shmem = importlib.import_module("mori.shmem")
        identity = gather_bytes(shmem.shmem_get_unique_id() if self.rank == 0 else b"", group, device)[0]
        status = shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, self.rank, self.ranks, identity)
        if status:
            raise SetupError(f"MoRI could not set up its shared heap (status {status})")
