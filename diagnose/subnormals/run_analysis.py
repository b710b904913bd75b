"""Counts the stalls of a model with no ONNX graph: its own engine runs it, and the hardware counts them.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal, and the hardware counts one by
trapping it. A count that reached its limit of traps is "capped". A suspect is a tensor or input with tiny
values, and a trial is a run with those values set to zero. `feeds` are the arrays of one set of inputs, and
`lanes` is the number of floats in a vector.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, OperatorRun, TrapBudget
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Executor, Step
from layerlag.diagnose.execution.work import Work
from layerlag.diagnose.model.graph import Constant, Graph, Node
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.diagnose.report.diagnosis import Cause
from layerlag.diagnose.subnormals.cost_model import recorded_effort
from layerlag.diagnose.subnormals.counted_model import (
    Analysis,
    CheckedCount,
    CountedModel,
    CountedRun,
    Reading,
    simulate_run,
)
from layerlag.diagnose.subnormals.counting import Count
from layerlag.diagnose.subnormals.graph_analysis import ExportAnalysis
from layerlag.diagnose.subnormals.hardware_check import (
    count_in_full,
    lane_factor,
    lane_notes,
    with_estimates,
    with_total,
)
from layerlag.diagnose.subnormals.recounting import (
    LEAST_REPORTED_SHARE,
    estimate_shares,
    operator_causes,
    ops_by_layer,
    recounted_causes,
    refine_shares,
    upstream_of_stalls,
    with_path,
)
from layerlag.diagnose.subnormals.suspects import (
    all_suspects,
    clean_suspects,
    native_guards,
)
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.isa import host_lanes
from layerlag.probes.trap.counter import TrapCount

_USUAL_BUDGET, _EXACT_BUDGET = TrapBudget(600_000, 20_000), TrapBudget(3_000_000, 100_000)
# A run that takes more traps than this is too slow to count in full for every trial.
_TRIAL_TRAPS = 200_000
_FEWEST_TRAPS_PER_OPERATOR = 2_000
# This many traps are a large enough sample to convert a count to another vector width.
_LANE_TRAPS = 10_000
# Above this many FLOPs, analysing a module's ONNX export takes longer than the rest of the diagnosis.
_MOST_EXPORTED_FLOPS = 20e9
_NOT_TRIED = "Trials of speed-ups and reruns of single layers were left out"


class RunAnalysis(Analysis):
    """For a torch module, or a file in an engine's own format. Counts are for this CPU's vector width."""

    def count_by_layer(self, feeds: Feeds, lanes: int, stage: str) -> CountedRun:
        announce(stage)
        return self._record(feeds, lanes, _USUAL_BUDGET)

    def _record(self, feeds: Feeds, lanes: int, budget: TrapBudget) -> CountedRun:
        """Records one run in the engine. The steps of the resulting plan only describe it, and can't be run.

        The counts are for this CPU's vector width. `lanes` affects only the projected time and slowdown.
        """
        with self.opened.deployed() as engine:
            try:
                operators, factor = engine.record(feeds, budget), 1.0
                if lanes != host_lanes() and any(item.stalls.ops for item in operators):
                    factor = lane_factor(engine.count(feeds, _LANE_TRAPS, _LANE_TRAPS), lanes)
            except CannotRun as error:
                raise LayerlagError(f"it doesn't run in {engine.engine}: {error}.") from None
        steps = [_step(item, f"#{at}", self.opened.engine) for at, item in enumerate(operators)]
        tensors = self.opened.model.checkpoint.tensors
        stored = {name: Constant.of(tensors[name]) for item in operators for name in item.stored}
        values = {name: InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()}
        graph = Graph([step.node for step in steps], stored, [*values.values()], [], {})
        plan = Plan(graph, steps, Constants(stored), Executor({}), folds=False)
        readings = [_reading(step, item, lanes) for step, item in zip(steps, operators, strict=True)]
        return CountedRun(
            plan, feeds, readings, values, plan, readings, operators=operators, lane_factor=factor
        )

    def _record_exactly(self, case: CountedModel, lanes: int) -> CountedModel:
        run = self._record(case.sample.feeds, lanes, _EXACT_BUDGET)
        return with_total(replace(case, run=run), run.subnormal_ops)

    def find_causes(self, checked: CheckedCount) -> list[Cause]:
        """Stalls that remain with every suspect zeroed come from operators. The rest come from suspects."""
        case, run = checked.case, checked.case.run
        if not run.subnormal_ops:
            return []
        cleaned = run.operators
        if suspects := all_suspects(run):
            thresholds, feeds = clean_suspects(suspects, run.feeds)
            with suppress(CannotRun), case.deployed(thresholds=thresholds) as engine:
                cleaned = _record_trial(run, engine, feeds)
        causes, left = operator_causes(cleaned), ops_by_layer(cleaned)
        if left.total() == run.subnormal_ops:
            return causes
        if _is_slow_to_count(run):
            causes = self._estimate_causes(case, left, causes)
        else:
            estimates = estimate_shares(case, run.operators, left, [])
            guesses = [with_path(cause, run.operators) for cause in estimates]
            causes = recounted_causes(case, [*guesses, *causes], self._likely_suspects(run))
        return [with_path(cause, run.operators) for cause in causes]

    def _likely_suspects(self, run: CountedRun) -> Collection[str] | None:
        return None

    def _estimate_causes(
        self, case: CountedModel, left: Counter[str], operators: Sequence[Cause]
    ) -> list[Cause]:
        """`left` has each layer's stalls with every suspect zeroed, and `operators` has their causes."""
        before = case.run.operators
        if left.total() > LEAST_REPORTED_SHARE * case.run.subnormal_ops:
            with case.deployed() as engine:  # to subtract `left`, both runs need the same trap limits
                before = _record_trial(case.run, engine, case.run.feeds)
        return estimate_shares(case, before, left, operators)

    def on_graph(self, case: CountedModel, lanes: int) -> CountedModel:
        feeds = case.sample.feeds
        try:
            run = simulate_run(self.opened.plan(feeds), feeds, lanes)
        except LayerlagError as error:
            raise LayerlagError(f"{self.opened.source.name}: {error}") from None
        return replace(case, analysis=ExportAnalysis(self.opened), run=run)


