"""A client's request, before and after it is checked."""

import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from crossfeed.cluster.router.frontend.backend import ChildRequest
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.proto import inference_pb2 as pb

REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")  # harmless in a log line or a header


@dataclass(slots=True)
class Visit:
    """One call of a client's. It gathers what the log and the trace will say."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    deadline: float | None = None
    arrived: float = field(default_factory=time.monotonic)
    admitted: float | None = None  # all three are on the clock of time.monotonic
    resumed: bool = False
    begun: bool = False  # some choice has a token
    summaries: list[pb.Summary] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ParentRequest:
    """A request that passed every check."""

    model_name: str
    tokenizer: Tokenizer
    origin: pb.Origin  # its cached_tokens is set when a new request's first choice begins
    order: ChildRequest  # for the first choice
    choices: Sequence[pb.Progress]
    stop: tuple[str, ...]
    form: OutputFormat

    def order_for(self, choice: int) -> ChildRequest:
        """Seeds are consecutive, since equal seeds give equal answers."""
        order, answer = self.order, self.choices[choice].token_ids
        if choice:
            seed = (order.sampling.seed + choice + 2**63) % 2**64 - 2**63
            order = replace(order, sampling=replace(order.sampling, seed=seed, prompt_logprobs=None))
        return replace(order, answer=answer[:]) if answer else order
