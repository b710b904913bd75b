"""What came of an idea, and the findings that outcomes add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from layerlag.diagnose.advice.stopwatch import ENGINE
from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.report.base import Finding, Kind
from layerlag.diagnose.report.explanation import Experiment

# Advice must save at least this share of the whole model.
WORTHWHILE = 0.02
_NOISY = 1.5


@dataclass(frozen=True, kw_only=True)
class Outcome:
    kind: Kind
    code: str
    observation: str
    result: str = ""
    layers: list[str] = field(default_factory=list)
    fix: str | None = None
    saved: float = 0.0  # seconds of the whole model, for ranking; above 0 only with a measured gain
    quiet: bool = False  # reported only as advice
    experiments: Sequence[Experiment] = ()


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


def worthwhile_saving(trial: Experiment, model_seconds: float) -> float:
    return saving(trial) if saving(trial) >= WORTHWHILE * model_seconds else 0.0


def _merged(outcomes: list[Outcome]) -> Finding:
    gains = [outcome for outcome in outcomes if outcome.saved > 0]
    sentences = [text for outcome in outcomes for text in (outcome.observation, outcome.result) if text]
    return Finding(
        kind=outcomes[0].kind,
        code=outcomes[0].code,
        severity="advice" if gains else "note",
        message=" ".join(sentences),
        layers=list(dict.fromkeys(layer for outcome in outcomes for layer in outcome.layers)),
        fix=" ".join(outcome.fix for outcome in gains if outcome.fix) or None,
    )
