"""The report of `clean`, which zeroes the tiny weights that make a CPU take its slow subnormal path.

A subnormal operation is an instruction that takes that path. An engine is a runtime, such as onnxruntime.
"""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report


@dataclass(frozen=True, kw_only=True)
class Change:
    """In `tensor`, the magnitudes below `threshold` were set to zero. `values` is how many there were."""

    tensor: str
    threshold: float
    values: int


@dataclass(frozen=True, kw_only=True)
class Withheld:
    """A tensor whose values below `threshold` needed zeroing, but were kept, or zeroed only in part."""

    tensor: str
    threshold: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class CleanSummary:
    """The result of `clean`. If the model could not be run, the counts are None and `inputs_checked` is 0."""

    verdict: str  # the result in words
    subnormal_ops_before: int | None
    subnormal_ops_after: int | None
    # The largest change in any element of an output, relative to that element's magnitude or, if that is
    # small, to the magnitude of a typical element.
    max_output_change: float | None
    bit_identical: bool | None
    inputs_checked: int
    engine: str | None = None  # the engine that the counts and the outputs come from


@dataclass(frozen=True, kw_only=True)
class Cleaning(Report):
    command: str = "clean"
    model: str
    output: str | None  # None if a torch module was cleaned in place
    changes: list[Change]
    summary: CleanSummary
    notes: list[str]
    companions: list[str] = field(default_factory=list)  # the files written beside `output`
    withheld: list[Withheld] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)  # sentences on what was checked, and what was not
    # The tensors of `output` that still have tiny values, which were found not to slow the model. A later
    # `scan` of that file does not report them as suspects.
    harmless: list[str] = field(default_factory=list)
