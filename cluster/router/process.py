"""A router from its start to its end, whether alone or as the child of `serve`."""

import asyncio
import gc
import logging
import sys
from collections.abc import Awaitable, Callable

from crossfeed.cluster.router.api.connections import raise_file_limit
from crossfeed.cluster.router.api.grpc_services import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.dispatch.controller_client import ControllerClient
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.cluster.signals import StopSignals, run_until_first_completes
from crossfeed.cluster.traces.recorder import TraceRecorder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_YOUNG_OBJECTS = 10_000
_GIL_SECONDS = 0.0005  # the loop waits this long for a working thread, after each of its system calls


def prepare_process() -> None:
    """Sets the process's limits. Call it before the servers start."""
    raise_file_limit()
    sys.setswitchinterval(_GIL_SECONDS)


def tune_gc() -> None:
    """Makes collections rarer. By default one update's tokens start one, and soon it walks every open stream."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


async def route(
    settings: RouterSettings,
    find_controller: Callable[[ApiServer], Awaitable[str]],
    on_ready: Callable[[ApiServer], None],
    wait_until_settled: bool = False,
) -> None:
    """Runs a router until a stop signal. `find_controller` is called once the ports are open."""
    prepare_process()
    recorder = TraceRecorder(settings.trace_file) if settings.trace_file else None
    signals, dispatcher = StopSignals(), Dispatcher(recorder=recorder)
    controller_client = ControllerClient(dispatcher)
    admin = AdminServicer(dispatcher, lambda: controller_client.admin)
    server = await ApiServer.open(settings.door, dispatcher, admin)

    async def follow() -> None:
        await controller_client.follow(await find_controller(server), server.prepare)

    def is_ready() -> bool:
        settled = controller_client.view.status.controller.settled
        return dispatcher.ready and (settled or not wait_until_settled)

    async def announce() -> None:
        while not is_ready():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        await dispatcher.wait_for_cluster()
        tune_gc()
        on_ready(server)
        await asyncio.Future()

    async def drain_on_signal() -> None:
        await signals.requested.wait()
        await run_until_first_completes(server.drain(settings.drain_seconds), signals.forced.wait())

    try:
        await run_until_first_completes(follow(), announce(), drain_on_signal())
    finally:
        await server.drain(0)
        await dispatcher.close()
        if recorder:
            recorder.close()
