import asyncio

from crossfeed.core.protocol.events import EngineOutputs, NonFiniteLogits, TokenOutput
from crossfeed.workers.outbox import Outbox


def token(token_id):
    return EngineOutputs([TokenOutput(0, token_id)])


def test_a_token_that_follows_another_waits_until_other_news_takes_it_along():
    async def main():
        sent, accusation = [], EngineOutputs([NonFiniteLogits(0)])
        outbox = Outbox(asyncio.get_running_loop(), sent.append, gather_seconds=3600)
        for news, expected in [
            (token(1), [token(1)]),
            (token(2), [token(1)]),
            (accusation, [token(1), token(2), accusation]),
        ]:
            await asyncio.to_thread(outbox.put, news)
            assert sent == expected

    asyncio.run(main())


def test_every_token_goes_out_in_order_though_nothing_follows():
    async def main():
        sent = asyncio.Queue()
        outbox = Outbox(asyncio.get_running_loop(), sent.put_nowait, gather_seconds=0.001)
        async with asyncio.timeout(20):
            for burst in range(200):
                tokens = [token(n) for n in range(burst % 7)]
                await asyncio.to_thread(list, map(outbox.put, tokens))
                assert [await sent.get() for _ in tokens] == tokens

    asyncio.run(main())
