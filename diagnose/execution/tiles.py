"""Splits layers with large weights into tiles, so that a whole tensor need not be in memory at once.

A product (a convolution or matrix product) is split by output channels, so every sum keeps its terms and
their order. An embedding table is split by rows. Axes are negative, counting from the end, so that an
activation's rank need not be known.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.execution.plan import fold, infer_values, make_plan
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import (
    Constant,
    Graph,
    Node,
    Producers,
    attribute,
    standard_op,
    values_read,
)
from layerlag.diagnose.model.values import Shape

# For each input, the axis to slice when the output is sliced. None leaves the input whole.
Cut = list[int | None]
# For each input, its shape if it is a constant.
Shapes = Sequence[Shape | None]

# A matrix product with weights of a few bits each. Its attribute N is the number of output channels.
_PACKED_PRODUCT = "com.microsoft.MatMulNBits"
_GROUP_INDICES = 4  # the position of its input g_idx, which is never cut
_BROADCASTS = operators.names("Add Cast Div Dropout Identity Mul Neg Sub")

TILE_BYTES = 6 << 20
# A tile has a multiple of this many channels, so that it runs the same vector instructions as the layer.
_VECTOR = 16
_RESHAPES = operators.names("Flatten Reshape Squeeze Unsqueeze")
_FIRST_OPSET_WITH_WHERE = 9
# The dtypes for which onnxruntime has no Where.
_NO_WHERE = (np.uint32, np.uint64, np.complex64, np.complex128)
# A weight that passes through more operators than this is not split, which bounds the recursion.
_MOST_OPERATORS = 32
# Names are unique in the whole process, because a graph is tiled again once its branches are inlined.
_NAMES = map("::tile{}".format, itertools.count())


def _product_cut(node: onnx.NodeProto, shapes: Shapes) -> tuple[int, Cut] | None:
    """For a convolution or matrix product: the output's channel axis, and the axis to slice in each input.

    The weights are the second input. Returns None if the node can't be split by output channels.
    """
    op, rank = standard_op(node), len(shapes[1] or ())
    cut: Cut
    if op == _PACKED_PRODUCT:
        return _packed_cut(node, shapes)
    if op in ("Conv", "ConvTranspose") and attribute(node, "group", 1) == 1:
        axis, cut = 1 - rank, [None, -rank if op == "Conv" else 1 - rank, -1]
    elif op == "Gemm":
        axis, cut = -1, [None, -2 if attribute(node, "transB") else -1, _broadcast(shapes[-1], -1)]
    elif op == "MatMul":
        axis, cut = -1, [None, -1]
    elif op == "MatMulInteger":
        axis, cut = -1, [None, -1, None, _broadcast(shapes[-1], -1)]
    else:
        return None
    if rank < 2 or len(shapes) > len(cut):
        return None
    # A bias or zero point must be cut by channel too, which is possible only if it is a constant.
    if len(shapes) == len(cut) and node.input[-1] and shapes[-1] is None:
        return None
    cut = cut[: len(shapes)]
    return (axis, cut) if _lengths_agree(shapes, cut) else None


def _lengths_agree(shapes: Shapes, cut: Cut) -> bool:
    """Whether the constants have equal lengths on the axes that are sliced.

    If they don't, the node is invalid. It is left whole so that the engine reports the error.
    """
    pairs = zip(shapes, cut, strict=False)
    lengths = {shape[axis:][:1] for shape, axis in pairs if axis and shape is not None}
    return len(lengths) == 1 and len(shapes) == len(cut)


def _packed_cut(node: onnx.NodeProto, shapes: Shapes) -> tuple[int, Cut] | None:
    """`_product_cut` for MatMulNBits, whose constants are stored by output channel, some of them flat."""
    outputs = attribute(node, "N")
    cut: Cut = [None] * len(shapes)
    for index, (name, shape) in enumerate(zip(node.input, shapes, strict=True)):
        if name and index not in (0, _GROUP_INDICES):
            if not shape or not outputs or shape[0] % outputs or (index == 1 and shape[0] != outputs):
                return None
            cut[index] = -len(shape)
    return -1, cut


def _cut_through(node: onnx.NodeProto, shapes: Shapes, axis: int) -> Cut | None:
    """The axis to slice in each input so that the output is sliced on `axis`, or None if unsupported."""
    op = standard_op(node)
    if op in _BROADCASTS:
        return [axis if shape is None else _broadcast(shape, axis) for shape in shapes]
    if op == "BatchNormalization" and shapes[0] is None:  # it follows a product, so `axis` is the channels
        return [axis, -1, -1, -1, -1]
    if (shape := shapes[0]) is None:
        return None
    if op == "Transpose":
        order = attribute(node, "perm", range(len(shape))[::-1])
        return [order[axis] - len(shape)] if sorted(order) == [*range(len(shape))] else None
    if op == "DequantizeLinear":
        along = attribute(node, "axis", 1) % len(shape) - len(shape)
        if attribute(node, "block_size"):
            return None if along == axis else [axis] * len(shapes)
        return [axis, *(_broadcast(scale, -1) if along == axis else None for scale in shapes[1:])]
    return None


def _broadcast(shape: Shape | None, axis: int) -> int | None:
    return axis if shape and len(shape) >= -axis and shape[axis] > 1 else None


def working_bytes(constant: Constant) -> int:
    """The bytes of a stored constant once an engine widens it to at least 32 bits. 0 if it isn't stored."""
    return math.prod(constant.shape) * max(constant.stored.dtype.itemsize, 4) if constant.stored else 0