class ModuleAnalysis(RunAnalysis):
    """For a torch module. Each operator is counted as it runs, on part of its data if it needs many traps."""

    def recount(self, run: CountedRun, engine: Deployment, feeds: Feeds, traps: int) -> TrapCount:
        if not _is_slow_to_count(run):
            return super().recount(run, engine, feeds, traps)
        return TrapCount(sum(item.stalls.ops for item in _record_trial(run, engine, feeds)))

    def check(self, case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
        if all(item.stalls.is_exact for item in case.run.operators):
            return count_in_full(case, engine, options)
        # Some operator had too many subnormals to count in full, so don't try to count the whole run.
        case = self._record_exactly(case, options.target.lanes) if options.exact else case
        run, notes, doubt = case.run, lane_notes(options.target), None
        if sampled := dict.fromkeys(item.layer for item in run.operators if item.stalls.sampled):
            notes.append(f"The count for {_layers(sampled)} is estimated from part of the data.")
        if capped := dict.fromkeys(item.layer for item in run.operators if item.stalls.at_least):
            notes.append(f"Counting stopped early in {_layers(capped)}, so the count is a lower bound.")
            if not run.is_problem(options.target):
                doubt = f"{engine.engine} meets too many subnormals to count in {_layers(capped)}"
        total = None if sampled or capped else run.subnormal_ops
        return CheckedCount(case, host_lanes(), total, notes=notes, doubt=doubt)

    def graph_for_advice(self, case: CountedModel, options: Options) -> tuple[CountedModel | None, list[str]]:
        """Counts the module's ONNX export, and keeps only the counts of layers that stall in the module."""
        if options.backward:
            return None, ["Advice and reruns of single layers are for inference, and were left out."]
        if options.generate:
            return None, [f"{_NOT_TRIED}. To get them, run without --generate."]
        is_large = sum(reading.work.flops for reading in case.run.readings) > _MOST_EXPORTED_FLOPS
        is_wanted = getattr(self.opened.source, "exports", True) or options.thorough or options.engines
        if is_large and not is_wanted:
            return None, [f"{_NOT_TRIED}, to save time. To get them, add --thorough."]
        try:
            exported = self.on_graph(case, options.target.lanes)
        except LayerlagError as error:
            return None, [f"{_NOT_TRIED}. {error}"]
        stalling = [item for item in exported.run.counted if case.run.layer_ops[item.step.layer]]
        return replace(exported, run=replace(exported.run, counted=stalling)), []


class NativeFileAnalysis(RunAnalysis):
    """For a TFLite, OpenVINO or ncnn file. The hardware counts a whole run, and then each layer alone."""

    def _record(self, feeds: Feeds, lanes: int, budget: TrapBudget) -> CountedRun:
        assert self.opened.network.native_graph
        run = super()._record(feeds, lanes, budget)
        graph = replace(run.plan.graph, skipped=self.opened.network.native_graph.skipped)
        # Epsilons and divisors must never be named as causes, and `unseen` excludes them.
        plan = replace(run.plan, graph=graph, unseen=frozenset(native_guards(self.opened.model)))
        return replace(run, plan=plan, engine_plan=plan)

    def check(self, case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
        """The recorded total is of a whole run, so it is counted again only if capped and with --exact."""
        name, lanes = engine.engine, options.target.lanes
        case = self._record_exactly(case, lanes) if options.exact and _is_capped(case.run) else case
        run, capped = case.run, _is_capped(case.run)
        if not can_trap():
            why = f"this machine can't count stalls in {name}"
            note = f"Only the CPU's exception flags and the values' magnitudes were checked, because {why}."
            doubt = f"it meets tiny values, and {why}" if capped else None
            return CheckedCount(with_estimates(case), lanes, notes=[note], doubt=doubt)
        notes, doubt = lane_notes(options.target) if run.subnormal_ops else [], None
        if capped:
            notes.append(
                f"Counting stopped early in {name}, so this is a lower bound. --exact counts longer."
            )
            doubt = None if run.is_problem(options.target) else f"{name} meets too many subnormals to count"
        elif any(item.stalls.sampled for item in run.operators):
            notes.append(f"The layers' counts are estimates, because {name} runs a layer differently alone.")
        total = None if capped else run.subnormal_ops
        return CheckedCount(case, host_lanes(), total, notes=notes, doubt=doubt)

    def _likely_suspects(self, run: CountedRun) -> Collection[str] | None:
        return upstream_of_stalls(run.operators)

    def _estimate_causes(
        self, case: CountedModel, left: Counter[str], operators: Sequence[Cause]
    ) -> list[Cause]:
        return refine_shares(case, super()._estimate_causes(case, left, operators))

    def graph_for_advice(self, case: CountedModel, options: Options) -> tuple[CountedModel | None, list[str]]:
        note = f"{_NOT_TRIED}, because they need an ONNX graph."
        return None, [note] if options.engines or options.thorough else []


def _is_slow_to_count(run: CountedRun) -> bool:
    return sum(item.stalls.traps for item in run.operators) > _TRIAL_TRAPS


def _is_capped(run: CountedRun) -> bool:
    return any(item.stalls.at_least for item in run.operators)


def _record_trial(run: CountedRun, engine: Deployment, feeds: Feeds) -> Sequence[OperatorRun]:
    """Records a trial. Every trial has the same trap limits, so that their counts can be compared."""
    trapping = sum(item.stalls.traps > _FEWEST_TRAPS_PER_OPERATOR for item in run.operators)
    each = max(_TRIAL_TRAPS // max(trapping, 1), _FEWEST_TRAPS_PER_OPERATOR)
    return engine.record(feeds, TrapBudget(0, each))


def _layers(names: Collection[str]) -> str:
    return f"layer{'s' * (len(names) > 1)} {listed(names, 3)}"


def _step(item: OperatorRun, output: str, domain: str) -> Step:
    reads = [*item.inputs, *(f"#{at}" for at in item.tiny_from), *item.stored]
    proto = onnx.NodeProto(op_type=item.operator, domain=domain, input=reads, output=[output])
    return Step(Node(item.layer, item.op, proto), frozenset(item.stored))


def _reading(step: Step, item: OperatorRun, lanes: int) -> Reading:
    count = Count(item.stalls.ops, "hardware" if item.stalls.is_exact else "estimated")
    work, effort = Work(item.load.flops, item.load.bytes), recorded_effort(item.load, lanes)
    return Reading(step, count, item.flags, work, effort, item.shape, item.census, None)
