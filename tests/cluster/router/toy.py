"""An engine with the real scheduler and handoff, whose "KV" is the tokens themselves.

Each token is a hash of what the pages hold, so a page that was stale, reused or never read changes the answer.
"""

import zlib
from array import array

from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.protocol.request import DisaggMode, Logprobs
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.native.kv.handoff import KVReceiver, KVSender
from crossfeed.workers.native.kv.peer_prefix import Loans
from crossfeed.workers.native.kv.pulls import Pulls
from crossfeed.workers.transfer.reads import ReadResult

PAGE_SIZE = 4
VOCABULARY = 50
POISON = 999  # kills whoever computes it


class Crash(Exception):
    pass


def next_token(tokens, model="m"):
    return zlib.crc32(model.encode() + array("i", tokens).tobytes()) % VOCABULARY


def undisturbed(prompt, sampling, model="m", rule=next_token):
    answer = []
    while len(answer) < sampling.max_tokens and not sampling.stop_token_ids.intersection(answer[-1:]):
        answer.append(rule(prompt + answer, model))
    return answer


class ToyEngine:
    def __init__(
        self, name, model="m", form="", pages=64, max_running=4, step_tokens=8, rule=next_token, host_pages=0
    ):
        self.name, self.model, self.rule = name, model, rule
        limits = SchedulerLimits(PAGE_SIZE, pages * PAGE_SIZE, max_running, step_tokens)
        self.scheduler = TieredScheduler(limits, pages, HostSize(host_pages))
        self.memory = [[-1] * PAGE_SIZE for _ in range(pages)]
        self.host_memory = {}
        self.reads, self.copies = [], []  # in flight
        self.dead = False
        form = {"model": model, "form": form}
        origin = pb.Origin(ranks=[pb.Source(agent=name)], format=form)
        self._exports = KVSender(self.scheduler, origin)
        self._pulls = Pulls(self.scheduler, self.reads.append, pages_per_read=3)
        self.loans = Loans(self.scheduler, origin, self._pulls)
        self._imports = KVReceiver(self.scheduler, form, self._pulls)

    def submit(self, request):
        sequence = self.scheduler.add(request)
        if request.disagg_mode is DisaggMode.PREFILL:
            self._exports.add(sequence)
        elif request.disagg_mode is DisaggMode.DECODE:
            self._imports.add(sequence)

    def cancel(self, request_id):
        self._exports.forget(request_id)
        self._imports.forget(request_id)
        self.loans.forget(request_id)
        self.scheduler.close(request_id)

    def deliver(self, request_id, message):
        handoff = pb.Handoff.FromString(message)
        match handoff.WhichOneof("kind"):
            case "offer":
                self._imports.on_offer(request_id, handoff.offer)
            case "release":
                self.scheduler.events.append(self._exports.confirm_release(request_id))
                self.cancel(request_id)
            case "held":
                self._imports.on_confirmation(request_id, handoff.held)
            case _:
                if reply := self.loans.hear(request_id, handoff, lambda function: function()):
                    self.scheduler.events.append(reply)

    def step(self, now):
        """Whether it computed anything."""
        self._pulls.expire(now)
        self.loans.before_plan()
        plan = self.scheduler.plan()
        self._imports.advance(now)
        self.loans.after_plan(now)
        self.copies += self.scheduler.take_copies()
        tokens = [self._compute(work) for work in plan.work]
        logprobs = {
            index: Logprobs(-token, [])
            for index, (token, work) in enumerate(zip(tokens, plan.work, strict=True))
            if work.sequence.request.sampling.logprobs is not None
        }
        scores = [Logprobs(-at, []) for work in plan.scored for at in work.predicted]
        self.scheduler.commit(plan, tokens, logprobs, scores)
        for work in plan.work:
            if work.sequence.request.disagg_mode is DisaggMode.PREFILL:
                self._exports.offer_computed_pages(work.sequence)
        return bool(tokens)

    def end_read(self, read, source):
        """Copies at the last moment, and gets rubbish from a page that was released. Without a source it fails."""
        self.reads.remove(read)
        for from_page, to_page in zip(read.source_pages, read.target_pages, strict=True):
            held = source and from_page in source.scheduler.pool._holders
            self.memory[to_page] = list(source.memory[from_page]) if held else [-2] * PAGE_SIZE
        byte_count = len(read.target_pages) * PAGE_SIZE
        read.on_end(ReadResult(byte_count, 0.001) if source else ReadResult(0, 0.0, "disconnected"))

    def end_copy(self, copy):
        self.copies.remove(copy)
        for page, slot in copy.pages:
            if copy.to_host:
                self.host_memory[slot] = list(self.memory[page])
            else:
                self.memory[page] = list(self.host_memory[slot])
        copy.on_end()

    def _compute(self, work):
        sequence, end = work.sequence, work.position + work.length
        if POISON in sequence.tokens[work.position : end]:
            raise Crash
        for position in range(work.position, end):
            page, offset = divmod(position, PAGE_SIZE)
            self.memory[sequence.pages[page]][offset] = sequence.tokens[position]
        held = [token for page in sequence.pages for token in self.memory[page]]
        return self.rule(held[:end], self.model)
