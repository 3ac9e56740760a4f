"""The times to load, pull and update a rank's weights, and to replace a lost rank, on a random MoE model.

    python -m benchmarks.weights [--layers 8] [--device cpu] [--folder DIR]

`--folder` is where the checkpoint is written, and so the volume that is measured.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import psutil

from crossfeed.models.checkpoint import Checkpoint, read_ahead
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import PLATFORMS
from tests.support.parts import Cluster, Head
from tests.support.random_model import RandomCheckpoint
from tests.support.tiny import CONFIGS, write_tensors


def write_model(folder, layers):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_attention_heads": 16,
    }
    config = CONFIGS["granite"] | sizes | {"num_key_value_heads": 4, "num_hidden_layers": layers}
    config |= {"torch_dtype": "bfloat16"}
    return write_tensors(folder, config, dict(RandomCheckpoint(config).tensors(PLATFORMS["cpu"].device)))


def evict(folder):
    with (folder / "model.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_speed(folder, platform, is_cold, reads_ahead):
    if is_cold:
        evict(folder)
    with nullcontext() if reads_ahead else patch.object(read_ahead, "fill_page_cache", lambda piece: None):
        start = time.perf_counter()
        model = Checkpoint(folder).load("bfloat16", platform.device, SingleRank())
        platform.attach_thread()
    return model.weight_bytes / (time.perf_counter() - start) / 1e9


def time_cluster(folder, device):
    def report(what, pattern):
        print(f"{what}: {re.findall(pattern, cluster.controller.log)[-1]} s", flush=True)

    deployment = {"model": str(folder), "device": device, "cache": {"max_tokens": 2048}}
    deployment |= {"prefill": {"groups": 0}, "decode": {"ranks": 2}, "failures": {"timeout": "30s"}}
    with Head(cpus=4) as head, Cluster(head, deployment) as cluster:
        client = cluster.start().client
        report("a group of two ranks, from storage", r"is ready, after (\S+) s")
        client.wait_until_settled(client.scale(decode=2))
        report("from a peer", r"is ready, after (\S+) s")
        report("  of which the pull", r"pulled its weights from \S+ in (\S+) s")
        psutil.Process(cluster.groups()[0].ranks[0].pid).kill()
        cluster.wait_until_settled(failed_groups=1)
        report("after a rank is killed", r"is ready(?: again)?, after (\S+) s")
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\1\0")
        client.wait_until_settled(cluster.apply(in_place=True))
        report("new weights in place, for each group", r"is ready again, after (\S+) s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--device", choices=PLATFORMS, default="cpu")
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = write_model(Path(name), arguments.layers)
        print(f"{(folder / 'model.safetensors').stat().st_size / 1e9:.2f} GB")
        for is_cold in (True, False):
            speeds = {True: [], False: []}
            for reads_ahead in [True, False] * 5:
                speeds[reads_ahead].append(
                    load_speed(folder, PLATFORMS[arguments.device], is_cold, reads_ahead)
                )
            ahead, plain = map(statistics.median, speeds.values())
            source = "the volume" if is_cold else "the page cache"
            print(f"from {source}: {ahead:.2f} GB/s with read-ahead, {plain:.2f} without", flush=True)
        time_cluster(folder, arguments.device)


if __name__ == "__main__":
    main()
