"""Forms a group's torch.distributed process groups."""

import os
import socket
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore  # torch.distributed has it too, but untyped

from crossfeed.core.network import is_loopback
from crossfeed.models.platform import Platform
from crossfeed.workers.host import Seat

# A short timeout would turn a slow load or compilation into a dead group.
_TIMEOUT = timedelta(hours=2)


class ProcessGroups(NamedTuple):
    experts: dist.ProcessGroup  # on the device
    votes: dist.ProcessGroup  # on the host


def keep_on_loopback_if_local(host: str) -> None:
    """Left alone, these libraries listen on every interface that they find."""
    if is_loopback(host):
        os.environ.update(UCX_NET_DEVICES="lo", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def open_store(host: str) -> TCPStore:
    """The first rank's meeting point. Given only a port, torch would listen on every address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
    )


def join_group(seat: Seat, platform: Platform) -> ProcessGroups:
    rendezvous, rank, ranks = seat.rendezvous, seat.rank, seat.layout.ranks
    assert rendezvous is not None
    if len({survey.device for survey in seat.surveys}) < ranks:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
    store = TCPStore(rendezvous.host, rendezvous.port, is_master=False, timeout=_TIMEOUT)
    dist.init_process_group(
        platform.collective_backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT
    )
    assert dist.group.WORLD is not None
    return ProcessGroups(dist.group.WORLD, dist.new_group(backend="gloo", timeout=_TIMEOUT))
