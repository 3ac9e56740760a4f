import asyncio

import pytest

from crossfeed.core.protocol.events import Admitted, EngineOutputs, NonFiniteLogits, TokenOutput
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.workers.server import OutputBatcher
from tests.cluster.router.toy import ToyEngine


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


def test_outputs_that_can_wait_go_with_the_next_token_or_else_by_themselves():
    async def main():
        loop, admitted = asyncio.get_running_loop(), EngineOutputs([Admitted(0, 0)], can_wait=True)
        sent = asyncio.Queue()
        batcher = OutputBatcher(loop, sent.put_nowait, launch_seconds=3600)
        await asyncio.to_thread(batcher.put, admitted)
        assert sent.empty()
        await asyncio.to_thread(batcher.put, token(1))
        assert [sent.get_nowait(), sent.get_nowait()] == [admitted, token(1)]

        OutputBatcher(loop, sent.put_nowait).put(admitted)
        async with asyncio.timeout(20):
            assert await sent.get() == admitted

    asyncio.run(main())


@pytest.mark.parametrize("overlap", [False, True])
def test_only_the_report_before_a_launch_on_an_idle_device_can_wait(overlap):
    engine, reports = ToyEngine("e", overlap=overlap), []
    engine.report = reports.append
    engine.submit(EngineRequest(1, [1, 2], 2, SamplingParams(1)))
    engine.step()
    assert [(outputs.events, outputs.can_wait) for outputs in reports] == [([Admitted(1, 0)], overlap)]

    engine.step()  # the token's report comes before the next request's launch
    engine.submit(EngineRequest(2, [3, 4], 2, SamplingParams(3)))
    while engine.step():
        pass
    assert sum(isinstance(event, TokenOutput) for outputs in reports for event in outputs.events) == 4
    assert not any(outputs.can_wait for outputs in reports[1:])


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
