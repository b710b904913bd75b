"""Makes a plan: a graph as a runtime would run it, with constants computed ahead and BatchNorm folded.

Each step of a plan is one operator. Folding matters because it can itself produce subnormal weights. In this
file a product is a convolution or MatMul, and its chain is the steps after it that may be folded into it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.engines.onnx_models import make_model
from layerlag.diagnose.engines.onnxruntime.sessions import optimised
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.steps import Call, Executor, Step, Value
from layerlag.diagnose.formats.validation import MAX_ACTIVATION_BYTES
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, Node, Producers, to_onnx
from layerlag.diagnose.model.values import Feeds, InputSpec, SizeMismatch, Skipped

_AFFINE = operators.names("Add BatchNormalization Mul")
_BETWEEN = operators.VIEWS | {"Cast"}

# Shape inference gets a constant's values if it has at most this many, as pads do. Otherwise just its shape.
_LARGEST_SHAPE_CONSTANT = 64
# An activation of more bytes than this is large, because experiments on a layer hold a dozen copies of it.
_WIDE_BYTES = 64 << 20


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: Sequence[Step]
    constants: Constants
    executor: Executor
    folds: bool  # whether BatchNorm and scales are folded into weights
    unseen: frozenset[str] = frozenset()  # tensors never to blame or zero, such as those of failed steps

    @cached_property
    def producers(self) -> dict[str, Step]:
        return {name: step for step in self.steps for name in step.writes}

    def tensors(self, step: Step) -> list[str]:
        """The tensors in the model's file that a step's constants come from."""
        return list(dict.fromkeys(tensor for name in step.reads for tensor in self.constants.sources(name)))

    def leading_to(self, targets: Iterable[Step]) -> "Plan":
        """The plan with only `targets` and the steps that they depend on."""
        needed = set(targets)
        for step in reversed(self.steps):
            if step in needed:
                needed.update(self.producers[name] for name in step.reads if name in self.producers)
        return replace(self, steps=[step for step in self.steps if step in needed])

    def case(self, call: Call) -> LayerCase:
        step = call.step
        stored = [name for name in step.constants if isinstance(call.values[name], np.ndarray)]
        return LayerCase(
            step.layer,
            step.proto,
            {name: call.values[name] for name in step.reads if name in stored},
            {name: call.values[name] for name in step.reads if name not in stored},
            dict(self.graph.opsets),
            tuple(self.graph.functions),
        )


def make_plan(graph: Graph, folds: bool = True, executor: Executor | None = None) -> Plan:
    executor = executor or Executor(graph.opsets, graph.functions)
    constants = Constants(graph.constants)
    steps, overridable = [], set(graph.overridable)
    random = set(map(id, graph.random_nodes))
    for node in graph.nodes:
        reads = node.reads
        known = frozenset(name for name in reads if name in constants)
        if len(known) < len(reads) or id(node) in random:
            steps.append(Step(node, known, overridable=known & overridable))
            continue
        if overridable.intersection(reads):
            overridable.update(node.proto.output)
        for name in filter(None, node.proto.output):
            constants.derive(name, reads, partial(_evaluate, executor, node, name))
    return Plan(graph, fold(steps, graph, constants) if folds else steps, constants, executor, folds)


def without(plan: Plan, failures: Mapping[Step, str]) -> Plan:
    """The plan without the failed steps. Its graph lists their layers as skipped, each with the reason."""
    ran = [step for step in plan.steps if step not in failures]
    skipped: dict[str, Skipped] = {}
    for step, reason in failures.items():
        for layer in (node.layer for node in (step.node, *step.folded)):
            first = skipped.get(layer, Skipped(layer, reason, has_weights=False))  # a layer may be many steps
            skipped[layer] = replace(first, has_weights=first.has_weights or _has_weights(plan, step))
    made, read = [name for step in ran for name in step.writes], {name for step in ran for name in step.reads}
    outputs = [name for name in made if name in plan.graph.outputs or name not in read]
    nodes = Producers(plan.graph.nodes).needed_for(outputs)
    skipped_layers = [*plan.graph.skipped, *skipped.values()]
    graph = replace(plan.graph, nodes=nodes, outputs=outputs, skipped=skipped_layers)
    unseen = frozenset(tensor for step in failures for tensor in plan.tensors(step))
    return replace(plan, graph=graph, steps=ran, unseen=unseen)


def _has_weights(plan: Plan, step: Step) -> bool:
    specs = [plan.constants.spec(name) for name in step.constants if plan.constants.sources(name)]
    return any(spec.shape != () and spec.dtype not in (np.int64, np.bool_) for spec in specs)


def _evaluate(executor: Executor, node: Node, output: str, *values: Value) -> Value:
    return executor.run(node.proto, dict(zip(node.reads, values, strict=True))).outputs[output]


def fold(steps: Sequence[Step], graph: Graph, constants: Constants) -> list[Step]:
    """Folds BatchNorm and per-channel scales and shifts into the convolution or MatMul before them.

    To learn whether onnxruntime folds a chain of layers, it is given a small model of that chain. The folded
    weights are added to `constants`, so that they can also be recomputed with tiny stored values set to zero.
    """
    readers: defaultdict[str, list[Step | None]] = defaultdict(list, {name: [None] for name in graph.outputs})
    for step in steps:
        for name in step.reads:
            readers[name].append(step)
    values = cache(lambda: infer_values(graph, constants, graph.inputs))
    folded: list[Step] = []
    absorbed: set[Step] = set()
    for step in (step for step in steps if step not in absorbed):
        kept: list[Step] = []
        while not kept and _has_filters(step, constants) and (chain := _chain(step, readers)):
            left = _positions_left(_chain_model(step, chain, graph, constants, values))
            if left is None:
                break
            absorbed.update(chain)
            step, *kept = _absorb(step, chain, [chain[index] for index in left], constants)
        folded += [step, *kept]
    return folded


def batchnorm_scale(gamma: np.ndarray, variance: np.ndarray, epsilon: float) -> np.ndarray:
    return gamma / np.sqrt(variance + variance.dtype.type(epsilon))


def _reads_one_activation(step: Step) -> bool:
    first = step.proto.input[:1]
    return step.activations == first and len(step.writes) == 1 and not step.overridable


def _has_filters(step: Step, constants: Constants) -> bool:
    if step.op_type not in ("Conv", "ConvTranspose", "MatMul") or not _reads_one_activation(step):
        return False
    rank = len(constants.shape(step.proto.input[1])) if step.constants else 0
    return rank == 2 if step.op_type == "MatMul" else rank > 2


def _chain(product: Step, readers: Mapping[str, list[Step | None]]) -> list[Step]:
    """The reshapes and casts after the product, ending in a scale or shift by a constant.

    Each must be the only reader of the step before it. Otherwise the result is empty.
    """
    chain = [product]
    while len(following := readers[chain[-1].writes[0]]) == 1 and (step := following[0]):
        if step.op_type not in _AFFINE | _BETWEEN or not _reads_one_activation(step):
            break
        chain.append(step)
        if step.op_type in _AFFINE:
            return chain[1:] if step.constants else []
    return []


def _chain_model(
    product: Step,
    chain: Sequence[Step],
    graph: Graph,
    constants: Constants,
    values: Callable[[], Mapping[str, InputSpec]],
) -> bytes:
    """A small model of the chain. It has no real names or weights, so similar chains share a cache entry."""
    data, weights, *bias = filter(None, product.proto.input)
    stored, groups = constants.shape(weights), product.attribute("group", 1)
    dtype, window = constants.spec(weights).dtype, [1] * (len(stored) - 2)
    shape: list[int | None] | None
    if product.op_type == "MatMul":
        known = values().get(data)
        filters, attributes = [1, stored[1]], {}
        shape = [*known.shape[:-1], 1] if known and known.shape else None
    else:
        filters = [stored[0], 1, *window] if product.op_type == "Conv" else [groups, stored[1], *window]
        shape, attributes = [None, groups, *[None] * len(window)], {"group": groups}
    tensors: dict[str, np.ndarray] = {}

    def named(arrays: Sequence[np.ndarray]) -> Iterator[str]:
        for array in arrays:
            tensors[name := f"constant{len(tensors)}"] = array
            yield name

    def like(name: str) -> np.ndarray:
        spec = constants.spec(name)
        is_weight = spec.dtype.kind == "f" or spec.shape is None
        return np.full(constants.shape(name), 0.5, spec.dtype) if is_weight else constants.value(name)

    operands = named([np.full(filters, 0.5, dtype), *map(like, bias)])
    nodes = [helper.make_node(product.op_type, ["x", *operands], ["0"], "product", **attributes)]
    for index, step in enumerate(chain):
        operands = named([like(name) for name in step.proto.input[1:] if name])
        nodes.append(helper.make_node(step.op_type, [str(index), *operands], [str(index + 1)], str(index)))
        nodes[-1].attribute.extend(step.proto.attribute)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(dtype), shape)
    initializers = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    return make_model(nodes, [x], initializers, {"": graph.opsets.get("", 13)}).SerializeToString()


@cache
def _positions_left(chain_model: bytes) -> tuple[int, ...] | None:
    """The positions in the chain that remain after the runtime has folded it, or None if it doesn't fold."""
    model = onnx.ModelProto.FromString(chain_model)
    try:
        result = optimised(model).graph
    except CannotRun:
        return None
    given = {tensor.name for tensor in model.graph.initializer}
    left, chain = {node.name for node in result.node}, [node.name for node in model.graph.node[1:]]
    rewritten = any(t.name not in given and t.data_type != t.INT64 for t in result.initializer)
    return tuple(int(name) for name in chain if name in left) if rewritten and chain[-1] not in left else None


