"""Requests with a grammar or with prompt logprobs, and their outputs as worked out from the oracle."""

import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.oracle import TOLERANCE
from tests.support.tiny import EOS, SPECIAL_TOKENS

WORDS = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
STOP = 300  # not the tokenizer's end of sequence, and none of its words
CODE = {"grammar": "start: /[0-9]{3}-[a-f]{4}/", "stop_token_ids": frozenset([EOS, STOP])}


def with_byte_tokenizer(checkpoint, folder):
    """A copy whose tokenizer llguidance can read. It has fewer words than the model, as real ones do."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(WORDS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def spell(text):
    return [WORDS.index(character) for character in text]


def best_code(oracle, prompt):
    output = []
    for allowed in [*[spell("0123456789")] * 3, spell("-"), *[spell("abcdef")] * 4, [EOS, STOP]]:
        output.append(allowed[oracle.logits(prompt + output)[-1, allowed].argmax()])
    return output


async def check_code(rig, oracle, prompt):
    assert await rig.generate(prompt, 20, **CODE) == best_code(oracle, prompt)


async def check_prompt_logprobs(rig, oracle, prompt, top, max_tokens=2):
    with rig.open(prompt, max_tokens, prompt_logprobs=top) as stream:
        await rig.read(stream)
    expected = oracle.logits(prompt)[:-1].log_softmax(-1)
    for entry, token, row in zip(stream.request.prompt_logprobs, prompt[1:], expected, strict=True):
        assert entry.chosen == pytest.approx(row[token].item(), abs=TOLERANCE)
        assert [value for _, value in entry.top] == pytest.approx(
            row.topk(top).values.tolist(), abs=TOLERANCE
        )
        assert dict(entry.top) == pytest.approx(
            {best: row[best].item() for best, _ in entry.top}, abs=TOLERANCE
        )
