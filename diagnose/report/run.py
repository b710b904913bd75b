"""The report of `run`, which counts the subnormal operations of any program.

A subnormal operation is an instruction that takes an Intel CPU's slow path on a subnormal float. The target
is the CPU that times are projected for.
"""

from dataclasses import dataclass, field
from typing import Literal

from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.targets import Target

# How complete the count is. hardware: every operation was counted. sampled: some were estimated from a
# sample. partial: part of the program could not be watched. unwatched: none of it could be watched.
RunBasis = Literal["hardware", "sampled", "partial", "unwatched"]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    subnormal_ops: int | None  # None if none were seen but part of the program could not be watched
    basis: RunBasis
    exit_code: int  # the program's exit code, or minus the number of the signal that ended it
    margin: int | None = None  # two standard errors of `subnormal_ops`, if any of it was sampled
    max_ops: int | None = None  # the limit that the user set with --max-ops
    vector_math_ops: int = 0  # the operations in MKL's exp, tanh and the like, which are only estimated
    cpu_seconds: float | None = None  # the program's CPU time on this host, including the cost of counting
    projected_seconds: float | None = None  # the time that the operations would add on the target CPU


@dataclass(frozen=True, kw_only=True)
class Place:
    """A place in the program's code where subnormal operations happened."""

    library: str | None  # None for code that comes from no file, such as a JIT compiler's
    symbol: str | None  # the function's name
    line: str | None  # the line of Python that was running, such as script.py:12
    subnormal_ops: int


@dataclass(frozen=True, kw_only=True)
class RunReport(Report):
    command: str = "run"
    program: list[str] = field(default_factory=list)
    summary: RunSummary
    places: list[Place]
    target: Target | None = None
