"""The user's model as the search needs it: a graph to start from, its interface, and a way to run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.shapes import infer_values
from layerlag.diagnose.execution.subject import Subject
from layerlag.diagnose.formats.onnx.saving import save, shell_of
from layerlag.diagnose.model.graph import Graph, to_onnx
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.diagnose.optimizing.dimensions import opened
from layerlag.diagnose.optimizing.running import Running, RunningFile, RunningModule, shapes_of
from layerlag.kernels.errors import LayerlagError

_AXIS_NAMES = {4: ("batch", "channels", "height", "width"), 2: ("batch", "length")}
# No layer's width is likely to be this, so an output's axis of this length is the batch.
_TELLTALE_BATCH = 1009


@dataclass(frozen=True)
class Original:
    graph: Graph
    shell: onnx.ModelProto
    load: Callable[[], Running]
    baseline: str  # what `load` gives, in words
    notes: Sequence[str] = ()


def original_of(subject: Subject, engine: str, feeds: Feeds, folder: Path) -> Original:
    source, network = subject.source, subject.network
    if subject.model.checkpoint.format == "onnx":
        graph, load = network.lower(shapes_of(feeds)), partial(RunningFile, engine, network.path)
        return Original(graph, shell_of(network.path), load, f"the original in {engine}")
    if source.is_live:
        graph = network.lower(shapes_of(feeds))
        notes = ["The export's input shapes are fixed at those of the first input."]
        module = Subject(source)
        baseline = f"the module in {module.engine}"
        return Original(graph, _shell(graph), lambda: RunningModule(module.deployed()), baseline, notes)
    graph, notes = opened(network, shapes_of(feeds))
    converted = partial(RunningFile, engine, partial(_converted, subject, folder))
    return Original(graph, _shell(graph), converted, f"its plain conversion to ONNX, in {engine}", notes)


def with_outputs_typed(shell: onnx.ModelProto, values: Sequence[Any], anew: bool = False) -> onnx.ModelProto:
    """onnx's checker wants a type and a rank for every output. `anew` forgets the declared lengths."""
    typed = onnx.ModelProto.FromString(shell.SerializeToString())
    for output, value in zip(typed.graph.output, values, strict=False):
        if isinstance(value, np.ndarray) and (anew or not output.type.tensor_type.HasField("shape")):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(element, [None] * value.ndim))
    return typed


def _converted(subject: Subject, folder: Path, feeds: Feeds) -> Path:
    path = folder / f"plain-{hash(tuple(shapes_of(feeds).items())):x}.onnx"
    if not path.exists():
        try:
            graph = subject.network.lower(shapes_of(feeds))
        except LayerlagError as error:
            raise CannotRun(str(error)) from None
        save(graph, _shell(graph), path, apart=True)
    return path


def _shell(graph: Graph) -> onnx.ModelProto:
    shell = to_onnx(replace(graph, nodes=[], constants={}, opsets={}, functions=()))
    shell.producer_name, shell.graph.name = "layerlag", "model"
    for value in shell.graph.input:
        lengths = value.type.tensor_type.shape.dim
        names = _AXIS_NAMES.get(len(lengths), ("batch", *(f"axis_{i}" for i in range(1, len(lengths)))))
        for axis, length in enumerate(lengths):
            if not length.dim_value:
                alone = not axis or len(graph.inputs) == 1
                length.dim_param = names[axis] if alone else f"{value.name}_{names[axis]}"
    known = infer_values(graph, Constants(graph.constants), [*map(_at_telltale_batch, graph.inputs)])
    open_only = infer_values(graph, Constants(graph.constants), graph.inputs)
    for output in (output for output in shell.graph.output if output.name in known.keys() & open_only):
        spec = known[output.name]
        pairs = zip(open_only[output.name].shape or (), spec.shape or (), strict=False)
        shape = [fixed or ("batch" if length == _TELLTALE_BATCH else None) for fixed, length in pairs]
        output.type.CopyFrom(
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), shape)
        )
    return shell


def _at_telltale_batch(spec: InputSpec) -> InputSpec:
    return replace(spec, shape=(spec.shape[0] or _TELLTALE_BATCH, *spec.shape[1:])) if spec.shape else spec
