"""What acting on a finding is worth, and the order that follows from it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from layerlag.diagnose.base.wording import times
from layerlag.diagnose.report.base import SEVERITIES, Finding

if TYPE_CHECKING:
    from layerlag.diagnose.report.diagnosis import Diagnosis


class Gain(NamedTuple):
    """A speed-up of the whole model."""

    ratio: float
    basis: Literal["measured", "projected"]
    target: str | None = None
    at_most: bool = False

    @property
    def words(self) -> str:
        where = f" on {self.target}" if self.target else ""
        return f"{'up to ' * self.at_most}a {self.basis} {times(self.ratio)}{where}"


def measured_gain(finding: Finding) -> Gain | None:
    return Gain(finding.speedup, "measured") if finding.speedup and finding.severity != "note" else None


def gain_in(report: "Diagnosis", finding: Finding) -> Gain | None:
    if finding.speedup or finding.severity in ("note", "suspect"):
        return measured_gain(finding)
    if finding.kind == "subnormal":
        return _projected(report, finding)
    # Earlier releases kept the figure only with the experiment. The last one decided.
    trials = report.explanation.experiments if report.explanation else []
    ratios = [trial.speedup for trial in trials if (trial.code, trial.scope) == (finding.code, "model")]
    return Gain(ratios[-1], "measured") if ratios and ratios[-1] and ratios[-1] > 1 else None


def _projected(report: "Diagnosis", finding: Finding) -> Gain:
    """Flush-to-zero removes every stall, and cleaning only those that weights cause."""
    slowdown, share = report.summary.projected_slowdown, 1.0
    mixed = finding.code == "subnormal-weight" and any(cause.kind != "weight" for cause in report.causes)
    if mixed:
        weights, operators = (
            sum(cause.share for cause in report.causes if cause.kind == kind)
            for kind in ("weight", "operator")
        )
        share = min(weights, 1 - operators)
    left = max(1 + (slowdown - 1) * (1 - share), 1)
    return Gain(slowdown / left, "projected", report.target.name, at_most=mixed)


def ranked(findings: Iterable[Finding], gain_of: Callable[[Finding], Gain | None]) -> list[Finding]:
    """By gain, after the doubts and failures that have none, since the rest depends on those."""

    def rank(finding: Finding) -> tuple[int, float]:
        if gain := gain_of(finding):
            return 1 + finding.is_fallback, -gain.ratio
        return 0 if finding.severity in ("problem", "suspect") else 3, -SEVERITIES.index(finding.severity)

    return sorted(findings, key=rank)
