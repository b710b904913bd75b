"""Reads the weights ("blobs") of a .caffemodel, which is a protobuf file.

The graph in that file is ignored, since it is often the one for training.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.formats import protobuf
from layerlag.diagnose.formats.caffe.prototxt import CONVOLUTIONS, blob_name
from layerlag.diagnose.formats.extents import stored_tensor
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.protobuf import Field
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import MAX_TENSORS, check_limit, damaged
from layerlag.diagnose.model.checkpoint import Checkpoint, Role, Tensor


class _LayerFields(NamedTuple):
    name: int
    type: int
    blobs: int


# Caffe has had three layer messages, with different field numbers. The current one is in a net's `layer`
# field, V1 is in its `layers` field, and the oldest, V0, is nested inside a V1 message.
_CURRENT, _V1, _V0 = _LayerFields(1, 2, 7), _LayerFields(4, 5, 6), _LayerFields(1, 2, 50)
_NET_LAYERS = {100: _CURRENT, 2: _V1}
_V1_CONVOLUTION = 4
_NET_NAME = 1
# The field numbers and wire types that may come before the first layer, such as the net's name and inputs.
_NET_HEADER = {
    *((number, protobuf.BYTES) for number in (1, 3, 4, 6, 8)),
    *((number, protobuf.VARINT) for number in (4, 5, 7)),
}
_OLD_DIMS = (1, 2, 3, 4)  # num, channels, height, width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
# NVIDIA's fork keeps values as bytes, with a type beside them.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


def recognises(path: Path, head: bytes) -> bool:
    """Protobuf has no magic number, so look for a net's header fields and then the start of a layer."""
    for field in protobuf.leading_fields(head):
        if field.number in _NET_LAYERS and field.kind == protobuf.BYTES:
            opening = protobuf.leading_fields(head[field.offset : min(field.end, field.offset + 2)])
            return all(inner.kind == protobuf.BYTES and inner.number <= 4 for inner in opening)
        if (field.number, field.kind) not in _NET_HEADER:
            break
        # A SentencePiece model and a TensorFlow graph have messages where a net has its name.
        if field.number == _NET_NAME and not protobuf.looks_like_text(head, field):
            break
    return False


def read(path: Path) -> Checkpoint:
    tensors: dict[str, Tensor] = {}
    names = Names()
    with Reader(path) as reader:
        for layer, kind, blobs in _layers_with_blobs(reader):
            unique = names.fresh(layer)
            check_limit(path, "blobs", len(tensors) + len(blobs), MAX_TENSORS)
            for index, blob in enumerate(blobs):
                name = blob_name(unique, index)
                tensors[name] = _read_blob(protobuf.Message(reader, blob), name, _role(kind, index))
    if not tensors:
        raise damaged(path, "none of its layers has weights")
    return Checkpoint(path, "caffe", tensors)


def _role(kind: str, index: int) -> Role | None:
    if kind == "BatchNorm" and index < 3:
        return "statistic"
    return "filters" if kind in CONVOLUTIONS and index == 0 else None


def _layers_with_blobs(reader: Reader) -> Iterator[tuple[str, str, list[Field]]]:
    """Yield the name, the type and the blobs of each layer that has weights."""
    for field in protobuf.fields(reader):
        if field.number not in _NET_LAYERS:
            continue
        layer, numbers = protobuf.Message(reader, field), _NET_LAYERS[field.number]
        if numbers is _V1 and 1 in layer:
            layer, numbers = layer.child(1), _V0
        old_convolution = numbers is _V1 and layer.integer(numbers.type) == _V1_CONVOLUTION
        kind = "Convolution" if old_convolution else layer.text(numbers.type)
        if numbers.blobs in layer:
            yield layer.text(numbers.name), kind, layer.all(numbers.blobs)


def _read_blob(blob: protobuf.Message, name: str, role: Role | None) -> Tensor:
    reader = blob.reader
    if _RAW_DATA in blob:
        if (code := blob.integer(_RAW_TYPE)) not in _RAW_DTYPES:
            raise damaged(reader.path, f"{name} has the unknown element type {code}")
        dtype, values = np.dtype(_RAW_DTYPES[code]), blob.all(_RAW_DATA)
    elif _DOUBLE_DATA in blob:
        dtype, values = np.dtype("<f8"), blob.all(_DOUBLE_DATA)
    else:
        dtype, values = np.dtype("<f4"), blob.all(_DATA)
    if any(number in blob for number in _OLD_DIMS):  # as in Caffe, these override `shape`
        dims = [blob.integer(number) for number in _OLD_DIMS]
    else:
        dims = blob.child(_SHAPE).integers(1) or ([] if values else [0])
    extents = [protobuf.extent(reader, field, dtype.itemsize) for field in values]
    return stored_tensor(reader.path, name, dtype, dims, extents, role=role)
