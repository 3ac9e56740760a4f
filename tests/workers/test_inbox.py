"""The engine's inbox."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest

from crossfeed.workers import inbox as module
from crossfeed.workers.inbox import Inbox


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(module, "time", clock)
    return clock


def filled(count):
    inbox, ran = Inbox(), []
    for number in range(count):
        inbox.put(partial(ran.append, number))
    return inbox, ran


def test_a_burst_ends_with_its_last_call(clock):
    inbox, ran = filled(3)
    inbox.run_burst(lambda: True)
    assert ran == [0, 1, 2]


def test_a_burst_ends_when_the_step_is_full_and_the_rest_stay(clock):
    inbox, ran = filled(5)
    inbox.run_burst(lambda: len(ran) < 2)
    assert ran == [0, 1]
    inbox.run_waiting()
    assert ran == [0, 1, 2, 3, 4]


def test_a_steady_trickle_cannot_hold_a_step_back(clock):
    clock.monotonic = partial(next, itertools.count(step=0.001))
    inbox, ran = filled(100)
    inbox.run_burst(lambda: True)
    assert 0 < len(ran) <= 10
