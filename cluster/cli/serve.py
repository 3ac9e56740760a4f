"""The commands that run a cluster: `serve` for all components, and `controller`, `router` and `node` for each."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.logs import LogFormat, capture_output, log_progress
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import LOOPBACK

if TYPE_CHECKING:
    from crossfeed.cluster.router.api.server import ApiServer
    from crossfeed.cluster.router.settings import RouterSettings

log = logging.getLogger(__name__)

_CONTROLLER_PORT = 50052
_NAME = "crossfeed"

_Host = Annotated[str, Option(help="The address to listen on.")]
_Port = Annotated[int, Option(min=0, max=65535, help="For gRPC. 0 picks a free one.")]
_HttpPort = Annotated[int, Option(min=0, max=65535, help="For HTTP. 0 picks a free one.")]
_ApiKeys = Annotated[Path | None, Option(help="Keys that may use the model, one a line, and their tenants.")]
_AdminKeys = Annotated[Path | None, Option(help="Keys that may change the cluster, one a line.")]
_TlsCert = Annotated[Path | None, Option(help="Serve both ports over TLS, with this certificate chain.")]
_TlsKey = Annotated[Path | None, Option(help="The certificate's private key.")]
_TlsClientCa = Annotated[Path | None, Option(help="Require client certificates from this CA.")]
_NoAuth = Annotated[bool, Option("--allow-unauthenticated", help="Listen beyond loopback without keys.")]
_Origins = Annotated[
    list[str] | None, Option(metavar="ORIGIN", help="Let web pages at this origin call the API. Repeatable.")
]
_ShareCache = Annotated[
    bool, Option("--share-prefix-cache", help="Let API keys hit each other's cached prefixes.")
]
_DrainTime = Annotated[
    str, Option(metavar="DURATION", help="After SIGTERM, how long open streams may go on.")
]
_RecordTrace = Annotated[
    Path | None, Option(help="Record each request's time, lengths and hashes here. No text.")
]
_LogFormat = Annotated[LogFormat, Option(help="How log lines are written.")]
_Name = Annotated[str, Option(help="Distinguishes clusters that share a Ray cluster.")]


def serve(
    context: Context,
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda.", show_default="auto")] = None,
    dtype: Annotated[str | None, Option(help="auto, float32 or bfloat16.", show_default="auto")] = None,
    engine: Annotated[str | None, Option(help="native or vllm.", show_default="native")] = None,
    host: _Host = LOOPBACK,
    port: _Port = 50051,
    http_port: _HttpPort = 8000,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Join this Ray cluster instead of starting one.")
    ] = None,
    name: _Name = _NAME,
    controller_port: Annotated[
        int | None, Option(min=0, max=65535, help="Let more routers join, on this port.")
    ] = None,
    api_key_file: _ApiKeys = None,
    admin_key_file: _AdminKeys = None,
    tls_cert: _TlsCert = None,
    tls_key: _TlsKey = None,
    tls_client_ca: _TlsClientCa = None,
    allow_unauthenticated: _NoAuth = False,
    allow_origin: _Origins = None,
    share_prefix_cache: _ShareCache = False,
    drain_time: _DrainTime = "30s",
    record_trace: _RecordTrace = None,
    log_format: _LogFormat = LogFormat.TEXT,
) -> None:
    """Start a cluster, and serve until interrupted."""
    from crossfeed.cluster.deployment import load_deployment

    capture_output(log_format)
    flags = {"prefill": prefill, "decode": decode, "device": device, "dtype": dtype, "engine": engine}
    deployment = load_deployment(file, assignments or (), model=model, **flags)
    settings = _router_settings(context.params)

    from crossfeed.cluster.launch.serve import serve as serve_deployment

    log_progress(log_format)
    serve_deployment(deployment, settings, ray_address, _check_name(name), controller_port)


def controller(
    ray_address: Annotated[
        str, Option(metavar="ADDRESS", help="The Ray cluster. This machine must be one of its nodes.")
    ],
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    watch: Annotated[bool, Option("--watch", help="Apply the file whenever it changes.")] = False,
    fetch: Annotated[
        bool, Option(help="Fetch and check the weights here, before devices are claimed.")
    ] = True,
    host: _Host = LOOPBACK,
    port: Annotated[
        int, Option(min=0, max=65535, help="For routers. 0 picks a free one.")
    ] = _CONTROLLER_PORT,
    name: _Name = _NAME,
    log_format: _LogFormat = LogFormat.TEXT,
) -> None:
    """Start, adopt and supervise a cluster's groups. They go on serving when it stops."""
    from crossfeed.cluster.deployment import load_deployment
    from crossfeed.cluster.launch.controller_process import control

    capture_output(log_format)
    if watch and not file:
        raise SetupError("--watch needs a file (-f)")
    log_progress(log_format)
    load = partial(load_deployment, file, assignments or (), model=model)
    control(load, file if watch else None, ray_address, _check_name(name), host, port, fetch)


