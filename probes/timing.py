"""Paired timing, which compares pieces of work ("arms") on a machine whose speed varies.

In each round every arm runs once, and the order rotates from round to round. The ratio of two arms is the
median of their ratios in each round, and comes with a 95% confidence interval.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

# An arm does its work once and returns the seconds that it took, which lets a GPU use its own clock.
Arm = Callable[[], float]

CONFIDENCE = 0.95
# The least relative difference in time that is trusted. Two loads of the same model can differ by this much,
# just because their buffers are at different addresses.
RESOLUTION = 0.03
# Work that is quicker than this many seconds is repeated within a round until it takes this long.
_SHORTEST_SAMPLE = 2e-4
_MOST_REPEATS = 200
# With fewer than six samples, even their full range is not a 95% confidence interval for the median.
_FEWEST_ROUNDS = 6
# The least speed-up that is worth detecting. A smaller one could come from an error of RESOLUTION in each
# arm.
LEAST_GAIN = 1.07
# Every interval is widened by RESOLUTION at both ends. If high / low is below this factor, that widening is
# nearly all of the interval, so more rounds would not narrow it.
_NARROW = 1.015 * (1 + RESOLUTION) ** 2


@dataclass(frozen=True)
class Ratio:
    """The median of the per-round ratios, and its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def measurable(self) -> bool:
        return not self.low <= 1 <= self.high

    def decides(self, least: float = LEAST_GAIN) -> bool:
        """Whether the interval is wholly above 1 (a speed-up), or wholly below `least` (no useful one)."""
        return self.low > 1 or self.high < least


@dataclass(frozen=True)
class Timings:
    """The seconds of each arm in each round.

    `control`, unless empty, is the first arm timed a second time. It shows how much equal work can differ.
    """

    samples: Mapping[str, Sequence[float]]
    control: Sequence[float]

    def seconds(self, arm: str) -> float:
        return statistics.median(self.samples[arm])

    def interval(self, arm: str) -> tuple[float, float]:
        return median_interval(self.samples[arm])

    def ratio(self, numerator: str, denominator: str) -> Ratio:
        """Divide one arm's time by the other's.

        The interval is widened at both ends by RESOLUTION, or by more if `control` differs from the first arm
        by more than that.
        """
        ratios = _ratios(self.samples[numerator], self.samples[denominator])
        low, high = median_interval(ratios)
        first = next(iter(self.samples.values()))
        control_ratio = statistics.median(_ratios(self.control, first)) if self.control else 1.0
        slack = max(control_ratio, 1 / control_ratio, 1 + RESOLUTION)
        return Ratio(statistics.median(ratios), low / slack, high * slack)


def stopwatch(work: Callable[[], object]) -> Arm:
    """An arm that is timed by the wall clock, for work that uses other threads or a GPU."""
    return _arm(work, time.perf_counter)


def cpu_stopwatch(work: Callable[[], object]) -> Arm:
    """An arm that is timed by the calling thread's CPU clock, so waiting for a CPU doesn't count."""
    return _arm(work, cpu_clock())


@cache
def cpu_clock() -> Callable[[], float]:
    """The thread's CPU clock, or the wall clock in a sandbox where the CPU clock is too coarse."""
    readings = {time.thread_time() for _ in range(1000)}
    return time.thread_time if len(readings) > 20 else time.perf_counter


def time_paired(
    arms: Mapping[str, Arm],
    *,
    budget: float = 0.25,
    min_rounds: int = _FEWEST_ROUNDS,
    max_rounds: int = 40,
    by_wall_clock: bool = False,
) -> Timings:
    """Warm each arm up, then time rounds until the seconds that the arms return add up to `budget`.

    `min_rounds` and `max_rounds` take priority over the budget.

    With `by_wall_clock`, the budget is of elapsed time. That suits an arm which takes much longer than the
    time that it returns, such as the launch of a small GPU kernel.
    """
    start = time.perf_counter()
    for samples, returned in _rounds([*arms.values(), next(iter(arms.values()))], warm=len(arms)):
        spent = time.perf_counter() - start if by_wall_clock else returned
        if len(samples[0]) >= min_rounds and (spent >= budget or len(samples[0]) >= max_rounds):
            break
    return Timings(dict(zip(arms, samples[:-1], strict=True)), samples[-1])


