"""The deployments behind one router, and which of them a model name means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from crossfeed.cluster.router.frontend.backend import Backend
from crossfeed.cluster.router.metrics import DEFAULT, DeploymentMetrics
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto.admin_pb2 import GetStatusResponse


@dataclass(eq=False)
class RoutedDeployment:
    """One controller's deployment. It shares no queue, replica or metric with another."""

    backend: Backend
    address: str = ""  # of its controller
    metrics: DeploymentMetrics = DEFAULT
    admin: Callable[[], Any] = lambda: (
        None
    )  # the controller's AdminService, or None while that is unreachable
    known_as: set[str] = field(default_factory=set)  # so that a change that renames it can be followed

    @property
    def served_names(self) -> list[str]:
        return [name for model in self.backend.models for name in model.names]


class Deployments:
    """In the order of `--controller`. The first serves a request that names no model, and a name that two claim."""

    def __init__(self, members: Sequence[RoutedDeployment]) -> None:
        self._members = members
        self.connecting = False  # while a new router has yet to try each controller

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[RoutedDeployment]:
        return iter(self._members)

    @property
    def ready(self) -> bool:
        """Whether any is, so that one model's outage does not take the router out of its load balancer."""
        return not self.connecting and any(member.backend.ready for member in self)

    @property
    def models(self) -> list[ServedModel]:
        return [model for member in self for model in member.backend.models]

    def by_name(self) -> dict[str, RoutedDeployment]:
        """A deployment is named by its first served name or, while it has none of its own, by its address."""
        named, taken = {}, set()
        for member in self:
            name = next((name for name in member.served_names if name not in taken), member.address)
            named[name] = member
            member.known_as.update(member.served_names)
            taken.update(member.served_names)
        return named

    def serving(self, model: str) -> RoutedDeployment:
        """Finds a request's deployment, or raises RequestError."""
        if len(self) == 1 or not model:
            return self._members[0]
        for member in self:
            if model in member.served_names:
                return member
        raise self._not_found(model)

    def administered(self, model: str) -> tuple[str, RoutedDeployment]:
        """Finds an admin call's deployment, with its name. Raises RequestError."""
        named = self.by_name()
        if len(self) == 1:
            return named.popitem()
        if not model:
            raise RequestError(f"this router serves {', '.join(named)}: name one as the model", param="model")
        found = [item for item in named.items() if model in (item[1].address, *item[1].served_names)]
        found += [item for item in named.items() if model in item[1].known_as]
        if not found:
            raise self._not_found(model)
        return found[0]

    def status(self, model: str = "") -> GetStatusResponse:
        """A deployment's status, by default the first's. Raises RequestError."""
        name, member = self.administered(model or self._members[0].address)
        status = member.backend.status()
        if len(self) > 1:
            status.deployment, status.deployments[:] = name, self.by_name()
            status.warnings.extend(
                f"requests for {served} go to the deployment at {owner.address}, which has that name too"
                for served in dict.fromkeys(member.served_names)
                if (owner := self.serving(served)) is not member
            )
        return status

    def _not_found(self, model: str) -> RequestError:
        if not all(member.backend.models for member in self):
            message = f"model {model!r} is not served here now, but a deployment is starting or unreachable"
            return RequestError(message, ErrorCode.UNAVAILABLE)
        served = ", ".join(dict.fromkeys(name for member in self for name in member.served_names))
        return RequestError(f"model {model!r} is not served here; use {served}", ErrorCode.NOT_FOUND)
