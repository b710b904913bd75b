"""`compare`: diagnoses a slow model, and finds where and why it differs from a fast copy of the network.

The swap experiment runs a layer with one model's weights on the other model's activations, which shows which
of the two cause its stalls (instructions that take the CPU's slow path on a subnormal). A step is one
operator of a layer, and a reading is what was counted in it. A sample is one set of inputs. A tiny value is
subnormal or nearly so. This file runs in the onnxruntime worker process.
"""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.diagnosis.diagnosis import diagnose_case, summarise
from layerlag.diagnose.diagnosis.measuring import Measurements, deployed_with_ifs
from layerlag.diagnose.engines.protocol import CannotRun, Profile
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, require
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.steps import Call, Step, layer_runner
from layerlag.diagnose.execution.walk import calls
from layerlag.diagnose.experiments.model_time import ModelTime, time_side_by_side
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.report.diagnosis import Comparison, Diagnosis, LayerPair, Side, Swap
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.subnormals.analysis import open_analysis
from layerlag.diagnose.subnormals.counted_model import CountedModel, CountedRun, Reading
from layerlag.diagnose.subnormals.counting import StallCounter
from layerlag.diagnose.subnormals.hardware_check import check_on_hardware
from layerlag.diagnose.subnormals.untrapped import add_untrapped
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.machine import Machine
from layerlag.probes.timing import Ratio, time_paired

_MOST_SWAPPED = 3
_SIDES: tuple[Side, Side] = ("slow", "fast")
_CONCLUSIONS = {
    "activations": "the subnormals come from the activations that it receives, not from its weights",
    "weights": "the subnormals come from its own weights, not from the activations that it receives",
    "both": "the subnormals come from both its weights and the activations that it receives",
}

_Match = tuple[Reading, Reading]
_SECONDS = 0.15
# The slow model's weights, or its activations, are blamed if they alone cause 25% of its extra stalls.
_BLAMED_SHARE = 0.25


