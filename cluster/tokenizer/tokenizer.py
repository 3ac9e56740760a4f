"""A checkpoint's tokenizer and chat format, without transformers (which would bring torch)."""

import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import Conversation
from crossfeed.cluster.tokenizer.chat.format import (
    ChatFormat,
    Renderer,
    built_in_template,
    with_tool_template,
)
from crossfeed.cluster.tokenizer.chat.template import ChatTemplate
from crossfeed.core.errors import ContextLengthError, RequestError, SetupError
from crossfeed.core.files import read_json, read_text
from crossfeed.core.tiktoken_vocabulary import LETTER_OF_BYTE
from crossfeed.core.tokenizer_files import drop_added_tokens_beyond, named_special_tokens, read_tokenizer

_BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}
_LONG_TOKEN = 8  # characters, which few texts reach on average
_QUICK_CHARACTERS = 2**16
_CHUNK_CHARACTERS = 2**17
_OVERLAP_CHARACTERS = 256  # longer than any added token
_WORD_END = re.compile(r"[^\W_](?=[\s,.\uff0c\u3002])")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# The tokenizer classes for which `add_bos_token` has a meaning. Other classes' configs carry it unused.
_OBEY_ADD_BOS = ("LlamaTokenizer", "GemmaTokenizer")


class Tokenizer:
    def __init__(
        self, folder: Path, vocab_size: int = sys.maxsize, eos_token_ids: Iterable[int] = ()
    ) -> None:
        """`vocab_size` and the ids are the model's. Raises SetupError if the files are missing or damaged."""
        self._tokenizer = _load_tokenizer(folder, vocab_size)
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        model_config = read_json(folder / "config.json", optional=True)
        named = named_special_tokens(folder)
        self._bos_prefix = self._missing_bos(settings, named.get("bos_token", ""))
        # The tokens that a vision model would replace with an "image" or a "video".
        self.placeholders = _placeholders(model_config)
        # The bytes that a token adds to a text that has already begun. Streaming needs nothing else.
        self.piece = functools.cache(self._piece)
        self.raw_piece = functools.cache(self._raw_piece)
        template = _load_chat_template(folder, settings, named) or built_in_template(folder, model_config)
        self._chat = template and ChatFormat(
            template, self._special_token_ids(), lambda token: self.piece(token).decode()
        )
        if self._chat:
            added = self._tokenizer.get_added_tokens_decoder().items()
            by_text = {token.content: n for n, token in added if n not in self.placeholders}
            self._turn_tokens = self._chat.turn_tokens(
                by_text, [*named.values(), *map(self.spelling, eos_token_ids)]
            )

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise RequestError("this model has no chat template: send text or token ids instead")
        return self._chat

    def encode(self, text: str, context: int = sys.maxsize, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a text prompt, with the special tokens, such as BOS, that the checkpoint puts around it."""
        self._refuse_if_far_too_long(text, context)
        if len(text) <= _CHUNK_CHARACTERS:
            return self._bos_prefix * add_special_tokens + self._encode(text, add_special_tokens)
        tokens = self._encode_in_chunks(text, context)
        return self.with_special_tokens(tokens) if add_special_tokens else tokens

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Puts the special tokens of a text prompt around tokens that lack them."""
        wrapped, bare = self.encode("a"), self._encode("a", add_special_tokens=False)
        start = wrapped.index(bare[0])
        return wrapped[:start] + token_ids + wrapped[start + len(bare) :]

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        (text,) = self._tokenizer.decode_batch([token_ids], skip_special_tokens)  # it releases the GIL
        return str(text)

    def encode_chat(
        self, conversation: Conversation, now: float, context: int = sys.maxsize
    ) -> tuple[list[int], str]:
        """Returns a chat prompt's tokens and text. Only the template's own text becomes a turn token."""
        render = functools.partial(self.chat.render, now=now)
        prompt = render(conversation)
        self._refuse_if_far_too_long(prompt, context)
        (first, *rest), turn_tokens = self._turn_tokens.split(prompt, conversation, render)
        tokens = self._encode_in_chunks(first, context)
        for segment in rest:
            if len(tokens) > context:
                raise ContextLengthError(context, "the prompt has more tokens than that")
            tokens += self._encode_continuation(segment, context)
        if self._tokenizer.normalizer and sum(map(self._turn_tokens.ids.__contains__, tokens)) > turn_tokens:
            raise RequestError("a message has text that this model's tokenizer normalizes to a turn token")
        return tokens, "".join([first, *rest])

    def first_piece(self, token_id: int) -> bytes:
        """The bytes that a token adds to an empty text. Empty for special tokens and unknown ids."""
        text: str = self._tokenizer.decode([token_id])
        if "\ufffd" in text:  # part of a character, whose bytes only the vocabulary's spelling has
            spelling = self._tokenizer.id_to_token(token_id) or ""
            if fallback := _FALLBACK_BYTE.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()

    def label(self, token_id: int) -> str:
        """Names a token beside its log-probability. Special tokens are spelt out."""
        return self.piece(token_id).decode(errors="replace") or self.spelling(token_id)

    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary has it. Empty for an unknown id."""
        return self._tokenizer.id_to_token(token_id) or ""

    def _raw_piece(self, token_id: int) -> bytes:
        """As `piece`, but special tokens are spelt out."""
        return self.piece(token_id) or self.spelling(token_id).encode()

    def _special_token_ids(self) -> dict[str, int]:
        """The added tokens that llguidance lets no text match."""
        return {
            token.content: token_id
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }

    def _missing_bos(self, settings: dict[str, Any], bos_token: str) -> list[int]:
        """DeepSeek V3 asks for BOS in tokenizer_config.json, but tokenizer.json adds none."""
        obeyed = str(settings.get("tokenizer_class")).startswith(_OBEY_ADD_BOS)
        if not (obeyed and settings.get("add_bos_token")):
            return []
        bos = self._tokenizer.token_to_id(bos_token)
        if bos is None:
            raise SetupError(
                "tokenizer_config.json sets add_bos_token, but has no bos_token in the vocabulary"
            )
        return [] if bos in self._encode("", add_special_tokens=True) else [bos]

    def _piece(self, token_id: int) -> bytes:
        # Many decoders drop the first token's leading space, so let the token follow itself.
        once: str = self._tokenizer.decode([token_id])
        twice: str = self._tokenizer.decode([token_id, token_id])
        first = self.first_piece(token_id)
        return twice[len(once) :].encode() if first == once.encode() else first

    def _refuse_if_far_too_long(self, text: str, context: int) -> None:
        """Checks prefixes of doubling length: tokenizing megabytes takes seconds."""
        if len(text) > (limit := limits.prompt_characters(context)):
            raise ContextLengthError(context, f"the prompt has more characters than the limit of {limit}")
        characters = max(_LONG_TOKEN * context, _QUICK_CHARACTERS)
        while characters < len(text):
            if len(self._encode_in_chunks(text[:characters], context)) > context + _LONG_TOKEN:
                raise ContextLengthError(context, "the prompt has more tokens than that")
            characters *= 2

    def _encode_continuation(self, text: str, context: int) -> list[int]:
        """SentencePiece puts a space before a text, so let a line break take that space."""
        lead, tokens = (self._encode_in_chunks(each, context) for each in ("\n", "\n" + text))
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._encode_in_chunks(text, context)

    def _encode_in_chunks(self, text: str, context: int) -> list[int]:
        """Gives the tokens of the whole text, for which the library would take over 100 bytes per byte."""
        tokens: list[int] = []
        start = end = overlap_tokens = 0
        while end < len(text):
            if len(tokens) > 2 * context:  # a smaller excess is counted, for the error
                raise ContextLengthError(context, "the prompt has more tokens than that")
            end, next_overlap_tokens = self._chunk_end(text, end)
            chunk = text[start:end]
            if len(chunk.encode(errors="replace")) > limits.UNBROKEN_TEXT_BYTES:
                size = limits.UNBROKEN_TEXT_BYTES // 2**20
                raise ContextLengthError(
                    context, f"the prompt has about {size} MiB or more without a word's end"
                )
            tokens += self._encode(chunk, add_special_tokens=False)[overlap_tokens:]
            start, overlap_tokens = max(end - _OVERLAP_CHARACTERS, 0), next_overlap_tokens
        return tokens

    def _chunk_end(self, text: str, start: int) -> tuple[int, int]:
        """Finds a word's end that no token spans. Returns it, and the token count of the overlap before it."""
        position, last = start + _CHUNK_CHARACTERS, start + limits.UNBROKEN_TEXT_BYTES + 1
        while match := _WORD_END.search(text, position, last):
            end, position = match.end(), match.end() + _OVERLAP_CHARACTERS
            around = text[max(end - _OVERLAP_CHARACTERS, 0) : position]
            overlap = self._encode(text[max(end - _OVERLAP_CHARACTERS, 0) : end], add_special_tokens=False)
            if self._encode(around, add_special_tokens=False)[: len(overlap)] == overlap:
                return end, len(overlap)
        return min(last, len(text)), 0

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, the batch call releases the GIL.
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:  # the library has no error class of its own
            raise RequestError(f"the prompt cannot be tokenized: {error}") from None
        token_ids: list[int] = encoding.ids
        return token_ids


def _load_tokenizer(folder: Path, vocab_size: int) -> tokenizers.Tokenizer:
    path, source = folder / "tokenizer.json", read_tokenizer(folder)
    try:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
        if max(tokenizer.get_added_tokens_decoder(), default=0) >= vocab_size:
            tokenizer = tokenizers.Tokenizer.from_str(drop_added_tokens_beyond(vocab_size, source))
    except Exception as error:
        raise SetupError(f"{path} is not a valid tokenizer: {error}") from None
    # Some checkpoints keep these from training, and they would change a prompt silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _load_chat_template(folder: Path, settings: dict[str, Any], named: dict[str, str]) -> Renderer | None:
    listed = settings.get("chat_template")
    if isinstance(listed, list):
        listed = {entry.get("name"): entry.get("template") for entry in listed if isinstance(entry, dict)}
    sources = listed if isinstance(listed, dict) else {"default": listed}

    def load(name: str, file: str) -> Renderer | None:
        path, source = folder / "tokenizer_config.json", sources.get(name)
        if (folder / file).exists():
            path, source = folder / file, read_text(folder / file)
        if source is None:
            return None
        if not isinstance(source, str):
            raise SetupError(f"{path}: chat_template is not text")
        try:
            return Renderer(ChatTemplate(source, named).render, source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"{path}: line {error.lineno} of the chat template: {error.message}") from None

    default = load("default", "chat_template.jinja")
    tool_use = load("tool_use", "additional_chat_templates/tool_use.jinja")
    return with_tool_template(default, tool_use) if default and tool_use else default or tool_use


def _placeholders(model_config: dict[str, Any]) -> dict[int, str]:
    keys = {f"{medium}_token_{suffix}": medium for medium in ("image", "video") for suffix in ("index", "id")}
    keys["media_placeholder_token_id"] = "image"  # Kimi's
    return {
        model_config[key]: medium for key, medium in keys.items() if isinstance(model_config.get(key), int)
    }
