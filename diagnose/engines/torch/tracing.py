"""Records one forward pass as an ONNX graph under the module's own layer names, with no constant folding."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import torch

from layerlag.diagnose.engines.live_source import OpenAxes, Trace
from layerlag.diagnose.engines.torch.arguments import Arguments, tensors_of
from layerlag.diagnose.engines.torch.conversions import ConversionRecorder, untraced
from layerlag.diagnose.engines.torch.layers import Label, observe_layers
from layerlag.diagnose.engines.torch.substitutes import substitutions
from layerlag.diagnose.engines.torch.tensors import numpy_dtype, plain_tensors, stored_tensors, tensors_in
from layerlag.diagnose.model.graph import rename_values
from layerlag.diagnose.model.values import Feeds, InputSpec, Skipped

_OPSET = 17
_WEIGHT_PREFIX = "module."
_SCOPE = re.compile(r"/layerlag(\d+)x")
_PRODUCT = re.compile(r"(bi)?linear|conv(_transpose)?\dd|r?matmul|einsum|tensordot|(b?add)?b?mm")
_LOST = "its result is unused, or passes through code outside torch on the way to the outputs"


def trace(module: Any, call: Arguments, feeds: Feeds, path: Path, open_axes: OpenAxes | None = None) -> Trace:
    """Writes the graph, without its weights, to `path`. Call this only inside `snapshot.borrow`.

    `open_axes`, the dynamic axes of each input, is given for a graph that will be deployed. The outputs are
    then named after the module's results. Extra outputs follow them, which show whether a tensor that the
    module converted to a Python value, as in `if x.sum() > 0`, differs from the traced one.
    """
    scopes = _LayerScopes()
    stored = stored_tensors(module)
    aliases = _name_every_tensor(module)
    recorder = ConversionRecorder(_FlatModule.forward.__code__)
    flat = _FlatModule(module, call, list(feeds), scopes, None if open_axes is None else recorder)
    model = _export(flat, feeds, open_axes or {})
    if not any(value.name in feeds for value in model.graph.input):
        raise RuntimeError("no input reaches its outputs through torch's own operations")
    labels = _label_nodes(model.graph.node, scopes.labels)
    _name_values(model.graph, labels, () if open_axes is None else flat.results)
    onnx.save(model, path)
    first_names = {id(tensor): name for name, tensor in stored.items()}
    weights = {
        value.name: first_names[id(aliases[value.name.removeprefix(_WEIGHT_PREFIX)])]
        for value in model.graph.input
        if value.name not in feeds
    }
    inputs = [InputSpec(name, array.dtype, array.shape) for name, array in feeds.items()]
    names = [value.name for value in model.graph.output]
    outputs = [replace(spec, name=name) for spec, name in zip(flat.outputs, names, strict=False)]
    conversions = dict(zip(names[len(outputs) :], recorder.conversions, strict=True))
    lost = _lost_layers(module, [*scopes.labels.values()], set(labels))
    layers = [(label.layer, label.op) for label in labels]
    return Trace(path, inputs, layers, weights, lost, outputs, conversions)


class _LayerScopes:
    """A layer observer that opens a numbered tracer scope for each layer. Scopes show in the nodes' names."""

    def __init__(self) -> None:
        self.labels: dict[int, Label] = {}
        self._count = 0

    def begin(self) -> None:
        self._count += 1
        if state := torch._C._get_tracing_state():
            state.push_scope(f"Layer::layerlag{self._count}x")

    def end(self) -> None:
        if state := torch._C._get_tracing_state():
            state.pop_scope()

    def name(self, label: Label) -> None:
        self.labels[self._count] = label


