"""Replays (reruns and times) one layer in several engines, which are libraries that run models.

The three modes are "as-is", "ftz" (with flush-to-zero) and "clamp" (with values below a threshold zeroed).
"""

from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import numpy as np
from onnx import helper

from layerlag.diagnose.engines.protocol import CannotRun, LayerCase, Runner
from layerlag.diagnose.engines.registry import call_in_engine, load_engine, optional_engine
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.experiments.differences import arrays_in, difference, largest, same_bits
from layerlag.diagnose.report.diagnosis import Mode, Replay
from layerlag.kernels import fpmode
from layerlag.kernels.counting import holds_subnormals
from layerlag.probes.timing import Arm, Timings, time_paired


def replay(
    case: LayerCase, budgets: Mapping[str, float | None], threshold: float, optional: Container[str] = ()
) -> tuple[list[Replay], list[str]]:
    """The replays on every engine, and a sentence for each engine or mode that was left out.

    `budgets` has the seconds to spend timing each engine, or None to run each mode once and compare outputs.
    The failure of an engine is raised, unless that engine is in `optional`.
    """
    replays: list[Replay] = []
    notes: list[str] = []

    def replay_in(engine: str) -> tuple[list[Replay], str | None]:
        return call_in_engine(engine, _replay_on, engine, case, threshold, budgets[engine])

    with ThreadPoolExecutor(1) as thread:
        # Each engine has its own process. If none is being timed, the first runs alongside the rest.
        others = [*budgets][1:] if all(seconds is None for seconds in budgets.values()) else []
        started = {engine: thread.submit(replay_in, engine) for engine in others}
        for engine in budgets:
            with optional_engine(engine, notes) if engine in optional else nullcontext():
                done, note = started[engine].result() if engine in started else replay_in(engine)
                replays += done
                notes += [note] if note else []
    return replays, notes


def _replay_on(
    name: str, case: LayerCase, threshold: float, seconds: float | None
) -> tuple[list[Replay], str | None]:
    engine = load_engine(name)
    plain_works, flush_works = _modes_take_effect(name)
    try:
        runners: dict[Mode, Runner] = {"as-is": (as_is := engine.prepare(case, flush=False))}
        if flush_works:  # a CpuRunner sets flush-to-zero for each run, so it needs no second load
            runners["ftz"] = as_is.flushed() if isinstance(as_is, CpuRunner) else engine.prepare(case, True)
        runners["clamp"] = engine.prepare(case.clamped(threshold), flush=False)
        if seconds is None:
            runs = {mode: _run_with_flags(runner) for mode, runner in runners.items()}
            timings = Timings({mode: [time] for mode, (time, _) in runs.items()}, ())
            flags = {mode: raised for mode, (_, raised) in runs.items()}
        else:
            arms: dict[str, Arm] = {mode: runner.run for mode, runner in runners.items()}
            timings = time_paired(arms, budget=seconds, by_wall_clock=not isinstance(as_is, CpuRunner))
            flags = {mode: runner.flags() for mode, runner in runners.items()}
    except CannotRun:
        return (
            [],
            f"{name} has no kernel for some {case.node.op_type} layers, so they were not rerun in it.",
        )
    ratios = {mode: timings.ratio("as-is", mode) for mode in runners}
    replays = [
        Replay(
            engine=name,
            device=engine.device(),
            mode=mode,
            threshold=threshold if mode == "clamp" else None,
            seconds=timings.seconds(mode),
            samples=list(timings.samples[mode]),
            interval=timings.interval(mode),
            speedup=ratios[mode].value if seconds is not None and ratios[mode].measurable else None,
            max_error=_error(as_is.outputs(), runner.outputs()),
            subnormal_seen=_subnormal_seen(runner, flags[mode], flushed=mode == "ftz"),
        )
        for mode, runner in runners.items()
    ]
    if not flush_works:
        return replays, f"{name} can't turn on flush-to-zero, so layers were not rerun in it that way (ftz)."
    return (
        replays,
        None if plain_works else f"{name} always uses flush-to-zero, even in the runs that are marked as-is.",
    )


def _run_with_flags(runner: Runner) -> tuple[float, fpmode.Flags | None]:
    return runner.run_with_flags() if isinstance(runner, CpuRunner) else (runner.run(), runner.flags())


def _error(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """The largest difference, as a fraction of the largest magnitude in its output."""
    if same_bits(expected, found):
        return 0.0
    return difference(expected, found, [largest(array) for array in arrays_in(expected)]).relative


@cache
def _modes_take_effect(name: str) -> tuple[bool, bool]:
    """Whether the engine keeps a subnormal product by default, and whether it flushes one when told to."""
    factor = np.full((1, 1, 1, 1), 1e-20, np.float32)
    probe = LayerCase("probe", helper.make_node("Conv", ["x", "w"], ["y"]), {"w": factor}, {"x": factor})

    def keeps(flush: bool) -> bool:
        try:
            runner = load_engine(name).prepare(probe, flush)
        except CannotRun:  # a GPU engine raises this if its driver won't flush
            return True
        runner.run()
        return holds_subnormals(runner.outputs()[0])

    return keeps(flush=False), not keeps(flush=True)


def _subnormal_seen(runner: Runner, flags: fpmode.Flags | None, flushed: bool) -> bool | None:
    """Whether a run reads or writes a subnormal, by the CPU's flags. None on a device without flags."""
    if flags is None:
        return None
    # On aarch64 the operand flag of a flushed run means that the subnormal was dropped.
    read = fpmode.Flags.OPERAND in flags and not (flushed and fpmode.OPERAND_FLAG_NEEDS_FLUSH)
    # A result that was rounded to zero also raises the underflow flag, so look at the outputs too.
    wrote = fpmode.Flags.UNDERFLOW in flags and any(holds_subnormals(value) for value in runner.outputs())
    return read or wrote