def compare_sources(
    slow_source: Source, fast_source: Source, options: Options, machine: Machine
) -> Comparison:
    require(options.all_engines)
    analyses = [open_analysis(source, options) for source in (slow_source, fast_source)]
    opened, other = (analysis.opened for analysis in analyses)
    lanes = options.target.lanes
    options = _with_renamed_inputs(opened, other, options)
    slow = analyses[0].count(opened.samples(options), lanes)
    same_input = _rename_inputs(slow.sample, other, opened)
    fast = analyses[1].count(replace(slow.samples, samples=[same_input]), lanes)
    graphs, one_engine = _on_graphs(slow, fast, options), opened.engine == other.engine
    # Two engines name and split operators differently, so their layers are paired through the ONNX graphs.
    paired = graphs if graphs and not one_engine else (slow.run, fast.run)
    matches = _match(*paired)
    unmatched = len(paired[0].readings) - len(matches)
    if one_engine and unmatched and not any(a.step.constants for a, _ in matches):
        raise LayerlagError(
            f"{slow_source.name} and {fast_source.name} have no weighted layer of the same type and shape. "
            "`compare` takes two checkpoints of one network; use `diagnose` on each."
        )
    diagnosis = diagnose_case(slow, options, machine)
    flush = options.flushed and not diagnosis.summary.subnormal_ops
    slow_time, fast_time, ratio = _side_by_side(slow, fast, flush, profiled=True)
    fast_measured = Measurements({other.engine: fast_time} if fast_time else {})
    fast_profile = fast_time.profile if fast_time else None
    # That timing used one thread, and may have replaced each If by the branch that the input takes. If the
    # user runs the models on more threads or with such an If, time them again that way.
    if fast_time and (options.threads > 1 or any(deployed_with_ifs(x, other.engine) for x in (slow, fast))):
        slow_time, fast_time, ratio = _side_by_side(slow, fast, flush, options.threads)
        if fast_time:
            times_by_engine = fast_measured.threaded if options.threads > 1 else fast_measured.with_ifs
            times_by_engine[other.engine] = fast_time.seconds
        else:
            fast_measured = Measurements()
    with fast.deployed() as engine:
        fast_checked = add_untrapped(check_on_hardware(fast, engine, options), options)
    slow_ops, fast_ops = diagnosis.summary.subnormal_ops, fast_checked.case.run.subnormal_ops
    # Swaps always run in onnxruntime without flushing. If the user chose another engine or --flushed, skip
    # them unless the slow model stalls in the user's setting.
    other_setting = opened.engine != DEFAULT_ENGINE or options.flushed
    can_swap = one_engine and (slow_ops or not other_setting)
    swaps, clamped = _swap_worst_layers(*graphs, options) if graphs and can_swap else ([], [])
    notes = []
    if unmatched:
        notes.append(f"{unmatched} of the slow model's operators have no counterpart in the fast one.")
    if other_setting and swaps:
        notes.append(
            f"Weights and activations were swapped in {DEFAULT_ENGINE}, which can run one layer alone."
        )
    if left_out := fast.run.plan.graph.skipped:
        notes.append(
            f"{counted(len(left_out), 'layer')} of {fast_source.name} did not run "
            f"({left_out[0].layer}: {left_out[0].reason}), "
            "so its figures cover only the rest."
        )
    pairs = _pairs(
        matches,
        defaultdict(int, {layer.name: layer.subnormal_ops for layer in diagnosis.layers})
        if other_setting
        else slow.run.layer_ops,
        (fast_checked.case if other_setting else fast).run.layer_ops,
        {layer.name: layer.seconds for layer in diagnosis.layers},
        fast_profile,
    )
    differing = (a.step.layer for a, b in matches if _steps_differ(a, b))
    if not one_engine:
        differing = (pair.name for pair in pairs if _far_apart(pair.slow_ops, pair.fast_ops))
    return Comparison(
        **{**vars(diagnosis), "command": "compare", "notes": diagnosis.notes + notes},
        fast_model=fast_source.name,
        fast_summary=summarise(fast_checked, fast_checked.causes(), fast_measured, options, machine),
        paired_seconds=[time.seconds for time in (slow_time, fast_time) if time],
        measured_ratio=ratio.value if ratio and ratio.measurable else None,
        pairs=pairs,
        first_difference=next(differing, None),
        swaps=swaps,
        clamped_swaps=clamped,
        follows=_cause_of_stalls(swaps, swaps[0].layer) if swaps else None,
        conclusion=_conclusion_from_swaps(swaps, clamped, slow.run, slow_ops, fast_ops)
        if swaps or (graphs and not (slow_source.is_live or fast_source.is_live))
        else _conclusion_from_totals(diagnosis, fast_checked.case, options),
    )


def _swap_worst_layers(slow: CountedRun, fast: CountedRun, options: Options) -> tuple[list[Swap], list[Swap]]:
    """Runs the swap experiment on the layers whose stalls in `slow` most exceed those in `fast`."""
    worst = {
        a.step.layer: (a, b)
        for a, b in sorted(_match(slow, fast), key=_extra_stalls)
        if _extra_stalls((a, b)) > 0
    }
    chosen = sorted(worst.values(), key=_extra_stalls, reverse=True)[:_MOST_SWAPPED]
    steps: list[dict[Side, Step]] = [{"slow": a.step, "fast": b.step} for a, b in chosen]
    return swap({"slow": slow, "fast": fast}, steps, options.target.lanes, options.threshold)


def _on_graphs(
    slow: CountedModel, fast: CountedModel, options: Options
) -> tuple[CountedRun, CountedRun] | None:
    """Counts both models' stalls on their ONNX graphs. None if either lacks one, as with --backward."""
    with suppress(LayerlagError):
        if not options.backward:
            return slow.on_graph(options.target.lanes).run, fast.on_graph(options.target.lanes).run
    return None


def _with_renamed_inputs(opened: OpenedModel, other: OpenedModel, options: Options) -> Options:
    """`options` with its inputs renamed for `opened`, if they were made for the `other` model."""
    if opened.source.is_live or not isinstance(options.inputs, Samples):
        return options
    samples = [_rename_inputs(sample, opened, other) for sample in options.inputs.samples]
    return replace(options, inputs=replace(options.inputs, samples=samples))


