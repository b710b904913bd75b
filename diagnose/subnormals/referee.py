"""The real session has the last word: the hardware counts one run of it, and the layers' sum must agree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.engines.onnxruntime.engine import ENGINE, SessionRunner
from layerlag.diagnose.engines.onnxruntime.sessions import Session, open_session, session_options, write_model
from layerlag.diagnose.engines.protocol import CannotRun, Runner
from layerlag.diagnose.execution.options import PROBLEM_SLOWDOWN, Options
from layerlag.diagnose.execution.walk import calls
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.subnormals.counting import Count
from layerlag.diagnose.subnormals.counting.trapped import at_lanes, can_trap, trap
from layerlag.diagnose.subnormals.survey import Survey, survey
from layerlag.diagnose.subnormals.worst_case import WorstCase
from layerlag.kernels.isa import host_lanes
from layerlag.probes.trap.tally import TrapCount

# Traps, of some microseconds each: to check a count, to settle one that is in doubt, and for --exact.
_CHECK, _SETTLE, _EXACT = 10_000, 200_000, 3_000_000
# Counts within this factor agree.
_AGREEMENT = 1.15
# Beyond this factor, the stalls that were missed need not be where the others are.
_WIDEST_SCALING = 2.5


@dataclass(frozen=True)
class Ruling:
    study: WorstCase
    hardware_ops: int | None = None  # with --exact
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None  # why a low count is no all-clear


class _Sessions:
    """The session of the graph last asked for."""

    def __init__(self) -> None:
        self._latest: tuple[Graph, Session] | None = None

    def runner(self, graph: Graph, feeds: Feeds) -> Runner:
        if self._latest is None or self._latest[0] is not graph:
            self._latest = None
            with scratch_folder() as folder:
                path = write_model(graph, folder, overridable=True)
                self._latest = graph, open_session(path, session_options(hoard=False))
        return SessionRunner(self._latest[1], feeds, flush=False)


def referee(study: WorstCase, options: Options) -> Ruling:
    if options.exact_counts:  # of a torch module, in torch
        return _exactly(_worst(study, options.exact_counts, options), options.exact_counts, options)
    if not study.survey.readings or not study.survey.plan.folds:
        return Ruling(study)
    announce("Checking the count in onnxruntime")
    sessions = _Sessions()
    try:
        return _exact(study, options, sessions) if options.exact else _checked(study, options, sessions)
    except CannotRun as error:
        return Ruling(
            study, notes=[f"The whole model doesn't run, so only its layers were counted: {error}."]
        )


def _checked(study: WorstCase, options: Options, sessions: _Sessions) -> Ruling:
    ruling = _rule_on(study, options, sessions.runner(study.survey.plan.graph, study.survey.feeds))
    for index, sample in enumerate(study.samples.samples):
        if ruling.doubt or ruling.study.survey.slowdown(options.target) >= PROBLEM_SLOWDOWN:
            break
        if sample is not study.sample and not study.counts[index] and not study.survey.plan.graph.skipped:
            runner = sessions.runner(study.subject.plan(sample.feeds).graph, sample.feeds)
            if trap(runner.run, 1, _CHECK).total if can_trap() else runner.flags():
                other = _rule_on(_showing(ruling.study, index, options.target.lanes), options, runner)
                if other.doubt or other.study.survey.subnormal_ops > ruling.study.survey.subnormal_ops:
                    ruling = other
    return ruling


def _rule_on(study: WorstCase, options: Options, runner: Runner) -> Ruling:
    ran, lanes = study.survey, options.target.lanes
    reading = _count(runner, ran, options) if can_trap() else TrapCount(capped=bool(runner.flags()))
    if reading.capped and reading.total <= _AGREEMENT * ran.subnormal_ops:
        return _unsettled(study, options)
    if not reading.total and not ran.subnormal_ops:
        return Ruling(study)
    at_host = (
        ran if lanes == host_lanes() else survey(ran.plan, ran.feeds, host_lanes(), "Checking the count")
    )
    ours, real = at_host.subnormal_ops, reading.total
    if reading.capped and real <= _AGREEMENT * ours:
        return _unsettled(study, options)
    if _agree(ours, real):
        return Ruling(study)
    if reading.capped:
        reading = trap(runner.run, _SETTLE, _SETTLE)
    if lanes == host_lanes():
        total = reading.total
    elif ours > reading.total:  # what only the target's kernels stall on is still there
        total = round(ran.subnormal_ops * reading.total / ours)
    else:
        total = round(ran.subnormal_ops + at_lanes(reading, lanes) * (1 - ours / reading.total))
    note = f"{_sentence(reading, 'onnxruntime')} Layer by layer there are {ours:,}, which was corrected."
    return Ruling(_with_survey(study, _adding_up_to(total, ran)), notes=[note])


def _count(runner: Runner, ran: Survey, options: Options) -> TrapCount:
    """An all-clear is worth more traps than a problem, and flags with nothing counted are worth the most."""
    runner.run()
    clear = ran.slowdown(options.target) < PROBLEM_SLOWDOWN
    reading = trap(runner.run, _SETTLE if clear else _CHECK, _CHECK if ran.subnormal_ops else _SETTLE)
    may_be_phantom = ran.subnormal_ops and reading.capped and not reading.total and not clear
    return trap(runner.run, _CHECK, _SETTLE) if may_be_phantom else reading


def _unsettled(study: WorstCase, options: Options) -> Ruling:
    """The real session meets subnormals, and the hardware couldn't judge them all."""
    ran = study.survey
    why = "there are too many to trap" if can_trap() else "this host can't trap them"
    if any(item.flags for item in ran.counted):
        note = f"onnxruntime meets subnormals, and {why}: that none stalls is known only from the layers."
        return Ruling(study, notes=[] if ran.subnormal_ops else [note])
    doubt = f"onnxruntime meets subnormals that none of its layers meets alone, and {why}"
    return Ruling(study, doubt=doubt if ran.slowdown(options.target) < PROBLEM_SLOWDOWN else None)


