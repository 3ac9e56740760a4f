"""Forms a group's torch.distributed process groups."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore  # torch.distributed has it too, but untyped

from crossfeed.core.layout import RankCoords
from crossfeed.core.protocol.channels import is_loopback
from crossfeed.models.parallel.node_capabilities import check_shared_memory
from crossfeed.models.platform import Platform
from crossfeed.workers.worker import RankConfig

# A short timeout would turn a slow load or compilation into a dead group.
_TIMEOUT = timedelta(hours=2)
_INTERFACE_SETTINGS = (
    "UCX_NET_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",  # under DeepEP 1
    "MORI_SOCKET_IFNAME",
)


class ProcessGroups(NamedTuple):
    """Those that one rank belongs to. Each is None if the rank has nobody to share it with."""

    # On the host:
    everyone: dist.ProcessGroup | None = None
    votes: dist.ProcessGroup | None = None  # the first ranks of replicas that share experts
    # On the device:
    experts: dist.ProcessGroup | None = None  # one stage of every replica
    shards: dist.ProcessGroup | None = None  # of one strand of one stage
    strands: dist.ProcessGroup | None = None  # one shard of each strand of a stage
    onward: dist.ProcessGroup | None = None  # one rank of every stage of a replica
    # A replica's first rank, and the first of its last stage. NCCL would queue their messages behind `onward`'s.
    back: dist.ProcessGroup | None = None
    replicas_in_step: int = 1

    def meet(self) -> None:
        """Waits for the whole group, for far longer than an all-to-all back end would."""
        self.gather(0)

    def gather(self, number: int) -> list[int]:
        """One from each rank of the group."""
        if self.everyone is None:
            return [number]
        own = torch.full((self.everyone.size(),), number)
        numbers = torch.empty_like(own)
        dist.all_to_all_single(numbers, own, group=self.everyone)
        return numbers.tolist()


ALONE = ProcessGroups()


def keep_on_loopback_if_local(host: str) -> None:
    """Left alone, these libraries listen on every interface that they find."""
    if is_loopback(host):
        os.environ.update(dict.fromkeys(_INTERFACE_SETTINGS, "lo"))


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def open_store(host: str) -> TCPStore:
    """The first rank's meeting point. Given only a port, torch would listen on every address."""
    listener = listen(host)
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
    )


def prepare_for_peers(seat: RankConfig, platform: Platform) -> None:
    """Comes before any process group is formed, whichever engine forms it."""
    check_shared_memory(platform, sum(survey.host == seat.surveys[seat.rank].host for survey in seat.surveys))
    if len({survey.device for survey in seat.surveys}) < len(seat.surveys):
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def join_group(seat: RankConfig, platform: Platform, has_experts: bool) -> ProcessGroups:
    """Every rank of the group calls this together."""
    layout = seat.layout
    if layout.replica_ranks == 1 and not (has_experts and layout.dp_size > 1):
        return ALONE
    assert seat.rendezvous is not None
    prepare_for_peers(seat, platform)
    store = TCPStore(*seat.rendezvous, is_master=False, timeout=_TIMEOUT)
    dist.init_process_group(
        platform.collective_backend, store=store, rank=seat.rank, world_size=layout.ranks, timeout=_TIMEOUT
    )

    def split(key: Callable[[RankCoords], Hashable], backend: str | None = None) -> dist.ProcessGroup | None:
        """Ranks with equal keys form a group, unless the key is None. torch has every rank create every group."""
        members, own = defaultdict(list), None
        for rank in range(layout.ranks):
            members[key(layout.coords(rank))].append(rank)
        for name, ranks in members.items():
            if name is not None and len(ranks) > 1:
                group = dist.new_group(ranks, _TIMEOUT, backend)
                own = group if seat.rank in ranks else own
        return own

    ends = (0, layout.pp_size - 1)
    return ProcessGroups(
        everyone=split(lambda place: 0, "gloo"),
        votes=split(lambda place: 0 if has_experts and place.is_driver else None, "gloo"),
        experts=split(lambda place: place.pp_rank if has_experts else None),
        shards=split(lambda place: place._replace(tp_rank=0)),
        strands=split(lambda place: place._replace(cp_rank=0)),
        onward=split(lambda place: place._replace(pp_rank=0)),
        back=split(
            lambda place: (
                place.dp_rank if place.tp_rank == place.cp_rank == 0 and place.pp_rank in ends else None
            )
        ),
        replicas_in_step=layout.dp_size if has_experts else 1,
    )
