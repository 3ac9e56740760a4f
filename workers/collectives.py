"""Forms a group's torch.distributed process groups."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore  # torch.distributed has it too, but untyped

from crossfeed.core.layout import RankCoords
from crossfeed.core.protocol.channels import is_loopback
from crossfeed.models.parallel.node_capabilities import check_shared_memory
from crossfeed.models.platform import Platform
from crossfeed.workers.gloo_sockets import Address, listening_addresses, shut_down_connections
from crossfeed.workers.nccl_abort import abort_communicators, disarm_watchdog
from crossfeed.workers.worker import RankConfig

# A short timeout would turn a slow load or compilation into a dead group.
_TIMEOUT = timedelta(hours=2)
_LISTENERS_KEY = "gloo listeners"
_INTERFACE_SETTINGS = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",  # under DeepEP 1
    "MORI_SOCKET_IFNAME",
)


class ProcessGroups(NamedTuple):
    """The process groups of one rank. A group that would have only this rank is None."""

    # Over gloo:
    world: dist.ProcessGroup | None = None
    dp: dist.ProcessGroup | None = None  # the drivers of replicas that share experts
    # On the device:
    ep: dist.ProcessGroup | None = None  # one PP stage of every replica
    tp: dist.ProcessGroup | None = None
    cp: dist.ProcessGroup | None = None
    pp: dist.ProcessGroup | None = None
    # Returns logits from the last PP stage to the driver. On `pp`, NCCL would queue them behind activations.
    pp_logits: dist.ProcessGroup | None = None
    dp_size: int = 1  # the replicas that step together: 1 for a dense model
    gloo_listeners: frozenset[Address] = frozenset()  # of every rank

    def abort(self, release_graphs: Callable[[], None]) -> None:
        """Ends the collectives under way, and has later ones raise. Call it on another thread than the engine's."""
        shut_down_connections(self.gloo_listeners)
        on_device = filter(None, (self.ep, self.tp, self.cp, self.pp, self.pp_logits))
        abort_communicators([each for each in on_device if dist.get_backend(each) == "nccl"], release_graphs)

    def destroy(self) -> None:
        """Lets the process join another group."""
        if self.world is not None:
            dist.destroy_process_group()

    def barrier(self) -> None:
        """Waits for every rank, with a far longer timeout than an all-to-all back end has."""
        self.all_gather(0)

    def all_gather(self, number: int) -> list[int]:
        if self.world is None:
            return [number]
        own = torch.full((self.world.size(),), number)
        numbers = torch.empty_like(own)
        dist.all_to_all_single(numbers, own, group=self.world)
        return numbers.tolist()


NO_PROCESS_GROUPS = ProcessGroups()


def select_interface(address: str) -> None:
    """Has gloo, NCCL, NVSHMEM and MoRI meet on the interface of `address`. Each would guess, and often wrongly.

    Beyond loopback the user's settings win, and UCX keeps its own choice, which includes the RDMA devices.
    """
    if is_loopback(address):
        os.environ.update(dict.fromkeys((*_INTERFACE_SETTINGS, "UCX_NET_DEVICES"), "lo"))
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # otherwise it is a prefix
            for setting in _INTERFACE_SETTINGS:
                os.environ.setdefault(setting, interface)


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def open_store(host: str) -> TCPStore:
    """Opens the rendezvous store on rank 0. Given only a port, torch would listen on every address."""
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


def prepare_for_peers(config: RankConfig, platform: Platform) -> None:
    """Checks shared memory and configures NCCL. Either engine calls it before it forms a process group."""
    check_shared_memory(
        platform, sum(info.host == config.devices[config.rank].host for info in config.devices)
    )
    if len({info.device for info in config.devices}) < len(config.devices):
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def join_group(config: RankConfig, platform: Platform, has_experts: bool) -> ProcessGroups:
    """Initialises torch.distributed and the rank's process groups. Every rank of the group calls it together."""
    layout = config.layout
    if layout.replica_ranks == 1 and not (has_experts and layout.dp_size > 1):
        return NO_PROCESS_GROUPS
    assert config.rendezvous is not None
    prepare_for_peers(config, platform)
    disarm_watchdog()
    store = TCPStore(*config.rendezvous, is_master=False, timeout=_TIMEOUT)
    others_listeners = listening_addresses()
    dist.init_process_group(
        platform.collective_backend, store=store, rank=config.rank, world_size=layout.ranks, timeout=_TIMEOUT
    )

    def split(key: Callable[[RankCoords], Hashable], backend: str | None = None) -> dist.ProcessGroup | None:
        """Ranks with equal keys form a group, unless the key is None. torch has every rank create every group."""
        members, own = defaultdict(list), None
        for rank in range(layout.ranks):
            members[key(layout.coords(rank))].append(rank)
        for name, ranks in members.items():
            if name is not None and len(ranks) > 1:
                group = dist.new_group(ranks, _TIMEOUT, backend)
                own = group if config.rank in ranks else own
        return own

    end_stages = (0, layout.pp_size - 1)
    groups = ProcessGroups(
        world=split(lambda coords: 0, "gloo"),
        dp=split(lambda coords: 0 if has_experts and coords.is_driver else None, "gloo"),
        ep=split(lambda coords: coords.pp_rank if has_experts else None),
        tp=split(lambda coords: coords._replace(tp_rank=0)),
        cp=split(lambda coords: coords._replace(cp_rank=0)),
        pp=split(lambda coords: coords._replace(pp_rank=0)),
        pp_logits=split(
            lambda coords: (
                coords.dp_rank
                if coords.tp_rank == coords.cp_rank == 0 and coords.pp_rank in end_stages
                else None
            )
        ),
        dp_size=layout.dp_size if has_experts else 1,
    )
    own = listening_addresses() - others_listeners  # NCCL opens its own only at a group's first collective
    store.append(_LISTENERS_KEY, "".join(f"{host} {port}\n" for host, port in own))  # type: ignore[attr-defined]
    groups.barrier()
    lines = map(str.split, store.get(_LISTENERS_KEY).decode().splitlines())
    return groups._replace(gloo_listeners=frozenset((host, int(port)) for host, port in lines))
