"""Which values ONNX Runtime keeps in its blocked layout (NCHWc), where lanes run across channels."""

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import Step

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
        if step.op_type == "Conv":
            keeps = step.is_constant(1) and runs_blocked(
                step, plan.constant_shape(step.proto.input[1]), lanes
            )
        elif step.op_type in ("Add", "Mul", "Sum", "Concat"):
            keeps = blocked.issuperset(step.reads)
        else:
            keeps = step.op_type in _KEEP_LAYOUT and blocked.issuperset(step.activations)
        if keeps:
            blocked.update(step.writes)
    return blocked
