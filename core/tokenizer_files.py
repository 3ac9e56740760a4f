"""What both routers and replicas read from a checkpoint's tokenizer files."""

import json
from pathlib import Path
from typing import Any

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json, read_text
from crossfeed.core.tiktoken_vocabulary import TIKTOKEN_FILE, convert_tiktoken

_TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def read_tokenizer(folder: Path) -> str:
    """The text of tokenizer.json, or its equivalent for a checkpoint that has only a tiktoken vocabulary."""
    if _has_only_tiktoken(folder):
        return convert_tiktoken(folder)
    return _with_listed_tokens(read_text(folder / "tokenizer.json"), folder)


def _with_listed_tokens(source: str, folder: Path) -> str:
    """Adds the tokens that only tokenizer_config.json lists, as transformers does."""
    if not (listed := read_json(folder / "tokenizer_config.json", optional=True).get("added_tokens_decoder")):
        return source
    try:
        tokenizer = json.loads(source)
        added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
        new = {
            int(n): _TOKEN_FLAGS | token | {"id": int(n)}
            for n, token in listed.items()
            if int(n) not in added
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(
            f"{folder / 'tokenizer.json'} and its added_tokens_decoder are not a valid tokenizer"
        ) from None
    added |= new
    return json.dumps(tokenizer | {"added_tokens": [added[n] for n in sorted(added)]}) if new else source


def _has_only_tiktoken(folder: Path) -> bool:
    return (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists()


def named_special_tokens(folder: Path) -> dict[str, str]:
    """Tokens such as `bos_token`, which a config gives as text or as {"content": text}."""
    return {
        name: text
        for file in ("special_tokens_map.json", "tokenizer_config.json")
        for name, value in read_json(folder / file, optional=True).items()
        if name.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }


def read_eos_token_ids(folder: Path, in_config: object, vocab_size: int) -> list[int]:
    """The EOS ids of generation_config.json, or else of config.json, and the tokenizer's.

    A chat fine-tune often keeps its base model's ids, and names its end of turn only in the tokenizer.
    """
    stated = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    stated = in_config if stated is None else stated
    ids: list[Any] = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(isinstance(token, int) and 0 <= token < vocab_size for token in ids):
        raise SetupError(f"the checkpoint's eos_token_id {stated!r} is not in its vocabulary")
    named = named_special_tokens(folder)
    texts = [named[name] for name in ("eos_token", "eot_token") if name in named]
    known = _token_ids(folder) if texts else {}
    return list(
        dict.fromkeys([*ids, *(known[text] for text in texts if known.get(text, vocab_size) < vocab_size)])
    )


def drop_added_tokens_beyond(vocab_size: int, source: str) -> str:
    """Removes from a tokenizer.json the added tokens that the model has no embedding for, such as a late [PAD]."""
    tokenizer = json.loads(source)
    added = tokenizer.get("added_tokens") or []
    if all(token["id"] < vocab_size for token in added):
        return source
    tokenizer["added_tokens"] = [token for token in added if token["id"] < vocab_size]
    if isinstance(vocabulary := tokenizer["model"].get("vocab"), dict):
        for token in added:
            if token["id"] >= vocab_size:
                vocabulary.pop(token["content"], None)
    return json.dumps(tokenizer)


def _token_ids(folder: Path) -> dict[str, int]:
    path = folder / "tokenizer.json"
    if not (path.exists() or _has_only_tiktoken(folder)):
        return {}
    source = read_tokenizer(folder)
    try:
        tokenizer = json.loads(source)
        vocabulary = tokenizer.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
            vocabulary = {text: token_id for token_id, (text, _) in enumerate(vocabulary)}
        return {
            **vocabulary,
            **{token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())},
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f"{path} is not a valid tokenizer") from None
