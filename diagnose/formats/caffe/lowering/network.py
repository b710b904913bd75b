"""Matches a Caffe net with its weights by layer name, works out its inputs, and translates it into ONNX.

To lower a layer is to translate it into ONNX nodes. Caffe calls a tensor a blob, and a layer's inputs and
outputs its bottoms and tops.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from layerlag.diagnose.formats.caffe.lowering.rules import LOSSES, POST_PROCESSING, RULES
from layerlag.diagnose.formats.caffe.prototxt import Net, NetInput, NetLayer
from layerlag.diagnose.formats.lowering import builder
from layerlag.diagnose.formats.lowering.builder import CannotLower, GraphBuilder, Operand, Rule, output_of
from layerlag.diagnose.formats.lowering.layer import FLOAT32, Unsupported
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Model, Network
from layerlag.diagnose.model.values import InputSpec, Shape

_CHANNEL_KEEPING = ("BatchNorm", "Scale", "Bias", "Power", "MVN", "Split", "Dropout", "Pooling", "Interp")


def bind(net: Net, checkpoint: Checkpoint | None) -> Model:
    tensors = checkpoint.tensors if checkpoint else {}
    read = _blobs_read(net)
    inputs = [_input_spec(net, each, tensors) for each in net.inputs if each.name in read]
    network = Network(net.path, inputs, partial(_lower, net, checkpoint), seeded_weights=not checkpoint)
    layers = {source.name for source in net.layers}
    used = {name for name in tensors if name.rpartition("[")[0] in layers}
    notes = builder.notes_on_unused_tensors(net.path, checkpoint, used)
    notes += builder.notes_on_weights(checkpoint)
    return Model(checkpoint or Checkpoint(net.path, "caffe", {}), network, notes)


def _lower(net: Net, stored: Checkpoint | None, shapes: Mapping[str, Shape]) -> Graph:
    graph = GraphBuilder(net.path, stored, shapes)
    absent = (*net.labels, *(each.name for each in net.inputs))
    blobs: dict[str, Operand] = {
        name: CannotLower(f"{name}, which is not an input at inference") for name in absent
    }
    blobs.update(graph.inputs)
    unread: dict[str, None] = {}
    for source in net.layers:
        operands = [blobs[name] for name in _bottoms_read(source)]
        has_weights = source.blob(0) in stored.tensors if stored else bool(source.blob_roles)
        made = graph.add(source.name, source.type, operands, _rule_for(source), has_weights)
        for name in source.bottoms:
            unread.pop(name, None)
        # A loss layer may have no named output.
        for index, name in enumerate(source.tops or [f"{source.name} top"]):
            blobs[name], unread[name] = output_of(source.name, made, index), None
    return graph.finish([blobs[name] for name in unread])


def _rule_for(source: NetLayer) -> Rule | Unsupported:
    if source.type in POST_PROCESSING:
        return Unsupported("it is detection post-processing")
    if source.type not in RULES:
        return Unsupported(f"the layer type {source.type} is not supported")
    return lambda layer: RULES[source.type](layer, source)


def _bottoms_read(source: NetLayer) -> Sequence[str]:
    return source.bottoms[:1] if source.type in LOSSES else source.bottoms


def _blobs_read(net: Net) -> set[str]:
    """Return the names of the activations that are read by layers that can run.

    The user need not supply an input that only unsupported layers read.
    """
    unavailable = set(net.labels)
    read: set[str] = set()
    for source in net.layers:
        if source.type in RULES and unavailable.isdisjoint(_bottoms_read(source)):
            read.update(_bottoms_read(source))
            unavailable.difference_update(source.tops)
        else:
            unavailable.update(source.tops)
    return read


def _input_spec(net: Net, declared: NetInput, tensors: Mapping[str, Tensor]) -> InputSpec:
    """Describe an input. Caffe reshapes a net to fit its input, so the declared shape is only a default.

    Only the rank, and the number of channels that the first convolution expects, are fixed.
    """
    dims = list(declared.declared or ())
    first = _first_convolution(net, declared.name)
    weight = tensors.get(first.blob(0)) if first else None
    channels = dims[1] if first and len(dims) > 1 else None
    if first and weight and len(weight.shape) > 2:
        with suppress(ValueError):  # a malformed layer is reported later, when it is lowered
            channels = weight.shape[1] * first.options("convolution").integer("group", 1)
        dims = dims or [None] * len(weight.shape)
    if len(dims) < 2:
        return InputSpec(declared.name, FLOAT32, (None,) * len(dims) or None, _shape_if_known(dims))
    colour = 3 if len(dims) == 4 else None
    usual = _shape_if_known([dims[0], dims[1] or channels or colour, *dims[2:]])
    return InputSpec(declared.name, FLOAT32, (None, channels, *[None] * (len(dims) - 2)), usual)


def _shape_if_known(dims: Sequence[int | None]) -> Shape | None:
    """Return `dims` as a shape if every length is known, and otherwise None."""
    known = tuple(length for length in dims if length)
    return known if known and len(known) == len(dims) else None


def _first_convolution(net: Net, blob: str) -> NetLayer | None:
    """Find the first convolution that reads `blob`, directly or through layers that keep its channels."""
    alike = {blob}
    for source in net.layers:
        reads_it = not alike.isdisjoint(source.bottoms[:1])
        if reads_it and source.type == "Convolution":
            return source
        alike.difference_update(source.tops)
        alike.update(source.tops if reads_it and source.type in _CHANNEL_KEEPING else ())
    return None
