"""Checks and times a link, by reading a known pattern over it in the way that KV is read."""

import queue
import time

import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import PROBE_BYTES, probe_pattern
from crossfeed.workers.transfer.reader import RangeRead, Reader
from crossfeed.workers.transfer.reads import ReadResult
from crossfeed.workers.worker import Probe

_WARM_UP_BYTES = 64 * 1024


def offer_probe(reader: Reader) -> bytes:
    return reader.agent.describe(reader.agent.probe_bytes).SerializeToString()


def read_probe(reader: Reader, offer: bytes, seconds: float) -> Probe:
    """Reads and verifies a peer's pattern, on any thread. Each call has its own buffer, since a read may never end."""
    source, deadline = Source.FromString(offer), time.monotonic() + seconds
    platform = reader.agent.platform
    buffer = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device=platform.device)
    platform.attach_thread()  # also waits for the zeros, which must not overtake the read
    for length in (_WARM_UP_BYTES, PROBE_BYTES):  # the first pays for the connection
        ended: queue.Queue[ReadResult] = queue.Queue()
        reader.submit(RangeRead(source, [ByteRange(0, 0, length)], buffer, ended.put))
        try:
            result = ended.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise SetupError(f"a test transfer over NIXL did not end within {seconds:g} s") from None
        if result.error:
            raise SetupError(f"a test transfer over NIXL failed: {result.error}")
    if wrong := int((buffer.cpu().numpy() != probe_pattern(source.agent)).sum()):
        raise SetupError(f"a test transfer over NIXL changed {wrong} of its {PROBE_BYTES} bytes")
    return Probe(result.byte_count, result.seconds)
