"""Prepares a graph for rewriting, and answers questions about its steps (operators), shapes and constants.

A step's activations are its non-constant inputs, and a length is the size of one axis. A linear layer is a
convolution or matrix product with a constant weight. A Plan lists the steps in the order in which they run.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from layerlag.diagnose.execution.plan import Plan, make_plan
from layerlag.diagnose.execution.steps import Executor, Step
from layerlag.diagnose.model.graph import Graph, Producers, rename_values
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape
from layerlag.diagnose.rewrites.linear_layers import (
    BIAS,
    WEIGHT,
    LinearLayer,
    WeightZeros,
    as_linear_layer,
    weight_zeros,
)
from layerlag.diagnose.rewrites.sample_shapes import sample_shapes
from layerlag.diagnose.rewrites.shape_inference import ShapeInference

_Result = TypeVar("_Result")
SLICE_AXES = 3  # the index of Slice's `axes` input


class Structure:
    """A graph prepared for rewriting. `lanes` is the number of floats in one vector of the CPU.

    `values` and `shape` describe one sample input. Only the lengths from `fixed` hold for every input.
    """

    def __init__(self, plan: Plan, values: Mapping[str, InputSpec], lanes: int) -> None:
        self.plan, self.values, self.lanes = plan, values, lanes
        self._analyses: dict[tuple, Any] = {}
        self._shapes: dict[str, Shape] = {}
        self._readers = defaultdict[str, list[Step]](list)
        for step in plan.steps:
            for name in step.activations:
                self._readers[name].append(step)

    @cached_property
    def linear_layers(self) -> dict[Step, LinearLayer]:
        return {step: layer for step in self.plan.steps if (layer := self._linear_layer(step))}

    @cached_property
    def ungrouped_convolutions(self) -> list[Step]:
        return [s for s, layer in self.linear_layers.items() if s.op_type == "Conv" and layer.groups == 1]

    @cached_property
    def zeros(self) -> dict[Step, WeightZeros]:
        return {
            step: weight_zeros(self.filters(step), layer.groups) for step, layer in self.linear_layers.items()
        }

    @cached_property
    def hidden_values(self) -> set[str]:
        """The values that a later linear layer depends on, as opposed to the model's final results."""
        return self.upstream_of(lambda step: step.activations if step in self.linear_layers else [])

    @cached_property
    def convolved_values(self) -> set[str]:
        """The values that a later convolution depends on."""
        return self.upstream_of(lambda step: step.activations if step.op_type == "Conv" else [])

    @cached_property
    def opset(self) -> int:
        return self.plan.graph.opsets.get("", self.plan.graph.opsets.get("ai.onnx", 0))

    @cached_property
    def order(self) -> dict[Step, int]:
        return {step: index for index, step in enumerate(self.plan.steps)}

    @cached_property
    def lengths(self) -> ShapeInference:
        return ShapeInference(self.plan, self.values, self.opset)

    def once(self, analysis: Callable[..., _Result], *steps: Step) -> _Result:
        """Returns `analysis(self, *steps)`, which is computed only on the first call."""
        if (key := (analysis, *steps)) not in self._analyses:
            self._analyses[key] = analysis(self, *steps)
        return self._analyses[key]

    def fixed(self, value: str) -> tuple[int | None, ...] | None:
        """The value's shape, with None for each length that may vary. None if even its rank may vary."""
        lengths = self.shape(value) if value in self.plan.constants else self.lengths.of.get(value)
        return None if lengths is None else tuple(length if length >= 0 else None for length in lengths)

    def steps(self, *op_types: str) -> list[Step]:
        return [step for step in self.plan.steps if step.op_type in op_types]

    def producer(self, value: str, *op_types: str) -> Step | None:
        step = self.plan.producers.get(value)
        return step if step and step.op_type in op_types else None

    def readers(self, value: str) -> list[Step]:
        return self._readers.get(value, [])

    def only_reader(self, value: str) -> Step | None:
        """The step that reads `value`, if no other step does and the value is not an output of the model."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and value not in self.plan.graph.outputs else None

    def is_read_only_by(self, value: str, steps: Set[Step]) -> bool:
        return set(self.readers(value)) <= steps and value not in self.plan.graph.outputs

    def axes(self, step: Step, index: int) -> list[int] | None:
        """The step's axes as non-negative numbers, from its attribute or from its input at `index`.

        None if the step doesn't state them, or they depend on the input.
        """
        name, lengths = "".join(step.proto.input[index : index + 1]), self.fixed(step.proto.input[0])
        axes = self.constant(name).tolist() if name in step.constants else step.attribute("axes")
        return [axis % len(lengths) for axis in axes] if axes and lengths else None

    def sliced_axes(self, step: Step) -> list[int] | None:
        """The axes of a Slice, Split or Concat. Empty for other steps, and None if the axes may vary."""
        if step.op_type in ("Concat", "Split"):
            lengths = self.fixed(step.writes[0])
            return [step.attribute("axis", 0) % len(lengths)] if lengths else None
        return self.axes(step, SLICE_AXES) if step.op_type == "Slice" else []

    def shape(self, value: str) -> Shape:
        """The value's shape for the sample input. Empty for a value that is not a tensor."""
        if value not in self._shapes:
            self._shapes[value] = tuple(length or 0 for length in self._spec(value).shape or ())
        return self._shapes[value]

    def dtype(self, value: str) -> np.dtype:
        return self._spec(value).dtype

    def constant(self, name: str) -> np.ndarray:
        return self.plan.constants.value(name)

    def filters(self, step: Step) -> np.ndarray:
        """A linear layer's weight, in the shape (filters, inputs of a group, *kernel)."""
        return self.linear_layers[step].filters_first(self.constant(step.proto.input[WEIGHT]))

    def bias(self, step: Step) -> np.ndarray:
        """A linear layer's bias, with one value for each filter. Zeros if it has none."""
        names = [name for name in step.proto.input[BIAS:] if name]
        filters = self.shape(step.writes[0])[self.channel_axis(step)]
        return self.constant(names[0]).ravel() if names else np.zeros(filters)

    def channel_axis(self, step: Step) -> int:
        """The axis of a linear layer's channels, as a negative index."""
        rank = len(self.shape(step.writes[0]))
        return self.linear_layers[step].channel_axis % rank - rank

    def upstream_of(
        self, targets: Callable[[Step], Iterable[str]], until: Callable[[Step], bool] = lambda _step: False
    ) -> set[str]:
        """The inputs that `targets` picks from each step, and the values whose contents they depend on.

        The search does not continue through a step for which `until` is true.
        """
        values: set[str] = set()
        for step in reversed(self.plan.steps):
            values.update(targets(step))
            if not (values.isdisjoint(step.writes) or step.op_type in ("Shape", "Size") or until(step)):
                values.update(step.activations)
        return values

    def _spec(self, value: str) -> InputSpec:
        if value in self.plan.constants:
            return self.plan.constants.spec(value)
        return self.values.get(value) or InputSpec(value, np.dtype(object), None)

    def _linear_layer(self, step: Step) -> LinearLayer | None:
        inputs = step.proto.input
        layer = as_linear_layer(step, self.shape(inputs[WEIGHT])) if len(inputs) > WEIGHT else None
        if not (layer and self.dtype(inputs[WEIGHT]).kind == "f" and math.prod(self.shape(step.writes[0]))):
            return None
        filters = self.shape(inputs[WEIGHT])[layer.filter_axis]
        biases = [self.shape(name) for name in inputs[BIAS:] if name]
        return layer if all(shape in ((filters,), (1, filters)) for shape in biases) else None


