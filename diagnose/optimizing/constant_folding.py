"""Replaces the nodes of a torch export that read only constants by their results.

onnxruntime does the same when it loads a file, but tools that read the file don't. Its quantiser, for one,
skips a MatMul whose weights come through a Transpose, which is how torch traces every Linear layer.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.plan import make_plan
from layerlag.diagnose.execution.steps import NodeFailed
from layerlag.diagnose.model.graph import Constant, Graph, attribute, values_read
from layerlag.diagnose.rewrites.structure import tidied

# To keep the file small, a node is not folded if its result has more values than both this and its operands.
_LARGEST_EXPANSION = 1 << 16


def with_constants_folded(graph: Graph) -> Graph:
    graph = tidied(graph)
    known, constants, nodes = make_plan(graph, folds=False).constants, dict(graph.constants), []
    for node in graph.nodes:
        proto, results = node.proto, dict[str, Constant]()
        reads, writes = values_read(proto), [*filter(None, proto.output)]
        if (
            all(name in constants for name in reads)
            and writes[0] in known
            and {*writes}.isdisjoint(graph.outputs)
        ):
            if proto.op_type == "Transpose":
                results = {writes[0]: _transposed(constants[reads[0]], attribute(proto, "perm"))}
            else:
                limit = max(_LARGEST_EXPANSION, sum(math.prod(known.shape(name)) for name in reads))
                with suppress(CannotRun, NodeFailed):
                    values = {name: known.value(name) for name in writes}
                    if all(isinstance(x, np.ndarray) and x.size <= limit for x in values.values()):
                        results = {name: Constant(x.copy) for name, x in values.items()}
        constants |= results
        nodes += [] if results else [node]
    return tidied(replace(graph, nodes=nodes, constants=constants))


def _transposed(source: Constant, order: Sequence[int] | None) -> Constant:
    """A lazy transpose. It keeps the source tensor's name, by which its tiny values are later zeroed."""
    load = partial(_load_transposed, source.load, order)
    if not source.stored:
        return Constant(load, source.tensor)
    shape = tuple(source.shape[axis] for axis in order) if order else source.shape[::-1]
    return Constant(load, source.tensor, replace(source.stored, part=None), shape)


def _load_transposed(load: Callable[[], np.ndarray], order: Sequence[int] | None) -> np.ndarray:
    return np.ascontiguousarray(load().transpose(order))
