"""One run of an outlined model. The hardware counts the whole, and each layer alone gives its part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from layerlag.diagnose.engines.outlined.layers import WorkingLayer
from layerlag.diagnose.engines.outlined.loads import Pace, load
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.recording import Allowance, OperatorRun, Stalls
from layerlag.diagnose.engines.runner import CpuRunner, can_trap
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.census import Census, census, exponent_histogram
from layerlag.kernels.counting import holds_below
from layerlag.kernels.floatbits import TINY
from layerlag.kernels.fpmode import Flags
from layerlag.probes.trap.tally import TrapCount

# A layer here can't be counted on a sample, so a run gets this many times the usual traps.
_GENEROSITY = 10
# The layers account for the whole where their sum is within this share of it.
_CLOSE = 0.02


@dataclass(frozen=True)
class Dissection:
    values: Mapping[str, np.ndarray]  # every input and activation that the engine can show
    alone: Callable[[WorkingLayer], Callable[[], object]]  # on those values. Raises CannotRun


class Recorder:
    def __init__(
        self, layers: Sequence[WorkingLayer], run: Dissection, feeds: Feeds, channel_axis: int, pace: Pace
    ) -> None:
        self._layers, self._run = layers, run
        tiny = {name for name, value in run.values.items() if holds_below(value, TINY)}
        makers = {name: at for at, layer in enumerate(layers) for name in layer.operation.writes}
        stores_tiny = cache(_stores_tiny)
        self._seen: list[OperatorRun] = []
        self._exposed: list[int] = []  # the layers that read or write a tiny value
        for at, layer in enumerate(layers):
            operation = layer.operation
            written = [name for name in operation.writes if name in run.values]
            tiny_from = {makers[name] for name in tiny.intersection(layer.activations) & makers.keys()}
            made = [run.values[name] for name in written if name in tiny and not tiny_from]
            if tiny & {*operation.reads, *written} or any(map(stores_tiny, layer.stored.values())):
                self._exposed.append(at)
            self._seen.append(
                OperatorRun(
                    layer=operation.name,
                    op=operation.op,
                    operator=operation.op,
                    stalls=Stalls(),
                    flags=Flags.NONE,
                    load=load(layer, run.values, channel_axis, pace),
                    shape=run.values[written[0]].shape if written else (),
                    census=sum((_census(run.values[name]) for name in written), Census()),
                    stored=tuple(layer.stored),
                    inputs=tuple(name for name in layer.activations if name in feeds),
                    tiny_from=tuple(sorted(earlier for earlier in tiny_from if earlier < at)),
                    exponents=exponent_histogram(made[0]) if made else {},
                )
            )

    def operations(self, model: CpuRunner, allowance: Allowance) -> list[OperatorRun]:
        """With nothing `shared`, the layers are as they count alone, and need not add up to the whole."""
        traps = _GENEROSITY * (allowance.shared or allowance.each)
        whole = model.count(traps, traps)
        if not can_trap():  # an engine may put the flags back, so a tiny value is as good as one
            for at in self._exposed or range(len(self._seen)) if whole.capped or self._exposed else ():
                self._seen[at] = replace(self._seen[at], stalls=Stalls(at_least=True))
            return self._seen
        if not (whole.total or whole.met or whole.capped):
            return self._seen
        if whole.capped:
            traps = max(traps // max(len(self._exposed), 1), allowance.each)
        # With no stall to place, a layer is run only for its flags.
        counts = self._alone(self._exposed, traps if whole.total or whole.capped else 1)
        if sum(count.total for count in counts.values()) < (1 - _CLOSE) * whole.total and not whole.capped:
            counts |= self._alone([at for at in range(len(self._seen)) if at not in self._exposed], traps)
        for at, stalls in self._shared_out(whole, counts).items():
            self._seen[at] = replace(self._seen[at], stalls=stalls)
        return self._seen

    def _alone(self, places: Sequence[int], traps: int) -> dict[int, TrapCount]:
        counts = {}
        for at in (at for at in places if self._seen[at].load.flops):
            with suppress(CannotRun):
                run = self._run.alone(self._layers[at])
                runner = CpuRunner(lambda run=run: [run()])  # type: ignore[misc]
                counts[at] = count = runner.count(traps, traps)
                if count.total or count.free:
                    self._seen[at] = replace(self._seen[at], flags=runner.flags())
        return counts

    def _shared_out(self, whole: TrapCount, counts: Mapping[int, TrapCount]) -> dict[int, Stalls]:
        """Alone, a layer is not fused with others, and so may stall more or less than in the model."""
        parts = {at: count.total for at, count in counts.items() if count.total}
        summed = sum(parts.values())
        total = max(whole.total, summed) if whole.capped else whole.total
        is_short = whole.capped and (not summed or any(c.capped for c in counts.values()) or summed < total)
        if not total and not is_short:
            return {}
        # Failing all else, the layers that don't run alone are the likeliest.
        places = [at for at in self._exposed if at not in counts] or self._exposed or range(len(self._seen))
        parts = parts or {at: self._seen[at].load.flops or 1 for at in places}
        estimated, traps = abs(summed - total) > _CLOSE * total, max(whole.total + whole.free, total)
        shares, seen, weight = {}, 0, sum(parts.values())
        for at, part in parts.items():
            ops = (seen + part) * total // weight - seen * total // weight
            shares[at], seen = Stalls(ops, traps * part // weight, estimated, is_short), seen + part
        return shares


def _stores_tiny(tensor: Tensor) -> bool:
    return any(holds_below(chunk, TINY) for chunk in tensor.chunks())


def _census(values: np.ndarray) -> Census:
    """Widened, a float16 subnormal is an ordinary number."""
    counts = census(values) if values.dtype.kind not in "OSU" else Census()
    return replace(counts, subnormal=0) if values.dtype == np.float16 else counts
