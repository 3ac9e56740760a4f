"""What a replica's gRPC server needs from an engine."""

from collections.abc import Callable
from typing import Protocol

from crossfeed.core.protocol.request import EngineOutputs, EngineRequest

# May be called from any thread, and must not block.
OutputCallback = Callable[[EngineOutputs], None]


class Engine(Protocol):
    """An engine runs its own loop. The other methods may be called from any thread, and return at once."""

    def run(self, report: OutputCallback) -> None:
        """Serves until `stop`. An exception means that the replica is lost."""

    def stop(self) -> None: ...

    def submit(self, request: EngineRequest) -> None:
        """The request ends with Finished or Failed, or by `cancel`. A prefill part that hands over needs `cancel`."""

    def cancel(self, request_id: int) -> None:
        """Frees whatever the request holds. An unknown id is ignored."""

    def deliver(self, request_id: int, message: bytes) -> None:
        """A Handoff from the replica that does the request's other part, or a Loan from one that borrows for it."""

    def wake(self, round_number: int) -> None:
        """Another replica of the group is waiting to step."""
