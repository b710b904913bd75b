"""Reads an ONNX file as a Graph. The structure is held in memory, and the tensors stay in the file.

The file is first parsed as a skeleton: a model in which each tensor is replaced by a stub, an empty
TensorProto that holds the index of the tensor's entry. An entry says where a tensor is in the file. Then
the constants of all subgraphs are gathered in one table, the nodes are sorted, and every name is made unique.
"""

import copy
import dataclasses
import heapq
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.lookups import Use, with_table_rows
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.onnx.contents import TensorEntry
from layerlag.diagnose.formats.protobuf import Edit, encode_bytes, splice
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import MAX_NESTING, MAX_NODES, check_limit, damaged
from layerlag.diagnose.model.graph import Constant, Graph, Node, subgraphs, values_read
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.operators import names
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import LARGEST_SETTING


def read_network(path: Path, entries: list[TensorEntry]) -> Network:
    model = read_skeleton(path, entries)
    # A caller may override an initializer that is also listed as an input. Before IR version 4 every
    # initializer had to be listed, so there the listing means nothing.
    listed_inputs = {value.name for value in model.graph.input} if model.ir_version >= 4 else set()
    as_read, collector = copy.deepcopy(model), _ConstantCollector(path, entries)
    collector.collect(model.graph)
    for function in model.functions:
        collector.restore(function.node)
    overridable = frozenset(listed_inputs.intersection(collector.constants))
    # Some exporters list every weight as an input, although nobody is meant to override them. The listing is
    # taken to be deliberate (inputs with default values) if the listed constants make up under half of all
    # constant values, or under half of the tensors that are large enough to be weights.
    sizes = {name: math.prod(constant.shape) for name, constant in collector.constants.items()}
    listed_by_tensor = [name in overridable for name, size in sizes.items() if size > LARGEST_SETTING]
    on_purpose = 2 * sum(sizes[name] for name in overridable) < sum(sizes.values())
    on_purpose |= 2 * sum(listed_by_tensor) < len(listed_by_tensor)
    graph = Graph(
        nodes=[Node(node.name, node.op_type, node) for node in model.graph.node],
        constants=collector.constants,
        inputs=[_input_spec(path, value) for value in model.graph.input],
        outputs=list(dict.fromkeys(value.name for value in model.graph.output)),
        opsets={_canonical_domain(opset.domain): opset.version for opset in model.opset_import},
        functions=list(model.functions),
        overridable=overridable,
        optional_inputs=overridable if on_purpose else frozenset(),
    )
    _check_complete(path, graph)
    inputs = with_table_rows([_with_channels(spec, graph) for spec in graph.inputs], _uses(graph))
    header = as_header(as_read, graph.optional_inputs)
    return Network(path, inputs, partial(_with_sequence_inputs, graph), onnx_header=header)


def as_header(header: onnx.ModelProto, optional_inputs: Set[str] = frozenset()) -> onnx.ModelProto:
    """Strips a model, in place, of all but its inputs, outputs and metadata, and returns a compact copy.

    Initializers are dropped from the inputs, except those named in `optional_inputs`.
    """
    stored = {tensor.name for tensor in header.graph.initializer} - optional_inputs
    fed = [value for value in header.graph.input if value.name not in stored]
    for name in ("input", "node", "initializer", "value_info"):
        header.graph.ClearField(name)  # type: ignore[arg-type]
    for name in ("opset_import", "functions", "training_info"):
        header.ClearField(name)  # type: ignore[arg-type]
    header.graph.input.extend(fed)
    return onnx.ModelProto.FromString(header.SerializeToString())


