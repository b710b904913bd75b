"""One layer-by-layer run on one input: every step's count, flags, work and output census."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerlag.diagnose.analysis.constants import Thresholds
from layerlag.diagnose.analysis.cost import Effort, Meter, clean_seconds
from layerlag.diagnose.analysis.counting import Count, Counter
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import Step
from layerlag.diagnose.analysis.walk import Walk
from layerlag.diagnose.analysis.work import Work
from layerlag.diagnose.graph import Feeds, InputSpec, Lineage, Skipped
from layerlag.diagnose.targets import Target
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census
from layerlag.kernels.fpmode import Flags


@dataclass(frozen=True)
class Reading:
    step: Step
    count: Count
    flags: Flags
    work: Work
    effort: Effort
    shape: tuple[int, ...]  # of the first output
    census: Census  # of all the outputs
    zero_channels: np.ndarray | None  # the channels of the first output that are zero throughout


@dataclass(frozen=True)
class Survey:
    """`plan` and its graph hold only what ran."""

    plan: Plan
    feeds: Feeds
    readings: Sequence[Reading]
    values: Mapping[str, InputSpec]  # the type and shape of each activation

    @cached_property
    def subnormal_ops(self) -> int:
        return sum(reading.count.ops for reading in self.readings)

    @property
    def partial(self) -> bool:
        """Whether a layer with weights was left out."""
        return any(layer.has_weights for layer in self.plan.graph.skipped)

    @property
    def affected(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.count.ops]

    def clean_seconds(self, target: Target) -> float:
        return clean_seconds([reading.effort for reading in self.readings], target)

    def slowdown(self, target: Target) -> float:
        return projected_slowdown(target, self.subnormal_ops, self.clean_seconds(target))


def projected_slowdown(target: Target, subnormal_ops: int, clean_seconds: float) -> float:
    return 1 + target.penalty_seconds(subnormal_ops) / clean_seconds if clean_seconds else 1.0


def survey(
    plan: Plan, feeds: Feeds, lanes: int, stage: str = "Counting", thresholds: Thresholds | None = None
) -> Survey:
    counter, meter = Counter(plan, lanes), Meter(plan, lanes)
    readings = []
    values = {name: InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()}
    failures: dict[Step, str] = {}
    for call, _ in Walk(plan, feeds, stage, thresholds, on_skip=failures.__setitem__):
        arrays = {name: value for name, value in call.outputs.items() if isinstance(value, np.ndarray)}
        values.update({name: InputSpec(name, value.dtype, value.shape) for name, value in arrays.items()})
        # Widened, a float16 subnormal is an ordinary number.
        counts = sum((census(value) for value in arrays.values()), Census())
        if any(value.dtype == np.float16 for value in arrays.values()):
            counts = replace(counts, subnormal=0)
        readings.append(
            Reading(
                call.step,
                counter.count(call),
                call.flags,
                *meter.read(call),
                getattr(call.output, "shape", ()),
                counts,
                _zero_channels(call.output, counts),
            )
        )
    return Survey(_without(plan, failures) if failures else plan, feeds, readings, values)


def _zero_channels(output: object, counts: Census) -> np.ndarray | None:
    if not isinstance(output, np.ndarray) or output.ndim < 3 or not floatbits.is_float(output.dtype):
        return None
    if not output.size or counts.zero * output.shape[1] < output.size:
        return np.zeros(0, np.int64)
    return np.flatnonzero(~floatbits.magnitude_bits(output).any(axis=(0, *range(2, output.ndim))))


def _without(plan: Plan, failures: Mapping[Step, str]) -> Plan:
    ran = [step for step in plan.steps if step not in failures]
    skipped: dict[str, Skipped] = {}
    for step, reason in failures.items():
        for layer in (node.layer for node in (step.node, *step.folded)):
            first = skipped.get(layer, Skipped(layer, reason, has_weights=False))  # a layer may be many steps
            skipped[layer] = replace(first, has_weights=first.has_weights or _has_weights(plan, step))
    made, read = [name for step in ran for name in step.writes], {name for step in ran for name in step.reads}
    outputs = [name for name in made if name in plan.graph.outputs or name not in read]
    nodes = Lineage(plan.graph.nodes).making(outputs)
    graph = replace(
        plan.graph, nodes=nodes, outputs=outputs, skipped=[*plan.graph.skipped, *skipped.values()]
    )
    unseen = frozenset(tensor for step in failures for tensor in plan.tensors(step))
    return replace(plan, graph=graph, steps=ran, unseen=unseen)


def _has_weights(plan: Plan, step: Step) -> bool:
    specs = [plan.constants.spec(name) for name in step.constants if plan.constants.sources(name)]
    return any(spec.shape != () and spec.dtype not in (np.int64, np.bool_) for spec in specs)
