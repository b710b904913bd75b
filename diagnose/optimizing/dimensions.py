"""Makes the batch and image size of a converted MXNet or Caffe network dynamic, where that is valid.

A conversion to ONNX (`lower`) holds for one input size, so the network is converted for several. If the
graphs differ only in the target shapes of Reshape and in the padding of pooling layers, they are merged into
one. The merged graph is used only if every value in it has the right shape at all of those sizes.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.plan import infer_values
from layerlag.diagnose.experiments.check_inputs import Axis
from layerlag.diagnose.model.graph import Constant, Graph, Node, attribute
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.kernels.errors import LayerlagError

# The amounts added to the batch size. They are pairs only to have the same form as _IMAGE_GROWTHS.
_BATCH_GROWTHS = ((1, 1), (4, 4))
# The amounts added to the (height, width) for the other sizes. In a network that keeps halving the size, each
# power of two makes the size odd at a different depth. The last pair makes the height and the width differ.
_IMAGE_GROWTHS = (*((by, by) for by in (1, 2, 3, 4, 8, 16, 32, 64)), (128, 256))


class _NeedsFixedSize(Exception):
    """The message says why the graph holds for only one size."""


def with_open_dimensions(network: Network, shapes: Mapping[str, Shape]) -> tuple[Graph, list[str]]:
    """The graph with None for each dynamic length of its inputs, and notes on the lengths that stay fixed."""
    graph, notes = network.lower(shapes), []
    declared = {spec.name: spec.shape or (None,) * len(shapes[spec.name]) for spec in network.inputs}
    free = [(name, axis) for name, shape in declared.items() for axis, n in enumerate(shape) if n is None]
    batch, image = [each for each in free if each[1] == 0], [each for each in free if each[1] > 1]
    lowerings, axes = [graph], list[Axis]()
    for what, wanted, growths in (
        ("batch size", batch, _BATCH_GROWTHS),
        ("image size", image, _IMAGE_GROWTHS),
    ):
        try:
            others = _lowered_at(network, shapes, wanted, growths) if wanted else []
            graph = _merged([*lowerings, *others]) if others else graph
        except _NeedsFixedSize as cause:
            notes.append(f"The written model takes only the {what} of your input, since {cause}.")
        else:
            lowerings, axes = [*lowerings, *others], [*axes, *wanted]
    inputs = [
        replace(
            spec, shape=tuple(None if (spec.name, i) in axes else n for i, n in enumerate(shapes[spec.name]))
        )
        for spec in graph.inputs
    ]
    return replace(graph, inputs=inputs), notes


def _lowered_at(
    network: Network, shapes: Mapping[str, Shape], axes: Sequence[Axis], growths: Sequence[tuple[int, int]]
) -> list[Graph]:
    """The graphs for larger inputs. The network may refuse some of the sizes, but must accept the last."""
    graphs = {}
    for growth in growths:
        other = {
            name: tuple(n + growth[axis % 2] * ((name, axis) in axes) for axis, n in enumerate(shape))
            for name, shape in shapes.items()
        }
        with suppress(LayerlagError):
            graphs[growth] = network.lower(other)
    if growths[-1] not in graphs:
        raise _NeedsFixedSize("the original takes no larger one")
    return [*graphs.values()]


def _merged(graphs: Sequence[Graph]) -> Graph:
    values = [_values(graph, graph.inputs) for graph in graphs]
    if len({len(graph.nodes) for graph in graphs}) > 1:
        raise _NeedsFixedSize("its conversion to ONNX differs from size to size")
    nodes, constants = [], dict(graphs[0].constants)
    for alike in zip(*(graph.nodes for graph in graphs), strict=True):
        nodes.append(node := _merged_node(alike))
        for index, name in enumerate(node.proto.input):
            if name not in constants or constants[name].stored:
                continue
            arrays = [graph.constants[name].load() for graph in graphs]
            if all(np.array_equal(array, arrays[0]) for array in arrays):
                continue
            if (node.proto.op_type, index) != ("Reshape", 1) or len({len(array) for array in arrays}) > 1:
                raise _fixed_size_error(node)
            sources = [known[node.proto.input[0]].shape or () for known in values]
            constants[name] = Constant(_open_target(node, arrays, sources).copy)
    merged = replace(graphs[0], nodes=nodes, constants=constants)
    for graph, expected in zip(graphs, values, strict=True):
        found = _values(merged, graph.inputs)
        for node in nodes:
            if any(name and found.get(name, 0) != expected.get(name) for name in node.proto.output):
                raise _fixed_size_error(node)
    return merged


def _merged_node(alike: Sequence[Node]) -> Node:
    """Merges one node's forms at several sizes. A pooling node gets the largest of their paddings."""
    protos = [onnx.NodeProto.FromString(node.proto.SerializeToString()) for node in alike]
    if all(proto.op_type.endswith("Pool") and attribute(proto, "pads") for proto in protos):
        most = np.max([attribute(proto, "pads") for proto in protos], axis=0).tolist()
        for entry in (entry for proto in protos for entry in proto.attribute if entry.name == "pads"):
            entry.ints[:] = most
    if any(proto != protos[0] for proto in protos):
        raise _fixed_size_error(alike[0])
    return replace(alike[0], proto=protos[0])


def _open_target(node: Node, targets: Sequence[np.ndarray], sources: Sequence[Sequence]) -> np.ndarray:
    """A Reshape target for all sizes: 0 copies the input's length, and a single -1 takes what remains."""
    target = targets[0].copy()
    for axis, lengths in enumerate(zip(*targets, strict=True)):
        if len(set(lengths)) > 1:
            copies = all(tuple(s[axis : axis + 1]) == (n,) for s, n in zip(sources, lengths, strict=True))
            target[axis] = 0 if copies else -1
    if np.count_nonzero(target == -1) > 1:
        raise _fixed_size_error(node)
    return target


def _fixed_size_error(node: Node) -> _NeedsFixedSize:
    return _NeedsFixedSize(f"{node.layer} ({node.op}) can be converted for one size only")


def _values(graph: Graph, inputs: Sequence[InputSpec]) -> dict[str, InputSpec]:
    return infer_values(graph, Constants(graph.constants), inputs)
