"""How far FP8 moves a real model's predictions, beside how far bfloat16 does.

python -m benchmarks.fp8_error [MODEL] [--quantize] [--text FILE] [--passages 4] [--length 1024] [--device cpu]

The model predicts every token of some passages, and each setting is compared with float32. The default
text is the language reference that comes with Python. `--quantize` first makes a block-FP8 copy of the weights, with
transformers' quantizer.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.steps import Steps
from crossfeed.core.model_options import NO_FP8, Fp8Options
from crossfeed.models.checkpoint import Checkpoint, fetch_config, fetch_weights
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import PLATFORMS
from tests.support.library_fp8 import quantize_with_transformers

UNQUANTIZED = {"bfloat16": NO_FP8, "bfloat16, FP8 cache": Fp8Options(cache=True)}
QUANTIZED = {
    "FP8 weights, exact products": NO_FP8,
    "FP8 products": Fp8Options(products=True),
    "FP8 products and cache": Fp8Options(cache=True, products=True),
}


def predict(checkpoint: Checkpoint, dtype: str, device: torch.device, passages: Tensor) -> Tensor:
    """[passages, tokens, vocabulary], in logprobs."""
    length = passages.shape[1]
    steps = Steps(checkpoint.load(dtype, device, SingleRank()), device, 1, length)
    logits = (steps.logits(steps.batch([(0, length)], passage)) for passage in passages.tolist())
    return torch.stack([each.float().log_softmax(-1) for each in logits])


def settings(folder: Path, quantize: bool, device: torch.device) -> Iterator[tuple[str, Checkpoint, str]]:
    yield "float32", Checkpoint(folder), "float32"
    is_quantized = Checkpoint(folder).config.quantization_config is not None
    for name, fp8 in (QUANTIZED if is_quantized else UNQUANTIZED).items():
        yield name, Checkpoint(folder, fp8), "bfloat16"
    if quantize and not is_quantized:
        with tempfile.TemporaryDirectory() as copy:
            quantize_with_transformers(folder, Path(copy), device)
            yield from ((name, Checkpoint(Path(copy), fp8), "bfloat16") for name, fp8 in QUANTIZED.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantize", action="store_true")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--device", choices=PLATFORMS, default="cpu")
    arguments = parser.parse_args()

    folder = fetch_weights(fetch_config(arguments.model, None)[0])
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    if len(tokens) < arguments.passages * (arguments.length + 1):
        parser.error(f"the text has only {len(tokens)} tokens")
    passages = tokens.unfold(0, arguments.length + 1, len(tokens) // arguments.passages)[: arguments.passages]

    print("| | KL divergence, mean | 99th percentile | Same best token | Perplexity |\n|---|---|---|---|---|")
    device, exact = PLATFORMS[arguments.device].device, None
    for name, checkpoint, dtype in settings(folder, arguments.quantize, device):
        logprobs = predict(checkpoint, dtype, device, passages[:, :-1])
        exact = logprobs if exact is None else exact
        divergence = torch.stack([(p.exp() * (p - q)).sum(-1) for p, q in zip(exact, logprobs, strict=True)])
        agreement = (exact.argmax(-1) == logprobs.argmax(-1)).float().mean()
        perplexity = logprobs.gather(2, passages[:, 1:, None].to(device)).mean().neg().exp()
        divergences = f"{divergence.mean():.4f} | {divergence.quantile(0.99):.3f}"
        print(f"| {name} | {divergences} | {agreement:.1%} | {perplexity:.3f} |", flush=True)


if __name__ == "__main__":
    main()
