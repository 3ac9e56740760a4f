"""The one place that starts or joins Ray. Call it before anything imports `ray`, in tests too.

Ray's defaults listen on every interface, and its dashboard process queries cloud metadata services,
even when the dashboard and usage statistics are turned off.
"""

import asyncio
import atexit
import ctypes
import itertools
import logging
import os
import resource
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import psutil

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import (
    LOOPBACK,
    TOKEN_VARIABLE,
    cluster_token,
    is_loopback,
    require_token,
)

_MIN_OBJECT_STORE_BYTES = 80 * 2**20  # no tensor goes through it
_CONNECT_SECONDS = 5
_OPEN_FILES = 65536  # what `ray.init` asks for, and `ray start` does not
_HEADLESS_DRAIN_SECONDS = 60
_PR_SET_CHILD_SUBREAPER = 36
_MAX_SOCKET_FOLDER_BYTES = 90  # a Unix socket's path has at most 107, and Ray appends "/plasma_store.N"


@contextmanager
def embedded_ray() -> Iterator[str]:
    """Starts a one-node Ray on loopback, and yields its address. None of its processes outlives the block."""
    _configure(on_loopback=True)
    _prepare_to_host()
    import ray
    from ray._private.node import Node

    Node.start_monitor = lambda self: None  # type: ignore[method-assign]  # Ray's autoscaler has no nodes to add
    # If the raylet dies, its ranks become this process's children, and so are still found below.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others = set(psutil.Process().children(recursive=True))
    try:
        try:
            ray.init(
                address="local",
                namespace="crossfeed",
                num_cpus=1,  # ranks share this one, and set their own threads
                object_store_memory=_MIN_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _node_ip_address=LOOPBACK,
            )
        except Exception as error:  # its timeout on an overloaded machine has no class of its own
            raise SetupError(f"cannot start Ray: {error}") from None
        yield ray.get_runtime_context().gcs_address
    finally:
        started = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        _kill(started)


@contextmanager
def joined_ray(address: str, namespace: str | None = None) -> Iterator[str]:
    """Joins a running Ray. On leaving, Ray kills this process's actors unless they are detached."""
    host, _, port = address.rpartition(":")
    if address != "auto":
        _check_reachable(address, host.strip("[]"), port)
    _configure(on_loopback=is_loopback(host))
    import ray
    from ray._private import services

    if address != "auto":  # or Ray would look up its route to a public address
        look_up, head = services.get_node_ip_address, address
        services.get_node_ip_address = lambda address=None: look_up(head)  # type: ignore[no-untyped-call]
    try:
        ray.init(address=address, namespace=namespace, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield address
    finally:
        ray.shutdown()


async def watch_ray() -> NoReturn:
    """Raises SetupError once this process's raylet, or a GCS that it started, has died.

    Ray restarts neither, and tells its driver nothing, but no group could start again.
    """
    from ray._private import worker

    node: Any = worker.global_worker.node
    flag = f"--node_id={node.node_id}"
    watched = {
        process: process.info["name"]
        for process in psutil.process_iter(["name", "cmdline", "ppid"])
        if flag in (process.info["cmdline"] or ())
        or (process.info["name"], process.info["ppid"]) == ("gcs_server", os.getpid())
    }
    while True:
        for process, name in watched.items():
            if not _is_alive(process):
                logs = node.get_logs_dir_path()
                raise SetupError(f"Ray's {name} (pid {process.pid}) has died; its logs are in {logs}")
        await asyncio.sleep(0.5)


def run_node(arguments: Sequence[str]) -> None:
    """Runs `ray start --block` with this module's settings. SIGTERM marks the node as draining, and waits."""
    require_token()
    flags = " ".join(arguments).replace("=", " ").split()
    following = dict(itertools.pairwise(flags))
    host = following.get("--node-ip-address") or following.get("--address", "").rpartition(":")[0]
    if "--head" in flags and not host:
        raise SetupError(
            "give --node-ip-address: 127.0.0.1 to stay on this machine, or the address that other nodes reach"
        )
    _configure(on_loopback=is_loopback(host))
    # Ray's 30 s would cut short a group that waits for its replacement. A drained node ends sooner by itself.
    os.environ.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "3600")
    _prepare_to_host()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    from ray._private import ray_constants, services
    from ray._private.node import Node
    from ray.scripts import scripts

    if head := following.get("--address"):
        drain: Callable[[Node], None] = Node._drain_node_before_shutdown
        Node._drain_node_before_shutdown = lambda self: drain_while_reachable(lambda: drain(self), head)  # type: ignore[method-assign]
    # The setting that keeps Ray on loopback also forbids a second node.
    ray_constants.ENABLE_RAY_CLUSTER = True
    if own := following.get("--node-ip-address"):  # or Ray would still look up its route to a public address
        services.get_node_ip_address = lambda address=None: own
    # Ray Client's server would unpickle what it is sent.
    scripts.get_ray_client_dependency_error = lambda: ImportError("not wanted")  # type: ignore[attr-defined]
    defaults = {"--object-store-memory": str(_MIN_OBJECT_STORE_BYTES)} | (
        {"--include-dashboard": "false"} if "--head" in flags else {}
    )
    added = [f"{flag}={value}" for flag, value in defaults.items() if flag not in flags]
    scripts.start.main([*arguments, *added, "--block", "--disable-usage-stats"], "crossfeed node")


