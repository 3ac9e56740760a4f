"""What both servers need in order to listen: a free port, and a TLS certificate."""

import errno
import os
import socket
import ssl
from typing import NamedTuple

import grpc

from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.core.errors import SetupError


class ServerTls(NamedTuple):
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_tls(settings: ApiServerSettings) -> ServerTls | None:
    """Raises SetupError."""
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if cert is None or key is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")  # without one, it would ask on the terminal
    except OSError as error:
        raise SetupError(
            f"--tls-cert {cert} and --tls-key {key} must be a PEM certificate and its unencrypted key: {error.strerror}"
        ) from None
    if client_ca:
        try:
            context.load_verify_locations(client_ca)
        except OSError as error:
            raise SetupError(
                f"--tls-client-ca {client_ca} must hold PEM certificates: {error.strerror}"
            ) from None
        # Probes have no certificate. The routes that need one ask for it themselves.
        context.verify_mode = ssl.CERT_OPTIONAL
    credentials = grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=bool(client_ca),
    )
    return ServerTls(context, credentials)


def check_port(host: str, port: int, flag: str) -> None:
    """Raises SetupError with the cause, which gRPC would only write to its own log."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, flag, error) from None


def cannot_listen(host: str, port: int, flag: str, error: Exception) -> SetupError:
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.EADDRINUSE:
        return SetupError(f"port {port} on {host} is already in use; choose another with {flag}")
    cause = os.strerror(code) if code and code > 0 else error
    return SetupError(f"cannot listen on {host}, port {port}: {cause}; check --host and {flag}")
