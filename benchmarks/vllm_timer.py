"""Times vLLM's offline engine for `cpu_speed.py`. It runs in vLLM's environment, and reads prompts from stdin."""

import json
import sys
import time

from vllm import LLM, SamplingParams


def main() -> None:
    model, answer_length = sys.argv[1:]
    engine = LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        max_model_len=1024,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**29,
    )
    sampling = SamplingParams(temperature=0, max_tokens=int(answer_length), ignore_eos=True)
    for prompts in map(json.loads, sys.stdin):
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        print("SECONDS", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
