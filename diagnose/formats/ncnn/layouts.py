"""Parses ncnn's .param file, which lists one layer on each line, and finds each layer's weights in the .bin.

The .bin has no index: it holds the layers' arrays one after another, and LAYOUTS gives the arrays of each
layer type in order. `layer.get(N)` reads option N of a layer. ncnn's operator documentation lists what the
numbers mean.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats.extents import TensorSpan
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.reader import Reader, read_text
from layerlag.diagnose.formats.validation import MAX_NODES, check_limit, checked_shape, damaged
from layerlag.diagnose.model.checkpoint import Role
from layerlag.kernels.errors import LayerlagError

_BINARY = b"\xdd\x85\x76\x00"
_OPTION = re.compile(r'(-?\d{1,9})=("[^"]*"|\S*)', re.ASCII)
_COUNT = r"\d{1,9}"


@dataclass(frozen=True)
class ParamLayer:
    """A layer. It reads the activations `bottoms` and writes `tops`, and its options are numbered."""

    path: Path
    type: str
    name: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    options: Mapping[int, str]

    def get(self, key: int, default: int = 0) -> int:
        if key not in self.options:
            return default
        if not re.fullmatch(r"[-+]?\d{1,10}", text := self.options[key], re.ASCII):
            raise damaged(self.path, f"option {key} of {self.name} is {text[:40]!r}, and not a whole number")
        return int(text)

    def real(self, key: int) -> float:
        try:
            return float(self.options.get(key, 0))
        except ValueError:
            return 0.0


def read_param(path: Path) -> list[ParamLayer]:
    with Reader(path) as reader:
        if reader.at(0, len(_BINARY)) == _BINARY:
            raise LayerlagError(
                f"{path} is ncnn's binary form of a .param, which has no names and which layerlag does not "
                "read. Give the text file that ncnn2mem made it from."
            )
    text = read_text(path)
    if not (header := re.match(rf"\s*7767517\s+({_COUNT})\s+{_COUNT}\s", text, re.ASCII)):
        raise damaged(path, "it is truncated, or lacks the counts of its layers and blobs")
    lines, count = [line for line in text[header.end() :].split("\n") if line.strip()], int(header[1])
    check_limit(path, "layers", count, MAX_NODES)
    if not 0 < count <= len(lines):
        raise damaged(path, f"it is truncated, with {len(lines):,} of its {count:,} layers")
    names = Names()
    return [_layer(path, line, names) for line in lines[:count]]


def _layer(path: Path, line: str, names: Names) -> ParamLayer:
    words = line.split()
    counts = [int(word) for word in words[2:4] if re.fullmatch(_COUNT, word, re.ASCII)]
    if len(counts) < 2 or len(words) < 4 + sum(counts):
        raise damaged(path, f"the line {' '.join(words[:2])[:80]!r} is truncated or malformed")
    middle, end = 4 + counts[0], 4 + sum(counts)
    options = {int(key): value for key, value in _OPTION.findall(" ".join(words[end:]))}
    bottoms, tops = tuple(words[4:middle]), tuple(words[middle:end])
    return ParamLayer(path, words[0], names.fresh(words[1]), bottoms, tops, options)


_WEIGHTLESS = """
AbsVal ArgMax BinaryOp BNLL Cast CELU Clip Concat CopyTo Crop CumulativeSum DeepCopy DetectionOutput Diag
Dropout Einsum Eltwise ELU Erf Exp ExpandDims Flatten Flip Fold GELU GLU GridSample HardSigmoid HardSwish
Input Interp InverseSpectrogram Log LRN MatMul Mish MVN Noop Packing Permute PixelShuffle Pooling Pooling1D
Pooling3D Power PriorBox Proposal PSROIPooling Reduction ReLU Reorg Reshape ROIAlign ROIPooling RotaryEmbed
SDPA SELU Shrink ShuffleChannel Sigmoid Slice Softmax Softplus Spectrogram Split SPP Squeeze
StatisticsPooling Swish TanH Threshold Tile UnaryOp Unfold YoloDetectionOutput Yolov3DetectionOutput
"""
_FROM_A_BLOB = -233  # as a Scale layer's option 0, this means that the scale is an input and is not stored


class Array(NamedTuple):
    """One weight array that a layer stores in the .bin.

    Its form is "float" for bare float32, "tagged" if a 4-byte tag gives the type, or "packed" for the bytes
    of quantised blocks.
    """

    name: str
    shape: Sequence[int]
    form: Literal["tagged", "float", "packed"] = "float"
    role: Role = "weight"


def arrays(layer: ParamLayer) -> list[Array]:
    if layer.type not in LAYOUTS:  # a custom layer
        return []
    return [array for array in LAYOUTS[layer.type](layer) if array.shape and all(array.shape)]


def _scales(**counts: int) -> Iterator[Array]:
    return (Array(name, [count], role="scale") for name, count in counts.items())


def _vectors(layer: ParamLayer, size: int, names: str, present: int | None = None) -> Iterator[Array]:
    if present is None or layer.get(present, 1):
        for name in names.split():
            yield Array(name, [layer.get(size)], role="statistic" if name in ("mean", "var") else "weight")


def _shape_with_rows(count: int, rows: int, *inner: int) -> list[int]:
    """The shape [rows, N, *inner] of `count` values, or a flat shape if no whole N fits."""
    known = rows * math.prod(inner)
    return [rows, count // known, *inner] if min(rows, *inner, 1) > 0 and not count % known else [count]


def _convolution(layer: ParamLayer, dynamic: int | None = None) -> Iterator[Array]:
    if dynamic and layer.get(dynamic):
        return
    outputs, width, rank = layer.get(0), layer.get(1), {"1D": 1, "3D": 3}.get(layer.type[-2:], 2)
    kernel = [layer.get(21, width), layer.get(11, width), width][-rank:]
    role: Role = "weight" if "DepthWise" in layer.type else "filters"
    yield Array("weight", _shape_with_rows(layer.get(6), outputs, *kernel), "tagged", role)
    yield Array("bias", [outputs if layer.get(5) else 0])
    if layer.type in ("Convolution", "ConvolutionDepthWise") and (term := layer.get(8)):
        depthwise = {1: layer.get(7, 1), 2: 1, 101: layer.get(7, 1), 102: 1}.get(term, 0)
        weights = outputs if layer.type == "Convolution" else depthwise
        yield from _scales(weight_scales=weights, input_scale=bool(weights), output_scale=term > 100)


def _inner_product(layer: ParamLayer) -> Iterator[Array]:
    yield Array("weight", _shape_with_rows(layer.get(2), layer.get(0)), "tagged")
    yield Array("bias", [layer.get(0) if layer.get(1) else 0])
    if layer.get(8):
        yield from _scales(weight_scales=layer.get(0), input_scale=1)


def _embed(layer: ParamLayer) -> Iterator[Array]:
    yield Array("weight", _shape_with_rows(layer.get(3), layer.get(1)), "tagged")
    yield Array("bias", [layer.get(0) if layer.get(2) else 0])
    yield from _scales(weight_scale=bool(layer.get(18)))


def _recurrent(layer: ParamLayer, gates: int, biases: int) -> Iterator[Array]:
    outputs, directions = layer.get(0), 2 if layer.get(2) == 2 else 1
    hidden = layer.get(3, outputs) if layer.type == "LSTM" else outputs
    rows = directions * gates * hidden
    yield Array("weight_xc", [rows, layer.get(1) // (rows or 1)], "tagged")
    yield Array("bias_c", [directions * biases * hidden], "tagged")
    yield Array("weight_hc", [rows, outputs], "tagged")
    if hidden != outputs:
        yield Array("weight_hr", [directions * outputs, hidden], "tagged")
    if layer.get(8):
        yield from _scales(weight_xc_scales=rows, weight_hc_scales=rows)


class _Blocks(NamedTuple):
    """The settings of a matrix whose rows are quantised in blocks of `size` values.

    One option holds all three as decimal digits. For example, 412 means 4 bits for each value, stored scales
    for the input (1), and blocks of 32 << 2 values.
    """

    bits: int
    scales_input: int
    size: int

    @classmethod
    def of(cls, term: int) -> "_Blocks | None":
        bits, scales_input, size = term // 100, term // 10 % 10, term % 10
        return cls(bits, scales_input, 32 << size) if bits in (4, 6, 8) else None


def _matrix(name: str, rows: int, columns: int, blocks: _Blocks | None) -> Array:
    if blocks:
        return Array(name, [rows, -(-columns * blocks.bits // 8)], "packed")
    return Array(name, [rows, columns], "tagged")


def _block_scales(matrices: dict[str, tuple[int, int]], blocks: _Blocks) -> Iterator[Array]:
    for name, (rows, columns) in matrices.items():
        yield Array(f"{name}_scales", [rows, -(-columns // blocks.size)], role="scale")
    for name, (_, columns) in matrices.items() if blocks.scales_input else ():
        yield Array(f"{name}_input_scales", [columns], role="scale")


def _attention(layer: ParamLayer) -> Iterator[Array]:
    width, blocks = layer.get(0), _Blocks.of(layer.get(18))
    queries = layer.get(2) // (width or 1)
    matrices = {
        "q": (width, queries),
        "k": (width, layer.get(3, width)),
        "v": (width, layer.get(4, width)),
        "out": (queries, width),
    }
    for name, (rows, columns) in matrices.items():
        yield _matrix(f"{name}_weight", rows, columns, blocks)
        yield Array(f"{name}_bias", [rows])
    if blocks:
        yield from _block_scales(matrices, blocks)
    elif layer.get(18):
        yield from _scales(q_scales=width, k_scales=width, v_scales=width, out_scale=1)


def _gemm(layer: ParamLayer) -> Iterator[Array]:
    m, n, k, blocks = layer.get(7), layer.get(8), layer.get(9), _Blocks.of(layer.get(18))
    has_a, has_b, has_c = (layer.get(key) == 1 for key in (4, 5, 6))
    if has_a:
        yield Array("A", [k, m] if layer.get(2) else [m, k], "tagged")
    if has_b:
        yield _matrix("B", n, k, blocks) if layer.get(3) else Array("B", [k, n], "tagged")
    if has_c:
        yield Array("C", {0: [1], 1: [m], 2: [m], 3: [m, n], 4: [n]}.get(layer.get(10), []), "tagged")
    if blocks:
        yield from _block_scales({"B": (n, k)}, blocks)
    elif layer.get(18):
        yield from _scales(A_scales=m * has_a, B_scale=has_b)


def _memory(layer: ParamLayer) -> Iterator[Array]:
    shape = [length for key in (2, 11, 1, 0) if (length := layer.get(key))]
    yield Array("data", shape, "float" if layer.get(21, 1) else "tagged")


def _scale(layer: ParamLayer) -> Iterator[Array]:
    if layer.get(0) != _FROM_A_BLOB:
        yield from _vectors(layer, 0, "scale bias" if layer.get(1) else "scale")


LAYOUTS: dict[str, Callable[[ParamLayer], Iterator[Array]]] = {
    **dict.fromkeys(_WEIGHTLESS.split(), lambda layer: iter(())),
    **{
        f"{kind}{depthwise}{rank}": partial(_convolution, dynamic=None if rank == "3D" else dynamic)
        for kind, dynamic in (("Convolution", 19), ("Deconvolution", 28))
        for depthwise in ("", "DepthWise")
        for rank in ("", "1D", "3D")
    },
    "DeformableConv2D": _convolution,
    "InnerProduct": _inner_product,
    "Embed": _embed,
    "RNN": partial(_recurrent, gates=1, biases=1),
    "GRU": partial(_recurrent, gates=3, biases=4),
    "LSTM": partial(_recurrent, gates=4, biases=4),
    "MultiHeadAttention": _attention,
    "Gemm": _gemm,
    "MemoryData": _memory,
    "Scale": _scale,
    "BatchNorm": partial(_vectors, size=0, names="slope mean var bias"),
    "Bias": partial(_vectors, size=0, names="bias"),
    "PReLU": partial(_vectors, size=0, names="slope"),
    "Normalize": partial(_vectors, size=3, names="scale"),
    "Padding": partial(_vectors, size=6, names="values"),
    "InstanceNorm": partial(_vectors, size=0, names="gamma beta", present=2),
    "LayerNorm": partial(_vectors, size=0, names="gamma beta", present=2),
    "RMSNorm": partial(_vectors, size=0, names="gamma", present=2),
    "GroupNorm": partial(_vectors, size=1, names="gamma beta", present=3),
    "Quantize": lambda layer: _scales(scale=layer.get(0, 1)),
    "Dequantize": lambda layer: _scales(scale=layer.get(0, 1), bias=layer.get(1)),
    "Requantize": lambda layer: _scales(
        scale_in=layer.get(0, 1), scale_out=layer.get(1, 1), bias=layer.get(2)
    ),
}


# The dtype for each of the 4-byte tags that precede a "tagged" array. Any other tag means that a table of 256
# floats follows, and then a one-byte index into it for each value.
_TAGS = {0: "<f4", 0x0002C056: "<f4", 0x01306B47: "<f2", 0x01348B83: ml_dtypes.bfloat16, 0x000D4B38: "i1"}
_TABLE, _ALIGNMENT = 256, 4


def locate_arrays(param: Path, path: Path, arrays: Mapping[str, Array]) -> dict[str, list[TensorSpan]]:
    """The byte spans of each array. An array with a lookup table has two: the table, then the indices."""
    with Reader(path) as reader:
        spans = {name: list(_spans(reader, name, array)) for name, array in arrays.items()}
        if reader.position < reader.size:
            raise LayerlagError(
                f"{path} has {reader.size:,} bytes, and the layers of {param.name} take "
                f"{reader.position:,}, so the two don't belong together. Export both again."
            )
    return spans


def _spans(reader: Reader, name: str, array: Array) -> Iterator[TensorSpan]:
    def next_span(label: str, dtype: np.dtype, shape: Sequence[int]) -> TensorSpan:
        size = math.prod(checked_shape(reader.path, label, shape)) * dtype.itemsize
        offset = reader.skip(size + -size % _ALIGNMENT, label)
        return TensorSpan(label, dtype, shape, offset, size, array.role)

    if array.form != "tagged":
        yield next_span(name, np.dtype("<f4" if array.form == "float" else "u1"), array.shape)
    elif (tag := reader.unpack("<I", name)[0]) in _TAGS:
        yield next_span(name, np.dtype(_TAGS[tag]), array.shape)
    else:
        yield next_span(f"{name}.table", np.dtype("<f4"), [_TABLE])._replace(role="weight")
        yield next_span(name, np.dtype("u1"), array.shape)
