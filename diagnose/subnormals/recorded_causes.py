"""The causes of a recorded run. Recounting finds the tensors; an operator is behind what they leave."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.recording import Operation
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.report.diagnosis import Cause
from layerlag.diagnose.subnormals.recorded import record_again
from layerlag.diagnose.subnormals.recounting import recounted_causes
from layerlag.diagnose.subnormals.suspects import suspects
from layerlag.diagnose.subnormals.worst_case import WorstCase
from layerlag.kernels.counting import holds_below
from layerlag.kernels.floatbits import clamp

_MOST_ORIGINS = 16

# The layers from a cause to an operation.
_Path = tuple[str, ...]


def recorded_causes(case: WorstCase) -> list[Cause]:
    ran = case.survey
    if not ran.subnormal_ops:
        return []
    operations = cleaned = ran.recording or ()
    tensors = suspects(ran.plan, ran.plan)
    if tensors or any(holds_below(value, SMALL) for value in ran.feeds.values()):
        feeds = {name: clamp(value, SMALL) for name, value in ran.feeds.items()}
        with suppress(CannotRun), case.deployed(thresholds=dict.fromkeys(tensors, SMALL)) as engine:
            cleaned = record_again(ran, engine, feeds)
    causes = _operator_causes(cleaned)
    if sum(item.stalls.ops for item in cleaned) != ran.subnormal_ops:  # or cleaning changes nothing
        causes = recounted_causes(case, causes)
    return [cause if cause.kind == "operator" else _followed(cause, operations) for cause in causes]


def _operator_causes(operations: Sequence[Operation]) -> list[Cause]:
    """Each stall goes to the layers that first made the tiny values that it meets, or else to its own."""
    origins: list[dict[str, _Path]] = []
    blamed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    paths: dict[tuple[str, str], _Path] = {}
    for item in operations:
        met = {name: path for at in item.tiny_from for name, path in origins[at].items()}
        met = dict([*met.items()][:_MOST_ORIGINS]) or {item.layer: ()}
        origins.append({name: _extended(path, item.layer) for name, path in met.items()})
        for name, path in origins[-1].items() if item.stalls.ops else ():
            blamed[name][item.layer] += -(-item.stalls.ops // len(met))
            paths.setdefault((name, item.layer), path)
    exponents = {item.layer: dict(item.exponents) for item in operations if item.exponents}
    total = sum(ops.total() for ops in blamed.values())
    causes = (
        Cause(
            tensor=f"{name}.output",
            kind="operator",
            channels=[],
            axis=None,
            share=ops.total() / total,
            removed_alone=None,
            together_with=[],
            layers=[layer for layer, _ in ops.most_common()],
            path=list(paths[name, ops.most_common(1)[0][0]]),
            exponents=exponents.get(name, {}),
        )
        for name, ops in blamed.items()
    )
    return sorted(causes, key=lambda cause: -cause.share)


def _followed(cause: Cause, operations: Sequence[Operation]) -> Cause:
    """With the layers that its tiny values reach and stall."""
    reached: dict[int, _Path] = {}
    ops: Counter[str] = Counter()
    paths: dict[str, _Path] = {}
    for at, item in enumerate(operations):
        trails = [reached[earlier] for earlier in item.tiny_from if earlier in reached]
        if trails or cause.tensor in (item.inputs if cause.kind == "input" else item.stored):
            reached[at] = _extended(trails[0] if trails else (), item.layer)
            ops[item.layer] += item.stalls.ops
            paths.setdefault(item.layer, reached[at])
    layers = [layer for layer, _ in (+ops).most_common()]
    return replace(cause, layers=layers, path=list(paths[layers[0]])) if layers else cause


def _extended(path: _Path, layer: str) -> _Path:
    return path if layer in path else (*path, layer)
