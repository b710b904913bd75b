"""Loads a TorchScript file. It runs unoptimised, since the optimiser folds weights into constants."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.arguments import float_dtype
from layerlag.diagnose.engines.torch.layers import WEIGHT_HOLDERS, Label, function_label
from layerlag.diagnose.engines.torch.programs import (
    LayerMarks,
    LoadedProgram,
    memory_identity,
    name_examples,
)
from layerlag.diagnose.engines.torch.tensors import is_dense
from layerlag.diagnose.formats.torchscript import CONSTANT_PREFIX, traced_inputs
from layerlag.diagnose.inputs import Inputs
from layerlag.diagnose.inputs.given import sources
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array

_NUMBERS = {"IntType": np.int64, "FloatType": np.float64, "BoolType": np.bool_}


def load_scripted(checkpoint: Checkpoint, inputs: Inputs, trains: bool) -> LoadedProgram:
    """Loads the file. An optional argument of `forward` is passed only if `inputs` has it."""
    module = torch.jit.load(checkpoint.path, map_location="cpu")
    if not module._c._has_method("forward"):
        raise LayerlagError(f"{checkpoint.path} has no forward method. Wrap it in a module that has one.")
    notes = []
    if not trains and getattr(module, "training", False):
        notes.append("It was saved in training mode, and ran after eval().")
        module.eval()
    arguments = module.forward.schema.arguments[1:]
    offered = {a.name: dict(_flat_parameters(a.name, a.type)) for a in arguments}
    names = [name for leaves in offered.values() for name in leaves]
    found = sources(name_examples(inputs, names), names) if inputs is not None else ()
    given = {name: value for source in found for name, value in source.values.items()}
    fed = {a.name for a in arguments if not a.has_default_value() or given.keys() & offered[a.name]}
    leaves = [leaf for name, held in offered.items() if name in fed for leaf in held.items()]
    graph = module.forward.inlined_graph
    tensors = _attributes(module, checkpoint) | _constants(graph, checkpoint)
    state = _assigned_attributes(module, graph)
    marked = torch._C._create_function_from_graph("forward", _graph_with_marks(module, "", "forward"))

    def run(tensors: Mapping[str, Any], marks: LayerMarks | None) -> Any:
        if torch.jit.is_tracing():
            raise RuntimeError("it is TorchScript")
        for owner, key, value in state:
            owner.setattr(key, value)
        args = [_argument(a.name, a.type, tensors) if a.name in fed else a.default_value for a in arguments]
        try:
            with torch.jit.optimized_execution(False):
                return _run_marked(marked, module, args, marks) if marks else module(*args)
        except (RuntimeError, torch.jit.Error) as error:  # the cause comes after TorchScript's own traceback
            cause = str(error).strip().rpartition("\n")[2]
            raise RuntimeError(cause.removeprefix("RuntimeError: ").removeprefix("builtins.")) from error

    specs, training = _specs(module, checkpoint, leaves, given), getattr(module, "training", False)
    return LoadedProgram(run, tensors, specs, {}, notes, exports=False, training=training)


def _flat_parameters(name: str, kind: Any) -> Iterator[tuple[str, str]]:
    """The name and the kind of each value in a parameter, with a tuple's elements as `name.0` and so on."""
    if kind.kind() == "OptionalType":
        yield from _flat_parameters(name, kind.getElementType())
    elif kind.kind() == "TupleType":
        for at, element in enumerate(kind.elements()):
            yield from _flat_parameters(f"{name}.{at}", element)
    else:
        yield name, kind.kind()


def _argument(name: str, kind: Any, tensors: Mapping[str, Any]) -> Any:
    """Builds the argument from the named tensors: the reverse of `_flat_parameters`."""
    if kind.kind() == "OptionalType":
        return _argument(name, kind.getElementType(), tensors)
    if kind.kind() == "TupleType":
        return tuple(_argument(f"{name}.{at}", item, tensors) for at, item in enumerate(kind.elements()))
    return tensors[name].item() if kind.kind() in _NUMBERS else tensors[name]


def _specs(
    module: Any, checkpoint: Checkpoint, leaves: list[tuple[str, str]], given: Mapping[str, Any]
) -> list[InputSpec]:
    """The program's inputs. Only a file from jit.trace records their types, with example shapes."""
    if len(traced := traced_inputs(checkpoint.path)) == len(leaves):
        pairs = zip(leaves, traced, strict=True)
        return [InputSpec(name, dtype, (None,) * len(shape), shape) for (name, _), (dtype, shape) in pairs]
    first_layer = next((part for part in module.modules() if [*part.parameters(recurse=False)]), module)
    specs = []
    for at, (name, kind) in enumerate(leaves):
        value = given.get(name, None if at else given.get(""))
        if kind in _NUMBERS:
            specs.append(InputSpec(name, np.dtype(_NUMBERS[kind]), ()))
        elif kind != "TensorType":
            raise LayerlagError(
                f"{checkpoint.path} takes {name} as a {kind.removesuffix('Type')}, which --input can't give. "
                "In Python, call diagnose(torch.jit.load(path), example)."
            )
        elif isinstance(value, np.ndarray) and value.dtype.name in ("bool", "int32", "int64"):
            specs.append(InputSpec(name, np.dtype(value.dtype.name), None))
        else:
            is_index = value is None and not at and first_layer.original_name == "Embedding"
            specs.append(InputSpec(name, np.dtype(np.int64) if is_index else float_dtype(module), None))
    return specs


