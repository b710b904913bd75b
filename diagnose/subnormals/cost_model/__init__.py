"""Predicts a model's "clean" time, with no slowdown from subnormals, on one core of a target CPU.

The cycle counts are fitted to the CPUs recorded in tests/support/skylake and tests/support/icelake.
tests/benchmarks/projection.py compares the result with those records, and projection_fit.py repeats the fit.

`lanes` is the number of floats in a vector. The "blocked" layout (NCHWc) stores channels in groups of that
many. A product is a convolution or matrix product, and a `Call` is one run of one node.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerlag.diagnose.engines.protocol import OperatorWork
from layerlag.diagnose.execution.optimised import CONVOLUTIONS, engine_layout, runs_blocked
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Call
from layerlag.diagnose.execution.walk import CONTROL_FLOW, inner_calls
from layerlag.diagnose.execution.work import RECURRENT, Work, kind, work
from layerlag.diagnose.model import operators
from layerlag.diagnose.report.targets import Target
from layerlag.diagnose.subnormals.cost_model import kernels

# The cycles to enter onnxruntime from Python, and to dispatch each node and allocate its outputs.
_CALL_CYCLES = 35_000
_NODE_CYCLES = 2_500
# The core's own cache, and the part of the shared cache that one core can count on.
_CORE_CACHE_BYTES = 1 << 20
_SHARED_CACHE_BYTES = 16 << 20
# The time to read a byte from the shared cache, as a share of the time to read it from memory.
_SHARED_CACHE_COST = 0.67
# The same ratio for activations that miss the core's cache. It is low, as their reads overlap the arithmetic.
_SPILL_COST = 0.22
_MOST_INNER_NODES = 2048


class Effort(NamedTuple):
    """What a node costs, in units that `clean_seconds` converts to a time on a given CPU."""

    cycles: float = 0.0  # with all its data in the core's cache
    spilled: float = 0.0  # the bytes of activations that miss that cache
    weights: float = 0.0  # the bytes of constants that it reads


def clean_seconds(efforts: Sequence[Effort], target: Target) -> float:
    """The time of one inference. The share of weights that miss a cache depends on their total size."""
    cycles, spilled, weights = _total(efforts)
    from_memory = _uncached(weights, _SHARED_CACHE_BYTES)
    streamed = spilled * _SPILL_COST + (_uncached(weights) - from_memory) * _SHARED_CACHE_COST + from_memory
    computing = (_CALL_CYCLES + cycles) * target.contention / target.gigahertz
    return (computing + streamed / target.gb_per_second) / 1e9


def recorded_effort(load: OperatorWork, lanes: int) -> Effort:
    """The effort of an operator that another engine recorded. `load` includes that engine's overhead."""
    cycles = load.cycles + load.multiply_adds / lanes * kernels.FMA
    return Effort(cycles, _uncached(load.bytes - load.stored_bytes), load.stored_bytes)


class Meter:
    """Gives the Work and Effort of each node's call in onnxruntime. Pass the calls in the order they run."""

    def __init__(self, plan: Plan, lanes: int) -> None:
        self._lanes = lanes
        self._layout = engine_layout(plan, lanes)
        self._outputs = set(plan.graph.outputs)
        self._reordered: set[str] = set()

    def read(self, call: Call) -> tuple[Work, Effort]:
        step = call.step
        if not step.node.share:  # layerlag added this node itself, to run a large layer in parts
            return Work(0, 0), Effort()
        if step.op_type in CONTROL_FLOW:
            return self._read_body(call)
        done = work(call)
        effort = _total(self.node_efforts(call, done))
        is_in_registers = step in self._layout.fused and step.op_type in operators.ACTIVATIONS
        return done._replace(bytes=0) if is_in_registers else done, effort

    def node_efforts(self, call: Call, done: Work) -> list[Effort]:
        """The effort of the call itself, and then of each node that the engine adds for it."""
        if call.step in self._layout.fused:
            return [Effort(kernels.fused_cycles(call, self._lanes)), *self._reorders(call)]
        return [self._effort(call, done, _weight_bytes(call, done)), *self._reorders(call)]

    def _read_body(self, call: Call) -> tuple[Work, Effort]:
        """The totals of a loop or branch.

        Each iteration rereads the weights, so their bytes are charged to `spilled` and not to `weights`.
        """
        flops, traffic, efforts = 0, 0, [Effort(_NODE_CYCLES)]
        for inner, repeats in inner_calls(call, _MOST_INNER_NODES):
            if inner.step.op_type in CONTROL_FLOW:
                done, effort = self._read_body(inner)
            else:
                effort = self._effort(inner, done := work(inner), 0)
            flops, traffic = flops + done.flops * repeats, traffic + done.bytes * repeats
            efforts.append(Effort(*(part * repeats for part in effort)))
        return Work(flops, traffic), _total(efforts)

    def _effort(self, call: Call, done: Work, weights: int) -> Effort:
        overhead = _NODE_CYCLES * call.step.node.share
        if not done.bytes:
            return Effort(overhead)
        spilled = _uncached(done.bytes - weights)
        if kind(call) in RECURRENT:
            spilled += len(call.operand(0)) * _uncached(call.operand(2).nbytes)
        return Effort(overhead + self._kernel_cycles(call), spilled, weights)

    def _kernel_cycles(self, call: Call) -> float:
        if kernels.is_product(call):
            return kernels.product_cycles(call, self._lanes, self._is_blocked_convolution(call))
        return kernels.loop_cycles(call, self._lanes, call.step.writes[0] in self._layout.blocked)

    def _is_blocked_convolution(self, call: Call) -> bool:
        step = call.step
        return step.op_type in CONVOLUTIONS and runs_blocked(step, call.operand(1).shape, self._lanes)

    def _reorders(self, call: Call) -> Iterator[Effort]:
        """The cost of converting this call's values to or from the blocked layout, once for each value."""
        step, blocked = call.step, self._layout.blocked
        wants_blocks = any(name in blocked for name in step.writes)
        if self._is_blocked_convolution(call):
            wants_blocks = not kernels.reads_planes(call, self._lanes)
        values = {name: call.values[name] for name in step.activations if (name in blocked) != wants_blocks}
        values |= {
            name: call.outputs[name] for name in step.writes if name in blocked and name in self._outputs
        }
        for name in sorted(values.keys() - self._reordered):
            self._reordered.add(name)
            value = values[name]
            yield Effort(_NODE_CYCLES + kernels.PASS * value.size, _uncached(2 * value.nbytes))


