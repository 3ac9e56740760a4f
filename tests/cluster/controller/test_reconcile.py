"""The controller's decisions, without Ray."""

import random

import pytest

from crossfeed.cluster.controller.state.failures import (
    FailureLog,
    GroupFailure,
    RankFailure,
    Symptom,
    root_cause,
)
from crossfeed.cluster.controller.state.plan import describe_steps
from crossfeed.cluster.controller.state.reconcile import (
    Eviction,
    Goal,
    GroupPhase,
    ObservedGroup,
    Verb,
    is_settled,
    preview,
    reconcile,
)
from crossfeed.core.protocol.roles import Role

PREFILL, DECODE = Role


def ready(name, **fields):
    return ObservedGroup(name, Role(name.split("-")[0]), GroupPhase.READY, "old")._replace(**fields)


def goal(prefill, decode, **fields):
    return Goal({PREFILL: prefill, DECODE: decode}, "old")._replace(**fields)


def act(groups, target, names):
    for verb, role, subject, _ in reconcile(list(groups.values()), target):
        if verb is Verb.START:
            name = f"{role}-{next(names)}"
            groups[name] = ObservedGroup(
                name, role, GroupPhase.STARTING, subject, current=subject == target.model
            )
        elif verb is Verb.STOP:
            del groups[subject]
        else:
            phase = GroupPhase.DRAINING if verb is Verb.DRAIN else GroupPhase.READY
            groups[subject] = groups[subject]._replace(phase=phase, emptied=False)


def advance_one(groups, rng):
    if waiting := [group for group in groups.values() if group.phase is not GroupPhase.READY]:
        group = rng.choice(waiting)
        groups[group.name] = (
            group._replace(phase=GroupPhase.READY)
            if group.phase is GroupPhase.STARTING
            else group._replace(emptied=True)
        )


@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (0, 1), (2, 1), (3, 0), (0, 2)])
def test_a_rollout_keeps_to_its_limits_in_any_order_of_events(surge, unavailable):
    for seed in range(200):
        rng, names = random.Random(seed), iter(range(100, 999))
        target = goal(
            rng.randint(0, 3),
            rng.randint(1, 4),
            model="new",
            max_surge=surge,
            max_unavailable=unavailable,
        )
        groups = {
            f"{role}-{n}": ready(f"{role}-{n}", current=False)
            for role in Role
            for n in range(target.groups[role])
        }
        for _ in range(200):
            act(groups, target, names)
            serving = [group for group in groups.values() if group.phase is GroupPhase.READY]
            for role, size in target.groups.items():
                assert sum(group.role is role for group in groups.values()) <= size + surge
                assert sum(group.role is role for group in serving) >= size - unavailable
            roles = {role for role in Role if target.groups[role]}
            paths = [{group.role for group in serving if group.model == model} for model in ("old", "new")]
            assert unavailable or roles in paths
            advance_one(groups, rng)
        assert is_settled(list(groups.values()), target)


def test_it_settles_after_any_run_of_failures_and_changes():
    for seed in range(300):
        rng, names, groups, target = random.Random(seed), iter(range(9999)), {}, goal(1, 2)
        for turn in range(160):
            if turn < 40 and groups and rng.random() < 0.4:
                victim = rng.choice(list(groups.values()))
                match rng.randrange(4):
                    case 0:
                        del groups[victim.name]
                    case 1:
                        groups[victim.name] = victim._replace(eviction=rng.choice(list(Eviction)))
                    case 2:
                        target = target._replace(
                            groups={PREFILL: rng.randint(0, 3), DECODE: rng.randint(0, 3)}
                        )
                    case 3:
                        target = target._replace(model=rng.choice(["old", "new"]))
                        groups = {
                            name: m._replace(current=m.model == target.model) for name, m in groups.items()
                        }
            act(groups, target, names)
            advance_one(groups, rng)
        assert is_settled(list(groups.values()), target), seed


def test_an_update_in_place_starts_no_group_and_leaves_each_roles_last_old_group_for_the_end():
    names = ("prefill-0", "prefill-1", "decode-0", "decode-1")
    groups, target = [ready(name, needs_update=True) for name in names], goal(2, 2, model="new")
    assert not is_settled(groups, target)
    assert [[action[::2] for action in actions] for actions in preview(groups, target) if actions] == [
        [(verb, name)]
        for name in ("prefill-0", "decode-0", "prefill-1", "decode-1")
        for verb in (Verb.DRAIN_TO_UPDATE, Verb.UPDATE)
    ]
    assert len(reconcile(groups, target._replace(max_unavailable=3))) == 3
    assert reconcile(groups, target._replace(fetched=False)) == []


def test_the_last_old_group_takes_new_weights_only_when_no_stream_needs_the_old():
    last = ready("decode-0", phase=GroupPhase.UPDATING, needs_update=True, emptied=True)
    target = goal(0, 1, model="new")
    assert reconcile([last], target._replace(older_models_in_use=["old"])) == []
    assert [action.verb for action in reconcile([last], target)] == [Verb.UPDATE]


