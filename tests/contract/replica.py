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
    """Keeps what the engine has reported. `on_handoff` is called with each Handoff, on another thread."""

    def __init__(self, blueprint, role):
        self.events = defaultdict(list)
        self.load = ReplicaLoad()
        self.cached_keys = set()
        self.on_handoff = lambda handoff: None
        self._replies = queue.Queue()
        self._sending = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | dict(blueprint.host_settings(role, "cpu").environment),
                cwd=Path(__file__).parents[2],
            )
        self._connection = Connection(ours.detach())
        self._connection.send((blueprint.deployment, role))
        threading.Thread(target=self._listen, daemon=True).start()

    def wait_until_started(self):
        self.started = self._reply()

    def tell(self, method, *arguments):
        """Calls the engine."""
        with self._sending:
            self._connection.send((False, method, arguments))

    def ask(self, method, *arguments):
        """Calls its host."""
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
                self._note(message) if isinstance(message, EngineOutputs) else self._replies.put(message)
        self._replies.put(RuntimeError("the replica's process has ended"))

    def _note(self, news):
        self.load = news.load or self.load
        for key, stored in news.cache_changes:
            self.cached_keys.add(key) if stored else self.cached_keys.remove(key)
        for event in news.events:
            self.events[event.request_id].append(event)
            if isinstance(event, KVTransferMessage):
                self.on_handoff(event)


def _start(deployment, role):
    with freeze_gc_after():
        from crossfeed.cluster.planning.engine_spec import Sharing, resolve_spec

        blueprint = resolve_spec(deployment)
        host = blueprint.host_settings(role, "cpu").build(LOOPBACK)
        from crossfeed.workers.transfer.probe import offer_probe, read_probe
    survey = DeviceInfo(os.getpid(), LOOPBACK, 1, host.device_identity(), host.platform.free_memory())
    host.load(RankConfig(0, Layout(), [survey], None, threads=1, sharers=1))
    sharing = Sharing(survey.device, "cpu", survey.free_bytes, (blueprint.rank_weight_bytes(role),), (role,))
    started, engine = host.start(blueprint.size_pool(sharing, host.platform.free_memory()))
    host.connect([])
    host.offer_probe = partial(offer_probe, host.reader)
    host.read_probe = partial(read_probe, host.reader)
    return host, started, engine


def _skip_time(engine, seconds):
    monotonic = time.monotonic
    time.monotonic = lambda: monotonic() + seconds
    engine.cancel(0)  # wakes it


def _serve(connection):
    sending = threading.Lock()

    def send(message):
        with sending:
            connection.send(message)

    def obey():
        try:
            while True:
                to_host, method, arguments = connection.recv()
                result = getattr(host if to_host else engine, method)(*arguments)
                if to_host:
                    send(result)
        except EOFError:
            pass
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    try:
        host, started, engine = _start(*connection.recv())
    except Exception as error:
        send(error)
        raise
    engine.skip_time = partial(_skip_time, engine)
    send(started)
    threading.Thread(target=obey, daemon=True).start()
    engine.run(send)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
