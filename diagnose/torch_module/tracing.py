"""Records one forward pass as ONNX, with nothing folded, fused or merged, in the module's own names."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch

from layerlag.diagnose.graph import Feeds, InputSpec
from layerlag.diagnose.torch_module.calling import Call, tensors_of
from layerlag.diagnose.torch_module.layers import FunctionCalls, Label, observing_layers
from layerlag.diagnose.torch_module.naming import label_nodes, lost_layers, name_values, scope_name
from layerlag.diagnose.torch_module.source import Trace
from layerlag.diagnose.torch_module.substitutes import SUBSTITUTES
from layerlag.diagnose.torch_module.tensors import stored_tensors, tensors_in

_OPSET = 17
_WEIGHT_PREFIX = "module."


def trace(module: Any, call: Call, feeds: Feeds, path: Path) -> Trace:
    """Call it while `evaluating` the module. Writes the graph, without weights, to `path`."""
    scopes = _Scopes()
    model = _export(_Flat(module, call, list(feeds), scopes), feeds)
    if not any(value.name in feeds for value in model.graph.input):
        raise RuntimeError("no input reaches its outputs through torch's own operations")
    labels = label_nodes(model.graph.node, scopes.labels)
    name_values(model.graph, labels)
    onnx.save(model, path)
    weights = _weights(module, [value.name for value in model.graph.input if value.name not in feeds])
    inputs = [InputSpec(name, array.dtype, array.shape) for name, array in feeds.items()]
    lost = lost_layers(module, [*scopes.labels.values()], set(labels))
    return Trace(path, inputs, [(label.layer, label.op) for label in labels], weights, lost)


class _Scopes:
    """Opens a numbered tracer scope for each layer."""

    def __init__(self) -> None:
        self.labels: dict[int, Label] = {}
        self._count = 0

    def begin(self) -> None:
        self._count += 1
        if state := torch._C._get_tracing_state():
            state.push_scope(scope_name(self._count))

    def end(self) -> None:
        if state := torch._C._get_tracing_state():
            state.pop_scope()

    def name(self, label: Label) -> None:
        self.labels[self._count] = label


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Tensors in and tensors out, which is all that the tracer takes."""

    def __init__(self, module: Any, call: Call, names: list[str], scopes: _Scopes) -> None:
        super().__init__()
        self.module, self.training = module, False
        self._call, self._names, self._scopes = call, names, scopes

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with FunctionCalls(_substituting), observing_layers(self.module, self._scopes):
            result = self._call(self.module, dict(zip(self._names, tensors, strict=True)))
        return tuple(tensors_in(result))


def _substituting(function: Any, args: Any, kwargs: Any) -> Any:
    return SUBSTITUTES.get(function, function)(*args, **kwargs)


def _export(flat: _Flat, feeds: Feeds) -> onnx.ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings(), _quiet_exporter(), _every_buffer_named(flat.module):
        warnings.simplefilter("ignore")
        # The tracing exporter, since the newer one needs more packages and takes far longer.
        torch.onnx.export(
            flat,
            tuple(tensors_of(feeds).values()),
            file,
            input_names=list(feeds),
            opset_version=_OPSET,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    return onnx.load_from_string(file.getvalue())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """When it fails it prints the whole graph from C++, on the stdout where a JSON report belongs."""
    log, torch._C._jit_onnx_log = torch._C._jit_onnx_log, lambda *_: None
    try:
        yield
    finally:
        torch._C._jit_onnx_log = log


@contextmanager
def _every_buffer_named(module: Any) -> Iterator[None]:
    """The tracer knows tensors from the state dict, and makes nameless constants of the others."""
    tables = [part._non_persistent_buffers_set for part in module.modules()]
    hidden = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, names in zip(tables, hidden, strict=True):
            table.update(names)


def _weights(module: Any, values: Sequence[str]) -> dict[str, str]:
    first_names = {id(tensor): name for name, tensor in stored_tensors(module).items()}
    aliases = dict(
        (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    )
    return {value: first_names[id(aliases[value.removeprefix(_WEIGHT_PREFIX)])] for value in values}
