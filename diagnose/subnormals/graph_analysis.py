"""Counts an ONNX graph's stalls by running one step (operator) at a time, and simulating its kernel.

The simulated kernels are onnxruntime's. A stall is an instruction that takes an Intel CPU's slow path on a
subnormal, and the hardware counts one by trapping it. A count that reached its limit of traps is "capped". A
sample is one set of inputs, `feeds` are its arrays, and `lanes` is the number of floats in a vector.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.walk import calls
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.diagnosis import Cause
from layerlag.diagnose.subnormals import hardware_check
from layerlag.diagnose.subnormals.causes import trace_causes
from layerlag.diagnose.subnormals.counted_model import (
    Analysis,
    CheckedCount,
    CountedModel,
    CountedRun,
    simulate_run,
)
from layerlag.diagnose.subnormals.counting import Count, count_layer
from layerlag.diagnose.subnormals.recounting import (
    recounted_causes,
)
from layerlag.diagnose.subnormals.suspects import (
    stores_below,
    suspects,
)
from layerlag.kernels.floatbits import TINY
from layerlag.kernels.isa import host_lanes
from layerlag.probes.trap.counter import TrapCounter


class GraphAnalysis(Analysis):
    """For a model that runs in onnxruntime. The subclasses adapt it to other engines."""

    def count_by_layer(self, feeds: Feeds, lanes: int, stage: str) -> CountedRun:
        return simulate_run(self.opened.plan(feeds), feeds, lanes, stage, engine=self.opened.engine)

    def can_check(self, case: CountedModel) -> bool:
        return bool(case.run.readings)

    def check(self, case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
        check = hardware_check.count_in_full if options.exact else hardware_check.spot_check
        try:
            return check(case, engine, options)
        except CannotRun as error:
            note = f"The whole model doesn't run, so only its layers were counted: {error}."
            return CheckedCount(case, options.target.lanes, notes=[note])

    def recount_for_host(self, case: CountedModel, index: int, options: Options) -> CountedModel:
        case = super().recount_for_host(case, index, options)
        if options.target.lanes != host_lanes():  # the projected time stays that of the target's lanes
            here = case.with_sample(index, host_lanes()).run
            pairs = zip(here.readings, case.run.readings, strict=True)
            case = replace(case, run=replace(here, readings=[replace(a, effort=b.effort) for a, b in pairs]))
        if options.exact and self.opened.simulated:
            case = replace(case, run=_count_products_in_hardware(case.run))
        return case

    def find_causes(self, checked: CheckedCount) -> list[Cause]:
        case = checked.case
        traced = trace_causes(case.run, self.opened.model.checkpoint, checked.lanes)
        needs_recount = checked.layers_disagree and case.run.subnormal_ops
        return recounted_causes(case, traced) if needs_recount else traced

    def graph_for(self, run: CountedRun, feeds: Feeds) -> Graph:
        """The graph to load for `feeds`, without the layers that could not run."""
        return (
            run.plan.graph if feeds is run.feeds or run.plan.graph.skipped else super().graph_for(run, feeds)
        )

    def on_graph(self, case: CountedModel, lanes: int) -> CountedModel:
        return case

    def notes(self, case: CountedModel) -> list[str]:
        notes, graph = [], case.run.plan.graph
        if overridable := sum(not graph.constants[name].is_part for name in graph.overridable):
            notes.append(
                f"The file lists {counted(overridable, 'weight')} as inputs too, "
                "so onnxruntime can't optimise them."
            )
        if unreached := self.tiny_tensors_in_untaken_branches(case):
            notes.append(
                f"Tiny values in {listed(unreached, 1)} lie in branches that no input took. "
                "Add an --input that takes them."
            )
        return notes

    def tiny_tensors_in_untaken_branches(self, case: CountedModel) -> list[str]:
        whole = self.opened.lowered(case.sample.feeds)
        if not any(step.op_type == "If" for step in whole.steps):
            return []
        tiny = {tensor for tensor, name in suspects(whole, whole).items() if stores_below(whole, name, TINY)}
        for sample in case.samples.samples:
            if tiny:
                plan = self.opened.plan(sample.feeds)
                tiny -= {tensor for step in plan.steps for tensor in plan.tensors(step)}
        return sorted(tiny)


class ExportAnalysis(GraphAnalysis):
    """For a module that runs in its own framework, and whose layers are counted on its ONNX export."""

    def check(self, case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
        check = hardware_check.count_in_full if options.exact or can_trap() else hardware_check.spot_check
        return check(case, engine, options)

    def notes(self, case: CountedModel) -> list[str]:
        note = (
            "This machine can't count stalls in hardware, so they were simulated on an ONNX export. "
            f"The counts in {self.opened.engine} can differ widely, above all in attention and activations."
        )
        return super().notes(case) if can_trap() else [note, *super().notes(case)]


class ForeignEngineAnalysis(GraphAnalysis):
    """For a graph in an engine that is not simulated, such as OpenVINO. The hardware gives the total."""

    layers_match_engine = False

    def check(self, case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
        if not (options.exact or can_trap()):
            return _check_flags_only(case, engine, options)
        checked = hardware_check.count_in_full(case, engine, options)
        run = checked.case.run
        if checked.doubt or checked.hardware_ops != run.subnormal_ops:
            return checked
        if run.subnormal_ops >= (traps := hardware_check.trap_limit(options)):
            return checked
        ops = engine.call(_count_layers_in_engine, run.feeds, traps) if run.subnormal_ops else {}
        if ops is None or sum(ops.values()) != run.subnormal_ops:
            return checked
        return replace(checked, case=replace(checked.case, run=_with_layer_counts(run, ops)))


def _check_flags_only(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    """The check on a machine that can't trap. A low count is doubtful if any run met a subnormal."""
    run, why = case.run, f"this machine can't count stalls in {engine.engine}"
    meets = any(engine.count(sample.feeds, 1, 1).capped for sample in case.samples.samples)
    meets = meets or any(item.flags or item.count.ops for item in (*run.readings, *run.counted))
    return CheckedCount(
        hardware_check.with_estimates(case),
        options.target.lanes,
        notes=[f"The counts are estimates from a simulation of onnxruntime, because {why}."],
        doubt=f"it meets subnormals, and {why}" if meets and not run.is_problem(options.target) else None,
    )


