"""Times a whole model on this machine, with and without flush-to-zero, and profiles its layers.

On one thread, a model is timed in CPU time, which leaves out any waiting for a CPU. Engines profile their
layers by the wall clock, so a profile is then fitted to the model's time.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from layerlag.diagnose.engines.protocol import Instance, Profile
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.kernels.fpmode import Flags, Flush, flush_mode
from layerlag.probes.timing import Ratio, cpu_stopwatch, stopwatch, time_paired, time_until_decided

_SECONDS, _MOST_SECONDS = 0.1, 0.2
_FEWEST_RUNS, _MOST_RUNS = 3, 15
# A run of under _SHORT seconds needs warming up, and a run of over _LONG seconds is profiled fewer times.
_SHORT, _LONG = 5e-3, 0.5
# If a run's wall time is this many times its CPU time, the machine is busy, so a quick model runs more.
_DISTURBED, _RUNS_IF_DISTURBED = 1.25, 6
# A profile is rescaled if its sum differs from the model's time by more than this fraction.
_TOLERANCE = 0.15
# The scheduler lets a thread run about this long, so a quicker layer's time seldom includes any waiting.
_TIME_SLICE = 1e-3


@dataclass(frozen=True, kw_only=True)
class FittedProfile(Profile):
    """A profile that adds up to the model's time, within _TOLERANCE."""

    profiled_seconds: float  # the profile's total before any rescaling
    rescaled: bool
    # A lower bound on each layer's time, as if all waiting for a CPU was in that layer. It prevents a busy
    # machine from making a layer look slow.
    least: Mapping[str, float]


NO_PROFILE = FittedProfile({}, profiled_seconds=0.0, rescaled=False, least={})


@dataclass(frozen=True)
class ModelTime:
    seconds: float
    profile: FittedProfile | None  # None in an engine that can't time its layers
    slowdown: Ratio | None = None  # its time ÷ its time with flush-to-zero; None if that was not measured
    read_a_subnormal: bool = False  # according to the CPU's status flag


@dataclass(frozen=True)
class _ProfiledRuns:
    profile: Profile | None
    seconds: float  # the CPU time of one profiled run
    first_flags: Flags  # the FP exception flags of the one run that precedes the profiled ones

    def fitted_to(self, seconds: float) -> FittedProfile | None:
        return fit_profile(self.profile, seconds, self.seconds) if self.profile else None


def time_model(instance: Instance, feeds: Feeds, affected: bool) -> ModelTime:
    """Times and profiles the model, and times it with flush-to-zero too if it meets subnormals.

    `affected` says that an earlier count found some.
    """
    as_is = CpuRunner.of(instance, feeds)
    observed = _observe(instance, feeds)
    # A model's one-time set-up may read a subnormal, so the flags of its very first run are not used.
    read_a_subnormal = Flags.OPERAND in (observed.first_flags if instance.is_warm else as_is.flags())
    if not (affected or read_a_subnormal):
        return _time_alone(as_is, observed)
    timings = time_until_decided(
        as_is.run,
        as_is.flushed().run,
        least=PROBLEM_SLOWDOWN,
        budget=_SECONDS,
        most_seconds=_MOST_SECONDS,
        warm_up=observed.seconds < _SHORT,
    )
    seconds = timings.seconds("before")
    return ModelTime(seconds, observed.fitted_to(seconds), timings.ratio("before", "after"), read_a_subnormal)


def time_flushed(instance: Instance, feeds: Feeds) -> ModelTime:
    observed = _observe(instance, feeds, flush=True)
    return _time_alone(CpuRunner.of(instance, feeds, True), observed)


def seconds_of(instance: Instance, feeds: Feeds, flush: bool) -> float:
    """The model's time, with no profile."""
    runner = CpuRunner.of(instance, feeds, flush)
    runner.run()
    return _median_seconds(runner)


