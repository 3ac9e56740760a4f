"""Greedy outputs from vLLM alone. As a program it reads {model: [prompt]} and writes {model: [output]}."""

import json
import os
import subprocess
import sys
from pathlib import Path

OUTPUT_TOKENS = 40
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # more would spin against each other on a busy machine
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def baseline_outputs(prompts, folder):
    file = folder / "outputs.json"
    file.write_text(json.dumps(prompts))
    subprocess.run([sys.executable, __file__, file], env=os.environ | _ENVIRONMENT, check=True)
    return json.loads(file.read_text())


def _generate(model, prompts):
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=512,
        kv_cache_memory_bytes=2**27,
    )
    sampling = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


if __name__ == "__main__":
    file = Path(sys.argv[1])
    asked = json.loads(file.read_text())
    file.write_text(json.dumps({model: _generate(model, prompts) for model, prompts in asked.items()}))
