"""The report of `scan`."""

import math
from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report


@dataclass(frozen=True, kw_only=True)
class TensorScan:
    name: str
    dtype: str
    shape: list[int]
    subnormal: int
    tiny: int
    zero: int
    nonfinite: int
    role: str = "weight"  # or "filters", "statistic" or "optimiser"
    dead_channels: int = 0  # slices along the first axis with no value of 1.08e-19 or more
    strided: bool = False
    suspect: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class FileScan:
    path: str
    format: str
    tensors: list[TensorScan]
    graph: str | None = None  # the file that says how to run them, which for ONNX is this one
    companions: list[str] = field(default_factory=list)  # shards and external data, from this file's folder
    notes: list[str] = field(default_factory=list)

    @property
    def suspects(self) -> list[TensorScan]:
        """The worst first."""
        found = [tensor for tensor in self.tensors if tensor.suspect]
        return sorted(found, key=lambda tensor: (-tensor.subnormal, -tensor.tiny))


@dataclass(frozen=True, kw_only=True)
class Unreadable:
    path: str
    message: str


@dataclass(frozen=True, kw_only=True)
class ForeignModel:
    """A model in a format that layerlag doesn't read. `reason` says what the file is."""

    path: str
    reason: str
    next_step: str = ""


@dataclass(frozen=True, kw_only=True)
class TrendPoint:
    """Counts in one checkpoint's suspect tensors."""

    path: str
    subnormal: int
    tiny: int
    tensors: int


@dataclass(frozen=True, kw_only=True)
class Trend:
    """One training run. `began_at` and `tensor` are None where no checkpoint has a suspect tensor."""

    checkpoints: list[TrendPoint]
    began_at: str | None
    tensor: str | None


@dataclass(frozen=True, kw_only=True)
class Scan(Report):
    command: str = "scan"
    files: list[FileScan]
    errors: list[Unreadable] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    skipped: list[ForeignModel] = field(default_factory=list)
