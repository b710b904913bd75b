"""Paired timing: arms run in rotated rounds beside an identical-work control, and ratios get an interval."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

# Does the work once and returns the seconds that it took, so that a device can use its own clock.
Arm = Callable[[], float]

CONFIDENCE = 0.95
# Two sessions with the same work differ by this much for good, through the addresses of their buffers.
RESOLUTION = 0.03
_SHORTEST_SAMPLE = 2e-4
_MOST_REPEATS = 200
# The fewest whose range holds the median with 95% confidence.
_FEWEST_ROUNDS = 6
# A smaller gain can't be told from none, given the resolution on both sides.
LEAST_GAIN = 1.07
# An interval that is little wider than the resolution makes it. More rounds would not narrow it.
_NARROW = 1.015 * (1 + RESOLUTION) ** 2


@dataclass(frozen=True)
class Ratio:
    """A median of per-round ratios, and an interval that allows for what the control showed."""

    value: float
    low: float
    high: float

    @property
    def measurable(self) -> bool:
        return not self.low <= 1 <= self.high

    def decides(self, least: float = LEAST_GAIN) -> bool:
        """Whether it shows a gain, or rules out one of `least`."""
        return self.low > 1 or self.high < least


@dataclass(frozen=True)
class Timings:
    """Seconds for each arm in each round. `control`, unless empty, is the first arm timed a second time."""

    samples: Mapping[str, Sequence[float]]
    control: Sequence[float]

    def seconds(self, arm: str) -> float:
        return statistics.median(self.samples[arm])

    def interval(self, arm: str) -> tuple[float, float]:
        return median_interval(self.samples[arm])

    def ratio(self, numerator: str, denominator: str) -> Ratio:
        """The time of `numerator` over that of `denominator`."""
        ratios = _ratios(self.samples[numerator], self.samples[denominator])
        low, high = median_interval(ratios)
        first = next(iter(self.samples.values()))
        drift = statistics.median(_ratios(self.control, first)) if self.control else 1.0
        slack = max(drift, 1 / drift, 1 + RESOLUTION)
        return Ratio(statistics.median(ratios), low / slack, high * slack)


def stopwatch(work: Callable[[], object]) -> Arm:
    """By the wall clock, for work that uses other threads or a device."""
    return _arm(work, time.perf_counter)


def cpu_stopwatch(work: Callable[[], object]) -> Arm:
    """For work that stays on the calling thread. Time spent waiting for a CPU is left out."""
    return _arm(work, cpu_clock())


@cache
def cpu_clock() -> Callable[[], float]:
    """Some sandboxes advance the thread's clock only on scheduler ticks, which is too coarse for a layer."""
    readings = {time.thread_time() for _ in range(1000)}
    return time.thread_time if len(readings) > 20 else time.perf_counter


def time_paired(
    arms: Mapping[str, Arm], *, budget: float = 0.25, min_rounds: int = _FEWEST_ROUNDS, max_rounds: int = 40
) -> Timings:
    """Warm each arm up, then time rounds until they have taken `budget` seconds."""
    for samples, spent in _rounds([*arms.values(), next(iter(arms.values()))], warm=len(arms)):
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
) -> Timings:
    """Rounds of the arms "before" and "after", until the ratio of the first to the second `decides`.

    They go on for at least `budget` seconds, for a closer figure. Past `most_seconds` or `max_rounds`
    the ratio may be undecided. The two take turns to go first, so there is no control to pay for.
    Arms that have already run, and take a millisecond or more, need no `warm_up`.
    """
    look = _FEWEST_ROUNDS // 2
    for samples, spent in _rounds([before, after], warm=2 * warm_up):
        timings, rounds = Timings({"before": samples[0], "after": samples[1]}, ()), len(samples[0])
        late = rounds >= _FEWEST_ROUNDS // 2 and spent >= most_seconds
        if rounds >= max_rounds:
            break
        if rounds >= look or late:
            look += max(_FEWEST_ROUNDS // 2, rounds // 2)  # each look is a chance of a false decision
            ratio = timings.ratio("before", "after")
            if rounds < _FEWEST_ROUNDS and ratio.measurable:
                continue  # giving up claims nothing, so only that may take fewer rounds
            settled = ratio.high < least or _is_clear_gain(ratio)
            settled |= rounds >= _FEWEST_ROUNDS and ratio.high < _NARROW * ratio.low
            if late or (settled and spent >= budget):
                break
    return timings


def _is_clear_gain(ratio: Ratio) -> bool:
    """Stopping as soon as the interval passed 1 would favour lucky rounds, so it must hold half the gain."""
    return ratio.low > 1 and (ratio.low * (1 + RESOLUTION)) ** 2 >= ratio.value


def _arm(work: Callable[[], object], clock: Callable[[], float]) -> Arm:
    def arm() -> float:
        start = clock()
        work()
        return clock() - start

    return arm


def _rounds(arms: Sequence[Arm], warm: int) -> Iterator[tuple[list[list[float]], float]]:
    """After each round, every arm's samples and the seconds spent. The first `warm` arms are warmed up."""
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
