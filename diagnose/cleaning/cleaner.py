"""The base class for cleaning a model: it lowers unsafe thresholds, writes the copy and compares outputs.

To clean a tensor is to zero its values below a threshold, which is safe if that can't move an output too far.
A stall is an instruction that takes an Intel CPU's slow path on a subnormal. A sample is one set of inputs. A
plan is the list of operators that an engine runs, with their constants. The subclasses, which find the
thresholds, are in graph_cleaner.py and run_cleaner.py.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.cleaning.changes import (
    ESTIMATE_SLACK,
    find_packed,
)
from layerlag.diagnose.cleaning.table_rows import is_lookup
from layerlag.diagnose.cleaning.thresholds import useful_levels
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.options import DEFAULT_TOLERANCE
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.experiments.agreement import Agreement, Reference, Tolerance
from layerlag.diagnose.experiments.check_inputs import CheckInput, given_inputs, other_values
from layerlag.diagnose.experiments.loaded_model import LoadedModel
from layerlag.diagnose.experiments.segments import loaded
from layerlag.diagnose.formats import write_cleaned
from layerlag.diagnose.report.cleaning import Withheld
from layerlag.diagnose.scanning.counting import ABOVE_TINY, is_suspect
from layerlag.diagnose.subnormals.counted_model import CountedModel
from layerlag.kernels.census import Census, census
from layerlag.kernels.floatbits import smallest_normal


@dataclass(frozen=True)
class CleanedCopy:
    """A cleaned model that has been written and reopened, with the count of its stalls."""

    thresholds: dict[str, float]
    files: list[Path]
    counted: CountedModel


class Cleaner(ABC):
    """Cleans one model. A subclass decides how thresholds are found, and how they are shown to be safe."""

    # Whether `find_unsafe` has an error bound for the rows of an embedding table that no sample reads.
    # Without one, a table that doesn't stall loses only its subnormals.
    bounds_unread_rows = False

    def __init__(self, original: CountedModel, tolerance: float, lanes: int, out: Path) -> None:
        self.original, self.tolerance, self.lanes, self._out = original, tolerance, lanes, out
        self.checkpoint = original.opened.model.checkpoint
        # A threshold is unsafe if multiplying it by a large weight gives more than this.
        self._amplified_limit = max(tolerance, DEFAULT_TOLERANCE) * ESTIMATE_SLACK
        self._inputs = [*given_inputs(original.samples.samples), *other_values(original.sample)]
        self._reference = Reference(loaded(original.opened))
        # By tensor, `rejected` has the first threshold that was found unsafe, and `caps` the highest safe
        # one.
        self.rejected: dict[str, float] = {}
        self.caps: dict[str, float] = {}
        self._withheld: dict[str, Withheld] = {}
        self._agreements: dict[frozenset[tuple[str, float]], Agreement] = {}  # keyed by the thresholds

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
        """The stored tensors for which the stall counts show whether they slow the model."""
        return set(self.checkpoint.tensors)

    def lookup_tables(self) -> set[str]:
        """The stored tensors of which a run reads only some rows, such as embeddings."""
        ran = self.original.run.plan
        lookups = (step for step in ran.steps if is_lookup(step.proto.op_type))
        return {tensor for step in lookups for tensor in ran.tensors(step)}

    def table_thresholds(self) -> dict[str, float]:
        """Thresholds for the lookup tables that `scan` flags, as another input may read a row that stalls."""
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
        while (allowed := self._apply_caps(wanted)) and (reasons := self.find_unsafe(allowed)):
            for name, reason in reasons.items():
                self.rejected.setdefault(name, allowed[name])
                self._withheld.setdefault(name, Withheld(tensor=name, threshold=allowed[name], reason=reason))
            self.caps.update(self._highest_safe({name: allowed[name] for name in reasons}))
        return allowed

    def _find_amplified_by(self, weight: tuple[float, str], thresholds: Thresholds) -> dict[str, str]:
        """The tensors whose zeroed values `weight` could scale up too far, each with the reason."""
        size, holder = weight  # the weight's magnitude, and the name of its tensor
        reason = f"{holder} holds a value of {size:.2g}, which could amplify the change on another input"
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
        return self.compare(loaded(copy.counted.opened) if copy.thresholds else self._reference.model)

    def compare(self, model: LoadedModel, more_inputs: Sequence[CheckInput] = ()) -> Agreement:
        with self._reference.model, model:
            return self._reference.check(model, [*self._inputs, *more_inputs], Tolerance(self.tolerance))

    def _apply_caps(self, wanted: Thresholds) -> dict[str, float]:
        capped = {tensor: min(level, self.caps.get(tensor, level)) for tensor, level in wanted.items()}
        return {tensor: level for tensor, level in capped.items() if level}

    def _highest_safe(self, failed: Thresholds) -> dict[str, float]:
        """Each tensor's highest safe threshold below its `failed` one, by a binary search on all at once."""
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
