"""The real engine core, on a fake model and a fake transport whose "KV" is the tokens themselves.

Each token is a hash of what the pages hold, so a page that was stale, reused or never read changes the output.
"""

import time
import zlib
from array import array

from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.protocol.events import Logprobs
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.native.engine_core import EngineCore, Executor
from crossfeed.workers.transfer.guards import GuardTable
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


class ToyExecutor(Executor):
    """Computes a step as late as a device may: when the engine waits for it."""

    prefill_tokens_per_second = 0

    def __init__(self, memory, model, rule):
        self.memory, self.model, self.rule = memory, model, rule

    def forward(self, batch, steps_in_flight):
        return (batch, [list(work.sequence.pages) for work in batch.work]) if batch.tokens else None

    def wait(self, step):
        batch, page_tables = step
        tokens = list(map(self.compute, batch.work, page_tables))
        logprobs = {
            index: Logprobs(-token, [])
            for index, (token, work) in enumerate(zip(tokens, batch.work, strict=True))
            if work.sequence.request.sampling.logprobs is not None
        }
        return tokens, logprobs, [Logprobs(-at, []).pack() for work in batch.scored for at in work.predicted]

    def compute(self, work, pages):
        end = work.position + work.length
        # A cancelled sequence lacks the token of the step before, but its page is still written.
        tokens = work.sequence.tokens[work.position : end] or [-3]
        if POISON in tokens:
            raise Crash
        for position, token in enumerate(tokens, work.position):
            page, offset = divmod(position, PAGE_SIZE)
            self.memory[pages[page]][offset] = token
        return self.rule([token for page in pages for token in self.memory[page]][:end], self.model)


class ToyTransport:
    """Reads and copies stay in flight until a test ends them."""

    pages_per_read = 3

    def __init__(self, memory, origin):
        self.memory, self.host_memory, self.origin = memory, {}, origin
        self.guards = GuardTable()
        self.reads, self.guard_reads, self.copies = [], [], []

    def read(self, read):
        self.reads.append(read)

    def read_guard(self, read):
        self.guard_reads.append(read)

    def copy(self, copy, on_end):
        self.copies.append(copy._replace(on_end=on_end))

    def end_read(self, read, source):
        """Copies at the last moment, and gets rubbish from a page that was freed. Without a source engine it fails."""
        self.reads.remove(read)
        for from_page, to_page in zip(read.source_pages, read.target_pages, strict=True):
            held = source and from_page in source.scheduler.pool._holders
            self.memory[to_page] = list(source.transport.memory[from_page]) if held else [-2] * PAGE_SIZE
        byte_count = len(read.target_pages) * PAGE_SIZE
        read.on_end(ReadResult(byte_count, 0.001) if source else ReadResult(0, 0.0, "disconnected"))

    def end_guard_read(self, read, source):
        self.guard_reads.remove(read)
        word = source.transport.guards.words[read.word_index] if source else 0
        read.end(word, None if source else "disconnected")

    def end_copy(self, copy):
        self.copies.remove(copy)
        for page, slot in copy.pages:
            if copy.to_host:
                self.host_memory[slot] = list(self.memory[page])
            else:
                self.memory[page] = list(self.host_memory[slot])
        copy.on_end(ReadResult(0, 0.0))


class ToyEngine(EngineCore):
    def __init__(
        self,
        name,
        model="m",
        form="",
        pages=64,
        max_running=4,
        step_tokens=8,
        rule=next_token,
        host_pages=0,
        overlap=False,
        clock=time.monotonic,
    ):
        self.name, self.dead = name, False
        limits = SchedulerLimits(PAGE_SIZE, pages * PAGE_SIZE, max_running, step_tokens)
        self.scheduler = TieredScheduler(limits, pages, HostSize(host_pages))
        memory = [[-1] * PAGE_SIZE for _ in range(pages)]
        source = pb.Source(agent=name)
        origin = pb.Origin(ranks=[source], guards=source, format={"model": model, "form": form})
        self.transport, executor = ToyTransport(memory, origin), ToyExecutor(memory, model, rule)
        super().__init__(
            self.scheduler, executor, self.transport, clock, transfer_timeout=10, overlap=overlap
        )
