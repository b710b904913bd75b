"""Advice on how a model is run: copies of its inputs, the allocation of buffers, and the thread count."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from rich.filesize import decimal

from layerlag.diagnose.advice.observations import Observation, experiment_of, observed_in
from layerlag.diagnose.advice.trials import AdviceTrials
from layerlag.diagnose.base.wording import counted, duration, times
from layerlag.diagnose.engines.protocol import CannotRun, Instance, RunSettings
from layerlag.diagnose.experiments.agreement import require_agreement
from layerlag.diagnose.experiments.loaded_model import LoadedModel, LocalModel
from layerlag.diagnose.experiments.timing import Flushing, Speedup, time_several
from layerlag.diagnose.inputs.caller import ArrayLayout, Caller
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.explanation import BufferCost, ThreadTiming
from layerlag.probes.machine import Machine
from layerlag.probes.timing import RESOLUTION, Timings, cpu_stopwatch, stopwatch, time_paired

# Copying fewer values than this takes less time than starting a run.
_FEWEST_VALUES = 256
_FLOATS = ("float16", "float32", "float64")
_MOST_BUFFER_BYTES = 64 << 20
# Reusing the output arrays is tried only if writing them takes at least this fraction of the model's time.
_COSTLY_OUTPUTS = 0.1
# Smaller outputs are cheap, since malloc reuses small blocks without asking the system for new pages.
_LEAST_OUTPUT_BYTES = 128 << 10
_THREADS = "threads"
_MOST_THREADS = 256
# Linux enforces a container's CPU quota every 100 ms, so a much shorter timing can miss the throttling.
_SAMPLE_UNDER_QUOTA = 0.05


class _ConvertingInstance(Instance):
    """Converts the arrays, in the form that the user gave them, before each run."""

    def __init__(self, instance: Instance, arrays: Feeds) -> None:
        self._instance, self._arrays, self.threads = instance, arrays, instance.threads

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        return self._instance.infer(_convert(self._arrays, feeds))


class WallClockModel(LoadedModel):
    """Times a model that uses several threads, as the mean of runs lasting `least_seconds` or more."""

    def __init__(self, model: LoadedModel, least_seconds: float) -> None:
        self.model, self._least_seconds = model, least_seconds

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        run = stopwatch(partial(self.model.seconds, feeds, flush))
        times = [run()]
        while sum(times) < self._least_seconds:
            times.append(run())
        return statistics.fmean(times)


def copied_inputs(
    trials: AdviceTrials, conversions: Mapping[str, Sequence[str]], layouts: Sequence[ArrayLayout]
) -> Iterator[Observation]:
    """Reports inputs that each run must copy: strided, misaligned or byte-swapped ones, or of another type.

    `conversions` says how each input was converted, and `layouts` how the arrays lie in the caller's memory.
    """
    feeds, code, headline = trials.feeds, "strided-array", "An input is copied before every run"
    arrays = {
        name: _as_given(feed, conversions.get(name, ()), layouts)
        for name, feed in feeds.items()
        if feed.size >= _FEWEST_VALUES and feed.dtype.kind == "f"
    }
    faults = {
        name: found for name, array in arrays.items() if (found := _reasons_to_copy(array, feeds[name].dtype))
    }
    if not (arrays := {name: arrays[name] for name in faults}):
        return
    convert = cpu_stopwatch(lambda: _convert(arrays, feeds))
    seconds = time_paired({"copy": convert}, budget=0).seconds("copy")
    described = "; ".join(f"{name} is {' and '.join(found)}" for name, found in faults.items())
    description = f"The input {described}. Converting it takes {duration(seconds)} a run (measured)."
    if seconds < RESOLUTION * trials.model.seconds or not trials.can_try_whole_model():
        yield Observation(code, headline, description)
        return

    @contextmanager
    def load_converting(_: Feeds) -> Iterator[Instance]:
        with trials.load_threaded() as model:
            yield _ConvertingInstance(model.instance(feeds), arrays)

    converting = LocalModel(load_converting)
    trial = trials.compare(code, "feeding arrays that need no copy", converting, trials.load_threaded())
    fix = "Produce the inputs C-contiguous and in the model's own type, so that no run converts them."
    yield observed_in(trial, headline, description, fix, trials.saving(trial))


def _convert(arrays: Feeds, feeds: Feeds) -> Feeds:
    copies = {name: np.array(array, feeds[name].dtype, order="C") for name, array in arrays.items()}
    return {**feeds, **{name: copy.reshape(feeds[name].shape) for name, copy in copies.items()}}


def _as_given(feed: np.ndarray, conversions: Sequence[str], layouts: Sequence[ArrayLayout]) -> np.ndarray:
    """Rebuilds the array that the user gave, except a uint8 image, whose conversion can't be avoided."""
    dtype = next((np.dtype(name) for name in _FLOATS if name in conversions), feed.dtype)
    if "uint8" in conversions:
        return feed
    if "nhwc" in conversions:
        return np.array(feed.transpose(0, 2, 3, 1), dtype, order="C").transpose(0, 3, 1, 2)
    alike = [each for each in layouts if (math.prod(each.shape), each.dtype.name) == (feed.size, dtype.name)]
    if len(alike) == 1:  # among several, there is no telling which belongs to this input
        return alike[0].holding(feed)
    dtype = dtype.newbyteorder() if "byte-swapped" in conversions else dtype
    return np.asarray(feed, dtype, order="F" if "strided" in conversions else "C")


