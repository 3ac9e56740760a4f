"""How long the heaviest requests keep a router's event loop from its streams. It needs no cluster.

Run it on a quiet machine: python -m benchmarks.stalls
"""

import asyncio
import json
import time
import urllib.error
import urllib.request
from dataclasses import replace

from tests.support.scripted import ScriptedBackend, api_server

MILLION = 10**6
QUESTION = [{"role": "user", "content": "?"}]
HARD = {"properties": {f"p{part}": {"properties": {f"{n:x}": {} for n in range(2500)}} for part in range(4)}}
REQUESTS = {
    "a million tokens of text": {"prompt": " word" * MILLION},
    "a million token ids": {"prompt": [4000] * MILLION},
    "30 MB of text, refused": {"prompt": " word" * 6 * MILLION},
    "4,096 messages": {"messages": [{"role": "user", "content": " word" * 200}] * 4096},
    "a hard schema, refused": {"messages": QUESTION, "structured_outputs": {"json": HARD}},
    "echo of 30,000 tokens with logprobs": {"prompt": [4000] * 30_000, "echo": True, "logprobs": 2},
}


async def record_pauses(pauses):
    while True:
        before = time.monotonic()
        await asyncio.sleep(0.001)
        pauses.append(time.monotonic() - before)


def post(url, body):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as response:
            response.read()
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def main():
    backend, pauses = ScriptedBackend(), []
    backend.model = replace(backend.model, max_context=2**20)
    with api_server(backend) as front:
        front.start(front.server.prepare(backend.model)).result()
        watch = front.start(record_pauses(pauses))
        for name, fields in REQUESTS.items():
            url = front.url + ("/v1/completions" if "prompt" in fields else "/v1/chat/completions")
            body = json.dumps(fields).encode()
            backend.opened.clear()
            pauses.clear()
            began = time.monotonic()
            status = post(url, body)
            seconds = time.monotonic() - began
            print(f"{name:38} {status} after {seconds:5.2f} s, longest pause {1000 * max(pauses):4.0f} ms")
        watch.cancel()


if __name__ == "__main__":
    main()
