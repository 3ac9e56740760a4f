"""The process in which clients' grammars are first compiled. `grammar_checker` starts it.

A schema can keep llguidance busy for minutes, or overflow its stack, and a thread can survive neither. So each
grammar gets a fork of this process, with limits. Lines of `[number, grammar]` come in, and `[number, error]` go out.
`[number, null]` cancels a grammar.
"""

import json
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import llguidance

from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.grammar import LIMITS, load_tokenizer, matcher_error

_STACK_BYTES = 2**20  # less than an engine's threads have
_AWAITED = {signal.SIGCHLD, signal.SIGUSR1}
_MEMORY_BYTES = 2**30
_MAX_ERROR_CHARACTERS = 300  # escaped, a line still fits in one atomic write


def main(folder: str, vocab_size: str, *eos_token_ids: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)  # before a fork, so that it misses none
    tokenizer: llguidance.LLTokenizer | RequestError
    try:
        tokenizer = load_tokenizer(Path(folder), int(vocab_size), list(map(int, eos_token_ids)))
    except RequestError as error:
        tokenizer = error
    supervisors: dict[int, int] = {}  # pids, which no other process can have until they are reaped
    for line in sys.stdin.buffer:
        number, grammar = json.loads(line)
        supervisors = {each: pid for each, pid in supervisors.items() if not os.waitpid(pid, os.WNOHANG)[0]}
        if grammar is None:
            if number in supervisors:
                os.kill(supervisors[number], signal.SIGUSR1)
        elif isinstance(tokenizer, RequestError):
            _report(number, str(tokenizer))
        else:
            supervisors[number] = _fork(_supervise, number, grammar, tokenizer)


def _supervise(number: int, grammar: str, tokenizer: llguidance.LLTokenizer) -> None:
    """Compiles in a fork, and reports the error if that fork is killed. SIGUSR1 cancels it."""
    compiler = _fork(_compile_with_limits, number, grammar, tokenizer)
    ended = status = 0
    while not ended:
        if signal.sigwait(_AWAITED) == signal.SIGUSR1:
            os.kill(compiler, signal.SIGKILL)
        ended, status = os.waitpid(compiler, os.WNOHANG)
    if os.waitstatus_to_exitcode(status) == -signal.SIGPROF:
        _report(number, f"compiling it takes longer than the limit of {limits.GRAMMAR_CPU_SECONDS:g} s")
    elif status:
        _report(number, "it is too complex to compile")


def _compile_with_limits(number: int, grammar: str, tokenizer: llguidance.LLTokenizer) -> None:
    if len(grammar) > limits.SMALL_GRAMMAR_CHARACTERS:
        os.nice(10)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic would quote the schema
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _lower_limit(resource.RLIMIT_AS, mapped + _MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    signal.setitimer(signal.ITIMER_PROF, limits.GRAMMAR_CPU_SECONDS)
    errors = []
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: errors.append(_compile(grammar, tokenizer)))
    thread.start()
    thread.join()
    _report(number, errors[0])


def _compile(grammar: str, tokenizer: llguidance.LLTokenizer) -> str:
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if "NoExtension" in matcher.get_error():
        return "no text fits it"
    # Its messages point into our grammar, which the client has never seen.
    cause = re.split(r"\n\s*\d+ \|", matcher_error(matcher))[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", cause).split())


def _lower_limit(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _fork(work: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        work(*arguments)
        status = 0
    finally:
        os._exit(status)


def _report(number: int, error: str) -> None:
    os.write(sys.stdout.fileno(), json.dumps([number, error[:_MAX_ERROR_CHARACTERS]]).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
