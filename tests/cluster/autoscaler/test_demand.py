import numpy as np
import pytest

from crossfeed.cluster.autoscaler.demand import TrafficLog, forecast
from crossfeed.core.protocol.heartbeat import TrafficReport

WINDOW = LEAD = 60


def planned_rate(rates, prompts=(100,) * 360, outputs=(10,) * 360, burst=1):
    """Each argument has a value for each second. Returns the planned rate, and the forecast."""
    log, draws = TrafficLog(), np.random.default_rng(0)
    for now, (rate, prompt, output) in enumerate(zip(rates, prompts, outputs, strict=True)):
        count = burst * draws.poisson(rate / burst)
        lengths = [draws.exponential(mean, count).tolist() for mean in (prompt, output)]
        log.add(now, TrafficReport(1, prompt_tokens=lengths[0], output_tokens=lengths[1]), "")
        log.trim(WINDOW)
    expected = forecast(log, WINDOW, LEAD)
    return len(expected.demand.arrivals) / expected.demand.seconds, expected


@pytest.mark.parametrize("burst", [1, 20])
def test_steady_traffic_is_averaged_over_all_windows_and_has_no_trend(burst):
    rate, expected = planned_rate([20] * 360, burst=burst)
    assert (expected.demand.seconds, expected.growth) == (pytest.approx(360), 1)
    assert rate == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize(
    ("first", "last", "planned", "growth"), [(10, 40, 45, 45 / 40), (50, 20, 20, 15 / 20)]
)
def test_a_rise_is_planned_a_start_ahead_and_a_fall_only_as_far_as_it_has_come(first, last, planned, growth):
    rate, expected = planned_rate(np.linspace(first, last, 360))
    assert (rate, expected.growth) == pytest.approx((planned, growth), rel=0.06)
    thirds = np.histogram(expected.demand.arrivals, 3)[0]
    assert thirds == pytest.approx([thirds.mean()] * 3, rel=0.06), "the trend is not replayed as a burst"


def test_a_rise_is_not_carried_past_its_peak():
    rate, expected = planned_rate(50 * (1 - 0.6 * np.linspace(-1, 0.2, 360) ** 2))
    assert rate == pytest.approx(50, rel=0.04) and expected.growth < 1


@pytest.mark.parametrize("after", [5, 40])
def test_what_came_before_a_step_in_the_rate_is_left_out(after):
    assert planned_rate([20] * 240 + [after] * 120)[0] == pytest.approx(after, rel=0.1)


def test_what_came_before_a_shift_in_the_lengths_is_left_out():
    longer = [100] * 300 + [200] * 60
    assert planned_rate([20] * 360, prompts=longer)[1].demand.prompt_tokens.mean() == pytest.approx(
        200, rel=0.1
    )
    assert planned_rate([20] * 360, outputs=longer)[1].demand.output_tokens.mean() == pytest.approx(
        200, rel=0.1
    )


def test_heavy_traffic_is_remembered_for_one_window_only():
    rate, expected = planned_rate([500] * 360)
    assert (rate, expected.demand.seconds) == pytest.approx((500, WINDOW), rel=0.05)
