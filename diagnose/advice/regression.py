"""The --baseline check: compares a model's work (FLOPs and memory traffic) with an earlier report's."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

from layerlag.diagnose.advice.baseline import SAVING, Baseline, LayerWork, work_of
from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.model.operators import INTEGER_ARITHMETIC
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Layer

REGRESSION = "regression"
# The weight of one byte of traffic, in FLOPs. It is not measured, so that baselines compare across machines.
_FLOPS_A_BYTE = 8
# The cost of an operation relative to float32: a vector holds four times as many int8 values, and half as
# many float64 ones. A CPU computes float16 and bfloat16 in float32. torch's qint8 is not listed, because
# its layers' `flops` already include the discount.
_COST_BY_TYPE = {"int8": 0.25, "float64": 2.0}
_MOST_NAMED = 3

_Pair = tuple[LayerWork, LayerWork | None]
# Keys for matching a layer with one in the baseline, strongest first. Names alone fail on renumbered layers.
_MATCH_KEYS: tuple[Callable[[LayerWork], Hashable], ...] = (
    lambda layer: (layer.name, layer.op, layer.flops, *layer.output_shape),
    lambda layer: (layer.op, layer.flops, *layer.output_shape),
    lambda layer: (layer.flops, layer.bytes, *layer.output_shape),
    lambda layer: (layer.name, layer.op),
    lambda layer: (layer.op, *layer.output_shape),
    lambda layer: (layer.flops, *layer.output_shape),  # the same layer in another type
    lambda layer: layer.op,
)


def compare_work(table: Sequence[Layer], baseline: Baseline, limit: float) -> tuple[list[Finding], list[str]]:
    """A finding where the work has grown past `limit`, or else a note of how it compares.

    Growth is the larger of two ratios: of FLOPs, and of FLOPs plus weighted bytes. So saved FLOPs can offset
    added traffic, but not the reverse.
    """
    layers, before = work_of(table), baseline.layers
    if any(layer.dtype is None for layer in before):
        layers, before = _infer_types(layers), _infer_types(before)
    (flops, traffic), (old_flops, old_traffic) = _totals(layers), _totals(before)
    together = sum(map(_work, layers)) / sum(map(_work, before))
    growth = max(together, flops / old_flops if old_flops else 0.0)
    part = " in the layers that ran" * bool(baseline.skipped)
    weighed = ", weighted by the cost of its data type," * any(
        x.dtype in _COST_BY_TYPE for x in (*layers, *before)
    )
    figures = (
        f"{times(growth)} that of the baseline {baseline.name}{part}, and the limit is {times(limit)}: "
        f"arithmetic{weighed} {_change(old_flops, flops, 'FLOP')}, "
        f"memory traffic {_change(old_traffic, traffic, 'B')}"
    )
    if growth <= limit:
        return [], [f"No regression. Counted work is {figures}."]
    grown = sorted(
        (pair for pair in _pair_layers(layers, before) if _added_work(pair) > 0),
        key=_added_work,
        reverse=True,
    )
    named = "; ".join(map(_growth_of, grown[:_MOST_NAMED]))
    rest = f"; and {counted(len(grown) - _MOST_NAMED, 'more layer')} grew" * (len(grown) > _MOST_NAMED)
    finding = Finding(
        kind="runtime",
        code=REGRESSION,
        severity="problem",
        headline=f"Counted work has grown to {times(growth)} the baseline's",
        message=f"Counted work is {figures}." + f" Layer {named}{rest}." * bool(grown),
        layers=[layer.name for layer, _ in grown],
        fix=f"If the growth is intended, raise --max-growth, or save a new baseline with {SAVING}.",
    )
    return [finding], []


def _infer_types(layers: Sequence[LayerWork]) -> list[LayerWork]:
    """Sets each layer's type from its operator's name, for a comparison with a report that has no types."""
    return [x._replace(dtype="int8" if INTEGER_ARITHMETIC.search(x.op) else "float32") for x in layers]


def _pair_layers(layers: Sequence[LayerWork], before: Sequence[LayerWork]) -> list[_Pair]:
    """Each layer with its counterpart in the baseline, or with None if it is new."""
    if [layer.op for layer in layers] == [layer.op for layer in before]:
        return list(zip(layers, before, strict=True))
    pairs: list[_Pair] = []
    for key in _MATCH_KEYS:
        waiting: defaultdict[Hashable, deque[LayerWork]] = defaultdict(deque)
        for old in before:
            waiting[key(old)].append(old)
        found = [(new, alike.popleft() if (alike := waiting[key(new)]) else None) for new in layers]
        pairs += [(new, old) for new, old in found if old]
        taken = {id(old) for _, old in found}
        layers, before = [new for new, old in found if not old], [x for x in before if id(x) not in taken]
    return [*pairs, *((new, None) for new in layers)]


def _arithmetic(layer: LayerWork) -> int:
    return round(layer.flops * _COST_BY_TYPE.get(layer.dtype or "", 1))


def _work(layer: LayerWork) -> int:
    return _arithmetic(layer) + _FLOPS_A_BYTE * layer.bytes


def _totals(layers: Sequence[LayerWork]) -> tuple[int, int]:
    return sum(map(_arithmetic, layers)), sum(layer.bytes for layer in layers)


def _added_work(pair: _Pair) -> int:
    new, old = pair
    return max(_work(new) - _work(old), _arithmetic(new) - _arithmetic(old)) if old else _work(new)


def _growth_of(pair: _Pair) -> str:
    new, old = pair
    if old is None:
        amounts = [_amount(size, unit) for size, unit in ((new.flops, "FLOP"), (new.bytes, "B")) if size]
        return f"{new.name} ({new.op}) is new, with {' and '.join(amounts)}"
    by_arithmetic = new.flops - old.flops >= _FLOPS_A_BYTE * (new.bytes - old.bytes) and new.flops > old.flops
    change = _change(old.flops, new.flops, "FLOP") if by_arithmetic else _change(old.bytes, new.bytes, "B")
    if new.dtype != old.dtype:
        change = "from {} to {}".format(*(f"{_amount(x.flops, 'FLOP')} in {x.dtype}" for x in (old, new)))
    return f"{new.name} ({new.op}{f', was {old.name}' * (old.name != new.name)}) went {change}"


def _change(old: int, new: int, unit: str) -> str:
    return f"from {_amount(old, unit)} to {_amount(new, unit)}"


def _amount(size: int, unit: str) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"
