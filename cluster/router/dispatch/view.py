"""The controller's view of the cluster: read into routing's terms, and given back with the replicas' loads."""

from pathlib import Path

from crossfeed.cluster.deployment.routing import RouterSection
from crossfeed.cluster.router.frontend.backend import ServedModel
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaRegistry
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.proto.admin_pb2 import GroupStatus
from crossfeed.proto.control_pb2 import ClusterView


def read_settings(view: ClusterView) -> RouterSection:
    return RouterSection.model_validate_json(view.router_settings or "{}")


def read_models(view: ClusterView) -> list[ServedModel]:
    return [
        ServedModel(
            tuple(model.names),
            Path(model.folder),
            model.vocab_size,
            frozenset(model.eos_token_ids),
            model.max_context,
            model.id,
            frozenset(capability for capability in Capability if capability in model.capabilities),
        )
        for model in view.models
    ]


def read_groups(view: ClusterView) -> list[GroupSpec]:
    return [
        GroupSpec(
            group.status.name,
            Role(group.status.role),
            GroupState(group.status.state),
            group.model,
            tuple(group.addresses),
            group.page_size,
            group.max_running,
            group.transfer_format,
            lookahead=group.lookahead,
            pull_tokens_per_second=group.pull_tokens_per_second,
        )
        for group in view.groups
    ]


def group_statuses(view: ClusterView, fleet: ReplicaRegistry) -> list[GroupStatus]:
    statuses = []
    for described in view.groups:
        statuses.append(status := GroupStatus())
        status.CopyFrom(described.status)
        if (group := fleet.groups.get(status.name)) and status.ranks:
            first_ranks = status.ranks[:: max(1, len(status.ranks) // len(group.replicas))]
            for rank, replica in zip(first_ranks, group.replicas, strict=False):
                for field, value in replica.load._asdict().items():
                    setattr(rank, field, value)
    return statuses
