"""A tenant, as routers and replicas schedule it."""

from typing import NamedTuple


class Tenant(NamedTuple):
    name: str = ""  # empty if the router has no keys, so that all requests are one tenant's
    weight: float = 1.0
    max_priority: int = 0

    def level(self, priority: int) -> int:
        """A request's priority against other tenants' requests. The rest of its priority orders the tenant's own."""
        return min(max(priority, 0), self.max_priority)


DEFAULT_TENANT = Tenant()
