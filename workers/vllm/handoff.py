"""The KV handoff from prefill to decode, through vLLM's NixlConnector.

    prefill                               decode
    computes the prompt  -- offer -->     gives vLLM the request, and vLLM reads the pages
                         <-- release --   once the read has ended
    frees the pages      -- held -->      only now lets vLLM compute from them, or cache them

vLLM alone would use the pages as soon as it had read them, even if a cancel had freed them meanwhile.
Any message may be repeated, and a cancel ends either side at any point.
"""

import hashlib
import json
import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.kv_cache.transfer_plan import check_same_format
from crossfeed.core.protocol.events import Failed, KVTransferMessage, Transferred
from crossfeed.core.protocol.request import EngineRequest

REMOTE_DECODE = {"do_remote_decode": True}


def _message(request_id: int, **fields: object) -> KVTransferMessage:
    return KVTransferMessage(request_id, json.dumps(fields).encode())


def _fingerprint(request: EngineRequest) -> str:
    """Identifies a request in an offer, since vLLM cannot tell another request's transfer parameters from its own."""
    digest = hashlib.sha256(f"{request.id} {request.prompt_length} {request.cache_salt.hex()} ".encode())
    digest.update(array("i", request.tokens))
    return digest.hexdigest()


class VllmKVSender:
    """Prefill's side."""

    def __init__(self, scheduler: Scheduler, transfer_format: Mapping[str, str]) -> None:
        self._scheduler, self._format = scheduler, dict(transfer_format)
        self._held: dict[int, str] = {}  # to vLLM's id for the request
        self._freeing: set[str] = set()

    def __len__(self) -> int:
        return len(self._held)

    def offer(self, request: EngineRequest, vllm_id: str, parameters: dict[str, Any]) -> KVTransferMessage:
        self._held[request.id] = vllm_id
        return _message(request.id, offer=parameters, fingerprint=_fingerprint(request), format=self._format)

    def confirm_release(self, request_id: int) -> KVTransferMessage:
        """Safe on any thread, so that decode need not wait for prefill's step to end."""
        return _message(request_id, held=request_id in self._held)

    def forget(self, request_id: int) -> None:
        if vllm_id := self._held.pop(request_id, None):
            self._freeing.add(vllm_id)

    def end_leases(self) -> None:
        """Expires freed leases before each step, since decode's heartbeat can renew one. vLLM has no API for it."""
        self._freeing = {vllm_id for vllm_id in self._freeing if vllm_id in self._scheduler.requests}
        for vllm_id in self._freeing:
            self._scheduler.connector.connector_scheduler._reqs_need_send[vllm_id] = time.perf_counter()


@dataclass
class _RemoteRead:
    vllm_id: str
    tokens: int
    since: float  # when it last waited for pages, or its read ended
    done: Transferred | None = None  # from the end of the read


class VllmKVReceiver:
    """Decode's side."""

    def __init__(self, scheduler: Scheduler, transfer_format: Mapping[str, str], timeout: float) -> None:
        self._scheduler, self._format, self._timeout = scheduler, transfer_format, timeout
        self._reads: dict[int, _RemoteRead] = {}
        self._unclaimed_bytes = 0
        self.total_bytes = 0

    def accept(self, request: EngineRequest, vllm_id: str, message: dict[str, Any]) -> dict[str, Any]:
        """Returns vLLM's transfer parameters, which only it reads."""
        check_same_format(message["format"], self._format)
        if message["fingerprint"] != _fingerprint(request):
            raise RequestError("prefill offered the pages of another request", ErrorCode.UNAVAILABLE)
        self._reads[request.id] = _RemoteRead(vllm_id, len(request.tokens), time.monotonic())
        parameters: dict[str, Any] = message["offer"]
        return parameters

    def hold_ended_reads(self, connector_stats: Mapping[str, Any] | None) -> Iterator[KVTransferMessage]:
        """After each step, keeps ended reads from vLLM until prefill confirms them, and yields their releases.

        vLLM counts bytes by the step, so reads that end together split them by length.
        """
        moved = int(sum((connector_stats or {}).get("bytes_transferred", ())))
        self.total_bytes += moved
        self._unclaimed_bytes += moved
        arrived, now = self._scheduler.finished_recving_kv_req_ids, time.monotonic()
        ended = {request_id: read for request_id, read in self._reads.items() if read.vllm_id in arrived}
        tokens = sum(read.tokens for read in ended.values())
        for request_id, read in ended.items():
            arrived.remove(read.vllm_id)
            byte_count = self._unclaimed_bytes * read.tokens // tokens
            read.done, read.since = Transferred(request_id, byte_count, now - read.since), now
            yield _message(request_id, release=True)
        if ended or not self._reads:
            self._unclaimed_bytes = 0

    def expire(self) -> Iterator[Failed]:
        """Fails stalled transfers. vLLM shows no progress within a read, so the timeout is for the whole read."""
        now = time.monotonic()
        for request_id, read in list(self._reads.items()):
            if self._scheduler.requests[read.vllm_id].status is not RequestStatus.WAITING_FOR_REMOTE_KVS:
                read.since = now
            elif now - read.since > self._timeout:
                yield Failed(
                    request_id, ErrorCode.UNAVAILABLE, f"the KV transfer stalled for {self._timeout:g} s"
                )

    def awaits_confirmation(self, request_id: int) -> bool:
        return request_id in self._reads and self._reads[request_id].done is not None

    def end(self, request_id: int) -> Transferred | None:
        """Gives the request back to vLLM, to compute or to abort. It may have had nothing to read."""
        if (read := self._reads.pop(request_id, None)) is None:
            return None
        if read.done:
            self._scheduler.finished_recving_kv_req_ids.add(read.vllm_id)
        return read.done or Transferred(request_id, 0, 0.0)
