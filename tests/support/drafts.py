"""Drafts of a known quality, made from answers that were generated without any."""

from crossfeed.core import drafts
from crossfeed.core.speculation import Speculation
from tests.support.tiny import VOCAB_SIZE

QUALITIES = ("right", "wrong", "mixed")


def eager(method, tokens=3):
    """Never backs off."""
    return Speculation(method, tokens, max_batch=64, min_acceptance=0)


def rig_drafts(texts, quality, patch=setattr):
    """`texts` are whole prompts and answers, each under its request's seed."""

    def draft(seed, position):
        is_right = quality == "right" or (quality == "mixed" and hash((seed, position)) % 3)
        return (texts[seed][min(position, len(texts[seed]) - 1)] + (not is_right)) % VOCAB_SIZE

    def continuation(tokens, count):
        seed = next(seed for seed, text in texts.items() if text[: len(tokens)] == list(tokens))
        return [draft(seed, len(tokens) + ahead) for ahead in range(count)]

    patch(drafts, "continuation", continuation)


def check_acceptance(quality, verified, accepted):
    assert verified > 0
    assert {"right": accepted == verified, "wrong": accepted == 0, "mixed": 0 < accepted < verified}[quality]
