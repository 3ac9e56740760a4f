"""How a cached prefix passes from a replica that has it to one that is about to compute it.

    borrower                                     lender
    when the request's turn comes  -- want -->   holds as many of the pages as it has
    reads them                     <-- loan --
    once the last read has ended   -- returned -->
    only now caches them           <-- kept --   lets go of the pages

Pages are named by their whole hashes, which cover the cache salt. The last exchange proves that the lender did not
reuse them, after a cancel, while they were being read. Whatever goes wrong, the borrower computes the prompt.
The router chooses the lender and relays the messages. Nothing here has a thread, a clock or a tensor.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from crossfeed.core.request import Loan
from crossfeed.core.sequence import Sequence
from crossfeed.core.tiered_cache import Fill, Lent
from crossfeed.core.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.transfer.reads import Read, ReadResult

log = logging.getLogger(__name__)


class Lender:
    def __init__(self, scheduler: TieredScheduler, origin: pb.Origin) -> None:
        self._scheduler = scheduler
        self._origin = origin
        self._wanted: dict[int, list[bytes]] = {}  # while the pages come back from host memory
        self._lent: dict[int, Lent] = {}

    def on_want(self, request_id: int, want: pb.Want) -> None:
        if request_id not in self._lent:
            self._wanted[request_id] = list(want.page_hashes)

    def advance(self) -> None:
        """Before a plan, which could evict what has just come back."""
        for request_id, hashes in list(self._wanted.items()):
            if (lent := self._scheduler.lend(hashes)) is not None:
                del self._wanted[request_id]
                self._lent[request_id] = lent
                loan = pb.Offer(origin=self._origin, pages=lent.pages, ring=lent.ring or 0)
                self._scheduler.events.append(_message(request_id, pb.Handoff(loan=loan)))

    def confirm_return(self, request_id: int) -> Loan:
        """Safe on any thread, so that the borrower need not wait for the lender's step to end."""
        return _message(request_id, pb.Handoff(kept=request_id in self._lent))

    def forget(self, request_id: int) -> None:
        self._wanted.pop(request_id, None)
        if (lent := self._lent.pop(request_id, None)) is not None:
            self._scheduler.cache.take_back(lent)


@dataclass(eq=False)
class _Debt:
    sequence: Sequence
    fill: Fill
    deadline: float | None = None  # None after progress, until `expire` sets the next
    peer: str = ""  # once it has lent
    pages: int = 0
    reads: int = 0  # in flight