def _rename_inputs(sample: Sample, opened: OpenedModel, other: OpenedModel) -> Sample:
    """A sample of the `other` model, with the input names that `opened` uses."""
    names, feeds = [spec.name for spec in opened.network.inputs], sample.feeds
    if names == [spec.name for spec in other.network.inputs]:
        names = list(feeds)  # keep the feeds' names, since an input that is a sequence has several feeds
    if len(names) != len(feeds):
        raise LayerlagError(
            f"{opened.source.name} takes {len(names)} inputs and "
            f"{other.source.name} takes {len(feeds)}. "
            "`compare` takes two checkpoints of one network."
        )
    if set(names) == set(feeds):
        return sample
    return replace(sample, feeds=dict(zip(names, feeds.values(), strict=True)))


def _side_by_side(
    slow: CountedModel, fast: CountedModel, flush: bool, threads: int = 1, profiled: bool = False
) -> tuple[ModelTime | None, ModelTime | None, Ratio | None]:
    """Each model's time, and their ratio. With `profiled`, the fast model's layers are timed too."""
    a, b = slow.run, fast.run
    same_work = len(a.plan.graph.skipped) == len(b.plan.graph.skipped)
    if same_work and slow.opened.engine == fast.opened.engine:  # two engines don't share a process
        announce("Timing the two side by side")
        if profiled:
            models = [slow.deployed(), fast.deployed(timed=True)]
        else:
            models = [deployed_with_ifs(each, slow.opened.engine) or each.deployed() for each in (slow, fast)]
        first, second = (each.on_threads(threads, flush) for each in models)
        with suppress(CannotRun), first, second:
            return first.call_beside(partial(time_side_by_side, flush=flush), a.feeds, second, b.feeds)
    return None, None, None


def _match(slow: CountedRun, fast: CountedRun) -> list[_Match]:
    """Pairs the steps by operator and shapes, since two exports of one network may name them differently."""

    def signature(reading: Reading, run: CountedRun) -> tuple:
        read = [run.values[name] for name in reading.step.activations if name in run.values]
        return reading.step.op_type, reading.shape, reading.work.flops, *((x.dtype, x.shape) for x in read)

    ours, theirs = ([signature(reading, run) for reading in run.readings] for run in (slow, fast))
    if ours == theirs:
        return list(zip(slow.readings, fast.readings, strict=True))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return [(slow.readings[a + i], fast.readings[b + i]) for a, b, size in blocks for i in range(size)]


def _extra_stalls(match: _Match) -> int:
    return match[0].count.ops - match[1].count.ops


def _steps_differ(slow: Reading, fast: Reading) -> bool:
    """Whether one has far more subnormal arithmetic, or far more tiny outputs, than the other."""
    figures = [(r.count.ops, r.census.subnormal + r.census.tiny) for r in (slow, fast)]
    return any(map(_far_apart, *figures))


def _far_apart(a: int, b: int) -> bool:
    return max(a, b) > 2 * min(a, b)


def _pairs(
    matches: Sequence[_Match],
    slow_ops: Mapping[str, int],
    fast_ops: Mapping[str, int],
    slow_seconds: Mapping[str, float | None],
    fast: Profile | None,
) -> list[LayerPair]:
    # If a fast layer matches several slow ones, it is paired only with the one that stalls most.
    ranked = sorted(matches, key=lambda match: slow_ops[match[0].step.layer])
    partners: dict[str, list[str]] = {a.step.layer: [] for a, _ in matches}
    for theirs, name in {b.step.layer: a.step.layer for a, b in ranked}.items():
        partners[name].append(theirs)
    return [
        LayerPair(
            name=name,
            slow_ops=slow_ops[name],
            fast_ops=sum(fast_ops[layer] for layer in layers),
            slow_seconds=slow_seconds.get(name) if fast else None,
            fast_seconds=sum((fast.seconds.get(layer, 0.0) for layer in layers), 0.0) if fast else None,
        )
        for name, layers in partners.items()
    ]


def _conclusion_from_totals(first: Diagnosis, second: CountedModel, options: Options) -> str:
    """The conclusion from the two totals alone, for models whose layers can't be swapped."""
    run, own = second.run, first.summary
    sides = [
        (first.model, own.engine, own.subnormal_ops, own.projected_slowdown),
        (second.opened.source.name, second.opened.engine, run.subnormal_ops, run.slowdown(options.target)),
    ]
    slow = [f"{name} in {engine}" for name, engine, _, slowdown in sides if slowdown >= PROBLEM_SLOWDOWN]
    figures = (
        f"{name} has {counted(ops, 'subnormal operation')} in {engine}, "
        f"for a projected slowdown of {times(slowdown)}"
        for name, engine, ops, slowdown in sides
    )
    lead = f"only {slow[0]}" if len(slow) == 1 else "both models" if slow else "neither model"
    fewer, more = sorted(sides, key=lambda side: side[2])
    if len(slow) != 1 and more[2] > 2 * fewer[2]:
        lead += f", but {more[0]} in {more[1]} meets far more of them"
    return f"Subnormals slow {lead}: {'; '.join(figures)}."


