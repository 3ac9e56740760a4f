import json
import random
import subprocess
import sys

import pytest

from crossfeed.cluster.traces.files import read_trace
from crossfeed.cluster.traces.recorder import TraceRecorder
from crossfeed.cluster.traces.trace import TraceRequest
from crossfeed.core.errors import SetupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = ["2023-11-16 23:59:58.5000000,1200,10\n", "2023-11-17 00:00:01.0000000,30,8\n"]
AZURE = HEADER + "".join(ROWS)
MOONCAKE = """\
{"timestamp": 0, "input_length": 1200, "output_length": 10, "hash_ids": [0, 1, 2]}
{"timestamp": 2500, "input_length": 700, "output_length": 8, "hash_ids": [0, 3]}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


def dated(first, second):
    return f'{HEADER}"{first}",1200,10\n"{second}",30,8\n'


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        AZURE.lower().replace("contexttokens", " Context Tokens "),
        f"Requests, in November\n\n{HEADER},,\n{ROWS[1]}\n{HEADER}{ROWS[0]}\n",
        AZURE.replace("1200", '"1,200"').replace(",8", ",8.0"),
        dated("16/11/2023 23:59:58.5", "17/11/2023 00:00:01"),
        dated("11/16/23 11:59:58.5 PM", "11/17/23 12:00:01 AM"),
        dated("Nov 16, 2023 23:59:58.5", "17 November 2023 00:00:01"),
        dated("2023-11-17T00:59:58.5+01:00", "2023-11-17T00:00:01Z"),
        dated(1700179198.5, 1700179201),
        dated("1700179198,5", 1700179201),
        f"Requêtes\n{HEADER[:-1]},Région\n{ROWS[0][:-1]},Zürich\n{ROWS[1]}".encode("latin-1"),
        f'{HEADER[:-1]},Note\n{ROWS[0][:-1]},"two, or\n\n# three lines\n"\n{ROWS[1]}',
        f'Note,{HEADER}"two\nlines",{ROWS[0]},{ROWS[1]}',
        f'{HEADER[:-1]},Note\n{ROWS[0][:-1]},"stray\n{ROWS[1][:-1]},stray"\n',
        f"# exported\n{AZURE}#{ROWS[0]}",
        dated(1700179198500, 1700179201000),
    ],
)
def test_azure_reads_the_same_however_it_was_saved(read, content):
    trace = read(content)
    assert trace.requests == [TraceRequest(0, 1200, 10), TraceRequest(2.5, 30, 8)]
    assert trace.started == 1700179198.5


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        MOONCAKE.upper().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        '{"format": "crossfeed-trace", "version": 1.0, "block_tokens": 512.0}\n' + MOONCAKE,
        "A title\n" + "\n".join(reversed(MOONCAKE.splitlines())),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2),
        'timestamp;input_length;output_length;hash_ids\n0;1200;10;[0, 1, 2]\n2500;700;8;"0 3"',
    ],
)
def test_mooncake_reads_the_same_however_it_was_saved(read, content):
    assert read(content).requests == [TraceRequest(0, 1200, 10, (0, 1, 2)), TraceRequest(2.5, 700, 8, (0, 3))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "no requests"),
        (HEADER, "no requests"),
        (b"\x1f\x8b\x08\x00\xff", "line 1: expected JSON lines, or a header"),
        (AZURE.replace("30", "-30"), "line 3: the prompt's length should be a whole number"),
        (AZURE.replace("1200", "1,200"), "line 2: 4 cells, but the header has 3"),
        (AZURE.replace("1200", "1.000"), "line 2: the prompt's length '1.000' may be 1 or 1000"),
        (AZURE.replace(",8", ","), "line 3: the output's length is missing"),
        (AZURE.replace("Tokens\n", "Tokens,timestamp\n"), "line 1: the column timestamp is repeated"),
        (dated("01/02/2024 10:00", "02/02/2024 10:00"), "line 2: in '01/02/2024 10:00' the day or the month"),
        (dated("59:58.5", "00:01.0"), "line 2: the time should be a date and time"),
        (f"{AZURE}#N/A,5,5", "line 4: the time should be a date and time"),
        (dated("1,250", 2).replace("STAMP", "STAMP_S"), "line 2: the time should be a number"),
        (dated(1700179198500, 2).replace("STAMP", "STAMP_S"), "line 2: the time 1700179198500 is too large"),
        (AZURE + ROWS[0].replace("2023", "2032"), "line 4: the time is 3,288.0 days after that of line 3"),
        (AZURE + ROWS[0].replace("2023", "2022"), "line 4: the time is 365.0 days before that of line 2"),
        (AZURE + ROWS[0].replace("-11-", "-12-"), "line 4: the time is 30.0 days after that of line 3"),
        (dated(f"2023-11-16 23:{'1' * 99}", 0), "line 2: the time should be a date and time"),
        (dated(0, 2500), "line 2: the time 0 has no unit"),
        (MOONCAKE.replace("700,", "700"), "line 2: not valid JSON"),
        (MOONCAKE.replace("[0, 3]", '["x"]'), "line 2: hash_ids should be a list of whole numbers"),
        (MOONCAKE.replace('"output_length": 8', '"input_length": 8'), "line 2: input_length is repeated"),
        (MOONCAKE.replace("output_length", "answer"), "line 1: no output field"),
        (
            '{"format": "crossfeed-trace", "version": 2}\n{"new": 1}',
            "line 1: this release reads crossfeed-trace version 1",
        ),
    ],
)
def test_what_cannot_be_read_for_certain_is_located_and_explained(read, content, expected):
    with pytest.raises(SetupError, match="trace") as caught:
        read(content)
    assert expected in str(caught.value)


def test_random_prompts_share_what_the_hashes_say(read):
    trace = read(MOONCAKE)
    first, second = (trace.prompt(index, range(5, 1000)) for index in (0, 1))
    assert (len(first), len(second)) == (1200, 700)
    assert first[:512] == second[:512]
    assert first[512:520] != second[512:520]
    assert min(first) >= 5 and max(first) < 1000


def test_a_recording_keeps_lengths_times_and_sharing_but_no_tokens(tmp_path):
    path, prompt = tmp_path / "trace.jsonl", random.Random(0).choices(range(10**5), k=200)
    recorder = TraceRecorder(path)
    recorder.record(1002.0, [*prompt[:130], *prompt[:70]], 7)
    recorder.record(1000.5, prompt, 5)
    recorder.record(1003.0, prompt, 9, cache_salt=b"another tenant")
    recorder.close()
    restarted = TraceRecorder(path)
    restarted.record(1004.0, prompt, 1)
    restarted.close()
    assert {key for line in path.read_text().splitlines() for key in json.loads(line)} == {
        *("format", "version", "block_tokens", "time", "prompt_tokens", "output_tokens", "hash_ids")
    }
    with path.open("a") as file:
        file.write('{"time": 10')  # as when the router is killed

    first, forked, salted, later = read_trace(path).requests
    assert [request[:3] for request in (first, forked, salted)] == [(0, 200, 5), (1.5, 200, 7), (2.5, 200, 9)]
    assert [a == b for a, b in zip(first.blocks, forked.blocks, strict=True)] == [True, True, False]
    assert not set(first.blocks) & {*salted.blocks, *later.blocks}, "the hashes are salted and keyed"


def test_a_trace_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(SetupError, match="cannot write a trace"):
        TraceRecorder(tmp_path / "absent" / "trace")


FILLS_THE_DISK = """
import pathlib, resource, sys, time
from crossfeed.cluster.traces.recorder import TraceRecorder