def test_the_last_ready_group_is_not_updated_while_a_peer_starts():
    last, target = ready("decode-0", needs_update=True), goal(0, 2, model="new")
    peer = ready("decode-2", phase=GroupPhase.STARTING, model="new")
    assert [action.verb for action in reconcile([last], target)] == [Verb.START]
    assert reconcile([last, peer], target) == []
    for other in (peer._replace(phase=GroupPhase.READY), peer._replace(unplaced=True)):
        assert [action.verb for action in reconcile([last, other], target)] == [Verb.DRAIN_TO_UPDATE]


def test_shrinking_drains_the_least_busy_and_growing_again_calls_that_off():
    groups = [ready("decode-0", keep_score=5), ready("decode-1", keep_score=1)]
    assert describe_steps(preview(groups, goal(0, 1))) == [
        "drain decode-1: decode shrinks to 1",
        "stop decode-1",
    ]
    groups[1] = groups[1]._replace(phase=GroupPhase.DRAINING)
    assert describe_steps(preview(groups, goal(0, 2))) == ["keep decode-1"]


def test_a_plan_sums_up_repeated_steps():
    assert describe_steps(preview([], goal(1, 30))) == ["start a prefill group", "start 30 decode groups"]
    outdated = [ready(f"decode-{n}", current=False) for n in range(6)]
    names = "decode-0, decode-1, decode-2, decode-3 and 2 more"
    assert describe_steps(preview(outdated, goal(0, 6, max_surge=2))) == [
        "start 6 decode groups, 2 at a time",
        f"drain {names}, 2 at a time: the deployment has changed",
        f"stop {names}, 2 at a time",
    ]


def test_a_straggler_drains_only_once_its_replacement_is_ready():
    groups = [ready("decode-0", eviction=Eviction.STRAGGLER), ready("decode-1")]
    assert reconcile([*groups, ready("decode-2", phase=GroupPhase.STARTING, unplaced=True)], goal(0, 2)) == []
    assert [action[:3] for action in reconcile([*groups, ready("decode-2")], goal(0, 2))] == [
        (Verb.DRAIN, DECODE, "decode-0")
    ]


def test_failures_have_times_and_repeats_are_merged():
    log = FailureLog()
    for number, cause in enumerate(("died", "froze", "died", "died")):
        failure = GroupFailure(f"rank 1 of decode-{number} (pid {70 + number}) {cause}")
        log.record(0, DECODE, failure, 0, wall_time=60 * number)
    assert log.messages == [
        "1970-01-01 00:01:00 UTC: rank 1 of decode-1 (pid 71) froze",
        "1970-01-01 00:03:00 UTC: rank 1 of decode-3 (pid 73) died (3 times since 1970-01-01 00:00:00 UTC)",
    ]


def test_the_last_decode_group_makes_way_only_if_its_replacement_needs_its_devices():
    last, successor = ready("decode-0", eviction=Eviction.ASKED), ready("decode-1", phase=GroupPhase.STARTING)
    assert reconcile([last, successor], goal(0, 1)) == []
    assert [action.verb for action in reconcile([last, successor._replace(unplaced=True)], goal(0, 1))] == [
        Verb.DRAIN
    ]
    assert (
        reconcile([last._replace(eviction=Eviction.NODE), successor._replace(unplaced=True)], goal(0, 1))
        == []
    )


def test_older_weights_stay_or_come_back_while_a_stream_needs_them():
    target = goal(0, 1, model="new", older_models_in_use=["old"])
    new, old = (
        ready("decode-1", model="new"),
        ready("decode-0", current=False, phase=GroupPhase.DRAINING, emptied=True),
    )
    assert reconcile([new, old], target) == []
    assert [action[:3] for action in reconcile([new], target)] == [(Verb.START, DECODE, "old")]
    assert [action.verb for action in reconcile([new, old], target._replace(older_models_in_use=()))] == [
        Verb.STOP
    ]


def test_failed_starts_double_the_wait_and_hold_back_only_their_role():
    log, waits = FailureLog(), []
    for now in range(8):
        log.record(now, DECODE, GroupFailure("broken"), served_seconds=0)
        waits.append(log.backoff_left(now, DECODE, max_backoff=60))
    assert waits == [0, 2, 4, 8, 16, 32, 60, 60]
    assert [action.role for action in reconcile([], goal(1, 1, backing_off=[DECODE]))] == [PREFILL]
    assert log.backoff_left(8, PREFILL, max_backoff=60) == 0


def test_a_node_is_avoided_after_two_failures_or_briefly_after_a_silence():
    log = FailureLog()
    for now, node, silent in ((0, "a", False), (1, "b", False), (2, "a", False), (3, "c", True)):
        log.record(now, DECODE, GroupFailure("broken", node, silent), served_seconds=999)
    assert [log.nodes_to_avoid(now) for now in (4, 100, 700)] == [{"a", "c"}, {"a"}, set()]


def test_the_rank_that_died_is_the_root_cause_before_those_that_then_raised():
    raised = [
        RankFailure(Symptom.RAISED, 10.2, 0, "peer gone"),
        RankFailure(Symptom.RAISED, 10.1, 1, "out of memory"),
    ]
    assert root_cause(raised).rank == 1
    assert root_cause([*raised, RankFailure(Symptom.DIED, 0, 2, "died")]).rank == 2
