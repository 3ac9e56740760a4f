"""A replica of one rank, of any engine, in a process of its own. It is started as the controller would."""

import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from crossfeed.core.gc_tuning import freeze_gc_after
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.protocol.events import EngineOutputs, KVTransferMessage, ReplicaLoad
from crossfeed.workers.worker import DeviceInfo, RankConfig


class Replica:
    """Keeps what the engine has reported. `on_kv_message` is called with each KVTransferMessage, on another thread."""

    def __init__(self, spec, role):
        self.events = defaultdict(list)
        self.load = ReplicaLoad()
        self.cached_keys = set()
        self.on_kv_message = lambda message: None
        self._replies = queue.Queue()
        self._sending = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | dict(spec.worker_settings(role, "cpu").environment),
                cwd=Path(__file__).parents[2],
            )
        self._connection = Connection(ours.detach())
        self._connection.send((spec.deployment, role))
        threading.Thread(target=self._listen, daemon=True).start()

    def wait_until_started(self):
        self.started = self._reply()

    def tell(self, method, *arguments):
        """Calls the engine."""
        with self._sending:
            self._connection.send((False, method, arguments))

    def ask(self, method, *arguments):
        """Calls the worker, and returns its result."""
        with self._sending:
            self._connection.send((True, method, arguments))
        return self._reply()

    def skip_time(self, seconds):
        self.tell("skip_time", seconds)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _reply(self):
        reply = self._replies.get()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _listen(self):
        with suppress(EOFError, ConnectionError):
            while True:
                message = self._connection.recv()
                self._record(message) if isinstance(message, EngineOutputs) else self._replies.put(message)
        self._replies.put(RuntimeError("the replica's process has ended"))

    def _record(self, outputs):
        self.load = outputs.load or self.load
        for key, stored in outputs.cache_changes:
            self.cached_keys.add(key) if stored else self.cached_keys.remove(key)
        for event in outputs.events:
            self.events[event.request_id].append(event)
            if isinstance(event, KVTransferMessage):
                self.on_kv_message(event)


def _start(deployment, role):
    with freeze_gc_after():
        from crossfeed.cluster.planning.engine_spec import Sharing
        from crossfeed.cluster.planning.engines import resolve_spec

        spec = resolve_spec(deployment)
        worker = spec.worker_settings(role, "cpu").build(LOOPBACK)
        from crossfeed.workers.transfer.probe import offer_probe, read_probe
    device = DeviceInfo(os.getpid(), LOOPBACK, 1, worker.device_identity(), worker.platform.free_memory())
    worker.load(RankConfig(0, Layout(), [device], None, threads=1, sharers=1))
    sharing = Sharing(device.device, "cpu", device.free_bytes, (spec.rank_weight_bytes(role),), (role,))
    started, engine = worker.start(spec.size_pool(sharing, worker.platform.free_memory()))
    worker.connect([])
    worker.offer_probe = partial(offer_probe, worker.reader)
    worker.read_probe = partial(read_probe, worker.reader)
    return worker, started, engine


def _skip_time(engine, skips, seconds):
    skips.append(seconds)
    engine.cancel(0)  # wakes it


def _hold_guard_reads(engine, held, holds):
    """The vLLM engine has no guard word."""
    if (puller := getattr(engine, "puller", None)) is None:
        return
    puller.read_guard = held.append if holds else partial(type(puller).read_guard, puller)
    while held and not holds:
        puller.read_guard(held.pop())


def _serve(connection):
    sending = threading.Lock()
    monotonic, skips = time.monotonic, []
    time.monotonic = lambda: monotonic() + sum(skips)  # before the engine takes it as its clock

    def send(message):
        with sending:
            connection.send(message)

    def run_calls():
        try:
            while True:
                to_worker, method, arguments = connection.recv()
                result = getattr(worker if to_worker else engine, method)(*arguments)
                if to_worker:
                    send(result)
        except EOFError:
            pass
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    try:
        worker, started, engine = _start(*connection.recv())
    except Exception as error:
        send(error)
        raise
    engine.skip_time = partial(_skip_time, engine, skips)
    guard_reads = []
    engine.hold_guard_reads = partial(_hold_guard_reads, engine, guard_reads)
    worker.held_guard_reads = guard_reads.__len__
    send(started)
    threading.Thread(target=run_calls, daemon=True).start()
    engine.run(send)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