def _reasons_to_copy(array: np.ndarray, wanted: np.dtype) -> list[str]:
    tests = {
        f"{array.dtype.name} where the model takes {wanted.name}": array.dtype.name != wanted.name,
        "byte-swapped": not array.dtype.isnative,
        "in Fortran order" if array.flags.f_contiguous else "strided": not array.flags.c_contiguous,
        "misaligned": not array.flags.aligned,
    }
    return [fault for fault, present in tests.items() if present]


def buffer_cost(trials: AdviceTrials) -> BufferCost | None:
    """Times writing the first 64 MB of layer outputs into new buffers, and into one that is reused."""
    model, sizes = trials.model, list[int]()
    room = _MOST_BUFFER_BYTES
    for reading in model.run.readings:
        if reading.work.bytes and model.profile.seconds.get(reading.step.layer):
            sizes.append(min(sum(map(model.size_in_bytes, reading.step.writes)), room))
            room -= sizes[-1]
    if not any(sizes):
        return None
    pool = np.ones(max(sizes), np.uint8)

    def reuse() -> None:
        for size in sizes:
            pool[:size].fill(1)

    def allocate() -> None:
        for size in sizes:
            buffer = np.empty(size, np.uint8)
            buffer.fill(0)
            buffer.fill(1)

    arms = {"fresh": cpu_stopwatch(allocate), "reused": cpu_stopwatch(reuse)}
    timings = time_paired(arms, budget=1.0) if trials.thorough else time_paired(arms, budget=0, min_rounds=1)
    return BufferCost(
        bytes=sum(sizes), reused_seconds=timings.seconds("reused"), fresh_seconds=timings.seconds("fresh")
    )


def memory_pool(trials: AdviceTrials, buffers: BufferCost | None) -> Iterator[Observation]:
    """Measures what the engine's memory pool gains. The pool is on by default, so this is never advice."""
    if not (trials.thorough and buffers and trials.can_try_whole_model()):
        return
    without = trials.load_threaded(settings=RunSettings(memory_pool=False))
    trial = trials.compare(
        "allocation", "turning the engine's memory pool off", trials.load_threaded(), without
    )
    description = (
        f"Writing {decimal(buffers.bytes)} of layer outputs takes {duration(buffers.fresh_seconds)} "
        f"in new, zero-filled buffers and {duration(buffers.reused_seconds)} in reused ones (measured)."
    )
    gain = 1 / (trial.speedup or 1)
    effect = f"makes it {times(gain)} faster" if gain > 1 else "shows no gain"
    yield observed_in(trial, f"The engine's memory pool {effect}", description)


def fresh_outputs(trials: AdviceTrials) -> Iterator[Observation]:
    """Times reusing large output arrays. The memory pool doesn't cover them, so each run allocates them."""
    model = trials.model
    outputs = model.plan.graph.outputs
    size = sum(map(model.size_in_bytes, outputs))
    least = max(_LEAST_OUTPUT_BYTES, _COSTLY_OUTPUTS * model.seconds * model.machine.gb_per_second * 1e9)
    numeric = all(model.dtype(name).kind in "fiub" for name in outputs)
    if size < least or not numeric or not trials.can_try_whole_model():
        return
    reusing = trials.load_threaded(settings=RunSettings(reuse_outputs=True))
    trial = trials.compare("allocation", "reusing the output arrays", trials.load_threaded(), reusing)
    description = f"Each run returns {decimal(size)} in new arrays."
    fix = "Bind the outputs to arrays that you keep, with session.io_binding()."
    saved = trials.saving(trial)
    yield replace(
        observed_in(trial, "Each run allocates large outputs", description, fix, saved), only_if_gain=True
    )


