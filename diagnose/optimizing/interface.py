"""Builds the interface of a model that `optimize` writes: its declared inputs and outputs, and its metadata.

An interface is held as an ONNX model with no nodes. An open axis is one whose length is not fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.plan import infer_values
from layerlag.diagnose.experiments.check_inputs import Axis, open_axes
from layerlag.diagnose.inputs.media import KINDS
from layerlag.diagnose.model.graph import Graph, to_onnx
from layerlag.diagnose.model.values import Feeds, InputSpec

_IMAGE_AXES = {
    "pixel_values": ("batch", "channels", "height", "width"),
    "pixel_mask": ("batch", "height", "width"),
}
# The names that Hugging Face's exporter, optimum, gives to axis 1 of these inputs.
_SEQUENCES = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), "sequence_length"),
    "input_values": "sequence_length",
    "decoder_input_ids": "decoder_sequence_length",
}
# Shape inference runs with these unusual lengths, so an output axis of length 1009 is known to be the batch.
_MARKERS = {"batch": 1009, "batch_size": 1009, "image_batch_size": 1013}
_MARKERS |= {"sequence_length": 23, "decoder_sequence_length": 29}  # short enough for any position embedding
_AUDIO_MARKERS = {"sequence_length": 16001}  # long enough for a speech model's strided convolutions


def bare_interface(graph: Graph) -> onnx.ModelProto:
    """An ONNX model with the graph's inputs and outputs, and no nodes."""
    return to_onnx(replace(graph, nodes=[], constants={}, opsets={}, functions=()))


def interface_for(graph: Graph, feeds: Feeds) -> onnx.ModelProto:
    """An interface with a name for each open axis of the inputs, and the outputs' inferred types."""
    interface = bare_interface(graph)
    interface.producer_name, interface.graph.name = "layerlag", "model"
    shared = _shared_axis_names(graph, feeds)
    for value in interface.graph.input:
        lengths = value.type.tensor_type.shape.dim
        usual = _IMAGE_AXES.get("pixel_values" if len(graph.inputs) == 1 else value.name, ())
        for axis, length in enumerate(lengths):
            if not length.dim_value:
                own = usual[axis] if len(usual) == len(lengths) else f"{value.name}_{axis}"
                length.dim_param = shared.get((value.name, axis), own)
    constants = Constants(graph.constants)
    fixed = infer_values(graph, constants, graph.inputs)
    markers = _MARKERS | (_AUDIO_MARKERS if "input_values" in feeds else {})
    lengths_of = {axis: markers[name] for axis, name in shared.items()}
    marked = infer_values(graph, constants, [_with_lengths(spec, lengths_of) for spec in graph.inputs])
    names = {markers[name]: name for name in shared.values()}
    for output in interface.graph.output:
        if (spec := fixed.get(output.name)) and spec.shape is not None:
            shown = marked.get(output.name, spec).shape or spec.shape
            shape = [n or names.get(m or 0, n) for n, m in zip(spec.shape, shown, strict=True)]
            output.type.CopyFrom(
                helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), shape)
            )
    return interface


def _shared_axis_names(graph: Graph, feeds: Feeds) -> dict[Axis, str]:
    """Names for the axes that always have equal lengths: the batch, and those of tokens and their masks."""
    batch, groups = open_axes(graph.inputs, feeds)
    if not feeds.keys() <= {*KINDS, *_SEQUENCES, *_IMAGE_AXES}:
        return dict.fromkeys(batch, "batch")
    names = dict.fromkeys(batch, "batch_size")
    if {"input_ids", "pixel_values"} <= feeds.keys():  # CLIP compares any number of texts and images
        names |= {axis: "image_batch_size" for axis in batch if axis[0] == "pixel_values"}
    for axes in groups:
        taken = set(names.values())
        usual = {(name, axis): _SEQUENCES[name] for name, axis in axes if axis == 1 and name in _SEQUENCES}
        names |= {axis: name for axis, name in usual.items() if name not in taken}
    return names


def with_engine(interface: onnx.ModelProto, engine: str) -> onnx.ModelProto:
    """A copy of the interface, whose metadata names the engine that the model was tuned for."""
    named = onnx.ModelProto.FromString(interface.SerializeToString())
    entries = {entry.key: entry.value for entry in interface.metadata_props}
    helper.set_model_props(named, {**entries, "layerlag.engine": engine})
    return named


def with_output_types(
    interface: onnx.ModelProto, values: Sequence[Any], forget_lengths: bool
) -> onnx.ModelProto:
    """A copy in which each output with no shape has its value's type and rank, as onnx's checker requires.

    With `forget_lengths`, the outputs that have a shape are replaced too, so that all their axes are open.
    """
    typed = onnx.ModelProto.FromString(interface.SerializeToString())
    for output, value in zip(typed.graph.output, values, strict=False):
        if isinstance(value, np.ndarray) and (
            forget_lengths or not output.type.tensor_type.HasField("shape")
        ):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(element, [None] * value.ndim))
    return typed


def _with_lengths(spec: InputSpec, lengths: Mapping[Axis, int]) -> InputSpec:
    return replace(spec, shape=tuple(lengths.get((spec.name, i), n) for i, n in enumerate(spec.shape or ())))
