"""Checks that a changed model gives the same outputs as the original.

Two models agree when, on every input tried, each element of each output differs by at most the tolerance, or
by at most a few times the original's own rounding noise on that input. Shapes and labels (outputs that are
not floats) must match unless rounding noise changes them too, and whatever was finite must stay finite.

The rounding noise is measured only when the tolerance is not met: the original runs again with the last bit
of its inputs and weights changed at random. In this file, "size" means magnitude, not shape.
"""

import math
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.base.wording import VALUE_SIZE, counted
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.differences import (
    MISMATCH,
    ROUNDING_FACTOR,
    Difference,
    RoundingNoise,
    arrays_in,
    difference,
    largest,
    negligible,
    same_bits,
    typical,
)
from layerlag.diagnose.experiments.loaded_model import LoadedModel, Outputs
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import raw_bits, with_other_rounding

_MOST_RERUNS = 3


@dataclass(frozen=True)
class Tolerance:
    """The largest relative error allowed. A limit of 0 also turns off the allowance for rounding noise."""

    limit: float
    # Whether an error is relative to the largest magnitude in its output, and not to its own element. That
    # suits a narrow type such as int8, whose error grows with the range of a tensor.
    relative_to_largest: bool = False


# Doing the same float32 arithmetic in another order changes the outputs by much less than this.
SAME_ARITHMETIC = Tolerance(1e-4)


@dataclass(frozen=True)
class Agreement:
    tolerance: Tolerance
    difference: Difference
    worst_input: str
    inputs: int
    bit_identical: bool

    @property
    def change(self) -> float:
        return self.difference.relative

    @property
    def holds(self) -> bool:
        return self.change <= self.tolerance.limit

    def failure(self) -> str:
        """The rest of a sentence whose subject is the change to the model: "moves an output value by ..."."""
        effect = "changes a label or a shape, makes or removes a NaN or an infinity, or fails to run"
        if math.isfinite(self.change):
            effect = f"moves an output value by {self.change:.2g} of {self._size}"
        return f"{effect} (input: {self.worst_input})"

    def required(self, change: str = "it") -> Self:
        """Raises CannotRun unless the agreement holds."""
        if not self.holds:
            raise CannotRun(f"{change} {self.failure()}")
        return self

    def summary(self) -> list[str]:
        """Sentences for a report, which describe an agreement that holds."""
        moved = f"moved by at most {self.change:.1e} of {self._size}" if self.change else "was the same"
        rounding, flips = self.difference.by_rounding, self.difference.flips
        apart = ", apart from rounding" if rounding or flips else ""
        inputs, limit = counted(self.inputs, "input"), self.tolerance.limit
        sentences = [f"On {inputs}, each output value {moved}{apart}. The tolerance is {limit:g}."]
        if rounding:
            sentences.append(
                f"Rounding moved some values by more than the tolerance, and by at most {rounding:.1e} in "
                f"absolute terms. That is within {ROUNDING_FACTOR}× of the original's own rounding error."
            )
        if flips:
            sentences.append(
                f"Up to {counted(flips, 'value')} in one output changed by more than the tolerance. That was "
                "accepted, because some values jump in the original too when only its rounding changes. "
                f"Two tied scores may swap, for example. Up to {ROUNDING_FACTOR}× as many may change here."
            )
        return sentences

    @property
    def _size(self) -> str:
        return "the output's largest value" if self.tolerance.relative_to_largest else VALUE_SIZE


class DiskStore:
    """Keeps values in a temporary folder, so that more inputs take no more memory."""

    def __init__(self) -> None:
        self._folder, self._paths = tempfile.mkdtemp(), dict[object, Path]()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def put(self, key: object, value: Any) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        self._paths[key] = Path(file.name)

    def get(self, key: object) -> Any:
        with self._paths[key].open("rb") as file:
            return pickle.load(file)

    def drop(self, key: object) -> None:
        self._paths.pop(key).unlink()


