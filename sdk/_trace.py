"""Merges the ranks' profiler traces into one, in Chrome's trace event format."""

import gzip
import json
from collections.abc import Iterable
from typing import Any

from crossfeed.proto.admin_pb2 import RankTrace


def merge_traces(traces: Iterable[RankTrace]) -> str:
    """Puts all ranks on one time axis. Their process and flow ids collide, so each gets new ones."""
    merged: list[dict[str, Any]] = []
    processes: dict[tuple[int, object], int] = {}
    flows: dict[tuple[int, object], int] = {}
    base = None
    for trace in traces:
        document = json.loads(gzip.decompress(trace.gzipped_json))
        own_base = document.get("baseTimeNanoseconds", 0)
        base = own_base if base is None else base
        events = document["traceEvents"]
        # The profiler names a track for each possible GPU, and most stay empty.
        used = {event.get("pid") for event in events if event.get("ph") == "X"}
        labels = {e["pid"]: e["args"]["labels"] for e in events if e.get("name") == "process_labels"}
        for pid in sorted(used, key=str):
            number = processes[trace.rank, pid] = len(processes) + 1
            name = f"rank {trace.rank}: {labels.get(pid, pid)}"
            merged.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}})
        for event in events:
            if event.get("pid") in used and not str(event.get("name")).startswith("process_"):
                event["pid"] = processes[trace.rank, event["pid"]]
                event["ts"] = event.get("ts", 0) + (own_base - base) / 1000
                if "id" in event:
                    event["id"] = flows.setdefault((trace.rank, event["id"]), len(flows))
                merged.append(event)
    return json.dumps({"displayTimeUnit": "ms", "baseTimeNanoseconds": base, "traceEvents": merged})
