"""Which kernels ONNX Runtime picks: the blocked layout (NCHWc) and integer ones."""

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import Step, standard_op

_NARROWEST_BLOCK = 8  # the layout exists for AVX2 and AVX-512
_CHANNEL_ALIGNMENT = 4
_KEEP_LAYOUT = operators.names(
    "Add AveragePool BatchNormalization Concat Dropout GlobalAveragePool GlobalMaxPool HardSigmoid Identity"
    " MaxPool Mul Relu Resize Sigmoid Sum Tanh Upsample"
)


def runs_blocked(step: Step, weight_shape: tuple[int, ...], lanes: int) -> bool:
    """Whether a Conv gets a blocked kernel. The others are lowered to a matrix product."""
    if lanes < _NARROWEST_BLOCK or len(weight_shape) != 4 or not step.is_constant(1):
        return False
    filters, channels = weight_shape[:2]
    groups = step.attribute("group", 1)
    if groups == 1:
        return channels < lanes or channels % _CHANNEL_ALIGNMENT == 0
    if channels == 1 and filters == groups:
        return filters % _CHANNEL_ALIGNMENT == 0
    return channels % lanes == 0 and filters // groups % lanes == 0


def blocked_values(plan: Plan, lanes: int) -> set[str]:
    blocked: set[str] = set()
    for step in plan.steps:
        if step.op_type in ("Conv", "com.microsoft.FusedConv"):
            keeps = step.is_constant(1) and runs_blocked(
                step, plan.constants.shape(step.proto.input[1]), lanes
            )
        elif step.op_type in ("Add", "Mul", "Sum", "Concat"):
            keeps = blocked.issuperset(step.reads)
        else:
            keeps = step.op_type in _KEEP_LAYOUT and blocked.issuperset(step.activations)
        if keeps:
            blocked.update(step.writes)
    return blocked


def integer_products(plan: Plan) -> set[Step]:
    """The products of two dequantised values, which the engine computes on the integers."""
    nodes = [node.proto for node in plan.graph.nodes]
    dequantised = {node.output[0] for node in nodes if standard_op(node) == "DequantizeLinear"}
    outputs = {
        n.output[0]
        for n in nodes
        if standard_op(n) in operators.PRODUCTS and dequantised.issuperset(n.input[:2])
    }
    return {
        step
        for step in plan.steps
        if outputs.intersection([*step.writes, *(n.proto.input[0] for n in step.folded)])
    }
