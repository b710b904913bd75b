"""Finds the causes of stalls (instructions that take an Intel CPU's slow path on a subnormal) by simulation.

A suspect is a stored tensor or input with tiny values, and to clean it is to set those to zero. Every suspect
is tried in two runs of the graph. In the first, only that suspect is cleaned, which shows the stalls that
need it. In the second, only that suspect is left uncleaned. The second run is needed because two suspects
can cause the same stalls, and then cleaning either one removes none. Stalls that remain with all suspects
cleaned are attributed to an operator. A culprit is a suspect or such an operator, and a share is a fraction
of stalls.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from layerlag.diagnose.execution.steps import Call, Step
from layerlag.diagnose.execution.walk import SMALL, Variant, Variation, Walk
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.report.diagnosis import Cause
from layerlag.diagnose.subnormals.counted_model import CountedRun
from layerlag.diagnose.subnormals.counting import QUICK, StallCounter
from layerlag.diagnose.subnormals.suspects import decayed_channels, suspects
from layerlag.kernels.census import exponent_histogram
from layerlag.kernels.counting import holds_below
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import TINY, clamp

# A smaller share of a layer's count is within the error of sampling.
_LEAST_SHARE = 0.002
_MOST_PARTNERS = 8


class _Culprit(NamedTuple):
    kind: Literal["weight", "input", "operator"]
    name: str


# For each culprit, the layers through which its small values arrive.
_Paths = dict[_Culprit, tuple[str, ...]]


@dataclass
class _Evidence:
    """What the runs showed about one operator. `removed`, `caused` and `residue` are shares of `ops`."""

    ops: int
    counter: StallCounter
    counted: int = 0  # `ops` counted again by `counter`, which may simulate less of the layer
    removed: dict[_Culprit, float] = field(default_factory=dict)  # stalls that go if it alone is cleaned
    caused: dict[_Culprit, float] = field(default_factory=dict)  # stalls that return if it alone is uncleaned
    residue: float = 0.0  # the stalls that remain when all suspects are cleaned
    origins: list[_Culprit] = field(default_factory=list)  # the operators that cause the residue
    paths: _Paths = field(default_factory=dict)

    def share(self, call: Call) -> float:
        return min(self.counter.count(call).ops / self.counted, 1.0)

    def shares(
        self, variants: Iterator[Variant], culprits: Mapping[Variation, _Culprit]
    ) -> Iterator[tuple[_Culprit, float]]:
        for variant in variants:
            self.paths.setdefault(culprits[variant.variation], variant.path)
            yield culprits[variant.variation], self.share(variant.call)

    def blame(self) -> dict[_Culprit, float]:
        """Divides the stalls beyond `residue` among the suspects, in proportion to `removed` + `caused`.

        `origins` share the residue equally. A suspect gets at least its `removed`, so the shares can add up
        to more than 1.
        """
        tried = dict.fromkeys([*self.removed, *self.caused])
        weights = {key: self.removed.get(key, 0) + self.caused.get(key, 0) for key in tried}
        weights = {key: weight for key, weight in weights.items() if weight > _LEAST_SHARE}
        # If no suspect matters alone, all those whose small values reach the layer share the blame equally.
        weights = weights or dict.fromkeys(tried, 1.0)
        residue = self.residue if weights else 1.0
        shares = {key: (1 - residue) * weight / sum(weights.values()) for key, weight in weights.items()}
        shares.update({key: max(share, self.removed.get(key, 0)) for key, share in shares.items()})
        shares.update({origin: residue / len(self.origins) for origin in self.origins})
        return {key: share for key, share in shares.items() if share > 0}


def trace_causes(run: CountedRun, checkpoint: Checkpoint, lanes: int) -> list[Cause]:
    """The causes of the run's stalls, with the largest share first."""
    return _Trace(run, checkpoint, lanes).causes() if run.affected else []


