"""Ordinary networks whose dead channels are harmless, so that `clean` has no reason to hold back."""

import numpy as np
from onnx import TensorProto, helper

from support.nets import Case, Net

C, DEAD, TOKENS = 32, 8, 6


def _feed_forward(net: Net, x: str, factor: float, activation: str) -> str:
    h, first = net.dense(x, C, C)
    y, second = net.dense(net.op(activation, h), C, C)
    net.weights[first][:, :DEAD] *= factor
    net.weights[second][:DEAD] *= factor
    return y


def _rms_norm(net: Net, x: str) -> str:
    power = net.op("ReduceMean", net.op("Pow", x, net.weight(2)), axes=[-1])
    return net.op("Mul", x, net.op("Reciprocal", net.op("Sqrt", net.op("Add", power, net.weight(1e-6)))))


def transformer(seed: int, factor: float) -> Case:
    """With no bias, a row of zeros for padding, and a mask."""
    net = Net(seed)
    table = net.weight(net.normal(50, C))
    net.weights[table][0] = 0
    x = net.op("Gather", table, "ids")
    mask = net.op("Mul", net.op("Sub", net.weight(1), net.op("Cast", "mask", to=1)), net.weight(-1e9))
    for _ in range(6):
        h = _rms_norm(net, x)
        q, k, v = (net.dense(h, C, C)[0] for _ in range(3))
        scores = net.op("Mul", net.op("MatMul", q, net.op("Transpose", k)), net.weight(C**-0.5))
        x = net.op("Add", x, net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask)), v))
        x = net.op("Add", x, _feed_forward(net, _rms_norm(net, x), factor, "Relu"))
    seen, unseen = (
        {"ids": net.rng.integers(1, 50, TOKENS), "mask": np.int64(np.arange(TOKENS) < kept)}
        for kept in (TOKENS, 3)
    )
    return net.case(net.dense(_rms_norm(net, x), C, C)[0], seen, unseen=unseen)


def deep_classifier(seed: int, factor: float) -> Case:
    """Sixty layers with no bias and no skip, and a label at the end."""
    net, x = Net(seed), "x"
    for _ in range(30):
        x = net.op("Mul", _feed_forward(net, x, factor, "Relu"), net.weight(1.6))
    outputs = [net.op("LpNormalization", x), net.op("ArgMax", x, axis=1)]
    return net.case(outputs, {"x": net.normal(4, C)}, unseen={"x": net.normal(4, C)})


def settling_loop(seed: int, factor: float) -> Case:
    net = Net(seed)
    kinds = (("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("v", TensorProto.FLOAT, [4, C]))

    def step() -> list[str]:
        return [
            net.op("Identity", "go"),
            net.op("Tanh", net.op("Add", "x", _feed_forward(net, "v", factor, "Relu"))),
        ]

    body = net.branch(step, tuple(helper.make_tensor_value_info(*kind) for kind in kinds))
    seen, unseen = ({"x": net.normal(4, C), "steps": np.array(steps)} for steps in (2, 50))
    return net.case(net.op("Loop", "steps", "", "x", body=body), seen, unseen=unseen)


def shared_by_branches(seed: int, factor: float) -> Case:
    net = Net(seed)
    h, first = net.dense("x", C, C)
    second = net.weight(net.normal(C, C))
    net.weights[first][:, :DEAD] *= factor
    net.weights[second][:DEAD] *= factor
    y = net.op(
        "If",
        "flag",
        then_branch=net.branch(lambda: [net.op("MatMul", net.op("Relu", h), second)]),
        else_branch=net.branch(lambda: [net.op("MatMul", net.op("Abs", h), second)]),
    )
    seen, unseen = ({"x": net.normal(4, C), "flag": np.array(flag)} for flag in (True, False))
    return net.case(y, seen, unseen=unseen)


ORDINARY = [transformer, deep_classifier, settling_loop, shared_by_branches]