class _FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Wraps a module so that it takes and returns only tensors, as the tracer requires."""

    def __init__(
        self,
        module: Any,
        call: Arguments,
        names: list[str],
        scopes: _LayerScopes,
        recorder: ConversionRecorder | None,
    ) -> None:
        super().__init__()
        self.module, self.training = module, False
        self._call, self._names, self._scopes, self._recorder = call, names, scopes, recorder

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with (
            self._recorder.recording() if self._recorder else nullcontext(),
            substitutions(for_deployment=self._recorder is not None),
            observe_layers(self.module, self._scopes),
        ):
            result = self._call(self.module, dict(zip(self._names, tensors, strict=True)))
        self.results = _result_names(result, "output")
        outputs = tensors_in(result)
        with untraced():
            self.outputs = [InputSpec("", numpy_dtype(x.dtype), None, tuple(x.shape)) for x in outputs]
        return *outputs, *(self._recorder.tests if self._recorder else ())


def _result_names(result: Any, name: str) -> list[str]:
    """A name for each tensor: its key in a mapping, such as `logits`, or else `name`, numbered if need be.

    A key that several nested mappings share gets its outer key in front: `text_model_output.pooler_output`.
    """
    if isinstance(result, Mapping):
        found = [(str(key), each) for key, item in result.items() for each in _result_names(item, str(key))]
        uses = Counter(each for _, each in found)
        return [f"{key}.{each}" if uses[each] > 1 and each != key else each for key, each in found]
    count = len(list(tensors_in(result)))
    return [f"{name}_{index}" if count > 1 else name for index in range(count)]


def _export(flat: _FlatModule, feeds: Feeds, open_axes: OpenAxes) -> onnx.ModelProto:
    file = io.BytesIO()
    # The patch stops the exporter from merging repeated work, and from printing the graph when it fails.
    without_merging = patch.multiple(torch._C, _jit_pass_cse=lambda *_: None, _jit_onnx_log=lambda *_: None)
    with warnings.catch_warnings(action="ignore"), without_merging:
        # dynamo=False picks the tracing exporter. The newer one needs more packages and takes far longer.
        torch.onnx.export(
            flat,
            tuple(tensors_of(feeds).values()),
            file,
            input_names=list(feeds),
            dynamic_axes={name: list(axes) for name, axes in open_axes.items()},
            opset_version=_OPSET,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    return onnx.load_from_string(file.getvalue())


def _name_every_tensor(module: Any) -> dict[str, Any]:
    """Registers each of the module's tensors in its state dict, and returns each under all of its names.

    The tracer makes a nameless constant of an unregistered tensor. `snapshot.borrow` undoes the registration.
    """
    for part in module.modules():
        part._non_persistent_buffers_set.clear()
        # The buffers get other names, since `forward` may assign anything to the plain attributes.
        part._buffers.update({f"layerlag_{name}": tensor for name, tensor in plain_tensors(part).items()})
    return dict(
        (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    )


def _label_nodes(nodes: Sequence[onnx.NodeProto], labels: Mapping[int, Label]) -> list[Label]:
    """The layer of each node. A node outside any layer, such as arithmetic on sizes, joins the next one."""
    scopes = (_SCOPE.search(node.name) for node in nodes)
    found = [labels.get(int(scope[1])) if scope else None for scope in scopes]
    following = next(filter(None, reversed(found)), Label("forward", "Identity"))
    return [following := label or following for label in reversed(found)][::-1]


def _name_values(graph: onnx.GraphProto, labels: Sequence[Label], results: Sequence[str] = ()) -> None:
    """Names each value after its layer, since a report may show it. A layer's last value is `<layer>.output`.

    The graph's outputs take the names in `results` instead, where those are not in use.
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
    for output in graph.output:
        output.name = names.get(output.name, output.name)
    for node in graph.node:
        rename_values(node, names)


def _lost_layers(module: Any, ran: Sequence[Label], traced: Collection[Label]) -> list[Skipped]:
    """Layers with weights, and calls of a matrix product or convolution, that ran but left no node."""
    weighted = {name for name, part in module.named_modules() if next(part.parameters(), None) is not None}
    return [
        Skipped(label.layer, _LOST, has_weights=True)
        for label in ran
        if label not in traced and (label.layer.partition("#")[0] in weighted or _PRODUCT.fullmatch(label.op))
    ]
