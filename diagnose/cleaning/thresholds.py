"""Finds each tensor's lowest threshold that prevents as many stalls as its highest allowed one.

Cleaning zeroes a tensor's values below a threshold, to remove stalls (instructions that take an Intel CPU's
slow path on a subnormal). A product that only just underflows stalls, but a product with zero, or one that
underflows by far, does not. A plan is the list of steps (operators) that an engine runs, and a call is one
step with its operands. A `Walk` runs a plan, along with variations of it that use other thresholds.

Thresholds are compared by exposure: how much of a step's arithmetic comes close to stalling. A count of
stalls would hold only for one engine's loop order and one input. Exposure looks at every product in any
order, and keeps a margin, so the result also holds in other engines and on other inputs.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import onnx

from layerlag.diagnose.execution.plan import Plan, fold, make_plan
from layerlag.diagnose.execution.steps import Call, Step
from layerlag.diagnose.execution.walk import SMALL, Variation, Walk, calls
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.subnormals.suspects import suspects
from layerlag.kernels import floatbits
from layerlag.kernels.census import count_small
from layerlag.kernels.counting import holds_below, least_magnitudes

# The candidate thresholds. Those below float32's range are for float64 tensors.
_LEVELS = (
    *(float(f"1e{exponent}") for exponent in range(-300, -40, 10)),
    floatbits.SMALLEST_NORMAL,
    *(float(f"1e{exponent}") for exponent in range(-36, -8, 2)),
    SMALL,
)
_MOST_JOINT_ROUNDS = 4
_STAGE = "Searching for thresholds"

# Another input is assumed to give activations up to this many times smaller than any that was seen.
MARGIN = 2.0**16
# A product below this fraction of the smallest normal number doesn't stall.
_DEEP_UNDERFLOW, _DEEP_UNDERFLOW_FLOAT64 = 2.0**-34, 2.0**-66
# On another input, every channel is assumed to have values this small, even one that is all zeros now.
_UNSEEN_ACTIVATION = 2.0**-12
# The smallest and the largest nonzero magnitude.
_Range = tuple[np.ndarray, np.ndarray]
_SUMS = operators.names("Add Sub Sum")
_LINEAR = operators.names(
    "AveragePool Div GlobalAveragePool HardSigmoid HardSwish LeakyRelu Mul PRelu"
    " Reciprocal ReduceMean Resize Sqrt Upsample"
)


def find_thresholds(plan: Plan, feeds: Feeds, caps: Mapping[str, float]) -> dict[str, float]:
    """Each tensor's threshold for one input, if it needs one. `caps` has upper limits, by tensor."""
    return _Search(_with_folded_copies(plan), feeds, caps).thresholds()


class _Search:
    def __init__(self, plan: Plan, feeds: Feeds, caps: Mapping[str, float]) -> None:
        self._feeds = feeds
        self._levels = {
            tensor: [level for level in useful_levels(plan, name) if level <= caps.get(tensor, SMALL)]
            for tensor, name in suspects(plan, plan).items()
        }
        self._fully_cleaned = {tensor: allowed[-1] for tensor, allowed in self._levels.items()}
        self._plan = plan
        self._least_exposure: dict[Step, int] = {}

    def thresholds(self) -> dict[str, float]:
        if not self._levels:
            return {}
        # Cleaning only takes small values away, so a step that is not exposed now never will be.
        exposed = [call.step for call in calls(self._plan, self._feeds, _STAGE) if exposure(call)]
        self._plan = self._plan.leading_to(exposed)
        self._least_exposure = dict.fromkeys(exposed, 0)
        chosen = self._bisect_each()
        for _ in range(_MOST_JOINT_ROUNDS):
            if not (involved := self._find_exposed_steps(chosen)):
                break
            self._raise_together(chosen, involved)
        return {tensor: threshold for tensor, threshold in chosen.items() if threshold}

    def _bisect_each(self) -> dict[str, float]:
        """Bisects each tensor's threshold with the others at their highest. One walk tests all tensors."""
        low = dict.fromkeys(self._levels, 0)
        high = {tensor: len(levels) - 1 for tensor, levels in self._levels.items()}
        trial = dict(low)  # most tensors need no cleaning, so a threshold of 0 is tried first
        while trial:
            failed = self._failures({tensor: self._levels[tensor][index] for tensor, index in trial.items()})
            for tensor, index in trial.items():
                if tensor in failed:
                    low[tensor] = index + 1
                else:
                    high[tensor] = index
            trial = {
                tensor: (low[tensor] + high[tensor]) // 2 for tensor in trial if low[tensor] < high[tensor]
            }
        return {tensor: self._levels[tensor][index] for tensor, index in high.items()}

    def _failures(self, trial: Mapping[str, float]) -> set[str]:
        """The tensors whose trial threshold leaves some step more exposed than their highest one does."""
        variations = [Variation(tensor, {tensor: threshold}) for tensor, threshold in trial.items()]
        walk = Walk(self._plan, self._feeds, _STAGE, self._fully_cleaned, variations)
        failed = set()
        for call, variants in walk:
            if call.step in self._least_exposure:
                self._least_exposure[call.step] = exposure(call)
                for variant in variants:
                    if exposure(variant.call) > self._least_exposure[call.step]:
                        failed.add(variant.variation.name)
                        walk.drop(variant.variation)
        return failed

    def _find_exposed_steps(self, chosen: Mapping[str, float]) -> dict[Step, list[str]]:
        """The steps whose exposure `chosen` leaves above the least possible, each with the tensors to raise.

        This happens when several tensors act together, since each was searched with the others fully cleaned.
        """
        variations = [
            Variation(name, {name: levels[-1]})
            for name, levels in self._levels.items()
            if chosen[name] < levels[-1]
        ]
        involved = {}
        for call, variants in Walk(self._plan, self._feeds, _STAGE, chosen, variations):
            least = self._least_exposure.get(call.step)
            if least is not None and (level := exposure(call)) > least:
                reaching = {variant.variation.name: exposure(variant.call) for variant in variants}
                if reaching:
                    helpful = [name for name in reaching if reaching[name] < level]
                    involved[call.step] = helpful or list(reaching)
        return involved

    def _raise_together(self, chosen: dict[str, float], involved: Mapping[Step, list[str]]) -> None:
        """Raises each step's tensors to the lowest common threshold that gives it its least exposure."""
        tensors = {tensor for group in involved.values() for tensor in group}
        candidates = {
            Variation(str(candidate), raised): candidate
            for candidate in _LEVELS
            if any(candidate in self._levels[tensor] for tensor in tensors)
            and (raised := self._raise_to(chosen, tensors, candidate))
        }
        plan = self._plan.leading_to(involved)
        walk = Walk(plan, self._feeds, _STAGE, chosen, [*candidates], most_per_value=len(candidates))
        for call, variants in walk:
            if call.step in involved:
                enough = [
                    candidates[v.variation]
                    for v in variants
                    if exposure(v.call) <= self._least_exposure[call.step]
                ]
                chosen.update(self._raise_to(chosen, involved[call.step], min(enough, default=SMALL)))

    def _raise_to(
        self, chosen: Mapping[str, float], tensors: Collection[str], candidate: float
    ) -> dict[str, float]:
        levels = {
            tensor: max(level for level in self._levels[tensor] if level <= candidate) for tensor in tensors
        }
        return {tensor: level for tensor, level in levels.items() if level > chosen[tensor]}


