"""Health checks, rollbacks and the persisted state. Scripts respond for the ranks."""

import asyncio
import json
import os
import time
from pathlib import Path

import pytest

from crossfeed.cluster.controller.groups import health_check
from crossfeed.cluster.controller.groups.group import Group, GroupRecord, RankRecord
from crossfeed.cluster.controller.groups.startup import torch_threads
from crossfeed.cluster.controller.model_resolver import ModelResolver, make_release
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.state.in_place import check_only_weights_differ
from crossfeed.cluster.controller.state.plan import describe_changes
from crossfeed.cluster.controller.state.release import OlderModels
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.operations import FailuresSection
from crossfeed.cluster.planning.engine_spec import ModelFacts
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.worker import EngineInfo
from tests.compatibility.frozen import restricted_to


def release(commit="a", draft=None, **settings):
    facts = ModelFacts(
        engine="native",
        model="m",
        commit=commit,
        dtype="float32",
        folder="m",
        vocab_size=9,
        eos_token_ids=[],
        max_context=9,
        capabilities=[],
        draft=draft,
    )
    return make_release(Deployment(model="m", **settings), facts, "cpu", 1)


def record(ranks):
    places = [RankRecord(node=f"node-{rank}") for rank in range(ranks)]
    return GroupRecord(name="decode-0", release=release(), built_for="decode", role="decode", ranks=places)


def failure_of(monkeypatch, *scripts):
    """Each rank sends its script's heartbeats, or what a function there returns, and then falls silent."""
    monkeypatch.setattr(health_check, "_INTERVAL_SECONDS", 0.02)
    group, received = Group(record(len(scripts)), "test"), []
    group.actors = [iter(script) for script in scripts]

    def rpc(rank, method, threads):
        future = asyncio.Future()
        if method == "heartbeat" and (heartbeat := next(group.actors[rank], None)):
            asyncio.get_running_loop().call_soon(
                lambda: future.set_result(heartbeat() if callable(heartbeat) else heartbeat)
            )
        return future

    group.rpc = rpc
    limits = FailuresSection(timeout=1.0, step_timeout=100.0)
    with pytest.raises(GroupFailure) as failure:
        asyncio.run(
            health_check.supervise(group, lambda: limits, lambda rank, heartbeat: received.append(heartbeat))
        )
    return failure.value, received


def test_a_slow_step_is_no_failure_but_silence_is(monkeypatch):
    slow = [Heartbeat(step_seconds=seconds) for seconds in (10, 50, 99)]
    failure, received = failure_of(monkeypatch, slow)
    assert received == slow
    assert "silent for 1 s" in str(failure)
    assert (failure.node, failure.silent) == ("node-0", True)


def test_a_hung_step_is_attributed_to_the_rank_that_the_others_wait_for(monkeypatch):
    waiting, hung = Heartbeat(step_seconds=102, waits_for_peers=True), Heartbeat(step_seconds=101)
    failure, _ = failure_of(monkeypatch, [waiting], [hung], [waiting])
    assert str(failure).startswith("rank 1 of decode-0")
    assert "failures.step_timeout" in str(failure)


def test_the_controllers_own_stall_is_not_held_against_a_rank():
    async def stall_then_hear():
        future, loop = asyncio.Future(), asyncio.get_running_loop()
        loop.call_soon(lambda: (time.sleep(1.1), loop.call_later(0.01, future.set_result, None)))
        return await health_check.wait_excluding_stalls(future, seconds=1)

    assert asyncio.run(stall_then_hear())


@pytest.mark.parametrize(
    ("settings", "replaced"),
    [
        ({"served_names": ["x"], "router": {"remote_prefill": "never"}, "decode": {"groups": 3}}, set()),
        ({"autoscaling": {"policy": "slo", "targets": {"ttft_p95": "2s", "itl_p95": "50ms"}}}, set()),
        ({"decode": {"ranks": 2}}, {"decode"}),
        ({"limits": {"max_running": 3}}, {"prefill", "decode"}),
        ({"commit": "b"}, {"prefill", "decode"}),
    ],
)
def test_a_change_replaces_only_the_groups_that_it_concerns(settings, replaced):
    assert {role for role in Role if release(**settings).builds[role] != release().builds[role]} == replaced


def test_a_rollout_is_rolled_back_by_its_own_groups_failures_alone():
    before = DesiredState.first(release()).scaled({Role.DECODE: 3})
    desired = before.applied(release(decode={"ranks": 2}))
    new, old = desired.release.builds[Role.DECODE], before.release.builds[Role.DECODE]
    for build in (old, old, desired.release.builds[Role.PREFILL], new):
        desired = desired.after_failure(build, "first")
    assert desired.release != before.release
    assert (
        desired.reached().after_failure(new, "later").after_failure(new, "later").release == desired.release
    )

    rolled_back = desired.after_failure(new, "second")
    assert (rolled_back.release, rolled_back.groups, rolled_back.change, rolled_back.reverted) == (
        before.release,
        before.groups,
        3,
        "second",
    )


