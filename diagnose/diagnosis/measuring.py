"""Takes the measurements of a diagnosis: the count of subnormal operations, times, advice and replays.

A case is a model with its counts, an engine is a library that runs models, and a replay times one layer by
itself. A model's home engine is the framework that wrote it, such as MXNet.

With --threads, whole models are timed on that many threads. Layers, replays and the comparison with
flush-to-zero are always timed on one, since flush-to-zero is set per thread and peak speeds are per core.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from layerlag.diagnose.advice.explanation import explain
from layerlag.diagnose.advice.padding import NOTABLE, padded_batch, padding_finding, time_unpadded
from layerlag.diagnose.advice.profiled_model import ProfiledModel
from layerlag.diagnose.advice.rewrite_trials import OptimizeArguments
from layerlag.diagnose.advice.run_settings import usable_cpus
from layerlag.diagnose.advice.torch_modules import ModuleAdvice, ModuleProfile, advise_module, spatial_share
from layerlag.diagnose.base.memory import release_heap
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.diagnosis.replay import TO_SAVE_MEMORY, replay_affected, too_wide
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import (
    DEFAULT_ENGINE,
    ENGINES,
    is_installed,
    looking_for_gpus,
    optional_engine,
    start_in_background,
    uses_fallback,
)
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.model_time import (
    NO_PROFILE,
    ModelTime,
    seconds_of,
    time_flushed,
    time_model,
)
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.model.graph import standard_op
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Replay
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, Explanation, PaddingWaste
from layerlag.diagnose.subnormals.counted_model import CheckedCount, CountedModel
from layerlag.diagnose.subnormals.hardware_check import check_on_hardware
from layerlag.diagnose.subnormals.untrapped import add_untrapped
from layerlag.probes.machine import Machine

# If a model takes this many times longer on several threads than on one, those threads mostly wait.
_WAITING = 1.5


@dataclass
class Measurements:
    times: dict[str, ModelTime] = field(default_factory=dict)  # in each engine, on one thread
    threaded: dict[str, float] = field(default_factory=dict)  # the seconds in each engine, with --threads
    # For a model with If nodes, `times` is of a graph in which each is replaced by the branch that it takes.
    # `with_ifs` has the seconds of the unchanged model, on one thread.
    with_ifs: dict[str, float] = field(default_factory=dict)
    replays: dict[str, list[Replay]] = field(default_factory=dict)
    explanation: Explanation | None = None
    padding: PaddingWaste | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_slowed(self) -> bool:
        """Whether flush-to-zero clearly speeds the model up on this CPU, in any engine that was timed."""
        return any(time.slowdown and time.slowdown.low >= LEAST_SPEEDUP for time in self.times.values())

    def flushing(self, options: Options) -> Flushing:
        if options.flushed:
            return Flushing.ON
        # Timing both modes needs one thread, since a thread pool keeps the mode that it started in.
        return Flushing.BOTH if self.is_slowed and options.threads == 1 else Flushing.OFF

    def seconds_in(self, engine: str) -> float | None:
        """The whole model's time, on the user's number of threads."""
        return self.threaded.get(engine, self.on_one_thread(engine)) if engine in self.times else None

    def on_one_thread(self, engine: str) -> float:
        return self.with_ifs.get(engine, self.times[engine].seconds)


def engines_starting(case: CountedModel, options: Options, machine: Machine) -> AbstractContextManager[None]:
    """Starts the engines that `measure_further` will use. The block must time nothing.

    The model's own framework may still be loading after the block, so it starts only if the timings that
    follow leave a CPU free. With --thorough, they use every CPU.
    """
    home, run = case.opened.home_engine, case.run
    is_used = options.measure and home != case.opened.engine and is_installed(home)
    has_free_cpu = options.threads < usable_cpus(machine) and not options.thorough
    if is_used and has_free_cpu and not too_wide(run, run.plan.steps, options):
        start_in_background(home)
    return looking_for_gpus() if options.measure and run.affected else nullcontext()


def check_and_time(case: CountedModel, options: Options) -> tuple[CheckedCount, Measurements]:
    """Has the hardware check the count, and times the model. Both use one load in the model's engine."""
    measured = Measurements()
    with case.deployed(timed=options.measure) as engine:
        checked = add_untrapped(check_on_hardware(case, engine, options), options)
        if options.measure and case.run.readings:
            time_in(checked.case, engine, measured, options.threads, checked.flushes)
        measured.notes += engine.notes
    return checked, measured