def useful_levels(plan: Plan, constant: str) -> list[float]:
    """Returns 0, and then each candidate threshold that zeroes more of the tensor than the one before."""
    least = floatbits.smallest_normal(plan.constants.spec(constant).dtype)
    candidates = [least, *(candidate for candidate in _LEVELS if candidate > least)]
    below = np.zeros(len(candidates), np.int64)
    for chunk in plan.graph.constants[constant].chunks():
        if holds_below(chunk, SMALL):
            small = chunk[floatbits.nonzero_below(chunk, SMALL)]
            below += [count_small(small, candidate) for candidate in candidates]
    return [0.0, *compress(candidates, np.diff(below, prepend=0))]


def _with_folded_copies(plan: Plan) -> Plan:
    """A plan in which a convolution before a BatchNorm appears twice: as it is, and with the two folded.

    Engines differ in whether they fold. The folded copy has no outputs, so its operands are examined but it
    is never run.
    """
    unfolded = make_plan(replace(plan.graph, overridable=frozenset()), folds=False, executor=plan.executor)
    folded = fold(unfolded.steps, plan.graph, unfolded.constants)
    folded_forms = {step.folded[0].proto.input[0]: _without_outputs(step) for step in folded if step.folded}
    steps: list[Step] = []
    for step in unfolded.steps:
        steps += [step, *(folded_forms[name] for name in step.writes if name in folded_forms)]
    return replace(unfolded, steps=steps, unseen=plan.unseen)


def exposure(call: Call) -> int:
    """A score for comparing calls of the same step. It is 0 if nothing in the call comes close to stalling.

    It adds up the values, and the channels of products, that are within a factor of `MARGIN` of stalling.
    """
    op = call.step.op_type
    if op in operators.FREE - _SUMS:
        return 0
    with np.errstate(all="ignore"):
        if op in _SUMS:
            return _cancellations(call)
        if op == "BatchNormalization":
            return _batchnorm(call)
        if op not in operators.PRODUCTS and op not in _LINEAR:
            # The operator's arithmetic is unknown, so assume that it multiplies any two values. Each
            # floating-point status flag that it set (denormal operand or underflow) adds 1.
            return sum(_near_values(array, 0.5) for array in call.arrays) + call.flags.bit_count()
        if not any(_near_values(array, 0.5) for array in call.arrays):
            return 0
        if op in operators.PRODUCTS:
            return _products(call)
        if op in ("Mul", "PRelu"):
            return _elementwise_products(call)
        return sum(map(_near_values, call.arrays))


def _without_outputs(step: Step) -> Step:
    proto = onnx.NodeProto()
    proto.CopyFrom(step.proto)
    del proto.output[:]
    return replace(step, node=replace(step.node, proto=proto))


