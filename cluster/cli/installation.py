"""`crossfeed` and `crossfeed-client` hold the same SDK files, and pip lets either overwrite the other's."""

from pathlib import Path

import crossfeed
from crossfeed.core.errors import SetupError


def check_installation() -> None:
    packages = Path(crossfeed.__file__).parents[1]
    client, server = (_version(packages, name) for name in ("crossfeed_client", "crossfeed"))
    if client and server and client != server:
        raise SetupError(
            f"crossfeed {server} and crossfeed-client {client} are both installed, and share files: "
            "uninstall both, and install crossfeed again. It includes the client"
        )


def _version(packages: Path, name: str) -> str | None:
    """Every command runs this, and importing `importlib.metadata` takes longer than looking."""
    return next((folder.stem.partition("-")[2] for folder in packages.glob(f"{name}-*.dist-info")), None)
