"""One request's way through the replicas."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator

from crossfeed.cluster.router.backend import Burst, FirstToken
from crossfeed.cluster.router.fleet import Fleet
from crossfeed.cluster.router.link import Link
from crossfeed.cluster.router.pacer import Pacer
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.request import (
    Admitted,
    Event,
    Failed,
    Finished,
    FinishReason,
    Handoff,
    Logprobs,
    Part,
    Request,
    Token,
    Transferred,
)
from crossfeed.core.roles import Role
from crossfeed.core.sampling import SamplingParams
from crossfeed.proto.inference_pb2 import Route

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 3


class Flight:
    """Holds the tokens so far, so that a lost attempt is simply made again from where it stopped."""

    def __init__(self, fleet: Fleet, pacer: Pacer, prompt: list[int], sampling: SamplingParams) -> None:
        self.route = Route()
        self.cached_tokens = self.failovers = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.first_token = FirstToken()
        self._fleet, self._pacer = fleet, pacer
        self._prompt, self._sampling = prompt, sampling
        self._answer: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._ending: FinishReason | RequestError | None = None
        self._news = asyncio.Event()
        self._attempts = 0
        self._attempt_id = 0
        self._attempt_tokens: list[int] = []
        self._prefill: Link | None = None
        self._decode: Link | None = None

    async def __aiter__(self) -> AsyncIterator[Burst]:
        read = 0
        while True:
            await self._news.wait()
            self._news.clear()
            ending = self._ending
            finish = ending if isinstance(ending, FinishReason) else None
            burst = Burst(self._answer[read:], self._logprobs[read:], finish)
            read = len(self._answer)
            if burst.token_ids or finish:
                yield burst
            if isinstance(ending, RequestError):
                raise ending
            if finish:
                return

    def start_attempt(self) -> None:
        self._attempts += 1
        self._attempt_id = secrets.randbits(64)
        self._attempt_tokens = self._prompt + self._answer
        policy = self._fleet.remote_prefill
        # A second attempt avoids the transfer, which may be what failed.
        splits = policy == "always" or (policy == "auto" and self._attempts == 1)
        if splits and (prefill := self._fleet.pick(Role.PREFILL)):
            self._prefill = prefill
            self.route.prefill_replica, self.route.decode_replica = prefill.name, ""
            self._submit(prefill, Part.PREFILL)
        elif policy == "always":
            self._end(
                RequestError("no prefill group is ready, and remote_prefill is always", ErrorCode.UNAVAILABLE)
            )
        elif decode := self._start_decode(Part.WHOLE):
            self.route.prefill_replica = self.route.decode_replica = decode.name

    def withdraw(self) -> None:
        for link in (self._prefill, self._decode):
            if link:
                link.withdraw(self._attempt_id)
        self._prefill = self._decode = None

    def on_event(self, link: Link, event: Event) -> None:
        match event:
            case Token(_, token_id, logprobs):
                self._answer.append(token_id)
                if logprobs is not None:
                    self._logprobs.append(logprobs)
                if len(self._answer) == 1:
                    self._news.set()
                else:
                    self._pacer.wake_soon(self._news)
            case Admitted(_, cached_tokens) if self._attempts == 1:
                self.cached_tokens = cached_tokens
            case Handoff(_, message):
                self._relay(link, message)
            case Transferred(_, byte_count, seconds):
                self.route.decode_replica = link.name
                self.route.kv_transfer_bytes += byte_count
                self.route.kv_transfer_seconds += seconds
                if self._prefill:
                    self._prefill.withdraw(self._attempt_id)
                    self._prefill = None
            case Finished(_, reason):
                self._end(reason)
            case Failed(_, ErrorCode.UNAVAILABLE, text) if self._attempts < _MOST_ATTEMPTS:
                log.warning("trying a request again after %d tokens: %s", len(self._answer), text)
                self.withdraw()
                self.start_attempt()
            case Failed(_, code, text):
                self._end(RequestError(text, code))

    def _relay(self, sender: Link, message: bytes) -> None:
        """Decode is chosen at prefill's first message, so that it reserves no pages for a prompt in a queue."""
        receiver = (
            self._prefill if sender is self._decode else self._decode or self._start_decode(Part.DECODE)
        )
        if receiver:
            receiver.relay(self._attempt_id, message)

    def _start_decode(self, part: Part) -> Link | None:
        self._decode = self._fleet.pick(Role.DECODE)
        if self._decode:
            self._submit(self._decode, part)
        else:
            self._end(RequestError("no decode group is ready", ErrorCode.UNAVAILABLE))
        return self._decode

    def _submit(self, link: Link, part: Part) -> None:
        link.submit(
            Request(self._attempt_id, self._attempt_tokens, len(self._prompt), self._sampling, part), self
        )

    def _end(self, ending: FinishReason | RequestError) -> None:
        self.withdraw()
        self._ending = ending
        self._news.set()
