"""The policies: in simulated clusters where the outcome matters, and round by round where the rule does."""

import logging
import random
from itertools import groupby

import numpy as np
import pytest

from crossfeed.cluster.autoscaler import Autoscaler, ReplicaSize, ScalableGroup
from crossfeed.cluster.autoscaler.correction import CorrectionFactor
from crossfeed.cluster.autoscaler.costs import CostFit, StepModel
from crossfeed.cluster.autoscaler.demand import Demand
from crossfeed.cluster.autoscaler.estimator import NeedEstimator, _target_miss_rates
from crossfeed.cluster.autoscaler.members import RoleNeed
from crossfeed.cluster.autoscaler.resize import ResizePlan, ScalingHistory
from crossfeed.cluster.autoscaler.slo import _without_drift, within_budget
from crossfeed.cluster.autoscaler.spill import NO_SPILL
from crossfeed.cluster.simulator.hardware import Measured
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost, TrafficReport
from crossfeed.core.protocol.request import ReplicaLoad
from crossfeed.core.protocol.roles import GroupState, Role
from tests.support.simulated import SIZE, deployment, profile, simulate, traffic

PREFILL, DECODE = Role
SLO = {"autoscaling__policy": "slo", "autoscaling__targets": "{ttft_p95: 3s, itl_p95: 60ms}"}
TARGET = {
    "autoscaling__policy": "target",
    "autoscaling__prefill__hold": "{concurrency: 10}",
    "autoscaling__decode__hold": "{concurrency: 10}",
}


def moves(outcome):
    return [(change.action, change.role) for _, change in outcome.decisions]


class ScriptedCluster:
    """Groups that report whatever a test says, and that change only when it says so."""

    def __init__(self, prefill=(1,), decode=(1,), **settings):
        self.autoscaler, self.now = Autoscaler(deployment(**TARGET | settings)), 0
        self.groups = [
            ScalableGroup(f"{role}-{index}", role, GroupState.READY, Layout(replicas), ReplicaSize(**SIZE))
            for role, sizes in ((PREFILL, prefill), (DECODE, decode))
            for index, replicas in enumerate(sizes)
        ]

    def run(self, seconds, prefill=0, decode=0, routers=True, silent=(), held=0):
        """Each role's requests wait on its first replica. Stops at the first advice to change."""
        wanted = {role: sum(group.role is role for group in self.groups) for role in Role}
        for _ in range(seconds):
            self.now += 1
            if routers:
                self.autoscaler.observe_traffic(
                    self.now, TrafficReport(1, active=prefill + decode + held, held=held)
                )
            load = {PREFILL: prefill, DECODE: decode}
            for group in self.groups:
                if group.name not in silent:
                    heartbeat = Heartbeat(ReplicaLoad(running=load.pop(group.role, 0)))
                    self.autoscaler.observe_heartbeat(self.now, group.name, 0, heartbeat)
            advice = self.autoscaler.advise(self.now, self.groups, wanted)
            if advice.changes:
                break
        return advice


@pytest.mark.parametrize(
    "policy",
    [
        SLO | {"autoscaling__targets": "{ttft_p95: 5s}"},
        TARGET | {"autoscaling__prefill__hold": "{queue_depth: 4}"},
    ],
    ids=["slo", "target"],
)
def test_two_groups_at_70_percent_stay_two_for_an_hour(policy):
    settings = policy | {"autoscaling__start_time": "5m", "autoscaling__decode__max": 1}
    outcome = simulate(deployment("2x1", **settings), traffic((3600, 1.4, 980, 2)))
    assert moves(outcome) == []


@pytest.mark.parametrize(
    "costs",
    [
        {"per_step": 0.04, "per_prompt_token": 2e-5},
        {"per_step": 0.01, "per_prompt_token": 0, "per_prompt_step": 0.05},
    ],
    ids=["per_step", "per_prompt_step"],
)
def test_a_colocated_group_within_its_targets_stays_one_as_mixed_batches_pay_a_fixed_cost_once(costs):
    asked = deployment("0", **SLO | {"autoscaling__targets": "{ttft_p95: 3s, itl_p95: 80ms}"})
    outcome = simulate(asked, traffic((120, 8, 1000, 10)), profile(per_decode=1e-4, **costs))
    assert (moves(outcome), outcome.slo_attainment) == ([], 1)


