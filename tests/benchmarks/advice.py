"""Follows the `unfused-batchnorm` advice on an ONNX file, and times the whole model before and after.

    python tests/benchmarks/advice.py MODEL.onnx INPUTS.npz

The edit shares no code with layerlag's own trial. It folds runs of Mul, Div and Add by one number into the
convolution that they follow or feed, which is what the advice comes to for the PP-OCRv4 recogniser.
"""

import os
import sys
from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose import diagnose
from layerlag.probes.timing import stopwatch, time_paired


class Folder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in (node for node in graph.node if node.op_type == "Constant"):
            self.stored[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        self.writers = {name: node for node in graph.node for name in node.output}
        self.reads = Counter(
            [*(name for node in graph.node for name in node.input), *(o.name for o in graph.output)]
        )

    def fold(self) -> None:
        for node in self.graph.node:
            if (step := self.affine(node)) and self.is_private_conv(step[0]):
                self.scale_outputs(self.writers[step[0]], *step[1:])
                node.CopyFrom(helper.make_node("Identity", step[:1], node.output))
                self.writers[node.output[0]] = self.writers[step[0]]
        for node in self.graph.node:
            if node.op_type == "Conv" and node.input[1] in self.stored:
                self.scale_inputs(node)

    def affine(self, node: onnx.NodeProto) -> tuple[str, float, float] | None:
        """The node as its input, a scale and a shift."""
        numbers = [name for name in node.input if name in self.stored and self.stored[name].size == 1]
        if (
            len(numbers) != 1
            or node.op_type not in ("Add", "Div", "Mul")
            or (node.op_type == "Div" and numbers[0] == node.input[0])
        ):
            return None
        value, (source,) = self.stored[numbers[0]].item(), set(node.input) - set(numbers)
        return source, *(
            (1, value) if node.op_type == "Add" else (value if node.op_type == "Mul" else 1 / value, 0)
        )

    def is_private_conv(self, name: str) -> bool:
        return self.reads[name] == 1 and name in self.writers and self.writers[name].op_type == "Conv"

    def scale_outputs(self, conv: onnx.NodeProto, scale: float, shift: float) -> None:
        weight, bias = self.weights(conv)
        conv.input[1:] = self.store(weight * scale), self.store(bias * scale + shift)

    def scale_inputs(self, conv: onnx.NodeProto) -> None:
        scale, shift, name, run = 1.0, 0.0, conv.input[0], []
        while self.reads[name] == 1 and name in self.writers and (step := self.affine(self.writers[name])):
            run.append(self.writers[name])
            name, scale, shift = step[0], scale * step[1], shift + scale * step[2]
        if not run:
            return
        weight, bias = self.weights(conv)
        for node in run:
            node.CopyFrom(helper.make_node("Identity", [name], node.output))
        if any(attribute.name == "pads" and any(attribute.ints) for attribute in conv.attribute):
            run[0].CopyFrom(
                helper.make_node("Add", [name, self.store(np.array(shift / scale))], run[0].output)
            )
        else:
            bias = bias + shift * weight.sum(axis=(1, 2, 3))
        conv.input[1:] = self.store(weight * scale), self.store(bias)

    def weights(self, conv: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray]:
        weight = self.stored[conv.input[1]]
        return weight, self.stored[conv.input[2]] if conv.input[2:] else np.zeros(len(weight))

    def store(self, value: np.ndarray) -> str:
        self.stored[name := f"folded{len(self.stored)}"] = value.astype(np.float32)
        self.graph.initializer.append(numpy_helper.from_array(self.stored[name], name))
        return name


def main(path: str, inputs: str) -> None:
    advice = [finding for finding in diagnose(path, inputs).findings if finding.severity == "advice"]
    print(f"top advice: {advice[0].code}: {advice[0].message}" if advice else "no advice")
    folded, feeds = onnx.load(path), dict(np.load(inputs))
    Folder(folded.graph).fold()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # as in layerlag's workers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    before, after = (
        onnxruntime.InferenceSession(each, options) for each in (path, folded.SerializeToString())
    )
    old, new = before.run(None, feeds)[0], after.run(None, feeds)[0]
    arms = {
        "before": stopwatch(lambda: before.run(None, feeds)),
        "after": stopwatch(lambda: after.run(None, feeds)),
    }
    timings = time_paired(arms, budget=10)
    ratio = timings.ratio("before", "after")
    print(
        f"applied: {timings.seconds('before') * 1e3:.1f} ms to {timings.seconds('after') * 1e3:.1f} ms, "
        f"{ratio.value:.2f}× ({ratio.low:.2f} to {ratio.high:.2f}), "
        f"relative error {np.abs(old - new).max() / np.abs(old).max():.0e}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
