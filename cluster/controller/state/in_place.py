"""Which changes `apply --in-place` can make: other weights, and nothing else. Pure."""

from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.plan import leaves
from crossfeed.cluster.controller.state.release import Release
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role

_WEIGHT_KEYS = {"model", "revision", "speculation.model", "speculation.revision"}
_MAX_NAMES = 8


def can_update(old: Release, new: Release, built_for: Role) -> bool:
    """Whether a group of the `old` release is one of the `new` once it has loaded its weights."""
    draft = new.deployment.speculation.model_dump(include={"model", "revision"})
    speculation = old.deployment.speculation.model_copy(update=draft)
    updated = Release(
        deployment=old.deployment.model_copy(update={"speculation": speculation}),
        facts=old.facts.model_copy(update={"model": new.facts.model}),
        revision=new.revision,
        kind=old.kind,
        devices_per_rank=old.devices_per_rank,
        draft_revision=new.draft_revision,
    )
    return updated.builds[built_for] == new.builds[built_for] and old.small_files == new.small_files


def check_only_weights_differ(desired: DesiredState, new: Release) -> None:
    """Raises SetupError, naming the keys and files that differ. A role's `groups` may be the file's or `scale`'s."""
    old = desired.release
    for engine in (old.facts.engine, new.facts.engine):
        if engine != "native":
            raise SetupError(f"the {engine} engine cannot load weights in place; apply without --in-place")
    if not old.small_files:
        raise SetupError(
            "an earlier release of Crossfeed recorded this deployment; apply it once without --in-place"
        )
    stated, in_force, wanted = (
        dict(leaves(each.model_dump(mode="json")))
        for each in (old.deployment, desired.in_force, new.deployment)
    )
    names = [
        key
        for key in stated | wanted
        if key not in _WEIGHT_KEYS and wanted.get(key) not in (stated.get(key), in_force.get(key))
    ]
    names += [
        name
        for name in old.small_files | new.small_files
        if old.small_files.get(name) != new.small_files.get(name)
    ]
    if new.kind != old.kind:
        names.append("the device")
    if not names and not all(can_update(old, new, role) for role in Role):
        names.append("prefill.groups")  # without any, decode takes prefill's limits
    if names:
        more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
        raise SetupError(
            f"more than the weights would change: {', '.join(names[:_MAX_NAMES])}{more}; apply without --in-place"
        )
