"""The Ray actor: one process on one device.

The controller imports this module, so whatever needs torch or NIXL is imported inside the methods.
"""

import asyncio
import gc
import os
import pickle
import time
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import psutil
import ray
from ray._private.worker import global_worker

from crossfeed.core.eplb import ExpertLoadCounts
from crossfeed.core.gc_tuning import freeze_gc_after
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import Role
from crossfeed.models import host_memory
from crossfeed.workers.cpu_affinity import bind_to_cores, local_cores
from crossfeed.workers.server import ReplicaServer, start_server_loop
from crossfeed.workers.stack_dump import dump_stacks_if_slow, dump_stacks_on_signal
from crossfeed.workers.worker import (
    DeviceInfo,
    EngineInfo,
    Probe,
    RankConfig,
    Rendezvous,
    RestartableWorker,
    StartProgress,
    WorkerSettings,
)

if TYPE_CHECKING:
    from crossfeed.workers.step_profiler import StepProfiler

# Raise it when ranks can no longer talk to the last release's controller, routers or ranks. Those are then replaced.
RANK_PROTOCOL = 3


class RankError(Exception):
    def __init__(self, text: str, raised_at: float) -> None:
        super().__init__(text, raised_at)
        self.text, self.raised_at = text, raised_at


class Rank:
    """Does the part of start-up that no engine changes, and leaves the rest to a `Worker`.

    The controller calls the methods in order, on every rank together. Ray is not on the token path.
    """

    def __init__(self, pickled_settings: bytes) -> None:
        dump_stacks_on_signal()
        self._address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        with freeze_gc_after():  # unpickling the settings imports their engine
            settings: WorkerSettings = pickle.loads(pickled_settings)
            self._worker = settings.build(self._address)
        self._server: ReplicaServer | None = None
        self._server_loop: asyncio.AbstractEventLoop | None = None
        self._profiler: StepProfiler | None = None
        self._failure: RankError | None = None
        self._is_stopping = False  # at the controller's request

    def device_info(self) -> DeviceInfo:
        """Checks the device, and binds this process to the cores next to it."""
        from crossfeed.models.platform import CPU

        cores, device = os.sched_getaffinity(0), self._worker.device_identity()
        if gpu := self._worker.platform.pci_device():
            bind_to_cores(local_cores(gpu, cores))
        free = self.free_bytes(), CPU.free_memory()
        logs = global_worker.get_out_file_path(), global_worker.get_err_file_path()
        bus_id = gpu.name if gpu else ""
        return DeviceInfo(os.getpid(), self._address, len(cores), device, *free, bus_id, logs)

    def open_rendezvous(self) -> Rendezvous:
        """Opens the torch.distributed store, on rank 0 of a group that has several."""
        from crossfeed.workers.collectives import open_store

        self._store = open_store(self._address)
        return Rendezvous(self._address, self._store.port)

    def pull_weights(self, config: RankConfig, offer: bytes) -> None:
        self._restartable.pull_weights(config, offer)

    def load(self, config: RankConfig) -> None:
        self._worker.load(config)

    def free_bytes(self) -> int:
        return self._worker.platform.free_memory()

    def free_under_ulimit(self) -> int | None:
        return host_memory.free_under_ulimit()

    def listen(self, pages: int | None) -> tuple[EngineInfo, str]:
        """Allocates the KV cache. A driver also starts its gRPC server, and returns the address."""
        info, engine = self._worker.start(pages)
        self._failure, self._is_stopping = None, False
        # Only a step stops torch's profiler, so this engine must end a trace that the last one began.
        meter = self._worker.meter
        meter.profiler = self._profiler = self._profiler or meter.profiler
        if engine is None:
            return info, ""
        self._server_loop = self._server_loop or start_server_loop()
        self._server = ReplicaServer(engine, self._address, loop=self._server_loop)
        return info, self._server.address

    def serve(self, group_addresses: Sequence[str]) -> None:
        """Runs the engine or the follower until it fails. Heartbeats then raise the cause, to any controller."""
        gc.freeze()  # a full collection would otherwise walk all of torch's objects in the middle of a step
        try:
            if self._server is None:
                self._worker.follow()
            else:
                self._worker.connect(
                    [address for address in group_addresses if address != self._server.address]
                )
                self._server.serve()
            raise RuntimeError("its engine stopped")
        except Exception as error:
            self._failure = RankError(f"{type(error).__name__}: {error}", time.time())
            if not self._is_stopping:
                traceback.print_exc()

    def update_weights(self, pickled_settings: bytes) -> None:
        """Runs after `stop_engine`, when `serve` has returned. `listen` and `serve` follow."""
        self._restartable.update_weights(pickle.loads(pickled_settings))
        _collect_frozen_garbage()

    def leave_group(self) -> None:
        """Runs after `abort`, when `serve` has returned. `load`, `listen` and `serve` follow."""
        self._server = None  # its engine holds device memory that the next one needs
        with dump_stacks_if_slow():
            self._restartable.leave_group()
            _collect_frozen_garbage()

    @property
    def _restartable(self) -> RestartableWorker:
        """The controller asks this only of the native engine."""
        return cast(RestartableWorker, self._worker)

    # The rest run on other threads.

    def offer_weights(self) -> bytes:
        return self._restartable.offer_weights()

    def quiesce(self, seconds: float) -> None:
        """Drops the routers and their requests, and waits until the engine sleeps."""
        if self._failure:
            raise self._failure
        self._is_stopping = True
        if self._server:
            self._server.end_streams()
            self._restartable.wait_until_idle(seconds)

    def abort(self) -> None:
        """Has `serve` return, though a peer is lost. Runs after every other rank's `stop_engine`."""
        with dump_stacks_if_slow():
            self._restartable.abort()

    def stop_engine(self) -> None:
        """Ends the engine's outputs. `serve` returns if every rank of the group is quiescent, or else at `abort`."""
        self._is_stopping = True
        self._restartable.stop_engine()

    def start_progress(self) -> StartProgress:
        process, times = psutil.Process(), os.times()
        io_bytes = process.memory_info().rss
        if hasattr(process, "io_counters"):  # a kernel may be built without them
            io = process.io_counters()
            io_bytes += io.read_chars + io.write_chars + io.read_bytes
        return StartProgress(
            self._worker.loaded_bytes(), io_bytes, times.children_user + times.children_system
        )

    def offer_probe(self) -> bytes:
        """Describes known bytes in device memory, for any rank with the same transfer format to read."""
        from crossfeed.workers.transfer.probe import offer_probe

        return offer_probe(self._worker.reader)

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        """Pulls the offered bytes as KV is pulled. Raises SetupError on a wrong byte or a timeout."""
        from crossfeed.workers.transfer.probe import read_probe

        return read_probe(self._worker.reader, offer, seconds)

    def trace(self, steps: int, seconds: float) -> bytes:
        """Returns the profiler's trace of the next steps. Raises SetupError unless they run within `seconds`."""
        return self._worker.meter.profiler.trace(steps, seconds, self._worker.platform.asynchronous)

    def take_role(self, role: Role) -> Role:
        """Acknowledges a role. An engine serves prefill and decode alike, so nothing changes here."""
        return role

    def heartbeat(self) -> Heartbeat:
        if self._failure:
            raise self._failure
        return self._worker.heartbeat()

    def take_expert_load(self) -> ExpertLoadCounts | None:
        return self._worker.take_expert_load()


def _collect_frozen_garbage() -> None:
    """`serve` freezes every object, so those of earlier engines would stay for good."""
    gc.unfreeze()
    gc.collect()
