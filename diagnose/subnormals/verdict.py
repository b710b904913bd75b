"""Turns stall counts and causes into the report's verdict sentence, findings and counts for each step.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal, and a cause's share is its
fraction of the stalls. A step here is one call of a model that has a state or generates tokens. `recipe` is
the code that turns on flush-to-zero in the user's runtime, and `doubt` says why a low count may be wrong.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import UNFLUSHED, UNSETTLED, Cause, StepCount
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN, Target
from layerlag.diagnose.subnormals.cost_model import clean_seconds
from layerlag.diagnose.subnormals.counted_model import CountedModel, CountedRun, projected_slowdown
from layerlag.kernels.census import census
from layerlag.kernels.counting import holds_subnormals

# Stalls without a known cause are ignored up to this share of the total.
_NEGLIGIBLE = 0.1
_SOURCES = {"weight": "Tiny weights", "input": "Tiny inputs", "operator": "Operators' tiny outputs"}
NO_WEIGHTS = (
    "This graph has no weights, so it ran with random ones. "
    "The times are valid, but layerlag could not check for subnormals."
)


def verdict(
    run: CountedRun, causes: Sequence[Cause], target: Target, measured: float | None, doubt: str | None
) -> str:
    """The report's first sentence. Pass the `measured` slowdown only if this machine is really slowed."""
    slowdown = run.slowdown(target)
    projection = f"a projected {times(slowdown)} on {target.name}"
    if doubt:
        return f"layerlag could not check whether subnormals slow this model: {doubt}."
    if not run.subnormal_ops:
        verb = "stalls on" if any(item.flags for item in run.counted) else "meets"
        return f"No arithmetic {verb} a subnormal" + (" in the layers that ran." if run.partial else ".")
    if slowdown < PROBLEM_SLOWDOWN:
        return f"Subnormals are no problem: {counted(run.subnormal_ops, 'operation')} cost {projection}."
    cost = f"a measured {times(measured)} here and {projection}" if measured else projection
    return f"Subnormals slow this model by {cost}, {_blame(causes)}."


def _blame(causes: Sequence[Cause]) -> str:
    if not causes:
        return "and their cause was not found"
    if causes[0].share > 0.5:
        return f"{'mostly ' if causes[0].share < 0.995 else ''}because of {describe_cause(causes[0])}"
    return f"with {counted(len(causes), 'cause')} led by {describe_cause(causes[0])}"


def describe_cause(cause: Cause) -> str:
    if cause.kind == "operator":
        return f"the output of {cause.path[0]}"
    return cause.tensor if cause.kind == "weight" else _input(cause.tensor)


def _input(name: str) -> str:
    return "the input" if name == "input" else f"the input {name}"


def arithmetic_findings(
    run: CountedRun, causes: Sequence[Cause], target: Target, clean: NextStep | str, recipe: str
) -> list[Finding]:
    """One finding for each kind of cause: weights, inputs and operators. `clean` is the fix for weights."""
    if not causes:
        return []
    serious = run.is_problem(target)
    groups = {kind: group for kind in _SOURCES if (group := [c for c in causes if c.kind == kind])}
    # If both operands of a multiply are tiny, each is credited with all its stalls. So cap the shares of
    # weights and inputs at the share that operators don't cause.
    shares = {kind: sum(cause.share for cause in group) for kind, group in groups.items()}
    removable = 1 - shares.get("operator", 0)
    shares = {kind: share if kind == "operator" else min(share, removable) for kind, share in shares.items()}
    findings = []
    for kind, group in groups.items():
        share = shares[kind]
        ops = round(share * run.subnormal_ops)
        leads = share == max(shares.values())
        matters = leads or 1 + share * (run.slowdown(target) - 1) >= PROBLEM_SLOWDOWN
        layers = _slowed_layers(run, group, causes if leads else None)
        findings.append(
            Finding(
                kind="subnormal",
                code=f"subnormal-{kind}",
                severity="problem" if serious and matters else "note",
                message=_message(group, layers, ops),
                layers=layers,
                fix=str(clean) if kind == "weight" else _flush_instead(kind, recipe),
                headline=f"{_SOURCES[kind]} cause {counted(ops, 'subnormal operation')}",
                command=str(clean) if kind == "weight" and isinstance(clean, NextStep) else None,
            )
        )
    return findings


