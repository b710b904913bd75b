"""Adds the stalls that raise no trap to a model's count, with their causes and a fix that removes them.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. torch hands exp, tanh, sqrt and
the like to MKL. Other stalls are counted by floating-point traps, but MKL turns those off, so its stalls are
estimated from the operands. A suspect is an input or stored tensor that holds tiny values, and to clean it
is to zero them. A recording lists the operators of one run.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.engines.protocol import CannotRun, Instance, OperatorRun, Stalls, UntrappedCall
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import UNFLUSHED, UNSETTLED, Cause
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.subnormals import recounting
from layerlag.diagnose.subnormals.counted_model import (
    CheckedCount,
    CountedModel,
    CountedRun,
    projected_slowdown,
)
from layerlag.diagnose.subnormals.counting import Count
from layerlag.diagnose.subnormals.hardware_check import with_total
from layerlag.diagnose.subnormals.suspects import all_suspects
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import clamp
from layerlag.kernels.fpmode import Flush, flush_mode

# A fix may leave this share of the stalls, unless those left would still slow the model noticeably.
_NEGLIGIBLE = 0.1
# The thresholds that a fix may suggest. The product of two values above 1e-18 doesn't underflow.
_LEVELS = (1e-30, 1e-18, 1e-14, 1e-12, 1e-10, SMALL)
# For each torch operator: a line that clamps its operand so that the result can't underflow, and the bound
# for that line in float32 and in float64. The bounds leave room for the result to be multiplied later.
_FLOORS = {
    "exp": ("x = x.clamp(min=-{})", 60, 600),
    "logsumexp": ("x = x.clamp(min=x.amax(dim, keepdim=True) - {})", 60, 600),
    "erfc": ("x = x.clamp(-{0}, {0})", 7.5, 24),
    "erf": ("x = x.clamp(-{0}, {0})", 7.5, 24),  # its gradient is exp(-x * x)
}
_ZERO_MOMENTS = """\
# Between steps:
for state in optimizer.state.values():
    for value in state.values():
        if torch.is_tensor(value) and value.is_floating_point():
            value[value.abs() < {:g}] = 0"""

_Recording = Sequence[OperatorRun]


def add_untrapped(checked: CheckedCount, options: Options) -> CheckedCount:
    """Adds the stalls that raise no trap to `checked`, on the input with the most stalls in total."""
    case = checked.case
    if not load_engine(case.opened.engine).records:
        return checked
    announce("Looking for stalls that raise no trap")
    try:
        plain = [
            (sample is case.sample and case.run.operators) or _record(case, sample.feeds, False)
            for sample in case.samples.samples
        ]
        recordings = [
            _record(case, sample.feeds, True) if options.flushed and _has_calls(recording) else recording
            for sample, recording in zip(case.samples.samples, plain, strict=True)
        ]
    except CannotRun as error:
        raise LayerlagError(
            f"{case.opened.source.name} doesn't run in {case.opened.engine}: {error}."
        ) from None
    added = [sum(map(_stalls, recording)) for recording in recordings]
    totals = [trapped + untrapped for trapped, untrapped in zip(case.counts, added, strict=True)]
    worst = max(range(len(totals)), key=lambda at: (totals[at], case.samples.samples[at] is case.sample))
    if case.samples.samples[worst] is not case.sample:
        case = with_total(case.with_sample(worst, options.target.lanes), case.counts[worst])
        checked = replace(checked, case=case, hardware_ops=checked.hardware_ops and case.counts[worst])
    run = _with_estimates(case.run, recordings[worst])
    totals[worst], doubt = run.subnormal_ops, _doubt(plain, run, options)
    if not any(added) and not doubt:
        return replace(checked, notes=[*checked.notes, *_notes(recordings[worst])])
    return UntrappedCount(
        case=replace(case, run=run, counts=totals),
        lanes=checked.lanes,
        hardware_ops=None if added[worst] else checked.hardware_ops,
        notes=[*checked.notes, *_notes(recordings[worst])],
        doubt=None if run.is_problem(options.target) else checked.doubt or doubt,
        flush_change=checked.flush_change,
        untrapped_ops=added[worst],
        trapped=checked,
        recording=recordings[worst],
        options=options,
    )


def _record(case: CountedModel, feeds: Feeds, flush: bool, cleaned: Mapping[str, float] = {}) -> _Recording:
    """Records a run without traps. `cleaned` has a threshold for each input or stored tensor to clean."""
    thresholds = {name: level for name, level in cleaned.items() if name not in feeds}
    feeds = {name: clamp(x, cleaned[name]) if name in cleaned else x for name, x in feeds.items()}
    with case.deployed(thresholds=thresholds) as engine:
        return engine.call(_record_in_mode, feeds, flush)


def _record_in_mode(instance: Instance, feeds: Feeds, flush: bool) -> _Recording:
    with flush_mode(Flush.ON if flush else Flush.OFF):
        return instance.record_untrapped(feeds)


def _stalls(item: OperatorRun) -> int:
    return sum(call.estimate.total for call in item.untrapped)


def _has_calls(recording: _Recording) -> bool:
    return any(item.untrapped for item in recording)


def _with_estimates(run: CountedRun, recording: _Recording) -> CountedRun:
    """Adds each operator's untrapped stalls to its step in `run`.

    If `run` doesn't list the same operators, they go to their layer's last step, or else to `unattributed`.
    """
    steps, unattributed = list(run.counted), run.unattributed
    last_of_layer = {item.step.layer: at for at, item in enumerate(steps)}
    is_aligned = [item.operator for item in run.operators] == [item.operator for item in recording]
    added = Counter[int | None]()
    for at, item in enumerate(recording):
        added[at if is_aligned else last_of_layer.get(item.layer)] += _stalls(item)
    for place, ops in (+added).items():
        if place is None:
            unattributed += ops
            continue
        # A count simulated from the exported graph includes some of the same stalls, so take the larger.
        own = steps[place].count.ops
        steps[place] = replace(
            steps[place], count=Count(own + ops if run.operators else max(own, ops), "estimated")
        )
    result = replace(run, counted=steps, unattributed=unattributed)
    # The estimates don't depend on this CPU's vector width, so lane_factor must scale only the other stalls.
    trapped_share = run.subnormal_ops / result.subnormal_ops if result.subnormal_ops else 1.0
    return replace(result, lane_factor=1 + (run.lane_factor - 1) * trapped_share)


def _doubt(recordings: Sequence[_Recording], run: CountedRun, options: Options) -> str | None:
    """A clause that names the operator with the most subnormals that the CPU did not report.

    It is None if there are none, or if the slowdown would be no problem even if each of them stalled once.
    """
    worst = max(recordings, key=lambda recording: sum(item.unexplained for item in recording))
    most = run.subnormal_ops + sum(item.unexplained for item in worst)
    slowdown = projected_slowdown(options.target, most, run.clean_seconds(options.target))
    if most == run.subnormal_ops or slowdown < PROBLEM_SLOWDOWN:
        return None
    item = max(worst, key=lambda item: item.unexplained)
    return (
        f"the operator {item.operator} in layer {item.layer} meets {counted(item.unexplained, 'subnormal')} "
        "that the CPU did not report, so it may set its own floating-point mode, which hides stalls"
    )


def _functions(recording: _Recording) -> str:
    calls = (call for item in recording for call in item.untrapped if call.estimate.total)
    return listed(dict.fromkeys(call.function for call in calls))


def _notes(recording: _Recording) -> Iterator[str]:
    if ops := sum(map(_stalls, recording)):
        yield (
            f"torch hands {_functions(recording)} to MKL, where the CPU can't count stalls. The count "
            f"includes {counted(ops, 'operation')} there, estimated from the operands for MKL's AVX-512 code."
        )
    if masked := [item.layer for item in recording if any(call.estimate.masked for call in item.untrapped)]:
        yield (
            f"In {listed(dict.fromkeys(masked), 3)}, exp receives very negative values, probably a mask. "
            "They slow torch.exp even with flush-to-zero, and the count leaves that cost out. "
            "Use torch.softmax where you can."
        )


@dataclass(frozen=True, kw_only=True)
class UntrappedCount(CheckedCount):
    """A checked count that includes stalls which raise no trap, or that is in doubt because of them."""

    trapped: CheckedCount  # the count without them
    recording: _Recording  # of the input of `case.run`
    options: Options

    @property
    def flushes(self) -> bool:
        return self.trapped.flushes

    def causes(self) -> list[Cause]:
        """The causes of both kinds of stall. A cause of both is listed once, with its shares added."""
        merged: dict[tuple[str, str], Cause] = {}
        for cause in sorted([*self._trapped_causes, *self._untrapped_causes], key=lambda cause: -cause.share):
            if first := merged.get(key := (cause.kind, cause.tensor)):
                layers = list(dict.fromkeys([*first.layers, *cause.layers]))
                cause = replace(first, share=first.share + cause.share, layers=layers, removed_alone=None)
            merged[key] = cause
        return sorted(merged.values(), key=lambda cause: -cause.share)

    def revise_fixes(self, findings: Sequence[Finding]) -> list[Finding]:
        return [self._revise(finding) for finding in findings]

    @cached_property
    def _share(self) -> float:
        """The untrapped stalls, as a share of all stalls."""
        return self.untrapped_ops / max(self.case.run.subnormal_ops, 1)

    @cached_property
    def _trapped_causes(self) -> list[Cause]:
        causes = self.trapped.causes() if self._share < 1 and self.trapped.case.run.subnormal_ops else []
        scale = 1 - self._share
        return [
            replace(
                cause,
                share=cause.share * scale,
                removed_alone=(alone := cause.removed_alone) and alone * scale,
            )
            for cause in causes
        ]

    @cached_property
    def _untrapped_causes(self) -> list[Cause]:
        """Blames the suspects for the stalls that cleaning them all removes, and operators for the rest."""
        if not self.untrapped_ops:
            return []
        # Record again: `self.recording` may come from the run with traps, which tracks fewer small values.
        before, after = _as_trapped(self._trial({})), _as_trapped(self._cleaned_recording)
        left = recounting.ops_by_layer(after)
        causes = recounting.estimate_shares(self.case, before, left, recounting.operator_causes(after))
        causes = causes or recounting.operator_causes(before)  # no suspect is seen to reach the stalls
        return [
            replace(recounting.with_path(cause, before), share=cause.share * self._share) for cause in causes
        ]

    @cached_property
    def _cleaned_recording(self) -> _Recording:
        """The run with every suspect cleaned."""
        return self._trial({suspect.name: SMALL for suspect in all_suspects(self.case.run)})

    @cached_property
    def _flush_helps(self) -> bool:
        """Whether flush-to-zero removes these stalls, by zeroing the operands before they reach MKL."""
        return not self.options.flushed and not self._matters(
            sum(map(_stalls, self._trial({}, flush=True))), self.untrapped_ops
        )

    def _trial(self, cleaned: Mapping[str, float], flush: bool = False) -> _Recording:
        with suppress(CannotRun):  # some modules refuse a zero
            return _record(self.case, self.case.run.feeds, flush or self.options.flushed, cleaned)
        return self.recording

    def _matters(self, ops: float, among: float) -> bool:
        seconds = self.case.run.clean_seconds(target := self.options.target)
        return (
            ops > _NEGLIGIBLE * among or projected_slowdown(target, round(ops), seconds) >= PROBLEM_SLOWDOWN
        )

    def _revise(self, finding: Finding) -> Finding:
        total = self.case.run.subnormal_ops
        if finding.code == UNSETTLED and not self.trapped.doubt:
            return replace(
                finding, fix="Zero the tiny values that reach that operator, or time it on the target."
            )
        if finding.code == UNFLUSHED and self.flushes:
            message = (
                f"Flush-to-zero has no effect inside {_functions(self.recording)}, because MKL sets its own "
                f"floating-point mode. An estimated {counted(total, 'subnormal operation')} remain."
            )
            return replace(finding, severity="note", message=message, fix=None)
        kind = finding.code.removeprefix("subnormal-")
        causes = [cause for cause in self._untrapped_causes if cause.kind == kind]
        if finding.command or not causes:
            return finding
        untrapped = total * sum(cause.share for cause in causes)
        tensors = {cause.tensor for cause in causes}
        others = total * sum(
            c.share for c in self._trapped_causes if c.kind == kind and c.tensor not in tensors
        )
        if not self._matters(untrapped, untrapped + others) or (kind == "operator" and self._flush_helps):
            return finding
        advice, code = self._fix(kind, causes)
        message, recipe = finding.message, self.case.opened.recipe
        if self._flush_helps:
            code += f"\n# Or turn on flush-to-zero instead.\n{recipe}"
        else:
            layers = {layer for cause in causes for layer in cause.layers}
            functions = _functions([item for item in self.recording if item.layer in layers])
            message += f" Flush-to-zero has no effect inside {functions}."
            if self._matters(others, untrapped + others) and not self.options.flushed:
                code += f"\n# For the stalls in other operators, also turn on flush-to-zero.\n{recipe}"
        return replace(finding, message=message, fix=f"{advice}:\n{code}")

    def _fix(self, kind: str, causes: Sequence[Cause]) -> tuple[str, str]:
        """A sentence, and the code that removes the stalls of these causes."""
        names, layers = [cause.tensor for cause in causes], {layer for c in causes for layer in c.layers}
        if kind == "input":
            is_multiplied = any(cause.tensor in names for cause in self._trapped_causes)
            level = max(self.least_threshold(names), _LEVELS[1] * is_multiplied)
            variables = dict.fromkeys(name if name.isidentifier() else "x" for name in names)
            code = "\n".join(f"{name}[{name}.abs() < {level:g}] = 0" for name in variables)
            return f"Zero the tiny values in {listed(names, 3)} before each call", code
        if kind == "weight" and (moments := [*filter(self._is_moment, names)]):
            return "Zero the optimiser's tiny moments", _ZERO_MOMENTS.format(self.least_threshold(moments))
        places: dict[str, dict[str, None]] = {}  # for each line of code, the calls that need it
        for item in (
            self._cleaned_recording
            if kind == "operator" and _has_calls(self._cleaned_recording)
            else self.recording
        ):
            for call in item.untrapped if item.layer in layers else ():
                for function, line in _operand_fixes(item, call, self.recording):
                    place = f"{function}(x) in layer {item.layer.removesuffix(':backward')}"
                    places.setdefault(line, {})[place] = None
        code = "\n".join(f"# Before {listed(calls, 2)}:\n{line}" for line, calls in places.items())
        return "Limit the operator's input in the module's code", code

    def _is_moment(self, name: str) -> bool:
        """The optimiser's tensors have names such as `weight[exp_avg]`."""
        is_state = self.case.opened.model.checkpoint.tensors[name].role == "optimiser"
        return is_state and self.options.backward and name.rpartition("[")[2].removesuffix("]").isidentifier()

    def least_threshold(self, names: Sequence[str]) -> float:
        """The lowest of _LEVELS that covers the operands that stall, and removes the stalls in a trial."""
        least = max(
            (call.estimate.tiny_below for item in self.recording for call in item.untrapped), default=0
        )

        def left(level: float) -> int:
            return sum(map(_stalls, self._trial(dict.fromkeys(names, level))))

        enough = left(SMALL) + recounting.LEAST_REPORTED_SHARE * self.untrapped_ops
        return next(level for level in _LEVELS if level >= least and left(level) <= enough)