def drain_while_reachable(
    drain: Callable[[], None], head: str, seconds: float = _HEADLESS_DRAIN_SECONDS
) -> None:
    """Runs `drain`, but stops waiting for it once `head` has been unreachable for `seconds`.

    Without a head no group is replaced, so a removed cluster's nodes would hold their GPUs for the whole drain timeout.
    """
    host, _, port = head.rpartition(":")
    draining = threading.Thread(target=drain, daemon=True)
    draining.start()
    reached = time.monotonic()
    while draining.is_alive() and time.monotonic() - reached < seconds:
        with suppress(SetupError):
            _check_reachable(head, host.strip("[]"), port)
            reached = time.monotonic()
        draining.join(seconds / 10)


def _prepare_to_host() -> None:
    # KV caches fill memory on purpose, and Ray's memory monitor would kill a rank for that.
    os.environ["RAY_memory_monitor_refresh_ms"] = "0"  # noqa: SIM112
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (by default, any other process outranks a rank)
    for setting in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(setting, "0")  # or each CPU gets an idle worker
    from ray._private.node import Node

    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    prepare_socket_file = Node._prepare_socket_file

    def with_short_path(node: Node, *args: Any, **kwargs: Any) -> Any:
        """Under a long TMPDIR, the sockets go to /tmp. The logs stay."""
        if len(os.fsencode(node._sockets_dir)) > _MAX_SOCKET_FOLDER_BYTES:
            node._sockets_dir = tempfile.mkdtemp(prefix="crossfeed-sockets-", dir="/tmp")
            atexit.register(shutil.rmtree, node._sockets_dir, ignore_errors=True)
        return prepare_socket_file(node, *args, **kwargs)

    Node._prepare_socket_file = with_short_path  # type: ignore[method-assign,assignment]


def _configure(on_loopback: bool) -> None:
    assert "ray" not in sys.modules, "Ray reads these settings when it is imported"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ[TOKEN_VARIABLE] = token = cluster_token() or secrets.token_hex()
    os.environ["RAY_AUTH_MODE"] = "token"
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", token)
    if on_loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _check_reachable(address: str, host: str, port: str) -> None:
    """Fails fast on a bad address, where Ray would retry for minutes."""
    if not (port.isdigit() and int(port) < 2**16) or not host or "/" in host:
        raise SetupError(f"--ray-address must be HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SetupError(f"cannot join Ray at {address}: {error.strerror or error}") from None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(processes: set[psutil.Process]) -> None:
    """Kills Ray's processes. `ray.shutdown` lets workers exit by themselves, which one in a collective may never do."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=_CONNECT_SECONDS)