def _slowed_layers(run: CountedRun, group: Sequence[Cause], all_causes: Sequence[Cause] | None) -> list[str]:
    """The stalling layers that `group` names and, given `all_causes`, those that no cause names.

    If there are none, returns every layer that `group` names.
    """
    layers = list(dict.fromkeys(layer for cause in group for layer in cause.layers))
    stalling = dict.fromkeys(item.step.layer for item in run.affected)
    named = {layer for cause in all_causes or () for layer in cause.layers}
    unnamed = [layer for layer in stalling if all_causes and layer not in named]
    return [layer for layer in layers if layer in stalling] + unnamed or layers


def _message(group: Sequence[Cause], layers: Sequence[str], ops: int) -> str:
    others = f" and {len(group) - 1} more" if len(group) > 1 else ""
    effect = f"{counted(ops, 'subnormal operation')} in {layers[0]}"
    effect += f" and {counted(len(layers) - 1, 'other layer')}" if len(layers) > 1 else ""
    ending = "" if group[0].kind == "weight" else " Cleaning the weights can't fix that."
    if group[0].spared:
        ending = (
            f" They come from the constant {group[0].spared[0]}. `clean` won't zero it, because it may be "
            "needed, as an epsilon is."
        )
    return f"Tiny values in {describe_cause(group[0])}{others} cause {effect}.{ending}"


def _flush_instead(kind: str, recipe: str) -> str:
    advice = "Zero the input's tiny values before inference, or turn" if kind == "input" else "Turn"
    return f"{advice} on flush-to-zero:\n{recipe}"


def state_fix(causes: Sequence[Cause], checkpoint: Checkpoint, recipe: str) -> str | None:
    """The fix if the first cause of kind "weight" is optimiser state or a cache, which `clean` skips."""
    first = next((checkpoint.tensors.get(cause.tensor) for cause in causes if cause.kind == "weight"), None)
    if first is None or first.role != "optimiser":
        return None
    return f"Zero the tiny values in {first.name} between steps, or turn on flush-to-zero:\n{recipe}"


def stored_finding(run: CountedRun, causes: Sequence[Cause]) -> list[Finding]:
    """A note on stored subnormals that caused no stall in this run, although `scan` would flag them."""
    blamed = {cause.tensor for cause in causes}
    idle = {
        constant.tensor: census(value).subnormal
        for name, constant in run.plan.graph.constants.items()
        if constant.tensor and constant.tensor not in blamed
        if holds_subnormals(value := run.plan.constants.value(name))
    }
    if not idle or run.partial or run.unattributed > _NEGLIGIBLE * run.subnormal_ops:
        return []
    total, most = sum(idle.values()), max(idle, key=lambda name: idle[name])
    message = (
        f"{counted(total, 'stored subnormal')} in {counted(len(idle), 'tensor')} "
        f"cost{'s' * (total == 1)} nothing on this input. "
        f"{'The largest share is' if len(idle) > 1 else 'They are' if total > 1 else 'It is'} in {most}."
    )
    return [Finding(kind="subnormal", code="harmless-subnormals", severity="note", message=message)]


def unattributed_finding(
    run: CountedRun, causes: Sequence[Cause], target: Target, recipe: str, clean: NextStep | None = None
) -> list[Finding]:
    """A finding for stalls that the hardware counts in the whole model, and that have no known cause."""
    attempt = f"Try a fixed threshold: {clean.with_options(threshold=1e-15)}\nOr turn" if clean else "Turn"
    unexplained = min(run.unattributed, round(run.subnormal_ops * (1 - sum(c.share for c in causes))))
    if unexplained <= _NEGLIGIBLE * run.subnormal_ops and (causes or not run.subnormal_ops):
        return []
    finding = Finding(
        kind="subnormal",
        code="uncounted-subnormals",
        severity="problem" if run.is_problem(target) else "note",
        message=f"{counted(unexplained or run.subnormal_ops, 'subnormal operation')} in the "
        "whole model could not be traced to a weight, an input or an operator.",
        fix=f"{attempt} on flush-to-zero:\n{recipe}",
    )
    return [finding]


