import asyncio

from crossfeed.cluster.router.dispatch import output_coalescer
from crossfeed.cluster.router.dispatch.output_coalescer import OutputCoalescer


async def woken_after_a_few_turns(streams):
    for _ in range(100):
        await asyncio.sleep(0)
    return sum(stream.is_set() for stream in streams)


def test_streams_wait_only_while_updates_are_read_late(monkeypatch):
    monkeypatch.setattr(output_coalescer, "_MAX_WAIT_SECONDS", 600)
    monkeypatch.setattr(output_coalescer, "_POLL_SECONDS", 0)

    async def scenario():
        coalescer, streams = OutputCoalescer(), [asyncio.Event() for _ in range(160)]
        coalescer.note_delay("replica", 600)
        coalescer.wake_soon([stream.set for stream in streams])
        assert await woken_after_a_few_turns(streams) == 5
        coalescer.note_delay("replica", 0)
        assert await woken_after_a_few_turns(streams) == 160

    asyncio.run(scenario())


def test_a_late_update_that_is_the_last_holds_no_stream_for_good():
    async def scenario():
        coalescer, stream = OutputCoalescer(), asyncio.Event()
        coalescer.note_delay("replica", 600)
        coalescer.wake_soon([stream.set])
        async with asyncio.timeout(30):
            assert await stream.wait()

    asyncio.run(scenario())
