"""A client's call, from its arrival to its log line."""

import hashlib
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from crossfeed.cluster.key_file import RateLimits
from crossfeed.cluster.router.frontend import budgets
from crossfeed.cluster.router.frontend.budgets import Reservation
from crossfeed.cluster.router.metrics import DEFAULT, DeploymentMetrics
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.protocol.tenant import DEFAULT_TENANT, Tenant
from crossfeed.proto import inference_pb2 as pb

REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")  # harmless in a log line or a header


class Caller(NamedTuple):
    """Who makes a call. Every router gives one client the same identity."""

    id: bytes = b""  # a SHA-256 of its tenant's name, API key or client certificate. Empty without any
    shares_cache: bool = False
    tenant: Tenant = DEFAULT_TENANT
    limits: RateLimits = RateLimits()

    def cache_salt(self, requested: str) -> bytes:
        """The salt of its cached prefixes. No `cache_salt` that a client requests gives another caller's."""
        scope = b"" if self.shares_cache else self.id
        if not (scope or requested):
            return b""
        return hashlib.sha256(hashlib.sha256(scope).digest() + requested.encode()).digest()


@dataclass(slots=True, eq=False, repr=False)
class ParentRequest:
    """One call of a client's, with a ChildRequest for each choice of each prompt. Times are time.monotonic's."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    caller: Caller = field(default_factory=Caller)
    deadline: float | None = None
    resume: pb.Resume | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    model: ServedModel | None = None  # once it is chosen
    metrics: DeploymentMetrics = DEFAULT  # its deployment's, once that is known
    admitted_at: float | None = None
    summaries: list[pb.Summary] = field(default_factory=list)  # of the choices that have ended
    repeats_prompt: bool = False  # whether each choice of the answer has the prompt, as text or token ids
    is_counted: bool = False  # in `requests_total`, choice by choice
    is_recorded: bool = False  # in the log
    counted_prompts: set[int] = field(default_factory=set)  # in `tenant_tokens_total`
    request_bytes: Reservation = field(default_factory=lambda: Reservation(budgets.REQUESTS))
    answer_bytes: Reservation = field(default_factory=lambda: Reservation(budgets.ANSWERS))

    # Set by `InputProcessor.process`, so before the first output chunk.
    model_name: str = field(init=False)
    tokenizer: Tokenizer = field(init=False)
    origin: pb.Origin = field(init=False)
    output_format: OutputFormat = field(init=False)
    stop: tuple[str, ...] = field(init=False)
    includes_stop: bool = field(init=False)
    skips_special_tokens: bool = field(init=False)
    n: int = field(init=False)  # choices for each prompt
    children: list[ChildRequest] = field(init=False)  # by prompt, then by choice

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        given = headers.get("x-request-id", "")
        return cls(given) if REQUEST_ID.fullmatch(given) else cls()

    @property
    def system_fingerprint(self) -> str:
        return f"fp_{self.origin.model_id[:12]}"

    def release(self) -> None:
        """Returns its part of the router's budgets."""
        self.request_bytes.resize(0)
        self.answer_bytes.resize(0)

    def cached_tokens(self, index: int) -> int:
        """The prefix cache hit of a child's prompt. It is the first choice's, since the others may reuse its work."""
        first = self.children[index - index % self.n]
        cached = self.origin.cached_tokens if self.resume else first.cached_tokens or 0
        return min(max(cached, 0), len(first.prompt))

    def prompt_usage(self, prompt: int) -> tuple[int, int]:
        """A prompt's tokens, and its cached ones as replicas reported them. A `resume` has only the client's word."""
        choices = self.children[prompt * self.n : (prompt + 1) * self.n]
        cached = next((choice.cached_tokens for choice in choices if choice.cached_tokens is not None), 0)
        return len(choices[0].prompt), min(cached, len(choices[0].prompt))
