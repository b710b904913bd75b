"""Turns observations (possible causes of slowness) and the timings of their fixes into a report's findings.

A trial, or experiment, times a model before and after a change. A finding is "advice" if its change was
measured to gain enough, and otherwise a "note".
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING

from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.experiments.timing import Speedup
from layerlag.diagnose.report.base import Finding, Kind
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, Experiment
from layerlag.diagnose.report.next_step import NextStep

if TYPE_CHECKING:  # this file also runs in the user's process, where `editor` must not import onnxruntime
    from layerlag.diagnose.rewrites.editor import Site

# A change is reported as advice only if it saves this fraction of the whole model's time.
WORTHWHILE = 1 - 1 / LEAST_SPEEDUP
# If a run takes at most this many seconds, comparing outputs on all test inputs takes about half a second.
_QUICK_TO_CHECK = 0.01
# The kind of each finding code. Any other code is of the kind "layout".
KINDS: dict[str, Kind] = {
    **dict.fromkeys(("dead-channels", "pruning-mask", "sparse-storage", "unstructured-sparsity"), "sparsity"),
    **dict.fromkeys(("allocation", "busy-machine", "faster-engine", "low-efficiency"), "runtime"),
    **dict.fromkeys(("slow-dtype", "slow-operator", "threads"), "runtime"),
}


@dataclass(frozen=True)
class Observation:
    """Something that may slow the model. It becomes advice only if a change was measured to gain."""

    code: str
    headline: str
    description: str
    layers: list[str] = field(default_factory=list)
    _: KW_ONLY
    result: str = ""  # a sentence on what the change did
    fix: str | None = None
    step: NextStep | None = None  # the command that makes the change
    saved: float = 0.0  # seconds of the whole model's time; above 0 only with a measured gain
    ratio: float | None = None  # a measured speed-up to show although it is too small for advice
    expected_saving: float = 0.0  # a guess at `saved`, which orders trials and notes and is never shown
    only_if_gain: bool = False  # report it only if the change gains, since it is often harmless
    undecided: bool = False  # a change that might gain was not timed, or its timing was too noisy
    experiments: Sequence[Experiment] = ()


@dataclass(frozen=True)
class Proposal(Observation):
    """An observation with a change to try at `sites`, places in the graph. Without sites, it is a note."""

    rewrite: str | None = None  # the rewrite that the sites belong to
    sites: Sequence["Site"] = ()
    change: str = ""  # such as "turning the blocked layout off". If empty, the rewrite describes itself
    blocked_layout: bool = True  # whether onnxruntime may use its NCHWc layout after the change
    untried: bool = False  # there was no time left to try the change, or too little to gain
    note_from: float | None = None  # a speed-up of at least this gets a note, despite `only_if_gain`

    def fixed_by(self, rewrite: str, sites: Sequence["Site"], fix: str) -> "Proposal":
        """A copy with a rewrite to try. `fix` tells the user how to make the same change by hand."""
        return replace(self, rewrite=rewrite, sites=sites, fix=fix)


def findings_of(observations: Sequence[Observation]) -> list[Finding]:
    """One finding for each code that has something to report, with the largest gain first."""
    by_code: dict[str, list[Observation]] = {}
    for each in sorted(observations, key=lambda o: (-o.saved, not o.experiments, -o.expected_saving)):
        if each.saved > 0 or not each.only_if_gain or any(map(gain_hidden_by_subnormals, each.experiments)):
            by_code.setdefault(each.code, []).append(each)
    return [_finding(best, others) for best, *others in by_code.values()]


def _finding(best: Observation, others: Sequence[Observation]) -> Finding:
    """Reports `best`. The `others` add their layers, and their headlines if those layers are new."""
    besides = [each for each in others if each.headline != best.headline]
    also = [f"Also: {each.headline}." for each in besides if not set(best.layers).issuperset(each.layers)]
    is_whole = best.saved and best.experiments[-1].scope == "model"
    return Finding(
        kind=KINDS.get(best.code, "layout"),
        code=best.code,
        severity="advice" if best.saved else "note",
        headline=best.headline,
        message=" ".join(filter(None, [best.description, best.result, *dict.fromkeys(also)])),
        layers=list(dict.fromkeys(layer for each in (best, *others) for layer in each.layers)),
        fix=best.fix if best.saved else None,
        speedup=best.experiments[-1].speedup if is_whole else best.ratio,
        command=str(best.step) if best.step and best.saved else None,
    )


def experiment_of(
    code: str,
    change: str,
    speedup: Speedup,
    error: float | None,
    engine: str = DEFAULT_ENGINE,
    threads: int = 1,
) -> Experiment:
    """The report's record of a timing of the whole model."""
    ratio, timings, if_flushed = speedup.ratio, speedup.timings, speedup.ratio_if_flushed
    return Experiment(
        code=code,
        change=change,
        layers=[],
        scope="model",
        before_seconds=timings.seconds("before"),
        after_seconds=timings.seconds("after"),
        speedup=ratio.value if ratio.measurable else None,
        interval=(ratio.low, ratio.high),
        max_error=error,
        before_samples=list(timings.samples["before"]),
        after_samples=list(timings.samples["after"]),
        decided=ratio.decides(LEAST_SPEEDUP),
        engine=engine,
        threads=threads,
        flushed=speedup.flushed,
        flushed_speedup=if_flushed.value if if_flushed and if_flushed.measurable else None,
    )


