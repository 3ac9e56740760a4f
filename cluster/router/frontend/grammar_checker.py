"""Lets a grammar reach the replicas only after it has compiled, within limits, in a process of its own."""

import asyncio
import hashlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field

from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import ErrorCode, RequestError

_ENDED = "the process that checks grammars ended"
_CACHE_SIZE = 4096
_CONCURRENT = 2  # in each queue
MAX_WAITING_SMALL, MAX_WAITING_LARGE = 256, 32


@dataclass
class _Queue:
    limit: int
    size: int = 0
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CONCURRENT))


@dataclass
class _Compilation:
    task: asyncio.Task[str]
    waiters: int = 0


class GrammarChecker:
    """Caches the results of a grammar worker, which starts with the first grammar and ends with the router."""

    def __init__(self, model: ServedModel) -> None:
        self._arguments = [str(part) for part in (model.folder, model.vocab_size, *model.eos_token_ids)]
        self._process: _GrammarWorker | None = None
        self._starting: asyncio.Task[None] | None = None
        # So that a small grammar never waits for large ones.
        self._small, self._large = _Queue(MAX_WAITING_SMALL), _Queue(MAX_WAITING_LARGE)
        self._compiling: dict[bytes, _Compilation] = {}
        self._errors: dict[bytes, str] = {}  # least recently used first

    async def check(self, grammar: str) -> None:
        """Raises RequestError if the grammar does not compile, or if too many wait."""
        key = hashlib.sha256(grammar.encode()).digest()
        if (error := self._errors.pop(key, None)) is None:
            error = await self._wait_for(key, grammar)
        self._errors[key] = error
        if len(self._errors) > _CACHE_SIZE:
            del self._errors[next(iter(self._errors))]
        if error:
            raise RequestError(f"the output cannot be constrained to this schema, regex or choice: {error}")

    async def close(self) -> None:
        if self._starting:
            await asyncio.wait([self._starting])
        if self._process:
            await self._process.close()

    async def _wait_for(self, key: bytes, grammar: str) -> str:
        """Calls share one compilation of a grammar, and the last to leave cancels it."""
        queue = self._small if len(grammar) <= limits.SMALL_GRAMMAR_CHARACTERS else self._large
        if key not in self._compiling:
            if queue.size >= queue.limit:
                message = f"{queue.limit} new grammars already wait to be compiled"
                raise RequestError(message, ErrorCode.RESOURCE_EXHAUSTED)
            queue.size += 1
            self._compiling[key] = _Compilation(asyncio.create_task(self._compile(grammar, queue)))
        compilation = self._compiling[key]
        compilation.waiters += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.waiters -= 1
            if not compilation.waiters:
                queue.size -= 1
                self._compiling.pop(key).task.cancel()

    async def _compile(self, grammar: str, queue: _Queue) -> str:
        async with queue.slots:
            if self._process is None or self._process.ended:
                self._starting = self._starting or asyncio.create_task(self._start())
                await asyncio.shield(self._starting)
            assert self._process
            return await self._process.compile(grammar)

    async def _start(self) -> None:
        try:
            self._process = await _GrammarWorker.start(self._arguments)
        finally:
            self._starting = None


class _GrammarWorker:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._writer = process, writer
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[str]] = {}
        self._listening = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, arguments: list[str]) -> "_GrammarWorker":
        command = [sys.executable, "-P", "-m", "crossfeed.cluster.router.frontend.grammar_worker", *arguments]
        # Not pipes: uvloop closes a pipe's descriptor twice, and by then the number may be a client's connection.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Not by the loop, whose full fork would stop gRPC's threads. In its own session, Ctrl-C does not reach it.
            process = await asyncio.to_thread(
                subprocess.Popen[bytes],
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                start_new_session=True,
            )
            return cls(process, *await asyncio.open_unix_connection(sock=ours.dup()))

    @property
    def ended(self) -> bool:
        return self._listening.done() or self._writer.is_closing()

    async def compile(self, grammar: str) -> str:
        """Returns the grammar's error, if any. Cancelling it kills the compiler."""
        if self.ended:
            raise RequestError(_ENDED, ErrorCode.UNAVAILABLE)
        number = next(self._numbers)
        self._send(number, grammar)
        future: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._pending[number] = future
        try:
            return await future
        finally:
            if self._pending.pop(number, None) and not self.ended:
                self._send(number, None)

    def _send(self, number: int, grammar: str | None) -> None:
        self._writer.write(json.dumps([number, grammar]).encode() + b"\n")

    async def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its forks
        await self._listening

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):  # it ended with grammars unread
            async for line in reader:
                number, error = json.loads(line)
                if (future := self._pending.pop(number, None)) and not future.done():
                    future.set_result(error)
        self._writer.close()
        for future in self._pending.values():
            if not future.done():
                future.set_exception(RequestError(_ENDED, ErrorCode.UNAVAILABLE))
        await asyncio.to_thread(self._process.wait)
