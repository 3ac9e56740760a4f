"""Tenants' limits on requests, tokens and concurrency. Each router counts its own calls, over all models."""

from dataclasses import dataclass, field

from crossfeed.cluster.key_file import RateLimits
from crossfeed.core.errors import ErrorCode, RequestError


class RateLimitError(RequestError):
    def __init__(self, tenant: str, limit: str, value: int, retry_seconds: float) -> None:
        message = f"rate limit reached: tenant {tenant} has {limit}={value}"
        super().__init__(message, ErrorCode.RESOURCE_EXHAUSTED, retry_seconds)
        self.limit = limit


@dataclass(slots=True)
class LeakyBucket:
    """Holds a minute's allowance, and drains it in a minute. It may be overdrawn."""

    used: float = 0.0
    drained_at: float = 0.0

    def drain(self, per_minute: int, now: float) -> None:
        self.used = max(self.used - (now - self.drained_at) * per_minute / 60, 0)
        self.drained_at = now

    def seconds_until_room(self, per_minute: int, now: float) -> float:
        self.drain(per_minute, now)
        return max(self.used + 1 - per_minute, 0) * 60 / per_minute


@dataclass(slots=True)
class TenantUsage:
    requests: LeakyBucket = field(default_factory=LeakyBucket)
    tokens: LeakyBucket = field(default_factory=LeakyBucket)
    concurrency: int = 0

    def check(self, tenant: str, limits: RateLimits, now: float) -> None:
        """Raises RateLimitError if the tenant may not start a call now."""
        if limits.max_concurrency and self.concurrency >= limits.max_concurrency:
            raise RateLimitError(tenant, "max_concurrency", limits.max_concurrency, 1.0)
        if not (limit := limits.requests_per_minute):
            self.requests.used = 0  # a limit that is set later starts afresh
        elif seconds := self.requests.seconds_until_room(limit, now):
            raise RateLimitError(tenant, "requests_per_minute", limit, seconds)
        self.check_tokens(tenant, limits, now)

    def check_tokens(self, tenant: str, limits: RateLimits, now: float) -> None:
        if (limit := limits.tokens_per_minute) and (seconds := self.tokens.seconds_until_room(limit, now)):
            raise RateLimitError(tenant, "tokens_per_minute", limit, seconds)

    def add_tokens(self, count: int, limits: RateLimits, now: float) -> None:
        if limits.tokens_per_minute:
            self.tokens.drain(limits.tokens_per_minute, now)
            self.tokens.used += count