class Reference:
    """The original model, with its outputs on the inputs that it has been given so far."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self._outputs = model, DiskStore()
        self._accepts: dict[CheckInput, bool] = {}
        self._noise: dict[CheckInput, list[RoundingNoise]] = {}
        self._reruns: set[tuple[CheckInput, int]] = set()
        # For each output on the first input: its typical magnitude, and a magnitude that is negligible.
        self._usual_sizes: list[tuple[float, float]] | None = None

    def accepted(self, inputs: Sequence[CheckInput]) -> list[CheckInput]:
        """The inputs on which the original runs."""
        new = [each for each in inputs if each not in self._accepts]
        for each, outputs in zip(new, self.model.run_all(new), strict=True):
            self._accepts[each] = outputs is not None
            self._outputs.put(each, outputs)
            if outputs is not None and self._usual_sizes is None:
                self._usual_sizes = [(typical(array), negligible(array)) for array in arrays_in(outputs)]
        return [each for each in inputs if self._accepts[each]]

    def first_accepted(self, groups: Iterable[Iterable[CheckInput]]) -> list[CheckInput]:
        """From each group of alternatives, the first input on which the original runs."""
        rests = [iter(group) for group in groups]
        firsts = [next(rest, None) for rest in rests]
        self.accepted([each for each in firsts if each])  # one call, so that they can run in parallel
        for index, rest in enumerate(rests):
            if (first := firsts[index]) and not self.accepted([first]):
                firsts[index] = next((each for each in rest if self.accepted([each])), None)
        return [each for each in firsts if each]

    def check(
        self, model: LoadedModel, inputs: Sequence[CheckInput], tolerance: Tolerance = SAME_ARITHMETIC
    ) -> Agreement:
        """Compares `model` with the original. Inputs that the original refuses are left out."""
        if not (inputs := self.accepted(inputs)):
            raise LayerlagError(
                "Outputs can't be compared: the model refused every input, or returned no tensor."
            )
        if model is self.model:
            return Agreement(tolerance, Difference(), inputs[0].name, len(inputs), bit_identical=True)
        differences, identical, found = dict[CheckInput, Difference](), True, DiskStore()
        for each, outputs in zip(tracked(inputs, "Comparing outputs"), model.run_all(inputs), strict=True):
            same = outputs is not None and same_bits(self._outputs.get(each), outputs)
            differences[each] = Difference() if same else self._difference(each, outputs, tolerance)
            identical &= same
            if differences[each].relative > tolerance.limit:
                found.put(each, outputs)
        for seed in range(1, _MOST_RERUNS + 1) if tolerance.limit else ():
            over = [each for each in inputs if differences[each].relative > tolerance.limit]
            self._measure_rounding([each for each in over if found.get(each) is not None], seed)
            differences |= {each: self._difference(each, found.get(each), tolerance) for each in over}
        worst, total = max(inputs, key=lambda each: differences[each].relative), Difference()
        for one in differences.values():
            total |= one
        return Agreement(tolerance, total, worst.name, len(inputs), identical)

    def _difference(self, given: CheckInput, found: Outputs | None, tolerance: Tolerance) -> Difference:
        if found is None:
            return MISMATCH
        expected, least_sizes = self._outputs.get(given), self._least_sizes(given)
        if tolerance.relative_to_largest:
            least_sizes = [largest(array) for array in arrays_in(expected)]
        noise = self._noise.get(given, ()) if tolerance.limit else ()
        return difference(expected, found, least_sizes, noise, tolerance.limit, not given.is_finite)

    def _least_sizes(self, given: CheckInput) -> list[float]:
        """For each output, the least denominator of the relative error. Empty for the user's own inputs.

        A generated input may give outputs near zero, so the output's magnitude on the first input is used.
        """
        usual = self._usual_sizes if self._usual_sizes and given.kind != "given" else []
        return [max(size, least * given.scale) for size, least in usual]

    def _measure_rounding(self, inputs: Sequence[CheckInput], seed: int) -> None:
        if not (inputs := [each for each in inputs if (each, seed) not in self._reruns]):
            return
        for each, outputs in zip(inputs, self._rerun(inputs, seed), strict=True):
            self._reruns.add((each, seed))
            expected, rerun = arrays_in(self._outputs.get(each)), arrays_in(outputs or [])
            if len(rerun) == len(expected):
                if each not in self._noise:
                    sizes = iter(self._least_sizes(each))
                    self._noise[each] = [RoundingNoise(x, next(sizes, 0.0)) for x in expected]
                for noise, a, b in zip(self._noise[each], expected, rerun, strict=True):
                    noise.add(a, b)

    def _rerun(self, inputs: Sequence[CheckInput], seed: int) -> Iterator[Outputs | None]:
        changed = [
            replace(each, feeds={name: _input_with_other_rounding(x, seed) for name, x in each.feeds.items()})
            for each in inputs
        ]
        with self.model.with_other_rounding(seed) as model:
            yield from model.run_all(changed)


def _input_with_other_rounding(array: np.ndarray, seed: int) -> np.ndarray:
    """Changes the last bit of values at random. Repeated values, such as padding, are not changed."""
    if (moved := with_other_rounding(array, seed)) is array:
        return array
    _, places, counts = np.unique(raw_bits(array), return_inverse=True, return_counts=True)
    return np.where(counts[places].reshape(array.shape) > 1, array, moved)


def require_agreement(
    original: LoadedModel,
    changed: LoadedModel,
    feeds: Feeds,
    tolerance: Tolerance = SAME_ARITHMETIC,
    change: str = "it",
) -> Agreement:
    """Compares two models on one input. Raises CannotRun if either can't run it, or if they disagree."""
    reference, inputs = Reference(original), [CheckInput("the diagnosed input", feeds)]
    if not reference.accepted(inputs):
        original.outputs(feeds)  # raises the engine's own reason
    if not (agreement := reference.check(changed, inputs, tolerance)).holds:
        changed.outputs(feeds)
    return agreement.required(change)
