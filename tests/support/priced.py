"""`optimize` in this process, with a price list for a stopwatch, so that its choices are certain."""

from functools import partial

import numpy as np
import onnx
import onnxruntime

from layerlag.diagnose.engines.protocol import Profile
from layerlag.diagnose.experiments.loaded_model import DeployedModel, OnnxModel
from layerlag.diagnose.model.graph import to_onnx
from layerlag.diagnose.model.values import shapes_of
from layerlag.diagnose.optimizing import reporting, search, site_times, trials
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.registry import Rewrite

from support.clock import fake_clock

_UNIT = 1e-4


def by_node(model):
    return len(model.graph.node) + len(model.graph.input)


def price(monkeypatch, cost=by_node, rewrites=None, module=1000, by_size=None):
    """`cost` takes a ModelProto, and `module` is what a torch module costs.

    `by_size` replaces both. It takes the ModelProto, or None for a module, and the first input's shape.
    """

    def seconds(model, feeds):
        if by_size:
            proto = onnx.load(model.path, load_external_data=False) if isinstance(model, OnnxModel) else None
            return by_size(proto, next(iter(feeds.values())).shape) * _UNIT
        if isinstance(model, DeployedModel):
            assert model._deployment._job.threads == 1  # as the export that it is compared with
            return module * _UNIT
        if not isinstance(model, OnnxModel):  # a network that is converted for each shape
            return cost(to_onnx(model._network.lower(shapes_of(feeds)))) * _UNIT
        return cost(onnx.load(model.path, load_external_data=False)) * _UNIT

    fake_clock(monkeypatch, seconds)
    monkeypatch.setattr(site_times, "profiles", lambda _, graphs: [Profile({})] * len(graphs))
    for name in ("optimizing.writing", "optimizing.pipeline"):
        monkeypatch.setattr(f"layerlag.diagnose.{name}.call_in_engine", lambda _, work, *args: work(*args))
    if rewrites is not None:
        for user in (reporting, search, trials):
            monkeypatch.setattr(user, "REWRITES", rewrites)


def swap(old, new, *operands, **traits):
    """A rewrite that puts the operator `new` in place of every `old`."""

    def edit(editor, step):
        editor.replace(step, new, step.proto.input[0], *map(np.asarray, operands))

    def sites(model):
        return [Site([step], partial(edit, step=step)) for step in model.plan.steps if step.op_type == old]

    return Rewrite(sites, f"writing {old} as {new}", **traits)


def operators(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    return [node.op_type for node in model.graph.node]


def run(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options).run(None, feeds)


def lengths(value):
    return [each.dim_param or each.dim_value for each in value.type.tensor_type.shape.dim]


def saved(net, folder, shape=None):
    """A `networks.Net` as a file whose input is declared with `shape`."""
    model = net.proto()
    if shape:
        model.graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "net.onnx")
    return folder / "net.onnx"
