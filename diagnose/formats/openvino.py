"""OpenVINO IR models: an .xml file of layers, and a .bin of weights. Reading them doesn't need OpenVINO.

The stored tensors are the Const layers, each of which gives the offset of its values in the .bin.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import validation
from layerlag.diagnose.formats.extents import TensorSpan, tensors_from_spans
from layerlag.diagnose.formats.lookups import with_native_lookups
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.reader import read_text
from layerlag.diagnose.formats.registry import find_bin
from layerlag.diagnose.formats.validation import ascii_of, check_limit, damaged, unknown_type
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model, NativeGraph, NativeLayer, Network, onnx_equivalents
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError


def recognises(path: Path, head: bytes) -> bool:
    start = r"\s*(<\?xml[^>]*>\s*)?(<!--((?!-->).)*-->\s*)*<net[\s>]"
    return bool(re.match(start, ascii_of(head), re.DOTALL))


_OLDEST_VERSION = 10


@dataclass(eq=False)
class IrLayer:
    name: str
    type: str
    data: Mapping[str, str]
    ports: Sequence[ElementTree.Element]  # one for each output
    body: Sequence["IrLayer"]  # the layers inside a loop or a branch
    # For each input, the layer that feeds it and the index of that layer's output.
    sources: list[tuple["IrLayer", int]] = field(default_factory=list)


def _read_layers(path: Path) -> list[IrLayer]:
    text = read_text(path)
    if "<!ENTITY" in text:
        raise damaged(path, "it defines XML entities, which no IR does")
    try:
        net = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        cut_off = not text.rstrip().endswith("</net>")
        raise damaged(path, f"its XML is {'truncated' if cut_off else f'invalid ({error})'}") from None
    if (version := _parse_integer(path, net.get("version", ""), "its version")) < _OLDEST_VERSION:
        raise LayerlagError(
            f"{path} is IR version {version}, which OpenVINO itself no longer reads. "
            "Convert the original model again."
        )
    if not (layers := _read_graph(path, net, Names(), 0)):
        raise damaged(path, "it has no layers")
    return layers


def _parse_integer(path: Path, text: str, what: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise damaged(path, f"{what} is {text[:40]!r}, and not a whole number") from None


def _every_layer(layers: Sequence[IrLayer]) -> Iterator[IrLayer]:
    for layer in layers:
        yield layer
        yield from _every_layer(layer.body)


def _read_graph(path: Path, graph: ElementTree.Element, names: Names, depth: int) -> list[IrLayer]:
    check_limit(path, "nested bodies", depth, validation.MAX_NESTING)
    elements = graph.findall("layers/layer")
    check_limit(path, "layers", len(elements), validation.MAX_NODES)
    layers = [_read_layer(path, element, names, depth) for element in elements]
    makers = {
        (element.get("id"), port.get("id")): (layer, place)
        for element, layer in zip(elements, layers, strict=True)
        for place, port in enumerate(layer.ports)
    }
    edges = {
        (edge.get("to-layer"), edge.get("to-port")): (edge.get("from-layer"), edge.get("from-port"))
        for edge in graph.findall("edges/edge")
    }
    for element, layer in zip(elements, layers, strict=True):
        for port in element.findall("input/port"):
            if not (source := makers.get(edges.get((element.get("id"), port.get("id")), ("", "")))):
                raise damaged(path, f"nothing feeds an input of {layer.name}")
            layer.sources.append(source)
    return _in_running_order(path, layers)


def _read_layer(path: Path, element: ElementTree.Element, names: Names, depth: int) -> IrLayer:
    kind, data = element.get("type", ""), element.find("data")
    name = names.fresh(element.get("name") or kind)
    bodies = (child for child in element if child.tag.endswith("body"))
    body = [layer for graph in bodies for layer in _read_graph(path, graph, names, depth + 1)]
    return IrLayer(name, kind, {} if data is None else data.attrib, element.findall("output/port"), body)


def _in_running_order(path: Path, layers: list[IrLayer]) -> list[IrLayer]:
    """The layers in the file's order if each comes after its inputs, and else sorted topologically."""
    places = {layer: place for place, layer in enumerate(layers)}
    needs = {layer: [source for source, _ in layer.sources] for layer in layers}
    if all(places[source] < places[layer] for layer in layers for source in needs[layer]):
        return layers
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise damaged(path, "its layers form a cycle") from None


