"""Translates a single ONNX node into the torch call that a module would make, to run that layer in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import torch
from torch.nn import functional

from layerlag.diagnose.engines.onnx_models import explicit_pads
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.engines.torch.tensors import to_tensor

Compute = Callable[[], Any]


@dataclass(frozen=True)
class _TorchNode:
    operands: list[Any]
    options: dict[str, Any]
    opset: int

    def padded(self, count: int) -> list[Any]:
        """The operands, with None for the optional ones that are left out."""
        return self.operands + [None] * (count - len(self.operands))


def bind(case: LayerCase) -> Compute:
    """Returns a function that computes the node in torch. Raises CannotRun if it can't be translated."""
    proto = case.node
    if proto.domain not in ("", "ai.onnx") or proto.op_type not in _SAME_OPERANDS | _CONVERTERS:
        raise CannotRun(f"layerlag has no torch form of {proto.op_type}")
    if any(proto.output[1:]):
        raise CannotRun(f"layerlag has no torch form of a {proto.op_type} with several outputs")
    arrays = (case.operand(index) for index in range(len(proto.input)))
    node = _TorchNode(
        [None if array is None else to_tensor(array) for array in arrays],
        {option.name: onnx.helper.get_attribute_value(option) for option in proto.attribute},
        case.opsets.get("", case.opsets.get("ai.onnx", 17)),
    )
    if proto.op_type in _SAME_OPERANDS:
        return partial(_SAME_OPERANDS[proto.op_type], *node.operands)
    return _CONVERTERS[proto.op_type](node)


def _conv(node: _TorchNode) -> Compute:
    x, weight, bias = node.padded(3)
    rank, stride, dilation = _window(node)
    pads = explicit_pads(node.options, x.shape[2:], weight.shape[2:], stride, dilation)
    before, after = pads[:rank], pads[rank:]
    if before != after:  # torch's convolution can only pad both ends equally
        x = functional.pad(x, [pad for pair in zip(before[::-1], after[::-1], strict=True) for pad in pair])
        before = [0] * rank
    convolve = getattr(functional, f"conv{rank}d")
    return partial(convolve, x, weight, bias, stride, before, dilation, node.options.get("group", 1))


def _conv_transpose(node: _TorchNode) -> Compute:
    rank, stride, dilation = _window(node)
    pads = node.options.get("pads", [0] * 2 * rank)
    is_automatic = "output_shape" in node.options or node.options.get("auto_pad", b"").startswith(b"SAME")
    if is_automatic or pads[:rank] != pads[rank:]:
        raise CannotRun("torch needs explicit padding, equal at both ends, for a transposed convolution")
    extra, groups = node.options.get("output_padding", 0), node.options.get("group", 1)
    convolve = getattr(functional, f"conv_transpose{rank}d")
    return partial(convolve, *node.padded(3), stride, pads[:rank], extra, groups, dilation)


def _window(node: _TorchNode) -> tuple[int, list[int], list[int]]:
    """The number of spatial dimensions, the strides and the dilations."""
    rank = node.operands[0].dim() - 2
    if rank not in (1, 2, 3):
        raise CannotRun(f"torch has no convolution of {rank} dimensions")
    return rank, node.options.get("strides", [1] * rank), node.options.get("dilations", [1] * rank)


def _gemm(node: _TorchNode) -> Compute:
    a, b, c = node.padded(3)
    a, b = a.T if node.options.get("transA") else a, b.T if node.options.get("transB") else b
    beta = 0.0 if c is None else node.options.get("beta", 1.0)
    addend = a.new_zeros(()) if c is None else c
    return partial(torch.addmm, addend, a, b, beta=beta, alpha=node.options.get("alpha", 1.0))


def _batch_norm(node: _TorchNode) -> Compute:
    x, scale, bias, mean, variance = node.operands
    epsilon = node.options.get("epsilon", 1e-5)
    return partial(functional.batch_norm, x, mean, variance, scale, bias, eps=epsilon)


def _instance_norm(node: _TorchNode) -> Compute:
    x, scale, bias = node.operands
    epsilon = node.options.get("epsilon", 1e-5)
    return partial(functional.instance_norm, x, weight=scale, bias=bias, eps=epsilon)


def _layer_norm(node: _TorchNode) -> Compute:
    x, scale, bias = node.padded(3)
    shape = x.shape[node.options.get("axis", -1) :]
    return partial(functional.layer_norm, x, shape, scale, bias, node.options.get("epsilon", 1e-5))


def _prelu(node: _TorchNode) -> Compute:
    x, slope = node.operands
    per_channel = tuple(length if axis == 1 else 1 for axis, length in enumerate(x.shape))
    if slope.numel() > 1 and (1,) * (x.dim() - slope.dim()) + slope.shape != per_channel:
        raise CannotRun("torch's PReLU has one slope for each channel")
    return partial(functional.prelu, x, slope.flatten())


def _softmax(function: Any, node: _TorchNode) -> Compute:
    (x,) = node.operands
    if node.opset >= 13:
        return partial(function, x, node.options.get("axis", -1))
    rows = x.flatten(node.options.get("axis", 1))  # before opset 13 it spans all axes from `axis` on
    return lambda: function(rows, -1).view(x.shape)


def _divide(node: _TorchNode) -> Compute:
    rounding = None if node.operands[0].is_floating_point() else "trunc"
    return partial(torch.div, *node.operands, rounding_mode=rounding)


_SAME_OPERANDS: dict[str, Any] = {
    "Add": torch.add,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "HardSwish": functional.hardswish,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
}
_CONVERTERS: dict[str, Callable[[_TorchNode], Compute]] = {
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": _divide,
    "Gemm": _gemm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node: partial(
        functional.leaky_relu, node.operands[0], node.options.get("alpha", 0.01)
    ),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "PRelu": _prelu,
    "Softmax": partial(_softmax, torch.softmax),
}
