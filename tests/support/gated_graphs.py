"""Seeded graphs that mix decayed layers with paths that the sample leaves closed."""

import numpy as np
from onnx import TensorProto, helper

from support.nets import Case, Net

C, ROWS, WORDS = 32, 8, 60


class Maze(Net):
    """`decayed` has the tensors that are plainly dead. `unseen` opens every path that the sample shuts."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.pattern = self.rng.choice([-1, 1], C).astype("f")
        self.decayed: set[str] = set()
        self.sample = self.feeds(False)

    def feeds(self, opened: bool) -> dict[str, np.ndarray]:
        x = self.normal(ROWS, C)
        return {
            "x": (np.abs(x) + 1) * self.pattern if opened else x,
            "flag": np.array(opened),
            "mask": np.full((ROWS, 1), opened, "f"),
            "ids": self.rng.integers(WORDS // 2, size=ROWS) + opened * WORDS // 2,
            "steps": np.array(120 if opened else 2),
        }

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def ints(self, *values: int) -> str:
        return self.weight(values, "i8")

    def ordinary(self, x: str) -> str:
        """A residual block with dead channels."""
        h, w = self.dense(x, C, C)
        self.weights[w][:, : C // 4] *= 1e-39
        if all(
            node.op_type not in ("Loop", "RNN", "Scan") for node in self.nodes
        ):  # after one, x may have any size
            self.decayed.add(w)
        h = self.op(self.pick(["Relu", "Tanh", "LeakyRelu", "Elu", "Softsign", "HardSwish", "Abs"]), h)
        y = self.op("Add", x, self.dense(h, C, C)[0])
        return self.pick([y, self.op("LayerNormalization", y, self.weight(np.ones(C))), self.op("Tanh", y)])

    def faint(self) -> tuple[str, str]:
        """A signal at the edge of the subnormal range, and the gain that restores it."""
        side, w = self.dense("x", C, C)
        self.weights[w] *= 1e-37
        return side, self.weight(1e37)

    def score(self) -> str:
        """Negative on the sample, and above 1 on the unseen input."""
        return self.op("ReduceMin", self.op("Mul", "x", self.weight(self.pattern)), axes=[1])

    def hidden(self, kind: str) -> str:
        """A term that is nothing on the sample."""
        return HIDDEN[kind](self)

    def finish(self, y: str) -> Case:
        mask = np.where(self.rng.random(C) < self.pick([0, 0.05, 0.8]), self.pick([-1e4, -1e9]), 0)
        y = self.op("Add", y, self.weight(mask))
        return self.case(y, self.sample, unseen=self.feeds(True))


def _gated(make_gate):
    def build(net: Maze) -> str:
        side, gain = net.faint()
        factors = [make_gate(net), gain]
        first, second = factors[:: net.pick([1, -1])]
        return net.op("Mul", net.op("Mul", side, first), second)

    return build


def _selected(net: Maze) -> str:
    side, gain = net.faint()
    return net.op("Mul", net.op("Where", "flag", side, net.weight(0)), gain)


def _bias_shut(net: Maze) -> str:
    side, gain = net.faint()
    shift = net.op("Mul", net.op("Sub", "mask", net.weight(1)), net.weight(1e-30))
    return net.op("Mul", net.op("Relu", net.op("Add", side, shift)), gain)


def _behind_a_signal(net: Maze) -> str:
    """The sample's signal hides the faint one, until a mask takes it away."""
    side, _ = net.faint()
    kept = net.op("Mul", "x", net.op("Sub", net.weight(1), "mask"))
    total = net.op("Add", kept, net.op("Mul", side, net.weight(1e20)))
    return net.op("LpNormalization", total, p=1)


def _behind_a_saturated_gate(net: Maze) -> str:
    kept = net.op("Mul", "x", net.op("Sub", net.weight(1), net.op("Sigmoid", _steep(net))))
    return net.op(
        "LpNormalization", net.op("Add", kept, net.op("Mul", net.faint()[0], net.weight(1e20))), p=1
    )


def _expert(net: Maze) -> str:
    logits = net.op("Mul", _steep(net), net.weight([1, 0, -1, -2]))
    return net.op("Slice", net.op("Softmax", logits), net.ints(0), net.ints(1), net.ints(1))


def _recurrence(net: Maze) -> str:
    """The state doubles at each step, and the unseen input takes more steps."""
    length = net.op("Concat", net.op("Unsqueeze", "steps", net.ints(0)), net.ints(1, 1), axis=0)
    sequence = net.op("Expand", net.faint()[0], length)
    weights = (net.weight(gain * np.eye(C)[None]) for gain in (1, 2))
    states = net.op("RNN", sequence, *weights, hidden_size=C, activations=["Relu"])
    return net.op("ReduceMax", states, axes=[0, 1], keepdims=0)


