"""Writes Caffe files, with an encoder of its own, and runs them in OpenCV."""

import numpy as np
import pytest


def varint(value):
    head, rest = value & 0x7F, value >> 7
    return bytes([head | 0x80]) + varint(rest) if rest else bytes([head])


def number(field, value):
    return varint(field << 3) + varint(value)


def nested(field, payload):
    return varint(field << 3 | 2) + varint(len(payload)) + payload


def shape_field(array):
    return nested(7, nested(1, b"".join(map(varint, array.shape))))


def blob(array):
    return nested(5, array.astype("<f4").tobytes()) + shape_field(array)


def old_blob(array):
    dims = (1,) * (4 - array.ndim) + array.shape
    return b"".join(number(n + 1, length) for n, length in enumerate(dims)) + nested(5, array.tobytes())


def layer(name, kind, blobs):
    return nested(
        100, nested(1, name.encode()) + nested(2, kind.encode()) + b"".join(nested(7, b) for b in blobs)
    )


def old_layer(name, kind, blobs):
    return nested(2, nested(4, name.encode()) + number(5, kind) + b"".join(nested(6, b) for b in blobs))


def write_net(folder, shape, layers):
    """`layers` holds (type, bottoms, parameters, blobs). Layer n is "ln", and so is its first top."""
    text = f'input: "data"\ninput_shape {{ {" ".join(f"dim: {length}" for length in shape)} }}\n'
    stored = nested(1, b"net")
    for index, (kind, bottoms, parameters, blobs) in enumerate(layers):
        links = " ".join(f'bottom: "{name}"' for name in bottoms.split())
        text += f'layer {{ name: "l{index}" type: "{kind}" {links} top: "l{index}" {parameters} }}\n'
        stored += layer(f"l{index}", kind, map(blob, blobs))
    (folder / "net.prototxt").write_text(text)
    (folder / "net.caffemodel").write_bytes(stored)
    return folder / "net.prototxt", folder / "net.caffemodel" if any(blobs for *_, blobs in layers) else None


def run_in_opencv(prototxt, caffemodel, data, layers):
    """The first top of each named layer."""
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("this OpenCV has no Caffe reader")
    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(caffemodel or ""))
    net.enableWinograd(False)
    net.setInput(data)
    return [np.array(output) for output in net.forward(list(layers))]


def output_layers(graph):
    makers = {name: node.layer for node in graph.nodes for name in node.proto.output}
    return [makers[name] for name in graph.outputs]
