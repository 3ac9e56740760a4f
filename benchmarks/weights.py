"""The times to load a rank's weights, to start from storage and from a peer, and to load new weights in place.

python -m benchmarks.weights SHAPE|FOLDER [--device cuda] [--ranks 1] [--volume /dev/shm] [--cold]

A shape is one of benchmarks.serving, with random weights. A folder is only read. Two groups share the device,
each with a capped KV cache. With several --ranks, one is also killed and replaced. On a GPU, the first start compiles
whatever Triton's cache lacks.
"""

import argparse
import gc
import os
import re
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.serving import write
from benchmarks.shapes import RANK_SHAPES, SHAPES
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import PLATFORMS, Platform
from tests.support.parts import Cluster, Head

_SHAPE_NAMES = [*SHAPES, *RANK_SHAPES, "tiny"]
# On a GPU, enough for most models' whole context, so that the kernels are those of a default server.
_KV_TOKENS = {"cpu": 2048, "cuda": 2**18}


def report(what: str, figure: str, parts: str = "") -> None:
    print(f"| {what} | {figure} | {parts} |", flush=True)


def evict(folder: Path) -> None:
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_load(what: str, folder: Path, platform: Platform) -> None:
    """Includes building the layers, and allocating their memory."""
    checkpoint = Checkpoint(folder)
    platform.attach_thread()
    start = time.perf_counter()
    byte_count = checkpoint.load(checkpoint.natural_dtype, platform.device, SingleRank()).weight_bytes
    platform.attach_thread()
    seconds = time.perf_counter() - start
    report(what, f"{byte_count / seconds / 1e9:.2f} GB/s", f"{byte_count / 1e9:.2f} GB in {seconds:.2f} s")
    gc.collect()
    platform.empty_cache()


def report_start(what: str, log: str) -> None:
    """Reports the last start in the controller's log. The rest is processes, imports, NIXL and the test transfer."""
    total = float(re.findall(r"is ready(?: again)?, after (\S+) s", log)[-1])
    phases = re.findall(r"its slowest rank spent (.*)", log)[-1]
    rest = total - sum(map(float, re.findall(r"(\S+) s on", phases)))
    report(what, f"{total:.1f} s", f"{phases}, {rest:.1f} s on the rest")


def link_files(folder: Path, target: Path) -> Path:
    """To the controller, another folder is other weights."""
    target.mkdir()
    for file in folder.iterdir():
        (target / file.name).symlink_to(file)
    return target


def time_cluster(head: Head, folder: Path, scratch: Path, device: str, ranks: int) -> None:
    deployment = {
        "model": str(folder),
        "served_names": ["model"],
        "device": device,
        "cache": {"max_tokens": _KV_TOKENS[device]},
        "prefill": {"groups": 0},
        "decode": {"ranks": ranks},
        "failures": {"timeout": "30s"},
    }
    if device == "cuda":
        deployment["placement"] = {"devices_per_rank": 100 // (2 * ranks) / 100}
    with Cluster(head, deployment) as cluster, cluster.diagnosed():
        client = cluster.start().client
        report_start("A start from storage", cluster.controller.log)

        before = cluster.groups()[0].ranks[0].pid
        client.wait_until_settled(
            cluster.apply(model=str(link_files(folder, scratch / "next")), in_place=True)
        )
        if cluster.groups()[0].ranks[0].pid != before:
            raise SystemExit("the update in place failed")
        report_start("New weights in place", cluster.controller.log)

        client.wait_until_settled(client.scale(decode=2))
        if cluster.controller.log.count("pulled its weights from") != ranks:
            raise SystemExit("the pull failed")
        report_start("A start from a peer", cluster.controller.log)

        if ranks > 1:
            psutil.Process(before).kill()
            cluster.wait_until_settled(failed_groups=1)
            report_start("A killed rank's replacement", cluster.controller.log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=f"a folder, or one of {', '.join(_SHAPE_NAMES)}")
    parser.add_argument("--device", choices=PLATFORMS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=1, help="of each group")
    parser.add_argument("--volume", default="/dev/shm", help="where a shape is written")
    parser.add_argument(
        "--cold", action="store_true", help="evict the files from the page cache for one load"
    )
    arguments = parser.parse_args()
    is_shape, platform = arguments.model in _SHAPE_NAMES, PLATFORMS[arguments.device]
    if not (is_shape or Path(arguments.model).is_dir()):
        parser.error(f"{arguments.model} is neither a shape nor a folder")
    with tempfile.TemporaryDirectory(dir=arguments.volume) as name, Head(cpus=4) as head:
        scratch = Path(name)
        folder = write(arguments.model, scratch / "model") if is_shape else Path(arguments.model).resolve()
        if arguments.cold:
            evict(folder)
        time_load("A load from the volume" if arguments.cold else "A process's first load", folder, platform)
        time_load("A load from the page cache", folder, platform)
        time_cluster(head, folder, scratch, arguments.device, arguments.ranks)


if __name__ == "__main__":
    main()