def router(
    context: Context,
    controller: Annotated[
        list[str] | None,
        Option(
            metavar="HOST:PORT",
            help="A controller's address. Repeat it to serve several models.",
            show_default=f"{LOOPBACK}:{_CONTROLLER_PORT}",
        ),
    ] = None,
    host: _Host = LOOPBACK,
    port: _Port = 50051,
    http_port: _HttpPort = 8000,
    api_key_file: _ApiKeys = None,
    admin_key_file: _AdminKeys = None,
    tls_cert: _TlsCert = None,
    tls_key: _TlsKey = None,
    tls_client_ca: _TlsClientCa = None,
    allow_unauthenticated: _NoAuth = False,
    allow_origin: _Origins = None,
    share_prefix_cache: _ShareCache = False,
    drain_time: _DrainTime = "30s",
    record_trace: _RecordTrace = None,
    log_format: _LogFormat = LogFormat.TEXT,
) -> None:
    """Serve clients from running controllers' groups. Start as many as you need."""
    import uvloop

    from crossfeed.cluster.router.process import route
    from crossfeed.core.protocol.channels import require_token

    capture_output(log_format)
    settings = _router_settings(context.params)
    require_token()
    controllers = controller or [f"{LOOPBACK}:{_CONTROLLER_PORT}"]
    if len(set(controllers)) < len(controllers):
        raise SetupError("--controller has the same address twice")
    if not all(address and "," not in address for address in controllers):
        raise SetupError("give each controller's address its own --controller")

    def announce(door: "ApiServer") -> None:
        log.info("%s", settings.ready_line(door.port, door.http_port))

    log_progress(log_format)
    uvloop.run(route(settings, controllers, announce))


def node(context: Context) -> None:
    """Run a Ray node with token authentication and no usage reporting. Takes the flags of `ray start`."""
    from crossfeed.cluster.launch.ray_runtime import run_node

    run_node(context.args)


def _router_settings(flags: dict[str, Any]) -> "RouterSettings":
    from crossfeed.cluster.deployment.fields import parse_duration
    from crossfeed.cluster.router.api.settings import ApiServerSettings
    from crossfeed.cluster.router.settings import RouterSettings

    flags = flags | {"allow_origin": flags["allow_origin"] or ()}
    door = ApiServerSettings(**{name: flags[name] for name in ApiServerSettings.model_fields})
    if door.port == door.http_port != 0:
        raise SetupError(f"--port and --http-port are both {door.port}")
    door.check()
    try:
        drain_seconds = parse_duration(flags["drain_time"])
    except ValueError as error:
        raise SetupError(f"--drain-time: {error}") from None
    return RouterSettings(
        door=door,
        drain_seconds=drain_seconds,
        log_format=flags["log_format"],
        trace_file=flags["record_trace"],
    )


def _check_name(name: str) -> str:
    if not name.replace("-", "").replace("_", "").isalnum():
        raise SetupError(f"--name may hold letters, digits, - and _, not {name!r}")
    return name
