"""Whether a stopped rank's KV pool leaves the GPU while a rank that read from it lives, and what a read then takes.

    python -m benchmarks.peer_memory
    UCX_CUDA_IPC_CACHE=y python -m benchmarks.peer_memory   # with UCX's own cache of mappings, to compare

Each peer is a process with a pool. Half exit, as after a drain, and half are killed. It needs a GPU to itself.
"""

import argparse
import multiprocessing
import queue
import statistics
import time

import torch

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.models.platform import CUDA
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.collectives import select_interface
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.reader import RangeRead, Reader

MIB = 2**20
PAGE_BYTES, PAGES = 32 * 70_272, 4096 // 32  # 4,096 tokens of DeepSeek V3
SCATTERED = [ByteRange(2 * page * PAGE_BYTES, page * PAGE_BYTES, PAGE_BYTES) for page in range(PAGES)]


def serve_pool(connection, pool_bytes, fill):
    connection.recv()
    pool = torch.full((pool_bytes,), fill, dtype=torch.uint8, device=CUDA.device)
    CUDA.attach_thread()
    agent = Agent(CUDA, pool)
    connection.send(agent.describe(pool).SerializeToString())
    connection.recv()


def read(reader, source, target):
    ended = queue.Queue()
    reader.submit(RangeRead(source, SCATTERED, target, ended.put))
    result = ended.get(timeout=30)
    assert result.error is None, result.error
    return result.seconds * 1e3


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=int, default=20)
    parser.add_argument("--pool-mib", type=int, default=2048)
    parser.add_argument("--wait", type=float, default=10, help="seconds for the memory to return")
    options = parser.parse_args(arguments)
    select_interface(LOOPBACK)
    context, peers = multiprocessing.get_context("fork"), []
    for fill in range(1, options.peers + 1):  # forked before this process uses CUDA
        ours, theirs = context.Pipe()
        process = context.Process(target=serve_pool, args=(theirs, options.pool_mib * MIB, fill), daemon=True)
        process.start()
        peers.append((process, ours))

    target = torch.zeros(PAGES * PAGE_BYTES, dtype=torch.uint8, device=CUDA.device)
    reader = Reader(Agent(CUDA, target))
    assert bool((target == 0).all())
    before = CUDA.free_memory()
    for _, connection in peers:
        connection.send("start")
    sources = [Source.FromString(connection.recv()) for _, connection in peers]
    first, later = [], []
    for fill, source in enumerate(sources, 1):
        first.append(read(reader, source, target))
        later += [read(reader, source, target) for _ in range(5)]
        assert bool((target == fill).all())
    medians = statistics.median(later), statistics.median(first)
    print("A read of 4,096 tokens: {:.2f} ms, and {:.1f} ms for a peer's first".format(*medians))
    print(f"{len(peers)} peers hold {(before - CUDA.free_memory()) // MIB:,} MiB", flush=True)

    for number, (process, connection) in enumerate(peers):
        process.kill() if number % 2 else connection.send("exit")
    for process, _ in peers:
        process.join()
    stopped = time.monotonic()
    while reader.agent.peers and time.monotonic() - stopped < options.wait:
        time.sleep(0.05)
    reader.stop()
    left = (before - CUDA.free_memory()) // MIB
    print(f"{time.monotonic() - stopped:.1f} s after they stopped, {left:,} MiB are still in use", flush=True)


if __name__ == "__main__":
    main()
