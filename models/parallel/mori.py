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
from crossfeed.models.parallel.all_to_all import Arrival, DispatchConfig, RoutedTokens, Wait, local_ids
from crossfeed.models.parallel.backend_utils import CommStream, only_first_rows, outgoing, pack, unpack
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, gather_bytes, ranks_per_node

_ARCHITECTURES = ("gfx942", "gfx950")
_BUFFERS_PER_OPERATOR = 6  # each can hold every rank's tokens
_GIB = 2**30
_LAUNCH_BETWEEN_NODES = {"block_num": 96, "rdma_block_num": 64, "warp_num_per_block": 8}


def unsupported_reason(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> str | None:
    if others := {node.architecture for node in nodes} - set(_ARCHITECTURES):
        return f"it needs {' or '.join(_ARCHITECTURES)}, not {min(others)}"
    per_node = ranks_per_node(nodes)
    if per_node is None or per_node.bit_count() != 1:
        return "it needs the same number of ranks on each node, and a power of two"
    return None


def heap_bytes(config: DispatchConfig, ranks: int) -> int:
    """The size of MoRI's symmetric heap, in whole GiB. MoRI allocates all of it at the start."""
    buffer = ranks * config.max_tokens * config.hidden * config.dtype.itemsize
    return (config.at_once * _BUFFERS_PER_OPERATOR * buffer // _GIB + 2) * _GIB


class MoRIAllToAll:
    def __init__(
        self,
        group: dist.ProcessGroup,
        config: DispatchConfig,
        nodes: Sequence[NodeCapabilities],
        device: torch.device,
    ) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self._config = config
        self._join_heap(group, device)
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
        payload = pack(sent.hidden, self._config)
        values, scales = payload if isinstance(payload, tuple) else (payload, None)
        received = self._comm_stream.run(
            lambda: operator.dispatch(values, sent.weights, scales, sent.expert_ids)
        )

        def arrive() -> Arrival:
            rows, weights, row_scales, expert_ids, count = received()
            max_rows = sum(tokens_per_rank)  # its buffers are for the largest step
            used = rows[:max_rows] if scales is None else (rows[:max_rows], row_scales[:max_rows])
            own_ids = only_first_rows(local_ids(expert_ids[:max_rows], self.rank, slots), count)
            handle = operator, sent.expert_ids, len(tokens.hidden)
            return RoutedTokens(unpack(used, self._config), own_ids, weights[:max_rows]), handle

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[Any, Tensor, int]) -> Wait[Tensor]:
        operator, sent_ids, tokens = handle
        returned = self._comm_stream.run(lambda: operator.combine(outputs, None, sent_ids)[0])

        def finish() -> Tensor:
            rows: Tensor = returned()[:tokens].clone()
            self._idle.append(operator)
            return rows

        return finish

    def _join_heap(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Sets up the heap by hand: MoRI's helper for process groups takes the group's rank 0 to be the world's."""
        os.environ.setdefault("MORI_SHMEM_HEAP_SIZE", f"{heap_bytes(self._config, self.ranks) // _GIB}G")
        shmem = importlib.import_module("mori.shmem")
        identity = gather_bytes(shmem.shmem_get_unique_id() if self.rank == 0 else b"", group, device)[0]
        status = shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, self.rank, self.ranks, identity)
        if status:
            raise SetupError(f"MoRI could not set up its shared heap (status {status})")
