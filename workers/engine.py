"""The interface between a replica's gRPC server and its engine, native or vLLM."""

from collections.abc import Callable
from typing import Protocol

from crossfeed.core.protocol.events import EngineOutputs, KVTransferMessage
from crossfeed.core.protocol.request import EngineRequest

# May be called from any thread, and must not block.
OutputCallback = Callable[[EngineOutputs], None]


class Engine(Protocol):
    """An engine runs its own loop. The other methods may be called from any thread, and return at once."""

    def run(self, report: OutputCallback) -> None:
        """Serves until `stop`. An exception means that the replica is lost."""

    def stop(self) -> None: ...

    def submit(self, request: EngineRequest) -> None:
        """Adds a request, which ends with Finished, Failed or a `cancel`. Prefill reports no end of a handoff."""

    def cancel(self, request_id: int) -> None:
        """Frees whatever the request holds. An unknown id is ignored."""

    def deliver(self, message: KVTransferMessage) -> None:
        """Handles a message from the other end of a request's KV transfer."""

    def wake(self, round_number: int) -> None:
        """Joins a round of DP sync, for which another replica of the group is waiting."""
