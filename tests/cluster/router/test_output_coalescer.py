import asyncio

import pytest

from crossfeed.cluster.router.dispatch import output_coalescer
from crossfeed.cluster.router.dispatch.output_coalescer import OutputCoalescer


async def woken_after_a_few_turns(streams):
    for _ in range(100):
        await asyncio.sleep(0)
    return sum(stream.is_set() for stream in streams)


def test_streams_wait_only_while_updates_are_read_late(monkeypatch):
    monkeypatch.setattr(output_coalescer, "_MAX_WAIT_SECONDS", 600)
    monkeypatch.setattr(output_coalescer, "_POLL_SECONDS", 0)
    monkeypatch.setattr(output_coalescer, "_MAX_SILENCE_SECONDS", 600)

    async def scenario():
        coalescer, streams = OutputCoalescer(), [asyncio.Event() for _ in range(160)]
        coalescer.note_delay("replica", 600)
        coalescer.wake_soon([stream.set for stream in streams])
        assert await woken_after_a_few_turns(streams) == 5
        coalescer.note_delay("replica", 0)
        assert await woken_after_a_few_turns(streams) == 160

    asyncio.run(scenario())


@pytest.mark.parametrize("lifted", ["_MAX_WAIT_SECONDS", "_MAX_SILENCE_SECONDS"])
def test_neither_a_last_late_update_nor_lasting_lateness_holds_a_stream_for_good(monkeypatch, lifted):
    monkeypatch.setattr(output_coalescer, lifted, 600)

    async def scenario():
        coalescer, stream = OutputCoalescer(), asyncio.Event()
        coalescer.note_delay("replica", 600)
        coalescer.wake_soon([stream.set])
        async with asyncio.timeout(30):
            assert await stream.wait()

    asyncio.run(scenario())
