import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer

from crossfeed.cluster.bench.openai_client import OpenAiClient


def test_a_connection_is_reused_at_once_but_not_when_a_server_may_be_closing_it():
    async def client_port(request):
        return web.json_response(request.transport.get_extra_info("peername")[1])

    async def ports():
        app = web.Application()
        app.router.add_post("/v1/completions", client_port)
        async with TestServer(app) as server, OpenAiClient(str(server.make_url("")), None) as client:
            busy = [await client.post("completions", {}) for _ in range(5)]
            await asyncio.sleep(1.5)
            return busy, await client.post("completions", {})

    busy, after_a_pause = asyncio.run(ports())
    assert len(set(busy)) < len(busy) and after_a_pause not in busy
