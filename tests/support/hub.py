"""A Hugging Face hub on loopback, with one model, a rate limit, and file transfers that can be made to go wrong.

It serves no model info, which on a mirror need not agree with the files.
"""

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
        self.range_bytes = 0  # sent for ranges that have an end, which are not among the fetches
        # By kind of request (revision, tree, HEAD or GET), the seconds for which it is answered with a 429.
        self.rate_limits, self._limited = {}, None
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def sleep(self, seconds):
        """Stands in for the client's time.sleep: the time passes only for the rate limit that it last met."""
        if self._limited:
            self.rate_limits[self._limited] -= seconds

    def seconds_limited(self, kind):
        seconds = max(0, int(self.rate_limits.get(kind, 0)))
        self._limited = kind if seconds else self._limited
        return seconds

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
        kind = "tree" if path.startswith("/api/") else "revision" if "/main/" in path else self.command
        if seconds := hub.seconds_limited(kind):
            self._send(429, headers={"RateLimit": f'"api";r=0;t={seconds}'})
        elif path == f"/api/models/{MODEL}/tree/{hub.commit}":
            self._send(200, json.dumps([_entry(*file) for file in hub.files.items()]).encode())
        elif match := re.fullmatch(f"/{MODEL}/resolve/(?:main|{hub.commit})/(.+)", path):
            if match[1] not in hub.files:
                self._send_error(404, "EntryNotFound")
                return
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                hub.range_bytes += len(content := hub.files[match[1]][int(span[1]) : int(span[2]) + 1])
                self._send(206, content)
                return
            (self._send_file if self.command == "GET" else self._send_metadata)(match[1])
        else:
            self._send_error(404, "RevisionNotFound" if MODEL in path else "RepoNotFound")

    do_HEAD = do_GET

    def _send_metadata(self, name):
        entry = _entry(name, self.server.files[name])
        headers = {"X-Repo-Commit": self.server.commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        self._send(200, length=entry["size"], headers=headers)

    def _send_file(self, name):
        hub, start = self.server, int(re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "bytes=0-"))[1])
        hub.fetches.append((name, start))
        fault, rest = hub.faults[name].pop(0) if hub.faults[name] else None, hub.files[name][start:]
        status = 206 if start else 200
        if isinstance(fault, int):
            self._send_error(fault, {403: "GatedRepo", 404: "EntryNotFound"}.get(fault, ""))
        elif fault == "whole":
            self._send(200, hub.files[name])
        elif fault == "corrupt":
            self._send(status, rest[:-1] + bytes([rest[-1] ^ 1]))
        elif fault in ("cut", "stall"):
            self._send(status, rest[: len(rest) // 2], length=len(rest))
            if fault == "stall":
                hub.stopped.wait()
        else:
            self._send(status, rest)

    def _send_error(self, status, code):
        self._send(status, headers={"X-Error-Code": code})

    def _send(self, status, body=b"", length=None, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
