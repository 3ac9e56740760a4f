"""The interface between the Ray actor and an engine's worker, and the records of a rank's start-up."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from crossfeed.core.eplb import ExpertLoadCounts
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.workers.engine import Engine

if TYPE_CHECKING:  # these import torch, which the controller may not need yet
    from crossfeed.models.platform import Platform
    from crossfeed.workers.step_meter import StepMeter
    from crossfeed.workers.transfer.reader import Reader

_IDLE_IO_BYTES = 2**18  # more than an idle rank's logs and metrics take between two polls

NUMERICS = "kind of device"  # in a deterministic group's transfer format


class DeviceInfo(NamedTuple):
    pid: int = 0
    host: str = ""
    cores: int = 0
    device: str = ""  # equal for ranks that draw on the same memory
    free_bytes: int = 0
    free_host_bytes: int = 0
    bus_id: str = ""  # of its GPU, on PCI
    log_files: tuple[str, ...] = ()  # on its node, where Ray writes its stdout and stderr


class Rendezvous(NamedTuple):
    host: str
    port: int


class RankConfig(NamedTuple):
    """A rank's place in its group, and its part of the node's resources."""

    rank: int
    layout: Layout
    devices: Sequence[DeviceInfo]  # of the group's ranks, in order
    rendezvous: Rendezvous | None  # None in a group of one rank
    threads: int
    sharers: int  # the ranks, of any group, that are starting on this device


class EngineInfo(NamedTuple):
    """What the routers and the controller must know about a rank that can serve."""

    max_context: int
    page_size: int
    max_running: int
    transfer_format: Mapping[str, str]  # groups hand off KV only if all of it is equal
    all_to_all: str = ""  # the back end, and why
    max_step_tokens: int = 0
    kv_bytes_per_token: float = 0  # over all of a replica's ranks
    lookahead: int = 0  # tokens after a page that its hash covers too
    supports_peer_fetch: bool = False  # whether it serves and makes peer prefix fetches
    moe_backend: str = ""  # for W8A8 experts, and why
    warning: str = ""  # about the group, for the log and the status
    max_graph_tokens: int | None = None  # the largest CUDA graph's; None where graphs do not apply
    is_abortable: bool = False  # whether its collectives are, so that it outlives a lost peer
    phase_seconds: Mapping[str, float] = {}  # of the start that has just ended
    extra_decode_tokens: int = 0  # that drafts add to a full decode batch


class StartProgress(NamedTuple):
    """Totals that grow while a rank's start advances. Its own CPU time is none: a hung collective spins."""

    loaded_bytes: int = 0  # of weights
    io_bytes: int = 0  # read, written or resident, which shows downloads and engines that count no weights
    compiler_seconds: float = 0  # the CPU time of child processes that have ended

    def is_beyond(self, earlier: "StartProgress") -> bool:
        return (
            self.loaded_bytes > earlier.loaded_bytes
            or self.io_bytes > earlier.io_bytes + _IDLE_IO_BYTES
            or self.compiler_seconds > earlier.compiler_seconds
        )


class Probe(NamedTuple):
    byte_count: int
    seconds: float


class Worker(Protocol):
    """One engine's start-up on one device. `Rank` calls the methods in order, on every rank of a group together.

    The message of a SetupError reaches the user.
    """

    platform: "Platform"

    def device_identity(self) -> str:
        """Checks the device, and returns a name that is equal for ranks that draw on the same memory."""

    def load(self, config: RankConfig, /) -> None:
        """Joins the process groups and loads the weights. The controller then measures the free memory."""

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        """Allocates the KV cache, and builds the engine on a driver. `pages` is None if the engine sizes the cache."""

    def connect(self, peer_addresses: Sequence[str]) -> None:
        """Gives a driver the addresses of the group's other replicas, for DP synchronisation."""

    def follow(self) -> None:
        """Runs a follower's loop, which ends only by raising."""

    # The rest are called on other threads, and must not wait for a step.

    @property
    def reader(self) -> "Reader":
        """The NIXL reader that link probes use, after `start`."""

    @property
    def meter(self) -> "StepMeter":
        """The step loop's, after `start`."""

    def loaded_bytes(self) -> int: ...

    def heartbeat(self) -> Heartbeat: ...

    def take_expert_load(self) -> ExpertLoadCounts | None:
        """The tokens that this rank has routed to each expert since the last call."""


class RestartableWorker(Worker, Protocol):
    """A worker whose weights can come from a peer, and whose engine can `start` again with an empty cache."""

    def offer_weights(self) -> bytes:
        """Describes its weights for a peer's `pull_weights`, on another thread."""

    def pull_weights(self, config: RankConfig, offer: bytes) -> None:
        """Unless this raises, `load` needs no storage."""

    def wait_until_idle(self, seconds: float) -> None:
        """Waits, on another thread, until a driver that gets no more requests has gone to sleep."""

    def stop_engine(self) -> None:
        """Has the engine report nothing more and raise, from another thread.

        The process groups stay usable if the whole group is idle.
        """

    def update_weights(self, settings: "WorkerSettings") -> None:
        """Loads other weights into the same tensors, once the engine has stopped."""

    def abort(self) -> None:
        """Has the engine or the follower raise, from another thread, even inside a collective.

        An aborted NCCL kernel passes wrong data on, so every rank must have had `stop_engine` first.
        """

    def leave_group(self) -> None:
        """Destroys the process groups after `abort`. The next `load` forms new ones, on the weights in memory.

        If this or `abort` raises or hangs, the process is of no further use.
        """


class WorkerSettings(Protocol):
    """Builds the worker of each rank of a group. The controller holds it, so its module should import quickly."""

    @property
    def environment(self) -> Mapping[str, str]:
        """The environment variables that a rank's process must start with."""

    def build(self, host: str) -> Worker:
        """Builds the worker, in the rank's process. `host` is the address on which its node listens."""
