"""The model to explain: its structure, and where its time goes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from layerlag.diagnose.base.wording import duration, percent
from layerlag.diagnose.engines.protocol import Profile
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.diagnose.subnormals.survey import Survey
from layerlag.probes.machine import Machine


@dataclass(eq=False)
class Profiled(Structure):
    survey: Survey
    profile: Profile
    seconds: float  # the whole model, without the profiler
    machine: Machine

    def __post_init__(self) -> None:
        super().__init__(self.survey.plan, self.survey.values, self.machine.lanes)

    @cached_property
    def profile_seconds(self) -> float:
        return sum(node.seconds for node in self.profile.nodes)

    def mixer_before(self, step: Step) -> Step | None:
        """The nearest one along each step's first activation."""
        found = self.plan.producers.get(step.activations[0]) if step.activations else None
        while found is not None and found not in self.mixers:
            found = self.plan.producers.get(found.activations[0]) if found.activations else None
        return found

    def size_in_bytes(self, value: str) -> int:
        return math.prod(self.shape(value)) * self.dtype(value).itemsize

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
