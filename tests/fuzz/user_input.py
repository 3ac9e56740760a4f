"""Fuzz targets for traces, and for durations, sizes and bandwidths."""

import json
import math
import re
import tempfile
from pathlib import Path

from pydantic import TypeAdapter

from crossfeed.cluster.deployment import fields
from crossfeed.cluster.traces.files import read_trace
from crossfeed.core.errors import SetupError

QUANTITIES = [
    (fields.parse_duration, TypeAdapter(fields.Duration)),
    (fields.parse_size, TypeAdapter(fields.Size)),
    (fields.parse_bandwidth, TypeAdapter(fields.Bandwidth)),
]


def read(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return read_trace(Path(file.name))


def traces(data):
    """A file is refused with a line's number, or gives sound requests, which read the same once written again."""
    try:
        trace = read(data)
    except SetupError as error:
        assert re.search(r"line \d+: |no requests", str(error)), error
        return
    times = [request.time for request in trace.requests]
    assert times[0] == 0 and times == sorted(times) and math.isfinite(times[-1] + trace.started)
    assert trace.block_tokens >= 1
    assert all(1 <= count < 2**31 for request in trace.requests for count in request[1:3])
    if times[-1] < 10**6:
        names = ("timestamp_s", "prompt_tokens", "output_tokens", "hash_ids")
        lines = [json.dumps(dict(zip(names, request, strict=True))) for request in trace.requests]
        assert sorted(read("\n".join(lines).encode()).requests) == sorted(trace.requests)


def trace_seeds():
    header = "TIMESTAMP,ContextTokens,GeneratedTokens"
    for first, second in [
        ("2023-11-16 23:59:58.5000000", "2023-11-17T00:00:01+01:00"),
        ("16/11/2023 23:59:58,5", "17.11.23 00:00:01 UTC"),
        ("Nov 16, 2023 11:59:58 PM -0500", "Friday 17th November 2023 5h 00:01"),
        ("1700179198,5", "1.700179201e9"),
        ("1.5s", "2500 ms"),
    ]:
        yield f'Title\n{header},Note\n"{first}","1,200",10,"a\nb"\n# c\n"{second}",30,8.0\n'.encode()
    yield f"{header}\n1700179198500,1,2\n".replace(",", "\t").encode("utf-16")
    yield b"timestamp;input_length;output_length;hash_ids\n0;1200;10;[0, 1]\n2500;700;8;0 3"
    yield b'[{"timestamp": 0, "input_length": 9, "output_length": 1e1, "hash_ids": [0, 1e30]},\n// a\n]'
    yield (
        b'{"format": "crossfeed-trace", "version": 1, "block_tokens": 64}\n'
        b'{"time": 1700179198.5, "prompt_tokens": 70, "output_tokens": 1, "hash_ids": [12]}\n{"time": 17'
    )


def quantities(data):
    """A text is refused in our own words, or gives a finite value, which survives being written and read again."""
    text = data.decode(errors="ignore")
    for parse, adapter in QUANTITIES:
        try:
            value = parse(text)
        except ValueError as error:
            assert re.search("^should be |needs a unit", str(error)), error
            continue
        assert 0 <= value < math.inf
        assert parse(f" {text}\n") == value
        assert math.isclose(parse(adapter.dump_python(value)), value, rel_tol=1e-12, abs_tol=1e-300)
        if term := re.fullmatch(r"([\d.]+(?:[eE][-+]?\d+)?)([^\d.]+)", text.strip()):
            unit, rounding = parse("1" + term[2]), 1 if isinstance(value, int) else 1e-9
            assert math.isclose(value, float(term[1]) * unit, abs_tol=rounding)


def quantity_seeds():
    yield from (
        text.encode() for text in ("0.", "1h 30m", "2.5e3 µs", ".5 Seconds", "1e999d", "9" * 400 + "s")
    )
    yield from (b"64 GiB", b"500MB", b"64Gi", b"1e-3 B", b"1 GB/s", b"1e999 Gbit/s", b"9 kbps")