class _EngineCosts(NamedTuple):
    """How an engine that is built on oneDNN differs from onnxruntime. Its cycles add to onnxruntime's."""

    call_cycles: float
    layer_cycles: float
    product_factor: float  # the time of its convolutions and matrix products, relative to onnxruntime's
    fuses: bool = False  # whether elementwise layers join the product or the elementwise layer before them
    scalar_cycles: float = 0.0  # for each output element of a layer that oneDNN lacks
    onednn_layers: frozenset[str] = frozenset()  # the types of layer that oneDNN has a kernel for


_MXNET_ONEDNN = "Activation BatchNorm Concat Convolution Deconvolution FullyConnected Pooling elemwise_add"
_ENGINE_COSTS = {
    "openvino": _EngineCosts(500_000, 10_000, 1.1, fuses=True),
    "mxnet": _EngineCosts(300_000, 20_000, 1.1, False, 6, operators.names(_MXNET_ONEDNN)),
    "torch": _EngineCosts(0, 60_000, 2.7, False, 1.5),
}


class _OneDnnMeter(Meter):
    """For an engine that runs every convolution in a blocked layout, whatever its shape."""

    def __init__(self, plan: Plan, lanes: int, costs: _EngineCosts) -> None:
        super().__init__(plan, lanes)
        self._costs = costs
        self._layers: set[str] = set()  # the layers seen so far; a layer may be several ONNX nodes
        self._fusable: set[str] = set()  # the values that a later elementwise layer can be fused onto

    def node_efforts(self, call: Call, done: Work) -> list[Effort]:
        step, costs = call.step, self._costs
        cycles = 0.0 if self._layers else costs.call_cycles
        is_fused = kernels.is_elementwise(call) and not self._fusable.isdisjoint(step.activations)
        if costs.fuses and (kernels.is_elementwise(call) or kernels.is_product(call)):
            self._fusable.update(step.writes)
        if is_fused:
            return [Effort(kernels.vector_cycles(call, self._lanes))]
        efforts = [self._effort(call, done, _weight_bytes(call, done))]
        if step.layer not in self._layers:
            self._layers.add(step.layer)
            cycles += costs.layer_cycles
        if done.bytes and step.node.op not in costs.onednn_layers and not kernels.is_product(call):
            cycles += costs.scalar_cycles * getattr(call.output, "size", 0)
        if step.folded and not costs.fuses:  # the engine runs the layers that onnxruntime folds into weights
            one = costs.layer_cycles + kernels.PASS * call.output.size, _uncached(2 * call.output.nbytes)
            efforts += [Effort(*one)] * len({node.layer for node in step.folded} - {step.layer})
        return [*efforts, Effort(cycles)]

    def _kernel_cycles(self, call: Call) -> float:
        if kernels.is_product(call):
            blocked = call.step.op_type in CONVOLUTIONS
            return self._costs.product_factor * kernels.product_cycles(call, self._lanes, blocked)
        if self._costs.fuses and kernels.is_elementwise(call):
            return kernels.vector_cycles(call, self._lanes)
        blocked = self._costs.fuses or call.step.node.op in self._costs.onednn_layers
        return kernels.loop_cycles(call, self._lanes, blocked)


def meter_for(engine: str, plan: Plan, lanes: int) -> Meter:
    """An engine whose costs were not measured gets those of onnxruntime."""
    costs = _ENGINE_COSTS.get(engine)
    return _OneDnnMeter(plan, lanes, costs) if costs else Meter(plan, lanes)


def _weight_bytes(call: Call, done: Work) -> int:
    return min(sum(getattr(call.values[name], "nbytes", 0) for name in call.step.constants), done.bytes)


def _uncached(size: float, cache: int = _CORE_CACHE_BYTES) -> float:
    """How many of these bytes miss a cache: none up to half its size, and all from twice its size."""
    return size * min(max((size / cache - 0.5) / 1.5, 0), 1)


def _total(efforts: Sequence[Effort]) -> Effort:
    return Effort(*map(sum, zip(*efforts, strict=True)))
