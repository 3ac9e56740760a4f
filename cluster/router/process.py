"""A router from its start to its end, whether alone or as the child of `serve`."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable

from crossfeed.cluster.router.api.admin_api import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.dispatch.controller_client import ControllerClient
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.cluster.signals import StopSignals, first_to_end
from crossfeed.cluster.traces.recorder import TraceRecorder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_YOUNG_OBJECTS = 10_000


def tune_gc() -> None:
    """At Python's default, one update's tokens start a collection, and soon one that walks every open stream."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


async def route(
    settings: RouterSettings,
    find_controller: Callable[[ApiServer], Awaitable[str]],
    on_ready: Callable[[ApiServer], None],
    wait_until_settled: bool = False,
) -> None:
    """Returns after a stop signal. `find_controller` is called once the ports are open."""
    recorder = TraceRecorder(settings.trace_file) if settings.trace_file else None
    signals, dispatcher = StopSignals(), Dispatcher(recorder=recorder)
    upstream = ControllerClient(dispatcher)
    door = await ApiServer.open(settings.door, dispatcher, AdminServicer(dispatcher, upstream))

    async def follow() -> None:
        await upstream.follow(await find_controller(door), door.prepare)

    async def announce() -> None:
        while not dispatcher.ready or (wait_until_settled and not upstream.view.status.controller.settled):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        await dispatcher.wait_for_cluster()
        tune_gc()
        on_ready(door)
        await asyncio.Future()

    async def drain_on_signal() -> None:
        await signals.asked.wait()
        await first_to_end(door.drain(settings.drain_seconds), signals.urged.wait())

    try:
        await first_to_end(follow(), announce(), drain_on_signal())
    finally:
        await door.drain(0)
        await dispatcher.close()
        if recorder:
            recorder.close()