def _as_trapped(recording: _Recording) -> list[OperatorRun]:
    """The operators with their untrapped stalls in `stalls`, which is where the search for causes reads them.

    If most of an operator's stalls are underflows, its `tiny_from` is cleared, so that it is blamed itself.
    """
    return [
        replace(
            item,
            stalls=Stalls(ops := _stalls(item)),
            tiny_from=()
            if 2 * sum(call.estimate.on_underflows for call in item.untrapped) > ops
            else item.tiny_from,
        )
        for item in recording
    ]


def _operand_fixes(
    item: OperatorRun, call: UntrappedCall, recording: _Recording
) -> Iterator[tuple[str, str]]:
    """The function that the user's code calls, and a line that keeps its operand `x` from stalling."""
    estimate = call.estimate
    if estimate.on_underflows:
        # If a backward operator underflows, the user must clamp the operand of its forward operator.
        forward = [each.operator for each in recording if f"{each.layer}:backward" == item.layer]
        function = next(name for name in (*forward, item.operator, call.function) if name in _FLOORS)
        line, *limits = _FLOORS[function]
        yield function, line.format(limits[call.is_float64])
    if estimate.on_tiny_operands:
        level = next(level for level in _LEVELS if level >= estimate.tiny_below)
        yield call.function, f"x = x.masked_fill(x.abs() < {level:g}, 0)"
