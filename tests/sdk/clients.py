"""Lets one test run under both clients."""

import asyncio
import inspect
import threading
from contextlib import ExitStack, contextmanager

import pytest

import crossfeed


class Blocking:
    """Makes an `AsyncClient`, or its stream, look like the blocking one. The work is done on `loop`."""

    def __init__(self, target, loop):
        self._target = target
        self._loop = loop

    def __getattr__(self, name):
        member = getattr(self._target, "aclose" if name == "close" else name)
        if not callable(member):
            return member

        async def call(*arguments, **options):
            result = member(*arguments, **options)
            result = await result if inspect.isawaitable(result) else result
            return Blocking(result, self._loop) if isinstance(result, crossfeed.AsyncStream) else result

        return lambda *arguments, **options: self._wait(call(*arguments, **options))

    def __iter__(self):
        return self

    def __next__(self):
        async def read():
            return await anext(self._target, None)

        if (chunk := self._wait(read())) is None:
            raise StopIteration
        return chunk

    def _wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def connecting(kind):
    """Gives a function with the arguments of `Client`. What it made is closed at the end."""
    loop = asyncio.new_event_loop()

    def run():
        with asyncio.Runner(loop_factory=lambda: loop):  # its end cancels what threads still wait for
            loop.run_forever()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()

    def connect(*arguments, **settings):
        client = getattr(crossfeed, kind)(*arguments, **settings)
        client = Blocking(client, loop) if kind == "AsyncClient" else client
        clients.callback(client.close)
        return client

    try:
        with ExitStack() as clients:
            yield connect
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture(params=["Client", "AsyncClient"])
def connect(request):
    with connecting(request.param) as connect:
        yield connect