def unflushed_finding(run: CountedRun, target: Target, engine: str) -> list[Finding]:
    """A finding for stalls that remain although the engine's flush-to-zero recipe was followed."""
    finding = Finding(
        kind="subnormal",
        code=UNFLUSHED,
        severity="problem" if run.is_problem(target) else "note",
        message=f"Flush-to-zero did not take effect on every thread of {engine}: "
        f"{counted(run.subnormal_ops, 'subnormal operation')} remain.",
        fix="Remove the tiny values that cause them, instead of relying on flush-to-zero.",
    )
    return [finding] if run.subnormal_ops else []


def doubt_finding(doubt: str | None, recipe: str) -> list[Finding]:
    fix = f"Diagnose with --exact on x86-64 Linux, or turn on flush-to-zero:\n{recipe}"
    message = f"The count is uncertain, because {doubt}."
    finding = Finding(kind="subnormal", code=UNSETTLED, severity="suspect", message=message, fix=fix)
    return [finding] if doubt else []


def step_counts(case: CountedModel, target: Target) -> list[StepCount]:
    """The stalls of each step, in the sequence of calls that has the worst step.

    The sample's `history` has each step's count on this CPU, and is scaled to make the worst step match
    `case.run`. A step that has no count there, but was analysed in full, gets the count from that analysis.
    """
    worst, history = case.sample.step, case.sample.history
    if worst is None:
        return _generated_steps(case, target)
    scale = case.run.subnormal_ops / real if (real := history[worst]) else 1
    counts = {step: round(ops * scale) for step, ops in enumerate(history) if ops is not None}
    for sample, ops in zip(case.samples.samples, case.counts, strict=True):
        if sample.history == history and sample.step is not None and not history[sample.step]:
            counts[sample.step] = ops
    return [StepCount(step=step, subnormal_ops=counts[step]) for step in sorted(counts)]


def _generated_steps(case: CountedModel, target: Target) -> list[StepCount]:
    """The counts of a recorded run that calls the model once for its prompt, and again for each token."""
    run, ops, efforts = case.run, Counter[int](), defaultdict(list)
    for item, final, reading in zip(run.operators, run.counted, run.readings, strict=False):
        ops[item.call] += final.count.ops
        efforts[item.call].append(reading.effort)
    steps = [
        StepCount(
            step=step,
            subnormal_ops=ops[step],
            projected_slowdown=projected_slowdown(
                target, ops[step] * run.lane_factor, clean_seconds(efforts[step], target)
            ),
        )
        for step in sorted(efforts)
    ]
    return steps if steps[1:] else []


def first_costly(steps: Sequence[StepCount], case: CountedModel, target: Target) -> int | None:
    """The first step whose slowdown is a problem or, if there is none, the first that stalls at all."""
    seconds = case.run.clean_seconds(target) / case.run.lane_factor
    stalling = [item for item in steps if item.subnormal_ops]
    costly = [
        item
        for item in stalling
        if (item.projected_slowdown or projected_slowdown(target, item.subnormal_ops, seconds))
        >= PROBLEM_SLOWDOWN
    ]
    return next((item.step for item in costly or stalling), None)


def steps_sentence(case: CountedModel, steps: Sequence[StepCount], first: int | None) -> str:
    """A sentence about the steps to append to the verdict, with a leading space. Empty for one call."""
    if steps and case.sample.step is None:
        prompt, *cached = (item.projected_slowdown or 1.0 for item in steps)
        apart = f": the slowdown is {times(prompt)} for the prompt, and {times(max(cached))} at worst later"
        return (
            f" That covers the prompt and {counted(len(cached), 'later step')}{apart * (first is not None)}."
        )
    if case.sample.step is None or first is None:
        return f" That holds over {len(case.sample.history):,} steps." if case.sample.history[1:] else ""
    return f" That is for the worst step, step {case.sample.step}. The slowdown begins at step {first}."


def with_state_fix(
    finding: Finding, causes: Sequence[Cause], states: Collection[str], recipe: str
) -> Finding:
    """If the input at fault is a state that is fed back, the fix is to clamp it between calls."""
    blamed = [cause.tensor for cause in causes if cause.kind == "input" and cause.tensor in states]
    if finding.code != "subnormal-input" or not blamed:
        return finding
    return replace(
        finding,
        fix=f"Zero the tiny values in {' and '.join(blamed)} between calls, "
        f"as in `state[abs(state) < {SMALL:g}] = 0`, or turn on flush-to-zero:\n{recipe}",
    )
