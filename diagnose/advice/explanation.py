"""Runs every check of a profiled model's speed, and collects the findings.

A check yields observations, which are possible causes of slowness. A trial times a change that may fix one.
Trials always run in onnxruntime. `model.deployed` is set if the user's engine is another.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from layerlag.diagnose.advice import run_settings, sparsity
from layerlag.diagnose.advice.observations import Observation, Proposal, findings_of
from layerlag.diagnose.advice.profiled_model import ProfiledModel
from layerlag.diagnose.advice.proposals import propose
from layerlag.diagnose.advice.rewrite_trials import OptimizeArguments, RewriteTrials
from layerlag.diagnose.advice.trials import AdviceTrials
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.base.wording import named, percent
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.model import operators
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.explanation import Bound, Explanation, RooflinePoint, TimeAccount

_CONVERSIONS = ("ReorderInput", "ReorderOutput", "Transpose")
# A layer is slow if it reaches less than this fraction of the machine's peak speed.
_LOW_EFFICIENCY = 0.15
# Report a slow layer if it takes 5% of the model's time, and an operator type if its slow layers take 30%.
_LEAST_SHARE, _DOMINANT_SHARE = 0.05, 0.3
# Layers quicker than this are never reported as slow, since much of their time is call overhead.
_SHORTEST_SECONDS = 2e-5
_TRUE_IN_ANY_ENGINE = ("busy-machine", "dead-channels")
_BUSY = Observation(
    "busy-machine",
    "The machine was busy, so times may be too high",
    "Other programs kept using the CPU. Times on one thread exclude the time spent waiting for the CPU. "
    "Counts are not affected.",
)


def explain(
    model: ProfiledModel,
    conversions: Mapping[str, Sequence[str]],
    caller: Caller,
    thorough: bool,
    optimize: OptimizeArguments | None = None,
) -> tuple[Explanation, list[Finding]]:
    """Runs every check. `conversions` says how each input was converted from the form that the user gave."""
    announce("Looking at sparsity and layout")
    with scratch_folder() as folder:
        trials = AdviceTrials(model, folder, thorough)
        found = [
            *RewriteTrials(trials, optimize).run(propose(model)),
            *_unless_refused(run_settings.copied_inputs(trials, conversions, caller.layouts)),
            *sparsity.scattered_zeros(trials),
            *_unless_refused(run_settings.fresh_outputs(trials)),
        ]
        buffers = run_settings.buffer_cost(trials)
        found += _unless_refused(run_settings.memory_pool(trials, buffers))
        # With more threads than CPUs, our own threads cause waiting, so it is no sign of other programs.
        busy = model.threads <= run_settings.usable_cpus(model.machine) and trials.was_busy()
        sweep, on_threads = run_settings.thread_sweep(trials, caller, busy)
    gains = [each for each in found if each.saved]
    explained = {layer for each in gains for layer in (*each.layers, *each.experiments[-1].layers)}
    slow_layers = () if model.deployed else inefficient_layers(model, explained, busy)
    found += [*on_threads, *slow_layers, *([_BUSY] if busy else [])]
    own, findings = model.deployed or model, findings_of(found)
    for_own_engine = [] if model.deployed else found
    explanation = Explanation(
        engine=own.engine,
        account=_time_account(own),
        roofline=own.roofline,
        sparsity=sparsity.sparsity_table(model),
        experiments=[trial for each in found for trial in each.experiments],
        threads=sweep,
        buffers=buffers,
        busy=busy,
        unsettled=sorted({each.code for each in for_own_engine if each.undecided}),
        untried=sorted(
            {x.rewrite for x in for_own_engine if isinstance(x, Proposal) and x.untried and x.rewrite}
        ),
    )
    return explanation, [*map(_for_another_engine, findings)] if model.deployed else findings


def _for_another_engine(finding: Finding) -> Finding:
    """Turns the finding into a note about onnxruntime, since its gain says little about another engine."""
    note = replace(finding, severity="note", fix=None, speedup=None, command=None)
    if finding.code in _TRUE_IN_ANY_ENGINE:
        return note
    label = f"If run in {DEFAULT_ENGINE}: "
    return replace(note, headline=f"{label}{finding.headline}", message=f"{label}{finding.message}")


def inefficient_layers(
    model: ProfiledModel, explained: Container[str], busy: bool = False
) -> Iterator[Observation]:
    """Notes on layers that run far below the machine's peak, with no known change that would help."""
    # On a CPU with a subnormal penalty, a layer with subnormal operations is already explained.
    stalling = {reading.step.layer for reading in model.run.affected if model.machine.has_penalty}
    ceiling = _LOW_EFFICIENCY / (3 if busy else 1)  # other programs slow a layer by evicting its cached data
    least, steps = model.profile.least, {step.layer: step for step in model.plan.steps}
    slow = [
        point
        for point in sorted(model.roofline, key=lambda point: -point.seconds)
        if point.layer in steps and point.layer not in stalling and point.layer not in explained
        if least.get(point.layer, 0.0) > max(point.efficiency * point.seconds / ceiling, _SHORTEST_SECONDS)
    ]
    products = {step.layer for step in model.plan.steps if step.op_type in operators.PRODUCTS}
    by_op = defaultdict(list)
    for point in slow:
        if point.layer not in products:  # if a Conv or MatMul is slow, blame its shape and not its type
            by_op[steps[point.layer].node.op].append(point)
    for op, points in by_op.items():
        if model.share(sum(point.seconds for point in points)) >= _DOMINANT_SHARE:
            slow = [point for point in slow if point not in points]
            yield _slow_layers(model, "slow-operator", f"{op[:40]} runs on a slow kernel", points)
    if slow := [point for point in slow if model.share(point.seconds) >= _LEAST_SHARE]:
        yield _slow_layers(model, "low-efficiency", "Some layers run far below what this CPU can do", slow)


def _slow_layers(
    model: ProfiledModel, code: str, headline: str, points: Sequence[RooflinePoint]
) -> Observation:
    worst, layers, seconds = points[0], [p.layer for p in points], sum(p.seconds for p in points)
    peak = {"compute": "arithmetic speed", "memory": "memory speed", "overhead": "speed"}[worst.bound]
    description = (
        f"{headline}: {named(layers)} ({model.cost(seconds)}). "
        f"{'The costliest' if layers[1:] else 'It'} reaches {percent(worst.efficiency)} "
        f"of the CPU's peak {peak}."
    )
    return Observation(
        code, headline, description, layers, expected_saving=seconds if code == "slow-operator" else 0
    )


def _time_account(model: ProfiledModel) -> TimeAccount:
    points = model.points.values()
    return TimeAccount(
        model_seconds=model.seconds,
        layer_seconds=sum(point.seconds for point in points),
        conversion_seconds=sum(node.seconds for node in model.profile.nodes if node.op_type in _CONVERSIONS),
        seconds_by_bound={
            bound: sum(point.seconds for point in points if point.bound == bound) for bound in get_args(Bound)
        },
    )


def _unless_refused(observations: Iterable[Observation]) -> list[Observation]:
    """The observations, or none if their trial raises CannotRun, as when the model's outputs are random."""
    try:
        return list(observations)
    except CannotRun:
        return []
