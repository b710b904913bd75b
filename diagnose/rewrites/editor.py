"""Collects edits to the steps (operators) of a graph, and builds the changed graph.

A changed weight is stored as a function, and is computed only when it is loaded.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant, Graph, Node, Producers
from layerlag.diagnose.rewrites.linear_layers import BIAS
from layerlag.diagnose.rewrites.structure import Structure

# A node's input: the name of a value, or a constant to store. A list is stored as int64, and a float as a
# scalar of the type that the edited step produces.
Operand = str | np.ndarray | Constant | list[int] | float

# For each operator, the opset in which these attributes became its second and later inputs.
_FORMER_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads",)),
    "ReduceMean": (18, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}


class Editor:
    """Records edits to a graph's steps. A node that is added for a step gets that step's layer name.

    Pass the values listed in `_FORMER_ATTRIBUTES` as inputs. For an older opset, they become attributes.
    """

    def __init__(self, model: Structure) -> None:
        self.model, graph = model, model.plan.graph
        self.overridable = set(graph.overridable)  # the weights that are also listed as graph inputs
        # For each layer whose input channels have been pruned, a mask of the channels that remain.
        self.inputs_left: dict[Step, np.ndarray] = {}
        self._own: dict[Step, NodeProto] = {}  # the edited copy of a step's node
        self._before: dict[Step, list[NodeProto]] = {}
        self._after: dict[Step, list[NodeProto]] = {}
        self._constants = dict(graph.constants)
        outputs = (name for node in graph.nodes for name in node.proto.output)
        taken = {*graph.constants, *model.values, *outputs}  # an earlier rewrite may have used our names
        self._names = (name for n in count() if (name := f"layerlag::rewritten::{n}") not in taken)

    def loader(self, step: Step, index: int) -> Callable[[], np.ndarray]:
        """A function that loads one of the step's constant inputs, with the edits made so far."""
        return self._loader(self.node(step).input[index])

    def transform_bias(self, step: Step, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Change the bias of a Conv or Gemm. A missing bias counts as zeros."""
        if not any(self.node(step).input[BIAS:]):
            output = step.writes[0]
            self.set_input(step, BIAS, np.zeros(self.model.shape(output)[1], self.model.dtype(output)))
        self.transform(step, BIAS, change)

    def store(self, value: np.ndarray | Constant) -> str:
        name = next(self._names)
        self._constants[name] = value if isinstance(value, Constant) else Constant(lambda: value)
        return name

    def set_input(self, step: Step, index: int, operand: Operand) -> None:
        inputs = self.node(step).input
        inputs.extend([""] * (index + 1 - len(inputs)))
        inputs[index] = self._name(step, operand)

    def transform(self, step: Step, index: int, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Give the step a changed copy of a constant input. Other readers of the constant are unaffected."""
        load = self.loader(step, index)
        name = self.store(Constant(lambda: np.ascontiguousarray(change(old := load()), old.dtype)))
        if step.overridable.intersection(step.proto.input[index : index + 1]):
            self.overridable.add(name)
        self.set_input(step, index, name)

    def set_attribute(self, step: Step, name: str, value: Any) -> None:
        node = self.node(step)
        others = [entry for entry in node.attribute if entry.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*others, helper.make_attribute(name, value)])

    def replace(self, step: Step, op_type: str, *inputs: Operand, **attributes: Any) -> None:
        """Replace the step's node by another operator that writes the same outputs."""
        self._own[step] = self._make(step, op_type, inputs, self.node(step).output, attributes)
        self._own[step].name = step.proto.name

    def replace_with_value(self, step: Step, value: Operand) -> None:
        """Replace the step's node by an Identity of `value`. `structure.tidied` removes that later."""
        self.replace(step, "Identity", value)

    def bypass(self, step: Step) -> None:
        self.replace_with_value(step, step.activations[0])

    def add_before(self, step: Step, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node just before the step's own node, and return the name of its output."""
        output = next(self._names)
        self._before.setdefault(step, []).append(self._make(step, op_type, inputs, [output], attributes))
        return output

    def add_batchnorm(self, step: Step, value: str, scale: np.ndarray, shift: np.ndarray | float = 0) -> str:
        """Add `value * scale + shift`, per channel, as a BatchNormalization before the step's node."""
        # The variance and the default epsilon add up to 1, so the node applies the scale unchanged.
        terms = np.array(np.broadcast_arrays(scale, shift, 0, 1 - 1e-5), self.model.dtype(step.writes[0]))
        return self.add_before(step, "BatchNormalization", value, *terms)

    def add_on_input(self, step: Step, op_type: str, *operands: Operand, **attributes: Any) -> None:
        """Pass the step's first input through a new node."""
        source = self.node(step).input[0]
        self.set_input(step, 0, self.add_before(step, op_type, source, *operands, **attributes))

    def rename_output(self, step: Step, index: int = 0) -> str:
        """Give an output a new name. If the old name is still read, `add_after` must produce it."""
        self.node(step).output[index] = name = next(self._names)
        return name

    def add_after(
        self, step: Step, op_type: str, *inputs: Operand, output: str = "", **attributes: Any
    ) -> str:
        """Add a node after the step's own node, and return the name of its output."""
        output = output or next(self._names)
        self._after.setdefault(step, []).append(self._make(step, op_type, inputs, [output], attributes))
        return output

    def evaluate(self, steps: Sequence[Step], inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Run these steps, as edited so far, in onnxruntime, and return the output of the last one."""
        values = dict(inputs)
        for node in (node.proto for step in steps for node in self._nodes(step)):
            values |= {name: self._loader(name)() for name in node.input if name and name not in values}
            values |= self.model.plan.executor.run(node, values).outputs
        return values[steps[-1].writes[0]]

    def graph(self) -> Graph:
        """The edited graph, without the steps and constants whose only readers the edits removed."""
        plan = self.model.plan
        nodes = [node for step in plan.steps for node in self._nodes(step)]
        unread = (name for name in plan.producers if not self.model.readers(name))
        nodes = Producers(nodes).needed_for([*plan.graph.outputs, *unread])
        read = {name for node in nodes for name in node.reads}.union(plan.graph.outputs)
        read.update(plan.graph.optional_inputs)
        # Nodes that read only constants are not steps. They are copied, and not replaced by their results,
        # so that the file's own tensors stay in the graph for reports to name and `layerlag clean` to edit.
        on_constants = Producers(plan.graph.nodes).needed_for(name for name in read if name in plan.constants)
        read.update(name for node in on_constants for name in node.reads)
        read.difference_update(name for node in on_constants for name in node.proto.output)
        constants = {name: constant for name, constant in self._constants.items() if name in read}
        for name in sorted(name for name in read - constants.keys() if name in plan.constants):
            constants[name] = Constant(self._loader(name))  # a derived constant that no node computes
        listed = frozenset(self.overridable & constants.keys())
        return replace(plan.graph, nodes=on_constants + nodes, constants=constants, overridable=listed)

    def _loader(self, name: str) -> Callable[[], np.ndarray]:
        is_original = name in self.model.plan.constants
        return partial(self.model.constant, name) if is_original else self._constants[name].load

    def _nodes(self, step: Step) -> list[Node]:
        protos = [*self._before.get(step, ()), self._own.get(step, step.proto), *self._after.get(step, ())]
        return [step.node if proto is step.proto else replace(step.node, proto=proto) for proto in protos]

    def node(self, step: Step) -> NodeProto:
        """The step's own node, with the edits made so far."""
        if step not in self._own:
            self._own[step] = copy.deepcopy(step.proto)
        return self._own[step]

    def _make(
        self, step: Step, op_type: str, inputs: Sequence[Operand], outputs: Iterable[str], attributes: dict
    ) -> NodeProto:
        opset, names = _FORMER_ATTRIBUTES.get(op_type, (0, ()))
        if self.model.opset < opset:
            inputs, attributes = inputs[:1], attributes | dict(zip(names, inputs[1:], strict=False))
        node = helper.make_node(op_type, [self._name(step, operand) for operand in inputs], list(outputs))
        node.attribute.extend(
            value if isinstance(value, AttributeProto) else helper.make_attribute(name, value)
            for name, value in attributes.items()
        )
        return node

    def _name(self, step: Step, operand: Operand) -> str:
        if isinstance(operand, list):
            return self.store(np.array(operand, np.int64))
        if isinstance(operand, int | float):
            return self.store(np.array(operand, self.model.dtype(step.writes[0])))
        return operand if isinstance(operand, str) else self.store(operand)


def attributes(node: NodeProto) -> dict[str, Any]:
    """The node's attributes, as keyword arguments for a new node."""
    return {entry.name: entry for entry in node.attribute}


@dataclass(frozen=True)
class Site:
    """One place where a rewrite applies: the steps that it touches, and the function that edits them."""

    steps: Sequence[Step]
    edit: Callable[[Editor], None]
    focus: Sequence[Step] = ()  # the steps whose time the edit could save, if not all of `steps`


def rewritten(model: Structure, sites: Iterable[Site]) -> Graph:
    """The whole graph, edited at some or all of the sites that one rewrite found in `model`.

    Steps that the edits leave unread are removed, so replacing the last step of a pattern replaces it all.
    """
    editor = Editor(model)
    for site in sites:
        site.edit(editor)
    graph = editor.graph()
    if _random_operators(graph) != _random_operators(model.plan.graph):
        raise CannotRun("it would remove or change a random operator")
    return graph


def _random_operators(graph: Graph) -> list[tuple]:
    return [(node.proto.op_type, *node.proto.attribute) for node in graph.random_nodes]