def _absorb(product: Step, chain: Sequence[Step], kept: Sequence[Step], constants: Constants) -> list[Step]:
    """The product with the chain folded into its weights, followed by the reshapes and casts in `kept`."""
    follower, (data, weights, *bias) = chain[-1], filter(None, product.proto.input)
    parameters, made = follower.proto.input[1:], follower.writes[0]
    new_weights, new_bias, scaled = f"{made}::weights", f"{made}::bias", _filter_scaling(product)
    if follower.op_type == "BatchNormalization":
        gamma, beta, mean, variance = parameters
        scale, epsilon = f"{made}::scale", follower.attribute("epsilon", 1e-5)
        constants.derive(scale, [gamma, variance], lambda g, v: batchnorm_scale(g, v, epsilon))
        constants.derive(new_weights, [weights, scale], scaled)
        constants.derive(new_bias, [scale, beta, mean, *bias], lambda s, b, m, old=0: (old - m) * s + b)
        weights, bias = new_weights, [new_bias]
    elif follower.op_type == "Mul":
        constants.derive(new_weights, [weights, parameters[0]], scaled)
        weights = new_weights
        if bias:
            constants.derive(new_bias, [*bias, parameters[0]], lambda old, by: old * by.reshape(-1))
            bias = [new_bias]
    else:
        constants.derive(new_bias, [parameters[0], *bias], lambda shift, old=0: shift.reshape(-1) + old)
        bias = [new_bias]
    spec = replace(constants.spec(product.proto.input[1]), name=weights)
    between = [*(f"{step.writes[0]}::before" for step in kept), made]
    proto = _reconnect(product, [data, weights, *bias], between[0])
    if product.op_type == "MatMul":  # it becomes a Gemm whose weights have the output channels first
        spec = replace(spec, shape=constants.shape(product.proto.input[1])[::-1])
        proto = helper.make_node("Gemm", proto.input, proto.output, transB=1)
    constants.declare(spec)
    absorbed = (*product.folded, *(step.node for step in chain if step not in kept))
    views = [
        replace(
            step, node=replace(step.node, proto=_reconnect(step, [source, *step.proto.input[1:]], result))
        )
        for step, source, result in zip(kept, between, between[1:], strict=False)
    ]
    return [Step(replace(product.node, proto=proto), frozenset([weights, *bias]), absorbed), *views]


