"""Builds the report's table of layers.

A layer consists of one or more steps, each a single operator, and a reading is what was counted in one step.
A folded layer, such as a BatchNorm, has no step, because it was merged into another layer's weights.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from layerlag.diagnose.engines.protocol import Profile
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.operators import INTEGER_ARITHMETIC, UNDERCOUNTED
from layerlag.diagnose.report.diagnosis import Basis, Layer, Replay
from layerlag.diagnose.report.targets import Target
from layerlag.diagnose.subnormals.counted_model import CountedRun, CountedStep, Reading
from layerlag.kernels.census import Census
from layerlag.kernels.fpmode import Flags

_WEAKEST_FIRST: tuple[Basis, ...] = ("estimated", "simulated", "hardware")


def layer_table(
    run: CountedRun, target: Target, profile: Profile | None, replays: Mapping[str, list[Replay]]
) -> list[Layer]:
    """One row for each layer, in the graph's order. Layers that read only constants are left out."""
    own: defaultdict[str, list[Reading]] = defaultdict(list)
    hosts: dict[str, Reading] = {}  # for each folded layer, the step that it was folded into
    for reading in run.readings:
        own[reading.step.layer].append(reading)
        hosts.update({node.layer: reading for node in reading.step.folded})
    counted: defaultdict[str, list[CountedStep]] = defaultdict(list)
    for item in run.counted:
        counted[item.step.layer].append(item)
    by_operator: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for operator, item in zip(run.operators, run.counted, strict=False):
        by_operator[operator.layer][operator.operator] += item.count.ops
    nodes = run.plan.graph.nodes
    dequantised = {node.proto.output[0] for node in nodes if node.proto.op_type == "DequantizeLinear"}
    layers = []
    for name, op in {node.layer: node.op for node in nodes}.items():
        if name not in own and name not in hosts:
            continue
        readings = own.get(name, [])
        last = readings[-1] if readings else hosts[name]
        outputs = last.census if readings else Census()
        ops = run.layer_ops[name]
        folded_into = None if readings else last.step.layer
        layers.append(
            Layer(
                name=name,
                op=op,
                seconds=profile.seconds.get(name, 0.0) if profile else None,
                fused_into=profile.fused_into.get(name) if profile else folded_into,
                subnormal_ops=ops,
                basis=_basis(counted.get(name) or readings),
                projected_seconds=target.penalty_seconds(ops * run.lane_factor),
                flags=[str(flag.name).lower() for flag in Flags if any(flag in r.flags for r in readings)],
                output_shape=list(last.shape),
                output_subnormal=outputs.subnormal,
                output_tiny=outputs.tiny,
                output_zero=outputs.zero,
                flops=sum(reading.work.flops for reading in readings),
                bytes=sum(reading.work.bytes for reading in readings),
                replays=replays.get(name, []),
                operators=dict((+by_operator[name]).most_common()),
                dtype=_arithmetic_type(run, max(readings or [last], key=lambda r: r.work).step, dequantised),
                flops_are_lower_bound=any(UNDERCOUNTED.search(r.step.op_type) for r in readings),
            )
        )
    return layers


def _arithmetic_type(run: CountedRun, step: Step, dequantised: set[str]) -> str:
    """The type that the step computes in.

    `dequantised` has the outputs of DequantizeLinear. If the step's first two inputs are among them, engines
    run it in integers.
    """
    operands = step.proto.input[:2]
    if step.proto.domain == "torch" and INTEGER_ARITHMETIC.search(step.op_type):
        return "qint8"
    if INTEGER_ARITHMETIC.search(step.op_type) or (operands[1:] and dequantised.issuperset(operands)):
        return "int8"
    types = [run.values[name].dtype for name in step.activations if name in run.values]
    if run.operators:  # an engine counted the run and gave no activation types, so use the largest weight's
        stored = filter(None, (run.plan.graph.constants[name].stored for name in sorted(step.constants)))
        types = [tensor.dtype for tensor in sorted(stored, key=lambda tensor: -tensor.size)] + types
    name = types[0].name if types else ""
    return "int8" if name in ("int8", "uint8") else "float64" if name == "float64" else "float32"


def _basis(readings: Sequence[CountedStep]) -> Basis:
    """The least certain counting method among the steps with subnormals, or among all if none has any."""
    counts = [reading.count for reading in readings]
    bases = [count.basis for count in counts if count.ops] or [count.basis for count in counts]
    return min(bases, key=_WEAKEST_FIRST.index, default="simulated")
