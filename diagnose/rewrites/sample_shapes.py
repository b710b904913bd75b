"""Finds the type and shape of every value on one sample input, by running steps (operators) in onnxruntime.

ONNX's own shape inference fails on many real models, and running the whole model after every rewrite would be
slow. So a value is really computed only if its contents may affect a shape, as is assumed for the inputs of
any operator not listed below. Other values are replaced by ones, and small results are cached. An InputSpec
(a dtype and a shape) stands for a value whose contents don't matter.
"""

from collections.abc import Hashable, Mapping, Sequence, Set
from weakref import WeakKeyDictionary

import numpy as np

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Executor, NodeFailed, Step, Value
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.kernels.errors import LayerlagError

# The output shapes of these operators depend on the contents of none of their inputs.
_BY_SHAPES = operators.PRODUCTS | operators.ACTIVATIONS | operators.COMPARISONS
_BY_SHAPES |= operators.names(
    "Abs Add ArgMax AveragePool BatchNormalization Cast Concat DepthToSpace Div Einsum Elu Erf Exp Flatten"
    " Gelu GlobalAveragePool GlobalMaxPool HardSwish Identity InstanceNormalization LayerNormalization Log"
    " LogSoftmax Max MaxPool Min Mish Mul Neg PRelu Pow Reciprocal Softmax Softplus Sqrt Sub Sum"
    " Transpose Where"
)
# The output shapes of these depend on the contents of every input but the first, such as axes or bounds.
_BY_SETTINGS = operators.names(
    "Expand Gather Pad ReduceL2 ReduceMax ReduceMean ReduceSum Reshape Resize Slice Split Squeeze Tile"
    " Unsqueeze Upsample"
)
_READS_NO_CONTENTS = operators.names("RandomNormalLike RandomUniformLike Shape Size")
_LARGEST_REMEMBERED = 64  # the most elements of an array that `fingerprint` accepts
# For each executor (the object that runs single nodes), a cache of the outputs of earlier runs.
_remembered = WeakKeyDictionary[Executor, dict[Hashable, Sequence[Value]]]()


def sample_shapes(plan: Plan, feeds: Feeds) -> dict[str, InputSpec]:
    """The type and shape of each input, and of each tensor that a step writes."""
    needed: set[str] = set()
    for step in reversed(plan.steps):
        needed.update(_contents_read(step, needed))
    last_reader = {name: step for step in plan.steps for name in step.activations}
    specs = {name: InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()}
    live: dict[str, Value] = dict(feeds)
    for step in tracked(plan.steps, "Finding the shapes"):
        try:
            outputs = _outputs(plan, step, needed, live, specs) if step.writes else ()
        except (CannotRun, NodeFailed) as error:
            raise LayerlagError(f"Layer {step.layer} ({step.node.op}) did not run: {error}.") from None
        for name, value in zip(step.writes, outputs, strict=True):
            if isinstance(value, np.ndarray | InputSpec):
                specs[name] = InputSpec(name, value.dtype, value.shape)
            if name in last_reader and not isinstance(value, InputSpec):
                live[name] = value
        for name in step.activations:
            if last_reader[name] is step:
                live.pop(name, None)
    return specs


def _contents_read(step: Step, needed: Set[str]) -> Sequence[str]:
    """The inputs whose contents can affect the shapes of the step's outputs, or an output in `needed`."""
    if step.op_type in _READS_NO_CONTENTS:
        return ()
    if needed.isdisjoint(step.writes) and step.op_type in _BY_SHAPES:
        return ()
    if needed.isdisjoint(step.writes) and step.op_type in _BY_SETTINGS:
        return [name for name in step.proto.input[1:] if name]
    return step.reads


def _outputs(
    plan: Plan, step: Step, needed: Set[str], live: Mapping[str, Value], specs: Mapping[str, InputSpec]
) -> Sequence[Value]:
    exact, inputs = _contents_read(step, needed), dict[str, Value]()
    for name in step.reads:
        if name in step.constants:
            spec = plan.constants.spec(name)
            inputs[name] = plan.constants.value(name) if name in exact or spec.shape is None else spec
        else:  # a sequence has no spec
            inputs[name] = live[name] if name in exact or name not in specs else specs[name]
    return remembered_run(plan, step, inputs, [name in needed for name in step.writes])


def remembered_run(
    plan: Plan, step: Step, inputs: Mapping[str, Value], kept: Sequence[bool]
) -> Sequence[Value]:
    """Runs the step or returns cached outputs. An output whose flag in `kept` is false is an InputSpec."""
    fingerprints = [fingerprint(inputs[name]) if name else "" for name in step.proto.input]
    key, remembered = (step.node.operator, *kept, *fingerprints), _remembered.setdefault(plan.executor, {})
    if key in remembered:
        return remembered[key]
    values = {name: _ones(x) if isinstance(x, InputSpec) else x for name, x in inputs.items()}
    outputs = [
        InputSpec("", x.dtype, x.shape) if isinstance(x, np.ndarray) and not is_kept else x
        for x, is_kept in zip(plan.executor.run(step.proto, values).outputs.values(), kept, strict=True)
    ]
    # Random numbers are cached at any size, so that a shape that depends on them is the same on every call.
    is_small = step.op_type in operators.RANDOM or all(map(fingerprint, outputs))
    if is_small and None not in fingerprints and not step.node.has_subgraph:
        remembered[key] = outputs
    return outputs


def fingerprint(value: Value) -> Hashable | None:
    """A key that equal values share. None for anything but an InputSpec or a small numeric array."""
    if isinstance(value, InputSpec):
        return value.dtype, value.shape
    is_small = (
        isinstance(value, np.ndarray) and value.size <= _LARGEST_REMEMBERED and not value.dtype.hasobject
    )
    return (value.dtype, value.shape, value.tobytes()) if is_small else None


def _ones(spec: InputSpec) -> np.ndarray:
    """A stand-in for a value. It holds ones because zeros would crash an integer division."""
    return np.full(
        [length or 0 for length in spec.shape or ()], "1" if spec.dtype.hasobject else 1, spec.dtype
    )