def test_a_rollback_names_every_change_that_it_undid_even_after_the_next():
    applied = DesiredState.first(release()).applied(release(decode={"ranks": 2}))
    later = applied.scaled({Role.DECODE: 3}).rolled_back("broken").scaled({Role.DECODE: 2})
    assert later.rollback.model_dump() == {"first_change": 2, "last_change": 3, "cause": "broken"}
    assert (applied.change, later.change, later.reverted) == (2, 4, "")


def test_a_plan_gives_old_and_new_values_and_says_when_the_weights_change():
    old = DesiredState.first(release()).scaled({Role.DECODE: 3})
    assert describe_changes(old, old.applied(release(commit="b", failures={"timeout": "9s"}))) == [
        "change decode.groups: 3 -> 1",
        "change failures.timeout: 4s -> 9s",
        "change the weights: revision a -> b",
    ]
    assert describe_changes(old, old.applied(release(decode={"groups": 3}))) == []


def test_in_place_keeps_what_scale_has_set_and_is_refused_for_the_vllm_engine():
    def with_files(plain):
        return plain.model_copy(update={"small_files": {"tokenizer.json": "same"}})

    desired, new = DesiredState.first(with_files(release())).scaled({Role.DECODE: 3}), release(commit="b")
    for groups in (1, 3):
        check_only_weights_differ(desired, with_files(release(commit="b", decode={"groups": groups})))
    assert desired.applied_in_place(new, ["decode-0"]).groups == desired.groups
    with pytest.raises(SetupError, match=r"would change: decode\.groups;"):
        check_only_weights_differ(desired, with_files(release(commit="b", decode={"groups": 2})))
    vllm = new.model_copy(update={"facts": new.facts.model_copy(update={"engine": "vllm"})})
    with pytest.raises(SetupError, match="the vllm engine cannot load weights in place"):
        check_only_weights_differ(DesiredState.first(vllm), vllm)


def test_what_is_stored_reads_back_with_the_same_builds():
    group = record(2)
    group.engine_info = EngineInfo(9, 8, 4, {"dtype": "float32"})
    desired = DesiredState.first(release()).applied(release(failures={"transfer_timeout": "1500ms"}))
    state = PersistedState(desired=desired, started_with="file", groups=[group])
    restored = PersistedState.model_validate_json(state.model_dump_json(by_alias=True))
    assert restored == state
    assert restored.desired.release.builds == desired.release.builds


def test_the_persisted_state_keeps_its_keys():
    stored = json.loads((Path(__file__).parent / "persisted_state_v1.json").read_text())
    state = PersistedState.model_validate(stored)
    (group,) = state.groups
    assert (group.engine_info.page_size, group.ranks[0].info.host) == (8, "host")
    stored["groups"][0]["started"] += ["", "", None, False, {}, 0]  # a tuple gains its later fields' defaults
    stored["groups"][0]["ranks"][0]["survey"] += ["", []]
    assert restricted_to(stored, state.model_dump(mode="json", by_alias=True)) == stored


def test_a_roles_limits_replace_only_its_own_groups():
    def replaced(old, new):
        return [role for role in Role if release(**old).builds[role] != release(**new).builds[role]]

    assert replaced({}, {"prefill": {"max_step_tokens": 9}}) == [Role.PREFILL]
    assert replaced({}, {"limits": {"max_running": 9}}) == list(Role)
    assert replaced({}, {"prefill": {"groups": 0}}) == []
    assert replaced({"prefill": {"groups": 0}}, {"prefill": {"groups": 0, "max_step_tokens": 9}}) == list(
        Role
    )


def test_older_weights_are_kept_for_their_streams_but_not_for_good():
    old, new = release(), release(commit="b")
    models, busy = OlderModels([], now=0), [old.model_id]
    models.supersede(old, new, now=0, next_version=1)
    models.update(busy, busy, now=50, next_version=2, acked=1)
    models.update([], models.in_use(59, 10, busy), now=59, next_version=3, acked=2)
    assert (models.in_use(59, 10, busy), models.releases) == ([old.model_id], [old])
    models.update([], models.in_use(61, 10, busy), now=61, next_version=4, acked=1)
    assert models.releases == [old], "a router may still send it requests"
    models.update([], models.in_use(61, 10, busy), now=61, next_version=4, acked=3)
    assert models.releases == []


