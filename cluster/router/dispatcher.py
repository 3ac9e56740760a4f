"""The backend that a real cluster gives the request path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crossfeed.cluster.router.backend import ServedModel, TokenStream
from crossfeed.cluster.router.fleet import Fleet
from crossfeed.cluster.router.flight import Flight
from crossfeed.cluster.router.pacer import Pacer
from crossfeed.core.roles import Role
from crossfeed.core.sampling import SamplingParams
from crossfeed.proto.admin_pb2 import GetStatusResponse


class Dispatcher:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self.model: ServedModel | None = None
        self._pacer = Pacer()

    async def wait_for_cluster(self) -> None:
        """Sets `model` once the controller has started the groups, and each replica has answered."""
        fleet = self.fleet
        while not (fleet.view.models and fleet.view.models[0].max_context and fleet.fully_connected):
            await fleet.changed.wait()
            fleet.changed.clear()
        model = fleet.view.models[0]
        self.model = ServedModel(
            tuple(model.names),
            Path(model.folder),
            model.vocab_size,
            frozenset(model.eos_token_ids),
            model.max_context,
        )

    @contextmanager
    def open(self, prompt: list[int], sampling: SamplingParams) -> Iterator[TokenStream]:
        flight = Flight(self.fleet, self._pacer, prompt, sampling)
        try:
            flight.start_attempt()
            yield flight
        finally:
            flight.withdraw()

    def status(self) -> GetStatusResponse:
        fleet = self.fleet
        needed = list(Role) if fleet.remote_prefill == "always" else [Role.DECODE]
        return GetStatusResponse(
            ready=self.model is not None and all(fleet.pick(role) for role in needed),
            served_names=fleet.view.models[0].names if fleet.view.models else [],
            max_context=self.model.max_context if self.model else 0,
            groups=fleet.group_statuses(),
        )
