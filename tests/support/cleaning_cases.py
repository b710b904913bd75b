"""Models that tempt `clean` to zero a value that matters. Judge the result on `unseen`, with `harm`."""

import ml_dtypes
import numpy as np
from onnx import helper

from support.nets import Case, Net

C = 64


def harm(before: list[np.ndarray], after: list[np.ndarray]) -> float:
    """The largest change of an output, against that element or the typical one. Over 1e-4 is harm."""
    worst = 0.0
    for old, new in zip(before, after, strict=True):
        old, new = old.astype("d"), new.astype("d")
        change = np.abs(new - old) / np.maximum(np.abs(old), np.median(np.abs(old)) + 1e-30)
        worst = max(worst, float(np.nan_to_num(change, nan=np.inf).max()))
    return worst


def underflowing(net: Net, x: str, small: float) -> tuple[str, str]:
    """Two layers that stall until a threshold above `small` is applied to the first."""
    x, w = net.dense(x, C, C)
    x, following = net.dense(x, C, C)
    net.weights[w][:, :16] *= small
    net.weights[following][:, :16] = 0
    net.weights[following][:16, :16] = 1e-39 / small
    return x, w


def masked_logit(seed: int) -> Case:
    """A layer works at a small scale that the next one restores. One logit is masked."""
    net = Net(seed)
    x, _ = underflowing(net, "x", 1e-20)
    small, v = net.dense("x", C, C)
    net.weights[v] *= 1e-20
    mask = np.zeros(C)
    mask[net.rng.integers(C)] = -1e9
    y = net.op("Add", net.op("Add", x, net.op("Mul", small, net.weight(1e20))), net.weight(mask))
    hot, _ = net.dense(small, C, C)
    y = net.op("Add", y, net.op("Mul", hot, net.weight(1e-19)))
    return net.case(y, {"x": net.normal(32, C)}, unseen={"x": net.normal(32, C)})


def untaken_branch(seed: int) -> Case:
    """The branch that the sample doesn't take rescales the tiny columns that the other one drops."""
    net = Net(seed)
    x, w = net.dense("x", C, C)
    net.weights[w][:, :16] *= 1e-39
    gain = np.ones(C)
    gain[:16] = 1e38
    scale = net.weight(gain)
    y = net.op(
        "If",
        "flag",
        then_branch=net.branch(lambda: [net.op("Relu", x)]),
        else_branch=net.branch(lambda: [net.op("Mul", net.op("MatMul", "x", w), scale)]),
    )
    return net.case(
        y,
        {"x": net.normal(32, C), "flag": np.array(True)},
        unseen={"x": net.normal(32, C), "flag": np.array(False)},
    )


def unselected_rows(seed: int) -> Case:
    """Embedding rows of a tiny length keep their direction, which normalisation restores."""
    net = Net(seed)
    table = net.weight(net.normal(1000, C))
    net.weights[table][900:] *= 1e-17
    net.weights[table][:900, :16] *= 1e-16
    x = net.op("LpNormalization", net.op("Gather", table, "ids"), p=2)
    x, w = net.dense(x, C, C)
    net.weights[w][:, :16] = 0
    net.weights[w][:16, :16] = 1e-23
    return net.case(
        x, {"ids": net.rng.integers(900, size=32)}, unseen={"ids": net.rng.integers(900, 1000, size=32)}
    )


def closed_gate(seed: int) -> Case:
    """A path that no sample opens carries small weights and a large gain."""
    net = Net(seed)
    x, _ = net.dense("x", C, C)
    side, w = net.dense("x", C, C)
    net.weights[w] *= 1e-38
    pattern = net.rng.choice([-1, 1], C).astype("f")
    gate = net.op("Relu", net.op("ReduceMin", net.op("Mul", "x", net.weight(pattern)), axes=[1]))
    y = net.op("Add", x, net.op("Mul", net.op("Mul", side, gate), net.weight(1e37)))
    return net.case(y, {"x": net.normal(32, C)}, unseen={"x": (np.abs(net.normal(32, C)) + 1) * pattern})


def amplifying_loop(seed: int) -> Case:
    """The sample loops twice; a longer run doubles a tiny start into the signal."""
    net = Net(seed)
    start, w = net.dense("x", C, C)
    net.weights[w] *= 1e-38
    two = net.weight(2)
    arguments = tuple(
        helper.make_tensor_value_info(n, t, s) for n, t, s in (("i", 7, []), ("go", 9, []), ("v", 1, [32, C]))
    )
    body = net.branch(lambda: [net.op("Identity", "go"), net.op("Mul", "v", two)], arguments)
    y = net.op("Add", "x", net.op("Loop", "steps", "", start, body=body))
    return net.case(
        y,
        {"x": net.normal(32, C), "steps": np.array(2)},
        unseen={"x": net.normal(32, C), "steps": np.array(126)},
    )


def packed_bits(seed: int) -> dict[str, np.ndarray]:
    """4-bit weights packed into a bfloat16 tensor, as sharded QLoRA stores them. No byte may change."""
    rng = np.random.default_rng(seed)
    codes = np.clip(rng.normal(7.5, 4, (2, 1 << 16)).round(), 0, 15).astype("u1")
    return {
        "proj.weight": (codes[0] << 4 | codes[1]).view(ml_dtypes.bfloat16).reshape(-1, 1),
        "proj.weight.absmax": rng.uniform(0.01, 0.1, 1 << 11).astype("f"),
        "proj.weight.quant_map": np.linspace(-1, 1, 16, dtype="f"),
    }


CASES = [masked_logit, untaken_branch, unselected_rows, closed_gate, amplifying_loop]
