"""The state that the gRPC and HTTP servers share."""

from dataclasses import dataclass, field

from crossfeed.cluster.router.api.auth import Authenticator
from crossfeed.cluster.router.api.connections import ConnectionLimiter
from crossfeed.cluster.router.api.origins import OriginPolicy
from crossfeed.cluster.router.api.request_tracker import RequestTracker
from crossfeed.cluster.router.frontend.async_llm import AsyncLLM
from crossfeed.cluster.router.frontend.deployments import Deployments
from crossfeed.cluster.router.policy.replica_registry import matching_models
from crossfeed.proto import inference_pb2 as pb


@dataclass
class ServerState:
    deployments: Deployments
    llm: AsyncLLM
    auth: Authenticator
    origins: OriginPolicy
    tracker: RequestTracker
    connections: ConnectionLimiter = field(default_factory=ConnectionLimiter)
    draining: bool = False

    @property
    def ready(self) -> bool:
        """Whether new requests should come to this router."""
        return not self.draining and self.deployments.ready

    def models(self) -> list[pb.Model]:
        """Lists each name once, as its newest model has it. Raises RequestError while the cluster starts."""
        named: dict[str, pb.Model] = {}
        for model in matching_models(self.deployments.models, "", ""):
            for name in model.names:
                named.setdefault(
                    name, pb.Model(name=name, max_context=model.max_context, vocab_size=model.vocab_size)
                )
        return list(named.values())
