"""A replica without a model: the real scheduler, a handoff that takes time, and updates for the router."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.cluster.simulator.hardware import StepWork
from crossfeed.cluster.simulator.scheduler import TOKEN, SkippingScheduler
from crossfeed.core.kv_cache.cpu_offload import Copy
from crossfeed.core.protocol.events import (
    CacheTier,
    Event,
    Finished,
    KVEvents,
    KVTransferMessage,
    ReplicaUpdate,
    TokenOutput,
    Transferred,
)
from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost
from crossfeed.core.protocol.request import Cancel, Command, DisaggMode, EngineRequest
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence, SequenceStatus

_MAX_STEADY_STEPS = 256  # bounds the age of the load that routers and the autoscaler see


class SimulatedLink(NamedTuple):
    bytes_per_token: float
    bytes_per_second: float


@dataclass(slots=True)
class _Pull:
    sequence: Sequence
    offered: int = 0  # tokens
    read: int = 0
    ready_at: float = math.inf


class SimulatedReplica:
    def __init__(
        self, name: str, scheduler: SkippingScheduler, link: SimulatedLink, page_seconds: float
    ) -> None:
        """`page_seconds` is the time to copy a page to or from host memory."""
        self.name = name
        self.scheduler = scheduler
        self.inbox: deque[tuple[float, Command]] = deque()  # with their times of arrival
        self.step_costs: list[StepCost] = []
        self.draining = False
        self.work: StepWork | None = None  # of the first step that was planned
        self.steps_left = math.inf  # until it must plan again. The step loop counts them down
        self.wakes_at = math.inf  # when a transfer ends
        self._steps_planned = 0
        self._batch: ScheduledBatch | None = None  # unless the planned steps only decode
        self._link = link
        self._link_free_at = 0.0
        self._page_seconds = page_seconds
        self._copies: tuple[deque[tuple[float, Copy]], ...] = (
            deque(),
            deque(),
        )  # loads and saves, with their ends
        self._sequences: dict[int, Sequence] = {}
        self._reported: dict[int, int] = {}  # how many of a sequence's tokens the router knows
        self._starting: dict[int, None] = {}  # those that have yet to yield two tokens
        self._pulls: dict[int, _Pull] = {}
        self._cache_number = 0

    def has_commands_by(self, time: float) -> bool:
        return bool(self.inbox) and self.inbox[0][0] <= time

    def plan(self, now: float, planned_at: float) -> None:
        """Does what the engine does between steps, and plans one step, or all the next that only decode.

        Commands that came after `planned_at` wait.
        """
        self.catch_up()
        while self.has_commands_by(planned_at):
            self._apply(self.inbox.popleft()[1])
        self.wakes_at = math.inf
        for copies in self._copies:
            while copies and copies[0][0] <= now:
                copies.popleft()[1].on_end()
        if self._pulls:
            self.scheduler.admit_pulls()
            self.wakes_at = min([self._advance(pull, now) for pull in list(self._pulls.values())])
        is_awaited = self.draining or any(
            self._sequences[request_id].status is SequenceStatus.RUNNING for request_id in self._starting
        )
        steps, decodes, context = self.scheduler.steady_steps(1 if is_awaited else _MAX_STEADY_STEPS)
        work = 0, 0, decodes, context
        if not steps:
            self._batch = self.scheduler.plan()
            steps, work = 1, _work_of(self._batch)
        if work[0] or work[2]:
            self.work, self.steps_left, self._steps_planned = work, steps, steps
        for copy in self.scheduler.take_copies():
            copies = self._copies[copy.to_host]
            copies.append(((copies[-1][0] if copies else now) + len(copy.pages) * self._page_seconds, copy))
        self.wakes_at = min([self.wakes_at, *(copies[0][0] for copies in self._copies if copies)])

    def work_over(self, steps: int) -> StepWork:
        """The mean work of the next steps."""
        assert self.work
        prompt_tokens, pairs, decodes, context = self.work
        grown = self._steps_planned - int(self.steps_left) + steps // 2
        return prompt_tokens, pairs, decodes, context + decodes * grown

    def catch_up(self) -> None:
        """Applies the steps that have ended, and drops the rest of the plan."""
        if self.work and self._batch:
            self._commit(self._batch)
        elif self.work and (steps := self._steps_planned - int(self.steps_left)):
            self.scheduler.skip_steps(steps)
        self.work, self._batch, self.steps_left = None, None, math.inf

    def _commit(self, plan: ScheduledBatch) -> None:
        work = plan.work
        self.scheduler.commit(plan, [TOKEN] * len(work), {})
        for sequence, *_ in work:
            if (
                sequence.request.disagg_mode is DisaggMode.PREFILL
                and sequence.status is not SequenceStatus.CLOSED
            ):
                self.scheduler.events.append(
                    KVTransferMessage(sequence.request.id, b"%d" % sequence.computed)
                )

    def take_update(self) -> tuple[ReplicaUpdate, list[tuple[int, int]]]:
        """Returns the update for the router, and how many tokens it skips of each request.

        An event for each token would take most of a simulation's time. The router needs an attempt's first two
        tokens on time, and the rest only if the attempt ends or may be migrated.
        """
        outputs = self.scheduler.take_outputs()
        events: list[Event] = []
        last: list[Event] = []
        ended, skipped = [], []
        for event in outputs.events:
            if type(event) is Finished:
                ended.append(event.request_id)
                last.append(event)
            elif type(event) is not TokenOutput:
                (last if type(event) is KVTransferMessage else events).append(event)
        for request_id in (*(self._sequences if self.draining else self._starting), *ended):
            sequence = self._sequences[request_id]
            if (unreported := len(sequence.tokens) - self._reported[request_id]) > 0:
                events += [TokenOutput(request_id, TOKEN)] * min(unreported, 2)
                if unreported > 2:
                    skipped.append((request_id, unreported - 2))
                self._reported[request_id] += unreported
                if len(sequence.tokens) >= len(sequence.request.tokens) + 2:
                    self._starting.pop(request_id, None)
        for request_id in ended:
            self._forget(request_id)
        cache = None
        if changes := dict(outputs.cache_changes):
            self._cache_number += 1
            keys: dict[CacheTier, list[int]] = {tier: [] for tier in CacheTier}
            for key, tier in changes.items():
                keys[tier].append(key)
            cache = KVEvents(
                self._cache_number,
                keys[CacheTier.DEVICE],
                keys[CacheTier.NONE],
                offloaded=keys[CacheTier.HOST],
            )
        assert outputs.load
        return ReplicaUpdate(events + last, outputs.load, kv_events=cache), skipped

    def heartbeat(self) -> Heartbeat:
        costs, self.step_costs = self.step_costs, []
        waiting_tokens = sum([self._sequences[request_id].uncomputed for request_id in self._starting])
        return Heartbeat(self.scheduler.load(), waiting_tokens=waiting_tokens, step_costs=costs)

    def _apply(self, command: Command) -> None:
        if isinstance(command, EngineRequest):
            sequence = self._sequences[command.id] = self.scheduler.add(command)
            self._reported[command.id] = len(command.tokens) + sequence.pulls  # prefill reports the first
            self._starting[command.id] = None
            if sequence.pulls:
                self._pulls[command.id] = _Pull(sequence)
        elif isinstance(command, KVTransferMessage) and (pull := self._pulls.get(command.request_id)):
            pull.offered = int(command.payload)
        elif isinstance(command, Cancel):
            self.scheduler.close(command.request_id)
            self._forget(command.request_id)

    def _forget(self, request_id: int) -> None:
        for table in (self._sequences, self._reported, self._starting, self._pulls):
            table.pop(request_id, None)

    def _advance(self, pull: _Pull, now: float) -> float:
        sequence, link = pull.sequence, self._link
        if pull.ready_at <= now:
            del self._pulls[sequence.request.id]
            size = int((pull.read - sequence.start) * link.bytes_per_token)
            self.scheduler.resume(sequence, TOKEN)
            self.scheduler.events.append(Transferred(sequence.request.id, size, size / link.bytes_per_second))
            return math.inf
        if sequence.status is SequenceStatus.PULLING and pull.offered > pull.read:
            size = int(max(pull.offered - max(pull.read, sequence.start), 0) * link.bytes_per_token)
            self._link_free_at = max(self._link_free_at, now) + size / link.bytes_per_second
            pull.read = pull.offered
            if pull.read == len(sequence.tokens):
                pull.ready_at = self._link_free_at
        return pull.ready_at


def _work_of(batch: ScheduledBatch) -> StepWork:
    pairs = sum([work.length * (work.position + work.length // 2) for work in batch.chunks])
    decodes = len(batch.decodes)
    return batch.tokens - decodes, pairs, decodes, sum([work.position for work in batch.decodes]) + decodes
