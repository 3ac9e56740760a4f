"""The `crossfeed` command. Each command imports what it needs when it runs, so that all start fast."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import crossfeed
from crossfeed.cluster.cli.admin import apply, drain, scale, switch
from crossfeed.cluster.cli.batch import batch
from crossfeed.cluster.cli.bench import bench
from crossfeed.cluster.cli.check import check, download
from crossfeed.cluster.cli.debug import logs, trace
from crossfeed.cluster.cli.doctor import doctor
from crossfeed.cluster.cli.generate import chat, generate
from crossfeed.cluster.cli.plan import plan
from crossfeed.cluster.cli.serve import controller, node, router, serve
from crossfeed.cluster.cli.simulate import profile, simulate
from crossfeed.cluster.cli.status import status
from crossfeed.cluster.cli.verify import verify
from crossfeed.core.errors import SetupError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_ADMIN = (status, scale, drain, switch, apply, logs, trace)
_CLIENT = (generate, chat, batch)
for command in (serve, plan, check, doctor, download, *_CLIENT, *_ADMIN, bench, verify, simulate, profile):
    app.command()(command)
for command in (controller, router):
    app.command(rich_help_panel="Cluster components")(command)
app.command(
    rich_help_panel="Cluster components",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(node)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Serve mixture-of-experts models, with disaggregated prefill and expert parallelism."""
    if version:
        from importlib import metadata

        print(f"crossfeed {metadata.version('crossfeed')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC logs every connection that a peer closes
    try:
        check_installation()
        sys.exit(app(prog_name="crossfeed", standalone_mode=False))
    except (SetupError, crossfeed.CrossfeedError) as error:
        _fail(str(error), 1)
    except Exception as error:
        # A usage error. Its class is click's in some releases of typer, and private in others.
        if hasattr(error, "format_message"):
            _fail(error.format_message(), 2)
        raise


def _fail(message: str, exit_code: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)


def check_installation() -> None:
    """Refuses mismatched `crossfeed` and `crossfeed-client`: pip lets either overwrite the other's SDK files."""
    packages = Path(crossfeed.__file__).parents[1]
    client, server = (_version(packages, name) for name in ("crossfeed_client", "crossfeed"))
    if client and server and client != server:
        raise SetupError(
            f"crossfeed {server} and crossfeed-client {client} are both installed, and share files: "
            "uninstall both, and install crossfeed again. It includes the client"
        )


def _version(packages: Path, name: str) -> str | None:
    """A package's installed version. Every command runs this, and `importlib.metadata` is slow to import."""
    return next((folder.stem.partition("-")[2] for folder in packages.glob(f"{name}-*.dist-info")), None)
