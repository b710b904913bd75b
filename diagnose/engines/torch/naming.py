"""Matches the nodes of a traced graph with the module's layers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx

from layerlag.diagnose.engines.torch.layers import Label
from layerlag.diagnose.model.graph import rename_values
from layerlag.diagnose.model.values import Skipped

_SCOPE = re.compile(r"/layerlag(\d+)x")
_PRODUCT = re.compile(r"(bi)?linear|conv(_transpose)?\dd|r?matmul|einsum|tensordot|(b?add)?b?mm")
_LOST = "its result is dropped, or leaves torch on the way to the outputs"


def scope_name(number: int) -> str:
    """The exporter puts the tracer's scopes in the names of the nodes."""
    return f"Layer::layerlag{number}x"


def label_nodes(nodes: Sequence[onnx.NodeProto], labels: Mapping[int, Label]) -> list[Label]:
    """A node from no layer, such as arithmetic on shapes, joins the next layer, or else the last."""
    scopes = (_SCOPE.search(node.name) for node in nodes)
    found = [labels.get(int(scope[1])) if scope else None for scope in scopes]
    following = next(filter(None, reversed(found)), Label("forward", "Identity"))
    return [following := label or following for label in reversed(found)][::-1]


def name_values(graph: onnx.GraphProto, labels: Sequence[Label], results: Sequence[str] = ()) -> None:
    """Call each value after its layer, since a report may show it. The layer's last is `layer.output`.

    The graph's outputs take the names in `results` instead, where those are free.
    """
    seen: Counter[str] = Counter()
    names = {}
    for node, (layer, *_) in zip(reversed(graph.node), reversed(labels), strict=True):
        for value in filter(None, node.output):
            names[value] = f"{layer}.output{seen[layer] or ''}"
            seen[layer] += 1
    taken = {value.name for value in graph.input}
    for output, name in zip(graph.output, results, strict=False):
        if output.name in names and name not in taken:
            names[output.name] = name
            taken.add(name)
    _rename(graph, names)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        rename_values(node, names)


def lost_layers(module: Any, ran: Sequence[Label], traced: Collection[Label]) -> list[Skipped]:
    """Layers with weights, and calls of a matrix product or convolution, that ran but left no node."""
    weighted = {name for name, part in module.named_modules() if next(part.parameters(), None) is not None}
    return [
        Skipped(label.layer, _LOST, has_weights=True)
        for label in ran
        if label not in traced and (label.layer.partition("#")[0] in weighted or _PRODUCT.fullmatch(label.op))
    ]
