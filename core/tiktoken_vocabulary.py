"""Converts Kimi's tiktoken vocabulary to the format of tokenizer.json."""

import base64
import functools
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json, read_text

TIKTOKEN_FILE = "tiktoken.model"

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted(set(range(0x100)) - _PRINTABLE))
}

# A tiktoken file has no pre-tokenizer. Kimi's is in the checkpoint's Python code, which is never run.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_RESERVED_TOKENS = 256  # after the vocabulary; tokenizer_config.json names some


def convert_tiktoken(folder: Path) -> str:
    path = folder / TIKTOKEN_FILE
    if not str(read_json(folder / "config.json", optional=True).get("model_type")).startswith("kimi"):
        raise SetupError(f"{path} is read only for Kimi's model types; other models need a tokenizer.json")
    named = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    try:
        added = tuple(
            (int(key), token["content"], token.get("special", True)) for key, token in named.items()
        )
        return _convert(read_text(path), added)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{path} and its added_tokens_decoder are not a valid tokenizer: {error}") from None


@functools.lru_cache(1)  # it takes seconds, and a process reads its tokenizer several times
def _convert(source: str, added: tuple[tuple[int, str, bool], ...]) -> str:
    """`source` has a token in base64, and its rank, on each line. A token's rank is its id, and its merge priority."""
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(LETTER_OF_BYTE): int(rank)
        for token, rank in map(str.split, source.strip().splitlines())
    }
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(LETTER_OF_BYTE.values()):
        raise ValueError("a rank or a byte is missing")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    reserved = {
        n: (f"<|reserved_token_{n}|>", True) for n in range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    }
    reserved |= {token_id: (text, special) for token_id, text, special in added}
    tokenizer.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text, special in reserved.values()]
    )
    if misplaced := [text for token_id, text, _ in added if tokenizer.token_to_id(text) != token_id]:
        raise ValueError(f"{misplaced[0]} is not among the {_RESERVED_TOKENS} tokens after the vocabulary")
    return str(tokenizer.to_str())
