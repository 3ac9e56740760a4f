"""What the Ray actor needs from an engine, to bring it up on one device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from crossfeed.core.eplb import ExpertTally
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.engine import Engine


class DeviceInfo(NamedTuple):
    pid: int = 0
    host: str = ""
    cores: int = 0
    device: str = ""  # equal for ranks that draw on the same memory
    free_bytes: int = 0
    free_host_bytes: int = 0


class Rendezvous(NamedTuple):
    host: str
    port: int


class RankConfig(NamedTuple):
    """A rank's place in its group, and what it has to share."""

    rank: int
    layout: Layout
    surveys: Sequence[DeviceInfo]  # of the group's ranks, in order
    rendezvous: Rendezvous | None  # None in a group of one rank
    threads: int
    sharers: int  # the ranks, of any group, that are starting on this device


class EngineInfo(NamedTuple):
    """What the routers and the controller must know about a rank that can serve."""

    max_context: int
    page_size: int
    max_running: int
    transfer_format: Mapping[str, str]  # groups hand state over only if all of it is equal
    all_to_all: str = ""  # the back end, and why
    max_step_tokens: int = 0
    kv_bytes_per_token: float = 0  # over all of a replica's ranks
    lookahead: int = 0  # tokens after a page that its hash covers too
    lends_prefixes: bool = False  # and borrows them


class Probe(NamedTuple):
    byte_count: int
    seconds: float


class Worker(Protocol):
    """The controller calls these in order, each on every rank of a group together. A SetupError reaches the user."""

    def device_identity(self) -> str:
        """Equal for ranks that draw on the same memory."""

    def free_bytes(self) -> int: ...

    def open_rendezvous(self) -> Rendezvous:
        """On the first rank of a group that has several."""

    def load(self, seat: RankConfig) -> None: ...

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        """`pages` is None if the engine sizes its own pool. Only a replica's first rank has an engine."""

    def connect(self, peer_addresses: Sequence[str]) -> None:
        """On a replica's first rank: the servers of the group's other replicas."""

    def follow(self) -> None:
        """What a rank without an engine does from now on. It returns only by raising."""

    # The rest are called on other threads, while the methods above or the engine run.

    def loaded_bytes(self) -> int: ...

    def offer_probe(self) -> bytes:
        """Describes known bytes in this rank's device memory, for any rank with the same transfer format."""

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        """Pulls them as it would pull KV. Raises SetupError if a byte differs, or if the time runs out."""

    def take_role(self, role: Role) -> None:
        """Called before a group serves, and when it switches, which it does only while it has no requests."""

    def pulse(self) -> Heartbeat:
        """Must not wait for a step."""

    def expert_tally(self) -> ExpertTally | None:
        """What this rank has routed since the last call. Must not wait for a step."""


class WorkerSettings(Protocol):
    """The same for every rank of a group. The controller holds it, so its module should import quickly."""

    @property
    def environment(self) -> Mapping[str, str]:
        """What a rank's process must start with."""

    def build(self, host: str) -> Worker:
        """In the rank's process. `host` is the address on which its node listens."""
