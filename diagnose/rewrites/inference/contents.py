"""What small tensors hold, as far as that follows from shapes and constants."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import count

import numpy as np

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators

# A number that may vary is followed as a code below this, which survives a cast to int32.
CODES = -(1 << 30)
LARGEST = 64
_CARRIERS = operators.names("Cast Concat Gather Reshape Slice Squeeze Unsqueeze")
_ARITHMETIC = operators.names("Add Div Mul Sub")


class Contents:
    """Equal codes stand for equal numbers. Those in `lengths` are some tensor's, so never negative."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._unused = plan, count(CODES - 1, -1)
        self._values: dict[str, np.ndarray] = {}
        self._coded: set[str] = set()
        self.lengths: set[int] = set()

    def new_length(self) -> int:
        self.lengths.add(code := next(self._unused))
        return code

    def get(self, name: str) -> np.ndarray | None:
        """Perhaps with codes. None for a constant that could be mistaken for one."""
        if name not in self._plan.constants:
            return self._values.get(name)
        value = self.known(name)
        return None if value is None or (value.dtype.kind == "i" and np.any(value <= CODES)) else value

    def known(self, name: str) -> np.ndarray | None:
        """Only if it is the same for every input."""
        if name not in self._plan.constants:
            return None if name in self._coded else self._values.get(name)
        constants = self._plan.constants
        is_small = constants.spec(name).shape is not None and math.prod(constants.shape(name)) <= LARGEST
        return constants.value(name) if is_small else None

    def note(self, name: str, value: np.ndarray, coded: bool) -> None:
        self._values[name] = value
        if coded and np.any(value < CODES):
            self._coded.add(name)

    def follow(self, step: Step, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        """For a step with one output, which always has this shape."""
        name, is_integer = step.writes[0], dtype in (np.int32, np.int64)
        known = {read: self.known(read) for read in step.reads}
        if all(value is not None for value in known.values()) and step.op_type not in {
            *operators.RANDOM,
            "Dropout",
        }:
            self.note(name, self._run(step, known), coded=False)
        elif is_integer:
            fresh = np.array([next(self._unused) for _ in range(math.prod(shape))], dtype).reshape(shape)
            self.note(name, self._partly(step, known, fresh), coded=True)

    def _partly(self, step: Step, known: Mapping[str, np.ndarray | None], fresh: np.ndarray) -> np.ndarray:
        """Codes may be moved about, and only numbers be computed with."""
        data = step.proto.input if step.op_type in {*_ARITHMETIC, "Concat"} else step.proto.input[:1]
        given = {**known, **{name: self.get(name) for name in data}}
        values = {
            name: value for name, value in given.items() if value is not None and value.dtype.kind == "i"
        }
        if len(values) < len(given) or any(
            known.get(name, 0) is None for name in step.proto.input[len(data) :]
        ):
            return fresh
        if step.op_type in _ARITHMETIC:
            varies = reduce(np.logical_or, (value < CODES for value in values.values()))
            numbers = {
                name: np.where(value < CODES, np.ones_like(value), value) for name, value in values.items()
            }
            result = self._run(step, numbers)
            return np.where(varies | (result <= CODES), fresh, result)
        return self._run(step, values) if step.op_type in _CARRIERS else fresh

    def _run(self, step: Step, values: Mapping[str, np.ndarray | None]) -> np.ndarray:
        return self._plan.executor.run(step.proto, values).outputs[step.writes[0]]
