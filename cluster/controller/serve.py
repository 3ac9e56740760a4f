"""`crossfeed serve`: the whole cluster's life, in the order in which its mistakes are cheapest to find."""

import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from crossfeed.cluster.controller.publisher import Publisher
from crossfeed.cluster.controller.ray_runtime import embedded_ray, joined_ray
from crossfeed.cluster.controller.router_process import RouterProcess
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.network import join_address

log = logging.getLogger(__name__)


def serve(deployment: Deployment, host: str, port: int, http_port: int, ray_address: str | None) -> None:
    """Returns after SIGINT or SIGTERM. Whether it returns or raises, every process that it started has ended."""
    # While Ray starts, its own handler turns SIGTERM into SystemExit.
    with suppress(KeyboardInterrupt, SystemExit), ExitStack() as cleanup:
        cleanup.callback(gc.freeze)  # or the interpreter's exit spends seconds collecting torch's objects
        _on_stop_signal(_interrupt)
        os.environ.setdefault("CROSSFEED_CLUSTER_TOKEN", os.urandom(32).hex())
        router = RouterProcess(host, port, http_port)
        cleanup.callback(router.stop)
        port, http_port = router.wait_for_ports()

        # An exception would have to wait for the download's threads to finish their files.
        _on_stop_signal(lambda: _exit_at_once(router))
        from crossfeed.cluster.controller.native_blueprint import (
            draw_up,  # imports torch, which takes seconds
        )

        blueprint = draw_up(deployment)
        _on_stop_signal(_interrupt)

        cleanup.enter_context(joined_ray(ray_address) if ray_address else embedded_ray())
        _on_stop_signal(_interrupt)  # Ray has replaced the handler
        # Only now: Ray forks as it starts, which a running gRPC server does not survive.
        publisher = Publisher()
        cleanup.callback(publisher.stop)
        router.follow(publisher.address)
        cleanup.callback(router.stop)  # before its replicas go, so that it does not report them lost
        cleanup.callback(_on_stop_signal, lambda: None)  # a second Ctrl-C must not cut the clean-up short
        from crossfeed.cluster.controller.controller import Controller  # imports Ray, so it must come after

        controller = Controller(blueprint, publisher.publish)
        controller.start()
        while not router.has_become_ready():
            controller.watch(seconds=0.05)
        log.info(
            "Ready: gRPC on %s, HTTP on http://%s", join_address(host, port), join_address(host, http_port)
        )
        while True:
            controller.watch(seconds=1)
            router.check_alive()


def _on_stop_signal(handle: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: handle())


def _interrupt() -> NoReturn:
    log.info("Stopping")
    raise KeyboardInterrupt


def _exit_at_once(router: RouterProcess) -> NoReturn:
    router.stop()
    os._exit(0)
