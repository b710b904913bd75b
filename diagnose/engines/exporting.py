"""Our graph as one ONNX file for another engine, with names that lead back to the user's layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx
from google.protobuf.message import EncodeError

from layerlag.diagnose.engines.protocol import CannotRun, EngineNode, Job, Profile
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, standard_op, to_onnx

_NUMBERED = re.compile(r"layerlag(\d+)")


def numbered(graph: Graph) -> Graph:
    """A profile knows a node only by its name, so give each one of its own."""
    nodes = []
    for index, node in enumerate(graph.nodes):
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.name = f"layerlag{index}"
        nodes.append(replace(node, proto=proto))
    return replace(graph, nodes=nodes)


class Export:
    """The model has the shapes of the job's feeds, and a type on each output that ONNX can infer."""

    def __init__(self, job: Job) -> None:
        graph = job.graph()
        inputs = [
            replace(spec, shape=job.feeds[spec.name].shape) if spec.name in job.feeds else spec
            for spec in graph.inputs
        ]
        self.graph = numbered(replace(graph, inputs=inputs))
        try:
            self.model = onnx.shape_inference.infer_shapes(to_onnx(self.graph), data_prop=True)
        except (EncodeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise CannotRun(f"it can't be written as one ONNX file ({error})") from None
        self._makers = {name: at for at, node in enumerate(graph.nodes) for name in node.proto.output}

    def in_users_words(self, message: str) -> str:
        return _NUMBERED.sub(lambda name: self.graph.nodes[int(name[1])].layer, message)

    def profile(self, timed: Iterable[tuple[Sequence[str], str, float]]) -> Profile:
        """From each kernel's names, type and seconds. One that does several layers has all their names."""
        seconds: defaultdict[str, float] = defaultdict(float)
        fused, kernels, owner = {}, [], None
        for names, op_type, time in reversed([*timed]):  # a kernel of the engine's own serves the next one
            parts = [self.graph.nodes[at] for at in sorted({at for n in names for at in self._places(n)})]
            products = [node for node in parts if standard_op(node.proto) in operators.PRODUCTS]
            owner = next((node.layer for node in (*products, *parts)), owner)
            kernels.append(EngineNode(names[0], op_type, time, owner))
            if owner is not None:
                seconds[owner] += time
                fused.update({node.layer: owner for node in parts})
        return Profile(dict(seconds), {k: v for k, v in fused.items() if k not in seconds}, kernels[::-1])

    def _places(self, name: str) -> list[int]:
        """An engine names a kernel after a node, or after a value."""
        return [self._makers[name]] if name in self._makers else [*map(int, _NUMBERED.findall(name)[:1])]
