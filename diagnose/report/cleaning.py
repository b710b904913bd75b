"""The report of `clean`."""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report


@dataclass(frozen=True, kw_only=True)
class Change:
    tensor: str
    threshold: float
    values: int


@dataclass(frozen=True, kw_only=True)
class Withheld:
    """A tensor that was left as it is, or cleaned at less than `threshold`."""

    tensor: str
    threshold: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class CleanSummary:
    """Counts are None, and `inputs_checked` is 0, for weights with no graph."""

    verdict: str
    subnormal_ops_before: int | None
    subnormal_ops_after: int | None
    max_output_change: float | None  # of an element, against itself or its output's typical one
    bit_identical: bool | None
    inputs_checked: int
    engine: str | None = None  # that the counts and the outputs are from


@dataclass(frozen=True, kw_only=True)
class Cleaning(Report):
    command: str = "clean"
    model: str
    output: str | None  # None where a live module was cleaned in place
    changes: list[Change]
    summary: CleanSummary
    notes: list[str]
    companions: list[str] = field(default_factory=list)  # the files written beside `output`
    withheld: list[Withheld] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)  # what was shown and what was not, in sentences
