"""Declares that both operands of a residual Add have the same lengths: batch size, height and width.

onnxruntime fuses an Add into a convolution only if it knows that both operands have the same shape. It loses
track of variable lengths at a dilated convolution, but it accepts lengths that the file declares by name.
"""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, Node, attribute, standard_op

_KEEPS_LENGTHS = operators.ACTIVATIONS | {"BatchNormalization"}


def declarations(graph: Graph, nodes: Sequence[Node]) -> Iterator[onnx.ValueInfoProto]:
    """Names the batch size, height and width of the operands that come from dilated 2-D convolutions."""
    origins: dict[str, str] = {}  # for each value, the earliest one that has its batch size, height and width
    dilated: dict[str, int] = {}  # the element type of each origin that leads to a dilated convolution
    operands: dict[str, str] = {}
    for node in (node.proto for node in nodes):
        op, sources = standard_op(node), [origins.get(name, name) for name in node.input]
        if op == "Conv" and node.input[1] in graph.constants and _keeps_size(node):
            origins[node.output[0]] = sources[0]
            if sources[0] not in dilated and max(attribute(node, "dilations", [1])) > 1:
                dilated[sources[0]] = helper.np_dtype_to_tensor_dtype(
                    graph.constants[node.input[1]].load().dtype
                )
        elif op in _KEEPS_LENGTHS or (op == "Add" and sources[0] == sources[1]):
            origins[node.output[0]] = sources[0]
            operands |= dict.fromkeys(node.input, sources[0]) if op == "Add" else {}
    numbers = {origin: number for number, origin in enumerate(dilated)}
    declared = {*graph.outputs, *graph.constants, *(spec.name for spec in graph.inputs)}
    for name, origin in operands.items():
        if origin in dilated and name not in declared:
            batch, height, width = (f"layerlag_{axis}_{numbers[origin]}" for axis in "nhw")
            yield helper.make_tensor_value_info(name, dilated[origin], [batch, None, height, width])


def _keeps_size(conv: onnx.NodeProto) -> bool:
    kernel, pads = attribute(conv, "kernel_shape", ()), attribute(conv, "pads", [0] * 4)
    if len(kernel) != 2 or max(attribute(conv, "strides", [1])) > 1:
        return False
    spans = [(taps - 1) * gap for taps, gap in zip(kernel, attribute(conv, "dilations", [1, 1]), strict=True)]
    return attribute(conv, "auto_pad", "NOTSET") == "NOTSET" and spans == [sum(pads[::2]), sum(pads[1::2])]
