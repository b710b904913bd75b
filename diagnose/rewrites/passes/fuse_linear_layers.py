"""Two rewrites that fuse several linear layers (convolutions or matrix products) into one.

merge-branches adds parallel branches into the widest kernel among them, as RepVGG does for deployment.

    Conv(x, W₁) + Conv(x, W₂) + scale · x  =  Conv(x, W₁ + W₂ + scale · I)

The branches need the same input, stride and groups, in float32, and each kernel must lie within the widest.
Adding up their biases must not round away an epsilon (a tiny bias beside a large one).

merge-series multiplies out two linear layers that have nothing between them.

    W₂·(W₁·x + b₁) + b₂  =  (W₂·W₁)·x + (W₂·b₁ + b₂)

Both must be the same operator, in float32 and without groups, and the second must be pointwise (1×1). The
new weight must have no more values than the two old ones together, and must not overflow. If the input may be
huge, the weight must not underflow either. The new bias must not round away an epsilon.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import permutations

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.linear_layers import WEIGHT, ReceptiveField, receptive_field
from layerlag.diagnose.rewrites.passes.fold_scales import Affine, chains
from layerlag.diagnose.rewrites.structure import Structure


@dataclass(frozen=True)
class _Branch:
    """One term of a sum: a convolution of `source`, a scaled and shifted `source`, or `source` itself."""

    value: str
    source: str
    convolution: Step | None = None
    affine: Affine | None = None


def branch_sites(model: Structure) -> list[Site]:
    sums = [
        step for step in model.steps("Add", "Sum") if _is_sum(step) and _can_reorder(model, step.writes[0])
    ]
    affines = {chain.result: chain for chain in model.once(chains)} if sums else {}
    found, inner = [], set[Step]()
    for last in reversed(sums):
        if last in inner:
            continue
        steps = [last]
        branches = [_branch(model, name, affines) for name in _terms(model, last, steps)]
        inner.update(steps)
        targets = [branch for branch in branches if branch.convolution]
        options = [(t, [b for b in branches if b is not t and _fits(model, b, t)]) for t in targets]
        target, others = max(options, key=lambda option: len(option[1]), default=(branches[0], []))
        if others and not _loses_shift(model, [target, *others]):
            rest = [branch.value for branch in branches if all(branch is not other for other in others)]
            steps += (step for branch in (target, *others) for step in _steps(branch))
            found.append(
                Site(steps, partial(_merge_branches, last=last, target=target, others=others, rest=rest))
            )
    return found[::-1]


def _is_sum(step: Step) -> bool:
    return not step.constants and len(step.activations) == len(step.proto.input)


def _can_reorder(model: Structure, total: str) -> bool:
    # An infinite input can give NaN in separate branches (inf - inf) but infinity in the merged kernel. A max
    # pool would show the difference, because it skips a NaN and keeps an infinity.
    is_sensitive = safety.needs_exact_rounding(model, total) or safety.is_max_pooled(model, total)
    return model.dtype(total) == np.float32 and not is_sensitive


def _terms(model: Structure, step: Step, steps: list[Step]) -> Iterator[str]:
    """The terms of a sum. A nested sum that nothing else reads is expanded, and appended to `steps`."""
    waiting = list(step.proto.input)
    while waiting:
        producer = model.producer(name := waiting.pop(0), "Add", "Sum")
        if producer and _is_sum(producer) and model.only_reader(name):
            steps.append(producer)
            waiting += producer.proto.input
        else:
            yield name


def _branch(model: Structure, name: str, affines: Mapping[str, Affine]) -> _Branch:
    producer = model.producer(name, "Conv")
    if model.only_reader(name) and producer and producer in model.linear_layers:
        return _Branch(name, producer.proto.input[0], convolution=producer)
    if model.only_reader(name) and name in affines:
        return _Branch(name, affines[name].source, affine=affines[name])
    return _Branch(name, name)


def _steps(branch: _Branch) -> Sequence[Step]:
    return [branch.convolution] if branch.convolution else branch.affine.steps if branch.affine else []


def _shift(model: Structure, branch: _Branch) -> np.ndarray:
    if branch.convolution:
        return model.bias(branch.convolution)
    return branch.affine.shift if branch.affine else np.zeros(1)


def _loses_shift(model: Structure, branches: Sequence[_Branch]) -> bool:
    shifts = [_shift(model, branch) for branch in branches]
    is_large = any(np.abs(shift).max() > safety.LARGEST_SHIFT for shift in shifts)
    return is_large or any(safety.loses_shift(*pair) for pair in permutations(shifts, 2))


def _receptive_field(model: Structure, branch: _Branch) -> ReceptiveField:
    if step := branch.convolution:
        return receptive_field(step, model.shape(step.proto.input[WEIGHT]))
    return ReceptiveField.pointwise(len(model.shape(branch.source)) - 2)


def _fits(model: Structure, other: _Branch, target: _Branch) -> bool:
    """Whether the branch `other` can be added into the kernel of the convolution `target`."""
    assert target.convolution
    if (
        other.source != target.source
        or _receptive_field(model, other).place_in(_receptive_field(model, target)) is None
    ):
        return False
    shape = model.shape(target.convolution.proto.input[WEIGHT])
    if other.convolution:
        return model.shape(other.convolution.proto.input[WEIGHT])[:2] == shape[:2]
    keeps_width = shape[0] == model.shape(target.source)[1]
    return keeps_width and (not other.affine or other.affine.is_along(1 - len(shape)))


def _merge_branches(
    editor: Editor, last: Step, target: _Branch, others: Sequence[_Branch], rest: Sequence[str]
) -> None:
    model, step = editor.model, target.convolution
    assert step

    def add_others(weight: np.ndarray) -> np.ndarray:
        total, filters = weight.astype(np.float64), np.arange(len(weight))
        for other in others:
            place = _receptive_field(model, other).place_in(_receptive_field(model, target)) or ()
            if other.convolution:
                total[(..., *place)] += model.constant(other.convolution.proto.input[WEIGHT])
            else:
                centre = (filters, filters % weight.shape[1], *(span.start for span in place))
                total[centre] += other.affine.scale if other.affine else 1
        return total

    shifts = [_shift(model, other) for other in others]
    editor.transform(step, WEIGHT, add_others)
    editor.transform_bias(step, lambda bias: bias + sum(shifts))
    editor.replace_with_value(last, reduce(partial(editor.add_before, last, "Add"), rest))


def series_sites(model: Structure) -> list[Site]:
    pairs: dict[Step, Step] = {}
    for first in model.linear_layers:
        second = model.only_reader(first.writes[0])
        is_pair = first not in pairs and second in model.linear_layers
        if (
            second
            and is_pair
            and _saves_work(model, first, second)
            and _can_multiply_out(model, first, second)
        ):
            pairs[second] = first
    return [
        Site([first, second], partial(_merge_series, first=first, second=second))
        for second, first in pairs.items()
    ]


def _saves_work(model: Structure, first: Step, second: Step) -> bool:
    layers = model.linear_layers[first], model.linear_layers[second]
    has_groups = any(layer.groups > 1 for layer in layers)
    if first.op_type != second.op_type or first.op_type == "ConvTranspose" or has_groups:
        return False
    before, after = (model.shape(step.proto.input[WEIGHT]) for step in (first, second))
    if model.dtype(first.writes[0]) != np.float32 or not receptive_field(second, after).is_pointwise:
        return False
    merged = math.prod(before) // before[layers[0].filter_axis] * after[layers[1].filter_axis]
    return merged <= math.prod(before) + math.prod(after)


def _can_multiply_out(model: Structure, first: Step, second: Step) -> bool:
    bias, output = model.bias(first), second.writes[0]
    # Max pools matter for the reason that `_can_reorder` gives.
    if safety.needs_exact_rounding(model, output) or safety.is_max_pooled(model, output):
        return False
    if np.abs(bias).max() > safety.LARGEST_SHIFT:
        return False
    with np.errstate(all="ignore"):
        product = _times_weight(model, second, filters := model.filters(first)).astype(np.float32)
    if safety.leaves_range(model, first.proto.input[0], filters, product):
        return False
    return not safety.loses_shift(_times_weight(model, second, bias), model.bias(second))


def _times_weight(model: Structure, layer: Step, values: np.ndarray) -> np.ndarray:
    """Multiply the first axis of `values` by a pointwise layer's weight, in float64."""
    filters = model.filters(layer)
    return np.tensordot(filters.reshape(filters.shape[:2]).astype(np.float64), values, 1)


def _merge_series(editor: Editor, first: Step, second: Step) -> None:
    model, view = editor.model, editor.model.linear_layers[first].filters_first
    editor.transform(first, WEIGHT, lambda weight: view(_times_weight(model, second, view(weight))))
    if first.op_type != "MatMul":
        second_bias = model.bias(second)
        editor.transform_bias(first, lambda bias: _times_weight(model, second, bias.ravel()) + second_bias)
    editor.replace_with_value(second, editor.rename_output(first))