def time_in(
    case: CountedModel, engine: Deployment, measured: Measurements, threads: int = 1, flushed: bool = False
) -> None:
    name, feeds = engine.engine, case.run.feeds
    announce(f"Timing in {name}")

    def seconds_on(model: Deployment, count: int) -> float:
        with model.on_threads(count, flushed).with_job(timed=False) as loaded:
            return loaded.call(seconds_of, feeds, flushed)

    try:
        timer = time_flushed if flushed else partial(time_model, affected=case.run.subnormal_ops > 0)
        with engine:  # unloads the model before it is loaded again below
            time = engine.call(timer, feeds)
        if whole := deployed_with_ifs(case, name):
            try:
                measured.with_ifs[name] = seconds = seconds_on(whole, 1)
                outcome = f"takes {duration(seconds)}"
            except CannotRun as error:  # a branch that is not taken may hold an operator that doesn't load
                whole, outcome = None, f"does not run there: {error}"
            measured.notes.append(
                f"To time the layers in {name}, each ONNX If node was replaced by the branch that this input "
                f"takes. That simpler graph takes {duration(time.seconds)} on one thread, and the model with "
                f"its If nodes {outcome}."
            )
        if threads > 1:
            measured.threaded[name] = seconds_on(whole or engine, threads)
        measured.times[name] = time
    except CannotRun as error:
        measured.notes.append(f"The whole model was not timed in {name}: {error}.")


def deployed_with_ifs(case: CountedModel, engine: str) -> Deployment | None:
    """The model with its If nodes, if `case.deployed(engine)` replaces them by the branches that are taken.

    onnxruntime optimises less across the edge of a branch, so the user's file can be slower than that.
    """
    opened = case.opened
    if engine != DEFAULT_ENGINE or opened.model.checkpoint.format != "onnx" or case.run.plan.graph.skipped:
        return None
    graph = opened.lowered(case.run.feeds).graph
    if all(standard_op(node.proto) != "If" for node in graph.nodes):
        return None
    return Deployment(engine, opened.source, lambda _: graph)


def measure_further(case: CountedModel, options: Options, machine: Machine, measured: Measurements) -> None:
    """Adds the advice, the times in other engines and the replays to `measured`."""
    _measure_padding(case, options, measured)
    _measure_graph(case, options, machine, measured)
    in_torch = _module_advice(case, measured, options)
    # A finding about a torch module replaces one with the same code about its ONNX export.
    codes = {finding.code for finding in in_torch.findings}
    measured.findings = [*in_torch.findings, *(item for item in measured.findings if item.code not in codes)]
    measured.notes += in_torch.notes
    _doubt_gains_if_threads_wait(case.opened.engine, options.threads, measured)
    gains_here = any(finding.severity == "advice" for finding in measured.findings)
    if gains_here and case.run.is_problem(options.target) and not (options.flushed or measured.is_slowed):
        measured.notes.append(
            "The gains are from this CPU, where subnormals don't slow the model. "
            f"On {options.target.name}, expect them only once the subnormals are gone."
        )
    if explanation := measured.explanation:
        experiments = in_torch.experiments + explanation.experiments
        measured.explanation = replace(explanation, experiments=experiments)


def _doubt_gains_if_threads_wait(engine: str, threads: int, measured: Measurements) -> None:
    """If the threads mostly wait, gains are noise, so advice becomes notes, except that about threads."""
    if engine not in measured.threaded:
        return
    if (slowdown := measured.threaded[engine] / measured.on_one_thread(engine)) > _WAITING:
        measured.findings = [
            replace(each, severity="note", fix=None, speedup=None, command=None)
            if each.severity == "advice" and each.code != "threads"
            else each
            for each in measured.findings
        ]
        measured.notes.append(
            f"The model is {times(slowdown)} slower on {threads} threads than on one, because the threads "
            "wait for CPUs or for each other. That makes the measured gains unreliable, so they are shown "
            "as notes and not as advice. Try fewer threads."
        )