def _with_sequence_inputs(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Replace each sequence input by its elements that are in `shapes`, and a node that joins them."""
    if not any(spec.is_sequence for spec in graph.inputs):
        return graph
    inputs, nodes = [], []
    for spec in graph.inputs:
        fed = [*itertools.takewhile(lambda part: part.name in shapes, map(spec.element, itertools.count()))]
        inputs += fed if spec.is_sequence else [spec]
        if spec.is_sequence:
            kind = {} if fed else {"dtype": helper.np_dtype_to_tensor_dtype(spec.dtype)}
            op = "SequenceConstruct" if fed else "SequenceEmpty"
            proto = helper.make_node(op, [part.name for part in fed], [spec.name], **kind)  # type: ignore[arg-type]
            nodes.append(Node(f"{spec.name}[]", op, proto))
    return dataclasses.replace(graph, inputs=inputs, nodes=[*nodes, *graph.nodes])


def _with_channels(spec: InputSpec, graph: Graph) -> InputSpec:
    """Fill in an input's unknown number of channels from the weights of a Conv that reads it."""
    if not spec.shape or len(spec.shape) < 3 or spec.shape[1]:
        return spec
    for node in (node.proto for node in graph.nodes):
        if node.op_type != "Conv" or node.domain or len(node.input) < 2 or node.input[0] != spec.name:
            continue
        weight = graph.constants.get(node.input[1])
        if weight and len(filters := weight.shape) == len(spec.shape):
            groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
            return dataclasses.replace(spec, shape=(spec.shape[0], filters[1] * groups, *spec.shape[2:]))
    return spec


# The operators whose outputs hold elements of their first input.
_COPYING = names("Cast DequantizeLinear Flatten Identity Reshape Squeeze Unsqueeze")
_COPYING |= names("Gather Slice Split Transpose")


def _uses(graph: Graph) -> Iterator[Use]:
    shapes = {name: constant.shape for name, constant in graph.constants.items()}
    for node in graph.nodes:
        if node.op_type not in _COPYING or not (reads := node.proto.input):
            continue
        if node.op_type == "Gather" and (table := shapes.get(reads[0])) and len(reads) == 2:
            axis = next((attribute.i for attribute in node.proto.attribute if attribute.name == "axis"), 0)
            yield Use(reads[1], table_rows=table[axis % len(table)])
        elif node.op_type in ("Cast", "DequantizeLinear") and reads[0] in shapes:  # a table stored compactly
            shapes.update(dict.fromkeys(node.writes, shapes[reads[0]]))
        else:
            yield Use(reads[0], node.writes)


def _check_complete(path: Path, graph: Graph) -> None:
    if not graph.outputs:
        raise damaged(path, "its graph has no outputs")
    known = {*graph.constants, *(spec.name for spec in graph.inputs)}
    known.update(name for node in graph.nodes for name in node.proto.output)
    read = [*(name for node in graph.nodes for name in values_read(node.proto)), *graph.outputs]
    if unknown := [name for name in dict.fromkeys(read) if name not in known]:
        raise damaged(path, f"its graph reads {listed(unknown)}, which no tensor, input or node provides")


def _input_spec(path: Path, value: onnx.ValueInfoProto) -> InputSpec:
    # layerlag always supplies an optional input, so use the type inside the optional.
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    is_sequence = kind.HasField("sequence_type")
    declared = (kind.sequence_type.elem_type if is_sequence else kind).tensor_type
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    except KeyError:
        raise LayerlagError(
            f"{path}: the input {value.name} is not a tensor or a sequence of them, "
            "so the model can't be run here. Export it with tensor inputs, or use `layerlag scan`."
        ) from None
    if not declared.HasField("shape"):
        return InputSpec(value.name, dtype, None, is_sequence=is_sequence)
    # Exporters write an unknown length as a name, as nothing, as 0 or as -1.
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
    return InputSpec(value.name, dtype, shape, is_sequence=is_sequence)


# The dtypes of a Constant node's scalar attributes. Each also has a plural form for a list: `value_ints`.
_LITERAL_DTYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


def _canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class _ConstantCollector:
    """Edits a model from `read_skeleton` in place, moving the constants of every subgraph to `constants`."""

    def __init__(self, path: Path, entries: Sequence[TensorEntry]) -> None:
        self.constants: dict[str, Constant] = {}
        self._path = path
        self._entries = entries
        self._values = Names()
        self._layers = Names()

    def collect(self, graph: onnx.GraphProto, outer: ChainMap[str, str] | None = None) -> None:
        """Move the constants of `graph` and its subgraphs to `constants`, make names unique, and sort nodes.

        For a subgraph, `outer` maps the value names of the enclosing graphs to their new names.
        """
        stored = {tensor.name: self._constant_of_stub(tensor) for tensor in graph.initializer}
        stored |= {node.output[0]: self._constant_of_node(node) for node in graph.node if _is_constant(node)}
        nodes = [node for node in graph.node if not _is_constant(node)]
        inputs = [value for value in graph.input if value.name not in stored]
        written = [name for node in nodes for name in node.output if name]
        defined = dict.fromkeys([*(value.name for value in inputs), *stored, *written])
        scope = (outer or ChainMap()).new_child({name: self._values.fresh(name) for name in defined})
        self.constants |= {scope[name]: constant for name, constant in stored.items()}
        for value in (*inputs, *graph.output):
            value.name = scope.get(value.name, value.name)
        for node in nodes:
            self._rename_node(node, scope)
        for body in [body for node in nodes for body in subgraphs(node)]:
            self.collect(body, scope)
        if outer is not None:
            nodes += [
                self._identity_for_output(value) for value in graph.output if value.name in self.constants
            ]
        graph.CopyFrom(helper.make_graph(_in_order(self._path, nodes), graph.name, inputs, graph.output))

    def restore(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Replace stubs by their real values in a function's nodes, whose constants can't be moved out."""
        for node in nodes:
            self._fill_attributes(node)
            for body in subgraphs(node):
                self._fill(body.initializer)
                self.restore(body.node)

    def _rename_node(self, node: onnx.NodeProto, scope: ChainMap[str, str]) -> None:
        node.name = self._layers.fresh(node.name or next(filter(None, node.output), node.op_type))
        node.domain = _canonical_domain(node.domain)
        node.input[:] = [scope.get(name, name) if name else "" for name in node.input]
        node.output[:] = [scope[name] if name else "" for name in node.output]
        self._fill_attributes(node)

    def _identity_for_output(self, output: onnx.ValueInfoProto) -> onnx.NodeProto:
        """Return an Identity node that copies a constant to a subgraph's `output`, which is renamed.

        The constant has moved out of the subgraph, and a subgraph can't return an outer value directly.
        """
        source, output.name = output.name, self._values.fresh(output.name)
        return helper.make_node("Identity", [source], [output.name], self._layers.fresh(output.name))

    def _constant_of_node(self, node: onnx.NodeProto) -> Constant:
        attribute = node.attribute[0]
        if attribute.HasField("t"):
            return self._constant_of_stub(attribute.t)
        try:
            dtype = _LITERAL_DTYPES[attribute.name.removesuffix("s")]
            value = np.array(helper.get_attribute_value(attribute), dtype)
        except (KeyError, TypeError, ValueError):
            raise damaged(self._path, f"the constant {node.output[0]} has no value") from None
        return Constant(lambda: value)

    def _constant_of_stub(self, stub: onnx.TensorProto) -> Constant:
        if not stub.doc_string.startswith(_STUB_PREFIX):  # not a stub: it holds its own values
            return Constant(lambda: numpy_helper.to_array(stub))
        entry = self._entries[int(stub.doc_string.removeprefix(_STUB_PREFIX))]
        return Constant.of(entry.tensor, listed=bool(entry.value))

    def _fill_attributes(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            self._fill([attribute.t] if attribute.HasField("t") else attribute.tensors)

    def _fill(self, stubs: Iterable[onnx.TensorProto]) -> None:
        for stub in stubs:
            stub.CopyFrom(numpy_helper.from_array(self._constant_of_stub(stub).load(), stub.name))


def _is_constant(node: onnx.NodeProto) -> bool:
    well_formed = len(node.output) == len(node.attribute) == 1
    return node.op_type == "Constant" and not _canonical_domain(node.domain) and well_formed


def _in_order(path: Path, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes in topological order, which is the file's order as far as that is valid."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    awaited = [{producers[name] for name in values_read(node) if name in producers} for node in nodes]
    readers = defaultdict(list)
    for index, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(index)
    ready, ordered = [index for index, sources in enumerate(awaited) if not sources], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for index in readers[done]:
            awaited[index].remove(done)
            if not awaited[index]:
                heapq.heappush(ready, index)
    if stuck := [node.name for node, sources in zip(nodes, awaited, strict=True) if sources]:
        raise damaged(path, f"its graph has a cycle, at or before {listed(stuck, 3)}")
    return ordered


# A stub's doc_string is this prefix, followed by the index of the tensor's entry.
_STUB_PREFIX = "layerlag entry "
_Key = tuple[str, str]


def read_skeleton(path: Path, entries: Sequence[TensorEntry]) -> onnx.ModelProto:
    """Parse the model with a stub for each tensor.

    The model's own functions are inlined, so that each of their nodes is reported as a layer.
    """
    with Reader(path) as reader:
        data = b"".join(splice(reader, [_stub(index, entry) for index, entry in enumerate(entries)]))
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise damaged(path, "its graph is malformed, or has too many levels of nesting") from None
    _check_text(path, model)
    if not model.functions:
        return model
    functions = {(function.domain, function.name): function for function in model.functions}
    _inlined_size(path, model.graph.node, functions, {}, depth=0)
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise damaged(path, f"a call does not fit its function ({error})") from None


def _stub(index: int, entry: TensorEntry) -> Edit:
    tensor = onnx.TensorProto(name=entry.value, doc_string=f"{_STUB_PREFIX}{index}")
    if entry.form == "initializer":
        return entry.trail, onnx.GraphProto(initializer=[tensor]).SerializeToString()
    if entry.form == "attribute":
        attribute = onnx.AttributeProto(name="value", type=onnx.AttributeProto.TENSOR, t=tensor)
        return entry.trail, onnx.NodeProto(attribute=[attribute]).SerializeToString()
    return entry.trail, encode_bytes(entry.trail[-1].number, tensor.SerializeToString())


def _check_text(path: Path, message: Message) -> None:
    """Refuse names that are not UTF-8. protobuf returns them as bytes, which later code can't handle."""
    for descriptor, value in message.ListFields():
        if descriptor.type == descriptor.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                _check_text(path, child)
        elif descriptor.type == descriptor.TYPE_STRING:
            texts = [value] if isinstance(value, str | bytes) else value
            if descriptor.name == "doc_string" and isinstance(value, bytes):
                message.ClearField("doc_string")
            elif any(isinstance(text, bytes) for text in texts):
                raise damaged(path, "a name in its graph is not UTF-8")


def _inlined_size(
    path: Path,
    nodes: Iterable[onnx.NodeProto],
    functions: dict[_Key, onnx.FunctionProto],
    sizes: dict[_Key, int],
    depth: int,
) -> int:
    """The number of nodes after inlining. Raises for recursive functions, and for too many nodes."""
    check_limit(path, "levels of nesting of functions", depth, MAX_NESTING)
    total = 0
    for node in nodes:
        key = node.domain, node.op_type
        if key in functions and key not in sizes:
            sizes[key] = _inlined_size(path, functions[key].node, functions, sizes, depth + 1)
        total += sizes.get(key, 1)
        total += sum(_inlined_size(path, body.node, functions, sizes, depth + 1) for body in subgraphs(node))
    check_limit(path, "nodes", total, MAX_NODES)
    return total
