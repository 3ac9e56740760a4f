"""Checks and times a link, by pulling known bytes over it as KV is pulled."""

import queue
import time

import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import PROBE_BYTES, known_bytes
from crossfeed.workers.transfer.reader import Reader, Transfer
from crossfeed.workers.transfer.reads import ReadResult
from crossfeed.workers.worker import Probe

_GREETING_BYTES = 64 * 1024


def offer_probe(reader: Reader) -> bytes:
    return reader.agent.describe(reader.agent.probe_bytes).SerializeToString()


def read_probe(reader: Reader, offer: bytes, seconds: float) -> Probe:
    """Safe on any thread. Each call has memory of its own, which a read that never ends keeps."""
    source, deadline = Source.FromString(offer), time.monotonic() + seconds
    platform = reader.agent.platform
    landing = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device=platform.device)
    platform.attach_thread()  # also waits for the zeros, which must not overtake the read
    for length in (_GREETING_BYTES, PROBE_BYTES):  # the first pays for the connection
        ended: queue.Queue[ReadResult] = queue.Queue()
        reader.submit(Transfer(source, [ByteRange(0, 0, length)], landing, ended.put))
        try:
            result = ended.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise SetupError(f"a test transfer over NIXL did not end within {seconds:g} s") from None
        if result.error:
            raise SetupError(f"a test transfer over NIXL failed: {result.error}")
    if wrong := int((landing.cpu().numpy() != known_bytes(source.agent)).sum()):
        raise SetupError(f"a test transfer over NIXL changed {wrong} of its {PROBE_BYTES} bytes")
    return Probe(result.byte_count, result.seconds)
