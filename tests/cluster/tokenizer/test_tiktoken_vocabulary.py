"""Kimi's tiktoken vocabulary gives the tokens that tiktoken gives."""

import base64
import json
import random

import pytest
import tiktoken
from tokenizers import Tokenizer as Library
from tokenizers import models, pre_tokenizers, trainers

from crossfeed.cluster.controller.view import _file_pieces
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.tiktoken_vocabulary import KIMI_PATTERN, LETTER_OF_BYTE
from crossfeed.core.tokenizer_files import read_eos_token_ids

SIZE = 900
PIECES = ["北京", "人々", "。", "かな", "नमस्ते", "HTTPServer", "I'LL", "it's", "12345", "🙂", "é"]
PIECES += [" ", "   ", "\r\n", "ab", "ba", "aab", "=>", "_"]


def text(seed):
    return "".join(random.Random(seed).choices(PIECES, k=200))


@pytest.fixture(scope="module")
def ranks():
    """A vocabulary whose tokens also span words, so that a wrong split shows."""
    library = Library(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, show_progress=False)
    library.train_from_iterator(map(text, range(20)), trainer)
    byte_of = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in library.get_vocab().items()}


@pytest.fixture
def folder(tmp_path, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    added = {
        SIZE + 1: {"content": "[EOS]", "special": True},
        SIZE + 9: {"content": "<think>", "special": False},
    }
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_tokens_and_their_bytes_are_tiktokens(folder, ranks):
    special = {"[EOS]": SIZE + 1, "<think>": SIZE + 9}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer(folder)
    for seed in range(20, 40):
        prompt = f"{text(seed)}<think>a[EOS]"
        assert ours.encode(prompt) == theirs.encode(prompt, allowed_special="all")
    assert {ours.piece(rank): rank for rank in range(SIZE)} == ranks
    assert (ours.piece(SIZE + 1), ours.piece(SIZE + 9)) == (b"", b"<think>")


def test_replicas_and_remote_routers_get_it_too(folder):
    assert read_eos_token_ids(folder, None, SIZE + 256) == [SIZE + 1]
    guide = load_tokenizer(folder, SIZE + 256, [SIZE + 1])
    assert guide.tokenize_str("北京 it's") == Tokenizer(folder).encode("北京 it's")
    assert "tiktoken.model" in {piece.name for piece in _file_pieces(folder)}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", '{"model_type": "llama"}', "only for Kimi's model types"),
        ("tiktoken.model", "YQ== 0\n", "a rank or a byte is missing"),
        ("tiktoken.model", "version 1 of a pointer\n", "not a valid tokenizer"),
        (
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"5000": {"content": "[X]"}}}',
            "is not among the 256",
        ),
    ],
)
def test_a_vocabulary_that_could_give_wrong_tokens_is_refused(folder, file, content, cause):
    (folder / file).write_text(content)
    with pytest.raises(SetupError, match=cause):
        Tokenizer(folder)
