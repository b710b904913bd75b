"""What came of an idea, and the findings that outcomes add up to."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from layerlag.diagnose.advice.stopwatch import ENGINE
from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.report.base import Finding, Kind
from layerlag.diagnose.report.explanation import Experiment
from layerlag.diagnose.rewrites.editor import Site

# Advice must save at least this share of the whole model.
WORTHWHILE = 0.02
_NOISY = 1.5
_KINDS: dict[str, Kind] = dict.fromkeys(
    ("allocation", "busy-machine", "low-efficiency", "threads"), "runtime"
)
_KINDS |= {"dead-channels": "sparsity", "unstructured-sparsity": "sparsity"}


@dataclass(frozen=True)
class Outcome:
    code: str
    observation: str
    layers: list[str] = field(default_factory=list)
    _: KW_ONLY
    result: str = ""
    fix: str | None = None
    saved: float = 0.0  # seconds of the whole model, for ranking; above 0 only with a measured gain
    quiet: bool = False  # ordinary in a healthy model, so reported only if it gains
    experiments: Sequence[Experiment] = ()


@dataclass(frozen=True)
class Proposal(Outcome):
    """Something that was seen, and a change to time. With no sites, it can only be a note."""

    change: str = ""  # opens a sentence, as "padding them to a multiple of 8"
    sites: Sequence[Site] = ()
    blocked: bool = True  # whether the engine may use its blocked layout after the change


def findings_of(outcomes: Sequence[Outcome]) -> list[Finding]:
    """One finding for each code, with the one that saves the most time first."""
    by_code: dict[str, dict[str, Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: -outcome.saved):
        if outcome.saved > 0 or not outcome.quiet:
            # Of several cures for one observation, only the best is worth telling.
            by_code.setdefault(outcome.code, {}).setdefault(outcome.observation, outcome)
    return [_merged(list(alike.values())) for alike in by_code.values()]


def result_of(trial: Experiment, timed: str, engine: str = f"in {ENGINE}") -> str:
    """A sentence on what the change did to `timed`, which is "the model" or some layers."""
    change = trial.change[0].upper() + trial.change[1:]
    figures = f"{duration(trial.before_seconds)} to {duration(trial.after_seconds)}, measured {engine}"
    if trial.speedup is None:
        noise = ", in noisy timings" if trial.interval[1] > _NOISY * trial.interval[0] else ""
        return f"{change} made no measurable difference to {timed}{noise} ({figures})."
    if trial.speedup < 1:
        return f"{change} made {timed} {times(1 / trial.speedup)} slower ({figures})."
    return f"{change} made {timed} {times(trial.speedup)} faster ({figures})."


def saving(trial: Experiment) -> float:
    """The smaller of what the paired ratio and the two medians say, and 0 without a measurable gain."""
    if trial.speedup is None:
        return 0.0
    return max(trial.before_seconds - max(trial.before_seconds / trial.speedup, trial.after_seconds), 0.0)


def worthwhile(saved: float, model_seconds: float) -> float:
    return saved if saved >= WORTHWHILE * model_seconds else 0.0


def on_whole_model(
    trial: Experiment, observation: str, fix: str | None = None, saved: float = 0.0
) -> Outcome:
    result = result_of(trial, "the whole model")
    return Outcome(trial.code, observation, result=result, fix=fix, saved=saved, experiments=[trial])


def _merged(outcomes: list[Outcome]) -> Finding:
    gains = [outcome for outcome in outcomes if outcome.saved > 0]
    sentences = [text for outcome in outcomes for text in (outcome.observation, outcome.result) if text]
    return Finding(
        kind=_KINDS.get(outcomes[0].code, "layout"),
        code=outcomes[0].code,
        severity="advice" if gains else "note",
        message=" ".join(sentences),
        layers=list(dict.fromkeys(layer for outcome in outcomes for layer in outcome.layers)),
        fix=" ".join(outcome.fix for outcome in gains if outcome.fix) or None,
    )
