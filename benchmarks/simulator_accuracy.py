"""The simulator against a live CPU cluster, on a trace that its profile was not measured on.

python -m benchmarks.simulator_accuracy [MODEL]
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.serving import CROSSFEED, serving

SETTINGS = {"device": "cpu", "dtype": "float32", "cache.max_tokens": 16384, "limits.max_step_tokens": 512}


def write_trace(path: Path, seed: int, seconds: float, rate: float, prompt: int, output: int) -> Path:
    """Poisson arrivals, with lengths spread log-normally about these medians."""
    draws, time, rows = random.Random(seed), 0.0, ["timestamp_s,prompt_tokens,output_tokens"]
    while time < seconds:
        lengths = (round(median * draws.lognormvariate(0, 0.6)) + 2 for median in (prompt, output))
        rows.append(",".join(map(str, [round(time, 3), *lengths])))
        time += draws.expovariate(rate)
    path.write_text("\n".join(rows))
    return path


def crossfeed(*arguments: object) -> Any:
    return json.loads(subprocess.check_output([*CROSSFEED, *map(str, arguments)]))


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    with tempfile.TemporaryDirectory() as name:
        fitting = write_trace(Path(name, "fitting.csv"), seed=1, seconds=45, rate=1.2, prompt=70, output=40)
        testing = write_trace(Path(name, "testing.csv"), seed=2, seconds=130, rate=1.0, prompt=120, output=24)
        profile = Path(name, "profile.json")
        with serving(model, *flags) as server:
            address = ["--address", server.address]
            crossfeed("bench", *address, "--trace", fitting, "--json")
            profile.write_text(json.dumps(crossfeed("profile", *address)))
            live = crossfeed("bench", *address, "--trace", testing, "--json")["summary"]
        simulated = crossfeed("simulate", model, *flags, "--trace", testing, "--profile", profile, "--json")

    print(f"{live['succeeded']} requests, and {live['failed']} failed\n")
    print("| ms | Live | Simulated | Error |\n|---|---|---|---|")
    for key, live_key in (("ttft", "ttft"), ("itl", "time_per_token")):
        for rank in ("p50", "p95"):
            measured, predicted = 1000 * live[live_key][rank], 1000 * simulated[key][rank]
            print(
                f"| {key.upper()} {rank} | {measured:.1f} | {predicted:.1f} | {predicted / measured - 1:+.0%} |"
            )


if __name__ == "__main__":
    main()
