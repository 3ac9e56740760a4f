"""Tensors that pass from one stage of a pipeline to another."""

from collections import deque

import torch.distributed as dist
from torch import Tensor


class PPChannel:
    """Sending does not wait for the receiver, which may be several steps behind."""

    def __init__(self, group: dist.ProcessGroup, max_unsent: int) -> None:
        self._group = group
        self._max_unsent = max_unsent
        self._unsent: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, tensor: Tensor, to: int) -> None:
        """The tensor must not be written again."""
        tensor = tensor.contiguous()
        work = dist.isend(tensor, group=self._group, group_dst=to)
        assert work is not None
        self._unsent.append((work, tensor))
        if len(self._unsent) > self._max_unsent:
            self._unsent.popleft()[0].wait()

    def receive(self, into: Tensor, sender: int) -> Tensor:
        """On a GPU it is the stream that waits, not the host."""
        dist.recv(into, group=self._group, group_src=sender)
        return into