recorder, (_, hard) = TraceRecorder(pathlib.Path(sys.argv[1])), resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (180, hard))  # cuts a write short, as a full disk does
for arrived in (1, 2, 3):
    recorder.record(arrived, [0], 1)
while recorder._dropped < 2:
    time.sleep(0.01)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
recorder.record(4, [0], 1)
recorder.close()
"""


def test_a_full_disk_costs_only_the_requests_that_did_not_fit(tmp_path):
    command = [sys.executable, "-c", FILLS_THE_DISK, path := tmp_path / "trace"]
    assert "lacks 2 requests" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert [json.loads(line).get("time") for line in path.read_text().splitlines()] == [None, 1, 4]


RECORDED = '{"format": "crossfeed-trace", "version": 1, "block_tokens": 64}\n'
RECORD = '{"time": 100, "prompt_tokens": 70, "output_tokens": 1, "hash_ids": [12]}\n'


def test_a_recording_opens_wherever_a_record_was_cut_off(read, caplog):
    for cut in range(1, len(RECORD) - 1):
        for following in (RECORD, RECORDED + RECORD):  # from the same router, or from the next
            caplog.clear()
            assert len(read(RECORDED + RECORD + RECORD[:cut] + following).requests) == 2
            assert "line 3 has a record that was cut off" in caplog.text
    with pytest.raises(SetupError, match="line 2: not valid JSON"):
        read(RECORDED + RECORD.replace(",", ""))


def test_a_recording_with_a_long_gap_opens_with_a_warning(read, caplog):
    assert len(read(RECORDED + RECORD + RECORD.replace("100", str(100 + 365 * 86400))).requests) == 2
    assert "line 3: the time is 365.0 days after that of line 2" in caplog.text
