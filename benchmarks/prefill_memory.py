"""How the memory of a prefill grows with the prompt, for each family at tiny widths, on the CPU.

python -m benchmarks.prefill_memory [FAMILY]...

At these widths the weights and the cache are small, so anything quadratic would stand out: one
float32 for each pair of 20,000 tokens is 1.6 GB.
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

from crossfeed.models.platform import CPU
from tests.support.one_process import OneProcess
from tests.support.tiny import CONFIGS, random_prompt, write_checkpoint

SHORT, LONG = 2_000, 20_000


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(folder: Path, length: int) -> int:
    """By how much the resident memory rises during the prefill, the cache included."""
    engine = OneProcess(
        folder, cache_tokens=length + 512, max_step_tokens=CPU.default_max_step_tokens, poison=False
    )
    engine.generate((random_prompt(16), 1))  # pages in the libraries' code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    engine.generate((random_prompt(length), 1))
    return status_bytes("VmHWM") - before


def main() -> None:
    print(f"| Family | MB at {SHORT:,} tokens | MB at {LONG:,} | Ratio (linear: at most {LONG // SHORT}) |")
    print("|---|---|---|---|")
    fresh_processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as root, fresh_processes:
        for family in sys.argv[1:] or CONFIGS:
            folder = write_checkpoint(family, Path(root, family), max_position_embeddings=2 * LONG)
            short, long = (fresh_processes.apply(peak_bytes, (folder, length)) for length in (SHORT, LONG))
            print(f"| {family} | {short / 1e6:.0f} | {long / 1e6:.0f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
