"""Keeps web pages from using a router through their visitors' browsers, unless `--allow-origin` names them."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from crossfeed.cluster.router.api.settings import ApiServerSettings, parse_origin
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.channels import is_loopback

_EXPOSED = "x-request-id, request-id, retry-after, retry-after-ms"


class OriginPolicy:
    def __init__(self, settings: ApiServerSettings) -> None:
        self._origins = set(map(parse_origin, settings.allow_origin))
        self._hosts = {urlsplit(origin).hostname for origin in self._origins}
        # A page can point its own name at loopback (DNS rebinding), but it has no key.
        self._checks_host = is_loopback(settings.host) and not settings.api_key_file

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError for a foreign Origin or Host, in HTTP headers or gRPC metadata."""
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if self._checks_host and host and not self._is_own_host(host):
            message = f"the Host {host[:80]!r} is not this router's; a proxy's URL needs --allow-origin"
            raise RequestError(message, ErrorCode.PERMISSION_DENIED, param="Host")
        # A proxy may rewrite Host, but the browser knows that the status page is calling its own server.
        is_own = origin.partition("://")[2] == host != "" or headers.get("sec-fetch-site") == "same-origin"
        if origin and not (is_own or self._allows(origin)):
            message = f"pages at {origin[:80]!r} may not call this router without --allow-origin"
            raise RequestError(message, ErrorCode.PERMISSION_DENIED, param="Origin")

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The CORS headers of a response to a request that has these headers."""
        origin = headers.get("origin", "")
        if not (origin and self._allows(origin.lower())):
            return {"Vary": "Origin"} if self._origins else {}
        cors = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
        if "access-control-request-method" not in headers:
            return cors | {"Access-Control-Expose-Headers": _EXPOSED}
        return cors | {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
            "Access-Control-Max-Age": "600",
        }

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins

    def _is_own_host(self, host: str) -> bool:
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name in self._hosts or "*" in self._origins or name.rpartition(".")[2] == "localhost":
                return True
            address = ipaddress.ip_address(name)
            return address.is_loopback or address.is_unspecified
        return False