def _count_layers_in_engine(instance: Instance, feeds: Feeds, traps: int) -> Mapping[str, float] | None:
    """Each layer's stalls, or None if the engine can't stop between layers. Runs in the engine's process."""
    if instance.measure_layers(feeds, lambda: 0) is None:  # a warm-up, so that one-time work is not counted
        return None
    counter = TrapCounter(traps, traps, alone=True)
    with counter.running():
        ops = instance.measure_layers(feeds, lambda: counter.read().total)
    return None if counter.read().capped else ops  # a count that stopped early misses the later layers


def _with_layer_counts(run: CountedRun, ops: Mapping[str, float]) -> CountedRun:
    """Replaces the simulated counts. The stalls of a folded layer go to the step that it was folded into."""
    left, steps = Counter({layer: int(count) for layer, count in ops.items()}), {}
    for item in sorted(run.counted, key=lambda item: -item.count.ops):  # a layer may be several steps
        own = left.pop(item.step.layer, 0)
        folded = sum(left.pop(node.layer, 0) for node in item.step.folded)
        steps[item.step] = replace(item, count=Count(own + folded, "estimated" if folded else "hardware"))
    unattributed = run.subnormal_ops - sum(item.count.ops for item in steps.values())
    return replace(run, counted=[steps[item.step] for item in run.counted], unattributed=unattributed)


def _count_products_in_hardware(run: CountedRun) -> CountedRun:
    """Has the hardware count the convolutions, matrix products and estimated layers, running each alone.

    A layer keeps its simulated count if it raised no floating-point flag, or if the limit of traps is
    reached. So do other kinds of layer, because alone they run other kernels than in the whole model.
    """
    chosen = {
        item.step
        for item in run.counted
        if item.flags and (item.step.op_type in operators.PRODUCTS or item.count.basis == "estimated")
    }
    counts, traps = {}, hardware_check.EXACT_TRAPS
    for call in calls(run.engine_plan.leading_to(chosen), run.feeds, "Counting each layer in hardware"):
        if call.step in chosen and traps > 0:
            count, _ = count_layer(run.engine_plan.case(call), traps)
            traps -= count.total + count.free
            if not count.capped:
                counts[call.step] = Count(count.total, "hardware")
    steps = [replace(item, count=counts.get(item.step, item.count)) for item in run.counted]
    return replace(run, counted=steps)