def time_until_decided(
    before: Arm,
    after: Arm,
    *,
    least: float = LEAST_GAIN,
    budget: float = 0.0,
    most_seconds: float = 2.0,
    max_rounds: int = 200,
    warm_up: bool = True,
    seconds_for_three_rounds: float = math.inf,
) -> Timings:
    """Times rounds of "before" and "after" until their ratio is settled and `budget` seconds are spent.

    The ratio is settled when its interval shows a clear gain, lies below `least`, or is as narrow as it gets.
    Timing also ends after `most_seconds`, but not before three rounds, or six if the ratio shows a
    difference. It always ends at `max_rounds`, or if the first three rounds take `seconds_for_three_rounds`.

    With `warm_up`, each arm first runs once outside the rounds. If that run is very quick, the arms are
    repeated within each round.
    """
    next_test = _FEWEST_ROUNDS // 2
    for samples, spent in _rounds([before, after], warm=2 * warm_up):
        timings, rounds = Timings({"before": samples[0], "after": samples[1]}, ()), len(samples[0])
        late = rounds >= _FEWEST_ROUNDS // 2 and spent >= most_seconds
        if rounds >= max_rounds or (rounds == _FEWEST_ROUNDS // 2 and spent >= seconds_for_three_rounds):
            break
        if rounds >= next_test or late:
            # Look at the ratio ever more rarely, since each look is a chance to stop on a false result.
            next_test += max(_FEWEST_ROUNDS // 2, rounds // 2)
            ratio = timings.ratio("before", "after")
            if rounds < _FEWEST_ROUNDS and ratio.measurable:
                continue  # so few rounds can rule out a speed-up, but are not trusted to show a difference
            settled = ratio.high < least or _is_clear_gain(ratio)
            settled |= rounds >= _FEWEST_ROUNDS and ratio.high < _NARROW * ratio.low
            if late or (settled and spent >= budget):
                break
    return timings


def _is_clear_gain(ratio: Ratio) -> bool:
    """Whether even the low end of the interval shows about half of the measured gain.

    Stopping as soon as the low end passes 1 would favour lucky runs, and so overstate gains.
    """
    return ratio.low > 1 and (ratio.low * (1 + RESOLUTION)) ** 2 >= ratio.value


def _arm(work: Callable[[], object], clock: Callable[[], float]) -> Arm:
    def arm() -> float:
        start = clock()
        work()
        return clock() - start

    return arm


def _rounds(arms: Sequence[Arm], warm: int) -> Iterator[tuple[list[list[float]], float]]:
    """After each round, yield each arm's samples and the total seconds so far.

    The first `warm` arms run once beforehand, as a warm-up.
    """
    quickest = min((arm() for arm in arms[:warm]), default=_SHORTEST_SAMPLE)
    repeats = min(math.ceil(_SHORTEST_SAMPLE / max(quickest, 1e-9)), _MOST_REPEATS)
    samples: list[list[float]] = [[] for _ in arms]
    spent = 0.0
    for first in itertools.count():
        for position in range(len(arms)):
            index = (first + position) % len(arms)
            seconds = sum(arms[index]() for _ in range(repeats))
            samples[index].append(seconds / repeats)
            spent += seconds
        yield samples, spent


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign-test interval for the median, which assumes nothing about the shape of the noise."""
    ordered, size = sorted(values), len(values)
    trimmed, tail = 0, 1 + size
    while 2 * tail / 2**size <= 1 - CONFIDENCE:
        trimmed += 1
        tail += math.comb(size, trimmed + 1)
    return ordered[trimmed], ordered[-1 - trimmed]


def _ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [max(a, 1e-12) / max(b, 1e-12) for a, b in zip(numerators, denominators, strict=True)]
