"""The memory budgets that all of a router's calls share, which docs/security.md states."""

from dataclasses import dataclass

from crossfeed.core.errors import ErrorCode, RequestError

_MIB = 2**20
SMALL_BYTES = _MIB
BYTES_PER_VALUE = 32  # what a parsed number or container adds to the size of its text
TRANSFER_SECONDS = 60.0  # for a request to arrive, or a large answer to leave, since both hold budget


@dataclass
class ByteBudget:
    """Large reservations leave a third of the limit to small ones, so that they cannot lock out ordinary calls."""

    what: str
    limit: int
    used: int = 0


@dataclass(slots=True)
class Reservation:
    """One call's part of a budget. Use it on the event loop only."""

    budget: ByteBudget
    size: int = 0

    def resize(self, size: int) -> None:
        """Raises RequestError if it would grow beyond the budget."""
        budget = self.budget
        used = budget.used + size - self.size
        if size > self.size and used > (budget.limit if size <= SMALL_BYTES else budget.limit * 2 // 3):
            raise RequestError(
                f"this router's budget of {budget.limit // _MIB} MiB for {budget.what} is in use",
                ErrorCode.RESOURCE_EXHAUSTED,
            )
        budget.used, self.size = used, size


REQUESTS = ByteBudget("requests in flight", 192 * _MIB)
ANSWERS = ByteBudget("answers in flight", 48 * _MIB)
