"""Times two models in paired rounds, over several loadings of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.running import Running, RunningModule
from layerlag.probes.timing import RESOLUTION, Arm, Ratio, Timings, time_until_decided

# The rounds go on until they show a gain, or rule out one of 2% beyond the resolution.
_LEAST_GAIN = 1.02 + RESOLUTION
_LEAST_SECONDS, _MOST_SECONDS = 0.07, 0.4
# A quicker model is slowed noticeably by having its rival's weights in the cache, so it is warmed first.
_COLD_SECONDS = 3e-3
_FINAL_EFFORT = 3
# A round of a module costs a trip to the caller's process, which its time leaves out.
_MOST_ROUNDS, _MOST_ROUNDS_OF_A_MODULE = 200, 8
_FINAL_LOADINGS, _MOST_FINAL_LOADINGS = 3, 6
_MOST_FINAL_SECONDS = 8.0


def race(before: Running, after: Running, feeds: Feeds, final: bool = False) -> Timings:
    """All but the final one flush, so that a penalty that cleaning removes picks no rewrite."""
    old, new = (each.arm(feeds, flush=not final) for each in (before, after))
    is_module, effort = isinstance(before, RunningModule), _FINAL_EFFORT if final else 1
    if min(new(), new()) < _COLD_SECONDS * effort:
        old, new = old if is_module else _warmed(old), _warmed(new)
    return time_until_decided(
        old,
        new,
        least=_LEAST_GAIN,
        budget=_LEAST_SECONDS * effort,
        most_seconds=_MOST_SECONDS * effort,
        max_rounds=_MOST_ROUNDS_OF_A_MODULE if is_module else _MOST_ROUNDS,
    )


def _warmed(arm: Arm) -> Arm:
    return lambda: (arm(), arm())[1]


@dataclass(frozen=True)
class Measurement:
    timings: Timings
    ratio: Ratio


def final_race(before: Callable[[], Running], after: Callable[[], Running], feeds: Feeds) -> Measurement:
    """Each loading has a luck of its own, from the addresses of its buffers."""
    heats: list[Timings] = []
    while len(heats) < _MOST_FINAL_LOADINGS:
        with before() as old, after() as new:
            heats.append(race(old, new, feeds, final=True))
        timings, each = pooled(heats), sorted(speedup(heat).value for heat in heats)
        ratio, odd = speedup(timings), int(len(heats) > _FINAL_LOADINGS + 1)
        ratio = Ratio(ratio.value, min(ratio.low, each[odd]), max(ratio.high, each[-1 - odd]))
        # A loss is believed only after every loading, since it also withholds a cleaned model.
        decided = len(heats) >= _FINAL_LOADINGS and ratio.decides(_LEAST_GAIN) and ratio.high >= 1
        if decided or sum(map(sum, timings.samples.values())) > _MOST_FINAL_SECONDS:
            break
    return Measurement(timings, ratio)


def pooled(heats: Sequence[Timings]) -> Timings:
    return Timings({arm: [x for heat in heats for x in heat.samples[arm]] for arm in heats[0].samples}, ())


def speedup(timings: Timings) -> Ratio:
    return timings.ratio("before", "after")