def time_side_by_side(
    first: tuple[Instance, Feeds], second: tuple[Instance, Feeds], flush: bool = False
) -> tuple[ModelTime, ModelTime, Ratio]:
    """Times two models in paired rounds, and profiles the second. The ratio is first ÷ second."""
    observed = _observe(*second, flush)
    timings = time_paired(
        {"0": CpuRunner.of(*first, flush).run, "1": CpuRunner.of(*second, flush).run}, budget=3 * _SECONDS
    )
    a, b = timings.seconds("0"), timings.seconds("1")
    return ModelTime(a, None), ModelTime(b, observed.fitted_to(b)), timings.ratio("0", "1")


def _time_alone(runner: CpuRunner, observed: _ProfiledRuns) -> ModelTime:
    seconds = _median_seconds(runner)
    return ModelTime(seconds, observed.fitted_to(seconds))


def _median_seconds(runner: CpuRunner) -> float:
    runs = [runner.run() for _ in range(_FEWEST_RUNS)]
    while sum(runs) < _SECONDS and len(runs) < 5 * _MOST_RUNS:
        runs.append(runner.run())
    return statistics.median(runs)


def _observe(instance: Instance, feeds: Feeds, flush: bool = False) -> _ProfiledRuns:
    cold, flags = CpuRunner.of(instance, feeds, flush).run_with_flags()
    runs = min(max(round(_SECONDS / max(cold, 1e-9)), _FEWEST_RUNS - (cold > _LONG)), _MOST_RUNS)
    observe = cpu_stopwatch(partial(instance.observe, feeds))
    times: list[float] = []
    with flush_mode(Flush.ON if flush else Flush.OFF):
        while len(times) < runs:
            wall = stopwatch(lambda: times.append(observe()))()
            if wall > _DISTURBED * times[-1] and cold < _SECONDS:
                runs = max(runs, _RUNS_IF_DISTURBED)
    return _ProfiledRuns(instance.profile(), statistics.median(times), flags)


def fit_profile(profile: Profile, seconds: float, observed: float) -> FittedProfile:
    """Fits a profile, which is in wall time, to `seconds`, the CPU time of a run without the profiler.

    `observed` is the CPU time of a run with the profiler.
    """
    timed = _total(profile)
    # Dispatch is the time outside the layers. It is taken from the faster of the two runs.
    dispatch = max(min(seconds, observed) - timed, 0.0) if profile.dispatch is None else profile.dispatch
    waited, factor = max(timed + dispatch - observed, 0.0), 1.0
    least = {layer: max(time - waited, 0.0) for layer, time in profile.seconds.items()}
    if rescaled := bool(timed and abs(timed + dispatch - seconds) > _TOLERANCE * seconds):
        profile = _without_waiting(profile, waited)
        profile = _scale(profile, {}, factor := seconds / (_total(profile) + dispatch))
    return FittedProfile(
        profile.seconds,
        profile.fused_into,
        profile.nodes,
        dispatch * factor,
        profiled_seconds=timed + dispatch,
        rescaled=rescaled,
        least={layer: min(time, profile.seconds[layer]) for layer, time in least.items()},
    )


def _total(profile: Profile) -> float:
    overhead = (node.seconds for node in profile.nodes if node.inserted or node.layer is None)
    return sum(profile.seconds.values()) + sum(overhead)


def _without_waiting(profile: Profile, waited: float) -> Profile:
    exposed = {layer: time - _TIME_SLICE for layer, time in profile.seconds.items() if time > _TIME_SLICE}
    share = min(waited / sum(exposed.values()), 1.0) if exposed else 0.0
    return _scale(
        profile, {layer: 1 - share * time / profile.seconds[layer] for layer, time in exposed.items()}
    )


def _scale(profile: Profile, factors: Mapping[str, float], others: float = 1.0) -> Profile:
    nodes = [
        replace(
            node, seconds=node.seconds * (others if node.inserted else factors.get(node.layer or "", others))
        )
        for node in profile.nodes
    ]
    seconds = {layer: time * factors.get(layer, others) for layer, time in profile.seconds.items()}
    return replace(profile, seconds=seconds, nodes=nodes)