def structure_of(graph: Graph, feeds: Feeds, lanes: int) -> Structure:
    """Prepares the graph for rewriting. `feeds` is the sample input.

    The graph is tidied first, so that Identity nodes left by an earlier rewrite don't hide a pattern.
    """
    executor = None if graph.functions else _executor(frozenset(graph.opsets.items()))
    graph = tidied(graph)
    # A caller may set an input that has a default, so no rewrite may treat it as a constant.
    known = {
        name: constant for name, constant in graph.constants.items() if name not in graph.optional_inputs
    }
    plan = replace(make_plan(replace(graph, constants=known), folds=False, executor=executor), graph=graph)
    feeds = {name: graph.constants[name].load() for name in graph.optional_inputs} | dict(feeds)
    return Structure(plan, sample_shapes(plan, feeds), lanes)


@lru_cache(maxsize=1)
def _executor(opsets: frozenset[tuple[str, int]]) -> Executor:
    """An Executor runs single nodes. It is shared, because opening its onnxruntime sessions is slow."""
    return Executor(dict(opsets))


def tidied(graph: Graph) -> Graph:
    """The graph without its Identity nodes, and without the nodes and constants that no output depends on.

    Inputs, constants, outputs and values that subgraphs read keep their names, so an Identity between two of
    those stays.
    """
    live = Producers(graph.nodes).needed_for(graph.outputs)
    made = {name for node in live for name in node.writes}
    # Values that subgraphs read keep their names, so that the subgraphs need no edits.
    pinned = {name for node in live if node.has_subgraph for name in node.reads}
    pinned.update(graph.outputs)
    names: dict[str, str] = {}

    def final(name: str) -> str:
        while name in names:
            name = names[name]
        return name

    kept = []
    for node in live:
        if node.op_type == "Identity":
            source, copied = final(node.proto.input[0]), node.proto.output[0]
            if copied not in pinned:
                names[copied] = source
                continue
            if source in made and source not in pinned:
                names[source] = copied
                continue
        kept.append(node)
    names = {name: final(name) for name in names}
    for index, node in enumerate(kept):
        if not names.keys().isdisjoint([*node.reads, *node.writes]):
            kept[index] = replace(node, proto=copy.deepcopy(node.proto))
            rename_values(kept[index].proto, names)
    read = {name for node in kept for name in node.reads}.union(graph.outputs, graph.optional_inputs)
    constants = {name: constant for name, constant in graph.constants.items() if name in read}
    return replace(graph, nodes=kept, constants=constants, overridable=graph.overridable & read)
