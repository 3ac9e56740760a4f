"""The constraint that vLLM's scheduler drives, without an engine."""

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.torch import allocate_token_bitmask

from crossfeed.workers.vllm.structured_output import TokenConstraint


def test_rejected_drafts_leave_nothing_in_later_masks():
    # Both branches reach the same lexer state, by which llguidance caches a mask.
    tokenizer, grammar = LLTokenizer("byte"), 'start: "a" ("a" N "x" | "b" N "y")\nN: /-1*/'
    constraint = TokenConstraint((), LLMatcher(tokenizer, grammar), (), None, ())
    bitmask = allocate_token_bitmask(1, tokenizer.vocab_size)

    def allowed_after(text):
        assert constraint.accept_tokens("request", list(text))
        constraint.fill_bitmask(bitmask, 0)
        return bytes(
            np.flatnonzero(np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little")).tolist()
        )

    assert allowed_after(b"aa-") == b"1x"
    constraint.rollback(3)
    assert allowed_after(b"ab-") == b"1y"
