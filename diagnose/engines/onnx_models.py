"""ONNX code that several engines (the runtimes that layerlag runs models in) share.

It exports a whole graph, maps the kernels in an engine's profile back to layers, makes a model of one layer,
and reads Conv's attributes. A Job is a model to load with its inputs, and a LayerCase is one node with the
values that it reads.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper

from layerlag.diagnose.engines.protocol import CannotRun, EngineNode, Job, LayerCase, Profile
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, standard_op, to_onnx
from layerlag.kernels.conv.operands import Convolution

_NUMBERED = re.compile(r"layerlag(\d+)")


def numbered(graph: Graph) -> Graph:
    """A copy whose nodes are named layerlag0, layerlag1 and so on, since profilers need unique names."""
    nodes = []
    for index, node in enumerate(graph.nodes):
        proto = copy.deepcopy(node.proto)
        proto.name = f"layerlag{index}"
        nodes.append(replace(node, proto=proto))
    return replace(graph, nodes=nodes)


class Export:
    """A job's graph as one ONNX model for another engine, with the job's input shapes and inferred types."""

    def __init__(self, job: Job) -> None:
        graph = job.graph()
        inputs = [
            replace(spec, shape=job.feeds[spec.name].shape) if spec.name in job.feeds else spec
            for spec in graph.inputs
        ]
        self.graph = numbered(replace(graph, inputs=inputs))
        try:
            self.model = onnx.shape_inference.infer_shapes(to_onnx(self.graph), data_prop=True)
        except (EncodeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise CannotRun(f"it can't be written as one ONNX file ({error})") from None
        self._producers = {name: at for at, node in enumerate(graph.nodes) for name in node.proto.output}

    def restore_layer_names(self, message: str) -> str:
        return _NUMBERED.sub(lambda name: self.graph.nodes[int(name[1])].layer, message)

    def profile(self, timed: Iterable[tuple[Sequence[str], str, float]]) -> Profile:
        """Credits each kernel's time to a layer.

        `timed` has each kernel's names, type and seconds. A fused kernel has the names of all its nodes, and
        is credited to the convolution or matrix product among them, or else to the first.
        """
        seconds: defaultdict[str, float] = defaultdict(float)
        fused, kernels, owner = {}, [], None
        # Go backwards, so that a kernel with no node (a reorder, say) is charged to the layer run after it.
        for names, op_type, time in reversed([*timed]):
            indices = {at for name in names for at in self._node_indices(name)}
            parts = [self.graph.nodes[at] for at in sorted(indices)]
            products = [node for node in parts if standard_op(node.proto) in operators.PRODUCTS]
            owner = next((node.layer for node in (*products, *parts)), owner)
            kernels.append(EngineNode(names[0], op_type, time, owner))
            if owner is not None:
                seconds[owner] += time
                fused.update({node.layer: owner for node in parts})
        return Profile(dict(seconds), {k: v for k, v in fused.items() if k not in seconds}, kernels[::-1])

    def _node_indices(self, name: str) -> list[int]:
        """The index of the node whose name or output name a kernel has, as a list. It is empty if none."""
        return (
            [self._producers[name]] if name in self._producers else [*map(int, _NUMBERED.findall(name)[:1])]
        )


def explicit_pads(
    options: Mapping[str, Any],
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The padding before each spatial axis, then after each, for a Conv node with these attributes."""
    rule = options.get("auto_pad", b"NOTSET")
    if not rule.startswith(b"SAME"):
        return options.get("pads", [0] * 2 * len(size))
    totals = [
        max((extent - 1) // step * step + (taps - 1) * gap + 1 - extent, 0)
        for extent, taps, step, gap in zip(size, kernel, stride, dilation, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if rule == b"SAME_UPPER" else larger + smaller


def case_model(case: LayerCase) -> onnx.ModelProto:
    """The layer as a model of its own, with its constants as initializers."""
    return make_model(
        [case.node],
        [describe_value(name, value, with_shape=True) for name, value in case.feeds.items()],
        [numpy_helper.from_array(value, name) for name, value in case.constants.items()],
        case.opsets,
        case.functions,
    )


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    initializers: Sequence[onnx.TensorProto],
    opsets: Mapping[str, int],
    functions: Sequence[onnx.FunctionProto] = (),
) -> onnx.ModelProto:
    """A model whose outputs are those of its last node."""
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(
        helper.make_graph(nodes, "layer", inputs, outputs, initializers),
        opset_imports=imports,
        ir_version=max(8, helper.find_min_ir_version_for(imports, ignore_unknown=True)),
        functions=functions,
    )


def describe_value(name: str, value: Any, with_shape: bool = False) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray):
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, element, value.shape if with_shape else None)
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, element, None)
    raise CannotRun("it reads a value that is neither a tensor nor a sequence")


def as_convolution(case: LayerCase) -> Convolution:
    """Converts a Conv for layerlag's kernels, or raises CannotRun. A 1-D Conv becomes 2-D, of height 1."""
    input, weight = case.operand(0), case.operand(1)
    if standard_op(case.node) != "Conv" or input is None or weight is None:
        raise CannotRun(f"it runs only Conv, not {case.node.op_type}")
    rank = input.ndim - 2
    if rank not in (1, 2):
        raise CannotRun(f"it has no convolution of {rank} dimensions")
    if input.dtype != np.float32 or not input.size:
        raise CannotRun(f"it runs only on float32 values, not {input.dtype} {input.shape}")

    options = {option.name: onnx.helper.get_attribute_value(option) for option in case.node.attribute}
    stride, dilation = options.get("strides", [1] * rank), options.get("dilations", [1] * rank)
    pads = explicit_pads(options, input.shape[2:], weight.shape[2:], stride, dilation)
    if rank == 1:
        input, weight = input[:, :, None], weight[:, :, None]
        stride, dilation, pads = [1, *stride], [1, *dilation], [0, pads[0], 0, pads[1]]
    bias, groups = case.operand(2), options.get("group", 1)
    return Convolution.of(input, weight, bias, stride=stride, pads=pads, dilation=dilation, groups=groups)
