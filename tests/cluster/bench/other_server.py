"""Another maker's OpenAI-compatible server, as far as `bench` and `verify` can tell."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}
EVENTS = [
    {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    {"choices": [{"delta": {"content": "a"}}]},
    {"choices": [{"delta": {"reasoning_content": "b c"}}]},
    {"choices": [{"delta": {}, "finish_reason": "length"}]},
    USAGE,
]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({"data": [{"id": "other", "max_model_len": 200}]} if self.path == "/v1/models" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self._send(self.server.answer(body))

    def _send(self, answer):
        """An error's status, a body, or a list of events."""
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        if isinstance(answer, list):
            text = (
                ": hello\n\n"
                + "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in answer)
                + "data: [DONE]\n\n"
            )
        else:
            text = json.dumps({"error": {"message": "refused"}} if isinstance(answer, int) else answer)
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.seen, server.answer = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            lambda body: EVENTS,
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
