"""The real dispatcher, replica clients and replica servers on loopback, around toy engines."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.protocol.roles import Capability
from crossfeed.proto.control_pb2 import ClusterView
from crossfeed.workers.server import ReplicaServer
from tests.cluster.router.toy import PAGE_SIZE, ToyEngine


class LiveEngine(ToyEngine):
    """A toy engine on a thread, behind a replica server. It steps while `allowed()` says so."""

    def __init__(self, **options):
        super().__init__("toy", **options)
        self.allowed = lambda: True
        self.woken = []
        self._stopped = False
        self.server = ReplicaServer(self, LOOPBACK)
        self._thread = threading.Thread(target=self.server.serve, daemon=True)
        self._thread.start()

    @property
    def load(self):
        return self.scheduler.load()

    def stop_after(self, tokens):
        self.allowed = lambda: self.load.generated_tokens < tokens

    def go_on(self):
        self.allowed = lambda: True
        self.defer(lambda: None)

    def run(self, report):
        self.report = report
        while not self._stopped:
            if not (self.allowed() and self.step()):
                self._flush()
                if not self._stopped:
                    self._inbox.run_next(None)

    def stop(self):
        self._stopped = True
        self.defer(lambda: None)
        self._thread.join()

    def wake(self, round_number):
        self.woken.append(round_number)


class Cable:
    """Passes bytes on while `connected` is set. Otherwise both ends hear nothing, as in a freeze or a partition."""

    def __init__(self, target):
        self._target = target.rsplit(":", 1)
        self.connected = asyncio.Event()
        self.connected.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, LOOPBACK, 0)
        self.address = f"{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()

    async def _join(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            await asyncio.gather(self._pass(reader, far_writer), self._pass(far_reader, writer))

    async def _pass(self, reader, writer):
        try:
            while (data := await reader.read(65536), await self.connected.wait())[0]:
                writer.write(data)
        finally:
            writer.close()


def view_of(*addresses, failure_seconds=60, max_running=4, **model):
    """One decode group for each address."""
    view = ClusterView(failure_seconds=failure_seconds)
    view.models.add(
        **{"id": "m", "names": ["m"], "max_context": 4096, "capabilities": list(Capability), **model}
    )
    for index, address in enumerate(addresses):
        status = {"name": f"decode-{index}", "role": "decode", "state": "ready", "ranks": [{}]}
        view.groups.add(
            status=status, model="m", addresses=[address], page_size=PAGE_SIZE, max_running=max_running
        )
    return view


@asynccontextmanager
async def routing(view):
    dispatcher = Dispatcher()
    dispatcher.update(view)
    try:
        async with asyncio.timeout(60):
            await dispatcher.wait_for_cluster()
            yield dispatcher
    finally:
        await dispatcher.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110 (the state changes on other threads)
        await asyncio.sleep(0.01)
