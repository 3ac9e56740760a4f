"""The Ray actor: one process on one device."""

import gc
import os
import pickle
import time
import traceback
from collections.abc import Sequence

import psutil
import ray

from crossfeed.core.eplb import ExpertTally
from crossfeed.core.gc_tuning import freeze_gc_after
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.server import ReplicaServer
from crossfeed.workers.worker import DeviceInfo, EngineInfo, Probe, RankConfig, Rendezvous, WorkerSettings


class RankError(Exception):
    def __init__(self, text: str, raised_at: float) -> None:
        super().__init__(text, raised_at)
        self.text, self.raised_at = text, raised_at


class Rank:
    """The controller calls these methods in order, each on every rank together. Ray is not on the token path."""

    def __init__(self, pickled_settings: bytes) -> None:
        self._address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        _meet_peers_at(self._address)
        with freeze_gc_after():  # unpickling the settings imports their engine
            settings: WorkerSettings = pickle.loads(pickled_settings)
            self._host = settings.build(self._address)
        self._server: ReplicaServer | None = None
        self._failure: RankError | None = None

    def survey(self) -> DeviceInfo:
        from crossfeed.models.platform import CPU  # imports torch, which the controller may not need yet

        cores = len(os.sched_getaffinity(0))
        device = self._host.device_identity()
        return DeviceInfo(os.getpid(), self._address, cores, device, self.free_bytes(), CPU.free_memory())

    def open_rendezvous(self) -> Rendezvous:
        return self._host.open_rendezvous()

    def load(self, seat: RankConfig) -> None:
        self._host.load(seat)

    def free_bytes(self) -> int:
        return self._host.free_bytes()

    def listen(self, pages: int | None) -> tuple[EngineInfo, str]:
        """Allocates the pool. A replica's first rank also returns the address for routers."""
        started, engine = self._host.start(pages)
        if engine is None:
            return started, ""
        self._server = ReplicaServer(engine, self._address)
        return started, self._server.address

    def serve(self, group_addresses: Sequence[str]) -> None:
        """Returns only when the rank has failed. Its pulse then says why, to whichever controller asks."""
        gc.freeze()  # a full collection would otherwise walk all of torch's objects in the middle of a step
        try:
            if self._server is None:
                self._host.follow()
            else:
                self._host.connect(
                    [address for address in group_addresses if address != self._server.address]
                )
                self._server.serve()
            raise RuntimeError("its engine stopped")
        except Exception as error:
            self._failure = RankError(f"{type(error).__name__}: {error}", time.time())
            traceback.print_exc()

    # The rest run on other threads.

    def loaded_bytes(self) -> int:
        return self._host.loaded_bytes()

    def offer_probe(self) -> bytes:
        return self._host.offer_probe()

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return self._host.read_probe(offer, seconds)

    def take_role(self, role: Role) -> Role:
        self._host.take_role(role)
        return role

    def pulse(self) -> Heartbeat:
        if self._failure:
            raise self._failure
        return self._host.pulse()

    def expert_tally(self) -> ExpertTally | None:
        return self._host.expert_tally()


def _meet_peers_at(address: str) -> None:
    """Left alone, gloo takes whatever the host's name resolves to, which is often loopback."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
