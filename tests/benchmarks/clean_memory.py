"""Time and peak memory of `clean`, with its search and proof, on ONNX models of 0.4 and 4 GB.

python tests/benchmarks/clean_memory.py [FOLDER]     (needs 9 GB there)

Each model has external data, and subnormal weights that the search must find.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper
from processes import PROGRAM, run

WIDTH = 2048
BLOCK = np.random.default_rng(0).standard_normal((256, WIDTH), np.float32) * np.float32((2 / WIDTH) ** 0.5)
Parts = tuple[list[onnx.NodeProto], list[onnx.TensorProto], onnx.ValueInfoProto]
ROWS = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [4, WIDTH])


def store(file: BinaryIO, name: str, shape: tuple[int, int], decayed: bool) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", "weights"), ("offset", file.tell()), ("length", shape[0] * shape[1] * 4)):
        tensor.external_data.add(key=key, value=str(value))
    for seed in range(shape[0] * shape[1] // BLOCK.size):
        block = np.roll(BLOCK, seed * 7 + file.tell() % 1009)
        block[:, :32] *= np.float32(1e-38 if decayed else 1)
        file.write(block.data)
    return tensor


def many_layers(file: BinaryIO, squares: int) -> Parts:
    nodes, weights = [], []
    for n in range(squares):
        weights.append(store(file, f"fc{n}.weight", (WIDTH, WIDTH), decayed=n % 8 == 0))
        nodes += [
            helper.make_node("Gemm", [f"norm{n - 1}" if n else "x", f"fc{n}.weight"], [f"fc{n}"], transB=1),
            helper.make_node("LpNormalization", [f"fc{n}"], [f"norm{n}"]),
        ]
    return nodes, weights, ROWS


def one_product(file: BinaryIO, squares: int) -> Parts:
    head = store(file, "head", (WIDTH, WIDTH * squares), decayed=True)
    return [helper.make_node("MatMul", ["x", "head"], ["y"])], [head], ROWS


def one_table(file: BinaryIO, squares: int) -> Parts:
    weights = [store(file, "table", (WIDTH * squares, WIDTH), True), store(file, "fc", (WIDTH, 256), False)]
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["rows"]),
        helper.make_node("MatMul", ["rows", "fc"], ["y"]),
    ]
    return nodes, weights, helper.make_tensor_value_info("x", onnx.TensorProto.INT64, [1, 16])


def write(folder: Path, build: Callable[[BinaryIO, int], Parts], squares: int) -> Path:
    with (folder / "weights").open("wb") as file:
        nodes, weights, x = build(file, squares)
    graph = helper.make_graph(nodes, "large", [x], [onnx.ValueInfoProto(name=nodes[-1].output[0])], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def measure(build: Callable[[BinaryIO, int], Parts], squares: int) -> float:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        path = write(Path(scratch), build, squares)
        seconds, megabytes = run(PROGRAM, "clean", path, "-o", path.with_name("clean.onnx"))
        size = path.with_name("weights").stat().st_size
    print(f"{build.__name__}, {size / 1e9:.1f} GB: {seconds:.1f} s, {megabytes:.0f} MB (goal: under 300 MB)")
    return seconds


if __name__ == "__main__":
    for build in (many_layers, one_product, one_table):
        small, large = measure(build, 24), measure(build, 240)
        print(f"  10x the size takes {large / small:.1f}x the time (linear: about 10x)")