@pytest.mark.parametrize("policy", [SLO, TARGET], ids=["slo", "target"])
def test_no_traffic_reaches_the_minimum(policy):
    advice = ScriptedCluster(prefill=[1] * 7, autoscaling__shrink="{after: 20s, step: 9}", **policy).run(30)
    assert (advice.groups[PREFILL], len(advice.drains)) == (1, 6)
    assert "no requests" in advice.changes[0].reason


@pytest.mark.parametrize(
    ("outage", "cause"), [({"routers": False}, "any router"), ({"silent": ["prefill-2"]}, "prefill-2")]
)
def test_lost_metrics_hold_the_size_and_say_so(outage, cause):
    cluster = ScriptedCluster(prefill=[1] * 7, autoscaling__shrink__after="20s")
    cluster.run(10)
    advice = cluster.run(600, **outage)
    assert advice.groups[PREFILL] == 7
    assert advice.status.warnings == [f"holding the size: no metrics from {cause}"]
    assert cluster.run(15).groups[PREFILL] == 7, "the outage does not count as a time without load"
    assert cluster.run(15).groups[PREFILL] == 6


def test_the_bounds_hold_without_metrics():
    cluster = ScriptedCluster(prefill=[1] * 3, autoscaling__prefill__max=2, autoscaling__decode__min=3)
    assert cluster.run(1, routers=False).groups == {PREFILL: 2, DECODE: 3}


def test_a_fivefold_burst_is_met_by_counting_the_work_that_waits():
    outcome = simulate(deployment(**SLO), traffic((120, 0.5, 1000, 8), (400, 2.5, 1000, 8)))
    time, first = next((time, change) for time, change in outcome.decisions if time > 120)
    assert (first.action, first.role) == ("grow", PREFILL)
    assert time < 135
    assert any("of work waiting" in change.reason for _, change in outcome.decisions)
    assert outcome.first_token[outcome.arrivals > 300].max() < 4
    assert outcome.failed == 0


def test_a_queue_alone_grows_a_role():
    """All arrive before there is a fit, so no rate is left to go by when there is one."""
    settings = SLO | {
        "autoscaling__grow__after": "30s",
        "autoscaling__window": "20s",
        "router__remote_prefill": "always",
    }
    outcome = simulate(deployment(**settings), traffic((1, 200, 1000, 2), (150, 0.2, 1000, 2)))
    assert ("grow", PREFILL) in moves(outcome)


@pytest.mark.parametrize("target", ["ttft_p95: 100ms", "itl_p95: 5ms"])
def test_an_impossible_target_warns_and_does_not_run_away(target):
    settings = SLO | {"autoscaling__targets": f"{{{target}}}", "autoscaling__max_gpus": 100}
    outcome = simulate(deployment(**settings), traffic((900, 0.5, 500, 40)))
    assert any(f"no size can meet {target.split(':')[0]}" in warning for warning in outcome.warnings)
    assert outcome.peak_gpus <= 5


def test_prompts_that_miss_anyway_do_not_stop_prefill_from_growing_for_the_rest():
    """The eight replicas are mostly idle, but each prompt waits for the steps of a long one."""
    requests = traffic((400, 0.6, 200, 2)).requests
    trace = Trace([r._replace(prompt_tokens=3000) if n % 8 == 7 else r for n, r in enumerate(requests)])
    settings = {"autoscaling__targets": "{ttft_p95: 1s}", "autoscaling__prefill__max": 4}
    fixed, scaled = (
        simulate(deployment("1x8", **settings, autoscaling__policy=policy), trace, profile((1, 8)))
        for policy in ("fixed", "slo")
    )
    assert any("no size can meet ttft_p95" in warning for warning in scaled.warnings)
    assert set(moves(scaled)) == {("grow", PREFILL)}
    assert scaled.slo_attainment > fixed.slo_attainment + 0.05


