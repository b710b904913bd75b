"""The model to explain: its steps, what flows between them, and where its time goes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerlag.diagnose.base.wording import duration, percent
from layerlag.diagnose.engines.onnxruntime.attribution import Profile
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT, Mixer, mixer
from layerlag.diagnose.rewrites.zeros import WeightZeros, weight_zeros
from layerlag.diagnose.subnormals.survey import Survey
from layerlag.probes.machine import Machine


@dataclass(frozen=True)
class Profiled:
    survey: Survey
    profile: Profile
    seconds: float  # the whole model, without the profiler
    machine: Machine

    @property
    def plan(self) -> Plan:
        return self.survey.plan

    @cached_property
    def profile_seconds(self) -> float:
        return sum(node.seconds for node in self.profile.nodes)

    @cached_property
    def projections(self) -> dict[Step, Mixer]:
        return {step: form for step in self.plan.steps if (form := self._projection(step))}

    @cached_property
    def zeros(self) -> dict[Step, WeightZeros]:
        return {
            step: weight_zeros(form.filters_first(self.constant(step.proto.input[WEIGHT])), form.groups)
            for step, form in self.projections.items()
        }

    @cached_property
    def _readers(self) -> dict[str, list[Step]]:
        readers = defaultdict(list)
        for step in self.plan.steps:
            for name in step.activations:
                readers[name].append(step)
        return readers

    def projection_before(self, step: Step) -> Step | None:
        """The nearest one along each step's first activation."""
        found = self.plan.producers.get(step.activations[0]) if step.activations else None
        while found is not None and found not in self.projections:
            found = self.plan.producers.get(found.activations[0]) if found.activations else None
        return found

    @cached_property
    def hidden_values(self) -> set[str]:
        """The values that a later projection depends on. The task sets the widths of the others."""
        hidden: set[str] = set()
        for step in reversed(self.plan.steps):
            if step in self.projections or not hidden.isdisjoint(step.writes):
                hidden.update(step.activations)
        return hidden

    def readers(self, value: str) -> list[Step]:
        return self._readers.get(value, [])

    def only_reader(self, value: str) -> Step | None:
        """The step that reads `value`, if no other does and it is no output of the model."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and value not in self.plan.graph.outputs else None

    def shape(self, value: str) -> Shape:
        """Empty for a value that is no tensor."""
        return tuple(length or 0 for length in self._spec(value).shape or ())

    def dtype(self, value: str) -> np.dtype:
        return self._spec(value).dtype

    def size_in_bytes(self, value: str) -> int:
        return math.prod(self.shape(value)) * self.dtype(value).itemsize

    def constant(self, name: str) -> np.ndarray:
        return self.plan.constants.value(name)

    def operand(self, step: Step, index: int) -> np.ndarray | None:
        """The step's constant input at `index`. None where it is absent, or an activation."""
        present = index < len(step.proto.input) and step.is_constant(index)
        return self.constant(step.proto.input[index]) if present else None

    def seconds_in(self, steps: Iterable[Step]) -> float:
        return sum(self.profile.seconds.get(name, 0.0) for name in {step.layer for step in steps})

    def costliest_first(self, steps: Iterable[Step]) -> list[str]:
        """The names of the steps' layers."""
        ordered = sorted(steps, key=lambda step: -self.seconds_in([step]))
        return list(dict.fromkeys(step.layer for step in ordered))

    def share(self, seconds: float) -> float:
        """Of the model's time, for a time from the profile."""
        return seconds / self.profile_seconds if self.profile_seconds else 0.0

    def cost(self, seconds: float) -> str:
        return f"a measured {duration(seconds)}, {percent(self.share(seconds))} of the model"

    def _spec(self, value: str) -> InputSpec:
        if value in self.plan.constants:
            return self.plan.constants.spec(value)
        return self.survey.values.get(value) or InputSpec(value, np.dtype(object), None)

    def _projection(self, step: Step) -> Mixer | None:
        inputs = step.proto.input
        form = mixer(step, self.shape(inputs[WEIGHT])) if len(inputs) > WEIGHT else None
        if (
            form is None
            or self.dtype(inputs[WEIGHT]).kind != "f"
            or not math.prod(self.shape(step.writes[0]))
        ):
            return None
        filters = self.shape(inputs[WEIGHT])[form.filter_axis]
        biases = [self.shape(name) for name in inputs[BIAS:] if name]
        return form if all(shape in ((filters,), (1, filters)) for shape in biases) else None
