"""Matches an MXNet symbol (its graph) with its weights, works out its inputs, and translates it into ONNX.

To lower a layer is to translate it into ONNX nodes. A variable is a node whose value comes from outside the
graph, such as an input or a weight. Gluon is MXNet's imperative API, which can export a symbol.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from layerlag.diagnose.formats.lookups import Use, with_table_rows
from layerlag.diagnose.formats.lowering import builder
from layerlag.diagnose.formats.lowering.builder import CannotLower, GraphBuilder, Operand, Rule, output_of
from layerlag.diagnose.formats.lowering.layer import FLOAT32, LayerBuilder, Parameter, Unsupported, Value
from layerlag.diagnose.formats.mxnet.lowering.layers import is_channels_last
from layerlag.diagnose.formats.mxnet.lowering.rules import BINARY, RULES, SHAPE_KEEPING
from layerlag.diagnose.formats.mxnet.symbol import CONVOLUTIONS, Entry, Kind, Symbol, SymbolNode, classify
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Model, Network
from layerlag.diagnose.model.operators import names
from layerlag.diagnose.model.values import InputSpec, Shape

_SPELLINGS = (("moving_mean", "running_mean"), ("moving_var", "running_var"))

Outputs = Sequence[Operand] | CannotLower


def bind(symbol: Symbol, checkpoint: Checkpoint | None) -> Model:
    tensors = tensors_by_variable(symbol, checkpoint.tensors) if checkpoint else {}
    kinds = classify(symbol, tensors)

    def shape_of(node: SymbolNode) -> Shape | None:
        if not node.is_variable:
            return None
        return tensors[node.name].shape if node.name in tensors else _declared_shape(node)

    stored = replace(checkpoint, tensors=tensors) if checkpoint else None
    inputs = _input_specs(symbol, kinds, shape_of)
    lower = partial(_lower, symbol, kinds, stored)
    network = Network(symbol.path, inputs, lower, seeded_weights=not stored, engine="mxnet")
    used = {tensor.name for tensor in tensors.values()}
    notes = _respelling_notes(tensors)
    notes += builder.notes_on_unused_tensors(symbol.path, checkpoint, used)
    notes += builder.notes_on_weights(stored)
    return Model(checkpoint or Checkpoint(symbol.path, "mxnet", {}), network, notes)


def tensors_by_variable(symbol: Symbol, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored tensor for each of the symbol's variables that has one.

    Gluon writes running_mean where MXNet's older API writes moving_mean. Published models mix the two, so
    either spelling matches.
    """
    variables = dict.fromkeys(node.name for node in symbol.nodes if node.is_variable)
    found = {name: stored[name] for name in variables if name in stored}
    for name in variables:
        for suffix, other_suffix in (*_SPELLINGS, *(pair[::-1] for pair in _SPELLINGS)):
            other = name.removesuffix(suffix) + other_suffix
            if name.endswith(suffix) and other in stored and other not in variables:
                found.setdefault(name, stored[other])
    return found


def _respelling_notes(tensors: Mapping[str, Tensor]) -> list[str]:
    pairs = [(name, tensor.name) for name, tensor in tensors.items() if name != tensor.name]
    if not pairs:
        return []
    return [
        f"The graph and the weights spell {len(pairs)} BatchNorm statistics differently, so they were "
        f"matched by layer: for example, {pairs[0][0]} is read from {pairs[0][1]}."
    ]


def _lower(
    symbol: Symbol, kinds: Mapping[str, Kind], stored: Checkpoint | None, shapes: Mapping[str, Shape]
) -> Graph:
    graph = GraphBuilder(symbol.path, stored, shapes)
    outputs: list[Outputs] = []

    def operand(entry: Entry) -> Operand:
        source, index = entry
        return output_of(symbol.nodes[source].name, outputs[source], index)

    for node in symbol.nodes:
        if node.is_variable:
            outputs.append(_variable(graph, node, kinds[node.name]))
            continue
        operands = [operand(entry) for entry in node.inputs_at_inference]
        has_weights = any(isinstance(each, Parameter) for each in operands)
        outputs.append(graph.add(node.name, _shown_op(node), operands, _rule_for(node), has_weights))
    return graph.finish([operand(head) for head in symbol.heads])


def _shown_op(node: SymbolNode) -> str:
    """Return the operator's name for reports. MXNet's PReLU is a LeakyReLU, but is shown as PReLU."""
    return "PReLU" if node.op == "LeakyReLU" and node.options.text("act_type", "") == "prelu" else node.op


def _rule_for(node: SymbolNode) -> Rule | Unsupported:
    if node.op not in RULES:
        return Unsupported(f"the operator {node.op} is not supported")
    return lambda layer: RULES[node.op](layer, node.options)


def _variable(graph: GraphBuilder, node: SymbolNode, kind: Kind) -> Outputs:
    if kind is Kind.WEIGHT:
        return [Parameter(node.name, _declared_shape(node))]
    if kind is Kind.STATE:
        return graph.add(node.name, node.op, [], partial(_zero_state, node), has_weights=False)
    if node.name in graph.inputs:
        return [graph.inputs[node.name]]
    return CannotLower(f"{node.name}, which is not an input at inference")


def _zero_state(node: SymbolNode, layer: LayerBuilder) -> Value:
    return layer.full(tuple(max(length, 1) for length in node.options.integers("__shape__", (1,))), 0.0)


