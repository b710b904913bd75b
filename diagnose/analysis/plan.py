"""A graph as an engine would run it: constants computed ahead, and BatchNorm folded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.constants import Constants
from layerlag.diagnose.analysis.executor import Executor, NodeFailed, Value
from layerlag.diagnose.analysis.folding import fold
from layerlag.diagnose.analysis.steps import Call, Step, standard_op
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.graph import Graph, InputSpec, Node, Shape, values_read


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: Sequence[Step]
    constants: Constants
    executor: Executor
    folds: bool
    _specs: dict[str, InputSpec] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[str, Step]:
        return {name: step for step in self.steps for name in step.writes}

    def tensors(self, step: Step) -> list[str]:
        """The stored tensors that a step's constants come from."""
        return list(dict.fromkeys(tensor for name in step.reads for tensor in self.constants.sources(name)))

    def constant_spec(self, name: str) -> InputSpec:
        """The type and shape of a constant; the shape is None where an operator that makes it can't run."""
        if name not in self._specs:
            try:
                value = self.constants.value(name)
                self._specs[name] = InputSpec(name, value.dtype, value.shape)
            except (CannotRun, NodeFailed):
                self._specs[name] = InputSpec(name, np.dtype(np.float32), None)
        return self._specs[name]

    def constant_shape(self, name: str) -> Shape:
        return tuple(length or 0 for length in self.constant_spec(name).shape or ())

    def leading_to(self, targets: Iterable[Step]) -> "Plan":
        """Only the steps that `targets` depend on, and those."""
        needed = set(targets)
        for step in reversed(self.steps):
            if step in needed:
                needed.update(self.producers[name] for name in step.reads if name in self.producers)
        return replace(self, steps=[step for step in self.steps if step in needed])

    def case(self, call: Call) -> LayerCase:
        step = call.step
        return LayerCase(
            step.layer,
            step.proto,
            {name: call.values[name] for name in step.reads if name in step.constants},
            {name: call.values[name] for name in step.activations},
            dict(self.graph.opsets),
            tuple(self.graph.functions),
        )


def make_plan(graph: Graph, folds: bool = True, executor: Executor | None = None) -> Plan:
    executor = executor or Executor(graph.opsets, graph.functions)
    constants = Constants(graph.constants)
    steps = []
    for node in graph.nodes:
        reads = values_read(node.proto)
        known = frozenset(name for name in reads if name in constants)
        if len(known) < len(reads) or standard_op(node.proto) in operators.RANDOM:
            steps.append(Step(node, known))
            continue
        for name in filter(None, node.proto.output):
            constants.derive(name, reads, partial(_evaluate, executor, node, name))
    return Plan(graph, fold(steps, graph.outputs, constants) if folds else steps, constants, executor, folds)


def _evaluate(executor: Executor, node: Node, output: str, *values: Value) -> Value:
    return executor.run(node.proto, dict(zip(values_read(node.proto), values, strict=True))).outputs[output]
