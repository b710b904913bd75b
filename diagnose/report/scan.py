"""The report of `scan`, which counts the subnormal and tiny values in weights files without running them.

A "suspect" tensor has such values, and so may slow the model. `clean` is the command that zeroes them.
"""

import math
from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report


@dataclass(frozen=True, kw_only=True)
class TensorScan:
    """How many values of one tensor are subnormal, tiny (normal but below 1.08e-19), zero or not finite."""

    name: str
    dtype: str
    shape: list[int]
    subnormal: int
    tiny: int
    zero: int
    nonfinite: int
    role: str = "weight"  # one of model.checkpoint.Role
    dead_channels: int = 0  # how many slices along the first axis hold only zeros or values below 1.08e-19
    strided: bool = False  # whether its values are not stored contiguously in row-major order
    suspect: bool = False
    # True if the tensor would be a suspect, but `clean` ran this file and found the tensor harmless.
    checked: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class FileScan:
    path: str
    format: str
    tensors: list[TensorScan]
    graph: str | None = None  # the file that holds the model's graph; for ONNX, the same file
    companions: list[str] = field(default_factory=list)  # shards and external data, relative to its folder
    notes: list[str] = field(default_factory=list)
    checked_in: str | None = None  # the runtime in which `clean` ran the file, if it has `checked` tensors
    is_cleaned: bool = False  # `clean` wrote it with its default settings, and kept the suspects that it has

    @property
    def suspects(self) -> list[TensorScan]:
        """The suspect tensors, with the most subnormals first."""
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
    """The totals over one checkpoint's suspect tensors, and the number of those tensors."""

    path: str
    subnormal: int
    tiny: int
    tensors: int


@dataclass(frozen=True, kw_only=True)
class Trend:
    """The checkpoints of one training run, in order."""

    checkpoints: list[TrendPoint]
    # The first checkpoint with a suspect tensor, if any. Suspects with the same counts in every checkpoint
    # are ignored, unless there are no others.
    began_at: str | None
    tensor: str | None  # the worst tensor in that checkpoint


@dataclass(frozen=True, kw_only=True)
class Scan(Report):
    command: str = "scan"
    files: list[FileScan]
    errors: list[Unreadable] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    skipped: list[ForeignModel] = field(default_factory=list)
