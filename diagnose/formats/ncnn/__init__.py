"""ncnn models: a .param file of layers, and a .bin of weights. Reading them doesn't need ncnn.

A stored tensor is named after its layer and its array, as in `conv1.weight`. ncnn calls an activation a blob,
and a layer's inputs and outputs its bottoms and tops. A layer's options are numbered, and `layer.get(N)`
reads option N.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from layerlag.diagnose.formats.extents import TensorSpan, tensors_from_spans
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.ncnn.layouts import LAYOUTS, ParamLayer, arrays, locate_arrays, read_param
from layerlag.diagnose.formats.reader import has_byte_order_mark
from layerlag.diagnose.formats.registry import find_bin
from layerlag.diagnose.formats.validation import damaged
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.network import Model, NativeGraph, NativeLayer, Network, onnx_equivalents
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError


def recognises(path: Path, head: bytes) -> bool:
    """The magic number 7767517 starts both the text and the binary form of a .param."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*7767517(\s|$)|\xdd\x85\x76\x00", head))


_ONNX_OPS = onnx_equivalents(
    {
        "Conv": " ".join(name for name in LAYOUTS if name.startswith("Convolution")),
        "ConvTranspose": " ".join(name for name in LAYOUTS if name.startswith("Deconvolution")),
        "MatMul": "InnerProduct Gemm MatMul",
        "Attention": "SDPA",
        "RNN": "RNN GRU LSTM MultiHeadAttention",
        "BatchNormalization": "BatchNorm",
        "Reshape": "MemoryData Split Noop Reshape Flatten Squeeze ExpandDims",
        "Concat": "Concat Permute Tile Padding Cast Packing",
        "Gather": "Embed Crop Slice",
        "Mul": "Scale PReLU",
        "LpNormalization": "Normalize MVN InstanceNorm GroupNorm LayerNorm RMSNorm",
        "Log": "Log",
        "Less": "Threshold",
    }
)
# For these layer types, option 0 selects the operation, which is listed as the most similar ONNX operator. A
# trailing ' means that the operands are swapped.
_BY_OPTION = {
    "BinaryOp": dict(enumerate(["Add", "Add", "Mul", "Div", "Max", "Min", "Pow", "Add", "Div'", "Pow'"])),
    "UnaryOp": {
        0: "Abs",
        1: "Neg",
        4: "Mul",
        5: "Sqrt",
        6: "Reciprocal",
        8: "Log",
        15: "Reciprocal",
        17: "Log",
    },
    "Eltwise": {0: "Mul", 1: "Add", 2: "Max"},
}


def read_pair(path: Path, named: Path | None) -> Model:
    layers = read_param(path)
    names, blobs = Names(), _blobs(layers)
    for blob in blobs:  # a tensor must not get the name of an activation
        names.fresh(blob)
    taken = [{names.fresh(f"{layer.name}.{a.name}"): a for a in arrays(layer)} for layer in layers]
    wanted = {name: array for own in taken for name, array in own.items()}
    files = find_bin(path, named, bool(wanted))
    try:
        places = locate_arrays(path, files[0], wanted) if files else {}
    except LayerlagError:
        # A custom layer is taken to store nothing. If so, the other layers fill the .bin exactly.
        if not (custom := next((layer for layer in layers if layer.type not in LAYOUTS), None)):
            raise
        raise LayerlagError(
            f"{path}: {custom.name} has the layer type {custom.type[:80]}, which is not one of ncnn's own, "
            f"and the other layers don't match {files[0].name}, so the place of the weights is unknown. "
            "Export the model without custom layers, or count your own program with "
            "`layerlag run -- COMMAND`."
        ) from None
    spans = [span for own in places.values() for span in own]
    tensors = tensors_from_spans(files[0], spans)[0] if files else {}
    operations = [
        _operation(layer, place, [places[name] for name in own])
        for place, (layer, own) in enumerate(zip(layers, taken, strict=True))
        if layer.type != "Input"
    ]
    read = {blob for layer in layers for blob in layer.bottoms}
    native_graph = NativeGraph(operations, {blob: blob for blob in blobs if blob not in read}, 1)
    network = Network.engine_only(path, _input_specs(layers), "ncnn", native_graph)
    note = f"{path.name} starts with a byte-order mark, which was skipped. ncnn itself refuses such a file."
    return Model(Checkpoint(path, "ncnn", tensors, files), network, [note] * has_byte_order_mark(path))


def _blobs(layers: Sequence[ParamLayer]) -> dict[str, None]:
    """The names of all activations (ncnn's blobs), in order. Raises if one is read before it is written."""
    blobs: dict[str, None] = {}
    for layer in layers:
        if unmade := [blob for blob in layer.bottoms if blob not in blobs]:
            raise damaged(layer.path, f"{layer.name} reads {unmade[0]}, which no layer before it writes")
        blobs.update(dict.fromkeys(layer.tops))
    return blobs


def _operation(layer: ParamLayer, place: int, own: Sequence[Sequence[TensorSpan]]) -> NativeLayer:
    # `own` has the byte spans of each of the layer's arrays. An array that is stored as a lookup table and
    # indices has two spans. The indices take the array's place among the inputs, and the table goes last.
    reads = [*layer.bottoms, *(spans[-1].name for spans in own), *(c[0].name for c in own if len(c) > 1)]
    onnx_op = _ONNX_OPS.get(layer.type, "")
    if layer.type in _BY_OPTION:
        onnx_op = _BY_OPTION[layer.type].get(layer.get(0), "")
    if layer.type == "BinaryOp" and len(reads) == 1:  # the second operand is a scalar in the options
        reads.append("")
    if onnx_op.endswith("'"):
        reads.reverse()
    elif layer.type == "BatchNorm" and len(reads) == 5:
        reads = [reads[at] for at in (0, 1, 4, 2, 3)]
    elif layer.type == "Gemm" and layer.get(4) == 1 and layer.bottoms:  # the stored matrix is the left factor
        reads.insert(0, reads.pop(min(len(layer.bottoms), len(reads) - 1)))
    return NativeLayer(
        layer.name,
        layer.type,
        onnx_op.rstrip("'"),
        tuple(reads),
        layer.tops,
        place,
        epsilon=layer.real(1),
        fixed_size=math.prod(_reshaped_to(layer) or [0]),
    )


