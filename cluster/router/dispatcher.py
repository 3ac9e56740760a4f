"""The backend that a real cluster gives the request path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crossfeed.cluster.router.backend import Order, ServedModel, TokenStream, matching_models
from crossfeed.cluster.router.fleet import Fleet
from crossfeed.cluster.router.flight import Flight
from crossfeed.cluster.router.pacer import Pacer
from crossfeed.core.roles import Role
from crossfeed.core.sampling import SamplingParams
from crossfeed.core.traffic import Traffic
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.proto.control_pb2 import ClusterView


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

    def update(self, view: ClusterView) -> None:
        self.fleet.update(view)

    @property
    def models(self) -> list[ServedModel]:
        return [
            ServedModel(
                tuple(m.names), Path(m.folder), m.vocab_size, frozenset(m.eos_token_ids), m.max_context, m.id
            )
            for m in self.fleet.view.models
            if m.max_context
        ]

    @property
    def ready(self) -> bool:
        return bool(self.models and self.fleet.fully_connected and self.fleet.pick(Role.DECODE))

    def choose_model(self, name: str = "", model_id: str = "") -> ServedModel:
        return matching_models(self.models, name, model_id)[0]

    def take_traffic(self) -> Traffic:
        return Traffic(0.0)

    def requests_by_model(self) -> dict[str, int]:
        return {}

    async def close(self) -> None:
        self.fleet.update(ClusterView())

    @contextmanager
    def open(self, order: Order | list[int], sampling: SamplingParams | None = None) -> Iterator[TokenStream]:
        prompt, sampling = (order.prompt, order.sampling) if isinstance(order, Order) else (order, sampling)
        assert sampling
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
            ready=bool(self.models) and all(fleet.pick(role) for role in needed),
            served_names=fleet.view.models[0].names if fleet.view.models else [],
            max_context=self.models[0].max_context if self.models else 0,
            groups=fleet.group_statuses(),
        )
