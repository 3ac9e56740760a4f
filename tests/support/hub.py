"""A Hugging Face hub on loopback, with one model, whose file transfers can be made to go wrong."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "someone/tiny"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files  # bytes, by name
        self.commit = "a" * 40
        # By file, what happens to its next requests: cut, stall, corrupt, whole, or an HTTP status.
        self.faults = defaultdict(list)
        self.fetches = []  # (name, first byte)
        self.requests = 0
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def starts(self, name):
        return [start for fetched, start in self.fetches if fetched == name]


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    if not name.endswith(".safetensors"):
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"oid": "0" * 40, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        if path in (f"/api/models/{MODEL}/revision/{revision}" for revision in ("main", hub.commit)):
            self._send(200, json.dumps({"id": MODEL, "sha": hub.commit}).encode())
        elif path == f"/api/models/{MODEL}/tree/{hub.commit}":
            self._send(200, json.dumps([_entry(*file) for file in hub.files.items()]).encode())
        elif match := re.fullmatch(f"/{MODEL}/resolve/{hub.commit}/(.+)", path):
            self._send_file(match[1])
        else:
            self._send(404, code="RevisionNotFound" if MODEL in path else "RepoNotFound")

    def _send_file(self, name):
        hub, start = self.server, int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"])[1])
        hub.fetches.append((name, start))
        fault, rest = hub.faults[name].pop(0) if hub.faults[name] else None, hub.files[name][start:]
        if isinstance(fault, int):
            self._send(fault, code="GatedRepo" if fault == 403 else "")
        elif fault == "whole":
            self._send(200, hub.files[name])
        elif fault == "corrupt":
            self._send(206, rest[:-1] + bytes([rest[-1] ^ 1]))
        elif fault in ("cut", "stall"):
            self._send(206, rest[: len(rest) // 2], length=len(rest))
            if fault == "stall":
                hub.stopped.wait()
        else:
            self._send(206, rest)

    def _send(self, status, body=b"", length=None, code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