def test_a_draft_model_is_pinned_and_a_change_to_it_replaces_the_groups_but_not_the_model(tmp_path):
    def drafting(commit):
        draft = {"model": "d", "commit": commit, "folder": tmp_path}
        return release(draft=draft, speculation={"method": "eagle3", "model": "d", "revision": "main"})

    first, second, local = drafting("one"), drafting("two"), drafting(None)
    assert first.pinned.speculation.revision == "one"
    assert first.model_id == second.model_id and first.builds[Role.DECODE] != second.builds[Role.DECODE]
    check_files_unchanged = ModelResolver(False, False).check_files_unchanged
    check_files_unchanged(local)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SetupError, match="have changed"):
        check_files_unchanged(local)


def test_identical_bytes_are_the_same_model_also_for_the_next_controller(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content)
        os.utime(tmp_path / name, (0, next(times)))

    def resolved(resolver, current=None):
        facts = release().facts.model_copy(update={"commit": None, "folder": tmp_path})
        return make_release(Deployment(model="m"), facts, "cpu", 1, resolver.revisions, current)

    times, first, second = iter(range(99)), ModelResolver(False, False), ModelResolver(False, False)
    write("config.json", "{}"), write("model.safetensors", "weights")
    old = resolved(first)
    assert [asyncio.run(first.hash_next_file(old)) for _ in range(3)] == [True, True, False]
    state = PersistedState(
        desired=DesiredState.first(old), started_with="", model_files=first.files_of([old])
    )
    second.revisions.manifests = PersistedState.model_validate_json(state.model_dump_json()).model_files
    for resolver in (first, second):
        write("model.safetensors", "weights")
        resolver.check_files_unchanged(old)
        assert resolved(resolver, old) == old
        write("model.safetensors", "Weights")
        new = resolved(resolver, old)
        assert new.model_id != old.model_id
        with pytest.raises(SetupError, match="have changed"):
            resolver.check_files_unchanged(old)

    write("model.safetensors", "WEIGHTS")  # before it was hashed, so its hash must not become the revision's
    while asyncio.run(second.hash_next_file(new)):
        pass
    with pytest.raises(SetupError, match="have changed"):
        second.check_files_unchanged(new)


@pytest.mark.parametrize(
    "name", ["tiktoken.model", "encoding/encoding_dsv4.py", "additional_chat_templates/tool_use.jinja"]
)
def test_a_file_that_only_routers_read_is_part_of_the_model(tmp_path, name):
    resolver, file = ModelResolver(False, False), tmp_path / name
    model_ids = [in_folder(tmp_path, resolver).model_id]
    file.parent.mkdir(exist_ok=True)
    for content in ("one", "another"):
        file.write_text(content)
        model_ids.append((latest := in_folder(tmp_path, resolver)).model_id)
    assert len(set(model_ids)) == 3
    assert asyncio.run(resolver.hash_next_file(latest))
    os.utime(file, (0, 0))
    resolver.check_files_unchanged(latest)


def in_folder(folder, resolver):
    facts = release().facts.model_copy(update={"commit": None, "folder": folder})
    return make_release(Deployment(model="m"), facts, "cpu", 1, resolver.revisions)


def test_a_shard_that_cannot_be_read_is_a_refusal_and_does_not_end_the_controller(tmp_path):
    resolver = ModelResolver(False, False)
    resolver._fetch, pinned = lambda release: "spec", in_folder(tmp_path, resolver)
    (tmp_path / "model.safetensors").symlink_to("deleted")
    with pytest.raises(SetupError, match=r"cannot read the checkpoint: .*model\.safetensors"):
        asyncio.run(resolver.engine_spec(pinned))


def test_nothing_is_kept_of_the_files_of_earlier_steps_of_training(tmp_path):
    resolver = ModelResolver(False, False)
    for step in range(4):
        (folder := tmp_path / str(step // 2)).mkdir(exist_ok=True)
        (folder / "model.safetensors").write_text("w" * step)
        latest = in_folder(folder, resolver)
        assert asyncio.run(resolver.hash_next_file(latest))
        resolver.retain([latest])
        assert [len(each) for each in vars(resolver.revisions).values()] == [1, 1]


def test_a_group_keeps_its_token_budget_when_later_ones_are_colocated():
    resolver, old, new = ModelResolver(False, False), release(), release(router={"remote_prefill": "never"})
    resolver._fetch = lambda release: release.deployment
    assert old.builds == new.builds
    assert [asyncio.run(resolver.engine_spec(each)) for each in (new, old)] == [
        new.deployment,
        old.deployment,
    ]


@pytest.mark.parametrize(
    ("kind", "devices", "cores", "threads"),
    [("cuda", 1, 16, 1), ("cuda", 0.5, 16, 1), ("cpu", 4, 16, 4), ("cpu", 0.25, 16, 16), ("cpu", 4, 0, 1)],
)
def test_only_a_cpu_rank_has_several_torch_threads(kind, devices, cores, threads):
    placed = release().model_copy(update={"kind": kind, "devices_per_rank": devices})
    assert torch_threads(placed, cores) == threads
