"""The report of `run`."""

from dataclasses import dataclass, field
from typing import Literal

from layerlag.diagnose.report.base import Report

# Every stall was counted; some were estimated from a sample; some may be missing; nothing could be seen.
RunBasis = Literal["hardware", "sampled", "partial", "unwatched"]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    subnormal_ops: int | None  # never 0 unless all of the program was watched
    basis: RunBasis
    exit_code: int  # the program's; minus the signal if one ended it
    margin: int | None = None  # two standard errors, where any of it was sampled
    max_ops: int | None = None


@dataclass(frozen=True, kw_only=True)
class Place:
    library: str | None  # None for generated code
    symbol: str | None
    line: str | None  # as script.py:12
    subnormal_ops: int


@dataclass(frozen=True, kw_only=True)
class RunReport(Report):
    command: str = "run"
    program: list[str] = field(default_factory=list)
    summary: RunSummary
    places: list[Place]
