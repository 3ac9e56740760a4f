"""Listens to a serving group's pulse. Ray does not notice a rank that is frozen or cut off."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ray.exceptions import ActorUnavailableError, RayError

from crossfeed.cluster.controller.groups.group import Group, complain
from crossfeed.cluster.controller.state.failures import GroupFailure, RankFailure, Symptom, first_cause
from crossfeed.cluster.deployment.operations import Failures
from crossfeed.core.eplb import RecentLoad
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import GroupState

_INTERVAL_SECONDS = 0.5
_DRAINING_INTERVAL_SECONDS = 0.1
_EXPERTS_SECONDS = 5.0


async def wait_attentively(answer: "asyncio.Future[Any]", seconds: float) -> bool:
    """Whether it came in time. Time in which this process did not run is not held against the other."""
    while seconds > 0 and not answer.done():
        await asyncio.wait([answer], timeout=min(seconds, _INTERVAL_SECONDS))
        seconds -= _INTERVAL_SECONDS
    return answer.done()


async def supervise(
    group: Group, limits: Callable[[], Failures], on_pulse: Callable[[int, Heartbeat], None]
) -> NoReturn:
    """Raises GroupFailure, naming the rank that failed first."""
    listeners = [
        asyncio.create_task(_listen(group, rank, limits, on_pulse)) for rank in range(len(group.actors))
    ]
    experts = asyncio.create_task(_follow_experts(group))
    try:
        await asyncio.wait(listeners, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(
            listeners, timeout=_INTERVAL_SECONDS * 1.2
        )  # the culprit may not be the first to be heard
        raise group.failure(first_cause(listener.result() for listener in listeners if listener.done()))
    finally:
        for task in (*listeners, experts):
            task.cancel()


async def _listen(
    group: Group, rank: int, limits: Callable[[], Failures], on_pulse: Callable[[int, Heartbeat], None]
) -> RankFailure:
    while True:
        asked_at = time.monotonic()
        answer = asyncio.ensure_future(_ask_for_pulse(group, rank))
        try:
            if not await wait_attentively(answer, limits().timeout - _INTERVAL_SECONDS):
                return RankFailure(
                    Symptom.SILENT, 0, rank, f"it was silent for {limits().timeout:g} s: frozen, or cut off"
                )
            pulse = answer.result()
        except RayError as error:
            return complain(rank, error)
        finally:
            answer.cancel()
        if pulse.step_seconds > limits().step_timeout:
            symptom = Symptom.WAITING if pulse.waits_for_peers else Symptom.STUCK
            text = f"a step has taken more than failures.step_timeout ({limits().step_timeout:g} s)"
            return RankFailure(symptom, -pulse.step_seconds, rank, text)
        group.pulses[rank], group.pulses_asked_at[rank] = pulse, asked_at
        on_pulse(rank, pulse)
        draining = group.record.state is GroupState.DRAINING
        await asyncio.sleep(_DRAINING_INTERVAL_SECONDS if draining else _INTERVAL_SECONDS)


async def _ask_for_pulse(group: Group, rank: int) -> Heartbeat:
    while True:
        try:
            pulse: Heartbeat = await group.ask(rank, "pulse", lane="progress")
            return pulse
        except ActorUnavailableError:  # a broken connection: Ray does not know yet whether the rank died
            await asyncio.sleep(_DRAINING_INTERVAL_SECONDS)


async def _follow_experts(group: Group) -> None:
    recent = RecentLoad()
    while True:
        with suppress(GroupFailure):  # the pulse will tell
            group.experts = recent.add(
                await group.on_every_rank(lambda rank: group.ask(rank, "expert_tally", lane="progress"))
            )
        await asyncio.sleep(_EXPERTS_SECONDS)
