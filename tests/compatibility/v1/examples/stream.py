"""Streams an answer. With several addresses, it goes on even if its router dies.

CROSSFEED_ADDRESS=router-a:50051,router-b:50051 python examples/stream.py
"""

import crossfeed

with crossfeed.Client() as client:
    client.wait_until_ready(timeout=600)
    question: crossfeed.Message = {"role": "user", "content": "What is the capital of France?"}
    with client.stream_chat([question], temperature=0, max_tokens=32) as stream:
        for chunk in stream:
            print(chunk.text, end="", flush=True)
        summary = stream.answer().summary

print(f"\n{summary.usage.completion_tokens} tokens, the first after {summary.first_token_seconds:.2f} s")
