"""The entry point of `crossfeed serve`: a router subprocess and a controller. The cheapest checks run first."""

import asyncio
import gc
import logging
import os
import secrets
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.launch.ray_runtime import embedded_ray, joined_ray, watch_ray
from crossfeed.cluster.launch.router_subprocess import RouterProcess
from crossfeed.cluster.planning.engine_spec import EngineSpec
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.cluster.signals import StopSignals, run_until_first_completes
from crossfeed.core.errors import SetupError
from crossfeed.core.gc_tuning import freeze_gc_after
from crossfeed.core.protocol.channels import LOOPBACK, TOKEN_VARIABLE, cluster_token, require_token

if TYPE_CHECKING:
    from crossfeed.cluster.controller.server import ControllerServer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


def serve(
    deployment: Deployment,
    settings: RouterSettings,
    ray_address: str | None,
    cluster: str,
    controller_port: int | None,
) -> None:
    """Serves until SIGINT or SIGTERM. Whether it returns or raises, every process that it started has ended."""
    if ray_address or controller_port is not None:
        require_token()
    os.environ[TOKEN_VARIABLE] = cluster_token() or secrets.token_hex()
    # While Ray starts, its own handler turns SIGTERM into SystemExit.
    with suppress(KeyboardInterrupt, SystemExit), ExitStack() as cleanup:
        cleanup.callback(gc.freeze)  # or the interpreter's exit spends seconds collecting torch's objects
        _on_stop_signal(_interrupt)
        router = RouterProcess(settings)
        cleanup.callback(router.stop)
        router.wait_for_ports()

        # An exception would have to wait for the download's threads to finish their files.
        _on_stop_signal(lambda: _exit_at_once(router))
        with freeze_gc_after():
            spec = resolve_spec(deployment)
        spec.fetch()
        _on_stop_signal(_interrupt)

        cleanup.enter_context(joined_ray(ray_address, cluster) if ray_address else embedded_ray())
        _on_stop_signal(_interrupt)  # Ray has replaced the handler
        cleanup.callback(_on_stop_signal, lambda: None)  # a second Ctrl-C must not cut the clean-up short
        listen = (LOOPBACK, 0) if controller_port is None else (settings.door.host, controller_port)
        asyncio.run(_run_controller(deployment, spec, router, cluster, bool(ray_address), listen))


async def _run_controller(
    deployment: Deployment,
    spec: EngineSpec,
    router: RouterProcess,
    cluster: str,
    joined: bool,
    listen: tuple[str, int],
) -> None:
    # These import Ray, so they must come after its settings.
    from crossfeed.cluster.controller.model_resolver import ModelResolver
    from crossfeed.cluster.controller.server import start_controller_server

    signals, resolver = StopSignals(), ModelResolver(can_grow=joined, fetches=True)
    async with start_controller_server(
        cluster, deployment, resolver, *listen, stop_groups=True, fetched_spec=spec
    ) as server:
        log.info("Routers can join at %s", server.address)
        try:
            jobs = server.controller.run(), _supervise(server, router), _drain_on_signal(signals, router)
            await run_until_first_completes(*jobs, _watch_ray_until_signal(signals))
        finally:
            router.stop()  # before its replicas go, so that it does not report them lost


async def _supervise(server: "ControllerServer", router: RouterProcess) -> NoReturn:
    """Waits until ready, then restarts the router if it crashes. A group's failed first start ends `serve`."""
    controller = server.controller
    router.follow(server.address)
    while not (controller.settled and router.has_become_ready()):
        for group in controller.manager.groups.values():
            if group.has_failed and group.ready_at is None:
                raise SetupError(group.record.detail)
        await asyncio.sleep(_POLL_SECONDS)
    log.info("%s", router.settings.ready_line(router.settings.door.port, router.settings.door.http_port))
    while True:
        await asyncio.sleep(1)
        if not (router.is_running or router.is_ending):
            log.error("The router has exited; starting another")
            await asyncio.to_thread(router.restart)
            router.follow(server.address)


async def _watch_ray_until_signal(signals: StopSignals) -> None:
    """A SIGTERM to the whole process group ends Ray's GCS too, which must not cut the drain short."""
    await run_until_first_completes(watch_ray(), signals.requested.wait())
    await asyncio.Future()


async def _drain_on_signal(signals: StopSignals, router: RouterProcess) -> None:
    await signals.requested.wait()
    log.info("Stopping" if signals.forced.is_set() else "Stopping once the open streams have ended")
    router.drain()
    while router.is_running and not signals.forced.is_set():  # noqa: ASYNC110 (another process)
        await asyncio.sleep(_POLL_SECONDS)


def _on_stop_signal(handle: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: handle())


def _interrupt() -> NoReturn:
    log.info("Stopping")
    raise KeyboardInterrupt


def _exit_at_once(router: RouterProcess) -> NoReturn:
    router.stop()
    os._exit(0)
