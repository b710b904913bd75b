"""A copy of a TorchScript module's graph that says when each layer begins, in whichever branch it takes."""

from collections.abc import Sequence
from typing import Any

import torch

from layerlag.diagnose.engines.torch.layers import Label
from layerlag.diagnose.engines.torch.programs.program import Marks, call_in

# The interpreter reaches Python only through an operator. CONSERVATIVE keeps it from being moved or dropped.
_LIBRARY = torch.library.Library("layerlag", "FRAGMENT")
_LIBRARY.define("mark(str layer, str op) -> ()", alias_analysis="CONSERVATIVE")
_running: list[Marks] = []
_LIBRARY.impl(
    "mark",
    lambda layer, op: _running[-1].enter(Label(layer, op) if op else None),
    "CompositeImplicitAutograd",
)
_NO_LAYER = Label("", "")


class MarkedScript:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._function = torch._C._create_function_from_graph("forward", _marked(module, "", "forward"))

    def __call__(self, args: Sequence[Any], marks: Marks) -> Any:
        _running.append(marks)
        try:
            return self._function(self._module._c, *args)
        finally:
            _running.pop()


def _marked(module: Any, path: str, method: str) -> Any:
    graph = module._c._get_method(method).graph.copy()
    _mark_block(graph, graph.block(), {next(graph.inputs()).unique(): (module, path)}, path)
    return graph


def _mark_block(graph: Any, block: Any, modules: dict[int, tuple[Any, str]], owner: str) -> None:
    """`modules` has the module, with its path, behind each value that is known to be one."""
    for node in [*block.nodes()]:
        kind, inputs = node.kind(), [*node.inputs()]
        part, path = modules.get(inputs[0].unique(), (None, "")) if inputs else (None, "")
        if kind == "prim::GetAttr" and part is not None and node.s("name") in part._modules:
            name = node.s("name")
            modules[node.output().unique()] = part._modules[name], f"{path}.{name}".lstrip(".")
        elif kind == "prim::CallMethod" and part is not None:
            if path and _is_layer(part):
                _surround(graph, node, Label(path, part.original_name))
            else:
                with graph.insert_point_guard(node):
                    (result,) = graph.insertGraph(_marked(part, path, node.s("name")), inputs)
                node.output().replaceAllUsesWith(result)
                node.destroy()
        elif kind in ("prim::If", "prim::Loop", "prim::With"):
            for inner in node.blocks():
                _mark_block(graph, inner, modules, owner)
        elif (op := _operator(node)) and any("Tensor" in str(value.type()) for value in node.outputs()):
            _surround(graph, node, call_in(owner, op))


def _is_layer(part: Any) -> bool:
    """Attention uses its child's weights without calling it, and these children only hold weights."""
    children = {name for name, _ in part.named_children()} - {"_packed_params", "_all_weight_values"}
    return not children or part.original_name == "MultiheadAttention"


def _operator(node: Any) -> str | None:
    space, _, name = node.kind().partition("::")
    if name == "CallFunction":
        return next(node.inputs()).node().s("name")
    if name == "CallMethod":
        return node.s("name")
    return None if space == "prim" or name in ("__getitem__", "append") else name


def _surround(graph: Any, node: Any, label: Label) -> None:
    for said, place in ((label, "insertBefore"), (_NO_LAYER, "insertAfter")):
        with graph.insert_point_guard(node):
            words = [graph.insertConstant(said.layer), graph.insertConstant(said.op)]
        getattr(graph.create("layerlag::mark", words, 0), place)(node)