def _exact(study: WorstCase, options: Options, sessions: _Sessions) -> Ruling:
    def count(feeds: Feeds) -> TrapCount:
        own = feeds is study.survey.feeds or study.survey.plan.graph.skipped
        graph = (study.survey.plan if own else study.subject.plan(feeds)).graph
        return _counted(sessions.runner(graph, feeds).run, _EXACT)

    readings = [count(sample.feeds) for sample in study.samples.samples]
    study = _worst(study, readings, options)
    return _exactly(replace(study, survey=_with_trapped_products(study.survey)), readings, options)


def _worst(study: WorstCase, readings: Sequence[TrapCount], options: Options) -> WorstCase:
    """The study of the input on which the hardware counted the most, at this CPU's lanes."""
    counts = [reading.total for reading in readings]
    index, study = counts.index(max(counts)), replace(study, counts=counts)
    same = study.samples.samples[index] is study.sample and options.target.lanes == host_lanes()
    return study if same else _showing(study, index, host_lanes())


def _exactly(study: WorstCase, readings: Sequence[TrapCount], options: Options) -> Ruling:
    reading = max(readings, key=lambda reading: reading.total)
    ran, target = study.survey, options.target
    engine = "torch" if options.exact_counts else "onnxruntime"
    notes = [f"{_sentence(reading, engine)} Layer by layer there are {ran.subnormal_ops:,}."]
    if target.lanes != host_lanes():
        notes.append(
            f"The counts are at this CPU's {host_lanes()} lanes, and {target.name} has {target.lanes}."
        )
    total = max(reading.total, ran.subnormal_ops) if reading.capped else reading.total
    return Ruling(_with_survey(study, _adding_up_to(total, ran)), reading.total, notes)


def _counted(run: Callable[[], object], traps: int) -> TrapCount:
    run()
    return trap(run, traps, traps)


def _sentence(reading: TrapCount, engine: str) -> str:
    ops = f"{'at least ' * reading.capped}{counted(reading.total, 'subnormal operation')}"
    return f"In {engine}, the hardware counted {ops} at this CPU's {host_lanes()} lanes."


def _showing(study: WorstCase, index: int, lanes: int) -> WorstCase:
    sample = study.samples.samples[index]
    return replace(study, sample=sample, survey=next(study.subject.surveys([sample], lanes)))


def _with_survey(study: WorstCase, ran: Survey) -> WorstCase:
    pairs = zip(study.samples.samples, study.counts, strict=True)
    counts = [ran.subnormal_ops if sample is study.sample else ops for sample, ops in pairs]
    return replace(study, survey=ran, counts=counts)


def _adding_up_to(total: int, ran: Survey) -> Survey:
    """Scales the layers to fit, sparing those that the hardware counted. A wide gap is left unplaced."""
    certain = sum(item.count.ops for item in ran.counted if item.count.basis == "hardware")
    certain = certain if certain <= total else 0
    ours, real = ran.subnormal_ops - certain, total - certain
    if real > _WIDEST_SCALING * ours or not ours:
        return replace(ran, unplaced=real - ours)
    items, seen, given = [], 0, 0
    for item in ran.counted:
        if item.count.ops and not (certain and item.count.basis == "hardware"):
            seen += item.count.ops
            ops = seen * real // ours - given
            given += ops
            basis = "hardware" if not real else item.count.basis if _agree(ours, real) else "estimated"
            item = replace(item, count=Count(ops, basis))
        items.append(item)
    return replace(ran, counted=items)


def _agree(a: int, b: int) -> bool:
    return max(a, b) <= _AGREEMENT * min(a, b)


def _with_trapped_products(ran: Survey) -> Survey:
    """Products and estimated layers are counted again. The others run differently alone than in the model."""
    chosen = {
        item.step
        for item in ran.counted
        if item.flags and (item.step.op_type in operators.PRODUCTS or item.count.basis == "estimated")
    }
    counts, allowance = {}, _EXACT
    for call in calls(ran.engine_plan.leading_to(chosen), ran.feeds, "Counting each layer in hardware"):
        if call.step in chosen and allowance > 0:
            reading = _counted(ENGINE.prepare(ran.engine_plan.case(call), flush=False).run, allowance)
            allowance -= reading.total + reading.free
            if not reading.capped:
                counts[call.step] = Count(reading.total, "hardware")
    return replace(
        ran, counted=[replace(item, count=counts.get(item.step, item.count)) for item in ran.counted]
    )
