"""`crossfeed serve`."""

from typing import Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.logs import log_progress
from crossfeed.core.errors import SetupError


def serve(
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda.", show_default="auto")] = None,
    dtype: Annotated[str | None, Option(help="auto, float32 or bfloat16.", show_default="auto")] = None,
    engine: Annotated[str | None, Option(help="What runs the model.", show_default="native")] = None,
    host: Annotated[str, Option(help="Where both servers listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="For gRPC. 0 picks a free one.")] = 50051,
    http_port: Annotated[int, Option(min=0, max=65535, help="For HTTP. 0 picks a free one.")] = 8000,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Join this Ray cluster instead of starting one.")
    ] = None,
) -> None:
    """Start a cluster, and serve until interrupted."""
    from crossfeed.cluster.deployment import load_deployment

    deployment = load_deployment(
        file,
        assignments or (),
        model=model,
        prefill=prefill,
        decode=decode,
        device=device,
        dtype=dtype,
        engine=engine,
    )
    if port == http_port != 0:
        raise SetupError(f"--port and --http-port are both {port}")

    # Only now, so that a mistake is reported without waiting for Ray's import.
    from crossfeed.cluster.controller.serve import serve as serve_deployment

    log_progress()
    serve_deployment(deployment, host=host, port=port, http_port=http_port, ray_address=ray_address)