def test_a_backlog_whose_spill_would_cost_no_target_adds_no_group():
    settings = SLO | {
        "autoscaling__targets": "{ttft_p95: 20s, itl_p95: 200ms}",
        "router__max_prefill_backlog": 1000,
    }
    outcome = simulate(deployment(**settings), traffic((400, 0.5, 1000, 100)))
    assert (moves(outcome), outcome.slo_attainment) == ([], 1)


def backlog_seen_by_routers(trace, **settings):
    simulation = Simulation(deployment(**SLO | settings), trace, Measured(profile(), "test"))
    simulation.run()
    return simulation._registry.settings.spill_tokens


@pytest.mark.parametrize(
    ("settings", "backlog"),
    [
        ({}, NO_SPILL),  # a step with a chunk takes a second
        ({"autoscaling__targets": "{ttft_p95: 9s, itl_p95: 2s}"}, pytest.approx(8000, rel=0.05)),
        ({"autoscaling__targets": "{ttft_p95: 5s}"}, pytest.approx(4000, rel=0.05)),
        ({"autoscaling__prefill__max": 1}, pytest.approx(2000, rel=0.05)),
        ({"router__max_prefill_backlog": 32768}, 32768),
        ({"autoscaling__policy": "target"}, 32768),
    ],
)
def test_the_default_spill_follows_the_targets(settings, backlog):
    assert backlog_seen_by_routers(traffic((40, 1.5, 1000, 4)), **settings) == backlog


def test_a_backlog_within_the_ttft_target_does_not_slow_decode():
    settings = SLO | {"autoscaling__targets": "{ttft_p95: 100s, itl_p95: 60ms}"}
    trace = traffic((2, 1, 50, 1500), (10, 0, 0, 0), (1, 12, 4000, 50))
    default, explicit = (
        simulate(deployment(**settings | keys), trace)
        for keys in ({}, {"router__max_prefill_backlog": 32768})
    )
    assert default.slo_attainment == 1 > explicit.slo_attainment


def test_the_error_budget_is_split_between_the_roles_by_gpu_count():
    needs = {PREFILL: RoleNeed(1, "", {}, unavoidable_misses=0.03), DECODE: RoleNeed(1, "", {})}
    aims = _target_miss_rates(needs, ScriptedCluster(prefill=[3]).groups, CorrectionFactor(DECODE))
    assert aims == pytest.approx({PREFILL: 0.03 + 0.0135, DECODE: 0.0045})


@pytest.mark.parametrize(("misses", "left"), [(0, 0.045), (0.03, 0.015), (0.9, 0.00875)])
def test_prefill_gets_the_error_budget_that_decode_leaves(misses, left):
    needs, decode = dict.fromkeys(Role, RoleNeed(1, "", {})), CorrectionFactor(DECODE)
    decode.apply(needs[DECODE], 1, misses, target=0.01125, windows=100, requests=100)
    assert _target_miss_rates(needs, ScriptedCluster(prefill=[3]).groups, decode)[PREFILL] == pytest.approx(
        left
    )


@pytest.mark.parametrize(("allowed", "busy"), [(0.045, 0.95), (0.015, 0.9), (0, 0.85)])
def test_prefill_is_kept_less_busy_on_a_small_error_budget(allowed, busy):
    need = within_budget(RoleNeed(4 / 0.95, "", {}, min_groups=4 / 0.95), allowed)
    assert (need.groups, need.min_groups) == pytest.approx((4 / busy, 4 / busy))


@pytest.mark.parametrize(("max_groups", "grown"), [(8, {PREFILL}), (1, {DECODE})])
def test_prompts_that_spill_grow_decode_only_if_prefill_cannot(max_groups, grown):
    settings = SLO | {"autoscaling__prefill__max": max_groups, "router__max_prefill_backlog": 3000}
    outcome = simulate(deployment(**settings), traffic((120, 0.3, 1000, 8), (150, 1.4, 1000, 8)))
    assert {role for _, role in moves(outcome)} == grown


