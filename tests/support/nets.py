"""A small ONNX builder for seeded cases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    causes: set[str] = field(default_factory=set)  # naming any of these first is right
    unseen: dict[str, np.ndarray] = field(default_factory=dict)  # never shown to the product

    def write(self, folder: Path) -> tuple[Path, Path]:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "net.onnx")
        np.savez(folder / "inputs.npz", **self.inputs)
        if self.unseen:
            np.savez(folder / "unseen.npz", **self.unseen)
        return folder / "net.onnx", folder / "inputs.npz"


class Net:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}

    def name(self, stem: str) -> str:
        return f"{stem}_{self.rng.integers(1 << 24):x}"

    def normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return (self.rng.standard_normal(shape) * scale).astype("f")

    def weight(self, values: object, dtype: str = "f") -> str:
        name = self.name("w")
        self.weights[name] = np.array(values, dtype)
        return name

    def op(self, kind: str, *inputs: str, **attributes: object) -> str:
        output = self.name("t")
        self.nodes.append(helper.make_node(kind, inputs, [output], self.name(kind), **attributes))
        return output

    def conv(self, x: str, cin: int, cout: int, k: int = 3, group: int = 1) -> tuple[str, str]:
        w = self.weight(self.normal(cout, cin // group, k, k, scale=(cin // group * k * k) ** -0.5))
        return self.op("Conv", x, w, kernel_shape=[k, k], pads=[k // 2] * 4, group=group), w

    def dense(self, x: str, cin: int, cout: int) -> tuple[str, str]:
        w = self.weight(self.normal(cin, cout, scale=cin**-0.5))
        return self.op("MatMul", x, w), w

    def norm(self, x: str, c: int) -> tuple[str, str]:
        gamma = self.weight(self.rng.uniform(0.5, 1.5, c))
        rest = [self.weight(v) for v in (np.zeros(c), np.zeros(c), self.rng.uniform(0.5, 1.5, c))]
        return self.op("BatchNormalization", x, gamma, *rest), gamma

    def branch(
        self, build: Callable[[], list[str]], inputs: tuple[onnx.ValueInfoProto, ...] = ()
    ) -> onnx.GraphProto:
        """The nodes that `build` adds, as a subgraph whose outputs it returns."""
        outer, self.nodes = self.nodes, []
        outputs = [helper.make_empty_tensor_value_info(name) for name in build()]
        graph, self.nodes = helper.make_graph(self.nodes, self.name("body"), inputs, outputs), outer
        return graph

    def case(self, outputs: str | list[str], inputs: dict[str, np.ndarray], **known: object) -> Case:
        graph = helper.make_graph(
            self.nodes,
            "net",
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in inputs.items()
            ],
            [
                helper.make_empty_tensor_value_info(name)
                for name in ([outputs] if isinstance(outputs, str) else outputs)
            ],
            [numpy_helper.from_array(v, k) for k, v in self.weights.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return Case(onnx.shape_inference.infer_shapes(model), inputs, **known)
