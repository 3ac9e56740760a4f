"""`crossfeed serve`: the whole cluster's life, in the order in which its mistakes are cheapest to find."""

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
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        _on_stop_signal(_interrupt)
        router = RouterProcess(host, port, http_port)
        cleanup.callback(router.stop)
        port, http_port = router.wait_for_ports()

        # An exception would have to wait for the download's threads to finish their files.
        _on_stop_signal(lambda: _exit_at_once(router))
        from crossfeed.cluster.controller.blueprint import draw_up  # imports torch, which takes seconds

        blueprint = draw_up(deployment)
        _on_stop_signal(_interrupt)

        cleanup.enter_context(joined_ray(ray_address) if ray_address else embedded_ray())
        _on_stop_signal(_interrupt)  # Ray has replaced the handler
        publisher = (
            Publisher()
        )  # only now: Ray forks as it starts, which a running gRPC server does not survive
        cleanup.callback(publisher.stop)
        router.follow(publisher.address)
        cleanup.callback(router.stop)  # before its replicas go, so that it does not report them lost
        cleanup.callback(_on_stop_signal, lambda: None)
        from crossfeed.cluster.controller.controller import Controller  # imports Ray, so it must come after

        controller = Controller(blueprint, publisher.publish)
        controller.start()
        router.wait_until_ready()
        log.info(
            "Ready: gRPC on %s, HTTP on http://%s", join_address(host, port), join_address(host, http_port)
        )
        controller.watch(also_check=router.check_alive)


def _on_stop_signal(handle: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: handle())


def _interrupt() -> NoReturn:
    _on_stop_signal(lambda: None)  # a second Ctrl-C must not cut the clean-up short
    log.info("Stopping")
    raise KeyboardInterrupt


def _exit_at_once(router: RouterProcess) -> NoReturn:
    router.stop()
    os._exit(0)