def test_long_outputs_grow_decode_and_not_prefill():
    outcome = simulate(deployment(**SLO), traffic((400, 2, 50, 300)))
    assert set(moves(outcome)) == {("grow", DECODE)}
    assert outcome.inter_token[outcome.arrivals > 300].max() < 0.06


def test_a_shift_to_long_outputs_switches_a_group():
    trace = traffic((100, 1.5, 1000, 8), (70, 0.5, 50, 8), (200, 1.5, 50, 300))
    outcome = simulate(deployment("3x1", **SLO, autoscaling__prefill__max=3), trace)
    assert moves(outcome)[0] == ("switch", DECODE)
    assert (outcome.peak_gpus, outcome.failed) == (4, 0)


def test_a_rising_load_is_met_a_start_ahead():
    ramp = traffic(*((30, 2 + step, 100, 30) for step in range(16)))
    outcome = simulate(deployment(**SLO, autoscaling__start_time="3m"), ramp)
    assert any("rising by" in change.reason for _, change in outcome.decisions)


def test_it_scales_to_zero_and_holds_requests_while_a_group_starts():
    settings = SLO | {"autoscaling__decode__min": 0, "autoscaling__shrink__after": "30s"}
    outcome = simulate(
        deployment("0", "0", **settings), traffic((5, 1, 50, 8), (600, 0, 0, 0), (5, 1, 50, 8))
    )
    assert moves(outcome) == [("grow", DECODE), ("shrink", DECODE), ("grow", DECODE)]
    assert outcome.decisions[0][1].reason == "requests are held"
    assert outcome.failed == 0
    assert 55 < outcome.first_token.min() < outcome.first_token.max() < 65
    assert outcome.gpu_hours < 300 / 3600


def test_a_spare_group_is_switched_before_one_is_started():
    advice = ScriptedCluster(prefill=[1, 1]).run(1, decode=30)
    assert advice.switches == [("prefill-1", DECODE)]
    assert advice.groups == {PREFILL: 1, DECODE: 3}
    assert not ScriptedCluster(prefill=[1, 1]).run(1, prefill=15, decode=30).switches
    assert not ScriptedCluster(prefill=[1, 1], autoscaling__switch_roles="no").run(1, decode=30).switches
    cluster = ScriptedCluster(prefill=[1, 1])
    cluster.groups = [group._replace(can_switch=False) for group in cluster.groups]
    assert not cluster.run(1, decode=30).switches


def test_a_switched_group_counts_by_its_own_layout():
    assert ScriptedCluster(prefill=[4, 4]).run(1, decode=45).groups == {PREFILL: 1, DECODE: 2}
    assert ScriptedCluster(decode=[1, 4]).run(400, decode=45).groups[DECODE] == 2


def test_the_budget_counts_draining_groups_and_is_named():
    cluster = ScriptedCluster(autoscaling__max_gpus=4)
    cluster.groups.append(ScalableGroup("old", PREFILL, GroupState.DRAINING, Layout()))

    cluster.autoscaler.observe_traffic(1, TrafficReport(1, active=90))
    cluster.autoscaler.observe_heartbeat(1, "decode-0", 0, Heartbeat(ReplicaLoad(running=90)))
    advice = cluster.autoscaler.advise(1, cluster.groups, {PREFILL: 1, DECODE: 1})
    assert advice.groups == {PREFILL: 1, DECODE: 2}
    assert "max_gpus is 4" in advice.status.warnings[0]


def test_growth_waits_out_its_window_and_keeps_to_its_step():
    cluster = ScriptedCluster(autoscaling__grow="{after: 10s, step: 2, every: 1m}")
    assert (cluster.run(99, decode=70).groups[DECODE], cluster.now) == (3, 11)
    assert (cluster.run(99, decode=70).groups[DECODE], cluster.now) == (3, 71)


def test_a_role_that_has_grown_keeps_its_size_for_a_while():
    cluster = ScriptedCluster(autoscaling__shrink="{after: 1s, cooldown: 100s}", autoscaling__window="1s")
    assert cluster.run(1, decode=15).groups[DECODE] == 2
    cluster.groups.append(cluster.groups[-1]._replace(name="decode-1"))
    assert (cluster.run(999, decode=1).groups[DECODE], cluster.now) == (1, 101)


