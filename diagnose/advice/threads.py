"""The model's time by number of threads, and thread counts beyond what this process may use."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from layerlag.diagnose.advice.excerpts import whole_model
from layerlag.diagnose.advice.outcome import Outcome, result_of, saving
from layerlag.diagnose.advice.stopwatch import Stopwatch, checked_error, experiment, infer
from layerlag.diagnose.base.wording import counted, duration
from layerlag.diagnose.engines.onnxruntime.sessions import session_options
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.report.explanation import ThreadTiming
from layerlag.probes.machine import Machine
from layerlag.probes.timing import Timings, stopwatch

_CODE = "threads"
_MOST_THREADS = 256
# A quota is enforced every 100 ms, so a much shorter sample can miss the stall.
_SAMPLE_UNDER_QUOTA = 0.05


def usable_cpus(machine: Machine) -> int:
    return max(1, min(machine.allowed_cpus or 1, math.ceil(machine.cpu_quota or _MOST_THREADS)))


def thread_sweep(lab: Stopwatch, caller: Caller) -> tuple[list[ThreadTiming], list[Outcome]]:
    """Runs with --thorough, and otherwise only to price too many threads."""
    machine = lab.model.machine
    usable = usable_cpus(machine)
    settings = {"the engine's default": machine.cores or 1, **caller.thread_settings}
    source = max(settings, key=settings.__getitem__)
    asked = min(settings[source], _MOST_THREADS)
    counts = {usable, asked} if asked > usable else set()
    if lab.thorough:
        counts |= {usable, *(2**power for power in range(usable.bit_length()))}
    timed = None
    if counts and _affordable(lab, max(counts) / usable):
        with suppress(CannotRun):
            timed = _time(lab, sorted(counts))
    sweep = [_timing(timed[0], count) for count in sorted(counts)] if timed else []
    if asked > usable:
        return sweep, [_too_many(lab, source, asked, timed)]
    return sweep, list(_scaling(sweep))


def busy_machine(lab: Stopwatch) -> Iterator[Outcome]:
    if lab.busy:
        observation = "Other work kept taking the CPU away, so don't trust the times. The counts hold."
        yield Outcome(kind="runtime", code="busy-machine", observation=observation)


def _affordable(lab: Stopwatch, crowding: float) -> bool:
    """Half of the runs are crowded, and can take as many times longer as there are threads to a CPU."""
    sample = max(lab.model.seconds, _shortest_sample(lab.model.machine))
    return lab.fits(lab.model.plan.steps) and lab.affords(sample * (1 + crowding) / 2)


def _shortest_sample(machine: Machine) -> float:
    return _SAMPLE_UNDER_QUOTA if usable_cpus(machine) < (machine.allowed_cpus or 1) else 0.0


def _time(lab: Stopwatch, counts: Sequence[int]) -> tuple[Timings, float]:
    window, shortest = whole_model(lab.model), _shortest_sample(lab.model.machine)
    runs = max(math.ceil(shortest / lab.model.seconds), 1)

    def sample(session: Any) -> float:
        """The time of `runs` runs, from fewer where a stall has already used the sample up."""
        run = stopwatch(partial(infer, session, window.feeds))
        times = [run()]
        while sum(times) < shortest:
            times.append(run())
        return statistics.fmean(times) * runs

    with ExitStack() as stack:
        sessions = {str(n): stack.enter_context(lab.session(window, options=_options(n))) for n in counts}
        expected, *others = (infer(session, window.feeds) for session in sessions.values())
        error = max((checked_error(expected, outputs) for outputs in others), default=0.0)
        arms = {count: partial(sample, session) for count, session in sessions.items()}
        timings = lab.time(arms, brief=runs > 1)
    samples = {count: [seconds / runs for seconds in each] for count, each in timings.samples.items()}
    return Timings(samples, [seconds / runs for seconds in timings.control]), error


def _options(threads: int) -> Any:
    options = session_options(threads=threads)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    # Threads that spin on after their run would slow the next arm.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _timing(timings: Timings, threads: int) -> ThreadTiming:
    arm = str(threads)
    return ThreadTiming(
        threads=threads,
        seconds=timings.seconds(arm),
        interval=timings.interval(arm),
        samples=list(timings.samples[arm]),
    )


def _too_many(lab: Stopwatch, source: str, asked: int, timed: tuple[Timings, float] | None) -> Outcome:
    machine = lab.model.machine
    usable = usable_cpus(machine)
    limit = "its container's quota" if usable < (machine.allowed_cpus or 1) else "its affinity"
    observation = (
        f"{source[0].upper()}{source[1:]} is {asked} threads, "
        f"and {limit} lets this process use {counted(usable, 'CPU')}."
    )
    if timed is None:
        return Outcome(
            kind="runtime", code=_CODE, observation=observation, result="--thorough measures the cost."
        )
    change = f"using {counted(usable, 'thread')} in place of {asked}"
    trial = experiment(_CODE, change, [], "model", *timed, arms=(str(asked), str(usable)))
    setting = (
        f"{source} and intra_op_num_threads" if source.isupper() else "SessionOptions.intra_op_num_threads"
    )
    return Outcome(
        kind="runtime",
        code=_CODE,
        observation=observation,
        result=result_of(trial, "the whole model"),
        fix=f"Set {setting} to {usable}.",
        # These arms are timed by the wall clock, which other work upsets.
        saved=0.0 if lab.busy else saving(trial),
        experiments=[trial],
    )


def _scaling(sweep: Sequence[ThreadTiming]) -> Iterator[Outcome]:
    if len(sweep) > 1:
        figures = ", ".join(f"{duration(timing.seconds)} on {timing.threads}" for timing in sweep)
        yield Outcome(
            kind="runtime", code=_CODE, observation=f"By threads, the model takes {figures} (measured)."
        )
