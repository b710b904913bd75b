"""The model's time by number of threads, and thread counts beyond what this process may use."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from layerlag.diagnose.advice.excerpts import whole_model
from layerlag.diagnose.advice.outcome import Outcome, on_whole_model, saved_by
from layerlag.diagnose.advice.stopwatch import Stopwatch, checked_error, experiment, infer
from layerlag.diagnose.base.wording import counted, duration
from layerlag.diagnose.engines.onnxruntime.sessions import session_options
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.report.explanation import ThreadTiming
from layerlag.probes.machine import Machine
from layerlag.probes.timing import Timings
from layerlag.probes.timing import stopwatch as by_wall_clock

_CODE = "threads"
_MOST_THREADS = 256
# A quota is enforced every 100 ms, so a much shorter sample can miss the stall.
_SAMPLE_UNDER_QUOTA = 0.05
_Timed = tuple[Timings, float]  # with the outputs' error


def usable_cpus(machine: Machine) -> int:
    return max(1, min(machine.allowed_cpus or 1, math.ceil(machine.cpu_quota or _MOST_THREADS)))


def thread_sweep(stopwatch: Stopwatch, caller: Caller) -> tuple[list[ThreadTiming], list[Outcome]]:
    """Runs with --thorough, and otherwise only to price too many threads."""
    machine = stopwatch.model.machine
    usable = usable_cpus(machine)
    settings = {"the engine's default": machine.cores or 1, **caller.thread_settings}
    source = max(settings, key=settings.__getitem__)
    asked = min(settings[source], _MOST_THREADS)
    counts = {usable, asked} if asked > usable else set()
    if stopwatch.thorough:
        counts |= {usable, *(2**power for power in range(usable.bit_length()))}
    timed = None
    if counts and _affordable(stopwatch, max(counts) / usable):
        with suppress(CannotRun):
            timed = _time(stopwatch, sorted(counts))
    sweep = [_timing(timed[0], count) for count in sorted(counts)] if timed else []
    if asked > usable:
        return sweep, [_too_many(stopwatch, source, asked, timed)]
    figures = ", ".join(f"{duration(timing.seconds)} on {timing.threads}" for timing in sweep)
    observation = f"By threads, the model takes {figures} (measured)."
    if not sweep[1:]:
        return sweep, []
    best = min(sweep, key=lambda timing: timing.seconds)
    headline = f"It is fastest on {counted(best.threads, 'thread')}, at {duration(best.seconds)}"
    return sweep, [Outcome(_CODE, headline, observation)]


def busy_machine(stopwatch: Stopwatch) -> Iterator[Outcome]:
    if stopwatch.busy:
        observation = "Other work kept taking the CPU away. Times leave the waiting out, and counts hold."
        yield Outcome("busy-machine", "The machine was busy, so times may run high", observation)


def _affordable(stopwatch: Stopwatch, crowding: float) -> bool:
    """Half of the runs are crowded, and can take as many times longer as there are threads to a CPU."""
    sample = max(stopwatch.model.seconds, _shortest_sample(stopwatch.model.machine))
    return stopwatch.fits(stopwatch.model.plan.steps) and stopwatch.affords(sample * (1 + crowding) / 2)


def _shortest_sample(machine: Machine) -> float:
    return _SAMPLE_UNDER_QUOTA if usable_cpus(machine) < (machine.allowed_cpus or 1) else 0.0


def _time(stopwatch: Stopwatch, counts: Sequence[int]) -> _Timed:
    excerpt, shortest = whole_model(stopwatch.model), _shortest_sample(stopwatch.model.machine)
    runs = max(math.ceil(shortest / stopwatch.model.seconds), 1)

    def sample(session: Any) -> float:
        """The time of `runs` runs, from fewer where a stall has already used the sample up."""
        run = by_wall_clock(partial(infer, session, excerpt.feeds))
        times = [run()]
        while sum(times) < shortest:
            times.append(run())
        return statistics.fmean(times) * runs

    with ExitStack() as stack:
        sessions = {
            str(n): stack.enter_context(stopwatch.session(excerpt, None, _options(n))) for n in counts
        }
        expected, *others = (infer(session, excerpt.feeds) for session in sessions.values())
        error = max((checked_error(expected, outputs) for outputs in others), default=0.0)
        arms = {count: partial(sample, session) for count, session in sessions.items()}
        timings = stopwatch.time(arms, effort=0 if runs > 1 else 1)
    samples = {count: [seconds / runs for seconds in each] for count, each in timings.samples.items()}
    return Timings(samples, [seconds / runs for seconds in timings.control]), error


def _options(threads: int) -> Any:
    options = session_options(threads=threads)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    # Threads that spin on after their run would slow the next arm.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _timing(timings: Timings, threads: int) -> ThreadTiming:
    seconds, interval, samples = (
        timings.seconds(arm := str(threads)),
        timings.interval(arm),
        timings.samples[arm],
    )
    return ThreadTiming(threads=threads, seconds=seconds, interval=interval, samples=list(samples))


def _too_many(stopwatch: Stopwatch, source: str, asked: int, timed: _Timed | None) -> Outcome:
    machine = stopwatch.model.machine
    usable = usable_cpus(machine)
    limit = "its container's quota" if usable < (machine.allowed_cpus or 1) else "its affinity"
    observation = (
        f"{source[0].upper()}{source[1:]} is {asked} threads, "
        f"and {limit} lets this process use {counted(usable, 'CPU')}."
    )
    headline = f"{asked} threads share {counted(usable, 'CPU')}"
    if timed is None:
        return Outcome(_CODE, headline, observation, result="--thorough measures the cost.")
    change = f"using {counted(usable, 'thread')} in place of {asked}"
    trial = experiment(_CODE, change, *timed, arms=(str(asked), str(usable)))
    setting = f"{source} and " if source.isupper() else "SessionOptions."
    # Other work upsets the wall clock of these arms.
    saved = 0.0 if stopwatch.busy else saved_by(trial, stopwatch.model.seconds)
    return on_whole_model(
        trial, headline, observation, f"Set {setting}intra_op_num_threads to {usable}.", saved
    )
