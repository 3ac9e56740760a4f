"""Translates the controller's ClusterView for the policy, and adds the replicas' loads to its status."""

from pathlib import Path

from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaRegistry, ServedModel
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto.admin_pb2 import GroupStatus


def read_settings(view: pb.ClusterView) -> RouterSection:
    return RouterSection.model_validate_json(view.router_settings or "{}")


def read_model(model: pb.ServedModel) -> ServedModel:
    return ServedModel(
        tuple(model.names),
        Path(model.folder),
        model.vocab_size,
        frozenset(model.eos_token_ids),
        model.max_context,
        model.id,
        frozenset(capability for capability in Capability if capability in model.capabilities),
    )


def read_groups(view: pb.ClusterView) -> list[GroupSpec]:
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
            max_graph_tokens=group.status.max_graph_tokens
            if group.status.HasField("max_graph_tokens")
            else None,
            slowdowns=dict(group.slowdowns),
            has_ring_buffers=group.has_ring_buffers,
            extra_decode_tokens=group.extra_decode_tokens,
        )
        for group in view.groups
    ]


def group_statuses(view: pb.ClusterView, registry: ReplicaRegistry) -> list[GroupStatus]:
    statuses = []
    for described in view.groups:
        statuses.append(status := GroupStatus())
        status.CopyFrom(described.status)
        if (group := registry.groups.get(status.name)) and status.ranks:
            status.only_prompts_in_graphs = registry.keeps_prompts_off(group.spec)
            drivers = status.ranks[:: max(1, len(status.ranks) // len(group.replicas))]
            for rank, replica in zip(drivers, group.replicas, strict=False):
                for field, value in replica.load._asdict().items():
                    setattr(rank, field, value)
    return statuses
