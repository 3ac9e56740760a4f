"""A real model's perplexity in 4-bit formats, in Crossfeed and in transformers.

python -m benchmarks.quantized_perplexity [MODEL] [--presets NVFP4A16 W4A16] [--passages 2] [--device cpu]

compressed-tensors quantizes the weights by rounding to nearest. Crossfeed loads its files, and transformers gets the
weights as that library dequantizes them. Both run in float32, over the language reference that comes with Python.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.fp8_error import predict
from crossfeed.models.checkpoint import Checkpoint, fetch_config, fetch_weights
from crossfeed.models.platform import PLATFORMS
from tests.support.library_compressed import quantize_with_compressed_tensors, scheme
from tests.support.oracle import Oracle

_LENGTH = 1024


def perplexity(logprobs: Tensor, passages: Tensor) -> float:
    return logprobs.cpu().gather(2, passages[:, 1:, None]).mean().neg().exp().item()


def in_transformers(folder: Path, passages: Tensor) -> float:
    oracle = Oracle(folder)
    return perplexity(
        torch.stack([oracle.logits(each[:-1]).log_softmax(-1) for each in passages.tolist()]), passages
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--presets", nargs="+", default=["NVFP4A16", "W4A16"])
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--device", choices=PLATFORMS, default="cpu")
    arguments = parser.parse_args()

    folder = fetch_weights(fetch_config(arguments.model, None)[0])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode("\n".join(topics.values())).ids)
    passages = tokens.unfold(0, _LENGTH + 1, len(tokens) // arguments.passages)[: arguments.passages]

    print("| Weights | Crossfeed | transformers |\n|---|---|---|")
    print(f"| As published | | {in_transformers(folder, passages):.3f} |", flush=True)
    for preset in arguments.presets:
        with tempfile.TemporaryDirectory() as copies:
            pair = quantize_with_compressed_tensors(folder, Path(copies), scheme(preset))
            checkpoint = Checkpoint(pair.quantised)
            checkpoint.verify()
            logprobs = predict(checkpoint, "float32", PLATFORMS[arguments.device].device, passages[:, :-1])
            ours, theirs = perplexity(logprobs, passages), in_transformers(pair.plain, passages)
        print(f"| {preset} | {ours:.3f} | {theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