def _scan(net: Maze) -> str:
    length = net.op("Concat", net.op("Unsqueeze", "steps", net.ints(0)), net.ints(1), axis=0)
    arguments = tuple(
        helper.make_tensor_value_info(*kind) for kind in (("s", 1, [ROWS, C]), ("gain", 1, [1]))
    )
    body = net.branch(lambda: [net.op("Mul", "s", "gain")], arguments)
    return net.op(
        "Scan", net.faint()[0], net.op("Expand", net.weight(2), length), body=body, num_scan_inputs=1
    )


def _branch(net: Maze) -> str:
    side, gain = net.faint()
    return net.op(
        "If",
        "flag",
        then_branch=net.branch(lambda: [net.op("Mul", side, gain)]),
        else_branch=net.branch(lambda: [net.op("Relu", side)]),
    )


def _loop(net: Maze) -> str:
    side, _ = net.faint()
    kinds = (("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("v", TensorProto.FLOAT, [ROWS, C]))
    arguments = tuple(helper.make_tensor_value_info(*kind) for kind in kinds)
    grow = net.pick([("Add", "v"), ("MatMul", net.weight(2 * np.eye(C)[::-1]))])
    body = net.branch(lambda: [net.op("Identity", "go"), net.op(grow[0], "v", grow[1])], arguments)
    return net.op("Loop", "steps", "", side, body=body)


def _rows(look_up):
    def build(net: Maze) -> str:
        table = net.weight(net.normal(WORDS, C))
        net.weights[table][WORDS // 2 :] *= 1e-17
        net.weights[table][: WORDS // 2, :4] *= 1e-16
        rows = net.op("LpNormalization", look_up(net, table), p=2)
        y, w = net.dense(rows, C, C)
        net.weights[w][:4, :4] = 1e-23
        return y

    return build


def _one_hot(net: Maze, table: str) -> str:
    return net.op("MatMul", net.op("OneHot", "ids", net.weight(WORDS, "i8"), net.weight([0, 1])), table)


def _sign(net: Maze) -> str:
    return net.op("Mul", net.op("Sign", net.faint()[0]), "mask")


def _steep(net: Maze) -> str:
    return net.op("Mul", net.score(), net.weight(200))


HIDDEN = {
    "relu": _gated(lambda net: net.op("Relu", net.score())),
    "clip": _gated(lambda net: net.op("Clip", net.score(), net.weight(0), net.weight(1))),
    "max": _gated(lambda net: net.op("Max", net.score(), net.weight(np.zeros(C)))),
    "thresholded": _gated(lambda net: net.op("ThresholdedRelu", net.score(), alpha=0.9)),
    "sigmoid": _gated(lambda net: net.op("Sigmoid", _steep(net))),
    "hard sigmoid": _gated(lambda net: net.op("HardSigmoid", _steep(net))),
    "comparison": _gated(lambda net: net.op("Cast", net.op("Greater", net.score(), net.weight(0)), to=1)),
    "flag": _gated(lambda net: net.op("Cast", "flag", to=1)),
    "mask": _gated(lambda net: "mask"),
    "where": _selected,
    "bias": _bias_shut,
    "behind a signal": _behind_a_signal,
    "behind a saturated gate": _behind_a_saturated_gate,
    "expert": _gated(_expert),
    "exp": _gated(lambda net: net.op("Exp", net.op("Min", _steep(net), net.weight(0)))),
    "recurrence": _recurrence,
    "scan": _scan,
    "sign": _sign,
    "branch": _branch,
    "loop": _loop,
    "gather": _rows(lambda net, table: net.op("Gather", table, "ids")),
    "gather nd": _rows(lambda net, table: net.op("GatherND", table, net.op("Unsqueeze", "ids", net.ints(1)))),
    "one hot": _rows(_one_hot),
}


def maze(seed: int, kinds: list[str] | None = None) -> tuple[Case, set[str]]:
    """The case, and the tensors that must be cleaned all the same."""
    net, x = Maze(seed), "x"
    for kind in kinds or [net.pick(list(HIDDEN)) for _ in range(net.rng.integers(1, 4))]:
        x = net.op("Add", net.ordinary(x), net.hidden(kind))
    return net.finish(net.ordinary(x) if seed % 2 else x), net.decayed
