"""Code shared by the runtimes (engines) that run their own file formats: LiteRT, ncnn and OpenVINO.

It counts each layer's stalls, which are instructions that take the CPU's slow path on a subnormal. A stall is
counted by a trap: a floating-point exception that interrupts the run. Traps are slow, so their number is
limited, and a count that reaches the limit is "capped". The whole model is counted first, and then its layers
are run alone. The whole count is divided among the layers in proportion to their own counts.

A value is tiny if it is below about 1e-19, so that the product of two such values underflows.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.protocol import (
    CannotRun,
    Engine,
    Instance,
    Job,
    OperatorRun,
    OperatorWork,
    Profile,
    Stalls,
    TrapBudget,
)
from layerlag.diagnose.engines.runner import CpuRunner, can_trap, trapped
from layerlag.diagnose.formats import write_cleaned
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.network import WorkingLayer, working_layers
from layerlag.diagnose.model.operators import names
from layerlag.diagnose.model.values import Feeds, Shape
from layerlag.kernels.census import Census, census, exponent_histogram
from layerlag.kernels.counting import holds_below, holds_subnormals
from layerlag.kernels.floatbits import TINY
from layerlag.kernels.fpmode import Flags
from layerlag.probes.timing import cpu_clock
from layerlag.probes.trap.counter import TrapCount

# Other engines estimate a large count from a sample of a layer's input. These engines can't, so they may use
# this many times the traps that a TrapBudget allows.
_TRAP_FACTOR = 10
# The layers' counts account for the whole model's count if their sum is within this fraction of it.
_SUM_TOLERANCE = 0.02
_NEVER_STALL = names("Abs BitCast Cast Concat Gather Less Max Min Neg Reshape Shape Where")
# Operators that can produce tiny values internally without any in their outputs. "" is an unknown operator.
_TINY_INSIDE = ("", "RNN", "Attention", "LpNormalization", "BatchNormalization", "Pow")
_VIEWS = ("Reshape", "Shape")
_LAYER_CYCLES = 2_500  # the fixed cost of starting a layer


class EngineOverhead(NamedTuple):
    """The CPU cycles that an engine takes beyond those of an ideal kernel. They go into projected times."""

    per_value: float  # for each value that a layer reads or writes
    per_product: float = 0.0  # for each multiply-add


@dataclass(frozen=True)
class CapturedRun:
    """The values of one run, from which each layer can be run again alone."""

    values: Mapping[str, np.ndarray]  # the model's inputs, and every activation that the engine exposes
    prepare: Callable[[WorkingLayer], Callable[[], object]]  # returns a function that runs the given layer


class LayerRecorder:
    """Describes each layer of a captured run as an OperatorRun, and counts the layer's stalls."""

    def __init__(
        self,
        layers: Sequence[WorkingLayer],
        run: CapturedRun,
        feeds: Feeds,
        channel_axis: int,
        overhead: EngineOverhead,
    ) -> None:
        self._layers, self._run = layers, run
        tiny = {name for name, value in run.values.items() if holds_below(value, TINY)}
        producers = {name: at for at, layer in enumerate(layers) for name in layer.operation.writes}
        stores_below = cache(_stores_below)
        self._operators: list[OperatorRun] = []
        self._with_tiny: list[int] = []  # the layers that can stall, and read or write a tiny value
        self._reading_subnormals: list[int] = []
        for at, layer in enumerate(layers):
            operation = layer.operation
            written = [name for name in operation.writes if name in run.values]
            tiny_from = {producers[name] for name in tiny.intersection(layer.activations) & producers.keys()}
            made = [run.values[name] for name in written if name in tiny and not tiny_from]
            stored = [tensor for tensor in layer.stored.values() if stores_below(tensor, TINY)]
            if operation.onnx_op not in _NEVER_STALL and (stored or tiny & {*operation.reads, *written}):
                self._with_tiny.append(at)
                if any(stores_below(tensor, 0.0) for tensor in stored) or any(
                    holds_subnormals(run.values[name]) for name in tiny.intersection(operation.reads)
                ):
                    self._reading_subnormals.append(at)
            self._operators.append(
                OperatorRun(
                    layer=operation.name,
                    op=operation.op,
                    operator=operation.op,
                    stalls=Stalls(),
                    flags=Flags.NONE,
                    load=layer_work(layer, run.values, channel_axis, overhead),
                    shape=run.values[written[0]].shape if written else (),
                    census=sum((_census(run.values[name]) for name in written), Census()),
                    stored=tuple(layer.stored),
                    inputs=tuple(name for name in layer.activations if name in feeds),
                    tiny_from=tuple(sorted(earlier for earlier in tiny_from if earlier < at)),
                    exponents=exponent_histogram(made[0]) if made else {},
                )
            )

    def operations(self, model: CpuRunner, budget: TrapBudget) -> list[OperatorRun]:
        """Counts the stalls in `model`, the whole model, and returns the layers with their shares of them."""
        traps = _TRAP_FACTOR * (budget.shared or budget.each)
        whole = model.count(traps, traps)
        if not can_trap():
            # Here `capped` means only that the run set an FP exception flag. An engine may hide those flags,
            # so the layers with tiny values are marked as possibly stalling even if none was set.
            for at in self._with_tiny or (range(len(self._operators)) if whole.capped else ()):
                self._operators[at] = replace(self._operators[at], stalls=Stalls(at_least=True))
            return self._operators
        if not whole.total and not whole.capped:
            for at in self._reading_subnormals if whole.met else ():  # subnormals that caused no stall
                self._operators[at] = replace(self._operators[at], flags=Flags.OPERAND)
            return self._operators
        if whole.capped:
            traps = max(traps // max(len(self._with_tiny), 1), budget.each)
        else:  # a layer run alone may use other kernels, which can trap more often
            traps = 2 * (whole.total + whole.free)
        counts = {at: count for at in self._with_tiny if (count := self._count_alone(at, traps))}
        for at, layer in enumerate(self._layers):
            found = sum(count.total for count in counts.values())
            if whole.capped or found >= (1 - _SUM_TOLERANCE) * whole.total:
                break
            may_stall = layer.operation.onnx_op in _TINY_INSIDE and at not in counts
            if may_stall and (count := self._count_alone(at, traps)):
                counts[at] = count
        for at, stalls in self._divide(whole, counts).items():
            self._operators[at] = replace(self._operators[at], stalls=stalls)
        return self._operators

    def _count_alone(self, at: int, traps: int) -> TrapCount | None:
        try:
            run = self._run.prepare(self._layers[at])
            runner = CpuRunner(lambda: [run()])
            if (count := runner.count(traps, traps)).total or count.free:
                with trapped(1):  # with traps off, OpenVINO would have to compile the layer again
                    self._operators[at] = replace(self._operators[at], flags=runner.flags())
        except CannotRun:
            return None
        return count

    def _divide(self, whole: TrapCount, counts: Mapping[int, TrapCount]) -> dict[int, Stalls]:
        """Divides the whole count among the layers, in proportion to their counts when run alone.

        Their own counts need not add up to the whole, since a layer run alone isn't fused with others.
        """
        parts = {at: count.total for at, count in counts.items() if count.total}
        summed = sum(parts.values())
        total = max(whole.total, summed) if whole.capped else whole.total
        at_least = whole.capped and (not summed or any(c.capped for c in counts.values()) or summed < total)
        if not total and not at_least:
            return {}
        # If no layer stalled when run alone, divide the count by FLOPs. Divide it among the layers with tiny
        # values that could not be run alone, or else among all with tiny values, or else among all layers.
        untried = [at for at in self._with_tiny if at not in counts]
        places = untried or self._with_tiny or range(len(self._operators))
        parts = parts or {at: self._operators[at].load.flops or 1 for at in places}
        estimated, traps = abs(summed - total) > _SUM_TOLERANCE * total, max(whole.total + whole.free, total)
        shares, seen, weight = {}, 0, sum(parts.values())
        for at, part in parts.items():
            ops = (seen + part) * total // weight - seen * total // weight
            shares[at], seen = Stalls(ops, traps * part // weight, estimated, at_least), seen + part
        return shares


def _stores_below(tensor: Tensor, threshold: float) -> bool:
    return any(holds_below(chunk, threshold) for chunk in tensor.chunks())


def _census(values: np.ndarray) -> Census:
    """Counts values by magnitude. float16 subnormals don't count: in float32 they are normal."""
    counts = census(values) if values.dtype.kind not in "OSU" else Census()
    return replace(counts, subnormal=0) if values.dtype == np.float16 else counts


def layer_work(
    layer: WorkingLayer, values: Mapping[str, np.ndarray], channel_axis: int, overhead: EngineOverhead
) -> OperatorWork:
    operation, stored = layer.operation, [*layer.stored.values()]
    written = [values[name] for name in operation.writes if name in values]
    if operation.onnx_op in _VIEWS or not written:
        return OperatorWork(cycles=_LAYER_CYCLES)
    read = [values[name] for name in layer.activations if name in values]
    if operation.onnx_op == "Gather":  # a Gather reads only the rows that it returns
        read, stored = written, []
    shapes = {name: max(tensors, key=lambda t: t.size).shape for name, tensors in layer.constants.items()}
    operands = [values[name].shape if name in values else shapes.get(name, ()) for name in operation.reads]
    matrices = sum(tensor.size for tensor in stored if len(tensor.shape) > 1)
    like = "RNN" if operation.body else operation.onnx_op
    products = _multiply_adds(like, [*operands, (), ()], written[0].shape, matrices, channel_axis)
    if operation.body:  # a loop's first operand may be a counter, so use its largest input or output
        products = max(products, *(_rows(value.shape) * matrices for value in [*read, *written]))
    weights = sum(tensor.size * tensor.dtype.itemsize for tensor in stored)
    touched = [*read, *written]
    flops = 2 * products or max(value.size for value in touched)
    if stored and max(stored, key=lambda tensor: tensor.size).dtype.kind in "iu":
        products //= 4  # a 32-bit SIMD lane does four 8-bit multiply-adds at once
    cycles = overhead.per_value * sum(value.size for value in touched) + overhead.per_product * products
    all_bytes = weights + sum(value.nbytes for value in touched)
    return OperatorWork(flops, products, all_bytes, weights, _LAYER_CYCLES + cycles)


def _multiply_adds(like: str, operands: Sequence[Shape], out: Shape, matrices: int, axis: int) -> int:
    """The multiply-adds of a layer that works like the ONNX operator `like`, with `matrices` weights.

    Any other kind of layer gets 0. That understates the model's time without subnormals, so it can overstate
    a slowdown but never hide one.
    """
    first, second = operands[:2]
    if like in ("Conv", "ConvTranspose") and len(image := out if like == "Conv" else first) > 1:
        return math.prod(image) // max(image[axis], 1) * math.prod(second)
    if like == "MatMul" and out:
        return max(math.prod(first) * out[-1], math.prod(second) * _rows(out[-2:]))
    if like == "Attention" and len(second) > 1:
        return 2 * math.prod(first) * second[-2]
    return _rows(first) * matrices if like == "RNN" else 0


def _rows(shape: Shape) -> int:
    return math.prod(shape[:-1])


@contextmanager
def model_files(job: Job) -> Iterator[list[Path]]:
    """Yields the model's file and then its weight files, as temporary copies if `job` zeroes any weights."""
    checkpoint = job.model.checkpoint
    if not job.thresholds:
        yield [checkpoint.path, *checkpoint.companions]
        return
    with scratch_folder() as folder:
        yield write_cleaned(job.model, job.thresholds, folder / f"model{checkpoint.path.suffix}")


class NativeFileInstance(Instance):
    """A loaded model. Given `infer` and `capture_run` from a subclass, it counts and times each layer."""

    overhead: EngineOverhead

    def __init__(self, job: Job) -> None:
        network = job.model.network
        assert network and network.native_graph
        self.job, self.inputs, self.native_graph = job, network.inputs, network.native_graph
        self._layer_runs: dict[str, Callable[[], object]] | None = None
        self._timings: list[Mapping[str, float]] = []

    @cached_property
    def layers(self) -> list[WorkingLayer]:
        return working_layers(self.job.model)

    def capture_run(self, feeds: Feeds) -> CapturedRun:
        """Runs the model once and keeps every activation. Raises CannotRun."""
        raise NotImplementedError

    def record(self, feeds: Feeds, budget: TrapBudget) -> Sequence[OperatorRun]:
        run = self.capture_run(feeds)
        recorder = LayerRecorder(self.layers, run, feeds, self.native_graph.channel_axis, self.overhead)
        return recorder.operations(CpuRunner.of(self, feeds), budget)

    def measure_layers(self, feeds: Feeds, meter: Callable[[], float]) -> Mapping[str, float] | None:
        if self._layer_runs is None:
            captured = self.capture_run(feeds)
            try:
                self._layer_runs = {layer.operation.name: captured.prepare(layer) for layer in self.layers}
                note = "Each layer was timed alone, so their times can add up to more than the model's."
            except CannotRun as error:
                self._layer_runs = {}
                note = f"The layers were not timed, because one of them doesn't run alone: {error}."
            self.notes = [*self.notes, note]
        growth = {}
        for name, run in self._layer_runs.items():
            start = meter()
            run()
            growth[name] = meter() - start
        return growth

    def observe(self, feeds: Feeds) -> None:
        self._timings.append(self.measure_layers(feeds, cpu_clock()) or {})

    def profile(self) -> Profile | None:
        seconds = {name: statistics.median(run[name] for run in self._timings) for name in self._timings[0]}
        return Profile(seconds) if seconds else None


def recipe_with(comment: str, example: str) -> str:
    """The snippet (recipe) that shows users how to turn on flush-to-zero in an engine that has no option."""
    return f"""\
from layerlag.probes import flush_to_zero
# {comment}
# Threads keep the mode that they start in, so load the model through this too.
@flush_to_zero()
def flushed(call, *arguments):  # as in flushed({example})
    return call(*arguments)"""


class _FlushedInstance(Instance):
    """Runs a model through `flushed`, the function that the snippet from `recipe_with` defines."""

    def __init__(self, flushed: Callable[..., Any], inner: Instance) -> None:
        self._flushed, self._inner = flushed, inner

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        return self._flushed(self._inner.infer, feeds)

    def reset(self) -> None:
        self._inner.reset()


class NativeFileEngine(Engine):
    takes_onnx = False
    instance: Callable[[Job, list[Any]], NativeFileInstance]

    @contextmanager
    def load(self, job: Job) -> Iterator[Instance]:
        with model_files(job) as files:
            yield self.instance(job, files)

    @contextmanager
    def load_by_recipe(self, job: Job) -> Iterator[Instance]:
        flushed = self.follow_recipe()["flushed"]
        with model_files(job) as files:
            yield _FlushedInstance(flushed, flushed(self.instance, job, files))
