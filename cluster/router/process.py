"""A router from its start to its end, whether alone or as the child of `serve`."""

import asyncio
import gc
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.api.connections import raise_file_limit
from crossfeed.cluster.router.api.grpc_services import AdminServicer
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.dispatch.controller_client import ControllerClient
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.cluster.signals import StopSignals, run_until_first_completes
from crossfeed.cluster.traces.recorder import TraceRecorder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_CONNECT_SECONDS = 30.0  # for which a silent controller keeps a new router from being ready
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
    controllers: Sequence[str] | Callable[[ApiServer], Awaitable[str]],
    on_ready: Callable[[ApiServer], None],
    wait_until_settled: bool = False,
) -> None:
    """Runs a router until a stop signal. In place of addresses, a function may find one once the ports are open."""
    prepare_process()
    signals = StopSignals()
    async with AsyncExitStack() as stack:
        addresses = [""] if callable(controllers) else controllers
        followed = [
            _open_deployment(stack, address, settings.trace_file, number if len(addresses) > 1 else None)
            for number, address in enumerate(addresses, 1)
        ]
        deployments = Deployments([deployment for deployment, _, _ in followed])
        deployments.connecting = len(deployments) > 1
        server = await ApiServer.open(settings.door, deployments, AdminServicer(deployments))
        stack.push_async_callback(server.drain, 0)

        async def follow(client: ControllerClient, address: str) -> None:
            await client.follow(
                await controllers(server) if callable(controllers) else address, server.prepare
            )

        def first_ready() -> Dispatcher | None:
            for _, dispatcher, client in followed:
                if dispatcher.ready and (client.view.status.controller.settled or not wait_until_settled):
                    return dispatcher
            return None

        async def announce() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    while not all(client.has_tried for _, _, client in followed):  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_SECONDS)
            deployments.connecting = False
            while (dispatcher := first_ready()) is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            await dispatcher.wait_for_cluster()
            tune_gc()
            on_ready(server)
            await asyncio.Future()

        async def drain_on_signal() -> None:
            await signals.requested.wait()
            await run_until_first_completes(server.drain(settings.drain_seconds), signals.forced.wait())

        following = [follow(client, deployment.address) for deployment, _, client in followed]
        await run_until_first_completes(*following, announce(), drain_on_signal())


def _open_deployment(
    stack: AsyncExitStack, address: str, trace_file: Path | None, number: int | None
) -> tuple[RoutedDeployment, Dispatcher, ControllerClient]:
    """`number` is its place among several deployments, or None for the only one."""
    recorder = None
    if trace_file:
        recorder = TraceRecorder(
            trace_file.with_stem(f"{trace_file.stem}.{number}") if number else trace_file
        )
        stack.callback(recorder.close)
    own_metrics = metrics.DeploymentMetrics(CollectorRegistry()) if number else metrics.DEFAULT
    dispatcher = Dispatcher(recorder, own_metrics)
    stack.push_async_callback(dispatcher.close)
    client = ControllerClient(dispatcher, is_only=number is None)
    return RoutedDeployment(dispatcher, address, own_metrics, lambda: client.admin), dispatcher, client