def _measure_graph(case: CountedModel, options: Options, machine: Machine, measured: Measurements) -> None:
    """Adds the advice and replays that need an ONNX graph, and the time in the model's own framework."""
    exported, notes = case.analysis.graph_for_advice(case, options)
    measured.notes += notes
    if exported is None:
        return
    own_run, case, run, opened = case.run, exported, exported.run, case.opened
    deployed = None
    if run.readings and opened.engine != DEFAULT_ENGINE:
        with case.deployed(DEFAULT_ENGINE, timed=True) as engine:
            time_in(case, engine, measured, options.threads)
        own = measured.times.get(opened.engine, ModelTime(0.0, None))
        deployed = ProfiledModel(own_run, own.profile or NO_PROFILE, own.seconds, machine, opened.engine)
        measured.notes.append(
            f"The times of the model and its layers were measured in {opened.engine}. "
            f"Rewrites were measured on its ONNX graph in {DEFAULT_ENGINE}."
        )
    if (time := measured.times.get(DEFAULT_ENGINE)) and time.profile:
        model = ProfiledModel(
            run,
            time.profile,
            time.seconds,
            machine,
            deployed=deployed,
            flushing=measured.flushing(options),
            threads=options.threads,
            threaded_seconds=measured.threaded.get(DEFAULT_ENGINE),
        )
        _explain(case, model, options, measured)
    engines = [DEFAULT_ENGINE, *options.engines]
    engines += [opened.engine] if "layers" in ENGINES[opened.engine].runs else []
    if opened.home_engine != opened.engine and _time_in_home_engine(case, options, measured):
        engines.append(opened.home_engine)
    if run.affected:
        slowed = machine.has_penalty or any(
            t.slowdown and t.slowdown.low > 1 for t in measured.times.values()
        )
        measured.replays, notes = replay_affected(run, engines, slowed, options)
        measured.notes += notes


def _explain(case: CountedModel, model: ProfiledModel, options: Options, measured: Measurements) -> None:
    samples = sorted(case.samples.samples, key=lambda sample: sample is not case.sample)
    is_for_optimize = case.opened.engine == DEFAULT_ENGINE and not case.opened.source.is_live
    optimize = OptimizeArguments(case.opened, samples, options) if is_for_optimize else None
    try:
        measured.explanation, findings = explain(
            model, case.sample.conversions, options.caller, options.thorough, optimize
        )
    except Exception as error:  # the result on subnormals must still be reported
        if os.environ.get("LAYERLAG_DEBUG"):
            raise
        measured.notes.append(
            f"The advice on the graph was left out, because of a {type(error).__name__}: {error}."
        )
        return
    measured.findings += findings


def _module_advice(case: CountedModel, measured: Measurements, options: Options) -> ModuleAdvice:
    """Advice about a torch module. It is given only for inference, and only if the module runs in torch."""
    opened, own = case.opened, measured.times.get(case.opened.engine)
    if not own or options.backward or opened.engine != opened.source.engine:
        return ModuleAdvice()
    operators = {each.step.layer: each.step.op_type for each in case.run.readings if len(each.shape) > 3}
    module = ModuleProfile(
        source=opened.source,
        sample=case.sample,
        seconds=measured.threaded.get(opened.engine, own.seconds),
        spatial_share=spatial_share(operators, own.profile),
        weight_bytes=sum(x.size * x.dtype.itemsize for x in opened.model.checkpoint.tensors.values()),
        export_seconds=measured.seconds_in(DEFAULT_ENGINE),
        flushing=measured.flushing(options),
        threads=options.threads,
    )
    with case.deployed().on_threads(options.threads, options.flushed) as engine:
        return advise_module(module, engine, options)


def _measure_padding(case: CountedModel, options: Options, measured: Measurements) -> None:
    feeds, name = case.run.feeds, case.opened.engine
    if name not in measured.times or not (batch := padded_batch(feeds)):
        return
    measured.padding = batch.waste(measured.times[name].seconds)
    if batch.share >= NOTABLE:
        announce("Timing the batch without its padding")
        try:
            with case.deployed().on_threads(options.threads, options.flushed) as engine:
                speedup = engine.call(time_unpadded, feeds, batch, measured.flushing(options))
                finding = padding_finding(batch, name, speedup)
        except CannotRun as error:
            finding = padding_finding(batch, name, str(error))
        measured.findings.append(finding)


def _time_in_home_engine(case: CountedModel, options: Options, measured: Measurements) -> bool:
    """Tries to time the model in the framework that wrote it. Returns whether replays can be tried there."""
    home = case.opened.home_engine
    if not is_installed(home):
        return False
    if too_wide(case.run, case.run.plan.steps, options):
        measured.notes.append(f"The model was not timed in {home}, {TO_SAVE_MEMORY}")
        return False
    release_heap()  # the other engine's process is about to hold several copies of the weights
    with optional_engine(home, measured.notes), case.deployed(home) as engine:
        time_in(case, engine, measured, options.threads)
        measured.notes += engine.notes if uses_fallback(home) else []
        return True
    return False
