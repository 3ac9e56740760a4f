"""Reads a key file: its keys, and the tenants that they belong to. No error quotes the file, which holds secrets."""

import re
from pathlib import Path
from typing import NamedTuple

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text
from crossfeed.core.protocol.tenant import Tenant

_KEY = re.compile(r"[!-~]+")  # what a header can carry
_NAME = re.compile(r"(?!key-|cert-)[a-z0-9][a-z0-9._-]{0,62}")  # the router names the other tenants so
_COUNT = r"[1-9][0-9]{0,14}", "a whole number above 0, in digits alone"
_SETTINGS = {
    "weight": (r"(?=.*[1-9])[0-9]{1,6}(\.[0-9]{1,2})?", "a number above 0, with at most two decimals"),
    "max_priority": (r"-?[0-9]{1,9}", "a whole number of at most nine digits"),
    "requests_per_minute": _COUNT,
    "tokens_per_minute": _COUNT,
    "max_concurrency": _COUNT,
}


class RateLimits(NamedTuple):
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrency: int | None = None


class TenantConfig(NamedTuple):
    tenant: Tenant
    limits: RateLimits = RateLimits()


def read_keys(path: Path) -> dict[str, TenantConfig | None]:
    """Gives each key's tenant, or None for a key that is a tenant of its own. Raises SetupError."""
    keys: dict[str, tuple[str | None, int]] = {}  # the tenant's name, and the line
    tenants: dict[str, TenantConfig] = {}
    for number, line in enumerate(read_text(path, "replace").splitlines(), 1):
        first, words = split_line(line)
        try:
            if is_tenant_line(first, words):
                if words[0] in tenants:
                    raise ValueError("declares a tenant again")
                tenants[words[0]] = _tenant(*words)
            elif first:
                name = _tenant_of_key(first, words)
                if keys.setdefault(first, (name, number))[0] != name:
                    raise ValueError(f"gives another tenant to the key of line {keys[first][1]}")
        except ValueError as error:
            raise SetupError(f"line {number} of {path} {error}") from None
    if not keys:
        raise SetupError(f"{path} has no key")
    for key, (name, number) in keys.items():
        if name is not None and name not in tenants:
            raise SetupError(f"line {number} of {path} names a tenant that no line `tenant NAME` declares")
        if key.lower() in tenants:
            raise SetupError(f"the key on line {number} of {path} is a tenant's name, which metrics show")
    return {key: None if name is None else tenants[name] for key, (name, _) in keys.items()}


def split_line(line: str) -> tuple[str, list[str]]:
    """A line's first word, and its other words in lower case, without any comment."""
    first, *rest = re.split(r"(?:^|\s)#", line)[0].split(maxsplit=1) or [""]
    return first, re.sub(r"\s*=\s*", "=", "".join(rest)).lower().split()


def is_tenant_line(first: str, words: list[str]) -> bool:
    return first.lower() == "tenant" and bool(words)


def _tenant_of_key(key: str, words: list[str]) -> str | None:
    if not _KEY.fullmatch(key) or len(words) > 1 or (words and not words[0].startswith("tenant=")):
        raise ValueError("has a space, or is not ASCII. Only tenant=NAME may follow a key")
    return words[0].removeprefix("tenant=") if words else None


def _tenant(name: str, *settings: str) -> TenantConfig:
    if not _NAME.fullmatch(name):
        raise ValueError(
            "needs a tenant's name: up to 63 letters, digits and ._-, and not starting with key- or cert-"
        )
    given: dict[str, str] = {}
    for setting in settings:
        field, _, value = setting.partition("=")
        if field not in _SETTINGS:
            raise ValueError(f"has an unknown setting; use SETTING=VALUE, with {', '.join(_SETTINGS)}")
        if field in given:
            raise ValueError(f"sets {field} twice")
        pattern, expected = _SETTINGS[field]
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must set {field} to {expected}")
        given[field] = value
    tenant = Tenant(name, float(given.pop("weight", 1)), int(given.pop("max_priority", 0)))
    return TenantConfig(tenant, RateLimits(**{field: int(value) for field, value in given.items()}))
