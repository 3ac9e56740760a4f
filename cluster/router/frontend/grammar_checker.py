"""Lets a grammar reach the replicas only after it has compiled, within limits, in a process of its own."""

import asyncio
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.core.errors import ErrorCode, RequestError

_MAX_CONCURRENT = 4
_CACHE_SIZE = 4096


class GrammarChecker:
    """Caches the results of a grammar worker, which starts with the first grammar and ends with the router."""

    def __init__(self, model: ServedModel) -> None:
        self._arguments = [str(part) for part in (model.folder, model.vocab_size, *model.eos_token_ids)]
        self._process: _GrammarWorker | None = None
        self._starting = asyncio.Lock()
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self._errors: dict[bytes, asyncio.Task[str]] = {}  # least recently used first

    async def check(self, grammar: str) -> None:
        """Raises RequestError if the grammar does not compile."""
        key = hashlib.sha256(grammar.encode()).digest()
        task = self._errors.pop(key, None)
        if task is None or (task.done() and task.exception()):
            task = asyncio.create_task(self._compile(grammar))
        self._errors[key] = task
        if len(self._errors) > _CACHE_SIZE:
            del self._errors[next(iter(self._errors))]
        if error := await asyncio.shield(task):
            raise RequestError(f"the output cannot be constrained to this schema, regex or choice: {error}")

    async def close(self) -> None:
        if self._process:
            await self._process.close()

    async def _compile(self, grammar: str) -> str:
        async with self._slots:
            async with self._starting:
                if self._process is None or self._process.ended:
                    self._process = await _GrammarWorker.start(self._arguments)
            return await self._process.compile(grammar)


class _GrammarWorker:
    def __init__(
        self, process: subprocess.Popen[bytes], stdin: asyncio.WriteTransport, stdout: asyncio.StreamReader
    ) -> None:
        self._process, self._stdin = process, stdin
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[str]] = {}
        self._listening = asyncio.create_task(self._listen(stdout))

    @classmethod
    async def start(cls, arguments: list[str]) -> "_GrammarWorker":
        command = [sys.executable, "-P", "-m", "crossfeed.cluster.router.frontend.grammar_worker", *arguments]
        # Not by the loop, whose full fork would stop gRPC's threads. In its own session, Ctrl-C does not reach it.
        process = await asyncio.to_thread(
            subprocess.Popen[bytes],
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        loop, stdout = asyncio.get_running_loop(), asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdout), process.stdout)
        stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        return cls(process, stdin, stdout)

    @property
    def ended(self) -> bool:
        return self._listening.done() or self._stdin.is_closing()

    def compile(self, grammar: str) -> asyncio.Future[str]:
        number = next(self._numbers)
        self._stdin.write(json.dumps([number, grammar]).encode() + b"\n")
        future = self._pending[number] = asyncio.get_running_loop().create_future()
        return future

    async def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its forks
        await self._listening

    async def _listen(self, stdout: asyncio.StreamReader) -> None:
        async for line in stdout:
            number, error = json.loads(line)
            if future := self._pending.pop(number, None):
                future.set_result(error)
        self._stdin.close()
        for future in self._pending.values():
            future.set_exception(
                RequestError("the process that checks grammars ended", ErrorCode.UNAVAILABLE)
            )
        await asyncio.to_thread(self._process.wait)
