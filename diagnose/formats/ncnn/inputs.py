"""What a .param tells of its inputs. ncnn has no batch axis, so each gets one of 1, as in other formats."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from layerlag.diagnose.formats.ncnn.layouts import arrays
from layerlag.diagnose.formats.ncnn.param import ParamLayer
from layerlag.diagnose.model.values import InputSpec

# What ncnnoptimize leaves: the count of the numbers that follow, the rank, and the lengths from the last.
_HINT = -23330
_KEEP_THE_SHAPE = "Split Noop BinaryOp UnaryOp Scale BatchNorm Bias ReLU Clip Power Padding Interp Dropout"
_SEQUENCES = ("RNN", "GRU", "LSTM")


def input_specs(layers: Sequence[ParamLayer]) -> list[InputSpec]:
    readers = {blob: layer for layer in reversed(layers) for blob in layer.bottoms}
    return [_spec(layer, blob, readers) for layer in layers if layer.type == "Input" for blob in layer.tops]


def _spec(layer: ParamLayer, blob: str, readers: Mapping[str, ParamLayer]) -> InputSpec:
    """A declared size is only the usual one: ncnn runs whatever it is given."""
    usual = tuple(length for key in (2, 11, 1, 0) if (length := layer.get(key)) > 0) or _hinted(layer)
    reader, exact = _first_to_tell(blob, readers)
    shape = _needed(reader) if reader else None
    if shape and not exact:
        shape = (None,) * len(shape)
    if usual and not (shape and _agree(shape, usual)):
        shape = (usual[0] if len(usual) > 2 else None, *[None] * (len(usual) - 1))
    if not usual and reader and reader.type == "InnerProduct" and exact:
        usual = tuple(length for array in arrays(reader)[:1] for length in array.shape[1:])
    dtype = np.dtype(np.int32 if reader and reader.type == "Embed" else np.float32)
    return InputSpec(blob, dtype, (1, *shape) if shape else None, (1, *usual) if usual else None)


def _agree(shape: Sequence[int | None], usual: Sequence[int]) -> bool:
    return len(shape) == len(usual) and all(a in (None, b) for a, b in zip(shape, usual, strict=True))


def _hinted(layer: ParamLayer) -> tuple[int, ...]:
    numbers = [int(text) for text in re.findall(r"\d{1,9}", layer.options.get(_HINT, ""), re.ASCII)]
    lengths = numbers[2:]
    if len(lengths) == 4 and numbers[1] < 4:  # it has a depth too
        del lengths[2]
    return tuple(reversed(lengths[: numbers[1]])) if lengths and all(lengths[: numbers[1]]) else ()


def _first_to_tell(blob: str, readers: Mapping[str, ParamLayer]) -> tuple[ParamLayer | None, bool]:
    """The first layer that needs some shape, and whether the lengths reach it unchanged."""
    exact = True
    for _ in range(len(readers)):
        layer = readers.get(blob)
        if not layer or layer.type not in _KEEP_THE_SHAPE.split() or not layer.tops:
            return (layer if layer and layer.bottoms[0] == blob else None), exact
        blob, exact = layer.tops[0], exact and layer.type != "Padding"
    return None, exact


def _needed(layer: ParamLayer) -> tuple[int | None, ...] | None:
    weight = next((array.shape for array in arrays(layer)), ())
    if layer.type == "Embed":
        return (None,)
    if layer.type in _SEQUENCES:
        return None, weight[1] if len(weight) == 2 else None
    if layer.type == "MultiHeadAttention":
        return None, layer.get(2) // max(layer.get(0), 1) or None
    if not re.match("Convolution|Deconvolution|Pooling", layer.type):
        return None
    groups = layer.get(7, 1) if "DepthWise" in layer.type else 1
    channels = weight[1] * groups if len(weight) > 2 and groups > 0 else None
    return channels, *[None] * {"1D": 1, "3D": 3}.get(layer.type[-2:], 2)