def thread_sweep(
    trials: AdviceTrials, caller: Caller, busy: bool = False
) -> tuple[list[ThreadTiming], list[Observation]]:
    """Times the model on several numbers of threads, and reports a setting with more threads than CPUs.

    Without --thorough, the model is timed only if there is such a setting.
    """
    machine = trials.model.machine
    usable = usable_cpus(machine)
    settings = {"the engine's default": machine.cores or 1, **caller.thread_settings}
    if trials.model.threads > 1:
        settings = {"the count given with --threads": trials.model.threads}
    source = max(settings, key=settings.__getitem__)
    asked = min(settings[source], _MOST_THREADS)
    counts = {usable, asked} if asked > usable else set()
    if trials.thorough:
        counts |= {usable, *(2**power for power in range(usable.bit_length()))}
    timings, error = None, 0.0
    # For the time budget, average the fastest case (no slowdown) and the slowest (threads / CPUs).
    mean_run = (
        max(trials.model.seconds, _shortest_sample(machine)) * (1 + max(counts, default=0) / usable) / 2
    )
    if counts and trials.whole_model_fits and trials.has_time(mean_run):
        with suppress(CannotRun):
            timings, error = _time_thread_counts(trials, sorted(counts))
    sweep = [_thread_timing(timings, count) for count in sorted(counts)] if timings else []
    if asked <= usable:
        return sweep, [_fastest_thread_count(sweep)] if len(sweep) > 1 else []
    limit = "its container's quota" if _has_quota(machine) else "its CPU affinity"
    headline = f"{asked} threads share {counted(usable, 'CPU')}"
    description = (
        f"{source[0].upper()}{source[1:]} is {asked} threads, "
        f"and {limit} lets this process use {counted(usable, 'CPU')}."
    )
    if not timings:
        return sweep, [
            Observation(_THREADS, headline, description, result="To measure the cost, add --thorough.")
        ]
    pair = Timings({"before": timings.samples[str(asked)], "after": timings.samples[str(usable)]}, ())
    trial = experiment_of(
        _THREADS, f"using {counted(usable, 'thread')} in place of {asked}", Speedup([pair]), error
    )
    fix = (
        f"Set {f'{source} and ' if source.isupper() else 'SessionOptions.'}intra_op_num_threads to {usable}."
    )
    saved = 0.0 if busy else trials.saving(trial)  # on a busy machine the gain is not trusted
    return sweep, [observed_in(trial, headline, description, fix, saved)]


def usable_cpus(machine: Machine) -> int:
    return max(1, min(machine.allowed_cpus or 1, math.ceil(machine.cpu_quota or _MOST_THREADS)))


def _has_quota(machine: Machine) -> bool:
    return usable_cpus(machine) < (machine.allowed_cpus or 1)


def _shortest_sample(machine: Machine) -> float:
    return _SAMPLE_UNDER_QUOTA if _has_quota(machine) else 0.0


def _time_thread_counts(trials: AdviceTrials, counts: Sequence[int]) -> tuple[Timings, float]:
    """The times by thread count, and the largest change in the outputs."""
    flush = trials.model.flushing is Flushing.ON
    with ExitStack() as stack:
        model = trials.load()
        models = [stack.enter_context(model.with_threads(count, flush)) for count in counts]
        error = max(
            (require_agreement(models[0], each, trials.feeds).change for each in models[1:]), default=0.0
        )
        shortest = _shortest_sample(trials.model.machine)
        timed = {
            str(count): WallClockModel(each, shortest) for count, each in zip(counts, models, strict=True)
        }
        seconds = 0 if shortest else 1.0 if trials.thorough else 0.1
        return time_several(timed, trials.feeds, seconds, flush), error


def _thread_timing(timings: Timings, threads: int) -> ThreadTiming:
    arm = str(threads)
    return ThreadTiming(
        threads=threads,
        seconds=timings.seconds(arm),
        interval=timings.interval(arm),
        samples=list(timings.samples[arm]),
    )


def _fastest_thread_count(sweep: Sequence[ThreadTiming]) -> Observation:
    best = min(sweep, key=lambda timing: timing.seconds)
    figures = ", ".join(f"{duration(each.seconds)} on {counted(each.threads, 'thread')}" for each in sweep)
    headline = f"It is fastest on {counted(best.threads, 'thread')}, at {duration(best.seconds)}"
    return Observation(_THREADS, headline, f"The model takes {figures} (measured).")