def _conclusion_from_swaps(
    swaps: Sequence[Swap], clamped: Sequence[Swap], slow: CountedRun, slow_ops: int, fast_ops: int
) -> str:
    if fast_ops > 2 * slow_ops:
        return "The second model has more subnormal arithmetic: try the two in the other order."
    if not swaps:
        return "Subnormals don't explain a difference: no layer meets more of them in the first model."
    layer, follows = swaps[0].layer, _cause_of_stalls(swaps, swaps[0].layer)
    left = clamped[0].subnormal_ops / swaps[0].subnormal_ops
    effect = "removes them" if left < 0.01 else f"leaves {left:.0%} of them"
    others = [(name, _cause_of_stalls(swaps, name)) for name in dict.fromkeys(swap.layer for swap in swaps)]
    exceptions = "".join(f" In {name}, {_CONCLUSIONS[other]}." for name, other in others if other != follows)
    weighted = any(step.layer == layer and slow.plan.tensors(step) for step in slow.plan.steps)
    no_weights = "which has no weights, the subnormals come from the activations that it receives"
    finding = _CONCLUSIONS[follows] if weighted else no_weights
    return f"In {layer}, {finding}. Zeroing the tiny values {effect}.{exceptions}"


def swap(
    runs: Mapping[Side, CountedRun], steps: Sequence[Mapping[Side, Step]], lanes: int, threshold: float
) -> tuple[list[Swap], list[Swap]]:
    """Runs each pair of steps on all four mixes of slow and fast weights and activations.

    Returns those results, and the same with every value below `threshold` set to zero.
    """
    found = {side: _calls_of(runs[side], [pair[side] for pair in steps]) for side in _SIDES}
    counters = {side: StallCounter(runs[side].plan, lanes) for side in _SIDES}
    tables: tuple[list[Swap], list[Swap]] = [], []
    for pair in steps:
        cases = {side: runs[side].plan.case(found[side][pair[side]]) for side in _SIDES}
        mixed = {}
        for weights, activations in itertools.product(_SIDES, _SIDES):
            feeds = dict(zip(cases[weights].feeds, cases[activations].feeds.values(), strict=True))
            mixed[0, weights, activations] = replace(cases[weights], feeds=feeds)
            mixed[1, weights, activations] = mixed[0, weights, activations].clamped(threshold)
        arms = {str(key): layer_runner(case).run for key, case in mixed.items()}
        timings = time_paired(arms, budget=_SECONDS)
        for key, case in mixed.items():
            table, weights, activations = key
            call = runs[weights].plan.executor.call(pair[weights], {**case.constants, **case.feeds})
            row = Swap(
                layer=pair["slow"].layer,
                weights=weights,
                activations=activations,
                subnormal_ops=counters[weights].count(call).ops,
                seconds=timings.seconds(str(key)),
            )
            tables[table].append(row)
    return tables


def _cause_of_stalls(swaps: Sequence[Swap], layer: str) -> Literal["weights", "activations", "both"]:
    """The cause of the layer's stalls. "both" means that either one is enough, or that both are needed."""
    ops = {(swap.weights, swap.activations): swap.subnormal_ops for swap in swaps if swap.layer == layer}
    enough = ops["fast", "fast"] + _BLAMED_SHARE * (ops["slow", "slow"] - ops["fast", "fast"])
    by_weights, by_activations = ops["slow", "fast"] >= enough, ops["fast", "slow"] >= enough
    return "both" if by_weights == by_activations else "weights" if by_weights else "activations"


def _calls_of(run: CountedRun, steps: Sequence[Step]) -> dict[Step, Call]:
    walk = calls(run.plan.leading_to(steps), run.feeds, "Swapping weights and activations")
    return {call.step: call for call in walk if call.step in steps}
