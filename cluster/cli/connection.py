"""The options that every command which calls a cluster takes."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import crossfeed
from crossfeed._types import DEFAULT_ADDRESS
from crossfeed.cluster.key_file import is_tenant_line, split_line
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

if TYPE_CHECKING:
    import ssl

_option = functools.partial(Option, rich_help_panel="Connection")
_file = functools.partial(_option, metavar="FILE")


@dataclasses.dataclass(frozen=True)
class Connection:
    address: Annotated[
        list[str] | None,
        _option(
            metavar="HOST:PORT",
            help="A router's gRPC address. Repeatable.",
            show_default=f"$CROSSFEED_ADDRESS, or {DEFAULT_ADDRESS}",
        ),
    ] = None
    api_key_file: Annotated[
        Path | None, _file(help="Holds an API key.", show_default="$CROSSFEED_API_KEY")
    ] = None
    admin_key_file: Annotated[
        Path | None, _file(help="Holds the admin key.", show_default="$CROSSFEED_ADMIN_KEY")
    ] = None
    tls: Annotated[bool, _option("--tls", help="Use TLS. Each --tls-* option implies it.")] = False
    tls_ca: Annotated[Path | None, _file(help="The CA that verifies the router's certificate.")] = None
    tls_cert: Annotated[Path | None, _file(help="This client's certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, _file(help="That certificate's key.")] = None
    tls_server_name: Annotated[
        str | None, _option(metavar="NAME", help="The name in the router's certificate.")
    ] = None

    def client(self, model: str = "") -> "crossfeed.Client":
        """A client with few retries, so that an absent cluster is reported within a second."""
        return crossfeed.Client(**self._settings(), retries=2, model=model)

    def async_client(self, **settings: Any) -> "crossfeed.AsyncClient":
        return crossfeed.AsyncClient(**self._settings() | settings)

    def api_key(self) -> str | None:
        return read_key(self.api_key_file) or os.environ.get("CROSSFEED_API_KEY", "").strip() or None

    def https_context(self, url: str) -> "ssl.SSLContext | None":
        """The TLS options, for an HTTP client."""
        import ssl

        if not self._tls():
            return None
        if not url.startswith("https://"):
            raise SetupError(f"the TLS options need a URL that starts with https://, not {url}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise SetupError("mutual TLS needs both the client's certificate and its key")
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert is not None:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise SetupError(f"cannot load the TLS files: {error}") from None
        return context

    def _tls(self) -> "crossfeed.Tls | bool":
        tls = crossfeed.Tls(
            ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key, server_name=self.tls_server_name
        )
        return tls if tls != crossfeed.Tls() else self.tls

    def _settings(self) -> dict[str, Any]:
        return {
            "address": self.address or None,
            "api_key": self.api_key(),
            "admin_key": read_key(self.admin_key_file),
            "tls": self._tls(),
        }


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Connection` in place of the command's `connection` parameter."""
    fields = inspect.signature(Connection).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "connection"]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *fields.values())]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        connection = Connection(**{name: arguments.pop(name) for name in fields})
        command(connection=connection, **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def read_key(file: Path | None) -> str | None:
    """The file's first key, so that a router's key file will do. Later lines may hold anything."""
    if file is None:
        return None
    for line in read_text(file, "replace").splitlines():
        first, words = split_line(line)
        if first and not is_tenant_line(first, words):
            return " ".join([first, *(word for word in words if not word.startswith("tenant="))])
    raise SetupError(f"{file} has no key")
