"""A quiet tenant's TTFT while another offers ten times the capacity, at the top priority.

    python -m benchmarks.tenants

The router and the schedulers are real, and time is simulated. A replica has 16 slots, and a step takes 20 ms, plus
1 ms for each prompt token and 2 ms for each decode. The quiet tenant offers a tenth of the capacity.
"""

import argparse

from tests.support.noisy_neighbor import compare

LAYOUTS = [(0, 1), (0, 4), (2, 4)]  # prefill and decode replicas
LENGTHS = [(200, 200), (2000, 100), (100, 1000)]  # mean prompt and output tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=300, help="of the quiet tenant, in each case")
    requests = parser.parse_args().requests
    print("prefill decode  prompt output   full  flooded  ratio  quiet: sent refused  noisy: refused")
    for prefill, decode in LAYOUTS:
        for prompt, output in LENGTHS:
            found = compare(prefill, decode, prompt, output, requests)
            print(
                f"{prefill:7} {decode:6} {prompt:7} {output:6} {found.full:5.2f}s {found.flooded:7.2f}s"
                f" {found.flooded / found.full:6.2f} {found.quiet_requests:12} {found.quiet_refused:7}"
                f" {found.noisy_refused:15}",
                flush=True,
            )


if __name__ == "__main__":
    main()