def _near_limit(dtype: np.dtype) -> float:
    return (floatbits.smallest_normal(dtype) if dtype.itemsize == 8 else floatbits.SMALLEST_NORMAL) * MARGIN


def _near_values(array: np.ndarray, power: float = 1) -> int:
    """Counts the values that are nearly subnormal or, with a `power` of 0.5, whose squares are."""
    if array.dtype == np.float16 or not floatbits.is_float(array.dtype):
        return 0
    return count_small(array, _near_limit(array.dtype) ** power)


def _near_products(a: _Range, b: _Range, dtype: np.dtype) -> int:
    """Counts the channels in which a value of `a` times a value of `b` may come close to stalling."""
    root = _near_limit(dtype) ** 0.5  # dividing by it keeps float64's products in range
    deep = (_DEEP_UNDERFLOW_FLOAT64 if dtype.itemsize == 8 else _DEEP_UNDERFLOW) / MARGIN**2
    least, most = (a[0] / root) * (b[0] / root), (a[1] / root) * (b[1] / root)
    return int(np.count_nonzero((least < 1) & (most > deep)))


def _cancellations(call: Call) -> int:
    """Counts the sums that may cancel to a subnormal: those with several barely normal terms."""
    operands = [call.operand(index) for index in range(len(call.step.proto.input))]
    near = [x for x in operands if _near_values(x)]
    if len(near) < 2:
        return 0
    normal = (
        floatbits.nonzero_below(x, _near_limit(x.dtype))
        & ~floatbits.nonzero_below(x, _near_limit(x.dtype) / MARGIN)
        for x in near
    )
    return int(np.count_nonzero(sum(mask.astype(np.int8) for mask in normal) > 1))


def _elementwise_products(call: Call) -> int:
    """The exposure of a Mul or PRelu.

    A nearly subnormal factor counts unless a Mul multiplies it by a constant zero. A zero activation does not
    excuse it, since that activation may be nonzero on another input.
    """
    a, b = (np.abs(call.operand(index), dtype=np.float64) for index in (0, 1))
    dtype, count = call.operand(0).dtype, 0
    for x, other, name in ((a, b, call.step.proto.input[1]), (b, a, call.step.proto.input[0])):
        near = (x > 0) & (x < _near_limit(dtype))
        free = name in call.step.constants and call.step.op_type == "Mul" and not other.all()
        count += int(np.count_nonzero(near & (other > 0) if free else near))
    return count + _near_products((a, a), (b, b), dtype)


def _products(call: Call) -> int:
    x, x_axis, weights, weight_axis = _by_channel(call)
    factors = _range(weights, weight_axis)
    others = [array for array in call.arrays if array is not x]
    near = sum(map(_near_values, others))
    if _near_values(x):
        # A channel whose weights are all zero multiplies nothing.
        used = factors[1] > 0 if call.step.proto.input[1] in call.step.constants else factors[1] >= 0
        near += _near_values(x if used.all() else x.compress(used, x_axis))
    return near + _near_products(_activation_range(x, x_axis), factors, x.dtype)


def _by_channel(call: Call) -> tuple[np.ndarray, int, np.ndarray, int]:
    """Returns the first operand, the axis that is summed over in it, and the same two for the second."""
    op, step, x, weights = call.step.op_type, call.step, call.operand(0), call.operand(1)
    if op == "Conv":
        groups = step.attribute("group", 1)
        by_input = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).swapaxes(1, 2)
        return x, 1, by_input.reshape(x.shape[1], -1), 0
    if op == "ConvTranspose":
        return x, 1, weights, 0
    if op == "Gemm":
        return x, 0 if step.attribute("transA") else -1, weights, 1 if step.attribute("transB") else 0
    return x, -1, weights, max(weights.ndim - 2, 0)


def _range(array: np.ndarray, axis: int | None) -> _Range:
    others = tuple(index for index in range(array.ndim) if axis is None or index != axis % array.ndim)
    most = np.asarray(floatbits.magnitude_bits(array).max(others, initial=0))
    return least_magnitudes(array, axis), most.view(array.dtype).astype(np.float64)


def _activation_range(x: np.ndarray, axis: int | None) -> _Range:
    least, most = _range(x, axis)
    return np.minimum(least, _UNSEEN_ACTIVATION), np.where(most > 0, most, _UNSEEN_ACTIVATION)


def _batchnorm(call: Call) -> int:
    """Exposure of a BatchNorm. An engine may multiply x or the mean, by gamma or by gamma / deviation."""
    x, gamma, beta, mean, variance = (call.operand(index) for index in range(5))
    near = sum(map(_near_values, (x, gamma, beta, mean)))
    if not any(_near_values(array, 0.5) for array in (x, gamma, mean)):
        return near
    gamma, mean, variance = (np.abs(array, dtype=np.float64).reshape(-1) for array in (gamma, mean, variance))
    scale = gamma / np.sqrt(variance + call.step.attribute("epsilon", 1e-5))
    values = _activation_range(x, 1 if gamma.size == x.shape[1] else None), (mean, mean)
    return near + sum(_near_products(value, (f, f), x.dtype) for value in values for f in (scale, gamma))
