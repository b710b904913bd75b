"""Finds safe thresholds for one model, writes the cleaned copy, counts its stalls and compares its outputs.

To clean a tensor is to zero its values below a threshold. A stall is an instruction that takes an Intel CPU's
slow path on a subnormal, and a sample is one set of inputs. `GraphCleaner` is for a model with an ONNX graph:
thresholds come from a simulation, and safety from error bounds. `RunCleaner` is for any other model, which it
runs in its own engine with trial thresholds.
"""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.cleaning.changes import (
    DEFAULT_TOLERANCE,
    ESTIMATE_SLACK,
    can_clean,
    find_packed,
    find_subnormals,
    largest_weight,
)
from layerlag.diagnose.cleaning.error_bounds.propagation import unsafe_tensors
from layerlag.diagnose.cleaning.thresholds import find_thresholds, useful_levels
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.plan import Plan, make_plan
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.experiments.agreement import Agreement, Reference, Tolerance
from layerlag.diagnose.experiments.check_inputs import given_inputs, other_values
from layerlag.diagnose.experiments.loaded_model import DeployedModel, LoadedModel
from layerlag.diagnose.experiments.segments import loaded
from layerlag.diagnose.formats import write_cleaned
from layerlag.diagnose.inputs import Sample, generate_like
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.network import Model, working_layers
from layerlag.diagnose.report.cleaning import Withheld
from layerlag.diagnose.scanning.counting import ABOVE_TINY, is_suspect
from layerlag.diagnose.subnormals.analysis import GraphAnalysis
from layerlag.diagnose.subnormals.counted_model import CountedModel, simulate_run
from layerlag.diagnose.subnormals.recounting import Recounter, accept_by_bisection, stalls_reached_by
from layerlag.diagnose.subnormals.suspects import (
    Suspect,
    guard_tensors,
    native_guards,
    padded_variances,
    stores_below,
    suspects,
)
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census
from layerlag.kernels.counting import holds_subnormals
from layerlag.kernels.floatbits import smallest_normal

# At this vector width the simulation uses no blocked layout, like onnxruntime with its optimisations off.
_UNOPTIMISED_LANES = 4
# When a threshold turns out unsafe, the search is repeated to remove those stalls through other tensors.
_MOST_SEARCHES = 3
# The thresholds that are tried in turn. Two values above the first have a product that doesn't underflow.
_LEVELS = (1e-18, 1e-14, 1e-12, 1e-10, SMALL)
# The higher thresholds zero weights that may matter, so each must remove at least this fraction of the
# stalls.
_LEAST_GAIN = 0.01
_MOST_TRIALS, _MOST_TRAPS = 30, 500_000
# The operators that multiply or divide by their weights. Add is left out, since masks are huge but harmless.
_SCALING = operators.names("BatchNormalization Conv ConvTranspose Div LpNormalization MatMul Mul RNN")
# Weights below this magnitude are ordinary, and are assumed not to amplify a signal.
_ORDINARY_WEIGHT = 1e3


@dataclass(frozen=True)
class CleanedCopy:
    """A cleaned model that has been written and reopened, with the count of its stalls."""

    thresholds: dict[str, float]
    files: list[Path]
    counted: CountedModel


