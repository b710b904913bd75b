"""Runs the suites of `layerlag bench` in a subprocess, and collects their results into a report."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.bench.comparison import BenchPlan, NothingToMeasure, Results
from layerlag.diagnose.bench.layers import heaviest_shapes
from layerlag.diagnose.engines.worker import run_in_worker
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Shapes
from layerlag.diagnose.report.machine import Bench, Case
from layerlag.kernels.conv.backends import BACKENDS, Settings, Unavailable
from layerlag.kernels.conv.operands import ConvShape
from layerlag.kernels.conv.reference import TOLERANCE
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu.device import DeviceError
from layerlag.kernels.gpu.tunings import read_tunings, save_tunings
from layerlag.probes.machine import Machine, host_machine

SUITES = ("conv", "depthwise", "backward-filter", "sparse", "tune", "census")
_LEAST_CPU_SHARE = 0.85
# A rough figure for the memory that each input, weight or output needs. Besides the float32 array, there are
# two packed copies and the float64 arrays of the reference result.
_BYTES_PER_VALUE = 32


def bench(
    suites: Sequence[str] | None = None,
    *,
    layers: Sequence[ConvShape] = (),
    model: Source | None = None,
    shape: Shapes = None,
    engines: Sequence[str] = (),
    threads: int = 1,
    merge_tuning: Sequence[Path] = (),
) -> Bench:
    """Run the named suites, and raise if one can't run. If `suites` is None, run all that can run here."""
    _check_names("suite", suites or (), SUITES)
    _check_names("engine", engines, list(BACKENDS))
    settings = Settings(threads=threads)
    notes = _merge_tunings(merge_tuning)
    if model:
        found, note = run_in_worker("bench", heaviest_shapes, model, shape)
        layers, notes = [*layers, *found], [*notes, note]
    announce("Measuring this CPU")
    plan = BenchPlan(
        machine=host_machine(),
        layers=list(dict.fromkeys(layers)),
        engines=list(dict.fromkeys(engines)),
        settings=settings,
    )
    for layer in plan.layers:
        _check_fits(layer, plan.machine)
    if engines:
        run_in_worker("bench", _open_devices, plan)

    cases: list[Case] = []
    conclusions = {}
    for suite in dict.fromkeys(SUITES if suites is None else suites):
        try:
            results = run_in_worker("bench", run_suite, suite, plan)
        except NothingToMeasure as error:
            if suites is not None:
                raise
            notes.append(f"Left out: {error}")
        else:
            cases += results.cases
            notes += results.notes
            conclusions[suite] = results.conclusions
    return Bench(machine=plan.machine, cases=cases, conclusions=conclusions, notes=notes + _warnings(cases))


def run_suite(name: str, plan: BenchPlan) -> Results:
    """Run one suite, or raise NothingToMeasure. If a GPU fails and no engine was named, rerun without it."""
    from layerlag.diagnose.bench import suites  # imported late, since only the subprocess needs it

    run = getattr(suites, f"run_{name.replace('-', '_')}")
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        results = run(plan)
    except (DeviceError, Unavailable) as error:
        if plan.engines:
            raise
        cause = str(error).splitlines()[0]
        note = f"The {name} suite left out the GPU. {cause}"
        try:
            return replace(run_suite(name, replace(plan, cpu_only=True)), notes=[note])
        except NothingToMeasure:
            raise NothingToMeasure(f"The {name} suite has no usable GPU. {cause}") from None
    share = (time.process_time() - cpu_start) / (time.perf_counter() - start)
    # Warn if other programs took the CPU. The slower of two compared kernels is interrupted more often, which
    # inflates their ratio. A suite that used a GPU is not checked, because the CPU idles while the GPU works.
    if share < _LEAST_CPU_SHARE and not any(case.device.startswith("GPU") for case in results.cases):
        warning = f"The machine was busy: this suite ran only {share:.0%} of the time. Ratios may be off."
        return replace(results, conclusions=[*results.conclusions, warning])
    return results


def _check_names(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise LayerlagError(f"bench has no {kind} {unknown[0]!r}. Choose from: {', '.join(known)}.")


def _check_fits(shape: ConvShape, machine: Machine) -> None:
    padded = [shape.size[axis] + sum(shape.pads[axis::2]) + shape.stride[axis] for axis in (0, 1)]
    arrays = (shape.batch, shape.channels, *padded), shape.weight_shape, shape.output_shape
    needed = _BYTES_PER_VALUE * sum(map(math.prod, arrays))
    if machine.memory_bytes and needed > machine.memory_bytes:
        raise LayerlagError(f"{shape} needs more memory than this machine has. Choose a smaller layer.")


def _open_devices(plan: BenchPlan) -> None:
    """Raise an error for a missing engine now, and not only when a suite first needs it."""
    plan.devices()


def _merge_tunings(paths: Sequence[Path]) -> list[str]:
    files = {path: read_tunings(path) for path in paths}
    for tunings in files.values():
        save_tunings(tunings, keep_faster=True)
    return [f"Merged {counted(len(tunings), 'tuning')} from {path}." for path, tunings in files.items()]


def _warnings(cases: Sequence[Case]) -> list[str]:
    warnings = [
        f"WRONG OUTPUT from {case.variant} for {case.name} on {case.device}, so its time means nothing."
        for case in cases
        if case.max_error is None or case.max_error > TOLERANCE
    ]
    if any(case.device.startswith("CPU (OpenCL") for case in cases):
        warnings.append("The OpenCL device is a CPU. Its figures tell nothing about GPUs.")
    return warnings