def _reshaped_to(layer: ParamLayer) -> tuple[int, ...]:
    """A Reshape's output shape, or () if it is another layer or its shape depends on its input."""
    if layer.type != "Reshape" or 6 in layer.options:  # option 6 is a formula for the shape
        return ()
    lengths = [length for key in (2, 11, 1, 0) if (length := layer.get(key, _OMITTED)) != _OMITTED]
    return tuple(lengths) if all(length > 0 for length in lengths) else ()


_OMITTED = -233  # ncnn's value for an axis that a shape lacks


# The option in which the ncnnoptimize tool records a layer's output shape. Its value is a list: the number of
# items, the rank, and then the lengths, innermost first.
_SHAPE_HINT_OPTION = -23330
_ACCEPT_ANY_SHAPE = "Split Noop BinaryOp UnaryOp Scale BatchNorm Bias ReLU Clip Power Padding Interp Dropout"
_RECURRENT_TYPES = ("RNN", "GRU", "LSTM")


def _input_specs(layers: Sequence[ParamLayer]) -> list[InputSpec]:
    readers = {blob: layer for layer in reversed(layers) for blob in layer.bottoms}
    return [_spec(layer, blob, readers) for layer in layers if layer.type == "Input" for blob in layer.tops]


def _spec(layer: ParamLayer, blob: str, readers: Mapping[str, ParamLayer]) -> InputSpec:
    """An input's type and shape, with a batch axis of 1 added, since ncnn has none.

    A size in the .param is only a default, because ncnn runs whatever size it is given.
    """
    usual = tuple(length for key in (2, 11, 1, 0) if (length := layer.get(key)) > 0) or _shape_hint(layer)
    reader, exact = _first_shape_dependent_layer(blob, readers)
    shape = _required_shape(reader) if reader else None
    if shape and not exact:
        shape = (None,) * len(shape)
    if shape and usual and len(shape) == 3 and shape[0] and not _shapes_agree(shape, usual):
        # The declared shape disagrees with the first layer's weights, so trust the weights. Try the declared
        # lengths in reverse first, since early converters wrote them in that order.
        if _shapes_agree(shape, usual[::-1]):
            usual = usual[::-1]
        elif len(usual) == 3 or (len(usual) == 2 and shape[0] > 1):
            usual = (shape[0], *usual[-2:])
    if usual and not (shape and _shapes_agree(shape, usual)):
        shape = (usual[0] if len(usual) > 2 else None, *[None] * (len(usual) - 1))
    if not usual and reader and reader.type == "InnerProduct" and exact:
        usual = tuple(length for array in arrays(reader)[:1] for length in array.shape[1:])
    if not usual and reader and exact:
        usual = _reshaped_to(reader)
    dtype = np.dtype(np.int32 if reader and reader.type == "Embed" else np.float32)
    return InputSpec(blob, dtype, (1, *shape) if shape else None, (1, *usual) if usual else None)


def _shapes_agree(shape: Sequence[int | None], usual: Sequence[int]) -> bool:
    return len(shape) == len(usual) and all(a in (None, b) for a, b in zip(shape, usual, strict=True))


def _shape_hint(layer: ParamLayer) -> tuple[int, ...]:
    numbers = [
        int(text) for text in re.findall(r"\d{1,9}", layer.options.get(_SHAPE_HINT_OPTION, ""), re.ASCII)
    ]
    lengths = numbers[2:]
    # Newer files list a depth even if the rank is under 4.
    if len(lengths) == 4 and numbers[1] < 4:
        del lengths[2]
    return tuple(reversed(lengths[: numbers[1]])) if lengths and all(lengths[: numbers[1]]) else ()


def _first_shape_dependent_layer(
    blob: str, readers: Mapping[str, ParamLayer]
) -> tuple[ParamLayer | None, bool]:
    """Find the first layer after `blob` that needs a certain shape.

    The layer is None if there is none, or if the value is not its first input. The second result is False if
    a Padding layer lies between them, since that may change any length.
    """
    exact = True
    for _ in range(len(readers)):
        layer = readers.get(blob)
        if not layer or layer.type not in _ACCEPT_ANY_SHAPE.split() or not layer.tops:
            return (layer if layer and layer.bottoms[0] == blob else None), exact
        blob, exact = layer.tops[0], exact and layer.type != "Padding"
    return None, exact


def _required_shape(layer: ParamLayer) -> tuple[int | None, ...] | None:
    weight = next((array.shape for array in arrays(layer)), ())
    if layer.type == "Embed":
        return (None,)
    if layer.type in _RECURRENT_TYPES:
        return None, weight[1] if len(weight) == 2 else None
    if layer.type == "MultiHeadAttention":
        return None, layer.get(2) // max(layer.get(0), 1) or None
    if not re.match("Convolution|Deconvolution|Pooling", layer.type):
        return None
    groups = layer.get(7, 1) if "DepthWise" in layer.type else 1
    channels = weight[1] * groups if len(weight) > 2 and groups > 0 else None
    return channels, *[None] * {"1D": 1, "3D": 3}.get(layer.type[-2:], 2)
