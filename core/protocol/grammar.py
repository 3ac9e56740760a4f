"""The llguidance settings shared by routers, which validate grammars, and replicas, which enforce them."""

from collections.abc import Sequence
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.tokenizer_files import drop_added_tokens_beyond, read_tokenizer

# llguidance's own limits bound the work of compiling, and of each mask. Its verbose errors quote the output.
LIMITS = LLParserLimits(verbose_errors=False)


def load_tokenizer(folder: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    """Builds llguidance's tokenizer. Holds the GIL for about a second, so call it before serving."""
    try:
        text = drop_added_tokens_beyond(vocab_size, read_tokenizer(folder))
        return LLTokenizer(text, n_vocab=vocab_size, eos_token=list(eos_token_ids) or None)
    except (SetupError, ValueError, KeyError) as error:
        raise RequestError(f"structured output cannot work with this model's tokenizer: {error}") from None


def matcher_error(matcher: LLMatcher) -> str:
    """The error as a client may see it. A panic's backtrace has the host's paths."""
    return matcher.get_error().partition("\n<backtrace>")[0]