def _declared_shape(node: SymbolNode) -> Shape | None:
    """Return a variable's declared shape, if it is complete. Gluon writes 0 for a length it didn't know."""
    with suppress(ValueError):
        shape = node.options.integers("__shape__")
        return shape if min(shape) > 0 else None
    return None


PartialShape = tuple[int | None, ...]


def _input_specs(
    symbol: Symbol, kinds: dict[str, Kind], shape_of: Callable[[SymbolNode], Shape | None]
) -> list[InputSpec]:
    """Describe the inputs that runnable layers read. `shape_of` gives a weight's shape, or None."""
    constraints = _shape_constraints(symbol, shape_of)
    specs = {}
    for index in _variables_read(symbol, kinds):
        node = symbol.nodes[index]
        if kinds[node.name] is Kind.INPUT:
            required, flat = constraints[index].get("shape"), constraints[index].get("flat")
            specs[node.name] = InputSpec(node.name, FLOAT32, required, _usual_shape(node, required, flat))
    return with_table_rows(list(specs.values()), _uses(symbol, shape_of))


# The operators whose outputs hold elements of their first input.
_COPYING = names("Cast cast Flatten flatten Reshape reshape expand_dims squeeze")
_COPYING |= names("SliceChannel split slice slice_axis SwapAxis transpose")


def _uses(symbol: Symbol, shape_of: Callable[[SymbolNode], Shape | None]) -> Iterator[Use]:
    for node in symbol.nodes:
        sources = [symbol.nodes[source] for source, _ in node.inputs]
        if node.op.endswith("Embedding") and len(sources) > 1 and (table := shape_of(sources[1])):
            yield Use(sources[0].name, table_rows=table[0])
        elif node.op in _COPYING and sources:
            yield Use(sources[0].name, [node.name])


def _usual_shape(node: SymbolNode, required: PartialShape | None, flat: PartialShape | None) -> Shape | None:
    declared: Shape = ()
    with suppress(ValueError):
        declared = node.options.integers("__shape__", ())
    if len(declared) > 1 and min(declared[1:]) > 0:
        # The declared batch size of an image input is the one used in training, so use 1 instead. Do the same
        # if the batch size is unknown.
        return (1 if len(declared) > 3 or declared[0] < 1 else declared[0], *declared[1:])
    return (1, flat[1]) if flat and flat[1] and not required else None


def _variables_read(symbol: Symbol, kinds: dict[str, Kind]) -> list[int]:
    runs: list[bool] = []
    read: set[int] = set()
    for node in symbol.nodes:
        sources = [source for source, _ in node.inputs_at_inference]
        if node.is_variable:
            runs.append(kinds[node.name] is not Kind.LABEL)
            continue
        runs.append(node.op in RULES and all(runs[source] for source in sources))
        read.update(sources if runs[-1] else ())
    return sorted(index for index in read if symbol.nodes[index].is_variable)


def _shape_constraints(
    symbol: Symbol, shape_of: Callable[[SymbolNode], Shape | None]
) -> dict[int, dict[str, PartialShape]]:
    """Work backwards from each layer to find what shape the output of each node must have.

    The result maps a node's index to a dict with up to two keys. "shape" is a shape that the output must
    have. "flat" is the (batch, features) shape that a later dense layer expects. That one is only a
    suggestion, because the dense layer flattens any input with as many values. None is a length that is free.
    """
    constraints: dict[int, dict[str, PartialShape]] = defaultdict(dict)
    for index in reversed(range(len(symbol.nodes))):
        node = symbol.nodes[index]
        if not node.inputs:
            continue
        sources = [source for source, _ in node.inputs]
        if node.op in SHAPE_KEEPING or node.op in BINARY:
            broadcasts = node.op.startswith(("broadcast", "_npi")) or node.op in SHAPE_KEEPING
            for source in sources[:1] if broadcasts else sources:
                constraints[source].update(constraints[index])
            continue
        weight = shape_of(symbol.nodes[sources[1]]) if len(sources) > 1 else None
        with suppress(ValueError, IndexError):  # a malformed layer is reported later, when it is lowered
            constraints[sources[0]].update(_constraint_on_input(node, weight, constraints[index]))
    return constraints


def _constraint_on_input(
    node: SymbolNode, weight: Shape | None, after: dict[str, PartialShape]
) -> dict[str, PartialShape]:
    if node.op in (*CONVOLUTIONS, "Deconvolution"):
        last, image = is_channels_last(node.options), (None,) * len(node.options.integers("kernel"))
        channels = weight[0] if weight else None
        if weight and node.op != "Deconvolution":
            channels = weight[-1 if last else 1] * node.options.integer("num_group", 1)
        return {"shape": (None, *image, channels) if last else (None, channels, *image)}
    if node.op == "FullyConnected" and weight:
        return {"flat": (None, weight[1])}
    if node.op in ("Flatten", "flatten") and "flat" in after:
        return {"flat": after["flat"]}
    on_output = after.get("shape")
    if on_output and node.op == "transpose":
        order = [axis % len(on_output) for axis in node.options.integers("axes")]
        return {"shape": tuple(on_output[order.index(axis)] for axis in range(len(on_output)))}
    if on_output and node.op in ("Pad", "pad", "Pooling"):
        return {"shape": on_output}
    return {}
