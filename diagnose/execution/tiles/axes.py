"""Which parts of its inputs an operator needs to make a part of its output.

Axes count from the end, so that an activation's rank need not be known.
"""

from collections.abc import Sequence

import onnx

from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import attribute, standard_op
from layerlag.diagnose.model.values import Shape

# For each input, the axis that is cut along with the output's. None leaves the input whole.
Cut = list[int | None]
# For each input, its shape if it is a constant.
Shapes = Sequence[Shape | None]

# Weights of a few bits, in blocks. Its attribute N is the number of outputs.
PACKED_PRODUCT = "com.microsoft.MatMulNBits"
_GROUP_INDICES = 4
_BROADCASTS = operators.names("Add Cast Div Dropout Identity Mul Neg Sub")


def product_cut(node: onnx.NodeProto, shapes: Shapes) -> tuple[int, Cut] | None:
    """The output's axis of channels, and how the inputs divide along it. The second is the weights."""
    op, rank = standard_op(node), len(shapes[1] or ())
    cut: Cut
    if op == PACKED_PRODUCT:
        return _packed_cut(node, shapes)
    if op in ("Conv", "ConvTranspose") and attribute(node, "group", 1) == 1:
        axis, cut = 1 - rank, [None, -rank if op == "Conv" else 1 - rank, -1]
    elif op == "Gemm":
        axis, cut = -1, [None, -2 if attribute(node, "transB") else -1, _broadcast(shapes[-1], -1)]
    elif op == "MatMul":
        axis, cut = -1, [None, -1]
    elif op == "MatMulInteger":
        axis, cut = -1, [None, -1, None, _broadcast(shapes[-1], -1)]
    else:
        return None
    if rank < 2 or len(shapes) > len(cut):
        return None
    # The last input goes by channel too, and only a constant can be cut.
    if len(shapes) == len(cut) and node.input[-1] and shapes[-1] is None:
        return None
    cut = cut[: len(shapes)]
    return (axis, cut) if agree(shapes, cut) else None


def agree(shapes: Shapes, cut: Cut) -> bool:
    """Whether the constants have one length along the cut. If not, the engine must get to say so."""
    pairs = zip(shapes, cut, strict=False)
    lengths = {shape[axis:][:1] for shape, axis in pairs if axis and shape is not None}
    return len(lengths) == 1 and len(shapes) == len(cut)


def _packed_cut(node: onnx.NodeProto, shapes: Shapes) -> tuple[int, Cut] | None:
    """The weights, scales, zero points and bias lie output by output, and some may be flat."""
    outputs = attribute(node, "N")
    cut: Cut = [None] * len(shapes)
    for index, (name, shape) in enumerate(zip(node.input, shapes, strict=True)):
        if name and index not in (0, _GROUP_INDICES):
            if not shape or not outputs or shape[0] % outputs or (index == 1 and shape[0] != outputs):
                return None
            cut[index] = -len(shape)
    return -1, cut


def cut_through(node: onnx.NodeProto, shapes: Shapes, axis: int) -> Cut | None:
    """For an operator that makes each value from one of its first input. None for any other."""
    op = standard_op(node)
    if op in _BROADCASTS:
        return [axis if shape is None else _broadcast(shape, axis) for shape in shapes]
    if op == "BatchNormalization" and shapes[0] is None:  # after a product, whose channels are the axis
        return [axis, -1, -1, -1, -1]
    if (shape := shapes[0]) is None:
        return None
    if op == "Transpose":
        order = attribute(node, "perm", range(len(shape))[::-1])
        return [order[axis] - len(shape)] if sorted(order) == [*range(len(shape))] else None
    if op == "DequantizeLinear":
        along = attribute(node, "axis", 1) % len(shape) - len(shape)
        if attribute(node, "block_size"):
            return None if along == axis else [axis] * len(shapes)
        return [axis, *(_broadcast(scale, -1) if along == axis else None for scale in shapes[1:])]
    return None


def _broadcast(shape: Shape | None, axis: int) -> int | None:
    return axis if shape and len(shape) >= -axis and shape[axis] > 1 else None
