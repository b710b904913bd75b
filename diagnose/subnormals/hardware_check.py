"""Checks the layers' stall counts against the hardware's count of a whole run, and corrects them.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. The hardware counts by trapping
each instruction that meets a subnormal. A trap takes some microseconds, so every count has a limit on its
traps. A count that reached its limit is "capped", and is a lower bound. A sample is one set of inputs.
`lanes` is the number of floats in a vector, on this CPU (the host) or on the CPU projected for (the target).
"""

from dataclasses import replace

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.engines.deployment import THREADS, Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.differences import difference
from layerlag.diagnose.report.targets import Target
from layerlag.diagnose.subnormals.counted_model import CheckedCount, CountedModel, CountedRun, simulate_run
from layerlag.diagnose.subnormals.counting import Count, at_lanes
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.isa import host_lanes
from layerlag.probes.trap.counter import TrapCount

# The limits on traps: to confirm a simulated count, and to settle one that is in doubt.
_CONFIRM_TRAPS, _SETTLE_TRAPS = 10_000, 200_000
# The limits on traps for a full count, by default and with --exact.
_FULL_TRAPS, EXACT_TRAPS = 1_000_000, 3_000_000
# Two counts agree if they are within this factor.
_AGREEMENT = 1.15
# The layers' counts are scaled up by at most this factor. Beyond it, the extra stalls may be in any layer.
_WIDEST_SCALING = 2.5


