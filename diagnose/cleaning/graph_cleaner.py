"""Cleans a model that has an ONNX graph: a simulation gives the thresholds, and error bounds check them.

To clean a tensor is to zero its values below a threshold, which is safe if that can't move an output too far.
A stall is an instruction that takes an Intel CPU's slow path on a subnormal. A sample is one set of inputs. A
plan is the list of operators that an engine runs.
"""

from functools import cached_property

from layerlag.diagnose.base.wording import VALUE_SIZE
from layerlag.diagnose.cleaning.changes import (
    ESTIMATE_SLACK,
    can_clean,
    largest_weight,
)
from layerlag.diagnose.cleaning.cleaner import CleanedCopy, Cleaner
from layerlag.diagnose.cleaning.error_bounds.propagation import unsafe_tensors
from layerlag.diagnose.cleaning.thresholds import find_thresholds
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.plan import Plan, make_plan
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.inputs import Sample, generate_like
from layerlag.diagnose.subnormals.counted_model import simulate_run
from layerlag.diagnose.subnormals.graph_analysis import GraphAnalysis
from layerlag.diagnose.subnormals.suspects import (
    guard_tensors,
    padded_variances,
    suspects,
)
from layerlag.kernels.floatbits import smallest_normal

# With this vector width, the simulation keeps the NCHW layout, as onnxruntime does with its optimisations
# off.
_UNOPTIMISED_LANES = 4
# If a threshold is unsafe, the search runs again, to remove the same stalls by cleaning other tensors.
_MOST_SEARCHES = 3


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
        """Finds thresholds for lookup tables and one stalling sample, then raises them for other inputs."""
        tables = self.make_safe(self.table_thresholds())
        if not (first := self._first_stalling_sample()):
            self.rejected.clear()  # with no stalls to remove, keeping a table must not make `clean` fail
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
            "Estimated from the graph: on other inputs with values of a similar scale, no output value "
            f"moves by more than {self.tolerance * ESTIMATE_SLACK:g} of {VALUE_SIZE}."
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
        if sample is not self.original.sample:
            # The simulation returns the plan without the layers that fail on this sample.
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
        """Whether zeroing all weights below SMALL, the highest threshold, would remove more stalls."""
        stage, feeds = f"Counting on {sample.source}", sample.feeds
        now = simulate_run(self.original.opened.plan(feeds), feeds, self.lanes, stage, thresholds)
        if not now.subnormal_ops:
            return False
        everything = dict.fromkeys(suspects(now.plan, now.plan), SMALL)
        return simulate_run(now.plan, feeds, self.lanes, stage, everything).subnormal_ops < now.subnormal_ops

    def _subnormal_variances(self) -> dict[str, float]:
        """Thresholds that zero the subnormals of BatchNorm variances, where adding epsilon rounds them away.

        They cost no time, but they set the CPU's denormal flag, which a user's test may check.
        """
        tensors, names = self.checkpoint.tensors, padded_variances(self.plan) - self.original.run.plan.unseen
        return {name: smallest_normal(tensors[name].dtype) for name in names if can_clean(tensors[name])}


class TracedModuleCleaner(GraphCleaner):
    """Cleans a torch module by its traced graph, which lacks the Python branches that did not run."""

    def find_unsafe(self, thresholds: Thresholds) -> dict[str, str]:
        return self._find_amplified_by(self._largest_untraced, thresholds) or super().find_unsafe(thresholds)

    def describe_other_inputs(self) -> str:
        limit = "If the module's Python code has branches, this covers only the branches that ran."
        return f"{super().describe_other_inputs()} {limit}"

    def checked_tensors(self) -> set[str]:
        return self._tensors_read()

    @cached_property
    def _largest_untraced(self) -> tuple[float, str]:
        """The largest weight that is not in the graph. A branch that did not run may multiply by it."""
        traced = {constant.tensor for constant in self.plan.graph.constants.values()}
        return largest_weight(item for name, item in self.checkpoint.tensors.items() if name not in traced)
