"""Wraps a .pt2 or TorchScript program as a module, and loads .pt2 files (see also torchscript.py).

A program can hold any code, so the user must give --trust. Its layers are not torch.nn.Module calls, so
hooks can't see them, and it reports them through `LayerMarks`.
"""

import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.torch.layers import Label, Observer, function_label
from layerlag.diagnose.engines.torch.tensors import is_dense, numpy_dtype, tensors_in
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array


class LayerMarks:
    """Tells an observer where each layer of one run begins and ends."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._seen = observer, Counter[str]()
        self._open: Label | None = None

    def enter(self, label: Label | None) -> None:
        """Ends the current layer, and begins the layer `label` unless that is None."""
        if ended := self._open:
            self._observer.end()
            self._seen[ended.layer] += 1
            count = self._seen[ended.layer]
            self._observer.name(ended if count == 1 else Label(f"{ended.layer}#{count}", ended.op))
        if label:
            self._observer.begin()
        self._open = label


@dataclass(frozen=True)
class LoadedProgram:
    run: Callable[[Mapping[str, Any], LayerMarks | None], Any]  # takes the inputs by name
    # Keyed by their names in the file. Tied tensors are the same object.
    tensors: Mapping[str, Any]
    inputs: Sequence[InputSpec]
    example: Mapping[str, np.ndarray]
    notes: Sequence[str] = ()
    exports: bool = True  # false for TorchScript, which layerlag can't trace to ONNX
    training: bool = False


class Program(torch.nn.Module):  # type: ignore[misc]
    """Holds the program's tensors under their names in the file, and takes each input by keyword."""

    def __init__(self, loaded: LoadedProgram) -> None:
        super().__init__()
        for name, tensor in loaded.tensors.items():
            (self._parameters if isinstance(tensor, torch.nn.Parameter) else self._buffers)[name] = tensor
        self.training = loaded.training
        self._run, self._marks = loaded.run, list[LayerMarks]()

    def forward(self, /, **tensors: Any) -> Any:
        return self._run(tensors, self._marks[-1] if self._marks else None)

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._marks.append(LayerMarks(observer))
        try:
            yield
        finally:
            self._marks.pop().enter(None)


def memory_identity(tensor: Any) -> tuple[object, ...]:
    """A key that is equal for tied tensors."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def name_examples(inputs: Any, names: Sequence[str]) -> Any:
    """Turns each tuple of example arrays into a mapping by input name. A list holds several examples."""
    if isinstance(inputs, list):
        return [name_examples(item, names) for item in inputs]
    values = pytree.tree_leaves(inputs) if isinstance(inputs, tuple) else []
    if not values or any(isinstance(value, str | os.PathLike) for value in values):
        return inputs
    if len(values) > len(names):
        raise LayerlagError(f"The example has {len(values)} values, and the inputs are {listed(names)}.")
    return dict(zip(names, values, strict=False))


def load_exported(checkpoint: Checkpoint) -> LoadedProgram:
    """Loads a .pt2 file from torch.export. Each node of its graph records the module that it came from."""
    from torch.export.passes import move_to_device_pass  # slow to import

    # Given a path, torch would insist on the suffix .pt2.
    with checkpoint.path.open("rb") as file:
        exported = move_to_device_pass(torch.export.load(file), "cpu")
    module = exported.module()
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    stored = pytree.tree_leaves(exported.example_inputs) if exported.example_inputs else []
    given = dict(zip((node.name for node in placeholders), stored, strict=False))
    declared = {node.name: node.meta.get("val") for node in placeholders}
    specs = [_spec(name, value) for name, value in declared.items() if isinstance(value, torch.Tensor)]
    # An argument that is not a tensor keeps the value that it was exported with.
    fixed = {name: given.get(name, value) for name, value in declared.items()}
    layers = _layers(module)

    def run(tensors: Mapping[str, Any], marks: LayerMarks | None) -> Any:
        flat = [tensors.get(name, value) for name, value in fixed.items()]
        if marks:
            return _MarkingInterpreter(module, layers, marks).run(*flat, enable_io_processing=False)
        args, kwargs = pytree.tree_unflatten(flat, exported.call_spec.in_spec)
        return pytree.tree_leaves(module(*args, **kwargs))

    example = {name: np.array(as_array(x)) for name, x in given.items() if torch.is_tensor(x) and is_dense(x)}
    return LoadedProgram(run, _tensors(module, checkpoint), specs, example)


def _spec(name: str, value: Any) -> InputSpec:
    shape = tuple(length if isinstance(length, int) else None for length in value.shape)
    return InputSpec(name, numpy_dtype(value.dtype), shape)


def _tensors(module: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The module's tensor for each name in the file. Tensors that share memory are tied again."""
    tensors, first = {}, dict[object, Any]()
    for name in checkpoint.tensors:
        *parents, key = name.rpartition("/")[2].split(".")
        owner = reduce(lambda part, child: getattr(part, child, None), parents, module)
        if isinstance(tensor := getattr(owner, key, None), torch.Tensor) and is_dense(tensor):
            tensors[name] = first.setdefault(memory_identity(tensor), tensor)
            if type(tensors[name]) is type(tensor):
                setattr(owner, key, tensors[name])
    return tensors


def _is_scope(node: Any) -> bool:
    """Whether the node runs a block, such as one under no_grad, that was exported as a graph of its own."""
    return getattr(node.target, "__name__", "").startswith("wrap_with_")


def _calls(module: Any) -> Iterator[Any]:
    """The nodes that call an operator, including those in the blocks that `_is_scope` finds."""
    for node in module.graph.nodes:
        if _is_scope(node):
            inner = (getattr(module, a.target, None) for a in node.all_input_nodes if a.op == "get_attr")
            yield from _calls(next(part for part in inner if isinstance(part, torch.fx.GraphModule)))
        elif node.op == "call_function" and node.target is not operator.getitem:
            yield node


def _layers(module: Any) -> dict[Any, Label | None]:
    """The label of the layer that begins at each node, or None where a layer only ends.

    A module that calls no other module is one layer.
    """
    stacks = {n: [*(n.meta.get("nn_module_stack") or {"": ("", "")}).items()] for n in _calls(module)}
    parents = {path for stack in stacks.values() for _, (path, _) in stack[:-1]}
    layers: dict[Any, Label | None] = {}
    previous = None
    for node, stack in stacks.items():
        call, (path, kind) = stack[-1]
        if path and path not in parents:
            if call != previous:
                layers[node] = Label(path, str(kind).rpartition(".")[2])
        else:
            op = getattr(node.target, "__name__", "call").partition(".")[0]
            layers[node] = function_label(path, op) if tensors_in(node.meta.get("val")) else None
        previous = call
    return layers


class _MarkingInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs the graph node by node, and reports where each layer begins."""

    def __init__(self, module: Any, layers: Mapping[Any, Label | None], marks: LayerMarks) -> None:
        super().__init__(module)
        self._layers, self._marks, self.extra_traceback = layers, marks, False

    def run_node(self, node: Any) -> Any:
        if node in self._layers:
            self._marks.enter(self._layers[node])
        # Skip the graph's only call of a module. It checks the inputs' shapes, as an earlier run has done.
        if node.op == "call_module" and not node.users:
            return None
        value = super().run_node(node)
        if isinstance(value, torch.fx.GraphModule) and all(map(_is_scope, node.users)):
            return _MarkingInterpreter(value, self._layers, self._marks).run
        return value
