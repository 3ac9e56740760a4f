"""Requests whose every detail must survive a fault, and steady traffic made of them."""

import itertools
import threading
from typing import NamedTuple

from safetensors.torch import load, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.serving import wait_for
from tests.support.tiny import SPECIAL_TOKENS, VOCAB_SIZE, random_prompt, write_checkpoint

POISON = 300


def write_byte_checkpoint(folder, **changes):
    """A tiny Granite whose tokens are bytes, so that its characters come in parts."""
    write_checkpoint("granite", folder, **changes)
    words = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{token}" for token in range(len(words), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_poisoned_checkpoint(folder):
    """No logits that follow the token POISON are finite."""
    file = write_byte_checkpoint(folder, tie_word_embeddings=False) / "model.safetensors"
    tensors = load(file.read_bytes())
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def kinds_of_request(folder, max_tokens):
    """The sampling arguments of each."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def only(text):
        return dict.fromkeys(tokenizer.encode(text).ids, 100)

    kinds = [
        {"temperature": 0},
        {"seed": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
        # Whichever letter came last, it may begin a stop string.
        {"seed": 2, "temperature": 5, "logit_bias": only("ab"), "stop": ["a" * 14, "b" * 14]},
        # Nearly every byte of this is the start of a character that has not ended.
        {"seed": 3, "temperature": 5, "logit_bias": only("中")},
    ]
    return [{"max_tokens": max_tokens, "ignore_eos": True, **kind} for kind in kinds]


class Outcome(NamedTuple):
    token_ids: list
    text: str
    finish_reason: str
    usage: tuple


def outcome_of(chunks):
    chunks = list(chunks)
    (summary,) = [chunk.summary for chunk in chunks if chunk.summary]
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    usage = summary.usage.prompt_tokens, summary.usage.completion_tokens, summary.usage.cached_tokens
    return Outcome(tokens, "".join(chunk.text for chunk in chunks), summary.finish_reason, usage)


class Traffic:
    """Keeps a few streams open, and compares each with an undisturbed run of the same request."""

    def __init__(self, client, folder, streams=3, max_tokens=24, prompts=2, pause=0.1, kinds=None):
        """`kinds` takes only the first so many of `kinds_of_request`."""
        self.errors, self.wrong, self.finished = [], [], 0
        self._client, self._streams, self._pause = client, streams, pause
        self._requests = [
            (random_prompt(20 + 30 * seed, seed), kind)
            for seed in range(prompts)
            for kind in kinds_of_request(folder, max_tokens)[:kinds]
        ]
        self._expected = [[] for _ in self._requests]
        self._turns = itertools.count()
        self.expect_current_weights()

    def expect_current_weights(self):
        """From now on, each stream may equal an undisturbed run on these weights too."""
        for index, expected in enumerate(self._expected):
            expected.append(self._ask(index))

    def __enter__(self):
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._keep_asking) for _ in range(self._streams)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *exception):
        try:
            if kind is None:
                before = self.finished
                wait_for(
                    lambda: self.errors or self.finished > before + self._streams, 240, "requests to go on"
                )
        finally:
            self.stop()
        assert kind or (self.errors, self.wrong) == ([], []), (self.errors[:3], self.wrong[:1])

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def watch(self, chunks):
        return chunks

    def _ask(self, index):
        prompt, sampling = self._requests[index]
        outcome = outcome_of(self.watch(self._client.stream(prompt, timeout=240, **sampling)))
        return outcome._replace(usage=outcome.usage[:2])  # what is cached depends on where it ran

    def _keep_asking(self):
        while not self._stop.wait(self._pause):
            turn = next(self._turns)
            index = turn % len(self._requests)
            try:
                if (outcome := self._ask(index)) not in self._expected[index]:
                    self.wrong.append((outcome, self._expected[index]))
            except Exception as error:
                self.errors.append(error)
            self.finished = max(self.finished, turn + 1)