class Borrower:
    """`read` starts a read, whose `on_end` must be called later, on the same thread."""

    def __init__(
        self,
        scheduler: TieredScheduler,
        transfer_format: Mapping[str, str],
        read: Callable[[Read], None],
        timeout: float = 10.0,
        pages_per_read: int = 1024,
    ) -> None:
        self._scheduler = scheduler
        self._format = dict(transfer_format)
        self._read = read
        self._timeout = timeout
        self._pages_per_read = pages_per_read
        self._debts: dict[int, _Debt] = {}
        self._given_up: set[_Debt] = set()  # whose reads may still write to their pages
        self.total_bytes = self.total_tokens = 0

    def advance(self, now: float) -> None:
        """After a plan."""
        while self._scheduler.borrowings:
            sequence, fill = self._scheduler.borrowings.pop()
            self._debts[sequence.request.id] = _Debt(sequence, fill, now + self._timeout)
            self._send(sequence.request.id, pb.Handoff(want=pb.Want(page_hashes=fill.hashes[fill.start :])))

    def on_loan(self, request_id: int, loan: pb.Offer) -> None:
        if (debt := self._debts.get(request_id)) is None or debt.peer:
            return
        if not loan.pages:
            return self._give_up(request_id)
        if dict(loan.origin.format) != self._format:
            return self._give_up(request_id, "the peer's state has another format")
        debt.peer, debt.pages, debt.deadline = loan.origin.ranks[0].agent, len(loan.pages), None
        if any(
            other.peer == debt.peer for other in self._given_up
        ):  # or their pages could come to fill the pool
            return self._give_up(request_id, "an earlier read from the peer has yet to end")
        fill, on_end = debt.fill, partial(self._on_read_end, debt)
        targets = fill.pages[fill.start : fill.start + debt.pages]
        runs = [slice(at, at + self._pages_per_read) for at in range(0, debt.pages, self._pages_per_read)]
        reads = [Read(loan.origin, loan.pages[run], targets[run], None, on_end) for run in runs]
        if fill.ring is not None:
            reads[-1] = reads[-1]._replace(rings=(loan.ring, fill.ring))
        debt.reads = len(reads)
        for read in reads:
            self._read(read)

    def on_confirmation(self, request_id: int, kept: bool) -> None:
        if (debt := self._debts.get(request_id)) is None or not debt.peer or debt.reads:
            return
        if not kept:
            return self._give_up(request_id, "the peer let go of the pages before they were read")
        del self._debts[request_id]
        self.total_tokens += debt.pages * self._scheduler.limits.page_size
        self._scheduler.cache.end_fill(debt.fill, debt.fill.start + debt.pages)
        self._scheduler.retry(debt.sequence)

    def deadline(self) -> float | None:
        """When `expire` is next due."""
        return min(
            (debt.deadline for debt in self._debts.values() if debt.deadline is not None), default=None
        )

    def expire(self, now: float) -> None:
        for request_id, debt in list(self._debts.items()):
            if debt.deadline is None:
                debt.deadline = now + self._timeout
            elif now >= debt.deadline:
                self._give_up(request_id, f"no progress for {self._timeout:g} s")

    def forget(self, request_id: int) -> None:
        if (debt := self._debts.pop(request_id, None)) is None:
            return
        if debt.reads:
            self._given_up.add(debt)
        else:
            self._scheduler.cache.end_fill(debt.fill, 0)

    def _on_read_end(self, debt: _Debt, result: ReadResult) -> None:
        request_id = debt.sequence.request.id
        self.total_bytes += result.byte_count
        debt.reads, debt.deadline = debt.reads - 1, None
        if debt in self._given_up:
            if not debt.reads:
                self._given_up.remove(debt)
                self._scheduler.cache.end_fill(debt.fill, 0)
        elif result.error:
            self._give_up(request_id, result.error)
        elif not debt.reads:
            self._send(request_id, pb.Handoff(returned=True))

    def _give_up(self, request_id: int, trouble: str = "") -> None:
        if trouble:
            log.warning("a prefix is computed, since pulling it from a peer failed: %s", trouble)
        sequence = self._debts[request_id].sequence
        self.forget(request_id)
        self._scheduler.retry(sequence)
        self._send(request_id, pb.Handoff(returned=True))

    def _send(self, request_id: int, message: pb.Handoff) -> None:
        self._scheduler.events.append(_message(request_id, message))


def _message(request_id: int, message: pb.Handoff) -> Loan:
    return Loan(request_id, message.SerializeToString())


class Loans:
    """Both sides, as an engine drives them. `read` is as for Borrower."""

    def __init__(
        self,
        scheduler: TieredScheduler,
        origin: pb.Origin,
        read: Callable[[Read], None],
        timeout: float = 10.0,
        pages_per_read: int = 1024,
    ) -> None:
        self._lender = Lender(scheduler, origin)
        self._borrower = Borrower(scheduler, origin.format, read, timeout, pages_per_read)
        self.after_plan, self.deadline = self._borrower.advance, self._borrower.deadline

    @property
    def total_bytes(self) -> int:
        return self._borrower.total_bytes

    @property
    def total_tokens(self) -> int:
        return self._borrower.total_tokens

    def before_plan(self, now: float) -> None:
        self._lender.advance()
        self._borrower.expire(now)

    def hear(
        self, request_id: int, message: pb.Handoff, defer: Callable[[Callable[[], None]], None]
    ) -> Loan | None:
        """Safe on any thread, if `defer` runs a function on the scheduler's. It may return a reply."""
        match message.WhichOneof("kind"):
            case "want":
                defer(partial(self._lender.on_want, request_id, message.want))
            case "loan":
                defer(partial(self._borrower.on_loan, request_id, message.loan))
            case "returned":
                reply = self._lender.confirm_return(request_id)
                defer(partial(self._lender.forget, request_id))
                return reply
            case "kept":
                defer(partial(self._borrower.on_confirmation, request_id, message.kept))
        return None

    def forget(self, request_id: int) -> None:
        self._lender.forget(request_id)
        self._borrower.forget(request_id)
