"""A rank that is slow but alive, and the traffic that shows it."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.support.tiny import random_prompt


@contextmanager
def _repeating(action, threads=1):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def throttled(pid, speed=0.1, period=0.1):
    """Lets the process run for only that fraction of each period."""

    def cycle():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(period * (1 - speed))
            os.kill(pid, signal.SIGCONT)
        time.sleep(period * speed)

    return _repeating(cycle)


@contextmanager
def busy(client, streams, tokens=24):
    """Keeps that many requests open. Yields a list that gains each one's start time and decode replica."""
    served, seeds = [], itertools.count()

    def request():
        began = time.monotonic()
        answer = client.generate(random_prompt(4, next(seeds)), max_tokens=tokens, ignore_eos=True)
        served.append((began, answer.summary.route.decode_replica))

    with _repeating(request, streams):
        yield served
