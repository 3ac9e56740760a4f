"""EPLB's effect: the busiest rank's expert load over the mean, before and after, on traffic that EPLB has not seen.

python -m benchmarks.expert_balance

Granite's routing is recorded once, on a CPU, and kept in build/. The texts come with Python: its language
reference as prose, and modules of its library as code. Nothing here is timed.
"""

import functools
import inspect
import zlib
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from crossfeed.core.eplb import balance, first_placement, imbalance, rank_work
from crossfeed.models.checkpoint import fetch_config, fetch_weights
from tests.support.one_process import OneProcess

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORDINGS = Path("build/granite-routing")
PASSAGES, PASSAGE_TOKENS = 16, 128  # of each kind
MODULES = (
    "argparse ast bisect calendar csv decimal difflib fractions gzip heapq json.decoder pathlib queue random "
    "shutil statistics"
)


@functools.cache
def granite() -> tuple[Tokenizer, OneProcess]:
    folder = fetch_weights(fetch_config(MODEL, None)[0])
    return Tokenizer.from_file(str(folder / "tokenizer.json")), OneProcess(folder, prefix_caching=False)


def routing(text: str) -> np.ndarray:
    """[layers, experts] for a passage from the middle of the text, as the MoE gate counted it."""
    recording = RECORDINGS / f"{zlib.crc32(text.encode()):08x}-{PASSAGE_TOKENS}.npy"
    if not recording.exists():
        tokenizer, engine = granite()
        for layer in engine.model.expert_layers:
            layer.counts.zero_()
        engine.generate((tokenizer.encode(text[len(text) // 2 :]).ids[:PASSAGE_TOKENS], 1))
        RECORDINGS.mkdir(parents=True, exist_ok=True)
        np.save(recording, [layer.counts.sum(0).numpy() for layer in engine.model.expert_layers])
    return np.load(recording)


def earlier_and_later(texts: list[str]) -> np.ndarray:
    """[2, layers, experts], each from other texts."""
    passages = [routing(text) for text in texts[:PASSAGES]]
    return np.stack([sum(passages[: PASSAGES // 2]), sum(passages[PASSAGES // 2 :])])


def skewed(layers: int, experts: int, tokens: int, top_k: int = 8) -> np.ndarray:
    """[2, layers, experts]: two draws. An expert's odds are 1 / its place, in an order of the layer's own."""
    random = np.random.default_rng(0)
    logits = np.stack([-np.log(random.permutation(experts) + 1.0) for _ in range(layers)])
    chosen = np.argsort(-(logits + random.gumbel(size=(2, tokens, layers, experts))))[..., :top_k]
    return np.array(
        [[np.bincount(draw[:, n].ravel(), minlength=experts) for n in range(layers)] for draw in chosen]
    )


def report(name: str, earlier: np.ndarray, later: np.ndarray, ranks: int, redundant: int) -> None:
    """The loads are [layers, experts]."""
    plain, first = (first_placement(earlier.shape[1], extra, ranks) for extra in (0, redundant))
    before = np.stack([rank_work(plain, load) for load in later])
    placements = [balance(first, load.astype(float), [0] * ranks) for load in earlier]
    after = np.stack([rank_work(*pair) for pair in zip(placements, later, strict=True)])
    figures = [
        f"{imbalance(work):.2f} ({max(imbalance(layer[None]) for layer in work):.2f})"
        for work in (before, after)
    ]
    print(f"| {name} | {ranks} | {redundant} | {' | '.join(figures)} |")


def main() -> None:
    prose = earlier_and_later([text for _, text in sorted(topics.items()) if len(text) > 3000])
    code = earlier_and_later([inspect.getsource(import_module(name)) for name in MODULES.split()])
    print("| Load | Ranks | Redundant | Before (worst layer) | After (worst layer) |\n|---|---|---|---|---|")
    report("Granite, prose and code", *(prose + code), 4, 4)
    report("Granite, prose", *prose, 4, 4)
    report("Granite, code", *code, 4, 4)
    report("Granite, balanced for prose and measured on code", prose[0], code[1], 4, 4)
    report("Granite, prose and code", *(prose + code), 8, 8)
    report("Granite, prose and code", *(prose + code), 16, 16)
    report("Skewed, 32 experts", *skewed(24, 32, 2048), 4, 4)
    report("Skewed, 32 experts, top 2", *skewed(24, 32, 2048, top_k=2), 4, 4)
    report("Skewed, 256 experts", *skewed(8, 256, 4096), 32, 32)


if __name__ == "__main__":
    main()
