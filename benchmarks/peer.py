"""vLLM's offline engine, in an environment of its own and on loopback."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
CPU_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
}
CPU_ARGUMENTS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**29}


class Vllm:
    def __init__(self, process: subprocess.Popen[str], detokenize: bool) -> None:
        self._process, self._detokenize = process, detokenize
        self.seconds_to_start = self._next_time()  # without its imports

    def seconds_to_generate(self, prompts: list[list[int]], output_len: int) -> float:
        options = {"max_tokens": output_len, "detokenize": self._detokenize}
        print(json.dumps([prompts, options]), file=self._process.stdin, flush=True)
        return self._next_time()

    def _next_time(self) -> float:
        for line in self._process.stdout:
            if line.startswith("SECONDS"):
                return float(line.split()[1])
            print(line, end="", file=sys.stderr)
        raise RuntimeError(f"vLLM ended with status {self._process.wait()}")


@contextmanager
def vllm(python: str, environment: dict[str, str], **arguments: object) -> Iterator[Vllm]:
    """`arguments` are those of `vllm.LLM`."""
    command = [python, "-P", str(Path(__file__).with_name("vllm_timer.py")), json.dumps(arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | _ENVIRONMENT | environment, **pipes) as process:
        yield Vllm(process, detokenize=not arguments.get("skip_tokenizer_init"))
        process.communicate()
