"""Paired timing: arms run in rotated rounds beside an identical-work control, and ratios get an interval."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Does the work once and returns the seconds that it took, so that a device can use its own clock.
Arm = Callable[[], float]

CONFIDENCE = 0.95
# Two sessions with the same work differ by this much for good, through the addresses of their buffers.
RESOLUTION = 0.03
_SHORTEST_SAMPLE = 2e-4
_MOST_REPEATS = 200


@dataclass(frozen=True)
class Ratio:
    """A median of per-round ratios, and an interval that allows for what the control showed."""

    value: float
    low: float
    high: float

    @property
    def measurable(self) -> bool:
        return not self.low <= 1 <= self.high


@dataclass(frozen=True)
class Timings:
    """Seconds for each arm in each round. `control` is the first arm, timed a second time."""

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
        drift = statistics.median(_ratios(self.control, next(iter(self.samples.values()))))
        slack = max(drift, 1 / drift, 1 + RESOLUTION)
        return Ratio(statistics.median(ratios), low / slack, high * slack)


def stopwatch(work: Callable[[], object]) -> Arm:
    def arm() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return arm


def time_paired(
    arms: Mapping[str, Arm], *, budget: float = 0.25, min_rounds: int = 6, max_rounds: int = 40
) -> Timings:
    """Warm each arm up, then time rounds until they have taken `budget` seconds.

    Six rounds are the fewest whose range holds the median with 95% confidence.
    """
    order = [*arms.values(), next(iter(arms.values()))]
    quickest = min(arm() for arm in arms.values())
    repeats = min(math.ceil(_SHORTEST_SAMPLE / max(quickest, 1e-9)), _MOST_REPEATS)
    samples: list[list[float]] = [[] for _ in order]
    spent = 0.0
    for round_index in range(max(min_rounds, max_rounds)):
        if round_index >= min_rounds and spent >= budget:
            break
        for position in range(len(order)):
            index = (position + round_index) % len(order)
            seconds = sum(order[index]() for _ in range(repeats))
            samples[index].append(seconds / repeats)
            spent += seconds
    return Timings(dict(zip(arms, samples[:-1], strict=True)), samples[-1])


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
