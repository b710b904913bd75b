"""Replaces arithmetic on shapes by constants, where those are right for every input."""

from functools import partial
from itertools import count

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

# Each length that may vary is followed as a code below this, which survives a cast to int32.
_CODES = -(1 << 30)
_CARRIERS = operators.names("Cast Concat Gather Reshape Slice Squeeze Unsqueeze")


def sites(model: Structure) -> list[Site]:
    shapes = _Shapes(model)
    found = []
    for step in model.plan.steps:
        value = shapes.follow(step)
        if value is not None and np.all(value > _CODES):
            found.append(Site([step], partial(Editor.become, step=step, value=value)))
        elif step.op_type == "Reshape" and value is None and (target := shapes.target(step)) is not None:
            makers = shapes.makers[step.proto.input[1]]
            found.append(Site([*makers, step], partial(_reshape, step=step, target=target), makers))
    return found


class _Shapes:
    def __init__(self, model: Structure) -> None:
        self._model = model
        self._values: dict[str, np.ndarray] = {}
        self.makers: dict[str, list[Step]] = {}
        self._codes: dict[object, int] = {}
        self._unused = count(_CODES - 1, -1)

    def of(self, value: str) -> list[int]:
        """A length with no name equals only itself."""
        lengths = enumerate(self._model.lengths.get(value, ()))
        return [
            length
            if isinstance(length, int)
            else self._codes.setdefault(length or (value, axis), next(self._unused))
            for axis, length in lengths
        ]

    def follow(self, step: Step) -> np.ndarray | None:
        """The step's output, if it is made of lengths."""
        if step.op_type == "Shape" and step.proto.input[0] in self._model.lengths:
            span = slice(step.attribute("start"), step.attribute("end"))
            value = np.array(self.of(step.proto.input[0])[span], np.int64)
        elif self._can_run(step):
            values = {name: self._value(name) for name in step.reads}
            value = self._model.plan.executor.run(step.proto, values).outputs[step.writes[0]]
        else:
            return None
        earlier = (maker for name in step.activations for maker in self.makers.get(name, ()))
        self._values[step.writes[0]], self.makers[step.writes[0]] = value, [*dict.fromkeys(earlier), step]
        return value

    def target(self, step: Step) -> np.ndarray | None:
        """A Reshape's, with 0 for a length that it keeps and -1 for the one that follows from the others."""
        data, name = step.proto.input
        if name not in self._values or (step.attribute("allowzero") and 0 in self._values[name]):
            return None
        kept = dict(enumerate(self.of(data)))
        target = [0 if n < _CODES and kept.get(axis) == n else n for axis, n in enumerate(self._values[name])]
        # A -1 can't be worked out beside a length that may be zero.
        if min(target, default=0) < _CODES and sum(length <= 0 for length in target) > 1:
            return None
        return np.maximum(np.array(target, np.int64), -1)

    def _value(self, name: str) -> np.ndarray:
        return self._values[name] if name in self._values else self._model.constant(name)

    def _can_run(self, step: Step) -> bool:
        """Codes may be moved about, and only numbers be computed with."""
        if not step.activations or len(step.writes) != 1 or not self._values.keys() >= set(step.activations):
            return False
        if self._model.dtype(step.writes[0]) not in (np.int32, np.int64):
            return False
        if any(
            np.any(self._model.constant(name) <= _CODES)
            for name in step.constants
            if step.op_type == "Concat"
        ):
            return False
        coded = [name for name in step.activations if np.any(self._values[name] < _CODES)]
        moved = step.proto.input if step.op_type == "Concat" else step.proto.input[:1]
        if coded:
            return step.op_type in _CARRIERS and set(coded).isdisjoint(step.proto.input[len(moved) :])
        return step.op_type in _CARRIERS | {"Add", "Div", "Mul", "Sub"}


def _reshape(editor: Editor, step: Step, target: np.ndarray) -> None:
    editor.replace(step, "Reshape", step.proto.input[0], target)