def _reconnect(step: Step, inputs: Sequence[str], output: str) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    proto.CopyFrom(step.proto)
    proto.input[:], proto.output[:] = inputs, [output]
    return proto


def _filter_scaling(product: Step) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns a function that multiplies the product's weights by one factor for each output channel."""
    op, groups = product.op_type, product.attribute("group", 1)

    def scaled(weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        if op == "ConvTranspose":
            grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
            factors = np.broadcast_to(scale.reshape(-1), groups * weights.shape[1]).reshape(groups, 1, -1, 1)
            return (grouped * factors).reshape(weights.shape)
        filters = np.ascontiguousarray(weights.T) if op == "MatMul" else weights
        return filters * scale.reshape(-1, *[1] * (filters.ndim - 1))

    return scaled


def infer_values(graph: Graph, constants: Constants, inputs: Sequence[InputSpec]) -> dict[str, InputSpec]:
    """The type and shape of each value whose rank can be inferred. An unknown length is None."""
    specs = [constants.spec(name) for name in graph.constants]
    weights = {
        spec.name: spec for spec in specs if math.prod(constants.shape(spec.name)) > _LARGEST_SHAPE_CONSTANT
    }
    small = {name: constant for name, constant in graph.constants.items() if name not in weights}
    try:
        model = to_onnx(replace(graph, constants=small, inputs=[*inputs, *weights.values()], outputs=[]))
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # running the faulty layer later gives a better message
    return {
        value.name: InputSpec(
            value.name,
            helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT),
            tuple(dimension.dim_value or None for dimension in tensor.shape.dim),
        )
        for value in (*inferred.input, *inferred.value_info)
        if (tensor := value.type.tensor_type).HasField("shape")
    }


