"""Times vLLM's offline engine for `peer.py`. It runs in vLLM's environment, and reads bursts from stdin."""

import json
import sys
import time

from vllm import LLM, SamplingParams


def main() -> None:
    start = time.perf_counter()
    engine = LLM(**json.loads(sys.argv[1]))
    print("SECONDS", time.perf_counter() - start, flush=True)
    for prompts, options in map(json.loads, sys.stdin):
        sampling = SamplingParams(temperature=0, ignore_eos=True, **options)
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        print("SECONDS", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