_DTYPES = {
    "f64": "<f8", "f32": "<f4", "f16": "<f2", "bf16": ml_dtypes.bfloat16, "boolean": "?",
    "i64": "<i8", "i32": "<i4", "i16": "<i2", "i8": "i1", "u64": "<u8", "u32": "<u4", "u16": "<u2",
    "u8": "u1", "f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e8m0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip
_TYPES_READ_AS_BYTES = r"[iu][1-6]|nf4|f4e2m1|bin|string|dynamic|undefined"


def read_pair(path: Path, named: Path | None) -> Model:
    layers = _read_layers(path)
    every = list(_every_layer(layers))
    uses = _constant_roles(every)
    spans = [_span(path, layer, uses.get(layer, "weight")) for layer in every if layer.type == "Const"]
    files = find_bin(path, named, bool(spans))
    tensors, holders = tensors_from_spans(files[0], spans) if files else ({}, {})
    inputs = {layer.name: _input(path, layer) for layer in layers if layer.type == "Parameter"}
    values = {**holders, **{name: spec.name for name, spec in inputs.items()}}
    results = [source for layer in layers if layer.type == "Result" for source in layer.sources[:1]]
    outputs = {_port_name(*source): _value_name(*source, values) for source in results}
    native_graph = NativeGraph(_operations(layers, values), outputs, 1)
    network = Network.engine_only(path, list(inputs.values()), "openvino", native_graph)
    return with_native_lookups(Model(Checkpoint(path, "openvino", tensors, files), network))


def _span(path: Path, layer: IrLayer, role: Role) -> TensorSpan:
    offset = _parse_integer(path, layer.data.get("offset", ""), f"the offset of {layer.name}")
    size = _parse_integer(path, layer.data.get("size", ""), f"the size of {layer.name}")
    shape = [_parse_integer(path, text, f"a length of {layer.name}") for text in _lengths(layer)]
    return TensorSpan(layer.name, _dtype(path, layer), shape, offset, size, role)


def _dtype(path: Path, layer: IrLayer) -> np.dtype | None:
    code = layer.data.get("element_type", "").lower()
    if code not in _DTYPES and not re.fullmatch(_TYPES_READ_AS_BYTES, code):
        raise unknown_type(path, layer.name, f"element type {code[:40]!r}")
    return np.dtype(_DTYPES[code]) if code in _DTYPES else None


def _lengths(layer: IrLayer) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", layer.data.get("shape", ""))


def _input(path: Path, layer: IrLayer) -> InputSpec:
    lengths = _lengths(layer)
    shape = tuple(_parse_integer(path, text, "a length") if text.isdecimal() else None for text in lengths)
    dtype = np.dtype(_dtype(path, layer) or object)
    return InputSpec(_port_name(layer, 0), dtype, None if lengths == ["..."] else shape)


def _port_name(layer: IrLayer, place: int) -> str:
    """A name by which OpenVINO knows the layer's output number `place`.

    An output may have several names. An all-digit name was generated by an exporter, so it is chosen last.
    """
    text = layer.ports[place].get("names", "") if layer.ports else ""
    names = [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name]
    return min(names, key=lambda name: (name.isdecimal(), name != layer.name), default=layer.name)


def _value_name(layer: IrLayer, place: int, values: Mapping[str, str]) -> str:
    return values.get(layer.name, f"{layer.name}\0{place}")


def _operations(layers: Sequence[IrLayer], values: Mapping[str, str]) -> tuple[NativeLayer, ...]:
    return tuple(
        NativeLayer(
            layer.name,
            layer.type,
            _ONNX_OPS.get(layer.type, ""),
            tuple(_value_name(*source, values) for source in layer.sources),
            tuple(_value_name(layer, place, values) for place in range(len(layer.ports))),
            body=_operations(layer.body, values),
            epsilon=_epsilon(layer),
        )
        for layer in layers
        if layer.type not in ("Const", "Parameter", "Result")
    )


def _epsilon(layer: IrLayer) -> float:
    try:
        return float(layer.data.get("epsilon", 0))
    except ValueError:
        return 0.0


_ONNX_OPS = onnx_equivalents(
    {
        "Conv": "Convolution GroupConvolution BinaryConvolution",
        "ConvTranspose": "ConvolutionBackpropData GroupConvolutionBackpropData",
        "MatMul": "MatMul",
        "Attention": "ScaledDotProductAttention",
        "RNN": "LSTMSequence GRUSequence RNNSequence LSTMCell GRUCell RNNCell TensorIterator",
        "BatchNormalization": "BatchNormInference",
        "Cast": "Convert ConvertLike",
        "Reshape": "Reshape Squeeze Unsqueeze Identity",
        "Shape": "ShapeOf",
        "Concat": "Concat Transpose Tile Broadcast Pad",
        "Gather": "Gather GatherND GatherElements Slice StridedSlice",
        "Where": "Select",
        "Add": "Add Subtract",
        "Mul": "Multiply PReLU PRelu",
        "Div": "Divide Mod FloorMod",
        "LpNormalization": "NormalizeL2 MVN GRN GroupNormalization",
        "Sqrt": "Sqrt",
        "Log": "Log",
        "Pow": "Power",
        "Max": "Maximum",
        "Min": "Minimum",
        "Less": "Less LessEqual Greater GreaterEqual Equal NotEqual Sign",
        "QuantizeLinear": "FakeQuantize FakeConvert",
    }
)
_FLOATS = ("f64", "f32", "f16", "bf16")
# For each layer type, the role of its constant inputs and the index of the first input with that role. A
# "scale" is a quantisation parameter, a "statistic" is a BatchNorm's mean or variance, and "filters" are a
# convolution's weights.
_ROLES: dict[str, tuple[Role | None, int]] = {
    "FakeQuantize": ("scale", 1),
    "FakeConvert": ("scale", 1),
    "BatchNormInference": ("statistic", 3),
    "Convolution": ("filters", 1),
}


def _constant_roles(layers: Sequence[IrLayer]) -> dict[IrLayer, Role]:
    """The roles of constants that are not plain weights. `layers` must be in topological order."""
    found: dict[IrLayer, Role] = {}
    # Maps each constant to itself, and each layer that only casts or reshapes a constant to that constant.
    origins = {layer: layer for layer in layers if layer.type == "Const"}
    quantised = {layer for layer in origins if layer.data.get("element_type", "").lower() not in _FLOATS}
    for layer in (layer for layer in layers if layer.sources):
        sources = [source for source, _ in layer.sources]
        moves = _ONNX_OPS.get(layer.type) in ("Cast", "Reshape")
        if moves and sources[0] in origins:
            origins[layer] = origins[sources[0]]
        if (moves or layer.type == "Subtract") and sources[0] in quantised:
            quantised.add(layer)
        role, start = _ROLES.get(layer.type, (None, 0))
        if layer.type in ("Subtract", "Multiply") and quantised.intersection(sources):
            role = "scale"
        for source in sources[start:]:
            if role and source in origins and source not in quantised:
                found[origins[source]] = "scale" if found.get(origins[source]) == "scale" else role
    return found
