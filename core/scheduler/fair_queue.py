"""Weighted fair queuing among tenants, by tokens. A router's queue and a replica's both use it.

Each tenant has a virtual token counter: the tokens computed for it, over its weight. The lowest counter goes first.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from crossfeed.core.protocol.tenant import Tenant

_SORT_KEY = attrgetter("sort_key")


@dataclass(slots=True, eq=False)
class TenantAccount:
    """A tenant's state in one queue. It lasts while the tenant has a request there, waiting or running."""

    weight: float = 1.0
    virtual_tokens: float = 0.0
    requests: int = 0
    waiting: list[Any] = field(default_factory=list, repr=False)  # by `sort_key`

    def charge(self, tokens: int) -> None:
        self.virtual_tokens += tokens / self.weight


class Queued(Protocol):
    account: TenantAccount
    level: int  # `Tenant.level` of its priority
    sort_key: tuple[int, int]  # its priority negated, and its arrival: the order within its tenant


Item = TypeVar("Item", bound=Queued)


def precedence(item: Queued) -> tuple[int, float, int]:
    """The lowest is served first. Among equals, the earlier arrival is."""
    return -item.level, item.account.virtual_tokens, item.sort_key[0]


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self.accounts: dict[str, TenantAccount] = {}
        self.backlogged: dict[TenantAccount, None] = {}  # the accounts with waiting requests
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Item]:
        return (item for account in self.backlogged for item in account.waiting)

    def open(self, tenant: Tenant) -> TenantAccount:
        """Gives a new request its account. Call `close` when the request ends."""
        account = self.accounts.setdefault(tenant.name, TenantAccount())
        account.weight = tenant.weight
        account.requests += 1
        return account

    def close(self, tenant: Tenant) -> None:
        account = self.accounts[tenant.name]
        account.requests -= 1
        if not account.requests:
            del self.accounts[tenant.name]

    def add(self, item: Item) -> None:
        account = item.account
        if not account.waiting:
            # Being idle earns no credit, and using capacity that nobody waited for costs nothing.
            if self.backlogged:
                floor = min(other.virtual_tokens for other in self.backlogged)
            else:
                floor = max(other.virtual_tokens for other in self.accounts.values())
            account.virtual_tokens = max(account.virtual_tokens, floor)
            self.backlogged[account] = None
        insort(account.waiting, item, key=_SORT_KEY)
        self._size += 1

    def remove(self, item: Item) -> None:
        waiting = item.account.waiting
        del waiting[bisect_left(waiting, item.sort_key, key=_SORT_KEY)]
        if not waiting:
            del self.backlogged[item.account]
        self._size -= 1

    def heads(self) -> list[Item]:
        """Each tenant's next request, in order."""
        return sorted((account.waiting[0] for account in self.backlogged), key=_order)

    def in_order(self, blocked: Container[TenantAccount] = ()) -> Iterator[Item]:
        """Yields the requests in order. The caller may remove and charge each, or add its account to `blocked`."""
        heap = [(_order(account.waiting[0]), 0, account) for account in self.backlogged]
        heapify(heap)
        while heap:
            _, index, account = heappop(heap)
            waiting = account.waiting
            item = waiting[index]
            yield item
            index += index < len(waiting) and waiting[index] is item
            if index < len(waiting) and account not in blocked:
                heappush(heap, (_order(waiting[index]), index, account))


def _order(item: Queued) -> tuple[int, float, tuple[int, int]]:
    return -item.level, item.account.virtual_tokens, item.sort_key
