"""Cleans a model that has no ONNX graph, by running it in its own engine with trial thresholds.

To clean a tensor is to zero its values below a threshold, which is safe if that can't move an output too far.
A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Each trial counts its stalls
with floating-point traps (SIGFPE). Here a tensor's gain is the factor by which it can scale a value up.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property

import numpy as np

from layerlag.diagnose.cleaning.changes import (
    can_clean,
    find_subnormals,
    largest_weight,
)
from layerlag.diagnose.cleaning.cleaner import CleanedCopy, Cleaner
from layerlag.diagnose.cleaning.table_rows import RowInputs, inputs_for_changed_rows
from layerlag.diagnose.cleaning.thresholds import useful_levels
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.experiments.agreement import Agreement
from layerlag.diagnose.experiments.loaded_model import DeployedModel
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.network import Model, working_layers
from layerlag.diagnose.report.cleaning import Withheld
from layerlag.diagnose.subnormals.recounting import Recounter, accept_by_bisection, stalls_reached_by
from layerlag.diagnose.subnormals.suspects import (
    Suspect,
    native_guards,
    stores_below,
)
from layerlag.kernels import floatbits
from layerlag.kernels.counting import holds_subnormals

# The thresholds that are tried in turn. A product of two values above 1e-18 can't underflow in float32.
_LEVELS = (1e-18, 1e-14, 1e-12, 1e-10, SMALL)
# A threshold above the first may zero weights that matter, so it must remove this fraction of the stalls.
_LEAST_IMPROVEMENT = 0.01
_MOST_TRIALS, _TRAPS_PER_TRIAL = 30, 500_000
# The operators that multiply or divide by their weights. Add is left out: an attention mask that it adds is
# huge, but scales nothing.
_SCALING = operators.names("BatchNormalization Conv ConvTranspose Div LpNormalization MatMul Mul RNN")
# Weights below this magnitude are ordinary, and are assumed not to amplify a signal.
_ORDINARY_WEIGHT = 1e3


class RunCleaner(Cleaner):
    """Finds thresholds by trial runs on the given inputs.

    A run says nothing about a path that those inputs leave unused. So a threshold is also rejected if a huge
    weight could scale the zeroed values up.
    """

    def search(self) -> CleanedCopy:
        found, tables = self._find_thresholds(), self.table_thresholds()
        safe = self.make_safe(tables | found)
        if not found:
            self.rejected.clear()  # with no stalls to remove, keeping a table must not make `clean` fail
        return self.write(safe)

    def table_thresholds(self) -> dict[str, float]:
        """Leaves out each table with a changed row that no trial would read."""
        wanted = super().table_thresholds()
        return {name: level for name, level in wanted.items() if self._can_run_all_changed_rows(name, level)}

    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        return self._find_amplified(thresholds) or self._find_harmful(thresholds)

    def check(self, copy: CleanedCopy) -> Agreement:
        return self._run_trial(copy.thresholds) if copy.thresholds else super().check(copy)

    def describe_other_inputs(self) -> str:
        return "Other inputs were not checked: layerlag could check this model only by running it."

    @abstractmethod
    def _find_amplified(self, thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose zeroed values a huge weight could scale up too far, with the reasons."""

    def _find_thresholds(self) -> dict[str, float]:
        """Tries each of _LEVELS in turn until no stall is left, on only the tensors that need it."""
        case, plan = self.original, self.plan
        if not case.run.subnormal_ops:
            return {}
        inputs = [item.feeds for item, ops in zip(case.samples.samples, case.counts, strict=True) if ops]
        recounter = Recounter(
            case, "Searching for thresholds", inputs, _MOST_TRIALS, math.inf, _TRAPS_PER_TRIAL
        )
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
            if left and left >= recounter.stalls(chosen) * (1 if is_first else 1 - _LEAST_IMPROVEMENT):
                continue
            # If the original run showed that a tensor's tiny values reach a layer that stalls, the tensor
            # gets the first level without a trial of its own.
            uncertain = [
                name
                for name in raised
                if not (is_first and stalls_reached_by(Suspect(name), case.run.operators)[0])
            ]
            chosen = _drop_needless(recounter, chosen, raised, uncertain)
            if not left:
                break
        return chosen

    def _find_harmful(self, thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose cleaning moves an output too far on the tried inputs, with the reasons."""
        reasons = {}

        def is_harmless(names: list[str]) -> bool:
            if not (agreement := self._run_trial({name: thresholds[name] for name in names})).holds:
                reasons[names[-1]] = f"zeroing them {agreement.failure()}"
            return agreement.holds

        harmless = accept_by_bisection([*thresholds], is_harmless)
        return {name: reasons[name] for name in thresholds if name not in harmless}

    def _run_trial(self, thresholds: Thresholds) -> Agreement:
        if (key := frozenset(thresholds.items())) not in self._agreements:
            tables = sorted(self.lookup_tables() & thresholds.keys())
            rows = [each for name in tables for each in self._row_inputs(name, thresholds[name]).inputs]
            trial = DeployedModel(self.original.deployed(thresholds=thresholds))
            self._agreements[key] = self.compare(trial, rows)
        return self._agreements[key]

    def _can_run_all_changed_rows(self, table: str, threshold: float) -> bool:
        inputs, is_complete = self._row_inputs(table, threshold)
        if not is_complete:
            return False
        with self._reference.model:
            # The user's inputs come first, as the reference's first run sets the outputs' usual size.
            return {*inputs} <= {*self._reference.accepted([*self._inputs, *inputs])}

    @cached_property
    def _row_inputs(self) -> Callable[[str, float], RowInputs]:
        """Cached, because the reference recognises an input that it has already run by its identity."""
        case, tensors = self.original, self.checkpoint.tensors
        return cache(lambda table, threshold: inputs_for_changed_rows(case, tensors[table], threshold))


class ModuleCleaner(RunCleaner):
    def cleanable(self) -> set[str]:
        """Leaves out optimiser state, and each scalar that is not subnormal, since it may be an epsilon."""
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
    """Cleans a TFLite, OpenVINO or ncnn file."""

    def checked_tensors(self) -> set[str]:
        """No tensor counts as checked if the model has branches or loops: a run may have skipped some."""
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
        """Also zeroes the subnormals of all but lookup tables, as other builds of the engine may stall."""
        stored = find_subnormals(self.checkpoint, self.cleanable() - self.lookup_tables())
        return {change.tensor: change.threshold for change in stored} | super()._find_thresholds()

    def _find_amplified(self, thresholds: Thresholds) -> dict[str, str]:
        return {
            name: f"other weights could amplify the change by {gain:.2g} on another input"
            for name, level in thresholds.items()
            if (gain := self._gains.get(name, 1.0)) > 1 and level * gain > self._amplified_limit
        }

    @cached_property
    def _gains(self) -> dict[str, float]:
        """For each activation and stored tensor, the largest product of gains on a path to an output."""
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
    recounter: Recounter, chosen: Thresholds, raised: Thresholds, uncertain: Sequence[str]
) -> dict[str, float]:
    """Merges `raised` into `chosen`, except for the `uncertain` tensors that remove almost no stalls."""
    enough = recounter.stalls({**chosen, **raised}) * (1 + _LEAST_IMPROVEMENT)

    def without(names: Collection[str]) -> dict[str, float]:
        return {**chosen, **{name: level for name, level in raised.items() if name not in names}}

    def are_needless(names: list[str]) -> bool:
        return len(names) < len(raised) and recounter.stalls(without(names)) <= enough

    return without(accept_by_bisection(uncertain, are_needless, recounter.has_budget))


def _gain(tensor: Tensor, op: str) -> float:
    """The largest factor by which `op` scales its input with `tensor`, or 1 if under _ORDINARY_WEIGHT."""
    gain = 1.0
    for chunk in tensor.chunks() if op in _SCALING and floatbits.is_float(tensor.dtype) else ():
        sizes = np.abs(chunk.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        gain = max(gain, float(1 / sizes.min(initial=1) if op == "Div" else sizes.max(initial=1)))
    return gain if gain > _ORDINARY_WEIGHT else 1.0
