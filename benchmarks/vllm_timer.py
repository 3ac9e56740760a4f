"""Times vLLM's offline engine for `cpu_speed.py`. It runs in vLLM's own environment, and reads its job from stdin."""

import json
import sys
import time

from vllm import LLM, SamplingParams


def main() -> None:
    job = json.load(sys.stdin)
    engine = LLM(
        job["model"],
        dtype="float32",
        enforce_eager=True,
        max_model_len=1024,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**29,
    )
    sampling = SamplingParams(temperature=0, max_tokens=job["answer_length"], ignore_eos=True)
    seconds = []
    for prompts in job["rounds"]:
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    print("SECONDS", json.dumps(seconds))


if __name__ == "__main__":
    main()