def has_large_activations(steps: Iterable[Step], values: Mapping[str, InputSpec]) -> bool:
    names = {name for step in steps for name in (*step.activations, *step.writes)}
    return any(_bytes(values[name]) > _WIDE_BYTES for name in names if name in values)


def _bytes(value: InputSpec) -> int:
    return math.prod(length or 1 for length in value.shape or ()) * value.dtype.itemsize


def convolution_products(plan: Plan, feeds: Feeds) -> int:
    """The multiply-adds of the plan's Conv nodes, from inferred shapes and without a run."""
    inputs = [InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()]
    values = infer_values(plan.graph, plan.constants, inputs)
    shapes = {name: [length or 1 for length in value.shape or ()] for name, value in values.items()}
    return sum(
        math.prod(shapes.get(node.writes[0], [0])) * math.prod(shapes.get(node.proto.input[1], [])[1:])
        for node in plan.graph.nodes
        if node.op_type == "Conv"
    )


def check_activation_sizes(graph: Graph, constants: Constants, feeds: Feeds) -> None:
    inputs = [InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()]
    values = infer_values(graph, constants, inputs)
    for node in graph.nodes:
        for value in (values[name] for name in node.proto.output if name in values):
            if (size := _bytes(value)) > MAX_ACTIVATION_BYTES:
                raise SizeMismatch(
                    f"Layer {node.layer} would make a {size / 2**30:,.0f} GiB value of shape "
                    f"{[length or 1 for length in value.shape or ()]}, "
                    f"and the limit is {MAX_ACTIVATION_BYTES >> 30} GiB. Use a smaller --shape or --input.",
                    size / MAX_ACTIVATION_BYTES,
                )
