"""A changed copy of some steps. New weights are computed only when the model is written."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant, Graph, Node, values_read
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.report.base import Kind


class Editor:
    def __init__(self, model: Profiled) -> None:
        self.model = model
        self.blocked_layout = True  # whether the engine may keep channels in vector-sized blocks
        self.overridable = set(model.plan.graph.overridable)  # the weights that are listed as inputs
        self._nodes: dict[Step, onnx.NodeProto] = {}
        self._before: defaultdict[Step, list[onnx.NodeProto]] = defaultdict(list)
        self._after: defaultdict[Step, list[onnx.NodeProto]] = defaultdict(list)
        self._constants: dict[str, Callable[[], np.ndarray]] = {}
        self._names = 0

    def node(self, step: Step) -> onnx.NodeProto:
        """The step's node in this draft, to change at will."""
        if step not in self._nodes:
            self._nodes[step] = onnx.NodeProto()
            self._nodes[step].CopyFrom(step.proto)
        return self._nodes[step]

    def new_name(self) -> str:
        self._names += 1
        return f"layerlag::draft::{self._names}"

    def constant(self, value: np.ndarray) -> str:
        self._constants[name := self.new_name()] = lambda: value
        return name

    def loader(self, name: str) -> Callable[[], np.ndarray]:
        return self._constants.get(name) or partial(self.model.constant, name)

    def transform(self, step: Step, index: int, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Give this step its own, changed copy of a constant input."""
        node = self.node(step)
        load = self.loader(node.input[index])

        def changed() -> np.ndarray:
            old = load()
            return np.ascontiguousarray(change(old), old.dtype)

        self._constants[name := self.new_name()] = changed
        if node.input[index] in self.overridable:
            self.overridable.add(name)
        node.input[index] = name

    def set_attribute(self, step: Step, name: str, value: Any) -> None:
        attributes = self.node(step).attribute
        kept = [attribute for attribute in attributes if attribute.name != name]
        del attributes[:]
        attributes.extend([*kept, helper.make_attribute(name, value)])

    def replace(self, step: Step, op_type: str, *inputs: str) -> None:
        node = self.node(step)
        node.CopyFrom(helper.make_node(op_type, inputs, node.output[:1], node.name))

    def bypass(self, step: Step) -> None:
        """Pass the step's activation on as it is. The engine drops the Identity."""
        self.replace(step, "Identity", step.activations[0])

    def before(self, step: Step, op_type: str, *inputs: str) -> str:
        """Add a node ahead of the step, and return its output."""
        self._before[step].append(helper.make_node(op_type, inputs, [output := self.new_name()]))
        return output

    def after(self, step: Step, node: onnx.NodeProto) -> None:
        self._after[step].append(node)

    def ahead(self, step: Step, op_type: str, *operands: str, **attributes: Any) -> None:
        """Pass the step's first input through a new node."""
        node = self.node(step)
        added = helper.make_node(op_type, [node.input[0], *operands], [self.new_name()], **attributes)
        self._before[step].append(added)
        node.input[0] = added.output[0]

    def graph(self, steps: Sequence[Step], inputs: Sequence[InputSpec], outputs: Sequence[str]) -> Graph:
        nodes = [
            Node(step.layer, proto.op_type, proto)
            for step in steps
            for proto in (*self._before[step], self._nodes.get(step, step.proto), *self._after[step])
        ]
        source = self.model.plan
        read = {name for node in nodes for name in values_read(node.proto)} | set(outputs)
        constants = {
            name: Constant(self.loader(name))
            for name in sorted(read)
            if name in self._constants or name in source.constants
        }
        opsets, functions = source.graph.opsets, source.graph.functions
        listed = frozenset(self.overridable)
        return Graph(nodes, constants, inputs, outputs, opsets, functions, overridable=listed)


@dataclass(frozen=True)
class Site:
    """One place where a change applies. `steps` are all that it touches."""

    steps: Sequence[Step]
    apply: Callable[[Editor], None]
    focus: Sequence[Step] = ()  # those whose time could be saved, if not all


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """Something that was seen, and a change that may be faster. With no sites, it can only be a note."""

    kind: Kind
    code: str
    observation: str  # a sentence
    layers: list[str]
    change: str = ""  # opens a sentence, as "padding them to a multiple of 8"
    fix: str | None = None
    sites: Sequence[Site] = field(default_factory=tuple)
    quiet: bool = False  # ordinary in a healthy model, so reported only if it gains
