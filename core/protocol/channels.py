"""Addresses, gRPC options and the cluster token, for the connections inside a cluster."""

import hmac
import ipaddress
import os
from collections.abc import Iterable

from crossfeed.core.errors import SetupError

LOOPBACK = "127.0.0.1"

# A prompt of a million tokens is 4 MB, and one message may carry many.
INTERNAL_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


_MIN_TOKEN_LENGTH = 16
TOKEN_VARIABLE = "CROSSFEED_CLUSTER_TOKEN"
_HEADER = "crossfeed-cluster-token"


def cluster_token() -> str:
    """The secret that a cluster's processes share. `serve` generates it for the processes that it starts."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def require_token() -> None:
    """Refuses a missing or short token, in a process that is started apart from the rest of its cluster."""
    if len(cluster_token()) < _MIN_TOKEN_LENGTH:
        raise SetupError(
            f"set {TOKEN_VARIABLE} to a secret of at least {_MIN_TOKEN_LENGTH} characters, "
            "the same for every process of the cluster"
        )


def token_metadata() -> tuple[tuple[str, str], ...]:
    return ((_HEADER, cluster_token()),)


def has_cluster_token(metadata: Iterable[tuple[str, str | bytes]] | None) -> bool:
    """Whether a call carries this cluster's token. A process that has no token admits nobody."""
    expected = cluster_token().encode()
    given = next((value for key, value in metadata or () if key == _HEADER), "")
    return bool(expected) and hmac.compare_digest(str(given).encode(), expected)