class Cleaner(ABC):
    """Cleans one model. A subclass decides how thresholds are found, and how they are shown to be safe."""

    # Whether `find_unsafe` covers the rows of a lookup table that no sample reads. If it doesn't, only their
    # subnormals are zeroed, since normalising a row of tiny normal values can give an ordinary vector.
    bounds_unread_rows = False

    def __init__(self, original: CountedModel, tolerance: float, lanes: int, out: Path) -> None:
        self.original, self.tolerance, self.lanes, self._out = original, tolerance, lanes, out
        self.checkpoint = original.opened.model.checkpoint
        # The largest magnitude allowed for a zeroed value times a huge weight.
        self._amplified_limit = max(tolerance, DEFAULT_TOLERANCE) * ESTIMATE_SLACK
        self._inputs = [*given_inputs(original.samples.samples), *other_values(original.sample)]
        self._reference = Reference(loaded(original.opened))
        # For each tensor that was found unsafe: the threshold that was wanted, and the highest safe one.
        self.rejected: dict[str, float] = {}
        self.caps: dict[str, float] = {}
        self._withheld: dict[str, Withheld] = {}
        self._agreements: dict[frozenset[tuple[str, float]], Agreement] = {}  # by the thresholds tried

    @property
    def plan(self) -> Plan:
        """A plan whose constants include every tensor that may be cleaned."""
        return self.original.run.plan

    @abstractmethod
    def cleanable(self) -> set[str]:
        """The stored tensors that may be cleaned at all. Epsilons and divisors, for example, may not."""

    @abstractmethod
    def search(self) -> CleanedCopy:
        """Finds the lowest safe thresholds that remove the stalls, and writes the model with them."""

    @abstractmethod
    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose thresholds could move an output too far, each with the reason."""

    @abstractmethod
    def describe_other_inputs(self) -> str:
        """What the report can say about inputs that were not tried."""

    def can_count(self) -> bool:
        """False if this machine can neither simulate the model's stalls nor count them in hardware."""
        return True

    def checked_tensors(self) -> set[str]:
        """The stored tensors whose cost the counts show. That includes those that nothing can read."""
        return set(self.checkpoint.tensors)

    def lookup_tables(self) -> set[str]:
        """The stored tensors of which a run reads only some rows, such as embeddings."""
        ran = self.original.run.plan
        lookups = (step for step in ran.steps if step.op_type.lower().startswith(("gather", "embedding")))
        return {tensor for step in lookups for tensor in ran.tensors(step)}

    def table_thresholds(self) -> dict[str, float]:
        """Thresholds for the lookup tables that `scan` flags. Other inputs may stall on their unread rows."""
        tables = (self.checkpoint.tensors[name] for name in sorted(self.lookup_tables() & self.cleanable()))
        counts = ((table, sum(map(census, table.chunks()), Census())) for table in tables)
        return {
            table.name: ABOVE_TINY if count.tiny and self.bounds_unread_rows else smallest_normal(table.dtype)
            for table, count in counts
            if is_suspect(table.dtype, count, "weight") and (count.subnormal or self.bounds_unread_rows)
        }

    def _tensors_read(self) -> set[str]:
        ran = self.original.run.plan
        return {tensor for step in ran.steps for tensor in ran.tensors(step)}

    def make_safe(self, wanted: Thresholds) -> dict[str, float]:
        """The highest thresholds, up to those `wanted`, that are safe together."""
        for packed in find_packed(self.checkpoint, wanted):
            self._withheld[packed.tensor], self.caps[packed.tensor] = packed, 0.0
        while (allowed := self._capped(wanted)) and (reasons := self.find_unsafe(allowed)):
            for name, reason in reasons.items():
                self.rejected.setdefault(name, allowed[name])
                self._withheld.setdefault(name, Withheld(tensor=name, threshold=allowed[name], reason=reason))
            self.caps.update(self._highest_safe({name: allowed[name] for name in reasons}))
        return allowed

    def _find_amplified_by(self, weight: tuple[float, str], thresholds: Thresholds) -> dict[str, str]:
        """The tensors that are unsafe if `weight`, a magnitude and its tensor's name, multiplies them."""
        size, holder = weight
        reason = f"{holder} holds a value of {size:.2g}, which could scale the change up on another input"
        return {name: reason for name, level in thresholds.items() if level * size > self._amplified_limit}

    def withheld(self, thresholds: Thresholds) -> list[Withheld]:
        """The tensors that `make_safe` left as they were, or gave a lower threshold than was wanted."""
        return [
            replace(item, reason=f"{item.reason}, so it is cleaned only below {thresholds[name]:.3g}")
            if name in thresholds
            else item
            for name, item in self._withheld.items()
        ]

    def write(self, thresholds: dict[str, float]) -> CleanedCopy:
        """Writes the cleaned model in place of any earlier attempt, and counts its stalls."""
        announce("Writing the cleaned copy")
        shutil.rmtree(self._out.parent)  # a staging folder, which holds only earlier attempts
        self._out.parent.mkdir()
        original = self.original
        files = write_cleaned(original.opened.model, thresholds, self._out)
        analysis = original.analysis.with_source(original.opened.source.with_weights(self._out))
        if not thresholds:
            return CleanedCopy(thresholds, files, replace(original, analysis=analysis))
        return CleanedCopy(thresholds, files, analysis.count(original.samples, self.lanes))

    def check(self, copy: CleanedCopy) -> Agreement:
        """Compares the copy's outputs with the original's."""
        return self.compare(loaded(copy.counted.opened) if copy.thresholds else self._reference.model)

    def compare(self, model: LoadedModel) -> Agreement:
        with self._reference.model, model:
            return self._reference.check(model, self._inputs, Tolerance(self.tolerance))

    def _capped(self, wanted: Thresholds) -> dict[str, float]:
        capped = {tensor: min(level, self.caps.get(tensor, level)) for tensor, level in wanted.items()}
        return {tensor: level for tensor, level in capped.items() if level}

    def _highest_safe(self, failed: Thresholds) -> dict[str, float]:
        """A binary search below each tensor's `failed` threshold. One trial serves all the tensors."""
        plan = self.plan
        constants = {item.tensor: name for name, item in plan.graph.constants.items()}
        levels = {
            tensor: [level for level in useful_levels(plan, constants[tensor]) if level < failed[tensor]]
            for tensor in failed
        }
        while trial := {tensor: left[len(left) // 2] for tensor, left in levels.items() if len(left) > 1}:
            unsafe = self.find_unsafe(trial)
            for tensor in trial:
                middle = len(levels[tensor]) // 2
                levels[tensor] = levels[tensor][:middle] if tensor in unsafe else levels[tensor][middle:]
        return {tensor: left[0] for tensor, left in levels.items()}


class GraphCleaner(Cleaner):
    bounds_unread_rows = True

    @property
    def plan(self) -> Plan:
        return self.original.opened.lowered(self.original.sample.feeds)

    def cleanable(self) -> set[str]:
        unguarded = self._tensors_read() - guard_tensors(self.plan) - self.original.run.plan.unseen
        return {name for name in unguarded if can_clean(self.checkpoint.tensors[name])}

    def checked_tensors(self) -> set[str]:
        analysis = self.original.analysis
        assert isinstance(analysis, GraphAnalysis)
        return super().checked_tensors().difference(analysis.tiny_tensors_in_untaken_branches(self.original))

    def search(self) -> CleanedCopy:
        """Searches on the input with the most stalls, and then on each other input that still has some."""
        tables = self.make_safe(self.table_thresholds())
        if not (first := self._first_stalling_sample()):
            return self.write(tables)
        copy = self.write(thresholds := self._raise_for(first, tables))
        counts = zip(copy.counted.counts, copy.counted.samples.samples, strict=True)
        others = [sample for ops, sample in counts if ops and sample is not first]
        for sample in (*others, generate_like(first, 1)):
            if self._could_remove_more(sample, thresholds):
                thresholds = self._raise_for(sample, thresholds)
        return copy if thresholds == copy.thresholds else self.write(thresholds)

    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        return unsafe_tensors(self.plan, self.original.sample.feeds, thresholds, self.tolerance)

    def describe_other_inputs(self) -> str:
        graph = self.plan.graph
        ops = {node.proto.op_type for node in graph.nodes}
        covered = {
            " That includes the branches that these inputs did not take.": "If" in ops,
            " That includes loops of up to a million iterations.": ops & {"Loop", "Scan"},
            " That includes other values for the inputs that have a default.": graph.optional_inputs,
        }
        return (
            "Estimated from the graph: on other inputs with values of a similar scale, no output moves by "
            f"more than {self.tolerance * ESTIMATE_SLACK:g} of its magnitude."
        ) + "".join(sentence for sentence, applies in covered.items() if applies)

    def _first_stalling_sample(self) -> Sample | None:
        """A sample on which the model stalls, either with BatchNorm folded into the weights or without."""
        if self.original.run.subnormal_ops:
            return self.original.sample
        stage = "Counting with and without BatchNorm folded"
        for sample in self.original.samples.samples:
            plan = self.original.opened.plan(sample.feeds)
            other = make_plan(plan.graph, not plan.folds, plan.executor)
            if simulate_run(other, sample.feeds, _UNOPTIMISED_LANES, stage).subnormal_ops:
                return sample
        return None

    def _raise_for(self, sample: Sample, thresholds: Thresholds) -> dict[str, float]:
        """Raises `thresholds` to what this sample needs, as far as that is safe."""
        plan = self.original.run.plan
        if sample is not self.original.sample:  # a run drops the layers that can't run from the plan
            plan = simulate_run(
                self.original.opened.plan(sample.feeds), sample.feeds, _UNOPTIMISED_LANES
            ).plan
        for _ in range(_MOST_SEARCHES):
            found = find_thresholds(plan, sample.feeds, self.caps)
            found = {**self._subnormal_variances(), **found} if found else {}
            wanted = {**thresholds, **{name: max(found[name], thresholds.get(name, 0.0)) for name in found}}
            if (allowed := self.make_safe(wanted)) == wanted:
                break
        return allowed

    def _could_remove_more(self, sample: Sample, thresholds: Thresholds) -> bool:
        """Whether zeroing every value below SMALL leaves fewer stalls on this sample than `thresholds` do."""
        stage, feeds = f"Counting on {sample.source}", sample.feeds
        now = simulate_run(self.original.opened.plan(feeds), feeds, self.lanes, stage, thresholds)
        if not now.subnormal_ops:
            return False
        everything = dict.fromkeys(suspects(now.plan, now.plan), SMALL)
        return simulate_run(now.plan, feeds, self.lanes, stage, everything).subnormal_ops < now.subnormal_ops

    def _subnormal_variances(self) -> dict[str, float]:
        """Thresholds for the BatchNorm variances whose epsilon hides their subnormals.

        Those subnormals cost no time, but they raise the CPU's subnormal flag, which a user's test may check.
        """
        tensors, names = self.checkpoint.tensors, padded_variances(self.plan) - self.original.run.plan.unseen
        return {name: smallest_normal(tensors[name].dtype) for name in names if can_clean(tensors[name])}


class TracedModuleCleaner(GraphCleaner):
    """For a torch module. Its graph is one trace, which lacks the Python branches that did not run."""

    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        return self._find_amplified_by(self._largest_untraced, thresholds) or super().find_unsafe(thresholds)

    def describe_other_inputs(self) -> str:
        limit = "If the module's Python code has branches, this covers only the branches that ran."
        return f"{super().describe_other_inputs()} {limit}"

    def checked_tensors(self) -> set[str]:
        return self._tensors_read()

    @cached_property
    def _largest_untraced(self) -> tuple[float, str]:
        traced = {constant.tensor for constant in self.plan.graph.constants.values()}
        return largest_weight(item for name, item in self.checkpoint.tensors.items() if name not in traced)


class RunCleaner(Cleaner):
    """Cleans a model by running it with trial thresholds, which says nothing about other inputs.

    So a threshold is also rejected if a huge weight could scale the zeroed values up on an unused path.
    """

    def search(self) -> CleanedCopy:
        found, tables = self._find_thresholds(), self.table_thresholds()
        found |= {name: max(level, found.get(name, 0.0)) for name, level in tables.items()}
        return self.write(self.make_safe(found))

    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        return self._find_amplified(thresholds) or self._find_harmful(thresholds)

    def check(self, copy: CleanedCopy) -> Agreement:
        return self._try(copy.thresholds) if copy.thresholds else super().check(copy)

    def describe_other_inputs(self) -> str:
        return "Other inputs were not checked: layerlag could check this model only by running it."

    @abstractmethod
    def _find_amplified(self, thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose zeroed values a huge weight could scale up too far, with the reasons."""

    def _find_thresholds(self) -> dict[str, float]:
        """Raises all thresholds level by level, until no stall is left."""
        case, plan = self.original, self.plan
        if not case.run.subnormal_ops:
            return {}
        inputs = [item.feeds for item, ops in zip(case.samples.samples, case.counts, strict=True) if ops]
        recounter = Recounter(case, "Searching for thresholds", inputs, _MOST_TRIALS, math.inf, _MOST_TRAPS)
        tiny = [name for name in sorted(self.cleanable()) if stores_below(plan, name, SMALL)]
        useful = {name: useful_levels(plan, name) for name in tiny}
        chosen: dict[str, float] = {}
        for level in _LEVELS:
            highest = {name: max(each for each in useful[name] if each <= level) for name in tiny}
            raised = {name: highest[name] for name in tiny if highest[name] > chosen.get(name, 0.0)}
            if not raised:
                continue
            is_first = level == _LEVELS[0]
            left = recounter.stalls({**chosen, **raised})
            if left and left >= recounter.stalls(chosen) * (1 if is_first else 1 - _LEAST_GAIN):
                continue
            # At the first level, a tensor that the recorded run shows to reach a stall needs no trial.
            doubtful = [
                name
                for name in raised
                if not (is_first and stalls_reached_by(Suspect(name), case.run.operators)[0])
            ]
            chosen = _drop_needless(recounter, chosen, raised, doubtful)
            if not left:
                break
        return chosen

    def _find_harmful(self, thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose cleaning moves an output on the tried inputs, with the reasons."""
        reasons = {}

        def is_harmless(names: list[str]) -> bool:
            if not (agreement := self._try({name: thresholds[name] for name in names})).holds:
                reasons[names[-1]] = f"zeroing them {agreement.failure()}"
            return agreement.holds

        harmless = accept_by_bisection([*thresholds], is_harmless)
        return {name: reasons[name] for name in thresholds if name not in harmless}

    def _try(self, thresholds: Thresholds) -> Agreement:
        if (key := frozenset(thresholds.items())) not in self._agreements:
            self._agreements[key] = self.compare(DeployedModel(self.original.deployed(thresholds=thresholds)))
        return self._agreements[key]


class ModuleCleaner(RunCleaner):
    """For a torch module."""

    def cleanable(self) -> set[str]:
        """Leaves out caches, optimiser state, and scalars that are not subnormal, which may be epsilons."""
        return {
            tensor.name
            for tensor in (self.checkpoint.tensors[name] for name in self.plan.graph.constants)
            if can_clean(tensor)
            and tensor.role != "optimiser"
            and (tensor.size > 1 or holds_subnormals(tensor.load()))
        }

    def _find_amplified(self, thresholds: Thresholds) -> dict[str, str]:
        """A module's structure is unknown, so its largest weight is assumed to multiply every other."""
        return self._find_amplified_by(self._largest_weight, thresholds)

    def checked_tensors(self) -> set[str]:
        return self._tensors_read()

    @cached_property
    def _largest_weight(self) -> tuple[float, str]:
        return largest_weight(self.checkpoint.tensors.values())


class NativeFileCleaner(RunCleaner):
    """For a TFLite, OpenVINO or ncnn file."""

    def checked_tensors(self) -> set[str]:
        """None if the model has branches or loops, since a run doesn't show which of their layers ran."""
        graph = self.original.opened.network.native_graph
        assert graph
        return set() if any(layer.body for layer in graph.operations) else super().checked_tensors()

    def can_count(self) -> bool:
        return can_trap()

    def cleanable(self) -> set[str]:
        unguarded = self.plan.graph.constants.keys() - self.plan.unseen
        return {name for name in unguarded if can_clean(self.checkpoint.tensors[name])}

    def withheld(self, thresholds: Thresholds) -> list[Withheld]:
        return [*super().withheld(thresholds), *find_guarded_subnormals(self.original.opened.model)]

    def _find_thresholds(self) -> dict[str, float]:
        """Also zeroes every stored subnormal, since other builds of the engine may stall on it."""
        stored = find_subnormals(self.checkpoint, self.cleanable())
        return {change.tensor: change.threshold for change in stored} | super()._find_thresholds()

    def _find_amplified(self, thresholds: Thresholds) -> dict[str, str]:
        return {
            name: f"other weights could scale the change up by {gain:.2g} on another input"
            for name, level in thresholds.items()
            if (gain := self._gains.get(name, 1.0)) > 1 and level * gain > self._amplified_limit
        }

    @cached_property
    def _gains(self) -> dict[str, float]:
        """For each value and stored tensor, the product of the huge weights on its way to an output."""
        gains: dict[str, float] = {}
        for layer in reversed(working_layers(self.original.opened.model)):
            op = layer.operation.onnx_op
            later = max((gains.get(name, 1.0) for name in layer.operation.writes), default=1.0)
            own = {name: _gain(tensor, op) for name, tensor in layer.stored.items()}
            for name in (*layer.activations, *own):
                others = max((gain for other, gain in own.items() if other != name), default=1.0)
                gains[name] = max(gains.get(name, 1.0), later * others)
        return gains


def find_guarded_subnormals(model: Model) -> list[Withheld]:
    """The epsilons, divisors and bounds of a TFLite, OpenVINO or ncnn file that hold subnormals."""
    reasons = native_guards(model)
    return [
        Withheld(tensor=change.tensor, threshold=change.threshold, reason=reasons[change.tensor])
        for change in find_subnormals(model.checkpoint, reasons)
    ]


def _drop_needless(
    recounter: Recounter, chosen: Thresholds, raised: Thresholds, doubtful: Sequence[str]
) -> dict[str, float]:
    """`chosen` and `raised` together, without the `doubtful` tensors whose cleaning removes no stall."""
    enough = recounter.stalls({**chosen, **raised}) * (1 + _LEAST_GAIN)

    def without(names: Collection[str]) -> dict[str, float]:
        return {**chosen, **{name: level for name, level in raised.items() if name not in names}}

    def are_needless(names: list[str]) -> bool:
        return len(names) < len(raised) and recounter.stalls(without(names)) <= enough

    return without(accept_by_bisection(doubtful, are_needless, recounter.has_budget))


def _gain(tensor: Tensor, op: str) -> float:
    """The largest factor by which `op` scales its input with these weights, or 1 if that is ordinary."""
    gain = 1.0
    for chunk in tensor.chunks() if op in _SCALING and floatbits.is_float(tensor.dtype) else ():
        sizes = np.abs(chunk.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        gain = max(gain, float(1 / sizes.min(initial=1) if op == "Div" else sizes.max(initial=1)))
    return gain if gain > _ORDINARY_WEIGHT else 1.0
