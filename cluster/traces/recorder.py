"""Writes a router's requests to a trace: lengths, times and hashes, and no text."""

import hashlib
import json
import logging
import queue
import secrets
import threading
from array import array
from collections.abc import Sequence
from pathlib import Path

from crossfeed.core.errors import SetupError

log = logging.getLogger(__name__)

FORMAT = "crossfeed-trace"
VERSION = 1
_BLOCK_TOKENS = 64
_MAX_WAITING = 10_000


class TraceRecorder:
    """Appends on a thread of its own. A slow or full disk costs lines of the trace, never a request."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("ab", buffering=0)
            self._write({"format": FORMAT, "version": VERSION, "block_tokens": _BLOCK_TOKENS})
        except OSError as error:
            raise SetupError(f"cannot write a trace to {path}: {error.strerror}") from None
        self._path = path
        self._key = secrets.token_bytes(32)  # never stored, so that a guessed prompt cannot be confirmed
        self._waiting: queue.Queue[tuple[float, Sequence[int], int, bytes] | None] = queue.Queue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="trace", daemon=True)
        self._thread.start()

    def record(
        self, arrived: float, prompt: Sequence[int], output_tokens: int, cache_salt: bytes = b""
    ) -> None:
        """`arrived` is in seconds since 1970. The prompt must not be changed afterwards."""
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put((arrived, prompt, output_tokens, cache_salt))
        else:
            self._drop("the disk is too slow")

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(timeout=5)
        if self._dropped:
            log.warning("%s lacks %d requests", self._path, self._dropped)

    def _run(self) -> None:
        with self._file:
            for arrived, prompt, output_tokens, cache_salt in iter(self._waiting.get, None):
                line = {
                    "time": round(arrived, 6),
                    "prompt_tokens": len(prompt),
                    "output_tokens": output_tokens,
                }
                try:
                    self._write({**line, "hash_ids": self._hashes(prompt, cache_salt)})
                except OSError as error:
                    self._drop(str(error.strerror))

    def _hashes(self, prompt: Sequence[int], cache_salt: bytes) -> list[int]:
        """The prefix hash of each full block. 48 bits survive a JSON reader that has only floats."""
        packed, size = array("i", prompt).tobytes(), 4 * _BLOCK_TOKENS
        state = hashlib.blake2b(hashlib.sha256(cache_salt).digest(), digest_size=6, key=self._key)
        hashes = []
        for end in range(size, len(packed) + 1, size):
            state.update(packed[end - size : end])
            hashes.append(int.from_bytes(state.digest()))
        return hashes

    def _write(self, values: dict[str, object]) -> None:
        """Appends a whole line, or nothing."""
        line, written = json.dumps(values).encode() + b"\n", 0
        try:
            while written < len(line):  # a full disk first cuts a write short, and fails only the next
                written += self._file.write(line[written:])
        except OSError:
            if written:
                self._file.truncate(self._file.tell() - written)
            raise

    def _drop(self, cause: str) -> None:
        if not self._dropped:
            log.warning("requests are missing from %s: %s", self._path, cause)
        self._dropped += 1
