"""The router's end of the grammar worker, on the loop that the router uses."""

import asyncio
from contextlib import suppress
from pathlib import Path

import pytest
import uvloop
from llguidance import LLMatcher

from crossfeed.cluster.router.frontend.grammar_checker import GrammarChecker
from crossfeed.core.errors import ErrorCode, RequestError
from tests.cluster.router.api.test_chat import checkers
from tests.support.scripted import ScriptedBackend, wait_for


def open_files():
    found = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(descriptor.readlink())
    return found


def test_a_worker_that_dies_with_a_grammar_unread_fails_that_call_and_leaves_no_descriptor():
    """One that is left to the garbage collector is closed twice, the second time for its next owner."""

    async def main():
        checker, others = GrammarChecker(ScriptedBackend().model), set(checkers())
        before = open_files()
        await checker.check(LLMatcher.grammar_from_regex("first"))
        channel = open_files() - before
        [worker] = set(checkers()) - others
        worker.suspend()
        waiting = asyncio.create_task(checker.check(LLMatcher.grammar_from_regex("second")))
        await asyncio.to_thread(wait_for, lambda: checker._process._pending)
        worker.kill()
        with pytest.raises(RequestError, match="checks grammars ended") as ended:
            await waiting
        assert ended.value.code == ErrorCode.UNAVAILABLE
        await checker.check(LLMatcher.grammar_from_regex("second"))
        await checker.close()
        assert channel and not channel & open_files()

    uvloop.run(main())