def tiled(graph: Graph) -> Graph:
    """An equivalent graph in which large products and embedding tables are split into tiles if possible.

    Layers that an engine folds into a split layer are split with it, so the values between them disappear.
    """
    read = {name for node in graph.nodes for name in node.proto.input}.intersection(graph.constants)
    return _Tiler(graph).graph() if any(_is_large(graph.constants[name]) for name in read) else graph


def _is_large(constant: Constant) -> bool:
    whole = constant.stored is not None and constant.stored.part is not None and not constant.is_part
    return whole and working_bytes(constant) > TILE_BYTES


class _Split(NamedTuple):
    chain: Sequence[Node]  # a product, then its followers: the nodes that an engine folds into it
    axis: int
    cut: Cut
    spans: Sequence[range]


class _Tiler:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._producers = graph, Producers(graph.nodes)
        plan = make_plan(replace(graph, overridable=frozenset()), folds=False)
        self._values = plan.constants
        self._specs = infer_values(graph, self._values, graph.inputs)
        for name, spec in self._specs.items():
            if name in self._values and spec.shape is not None and None not in spec.shape:
                self._values.declare(spec)
        self._followers = {
            step.folded[0].proto.input[0]: list(itertools.takewhile(self._can_be_tiled, step.folded))
            for step in fold(plan.steps, graph, self._values)
            if step.folded
        }
        self._nodes: list[Node] = []
        self._constants, self._overridable = dict(graph.constants), set(graph.overridable)
        self._parts: dict[tuple[str, int, range], str] = {}
        # The large stored tensors. The output of a Reshape of one is added later, as a tensor of its own.
        self._large = {name: constant for name, constant in graph.constants.items() if _is_large(constant)}
        # The large tensors and the constants computed from them, each with the number of nodes in between.
        self._depths = dict.fromkeys(self._large, 0)

    def _can_be_tiled(self, node: Node) -> bool:
        return _cut_through(node.proto, self._shapes(node.proto), -1) is not None

    def graph(self) -> Graph:
        # A product's tiles are added only when its last follower is reached, because the nodes in between may
        # compute constants that the followers read.
        waiting: dict[str, _Split] = {}
        for node in self._graph.nodes:
            reads, writes = (next(iter(names), "") for names in (node.proto.input, node.proto.output))
            if reads in waiting:
                waiting[writes] = waiting.pop(reads)
            elif split := self._split_of(node):
                waiting[writes] = split
            elif not self._split_table(node):
                self._nodes.append(node)
                self._follow_weights(node.proto)
            if writes in waiting and node is waiting[writes].chain[-1]:
                self._split_product(waiting.pop(writes))
        overridable = frozenset(self._overridable.intersection(self._constants))
        return replace(
            self._graph, nodes=self._nodes_in_use(), constants=self._constants, overridable=overridable
        )

    def _nodes_in_use(self) -> list[Node]:
        """The nodes, without those that prepared a whole weight that is now prepared tile by tile."""
        read, nodes = set(self._graph.outputs), []
        for node in reversed(self._nodes):
            if not any(name in self._depths and name not in read for name in node.proto.output):
                read.update(values_read(node.proto))
                nodes.append(node)
        return nodes[::-1]

    def _follow_weights(self, node: onnx.NodeProto) -> None:
        """Records a node that reshapes large weights or that `_cut_through` supports, to tile it later."""
        if len(node.output) != 1 or not node.input or node.output[0] not in self._values:
            return
        source, made, op = node.input[0], node.output[0], standard_op(node)
        if op in _RESHAPES and source in self._large:
            if math.prod(self._values.shape(made)) != math.prod(self._large[source].shape):
                return  # the Reshape is invalid, and the engine will report that
            self._large[made] = replace(self._large[source], shape=self._values.shape(made))
            self._depths[made] = 0
            if source in self._overridable:
                self._overridable.add(made)
        elif self._depths.get(source, _MOST_OPERATORS) < _MOST_OPERATORS and self._values.shape(made):
            shapes = self._shapes(node)
            if any(_cut_through(node, shapes, axis) for axis in range(-len(shapes[0] or ()), 0)):
                self._depths[made] = self._depths[source] + 1

    def _shapes(self, node: onnx.NodeProto) -> Shapes:
        return [self._values.shape(name) if name in self._values else None for name in node.input]

    def _spans(self, weights: str, axis: int, multiple: int) -> list[range]:
        """Divides an axis of the weights into ranges of about `TILE_BYTES`, in multiples of `multiple`."""
        shape = self._values.shape(weights)
        size = math.prod(shape) * max(self._values.spec(weights).dtype.itemsize, 4)
        step = max(shape[axis] * TILE_BYTES // max(size, 1) // multiple, 1) * multiple
        # A remainder of less than `multiple` is added to the last tile.
        edges = [0, *range(step, shape[axis] - multiple + 1, step), shape[axis]]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _split_of(self, node: Node) -> _Split | None:
        inputs, outputs = node.proto.input, node.proto.output
        if len(inputs) < 2 or len(outputs) != 1 or inputs[1] not in self._depths:
            return None
        if not (found := _product_cut(node.proto, self._shapes(node.proto))):
            return None
        axis, cut = found
        spans = self._spans(inputs[1], cut[1] or 0, _VECTOR)
        return _Split([node, *self._followers.get(outputs[0], ())], axis, cut, spans) if spans[1:] else None

    def _split_product(self, split: _Split) -> None:
        (product, *followers), axis, cut, spans = split
        tiles = []
        for span in spans:
            tile = self._copy(replace(product, share=len(span) / spans[-1].stop), cut, span)
            for follower in followers:
                self._parts[follower.proto.input[0], axis, span] = tile
                through = _cut_through(follower.proto, self._shapes(follower.proto), axis)
                tile = self._copy(follower, through or [], span)
            tiles.append(tile)
        self._join(replace(split.chain[-1], share=0.0), tiles, axis)

    def _split_table(self, node: Node) -> bool:
        """Splits a Gather from a large table, and returns whether it did.

        Every tile looks up every index, and a Where then keeps the row from the tile that holds that index.
        """
        if standard_op(node.proto) != "Gather" or len(node.proto.input) != 2 or attribute(node.proto, "axis"):
            return False
        table, indices = node.proto.input
        if table not in self._depths or self._graph.opsets.get("", 0) < _FIRST_OPSET_WITH_WHERE:
            return False
        shape, dtype = self._values.shape(table), self._values.spec(table).dtype
        if len(shape) < 2 or dtype in _NO_WHERE or len(spans := self._spans(table, -len(shape), 1)) == 1:
            return False
        add, literal = partial(self._add, node), self._literal
        # Keep the original's bounds check, by also gathering from a table of width zero with as many rows.
        checked = add("Gather", literal(np.zeros((*shape[:-1], 0), dtype)), indices)
        given, zero = add("Cast", indices, to=onnx.TensorProto.INT64), literal(0)
        row = add("Where", add("Less", given, zero), add("Add", given, literal(shape[0])), given)
        tile = add("Div", row, literal(len(spans[0])))
        tile_by_value = add("Gather", literal(np.arange(len(spans)).reshape(-1, *[1] * len(shape[1:]))), tile)

        def look_up(first: int, stop: int) -> str:
            if (middle := (first + stop) // 2) > first:
                halves = look_up(first, middle), look_up(middle, stop)
                return add("Where", add("Less", tile_by_value, literal(middle)), *halves)
            span = spans[first]
            within = add(
                "Where", add("Equal", tile, literal(first)), add("Sub", row, literal(span.start)), zero
            )
            found = add("Gather", self._part(table, -len(shape), span, node), within)
            return add("Cast", found, to=onnx.TensorProto.FLOAT) if dtype.itemsize < 4 else found

        rows = look_up(0, len(spans))
        if dtype.itemsize < 4:  # the engine has no Where for most narrow types, and float32 holds them all
            rows = add("Cast", rows, to=helper.np_dtype_to_tensor_dtype(dtype))
        # A node's `share` is the fraction of its layer's work that it stands for. The nodes added above have
        # a share of 0, and this Concat takes the Gather's, so that the layer is counted once.
        self._join(node, [rows, checked], -1)
        return True

    def _part(self, name: str, axis: int, span: range, reader: Node) -> str:
        if (name, axis, span) not in self._parts:
            self._parts[name, axis, span] = self._make_part(name, axis, span, reader)
        return self._parts[name, axis, span]

    def _make_part(self, name: str, axis: int, span: range, reader: Node) -> str:
        shape = self._values.shape(name)
        at = len(shape) + axis
        if (whole := self._large.get(name)) and whole.stored and whole.stored.part:
            part, cut_shape = next(_NAMES), (*shape[:at], len(span), *shape[at + 1 :])
            self._constants[part] = replace(
                whole, load=partial(whole.stored.part, shape, at, span), shape=cut_shape
            )
            if name in self._overridable:
                self._overridable.add(part)
            return part
        producer = self._producers.of(name) if name in self._depths else None
        if producer:
            shapes = self._shapes(producer.proto)
            if (cut := _cut_through(producer.proto, shapes, axis)) and _lengths_agree(shapes, cut):
                return self._copy(producer, cut, span)
        return self._add(reader, "Gather", name, self._literal(np.arange(span.start, span.stop)), axis=at)

    def _copy(self, node: Node, cut: Cut, span: range) -> str:
        """Adds a copy of `node` that computes one span of its output, and returns that output's name."""
        outputs = attribute(node.proto, "N") if standard_op(node.proto) == _PACKED_PRODUCT else None
        inputs = list(node.proto.input)
        for index, (name, axis) in enumerate(zip(node.proto.input, cut, strict=True)):
            if name and axis is not None:
                each = self._values.shape(name)[axis] // outputs if outputs else 1
                inputs[index] = self._part(name, axis, range(span.start * each, span.stop * each), node)
        proto = helper.make_node(node.proto.op_type, inputs, [next(_NAMES)], domain=node.proto.domain)
        proto.attribute.extend(
            helper.make_attribute("N", len(span)) if outputs and entry.name == "N" else entry
            for entry in node.proto.attribute
        )
        self._nodes.append(replace(node, proto=proto))
        return proto.output[0]

    def _join(self, last: Node, tiles: Sequence[str], axis: int) -> None:
        name = last.proto.output[0]
        # In old opsets, shape inference doesn't handle a negative axis.
        axis += len(self._specs[name].shape or ()) if name in self._specs else 0
        self._nodes.append(replace(last, proto=helper.make_node("Concat", tiles, [name], axis=axis)))

    def _add(self, owner: Node, op: str, *inputs: str, **attributes: Any) -> str:
        proto = helper.make_node(op, inputs, [next(_NAMES)], **attributes)
        self._nodes.append(replace(owner, proto=proto, share=0.0))
        return proto.output[0]

    def _literal(self, value: int | np.ndarray) -> str:
        self._constants[name := next(_NAMES)] = Constant(partial(np.asarray, value))
        return name
