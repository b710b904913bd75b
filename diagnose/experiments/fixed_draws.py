"""Makes a model with random operators give the same outputs on every run, so it can be checked and timed.

A draw is one random number. A seed is not enough, because a runtime's generator advances from one run to the
next. Instead, added nodes replace the result of each random operator by numbers from a stored table, with the
same shape and distribution. The operator itself still runs, so its time is still measured.

The table of the n-th random operator is generated from the seed n. An optimised model keeps the original's
random operators in their order, so both models get the same draws.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from layerlag.diagnose.model.graph import Graph, Producers, subgraphs

# Older opsets lack the operators that cut a table to a variable length, so their models stay random.
LEAST_OPSET = 9
# The length of a table, which is repeated to fill a tensor. It is a prime, so that the tensor's rows differ.
_PERIOD = 4099
# From opset 10, each iteration of a Loop starts this much further on in the table. If all iterations got the
# same draws, a loop that ends on a certain draw might never end.
_LOOP_STRIDE = 1531


def with_fixed_draws(graph: Graph) -> Graph:
    if not graph.random_nodes:
        return graph
    fixer = _Fixer(graph)
    live = Producers(graph.nodes).needed_for(graph.outputs)
    nodes = [replace(node, proto=proto) for node in live for proto in fixer.fixed([node.proto])]
    functions = copy.deepcopy(list(graph.functions))
    for function in functions:
        fixer.edit(function)
    return replace(graph, nodes=nodes, functions=functions)


def copy_with_fixed_draws(path: Path, graph: Graph, destination: Path) -> None:
    """Writes a copy of the ONNX file `path` that has fixed draws, with its weights in a .data file.

    `graph` is the graph of the file at `path`.
    """
    model, fixer = onnx.load(path), _Fixer(graph)
    fixer.edit(model.graph)
    for function in model.functions:
        fixer.edit(function)
    onnx.save(model, destination, save_as_external_data=True, location=f"{destination.name}.data")


class _Fixer:
    """Adds the nodes for fixed draws. Their constants are Constant nodes, which a function can hold too."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._opset = graph, graph.opsets.get("", 0)
        self._seeds, self._names = count(), (f"layerlag::draws::{n}" for n in count())
        self._added: list[NodeProto] = []

    def edit(self, body: onnx.GraphProto | onnx.FunctionProto, iteration: str = "") -> None:
        nodes = copy.deepcopy(self.fixed(body.node, iteration))
        del body.node[:]
        body.node.extend(nodes)

    def fixed(self, nodes: Iterable[NodeProto], iteration: str = "") -> list[NodeProto]:
        """The nodes with fixed draws. `iteration` names the counter of the Loop that they are in, if any."""
        result = []
        for node in nodes:
            if any(subgraphs(node)):
                node = copy.deepcopy(node)
                for body in subgraphs(node):
                    self.edit(body, body.input[0].name if node.op_type == "Loop" else iteration)
            is_fixable = self._opset >= LEAST_OPSET and self._graph.draws(node)
            result += self._with_replaced_result(node, iteration) if is_fixable else [node]
        return result

    def _with_replaced_result(self, original: NodeProto, iteration: str) -> list[NodeProto]:
        node, add, op = copy.deepcopy(original), self._add, original.op_type
        node.output[:] = [next(self._names) for _ in range(2 if op == "Dropout" else 1)]
        self._added = [node]
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute if not a.ref_attr_name}
        random = np.random.default_rng(next(self._seeds))
        table = random.uniform(given.get("low", 0), given.get("high", 1), _PERIOD)
        # Adding these zeros to the result keeps the runtime from removing the random operator as unused.
        zeros = add("Sub", drawn := self._as_float(node.output[-1]), drawn)
        if op.startswith("RandomNormal"):
            table = random.normal(given.get("mean", 0), abs(given.get("scale", 1)), _PERIOD)
        elif op == "Multinomial":  # argmax(logits + Gumbel noise) is a sample of the distribution
            table, logits = random.gumbel(size=_PERIOD), self._as_float(node.input[0])
            zeros = add("Add", add("Reshape", zeros, [0, -1, 1]), add("Reshape", logits, [0, 1, -1]))
        result = add("Add", zeros, self._tile_table(table.astype(np.float32), zeros, iteration))
        if op == "Multinomial":
            result = add("ArgMax", result, axis=2, keepdims=0)
            given.setdefault("dtype", TensorProto.INT32)
        elif op == "Bernoulli":  # ONNX defines it as uniform > p, and onnxruntime follows that
            result = add("Greater", result, self._as_float(node.input[0]))
        elif op == "Dropout":
            ratio = self._as_float(node.input[1]) if node.input[1] else np.float32(0.5)
            ratio = add("Mul", ratio, self._as_float(node.input[2]))  # 0 if training_mode is off
            mask = add("GreaterOrEqual", result, ratio, output="".join(original.output[1:]))
            result = add("Div", self._as_float(mask), add("Sub", np.float32(1), ratio))
        if "dtype" not in given and self._opset >= 15:
            result = add("CastLike", result, node.output[0])
        else:
            result = add("Cast", result, to=given.get("dtype") or self._type_of("".join(node.input[:1])))
        operation = ("Mul", node.input[0]) if op == "Dropout" else ("Identity",)
        add(*operation, result, output=original.output[0])
        return self._added

    def _tile_table(self, table: np.ndarray, like: str, iteration: str) -> str:
        """The table, repeated or cut to fill the shape of the value `like`."""
        add, start = self._add, self._add("Identity", [0])
        if iteration and self._opset >= 10:
            start = add("Mod", add("Mul", iteration, [_LOOP_STRIDE]), [_PERIOD])
        # Reshape gives 0 a special meaning, so an empty axis gets the length 1, which broadcasts to 0.
        lengths, true = add("Shape", like), numpy_helper.from_array(np.array([True]))
        lengths = add("Add", lengths, add("Cast", add("Equal", lengths, [0]), to=TensorProto.INT64))
        end = add("Add", start, add("Size", add("ConstantOfShape", lengths, value=true)))
        values = add("Tile", table, add("Add", add("Div", end, [_PERIOD]), [1]))
        if self._opset >= 10:
            values = add("Slice", values, start, end)
        else:
            values = add("Compress", values, add("ConstantOfShape", end, value=true))
        return add("Reshape", values, lengths)

    def _as_float(self, value: str) -> str:
        return self._add("Cast", value, to=TensorProto.FLOAT)

    def _add(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a node and returns the name of its output. An input that is not a name is a constant."""
        names = [
            x if isinstance(x, str) else self._add("Constant", value=numpy_helper.from_array(np.array(x)))
            for x in inputs
        ]
        self._added.append(helper.make_node(op_type, names, [output or next(self._names)], **attributes))
        return self._added[-1].output[0]

    def _type_of(self, value: str) -> int:
        """The value's ONNX element type, or float32 if that can't be inferred."""
        return self._types.get(value, TensorProto.FLOAT) if value else TensorProto.FLOAT

    @cached_property
    def _types(self) -> dict[str, int]:
        graph = self._graph
        # These import onnxruntime, which only a worker process may load.
        from layerlag.diagnose.execution.constants import Constants
        from layerlag.diagnose.execution.plan import infer_values

        constants = Constants(graph.constants)
        inferred = infer_values(graph, constants, graph.inputs).values()
        specs = [*graph.inputs, *map(constants.spec, graph.constants), *inferred]
        return {spec.name: helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in specs}
