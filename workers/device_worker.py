"""What bringing an engine up on a device takes, whichever engine it is."""

from abc import ABC, abstractmethod

from crossfeed.core.protocol.roles import Role
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import keep_on_loopback_if_local, open_store
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import Probe, Rendezvous


class DeviceWorker(ABC):
    """A part of `EngineHost`, which describes these methods."""

    def __init__(self, platform: str, host: str) -> None:
        self._host = host
        self._platform = PLATFORMS[platform]
        keep_on_loopback_if_local(host)

    def device_identity(self) -> str:
        self._platform.check_available()
        return self._platform.device_identity()

    def free_bytes(self) -> int:
        return self._platform.free_memory()

    def open_rendezvous(self) -> Rendezvous:
        self._store = open_store(self._host)
        return Rendezvous(self._host, self._store.port)

    def offer_probe(self) -> bytes:
        return offer_probe(self._probe_reader())

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return read_probe(self._probe_reader(), offer, seconds)

    def take_role(self, role: Role) -> None:  # noqa: B027
        """A replica does whichever part of a request it is sent."""

    @abstractmethod
    def _probe_reader(self) -> Reader: ...
