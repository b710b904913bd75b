"""Inputs that are ready to run."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Sample:
    """A value for each input of the model: native, aligned, in C order and of the model's dtype."""

    source: str
    feeds: dict[str, np.ndarray]
    # For each input that the user gave in another form: its dtype's name ("float64"), "byte-swapped",
    # "strided", "misaligned", or the layout that it came in ("nhwc", "nchw").
    conversions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Where a state is fed back: which call this is, and the hardware's count of each, or None if unknown.
    step: int | None = None
    history: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Samples:
    samples: list[Sample]
    # True where the user gave no input at all.
    synthetic: bool
    notes: list[str]