def _attributes(module: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The module's dense tensors by their names in the file. Those that view the same values become one."""
    tensors, first = {}, dict[object, Any]()
    for name in checkpoint.tensors:
        owner, value = None, module._c
        for key in name.split("."):
            owner, value = value, _member(value, key)
        if isinstance(value, torch.Tensor) and is_dense(value):
            own = torch.nn.Parameter(value.data) if value.requires_grad else value
            tensors[name] = first.setdefault(memory_identity(value), own)
            if isinstance(owner, torch._C.ScriptModule):
                owner.setattr(key, tensors[name])
    return tensors


def _member(holder: Any, key: str) -> Any:
    if isinstance(holder, torch._C.ScriptModule):
        return holder.getattr(key) if holder.hasattr(key) else None
    if isinstance(holder, list | tuple | dict):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return next((item for at, item in items if str(at) == key), None)
    return None


def _constants(graph: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The graph's tensor for each constant in the file.

    They are matched by value, because loading drops the constants' indices and merges equal constants.
    """
    loaded = defaultdict(list)
    for node in graph.findAllNodes("prim::Constant"):
        if node.hasAttribute("value") and node.kindOf("value") == "t" and is_dense(tensor := node.t("value")):
            loaded[_identity(as_array(tensor))].append(tensor)
    tensors, shared = {}, dict[object, Any]()
    for name, stored in checkpoint.tensors.items():
        if name.startswith(CONSTANT_PREFIX) and (equal := loaded[key := _identity(stored.load())]):
            tensors[name] = shared.setdefault(key, torch.nn.Parameter(equal[0].data, requires_grad=False))
            for tensor in equal[1:]:
                tensor.data = equal[0].data
    return tensors


def _identity(array: np.ndarray) -> object:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _assigned_attributes(module: Any, graph: Any) -> list[tuple[Any, str, Any]]:
    """The attributes that a call assigns to, with their values in the file. Each run starts from those."""
    keys = {node.s("name") for node in graph.findAllNodes("prim::SetAttr")}
    owners = [part._c for part in module.modules()]
    return [(owner, key, owner.getattr(key)) for owner in owners for key in keys if owner.hasattr(key)]


# TorchScript's interpreter can call Python only through an operator, so one is defined to mark layers.
# CONSERVATIVE keeps the interpreter from moving or dropping its calls.
_LIBRARY = torch.library.Library("layerlag", "FRAGMENT")
_LIBRARY.define("mark(str layer, str op) -> ()", alias_analysis="CONSERVATIVE")
_running: list[LayerMarks] = []
_LIBRARY.impl(
    "mark",
    lambda layer, op: _running[-1].enter(Label(layer, op) if op else None),
    "CompositeImplicitAutograd",
)
_NO_LAYER = Label("", "")


def _run_marked(function: Any, module: Any, args: Sequence[Any], marks: LayerMarks) -> Any:
    _running.append(marks)
    try:
        return function(module._c, *args)
    finally:
        _running.pop()


def _graph_with_marks(module: Any, path: str, method: str) -> Any:
    """A copy of a method's graph that reports where each layer begins, whichever branch it takes."""
    graph = module._c._get_method(method).graph.copy()
    _mark_block(graph, graph.block(), {next(graph.inputs()).unique(): (module, path)}, path)
    return graph


def _mark_block(graph: Any, block: Any, modules: dict[int, tuple[Any, str]], owner: str) -> None:
    """Inlines calls of submodules that have children, and puts marks around each layer.

    `modules` gives the submodule and its path for each graph value that is known to hold one.
    """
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
                    (result,) = graph.insertGraph(_graph_with_marks(part, path, node.s("name")), inputs)
                node.output().replaceAllUsesWith(result)
                node.destroy()
        elif kind in ("prim::If", "prim::Loop", "prim::With"):
            for inner in node.blocks():
                _mark_block(graph, inner, modules, owner)
        elif (op := _operator(node)) and any("Tensor" in str(value.type()) for value in node.outputs()):
            _surround(graph, node, function_label(owner, op))


def _is_layer(part: Any) -> bool:
    """MultiheadAttention is one layer: it reads its child's weights, and never calls the child."""
    children = {name for name, _ in part.named_children()} - WEIGHT_HOLDERS
    return not children or part.original_name == "MultiheadAttention"


def _operator(node: Any) -> str | None:
    space, _, name = node.kind().partition("::")
    if name == "CallFunction":
        return next(node.inputs()).node().s("name")
    if name == "CallMethod":
        return node.s("name")
    return None if space == "prim" or name in ("__getitem__", "append") else name


def _surround(graph: Any, node: Any, label: Label) -> None:
    for mark, place in ((label, "insertBefore"), (_NO_LAYER, "insertAfter")):
        with graph.insert_point_guard(node):
            words = [graph.insertConstant(mark.layer), graph.insertConstant(mark.op)]
        getattr(graph.create("layerlag::mark", words, 0), place)(node)
