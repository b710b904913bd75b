"""Runs lowered graphs in onnxruntime, and compares them with a reference."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from layerlag.diagnose.model.graph import to_onnx
from layerlag.kernels.fpmode import flush_mode, get_flush


def lower(reader, graph_file, weights_file=None, **shapes):
    """`reader` is a format's module. Inputs that have no shape here get their usual one."""
    network = reader.read_model(graph_file, reader.read(weights_file) if weights_file else None).network
    return network.lower({spec.name: shapes.get(spec.name, spec.usual_shape) for spec in network.inputs})


def run(graph, *inputs):
    feeds = {spec.name: array for spec, array in zip(graph.inputs, inputs, strict=True)}
    return _session(graph, onnxruntime.SessionOptions()).run(None, feeds)


def optimised_operators(graph):
    """How many nodes of each type remain once the runtime has folded and fused, on any CPU."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        _session(graph, options)
        return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def assert_matches(actual, expected):
    """Within 1e-4 of each output's largest magnitude."""
    assert [output.shape for output in actual] == [output.shape for output in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def _session(graph, options):
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    with flush_mode(get_flush()):  # a process's first session sets the mode
        return onnxruntime.InferenceSession(to_onnx(graph).SerializeToString(), options)
