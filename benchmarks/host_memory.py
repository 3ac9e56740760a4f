"""The TTFT of a long prompt: computed, loaded from CPU offload (host memory), and cached on the device.

python -m benchmarks.host_memory [--shape granite-1b] [--tokens 32768]
python -m benchmarks.host_memory --model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --tokens 1024
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.shapes import SHAPES, write_shape
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.core.errors import format_bytes
from crossfeed.models.platform import CUDA
from tests.support.serving import Server, wait_for

DEVICE_PROMPTS, HOST_PROMPTS = 3, 8  # how many each tier holds


class TtftBenchmark:
    def __init__(self, model: str, device: str, tokens: int) -> None:
        """The caller must enter `server`, and wait until it is ready."""
        spec = resolve_spec(Deployment(model=model))
        state, self._vocabulary = spec.whole_state, range(10, spec.facts.vocab_size)
        self._tokens, self._reusable = tokens, (tokens - 1) // state.page_size * state.page_size
        self._kv_bytes = self._reusable // state.page_size * state.page_bytes
        pages = tokens // state.page_size + 1
        prompt_bytes = pages * state.page_bytes + state.ring_bytes * (tokens // 2048 + 1)
        self.server = Server(
            model,
            *("--prefill", "0", "--device", device),
            limits__max_running=64,
            limits__max_context=pages * state.page_size,
            cache__max_tokens=DEVICE_PROMPTS * pages * state.page_size,
            cache__host_memory=f"{HOST_PROMPTS * prompt_bytes}B",
        )

    def measure(self) -> dict[str, float]:
        """The first call warms up, and fills the device."""
        prompt, *others = (
            random.choices(self._vocabulary, k=self._tokens) for _ in range(2 + DEVICE_PROMPTS)
        )
        computed, cached = self._time(prompt, 0, 0), self._time(prompt, self._reusable, 0)
        for other in others:
            self._time(other, 0, 0)
        from_host = self._time(prompt, self._reusable, self._reusable)
        return {"computed": computed, "from host memory": from_host, "cached": cached}

    def report(self, rounds: int) -> None:
        measured = [self.measure() for _ in range(rounds)]
        print(f"{self._tokens:,} tokens, with {format_bytes(self._kv_bytes)} of KV:")
        computed = statistics.median(each["computed"] for each in measured)
        for name in measured[0]:
            median = statistics.median(seconds := [each[name] for each in measured])
            spread = f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}"
            print(f"  {name}: {median * 1e3:.1f} ms ({spread}), {computed / median:.1f}x")

    def _time(self, prompt: list[int], cached: int, from_host: int) -> float:
        server = self.server
        wait_for(lambda: not server.total("decode", "host_pages_held"), what="the copies to end")
        before = server.total("decode", "tokens_from_host")
        start = time.perf_counter()
        output = server.client.generate(prompt, max_tokens=1, temperature=0)
        seconds = time.perf_counter() - start
        found = output.summary.usage.cached_tokens, server.total("decode", "tokens_from_host") - before
        assert found == (cached, from_host), f"{found} tokens were cached and came from host memory"
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = parser.add_mutually_exclusive_group()
    models.add_argument(
        "--shape", choices=SHAPES, default="granite-1b", help="with random weights; needs a GPU"
    )
    models.add_argument("--model", help="a hub name or an absolute folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = arguments.model or write_shape(SHAPES[arguments.shape], Path(folder), CUDA.device)
        benchmark = TtftBenchmark(str(model), arguments.device, arguments.tokens)
        with benchmark.server:
            benchmark.server.wait_until_ready()
            benchmark.measure()
            benchmark.report(arguments.rounds)


if __name__ == "__main__":
    main()
