import asyncio

from crossfeed.core.protocol.events import EngineOutputs, NonFiniteLogits, TokenOutput
from crossfeed.workers.server import OutputBatcher


def token(token_id):
    return EngineOutputs([TokenOutput(0, token_id)])


def test_a_token_that_follows_another_waits_until_another_event_flushes_it():
    async def main():
        sent, notice = [], EngineOutputs([NonFiniteLogits(0)])
        batcher = OutputBatcher(asyncio.get_running_loop(), sent.append, batch_seconds=3600)
        for outputs, expected in [
            (notice, [notice]),
            (token(1), [notice, token(1)]),
            (token(2), [notice, token(1)]),
            (notice, [notice, token(1), token(2), notice]),
        ]:
            await asyncio.to_thread(batcher.put, outputs)
            assert sent == expected

    asyncio.run(main())


def test_every_token_goes_out_in_order_though_nothing_follows():
    async def main():
        sent = asyncio.Queue()
        batcher = OutputBatcher(asyncio.get_running_loop(), sent.put_nowait, batch_seconds=0.001)
        async with asyncio.timeout(20):
            for burst in range(200):
                tokens = [token(n) for n in range(burst % 7)]
                await asyncio.to_thread(list, map(batcher.put, tokens))
                assert [await sent.get() for _ in tokens] == tokens

    asyncio.run(main())