def check_on_hardware(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    if not case.analysis.can_check(case):
        return CheckedCount(case, options.target.lanes)
    announce(f"Counting in {engine.engine}")
    try:
        return (_check_flushed if options.flushed else case.analysis.check)(case, engine, options)
    except CannotRun as error:
        raise LayerlagError(f"{case.opened.source.name} doesn't run in {engine.engine}: {error}.") from None


def trap_limit(options: Options) -> int:
    return EXACT_TRAPS if options.exact else _FULL_TRAPS


def count_in_full(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    """Has the hardware count every sample, and takes its counts as the totals."""
    traps = trap_limit(options)
    counts = [engine.count(sample.feeds, traps, traps) for sample in case.samples.samples]
    return _with_hardware_counts(case, counts, engine, options)


def spot_check(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    """Confirms simulated counts with few traps: on the worst sample, then on any that seemed not to stall."""
    checked = _spot_check_run(case, engine, options)
    for index, sample in enumerate(case.samples.samples):
        if checked.doubt or checked.case.run.is_problem(options.target):
            break
        unchecked = sample is not case.sample and not case.counts[index]
        if unchecked and engine.count(sample.feeds, 1, _CONFIRM_TRAPS).capped:
            other = _spot_check_run(checked.case.with_sample(index, options.target.lanes), engine, options)
            if other.doubt or other.case.run.subnormal_ops > checked.case.run.subnormal_ops:
                checked = other
    return checked


def _spot_check_run(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    run, lanes = case.run, options.target.lanes
    is_problem = run.is_problem(options.target)
    # The first limit is on traps that stall, and the second on those that don't. Missing a problem is the
    # worse error, so the first is higher if the simulation found no problem, and the second if it counted 0.
    real = engine.count(
        run.feeds,
        _CONFIRM_TRAPS if is_problem else _SETTLE_TRAPS,
        _CONFIRM_TRAPS if run.subnormal_ops else _SETTLE_TRAPS,
    )
    if real.capped and not real.total and is_problem:
        real = engine.count(run.feeds, _CONFIRM_TRAPS, _SETTLE_TRAPS)
    if real.capped and real.total <= _AGREEMENT * run.subnormal_ops:
        return _mark_inconclusive(CheckedCount(case, lanes), engine, options)
    if not real.total and not run.subnormal_ops:
        return CheckedCount(case, lanes)
    at_host_lanes = run if lanes == host_lanes() else simulate_run(run.plan, run.feeds, host_lanes())
    simulated = at_host_lanes.subnormal_ops
    if _agree(simulated, real.total) or (real.capped and real.total < simulated):
        return CheckedCount(case, lanes)
    if real.capped:
        real = engine.count(run.feeds, _SETTLE_TRAPS, _SETTLE_TRAPS)
    if simulated > real.total:  # scale, and don't subtract: the target may have stalls that the host lacks
        total = round(run.subnormal_ops * real.total / simulated)
    else:
        total = round(run.subnormal_ops + at_lanes(real, lanes) * (1 - simulated / real.total))
    note = f"{_describe(real, engine)} The simulation gave {simulated:,}, so its counts were corrected."
    disagree = max(simulated, real.total) > _WIDEST_SCALING * min(simulated, real.total)
    return CheckedCount(with_total(case, total), lanes, layers_disagree=disagree, notes=[note])


def _mark_inconclusive(checked: CheckedCount, engine: Deployment, options: Options) -> CheckedCount:
    """For a run that the hardware could not count in full, adds a note or a doubt if it seems harmless."""
    run, meets = checked.case.run, f"{engine.engine} meets subnormals"
    why = "there are too many to count" if can_trap() else "this machine can't count them in hardware"
    if any(item.flags for item in run.counted):
        note = f"{meets}, and {why}. A simulation of each layer found no stalls, but that is unconfirmed."
        return checked if run.subnormal_ops else replace(checked, notes=[*checked.notes, note])
    doubt = f"{meets} in the whole model but in no layer run alone, and {why}"
    return checked if run.is_problem(options.target) else replace(checked, doubt=doubt)


def _check_flushed(case: CountedModel, engine: Deployment, options: Options) -> CheckedCount:
    """Counts runs with the engine's flush-to-zero turned on, and measures how far that moves the outputs."""
    shown = next(index for index, sample in enumerate(case.samples.samples) if sample is case.sample)
    run = engine.flushed([sample.feeds for sample in case.samples.samples], shown, EXACT_TRAPS)
    moved = difference(engine.outputs(case.sample.feeds), run.outputs)
    change = moved.relative
    checked = _with_hardware_counts(case, run.counts, engine, options)
    most = f"{change:.2g} in relative terms and {moved.absolute:.2g} in absolute terms"
    effect = f"changes the outputs by at most {most}" if change else "leaves the outputs as they are"
    note = f"{engine.engine} ran with flush-to-zero on {THREADS} threads, which {effect}."
    unseen = any(count.capped for count in run.counts) and not checked.hardware_ops
    doubt = f"only part of the flush-to-zero run was counted in {engine.engine}" if unseen else None
    return replace(checked, notes=[note, *checked.notes], doubt=doubt, flush_change=change)


def _with_hardware_counts(
    case: CountedModel, counts: list[TrapCount], engine: Deployment, options: Options
) -> CheckedCount:
    """The result for the sample with the highest of `counts`, with its layers' counts fitted to it."""
    samples, layers_match = case.samples.samples, case.analysis.layers_match_engine
    worst = max(
        range(len(counts)), key=lambda i: (counts[i].total, counts[i].capped, samples[i] is case.sample)
    )
    real, case = counts[worst], replace(case, counts=[count.total for count in counts])
    case = case.analysis.recount_for_host(case, worst, options)
    by_layer, is_lower_bound = case.run.subnormal_ops, real.capped and not options.flushed
    total = max(real.total, by_layer) if is_lower_bound else real.total
    notes = []
    if options.exact or total:
        comparable = layers_match and not options.flushed  # the layers were counted without flushing
        layers = f" The layers' own counts add up to {by_layer:,}." if comparable else ""
        notes = [_describe(real, engine) + layers, *lane_notes(options.target)]
    case = replace(case, run=replace(case.run, lane_factor=lane_factor(real, options.target.lanes)))
    case = with_total(case, total)
    case = case if layers_match else with_estimates(case)
    checked = CheckedCount(
        case, host_lanes(), real.total, not (layers_match and _agree(by_layer, total)), notes
    )
    return _mark_inconclusive(checked, engine, options) if is_lower_bound else checked


def lane_factor(count: TrapCount, lanes: int) -> float:
    """The stalls at `lanes` vector lanes for each stall that this CPU counted."""
    return at_lanes(count, lanes) / count.total if count.total else 1.0


def lane_notes(target: Target) -> list[str]:
    note = f"The counts are for this CPU's {host_lanes()} vector lanes, and {target.name} has {target.lanes}."
    return [note] if target.lanes != host_lanes() else []


def _describe(count: TrapCount, engine: Deployment) -> str:
    ops = f"{'at least ' * count.capped}{counted(count.total, 'subnormal operation')}"
    return f"In {engine.engine}, the hardware counted {ops}, with this CPU's {host_lanes()} vector lanes."


def with_estimates(case: CountedModel) -> CountedModel:
    """Marks the count of every layer as an estimate."""
    steps = [replace(item, count=Count(item.count.ops, "estimated")) for item in case.run.counted]
    return replace(case, run=replace(case.run, counted=steps))


def with_total(case: CountedModel, total: int) -> CountedModel:
    """Sets the count of `case.sample`, and scales its layers' counts to match."""
    pairs = zip(case.samples.samples, case.counts, strict=True)
    counts = [total if sample is case.sample else ops for sample, ops in pairs]
    return replace(case, run=_scale_layers(case.run, total), counts=counts)


def _scale_layers(run: CountedRun, total: int) -> CountedRun:
    """Scales the layers' counts to add up to `total`, leaving those from the hardware as they are if it can.

    If that needs a factor above _WIDEST_SCALING, the missing stalls are recorded as unattributed instead.
    """
    certain = sum(item.count.ops for item in run.counted if item.count.basis == "hardware")
    certain = certain if certain <= total else 0
    current, wanted = run.subnormal_ops - certain, total - certain
    if wanted > _WIDEST_SCALING * current or not current:
        return replace(run, unattributed=wanted - current)
    steps, seen, given = [], 0, 0
    for item in run.counted:
        if item.count.ops and not (certain and item.count.basis == "hardware"):
            seen += item.count.ops
            ops = seen * wanted // current - given  # rounds the running sum, so that the total is exact
            given += ops
            basis = "hardware" if not wanted else item.count.basis if _agree(current, wanted) else "estimated"
            item = replace(item, count=Count(ops, basis))
        steps.append(item)
    return replace(run, counted=steps)


def _agree(a: int, b: int) -> bool:
    return max(a, b) <= _AGREEMENT * min(a, b)
