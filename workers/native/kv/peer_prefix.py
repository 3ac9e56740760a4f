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

from crossfeed.core.kv_cache.tiered_cache import Fill, Lent
from crossfeed.core.protocol.request import Loan
from crossfeed.core.scheduler.sequence import Sequence
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.native.kv.pulls import Pull, Pulls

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


@dataclass
class _Debt:
    sequence: Sequence
    fill: Fill
    pull: Pull
    loan: pb.Offer | None = None
    read: bool = False  # or being read
    returned: bool = False


class Borrower:
    def __init__(self, scheduler: TieredScheduler, transfer_format: Mapping[str, str], pulls: Pulls) -> None:
        self._scheduler = scheduler
        self._format = dict(transfer_format)
        self._pulls = pulls
        self._debts: dict[int, _Debt] = {}
        self.total_tokens = 0

    def advance(self, now: float) -> None:
        """After a plan."""
        while self._scheduler.borrowings:
            sequence, fill = self._scheduler.borrowings.pop()
            request_id = sequence.request.id
            debt = self._debts[request_id] = _Debt(sequence, fill, Pull(partial(self._give_up, request_id)))
            self._pulls.wait(debt.pull, now)
            self._send(request_id, pb.Handoff(want=pb.Want(page_hashes=fill.hashes[fill.start :])))
        for request_id, debt in self._debts.items():
            if debt.loan is None or debt.pull.reads or debt.returned:
                continue
            if debt.read:
                debt.returned = True
                self._pulls.wait(debt.pull, now)
                self._send(request_id, pb.Handoff(returned=True))
            else:
                debt.read, fill, sources = True, debt.fill, debt.loan.pages
                rings = None if fill.ring is None else (debt.loan.ring, fill.ring)
                self._pulls.read(debt.pull, sources, fill.pages[fill.start :][: len(sources)], rings, now)

    def on_loan(self, request_id: int, loan: pb.Offer) -> None:
        if (debt := self._debts.get(request_id)) is None or debt.loan is not None:
            return
        debt.loan, debt.pull.origin = loan, loan.origin
        if not loan.pages:
            self._give_up(request_id)
        elif dict(loan.origin.format) != self._format:
            self._give_up(request_id, "the peer's state has another format")
        elif self._pulls.is_stalled(debt.pull):
            self._give_up(request_id, "an earlier read from the peer is still stalled")

    def on_confirmation(self, request_id: int, kept: bool) -> None:
        if (debt := self._debts.get(request_id)) is None or debt.loan is None or not debt.returned:
            return
        if not kept:
            return self._give_up(request_id, "the peer let go of the pages before they were read")
        self.total_tokens += len(debt.loan.pages) * self._scheduler.limits.page_size
        self.forget(request_id, filled=debt.fill.start + len(debt.loan.pages))
        self._scheduler.retry(debt.sequence)

    def forget(self, request_id: int, filled: int = 0) -> None:
        """The pages before `filled` join the cache."""
        if (debt := self._debts.pop(request_id, None)) is not None:
            end_fill = partial(self._scheduler.cache.end_fill, debt.fill, filled)
            self._pulls.drop(debt.pull, len(debt.fill.pages), end_fill)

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
    """Both sides, as an engine drives them."""

    def __init__(self, scheduler: TieredScheduler, origin: pb.Origin, pulls: Pulls) -> None:
        self._lender = Lender(scheduler, origin)
        self._borrower = Borrower(scheduler, origin.format, pulls)
        self.before_plan, self.after_plan = self._lender.advance, self._borrower.advance

    @property
    def total_tokens(self) -> int:
        return self._borrower.total_tokens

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