def gain_hidden_by_subnormals(trial: Experiment) -> float | None:
    """The change's speed-up with flush-to-zero on, if that clearly exceeds its speed-up with it off."""
    is_more = (trial.flushed_speedup or 0) >= LEAST_SPEEDUP * max(trial.speedup or 1, 1)
    return trial.flushed_speedup if is_more else None


def flushing_remark(trial: Experiment) -> str:
    """A sentence, with a leading space, on how flush-to-zero bears on the timing. Empty if it does not."""
    if gain := gain_hidden_by_subnormals(trial):
        return (
            " Subnormals limit the gain. With flush-to-zero on before and after the change, "
            f"the gain is {times(gain)}."
        )
    return " Both runs had flush-to-zero on." * trial.flushed


def where_timed(trial: Experiment) -> str:
    return f"in {trial.engine}" + f" on {trial.threads} threads" * (trial.threads > 1)


def affords_full_check(model_seconds: float, thorough: bool) -> bool:
    """Whether to compare outputs on all the test inputs that `optimize` uses, which takes about 40 runs."""
    return thorough or model_seconds <= _QUICK_TO_CHECK


def checking_remark(trial: Experiment) -> str:
    """A sentence, with a leading space, if outputs were compared on only one input. Otherwise empty."""
    remark = " The outputs agreed on this input; `optimize` checks them on more values and sizes."
    return remark * trial.checked_briefly


def describe_result(trial: Experiment, timed: str, where: str = "") -> str:
    """A sentence on what the change did to `timed`, which is "the whole model" or a part of it."""
    change = trial.change[0].upper() + trial.change[1:]
    if not trial.decided:
        return f"The timings were too noisy to decide on {trial.change.rstrip(',')}."
    where = where or where_timed(trial)
    figures = f"{duration(trial.before_seconds)} to {duration(trial.after_seconds)}, measured {where}"
    if trial.speedup is None:
        effect = f"no measurable difference to {timed}"
    elif trial.speedup < 1:
        effect = f"{timed} {times(1 / trial.speedup)} slower"
    else:
        effect = f"{timed} {times(trial.speedup)} faster"
    return f"{change} made {effect} ({figures}).{flushing_remark(trial)}"


def seconds_saved(trial: Experiment) -> float:
    """The seconds that the change saved, or 0 without a measurable gain."""
    return max(trial.before_seconds * (1 - 1 / trial.speedup), 0.0) if trial.speedup else 0.0


def worthwhile_saving(trial: Experiment, model_seconds: float) -> float:
    """The seconds that the change saves the whole model, or 0 if that is too little for advice."""
    # The machine's speed drifts, so apply a whole-model trial's ratio to `model_seconds`.
    saved = seconds_saved(trial) * (model_seconds / trial.before_seconds if trial.scope == "model" else 1.0)
    return saved if saved >= WORTHWHILE * model_seconds else 0.0


def observed_in(
    trial: Experiment, headline: str, description: str, fix: str | None = None, saved: float = 0.0
) -> Observation:
    """An observation whose change was timed on the whole model."""
    result = describe_result(trial, "the whole model")
    return Observation(
        trial.code, headline, description, result=result, fix=fix, saved=saved, experiments=[trial]
    )