@pytest.mark.parametrize(("growth", "left"), [(1, 2), (0.95, 1)])
def test_groups_stay_with_room_to_spare_unless_the_load_is_falling(growth, left):
    asked, history = deployment(**SLO, autoscaling__shrink__after="0s"), ScalingHistory()
    needs = {PREFILL: RoleNeed(0.5, "", {}), DECODE: RoleNeed(0.98, "", {}, growth=growth)}
    history.record_needs(0, needs, keep=0)
    resize = ResizePlan(0, asked, ScriptedCluster(decode=[1, 1]).groups, {PREFILL: 1, DECODE: 2}, lead=60)
    resize.follow(needs, history, window=60)
    assert resize.groups[DECODE] == left


@pytest.mark.parametrize(
    ("forecast", "growth", "left"),
    [(1.25, 0.98, 2), (1, 0.98, 3), (1.25, 1, 3)],
    ids=["never needed", "needed", "not yet falling"],
)
def test_the_cooldown_does_not_keep_a_group_that_only_a_forecast_needed(forecast, growth, left):
    asked, history = deployment(**SLO, autoscaling__shrink="{after: 10s, cooldown: 200s}"), ScalingHistory()
    for now, groups, rise in ((0, 1, 1), (300, 2.1, forecast), (320, 1.7, growth)):
        needs = {PREFILL: RoleNeed(0.5, "", {}), DECODE: RoleNeed(groups, "", {}, growth=rise)}
        history.record_needs(now, needs, keep=999)
    history.record_change(300, "grow", DECODE)
    groups = ScriptedCluster(decode=[1] * 3).groups
    resize = ResizePlan(400, asked, groups, {PREFILL: 1, DECODE: 3}, lead=60)
    resize.follow(needs, history, window=60)
    assert resize.groups[DECODE] == left


def test_a_scheduled_minimum_is_started_in_time():
    cluster = ScriptedCluster(autoscaling__schedule="[{start: '00:05', end: '01:00', decode: 3}]")
    cluster.autoscaler.observe_start(100)
    assert (cluster.run(999).groups[DECODE], cluster.now) == (3, 200)


def test_a_dry_run_only_advises_and_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("crossfeed"), "propagate", True)
    with caplog.at_level(logging.INFO, "crossfeed.cluster.autoscaler"):
        advice = ScriptedCluster(autoscaling__dry_run="yes").run(30, decode=30)
    assert (advice.groups[DECODE], advice.status.decode_groups) == (1, 3)
    assert dict(advice.status.decision_counts) == {"grow": 1}
    assert caplog.messages == [
        f"autoscaler (dry run): grow, to 3 decode groups: {advice.status.decisions[0].reason}"
    ]


def test_a_new_policy_applies_at_once_and_keeps_the_fit_unless_the_steps_change():
    cluster = ScriptedCluster(autoscaling__policy="fixed")
    assert cluster.run(1, decode=30).status is None
    with pytest.raises(SetupError, match="too few steps"):
        cluster.autoscaler.profile(1, None)
    for _ in range(9):
        cluster.autoscaler.observe_heartbeat(
            1, "decode-0", 0, Heartbeat(step_costs=[StepCost(0.05, 0, 4, 400)])
        )
    cluster.autoscaler.configure(deployment(**TARGET))
    assert cluster.run(1, decode=30).groups[DECODE] == 3
    assert cluster.autoscaler.profile(1, None).layouts[0].costs.seconds(0, 0, 4, 400) == pytest.approx(0.05)
    cluster.autoscaler.configure(deployment(**TARGET, speculation__method="ngram"))
    with pytest.raises(SetupError, match="too few steps"):
        cluster.autoscaler.profile(1, None)


