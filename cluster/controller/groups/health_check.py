"""Health checks: polls each serving rank's heartbeat, since Ray does not notice a frozen or partitioned rank."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ray.exceptions import ActorUnavailableError, RayError

from crossfeed.cluster.controller.groups.group import Group, rank_failure_from
from crossfeed.cluster.controller.state.failures import GroupFailure, RankFailure, Symptom, root_cause
from crossfeed.cluster.deployment.operations import FailuresSection
from crossfeed.core.eplb import RecentLoad
from crossfeed.core.protocol.heartbeat import TICK_SECONDS, Heartbeat, HeartbeatTimer
from crossfeed.core.protocol.roles import GroupState

_INTERVAL_SECONDS = 0.5
_DRAINING_INTERVAL_SECONDS = 0.1
_EXPERTS_SECONDS = 5.0
_TRACING_TIMEOUT_FACTOR = 30  # the profiler holds the GIL while it collects its events


async def wait_excluding_stalls(future: "asyncio.Future[Any]", seconds: float) -> bool:
    """Returns whether `future` finished in time. The controller's own stalls do not count towards the timeout."""
    timer = HeartbeatTimer()
    while timer.seconds < seconds and not future.done():
        before = time.monotonic()
        await asyncio.wait([future], timeout=TICK_SECONDS)
        timer.tick(time.monotonic() - before)
    return future.done()


async def supervise(
    group: Group, limits: Callable[[], FailuresSection], on_heartbeat: Callable[[int, Heartbeat], None]
) -> NoReturn:
    """Polls the ranks until one fails. Raises GroupFailure, naming the root cause."""
    polls = [
        asyncio.create_task(_poll_heartbeats(group, rank, limits, on_heartbeat))
        for rank in range(len(group.actors))
    ]
    experts = asyncio.create_task(_poll_expert_load(group))
    try:
        await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
        # The rank that caused the failure may not be the first to report.
        noticed_at = time.monotonic()
        await asyncio.wait(polls, timeout=_INTERVAL_SECONDS * 1.2)
        while not root_cause(causes := [poll.result() for poll in polls if poll.done()]).is_loss and (
            unheard := [
                poll
                for rank, poll in enumerate(polls)
                if not poll.done() and group.heartbeat_polled_at.get(rank, 0) < noticed_at
            ]
        ):
            await asyncio.wait(unheard, timeout=TICK_SECONDS)
        failure = group.failure(root_cause(causes))
        failure.lost_ranks = frozenset(cause.rank for cause in causes if cause.is_loss)
        raise failure
    finally:
        for task in (*polls, experts):
            task.cancel()


async def _poll_heartbeats(
    group: Group,
    rank: int,
    limits: Callable[[], FailuresSection],
    on_heartbeat: Callable[[int, Heartbeat], None],
) -> RankFailure:
    while True:
        asked_at = time.monotonic()
        future = asyncio.ensure_future(_get_heartbeat(group, rank))
        try:
            timeout = limits().timeout
            answered = await wait_excluding_stalls(future, timeout - _INTERVAL_SECONDS)
            if not answered and group.tracing:
                timeout *= _TRACING_TIMEOUT_FACTOR
                answered = await wait_excluding_stalls(future, timeout - limits().timeout)
            if not answered:
                text = f"it was silent for {timeout:g} s: frozen, or cut off"
                return RankFailure(Symptom.SILENT, 0, rank, text)
            heartbeat = future.result()
        except RayError as error:
            return rank_failure_from(rank, error)
        finally:
            future.cancel()
        if heartbeat.step_seconds > limits().step_timeout:
            symptom = Symptom.WAITING if heartbeat.waits_for_peers else Symptom.STUCK
            text = f"a step has taken more than failures.step_timeout ({limits().step_timeout:g} s)"
            return RankFailure(symptom, -heartbeat.step_seconds, rank, text)
        group.heartbeats[rank], group.heartbeat_polled_at[rank] = heartbeat, asked_at
        on_heartbeat(rank, heartbeat)
        draining = group.record.state is GroupState.DRAINING
        await asyncio.sleep(_DRAINING_INTERVAL_SECONDS if draining else _INTERVAL_SECONDS)


async def _get_heartbeat(group: Group, rank: int) -> Heartbeat:
    while True:
        try:
            heartbeat: Heartbeat = await group.rpc(rank, "heartbeat", threads="progress")
            return heartbeat
        except ActorUnavailableError:  # a broken connection: Ray does not know yet whether the rank died
            await asyncio.sleep(_DRAINING_INTERVAL_SECONDS)


async def _poll_expert_load(group: Group) -> None:
    recent = RecentLoad()
    while True:
        with suppress(GroupFailure):  # the heartbeat reports it
            group.experts = recent.add(await group.collective_rpc("take_expert_load", threads="progress"))
        await asyncio.sleep(_EXPERTS_SECONDS)
