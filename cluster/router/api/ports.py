"""Says why a port cannot be had."""

import errno
import os
import socket

from crossfeed.core.errors import SetupError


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