def test_the_fit_recovers_costs_from_noisy_steps():
    truth, fit, draws = (
        StepModel(0.002, 0.003, 1e-5, 1e-9, 1e-5, 1e-8, ((12, 0.007),)),
        CostFit(),
        random.Random(0),
    )
    fit.add(0, [StepCost(30, 100, 0, 0, 5000), StepCost(9, 0, 1, 1, busiest=False)])  # compiling, and waiting
    for _ in range(2000):
        prompt, decodes = draws.choice([0, int(2 ** draws.uniform(5, 14))]), int(2 ** draws.uniform(0, 8))
        pairs, context = prompt * draws.randrange(20000), decodes * draws.randrange(1, 4000)
        seconds = truth.seconds(prompt, pairs, decodes, context) * draws.uniform(0.8, 1.2)
        fit.add(0, [StepCost(seconds, prompt, decodes, context, pairs)])
    for shape in [(0, 0, 1, 500), (0, 0, 200, 400_000), (100, 5000, 0, 0), (16000, 2e8, 8, 8000)]:
        assert fit.model().seconds(*shape) == pytest.approx(truth.seconds(*shape), rel=0.07)


def test_a_switched_group_counts_with_the_token_budget_that_it_was_built_with():
    def group(role, step_tokens):
        return ScalableGroup("", role, GroupState.READY, Layout(), ReplicaSize(8, step_tokens, 99, 4, 99))

    estimator, built = NeedEstimator(), [group(Role.PREFILL, 8192), group(Role.DECODE, 2048)]
    estimator.observe_sizes(built)
    assert [estimator.size(role, Layout()).max_step_tokens for role in Role] == [8192, 2048]
    estimator.observe_sizes([group(Role.PREFILL, 2048), *built])
    assert estimator.size(Role.PREFILL, Layout()).max_step_tokens == 2048


def corrected(role, *spells):
    """Each spell is (windows, miss rate, requests in a window). Returns the need after each window."""
    correction, need = CorrectionFactor(role), RoleNeed(4, "", {})
    return [
        correction.apply(need, 6 if misses else 5, misses, target=0.04, windows=1, requests=requests)
        for windows, misses, requests in spells
        for _ in range(windows)
    ]


@pytest.mark.parametrize(("later_requests", "held"), [(100, 15), (1000, 1)])
def test_the_headroom_from_an_overload_stays_until_its_misses_are_made_up(later_requests, held):
    raised, *calm = (need.groups for need in corrected(DECODE, (1, 0.8, 100), (30, 0, later_requests)))
    assert raised > 4.5 and calm.count(raised) == pytest.approx(held, abs=1) and calm[-1] < 4


def test_prefill_is_corrected_by_lasting_misses_and_hardly_by_one_overload_or_a_calm():
    overloaded = [need.groups for need in corrected(PREFILL, (6, 0.9, 100))]
    assert overloaded[0] < 4.2 and overloaded[-1] == 6
    assert 3.8 < corrected(PREFILL, (5, 0, 100))[-1].groups < 4


def test_the_warning_of_misses_lasts_through_lulls_and_ends_with_them():
    uneven = [(1, 0.3, 100), (1, 0, 100)] * 10
    warned = [bool(need.warnings) for need in corrected(DECODE, *uneven, (10, 0, 100))]
    assert [key for key, _ in groupby(warned)] == [False, True, False]


def test_a_warning_that_comes_and_goes_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("crossfeed"), "propagate", True)
    caplog.set_level(logging.WARNING, "crossfeed.cluster.autoscaler")  # `simulate` and `plan` raise it
    cluster = ScriptedCluster(autoscaling__decode__max=1, autoscaling__window="1s")
    warned = [bool(cluster.run(3, decode=load).status.warnings) for load in (30, 1, 30, 1)]
    assert (warned, len(caplog.messages)) == ([True, False, True, False], 1)
    cluster.run(601, decode=1)
    cluster.run(3, decode=30)
    assert len(caplog.messages) == 2


def test_drift_in_the_prompts_lengths_becomes_a_margin_and_is_not_replayed():
    arrivals, work = np.arange(1200) / 2, np.repeat([1.0, 3.0], 600)
    steady, margin = _without_drift(Demand(600, arrivals, work, 0, arrivals, work, 0, 0, 0), work, window=60)
    assert steady == pytest.approx(np.full(1200, 2))
    assert margin == pytest.approx(2 / 120**0.5, rel=0.1)  # two prompts a second, and 120 in a window
