"""The statistics, on fake clocks: an arm returns whatever time it likes."""

import itertools
import random

import pytest

from layerlag.probes import timing
from layerlag.probes.timing import Timings, median_interval, stopwatch, time_paired, time_until_decided


def noisy(seconds, rng):
    return lambda: seconds * rng.lognormvariate(0, 0.1) * (5 if rng.random() < 0.05 else 1)


def test_a_real_difference_is_found_through_noise_and_outliers():
    rng = random.Random(0)
    ratio = time_paired({"slow": noisy(3e-3, rng), "fast": noisy(1e-3, rng)}).ratio("slow", "fast")
    assert ratio.measurable
    assert 2.4 < ratio.low < 3 < ratio.high < 3.8


def test_equal_work_is_rarely_called_different():
    rng = random.Random(0)
    arms = {"a": noisy(1e-2, rng), "b": noisy(1e-2, rng)}
    assert sum(time_paired(arms).ratio("a", "b").measurable for _ in range(300)) <= 3


def test_a_machine_that_slows_steadily_favours_no_arm():
    ticks = itertools.count()

    def arm():
        return 1e-3 * 1.02 ** next(ticks)

    assert not time_paired({"first": arm, "second": arm}).ratio("second", "first").measurable


def test_a_difference_that_the_control_shows_too_is_not_measurable():
    samples = {"a": [1.0] * 8, "b": [1.2] * 8}
    assert Timings(samples, control=[1.0] * 8).ratio("b", "a").measurable
    assert not Timings(samples, control=[1.25] * 8).ratio("b", "a").measurable


def test_a_steady_difference_below_the_resolution_is_not_measurable():
    assert not time_paired({"a": lambda: 1.0, "b": lambda: 1.02}).ratio("b", "a").measurable


def test_rounds_rotate_after_a_warm_up_that_is_not_kept():
    calls = []

    def arm(name):
        return lambda: calls.append(name) or (9.0 if calls.count(name) == 1 else 1.0)

    timings = time_paired({"a": arm("a"), "b": arm("b")}, min_rounds=3)
    assert "".join(calls) == "ab" + "aba" + "baa" + "aab"
    assert timings.samples == {"a": [1.0] * 3, "b": [1.0] * 3}


@pytest.mark.parametrize(("seconds", "rounds"), [(1.0, 6), (2**-7, 16), (2**-12, 40), (0.0, 40)])
def test_the_budget_sets_the_rounds_within_their_bounds(seconds, rounds):
    assert len(time_paired({"a": lambda: seconds}, budget=0.25).samples["a"]) == rounds


def test_quick_work_is_repeated_and_reported_for_one_call():
    calls = itertools.count()
    timings = time_paired({"a": lambda: next(calls) * 0 + 1e-5}, min_rounds=1, max_rounds=1)
    assert next(calls) > 40
    assert timings.seconds("a") == pytest.approx(1e-5)


# The ranks in any table of the sign test.
@pytest.mark.parametrize(
    ("size", "ranks"), [(1, (1, 1)), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (40, (14, 27))]
)
def test_the_interval_has_the_sign_tests_ranks(size, ranks):
    assert median_interval(range(size, 0, -1)) == ranks


def test_the_stopwatch_times_only_the_work(monkeypatch):
    now = [10.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    assert stopwatch(lambda: now.__setitem__(0, 12.5))() == 2.5


def decided(before, after, **limits):
    timings = time_until_decided(before, after, **limits)
    return timings.ratio("before", "after"), len(timings.samples["after"])


@pytest.mark.parametrize(("after", "rounds", "gains"), [(0.5, 6, True), (1.0, 3, False), (2.0, 6, False)])
def test_a_plain_case_takes_the_fewest_rounds(after, rounds, gains):
    ratio, taken = decided(lambda: 1e-3, lambda: after * 1e-3)
    assert (taken, ratio.decides(), ratio.low > 1) == (rounds, True, gains)


def test_rounds_are_added_until_a_gain_shows_through_noise():
    rng = random.Random(0)
    results = [decided(noisy(1.25e-3, rng), noisy(1e-3, rng)) for _ in range(100)]
    assert sum(ratio.low > 1 for ratio, _ in results) >= 99
    assert max(rounds for _, rounds in results) > 12


def test_looking_again_and_again_seldom_finds_a_gain_in_equal_work():
    rng = random.Random(0)
    assert sum(decided(noisy(1e-3, rng), noisy(1e-3, rng))[0].low > 1 for _ in range(300)) <= 3


def test_a_ratio_is_left_undecided_when_the_time_is_up():
    swings = itertools.cycle([0.05, 0.2])
    ratio, rounds = decided(lambda: 0.1, lambda: next(swings), most_seconds=2.0)
    assert (rounds, ratio.decides()) == (9, False)


@pytest.mark.parametrize(("after", "runs"), [([0.9, 1.2], 3), ([0.5], 6)])
def test_long_runs_are_repeated_only_while_they_may_show_a_difference(after, runs):
    calls, times = itertools.count(), itertools.cycle(after)
    time_until_decided(lambda: next(calls) * 0 + 1.0, lambda: next(times), warm_up=False)
    assert next(calls) == runs


def test_a_budget_buys_rounds_beyond_the_decision():
    assert decided(lambda: 2e-3, lambda: 1e-3, budget=0.05)[1] >= 17


def test_the_cpu_stopwatch_reads_the_threads_clock(monkeypatch):
    monkeypatch.setattr(timing, "cpu_clock", lambda: iter([1.0, 1.5]).__next__)
    assert timing.cpu_stopwatch(lambda: None)() == 0.5


def test_a_wall_clock_budget_covers_the_time_that_an_arm_does_not_report(monkeypatch):
    now = [0.0]

    def launch():
        now[0] += 0.01
        return 2e-4

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    assert len(time_paired({"a": launch}, budget=0.2, by_wall_clock=True).samples["a"]) == 10
    assert len(time_paired({"a": launch}, budget=0.2).samples["a"]) == 40
