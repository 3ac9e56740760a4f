"""The entry point of `crossfeed controller`: a controller without a router, whose groups outlive it."""

import asyncio
import gc
import logging
from collections.abc import Callable
from pathlib import Path

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.launch.ray_runtime import joined_ray, watch_ray
from crossfeed.cluster.signals import StopSignals, run_until_first_completes
from crossfeed.core.protocol.channels import require_token

log = logging.getLogger(__name__)


def control(
    load: Callable[[], Deployment],
    watched: Path | None,
    ray_address: str,
    cluster: str,
    host: str,
    port: int,
    fetches: bool,
) -> None:
    deployment = load()
    require_token()

    async def run() -> None:
        # These import Ray, so they must come after its settings.
        from crossfeed.cluster.controller.model_resolver import ModelResolver
        from crossfeed.cluster.controller.server import start_controller_server

        async with start_controller_server(
            cluster, deployment, ModelResolver(True, fetches), host, port, stop_groups=False
        ) as server:
            log.info("Routers can join at %s", server.address)
            watching = [server.watch_file(watched, load)] if watched else []
            await run_until_first_completes(
                server.controller.run(), StopSignals().requested.wait(), watch_ray(), *watching
            )
            log.info("Stopping. The groups go on serving, and the next controller adopts them")

    with joined_ray(ray_address, cluster):
        asyncio.run(run())
    gc.freeze()  # or the interpreter's exit spends seconds collecting torch's objects