class _Trace:
    def __init__(self, run: CountedRun, checkpoint: Checkpoint, lanes: int) -> None:
        self._feeds, self._checkpoint, self._results = run.feeds, checkpoint, run.results
        self._plan = run.engine_plan.leading_to(reading.step for reading in run.affected)
        self._tensors = suspects(self._plan, run.plan)
        self._total = run.subnormal_ops
        # A value that onnxruntime's optimiser introduced is reported as the last output of its layer.
        self._known = {name for node in run.plan.graph.nodes for name in node.proto.output}
        self._last = {node.layer: name for node in run.plan.graph.nodes for name in node.proto.output[:1]}
        self._inputs = [name for name, value in run.feeds.items() if holds_below(value, SMALL)]
        self._quick, self._thorough = StallCounter(self._plan, lanes, QUICK), StallCounter(self._plan, lanes)
        self._evidence = {item.step: _Evidence(item.count.ops, self._quick) for item in run.affected}
        for step, evidence in self._evidence.items():
            evidence.origins = [self._operator(step)]
            evidence.paths[evidence.origins[0]] = (step.layer,)
        self._spared: dict[_Culprit, list[str]] = {}
        self._exponents: dict[_Culprit, dict[int, int]] = {}

    def causes(self) -> list[Cause]:
        self._clean_each_alone()
        with contextlib.suppress(LayerlagError):  # a layer may refuse to run with everything cleaned
            self._leave_each_alone()
        blamed: defaultdict[_Culprit, dict[Step, float]] = defaultdict(dict)
        for step, evidence in self._evidence.items():
            for culprit, share in evidence.blame().items():
                blamed[culprit][step] = share * evidence.ops
        causes = [self._describe(culprit, ops) for culprit, ops in blamed.items()]
        return sorted(causes, key=lambda cause: -cause.share)

    def _clean_each_alone(self) -> None:
        culprits = {Variation(name, {name: SMALL}): _Culprit("weight", name) for name in self._tensors}
        for name in self._inputs:
            culprits[Variation(name, feeds={name: clamp(self._feeds[name], SMALL)})] = _Culprit("input", name)
        walk = Walk(
            self._plan,
            self._feeds,
            "Cleaning each suspect",
            {},
            [*culprits],
            for_counting=True,
            known=self._results,
        )
        for call, variants in walk:
            if evidence := self._evidence.get(call.step):
                evidence.counted = self._quick.count(call).ops
                if not 0.8 < evidence.counted / evidence.ops < 1.25:  # the quick count is too inaccurate
                    evidence.counter = self._thorough
                    evidence.counted = max(self._thorough.count(call).ops, 1)
                for culprit, share in evidence.shares(variants, culprits):
                    evidence.removed[culprit] = 1 - share
            del call, variants  # frees the step's values before the next step runs

    def _leave_each_alone(self) -> None:
        culprits = {Variation(name, {name: 0.0}): _Culprit("weight", name) for name in self._tensors}
        for name in self._inputs:
            culprits[Variation(name, feeds={name: self._feeds[name]})] = _Culprit("input", name)
        feeds = {**self._feeds, **{name: clamp(self._feeds[name], SMALL) for name in self._inputs}}
        thresholds = dict.fromkeys(self._tensors, SMALL)
        walk = Walk(self._plan, feeds, "Cleaning all the others", thresholds, [*culprits], for_counting=True)
        trails: dict[str, _Paths] = {}  # for each activation, the operators that made its tiny values
        for call, variants in walk:
            origins = self._follow_origins(call, trails)
            if evidence := self._evidence.get(call.step):
                evidence.residue, evidence.origins = evidence.share(call), list(origins)
                evidence.paths.update(origins)
                for culprit, share in evidence.shares(variants, culprits):
                    evidence.caused[culprit] = max(share - evidence.residue, 0)
            del call, variants

    def _operator(self, step: Step) -> _Culprit:
        made = step.writes[0]
        return _Culprit("operator", made if made in self._known else self._last[step.layer])

    def _follow_origins(self, call: Call, trails: dict[str, _Paths]) -> _Paths:
        """The operators that first produced the call's tiny values. Adds its tiny outputs to `trails`."""
        step, itself = call.step, self._operator(call.step)
        origins = {
            key: (*path, step.layer)
            for name in step.activations
            for key, path in trails.get(name, {}).items()
        }
        origins = origins or {itself: (step.layer,)}
        if itself in origins:
            tiny = [name for name in step.constants if holds_below(call.values[name], TINY)]
            tensors = (tensor for name in tiny for tensor in self._plan.constants.sources(name))
            self._spared[itself] = sorted(tensors)
        for name, value in call.outputs.items():
            if holds_below(value, TINY):
                trails[name] = origins
                if itself in origins:
                    self._exponents[itself] = exponent_histogram(value)
        return origins

    def _describe(self, culprit: _Culprit, ops: Mapping[Step, float]) -> Cause:
        steps = sorted(ops, key=lambda step: -ops[step])
        removed = sum(
            self._evidence[step].removed.get(culprit, 0) * self._evidence[step].ops for step in steps
        )
        values = self._values(culprit)
        axes = (1,) if culprit.kind == "input" else (0, 1)
        axis, channels = (None, []) if values is None else decayed_channels(values, axes)
        return Cause(
            tensor=culprit.name,
            kind=culprit.kind,
            channels=channels,
            axis=axis,
            share=sum(ops.values()) / self._total,
            removed_alone=None if values is None else removed / self._total,
            together_with=self._partners(culprit, self._evidence[steps[0]]),
            layers=list(dict.fromkeys(step.layer for step in steps)),
            path=list(dict.fromkeys(self._evidence[steps[0]].paths[culprit])),
            spared=self._spared.get(culprit, []),
            exponents=self._exponents.get(culprit, {}) if values is None else exponent_histogram(values),
        )

    def _values(self, culprit: _Culprit) -> np.ndarray | None:
        if culprit.kind != "weight":
            return self._feeds[culprit.name] if culprit.kind == "input" else None
        # A tensor that the plan reads in parts is too large to load whole.
        if self._plan.graph.constants[self._tensors[culprit.name]].is_part:
            return None
        values = self._plan.constants.value(self._tensors[culprit.name])
        stored = self._checkpoint.tensors.get(culprit.name)
        return values.reshape(stored.shape) if stored and stored.size == values.size else values

    @staticmethod
    def _partners(culprit: _Culprit, evidence: _Evidence) -> list[str]:
        """The suspects that must be cleaned together with `culprit`, as each alone removes too little."""
        shares = evidence.blame()
        masked = [
            key
            for key in sorted(shares, key=lambda key: -shares[key])
            if key.kind != "operator" and evidence.removed.get(key, 0) < shares[key] / 2
        ]
        return [key.name for key in masked if key != culprit][:_MOST_PARTNERS] if culprit in masked else []
