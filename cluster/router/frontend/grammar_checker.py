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

from crossfeed.cluster.router.frontend.backend import ServedModel
from crossfeed.core.errors import ErrorCode, RequestError

_TRIALS_AT_ONCE = 4
_REMEMBERED = 4096


class GrammarChecker:
    """Its process starts with the first grammar, and ends with the router."""

    def __init__(self, model: ServedModel) -> None:
        self._arguments = [str(part) for part in (model.folder, model.vocab_size, *model.eos_token_ids)]
        self._process: _TrialProcess | None = None
        self._starting = asyncio.Lock()
        self._room = asyncio.Semaphore(_TRIALS_AT_ONCE)
        self._faults: dict[bytes, asyncio.Task[str]] = {}  # least recently used first

    async def check(self, grammar: str) -> None:
        """Raises RequestError."""
        key = hashlib.sha256(grammar.encode()).digest()
        trial = self._faults.pop(key, None)
        if trial is None or (trial.done() and trial.exception()):
            trial = asyncio.create_task(self._try(grammar))
        self._faults[key] = trial
        if len(self._faults) > _REMEMBERED:
            del self._faults[next(iter(self._faults))]
        if fault := await asyncio.shield(trial):
            raise RequestError(f"the answer cannot be held to this schema, regex or choice: {fault}")

    async def close(self) -> None:
        if self._process:
            await self._process.close()

    async def _try(self, grammar: str) -> str:
        async with self._room:
            async with self._starting:
                if self._process is None or self._process.ended:
                    self._process = await _TrialProcess.start(self._arguments)
            return await self._process.ask(grammar)


class _TrialProcess:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        questions: asyncio.WriteTransport,
        answers: asyncio.StreamReader,
    ) -> None:
        self._process, self._questions = process, questions
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[str]] = {}
        self._listening = asyncio.create_task(self._listen(answers))

    @classmethod
    async def start(cls, arguments: list[str]) -> "_TrialProcess":
        command = [sys.executable, "-P", "-m", "crossfeed.cluster.router.frontend.grammar_worker", *arguments]
        # Not by the loop, whose full fork would stop gRPC's threads. In its own session, Ctrl-C does not reach it.
        process = await asyncio.to_thread(
            subprocess.Popen[bytes],
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        loop, answers = asyncio.get_running_loop(), asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(answers), process.stdout)
        questions, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        return cls(process, questions, answers)

    @property
    def ended(self) -> bool:
        return self._listening.done() or self._questions.is_closing()

    def ask(self, grammar: str) -> asyncio.Future[str]:
        number = next(self._numbers)
        self._questions.write(json.dumps([number, grammar]).encode() + b"\n")
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        return answer

    async def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its trials
        await self._listening

    async def _listen(self, answers: asyncio.StreamReader) -> None:
        async for line in answers:
            number, fault = json.loads(line)
            if answer := self._asked.pop(number, None):
                answer.set_result(fault)
        self._questions.close()
        for answer in self._asked.values():
            answer.set_exception(
                RequestError("the process that checks grammars ended", ErrorCode.UNAVAILABLE)
            )
        await asyncio.to_thread(self._process.wait)
