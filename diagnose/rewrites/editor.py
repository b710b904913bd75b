"""Makes a changed graph. Only the steps that are edited become onnx-ir nodes, and no weight is read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant, Graph, Lineage, Node, values_read
from layerlag.diagnose.rewrites.ir import ir
from layerlag.diagnose.rewrites.mixers import BIAS
from layerlag.diagnose.rewrites.structure import Structure

# A value's name, or an array to store.
Operand = str | np.ndarray


class Editor:
    """Every node that is made for a step belongs to that step's layer."""

    def __init__(self, model: Structure) -> None:
        self.model, graph = model, model.plan.graph
        self.overridable = set(graph.overridable)  # the weights that are listed as inputs
        self._own: dict[Step, Any] = {}
        self._nodes: dict[Step, list[Any]] = {}  # its own, and those added around it
        self._constants = dict(graph.constants)
        taken = {*graph.constants, *model.values, *model.plan.producers}  # as by an earlier pass
        self._names = (name for n in count() if (name := f"layerlag::rewritten::{n}") not in taken)

    def loader(self, step: Step, index: int) -> Callable[[], np.ndarray]:
        """Of a constant input, as it is after the edits so far."""
        name = self._node(step).inputs[index].name
        known = name in self.model.plan.constants
        return partial(self.model.constant, name) if known else self._constants[name].load

    def ensure_bias(self, step: Step) -> None:
        if not any(self._node(step).inputs[BIAS:]):
            output = step.writes[0]
            self.set_input(step, BIAS, np.zeros(self.model.shape(output)[1], self.model.dtype(output)))

    def set_input(self, step: Step, index: int, operand: Operand) -> None:
        node = self._node(step)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, self._value(operand))

    def transform(self, step: Step, index: int, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Give this step its own, changed copy of a constant input."""
        load, name = self.loader(step, index), next(self._names)
        self._constants[name] = Constant(lambda: np.ascontiguousarray(change(old := load()), old.dtype))
        if step.overridable.intersection(step.proto.input[index : index + 1]):
            self.overridable.add(name)
        self.set_input(step, index, name)

    def set_attribute(self, step: Step, name: str, value: Any) -> None:
        self._node(step).attributes[name] = ir().convenience.convert_attribute(name, value)

    def replace(self, step: Step, op_type: str, *inputs: Operand) -> None:
        """Another operator, with these inputs and no attributes."""
        node = self._node(step)
        node.op_type = op_type
        node.attributes.clear()
        node.resize_inputs(len(inputs))
        for index, operand in enumerate(inputs):
            self.set_input(step, index, operand)

    def bypass(self, step: Step) -> None:
        """Pass the step's activation on as it is. The engine drops the Identity."""
        self.replace(step, "Identity", step.activations[0])

    def before(self, step: Step, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node just ahead of the step's own, and return its output."""
        own, node = self._node(step), self._make(op_type, inputs, [output := next(self._names)], attributes)
        self._nodes[step].insert(self._nodes[step].index(own), node)
        return output

    def ahead(self, step: Step, op_type: str, *operands: Operand, **attributes: Any) -> None:
        """Pass the step's first input through a new node."""
        source = self._node(step).inputs[0].name
        self.set_input(step, 0, self.before(step, op_type, source, *operands, **attributes))

    def divert(self, step: Step) -> str:
        """Give the step's output a new name. If the old one is still read, `after` must make it."""
        self._node(step).outputs[0].name = name = next(self._names)
        return name

    def after(self, step: Step, op_type: str, *inputs: Operand, output: str = "", **attributes: Any) -> str:
        """Add a node behind a step that was diverted, and return its output."""
        output = output or next(self._names)
        self._nodes[step].append(self._make(op_type, inputs, [output], attributes))
        return output

    def graph(self) -> Graph:
        plan = self.model.plan
        nodes = [node for step in plan.steps for node in self._written(step)]
        read = {name for step in plan.steps if step not in self._own for name in step.reads}
        added = (value for made in self._nodes.values() for node in made for value in node.inputs)
        read.update(plan.graph.outputs, (value.name for value in added if value))
        # Arithmetic on stored tensors stays as nodes, so that the tensors can still be blamed and cleaned.
        ahead = Lineage(plan.graph.nodes).making(name for name in read if name in plan.constants)
        read.update(name for node in ahead for name in values_read(node.proto))
        read.difference_update(name for node in ahead for name in node.proto.output)
        constants = {name: constant for name, constant in self._constants.items() if name in read}
        for name in sorted(name for name in read - constants.keys() if name in plan.constants):
            constants[name] = Constant(partial(self.model.constant, name))  # the plan folded it
        listed = frozenset(self.overridable & constants.keys())
        return replace(plan.graph, nodes=ahead + nodes, constants=constants, overridable=listed)

    def _written(self, step: Step) -> list[Node]:
        edited = [replace(step.node, proto=ir().to_proto(node)) for node in self._nodes.get(step, ())]
        return edited or [step.node]

    def _node(self, step: Step) -> Any:
        if step not in self._own:  # `from_proto` would log a warning for each input of a lone node
            attributes = {entry.name: ir().from_proto(entry) for entry in step.proto.attribute}
            node = self._make(step.proto.op_type, step.proto.input, step.proto.output, attributes)
            node.name, node.domain = step.proto.name, step.proto.domain
            self._own[step], self._nodes[step] = node, [node]
        return self._own[step]

    def _make(self, op_type: str, inputs: Iterable[Operand], outputs: Iterable[str], attributes: Any) -> Any:
        made = [ir().Value(name=name) for name in outputs]
        return ir().node(op_type, [self._value(operand) for operand in inputs], attributes, outputs=made)

    def _value(self, operand: Operand) -> Any:
        if isinstance(operand, str):
            return ir().Value(name=operand) if operand else None
        self._constants[name := next(self._names)] = Constant(lambda: operand)
        return ir().Value(name=name)


@dataclass(frozen=True)
class Site:
    """One place where a rewrite applies. `steps` are all that it touches."""

    steps: Sequence[Step]
    edit: Callable[[Editor], None]
    focus: Sequence[Step] = ()  # those whose time could be saved, if not all


def rewritten(model: Structure, sites: Iterable[Site]) -> Graph:
    """The whole graph, changed at any of the sites that one rewrite found in `model`."""
    editor = Editor(model)
    for site in sites:
        site.edit(editor)
    return editor.graph()
