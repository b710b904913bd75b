"""Translates a single ONNX node into an MXNet symbol, so that MXNet can run that layer by itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from layerlag.diagnose.engines.onnx_models import explicit_pads
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase

Symbol = Any


@dataclass(frozen=True)
class _MxnetNode:
    sym: Any  # the mxnet.symbol module
    operands: list[np.ndarray]
    options: dict[str, Any]
    opset: int
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def variable(self, array: np.ndarray) -> Symbol:
        name = f"operand{len(self.arrays)}"
        self.arrays[name] = np.atleast_1d(array)
        return self.sym.var(name)

    def variables(self) -> list[Symbol]:
        return [self.variable(array) for array in self.operands]


def to_symbol(sym: Any, case: LayerCase) -> tuple[Symbol, dict[str, np.ndarray]]:
    """The symbol, and the value of each of its variables. Raises CannotRun."""
    proto = case.node
    if proto.domain not in ("", "ai.onnx") or proto.op_type not in _BUILDERS or any(proto.output[1:]):
        raise CannotRun(f"layerlag has no MXNet form of this {proto.op_type}")
    operands = [array for index in range(len(proto.input)) if (array := case.operand(index)) is not None]
    if any(array.dtype != np.float32 for array in operands):
        raise CannotRun("layerlag runs only float32 layers in MXNet")
    options = {option.name: helper.get_attribute_value(option) for option in proto.attribute}
    node = _MxnetNode(sym, operands, options, case.opsets.get("", case.opsets.get("ai.onnx", 17)))
    return _BUILDERS[proto.op_type](node), node.arrays


def _window(node: _MxnetNode) -> dict[str, Any]:
    kernel = node.operands[1].shape[2:]
    return {
        "kernel": kernel,
        "stride": tuple(node.options.get("strides", [1] * len(kernel))),
        "dilate": tuple(node.options.get("dilations", [1] * len(kernel))),
        "num_group": node.options.get("group", 1),
        "no_bias": len(node.operands) < 3,
    }


def _conv(node: _MxnetNode) -> Symbol:
    (x, weight, *bias), window = node.operands, _window(node)
    pads = explicit_pads(node.options, x.shape[2:], window["kernel"], window["stride"], window["dilate"])
    before, after = pads[: x.ndim - 2], pads[x.ndim - 2 :]
    if before != after:  # MXNet pads both ends alike
        x, before = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)]), [0] * len(before)
    operands = map(node.variable, (x, weight, *bias))
    return node.sym.Convolution(*operands, num_filter=len(weight), pad=tuple(before), **window)


def _conv_transpose(node: _MxnetNode) -> Symbol:
    window, rank = _window(node), node.operands[0].ndim - 2
    pads = node.options.get("pads", [0] * 2 * rank)
    is_automatic = "output_shape" in node.options or node.options.get("auto_pad", b"").startswith(b"SAME")
    if is_automatic or pads[:rank] != pads[rank:]:
        raise CannotRun("MXNet pads a transposed convolution only by a given amount at both ends")
    return node.sym.Deconvolution(
        *node.variables(),
        num_filter=node.operands[1].shape[1] * window["num_group"],
        pad=tuple(pads[:rank]),
        adj=tuple(node.options.get("output_padding", [0] * rank)),
        **window,
    )


def _dense(node: _MxnetNode, x: np.ndarray, weight: np.ndarray, bias: list[np.ndarray]) -> Symbol:
    operands = map(node.variable, (x, weight, *bias))
    return node.sym.FullyConnected(*operands, num_hidden=len(weight), no_bias=not bias, flatten=False)


def _gemm(node: _MxnetNode) -> Symbol:
    (a, b, *addend), options = node.operands, node.options
    x, weight = a.T if options.get("transA") else a, b if options.get("transB") else b.T
    alpha, beta = options.get("alpha", 1.0), options.get("beta", 1.0)
    if alpha == beta == 1 and all(array.shape == (len(weight),) for array in addend):
        return _dense(node, x, weight, addend)
    product = _dense(node, x, weight, []) * alpha
    return node.sym.broadcast_add(product, node.variable(addend[0]) * beta) if addend else product


def _matmul(node: _MxnetNode) -> Symbol:
    a, b = node.operands
    if min(a.ndim, b.ndim) < 2:
        raise CannotRun("layerlag has no MXNet form of a MatMul with a vector")
    if b.ndim == 2:
        return _dense(node, a, b.T, [])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return node.sym.batch_dot(*(node.variable(np.broadcast_to(m, batch + m.shape[-2:])) for m in (a, b)))


def _prelu(node: _MxnetNode) -> Symbol:
    x, slope = node.operands
    padded = slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape)
    if x.ndim < 2 or padded.size != padded.shape[1]:
        raise CannotRun("MXNet's PReLU has one slope for each channel")
    return node.sym.LeakyReLU(node.variable(x), node.variable(padded.ravel()), act_type="prelu")


def _normalisation(name: str, node: _MxnetNode, **fixed: Any) -> Symbol:
    return getattr(node.sym, name)(*node.variables(), eps=node.options.get("epsilon", 1e-5), **fixed)


def _layer_norm(node: _MxnetNode) -> Symbol:
    if node.options.get("axis", -1) not in (-1, node.operands[0].ndim - 1) or len(node.operands) < 3:
        raise CannotRun("MXNet's LayerNorm spans one axis and has a bias")
    return _normalisation("LayerNorm", node)


def _softmax(name: str, node: _MxnetNode) -> Symbol:
    (x,), function = node.operands, getattr(node.sym, name)
    if node.opset >= 13:
        return function(node.variable(x), axis=node.options.get("axis", -1))
    # Before opset 13, a softmax covers all the axes from `axis` on.
    rows = x.reshape(*x.shape[: node.options.get("axis", 1)], -1)
    return function(node.variable(rows)).reshape(x.shape)


def _plain(name: str, **fixed: Any) -> Callable[[_MxnetNode], Symbol]:
    return lambda node: getattr(node.sym, name)(*node.variables(), **fixed)


_BUILDERS: dict[str, Callable[[_MxnetNode], Symbol]] = {
    "Add": _plain("broadcast_add"),
    "BatchNormalization": partial(_normalisation, "BatchNorm", fix_gamma=False),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": _plain("broadcast_div"),
    "Erf": _plain("erf"),
    "Exp": _plain("exp"),
    "Gemm": _gemm,
    "GlobalAveragePool": _plain("Pooling", pool_type="avg", global_pool=True),
    "InstanceNormalization": partial(_normalisation, "InstanceNorm"),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node: node.sym.LeakyReLU(*node.variables(), slope=node.options.get("alpha", 0.01)),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "MatMul": _matmul,
    "Mul": _plain("broadcast_mul"),
    "Pow": _plain("broadcast_power"),
    "PRelu": _prelu,
    "Reciprocal": _plain("reciprocal"),
    "Relu": _plain("Activation", act_type="relu"),
    "Sigmoid": _plain("Activation", act_type="sigmoid"),
    "Softmax": partial(_softmax, "softmax"),
    "Sqrt": _plain("sqrt"),
    "Sub": _plain("broadcast_sub"),
    "Tanh": _plain("Activation", act_type="tanh"),
}
