"""How a client reaches a router: addresses, TLS and the channel's options."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from crossfeed._errors import InvalidRequestError
from crossfeed._types import DEFAULT_ADDRESS

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Notice soon that a server has come up: gRPC's own back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long a handshake may take. A frozen router's kernel still accepts.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # While a call is open, a router that answers no ping is given up.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise all clients in a process share one connection, and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. `cert` and `key` are the client's own, for mutual TLS."""

    ca: str | os.PathLike[str] | None = None
    """The CA bundle that verifies the router's certificate. By default, the public CAs."""
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the router's certificate, if it is not the address's host."""


class ChannelFactory:
    """Validates addresses and TLS settings at once, and opens blocking or asyncio channels later."""

    def __init__(self, address: str | Sequence[str] | None, tls: Tls | bool) -> None:
        if address is None:
            address = os.environ.get("CROSSFEED_ADDRESS") or DEFAULT_ADDRESS
        entries = [address] if isinstance(address, str) else address
        self.addresses = list(dict.fromkeys(part.strip() for entry in entries for part in entry.split(",")))
        if not self.addresses:
            raise InvalidRequestError("no address was given")
        for entry in self.addresses:
            if not entry or entry.startswith(("http://", "https://")):
                raise InvalidRequestError(f"an address must be HOST:PORT of the gRPC port, not {entry!r}")
        if tls and not isinstance(tls, Tls | bool):
            raise InvalidRequestError("tls must be True, False, or a crossfeed.Tls such as Tls(ca=FILE)")
        self._tls = Tls() if tls is True else tls or None
        self._credentials = _credentials(self._tls) if self._tls else None

    def open(self, address: str) -> grpc.Channel:
        if self._credentials is None:
            return grpc.insecure_channel(address, self._options(address))
        return grpc.secure_channel(address, self._credentials, self._options(address))

    def open_async(self, address: str) -> grpc.aio.Channel:
        if self._credentials is None:
            return grpc.aio.insecure_channel(address, self._options(address))
        return grpc.aio.secure_channel(address, self._credentials, self._options(address))

    def _options(self, address: str) -> list[tuple[str, int | str]]:
        options: list[tuple[str, int | str]] = [*_OPTIONS]
        options.append(("grpc.enable_http_proxy", int(not _is_loopback(address))))
        if self._tls and self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return options


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidRequestError("mutual TLS needs both the client's certificate and its key")
    return grpc.ssl_channel_credentials(_pem(tls.ca), _pem(tls.key), _pem(tls.cert))


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in content:  # gRPC would only fail to connect
        raise InvalidRequestError(f"{path} is not a PEM file")
    return content


def _is_loopback(address: str) -> bool:
    host = address.rpartition("/")[2].rsplit(":", 1)[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified
