"""Applies rewrites to a model to make candidate graphs, and checks their outputs against the original's.

`optimize` and the advice of `diagnose` both use this. A rewrite is a change to the graph that may make it
faster, and a site is one place where it applies. An export is the ONNX form of a torch module.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from layerlag.diagnose.base.progress import announce, listening
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.agreement import SAME_ARITHMETIC, Agreement, Reference, Tolerance
from layerlag.diagnose.experiments.check_inputs import (
    CheckInput,
    given_inputs,
    nonfinite_values,
    other_sizes,
    other_values,
)
from layerlag.diagnose.experiments.loaded_model import LoadedModel, OnnxModel
from layerlag.diagnose.experiments.timing import seconds_of_a_run
from layerlag.diagnose.formats.onnx.saving import checker_error
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.original import Original
from layerlag.diagnose.optimizing.workloads import evenly_spread, large_inputs, of_each_size, small_inputs
from layerlag.diagnose.report.optimization import KeptRewrite
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.diagnose.rewrites.structure import Structure, structure_of, tidied
from layerlag.kernels.isa import host_lanes

# The default tolerance for a change of precision. Dynamic int8 typically makes errors of about 0.01.
OTHER_PRECISION = Tolerance(0.05, relative_to_largest=True)
# The range for the number of calls in the check of a model with a state, whose error may grow with each.
_FEWEST_STEPS, _MOST_STEPS = 16, 256
# The large input of `workloads` may grow until a run takes about this many seconds. One axis always doubles.
# An export gets more seconds, because the size often decides whether torch or ONNX is faster.
_LARGE_SECONDS, _LARGE_SECONDS_OF_AN_EXPORT = 0.1, 1.0
# The longest input in `sizes` is shortened if a run on it is expected to take more seconds than this.
_LONGEST_CHECK_SECONDS = 1.0
# Even for a slow model, this lets an input with few values grow, such as the tokens beside a spectrogram.
_LEAST_GROWTH = 1.1
# A model that takes more seconds than this on the first input is not timed on a larger one.
_TOO_SLOW_TO_ENLARGE = 2.0


@dataclass(frozen=True, eq=False)
class Candidate:
    """A graph, with the rewrites that led to it."""

    graph: Graph
    parent: "Candidate | None" = None
    rewrite: KeptRewrite | None = None  # the one that made this candidate from its parent

    def history(self) -> Iterator["Candidate"]:
        """Yields the candidates that led to this one, oldest first, and then this one."""
        yield from self.parent.history() if self.parent else ()
        yield self

    @property
    def rewrites(self) -> list[KeptRewrite]:
        return [each.rewrite for each in self.history() if each.rewrite]

    @property
    def changes_precision(self) -> bool:
        return any(rewrite.changes_precision for rewrite in self.rewrites)

    def rewrites_since(self, earlier: "Candidate") -> list[KeptRewrite]:
        return self.rewrites[len(earlier.rewrites) :]

    def tolerance(self, asked: float | None) -> Tolerance:
        """How far its outputs may be from the original's. `asked` is the user's --tolerance."""
        default = OTHER_PRECISION if self.changes_precision else SAME_ARITHMETIC
        return default if asked is None else replace(default, limit=asked)


class Trials:
    """Makes and checks candidates. Generated inputs resemble the first of `samples`."""

    def __init__(self, original: Original, samples: Sequence[Sample], options: Options) -> None:
        self.original, self.feeds, self.threads = original, samples[0].feeds, options.threads
        self.structures: dict[Candidate, Structure] = {}  # a cache, which the caller may fill or clear
        self._sample, self.given, self._options = samples[0], given_inputs(samples), options
        self._reference = original.export.reference if original.export else Reference(original.model)

    def structure(self, candidate: Candidate) -> Structure:
        if candidate not in self.structures:
            with listening(lambda *_: None):  # mutes progress messages, so the rewrite's name stays shown
                self.structures[candidate] = structure_of(candidate.graph, self.feeds, host_lanes())
        return self.structures[candidate]

    def sites(self, candidate: Candidate, name: str) -> list[Site]:
        return REWRITES[name](self.structure(candidate))

    def apply(self, candidate: Candidate, name: str, sites: Sequence[Site], sites_left: int = 0) -> Candidate:
        rewrite = KeptRewrite(
            name=name,
            layers=list(dict.fromkeys(step.layer for site in sites for step in site.focus or site.steps)),
            sites=len(sites),
            sites_left=sites_left,
            changes_precision=REWRITES[name].changes_precision,
        )
        return Candidate(tidied(rewritten(self.structure(candidate), sites)), candidate, rewrite)

    def load(self, candidate: Candidate) -> OnnxModel:
        """Writes the candidate as it would be delivered. Raises CannotRun if that file is not valid ONNX."""
        model = self.original.files.load(candidate.graph)
        if self.original.passes_checker and (objection := checker_error(model.path)):
            raise CannotRun(f"onnx's checker refuses it ({objection})")
        return model

    def check_first_input(self, model: LoadedModel, tolerance: Tolerance) -> Agreement:
        """A quick check, so that no time is spent on timing a wrong model."""
        agreement = self._reference.check(model, self.given[:1], tolerance)
        if not agreement.holds:
            model.outputs(self.feeds)  # if the engine refuses the model, this raises its own reason
        return agreement

    def check(
        self,
        candidate: Candidate,
        model: LoadedModel,
        tolerance: Tolerance,
        is_cleaned: bool = False,
        timed: Sequence[CheckInput] = (),
    ) -> Agreement:
        """Compares `model`, which is `candidate` loaded, with the original on `self.inputs` and `timed`.

        A loose tolerance, or an input that is left out, could hide a fault in an exact rewrite. So in those
        cases the graphs before and after the exact rewrites are compared too, at the default tolerance.
        """
        inputs = [*self.inputs, *(each for each in timed if each not in self.inputs)]
        if candidate.changes_precision:  # a narrow type makes its largest errors on unusual values
            inputs = [each for each in inputs if each.kind in ("given", "ordinary", "empty")]
        elif is_cleaned:  # infinity × weight becomes NaN once a tiny weight is zeroed, which is no fault
            inputs = [each for each in inputs if each.kind != "infinity"]
        if any(map(_changes_nan, candidate.rewrites)):
            inputs = [each for each in inputs if each.kind not in ("nan", "infinity")]
        whole = self._reference.check(model, inputs, tolerance)
        is_loose = candidate.changes_precision or tolerance.limit > SAME_ARITHMETIC.limit
        again = self.inputs if is_loose else [each for each in self.inputs if each not in inputs]
        for before, after in _around_exact_rewrites(candidate) if whole.holds and again else ():
            with self.original.files.load(before.graph) as old, self.original.files.load(after.graph) as new:
                if not (part := Reference(old).check(new, [self.given[0], *again])).holds:
                    return part
        return whole

    @cached_property
    def inputs(self) -> list[CheckInput]:
        inputs = [*self.given, *other_values(self._sample), *nonfinite_values(self._sample)]
        if state := self._options.fed_back:
            outputs = self.original.graph.outputs
            places = {name: outputs.index(at) if at in outputs else int(at) for name, at in state.items()}
            steps = min(max(self._options.steps or 0, _FEWEST_STEPS), _MOST_STEPS)
            inputs.append(
                CheckInput(f"{steps} calls with the state fed back", self.feeds, "given", 1, places, steps)
            )
        announce("Running the original")
        return [*self._reference.accepted(inputs), *self.sizes]

    @cached_property
    def sizes(self) -> list[CheckInput]:
        """Inputs of other sizes that the original accepts. If it was converted, the conversion must too."""
        if self.original.export:
            return self.original.export.sizes
        announce("Running the original at other sizes")
        growth = _LONGEST_CHECK_SECONDS / self.seconds
        return self._first_accepted(other_sizes(self.original.graph.inputs, self._sample, growth))

    @cached_property
    def seconds(self) -> float:
        """The rough time of one run of the unchanged graph on the first input."""
        return seconds_of_a_run(self.unchanged, self.feeds)

    @cached_property
    def unchanged(self) -> OnnxModel:
        """The original as an ONNX model, with no rewrite."""
        model = self.original.model
        return model if isinstance(model, OnnxModel) else self.original.files.load(self.original.graph)

    @cached_property
    def given_sizes(self) -> list[CheckInput]:
        return of_each_size(self.given)

    @cached_property
    def workloads(self) -> list[CheckInput]:
        """The inputs to time: a few of the user's, of distinct sizes, then up to two generated ones."""
        specs = self.original.graph.inputs
        groups = [small_inputs(specs, self._sample)]
        if self.seconds < _TOO_SLOW_TO_ENLARGE:
            most = _LARGE_SECONDS_OF_AN_EXPORT if self.original.is_export else _LARGE_SECONDS
            groups.append(large_inputs(specs, self._sample, growth=max(most / self.seconds, _LEAST_GROWTH)))
        return of_each_size([*evenly_spread(self.given_sizes), *self._first_accepted(groups)])

    def _first_accepted(self, groups: Iterable[Iterable[CheckInput]]) -> list[CheckInput]:
        self._reference.accepted(self.given)
        if not self.original.is_converted:
            return self._reference.first_accepted(groups)
        with self.unchanged as converted:
            return self._reference.first_accepted(filter(converted.accepts, group) for group in groups)


def _changes_nan(rewrite: KeptRewrite) -> bool:
    return rewrite.name in REWRITES and REWRITES[rewrite.name].changes_nan


def _around_exact_rewrites(candidate: Candidate) -> Iterator[tuple[Candidate, Candidate]]:
    """The candidates before and after each run of consecutive rewrites that are exact for any input."""
    steps = [
        (each.parent, each, each.rewrite) for each in candidate.history() if each.parent and each.rewrite
    ]
    for is_inexact, group in groupby(steps, lambda x: x[2].changes_precision or _changes_nan(x[2])):
        if not is_inexact:
            stretch = list(group)
            yield stretch[0][0], stretch[-1][1]
