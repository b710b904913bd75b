"""A model opened with its inputs, ready to be run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.execution.branches import inline_branches
from layerlag.diagnose.execution.executor import Executor
from layerlag.diagnose.execution.memory import check_activation_sizes
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan, make_plan
from layerlag.diagnose.execution.tiles.splitting import tiled
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample, Samples, load_samples
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.values import Feeds, Shape
from layerlag.diagnose.subnormals.survey import Survey, survey
from layerlag.diagnose.subnormals.suspects import stores_below, suspects
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import TINY


class Subject:
    """Plans a model for any input, lowering it once for each set of shapes.

    With `tiles`, a large layer becomes several, which bounds memory but can't be timed as the layer.
    """

    def __init__(self, source: Source, tiles: bool = False) -> None:
        announce(f"Reading {source.name}")
        self.source, self._tiles = source, tiles
        self.model = source.open()
        if self.model.network is None:
            paired = self.model.checkpoint.format in ("caffe", "mxnet")
            step = "Name its graph with --graph FILE" if paired else "Name its PyTorch model with --module"
            raise LayerlagError(
                f"{source.name} holds weights and no graph, so there are no layers to run. "
                f"{step}, or use `layerlag scan`."
            )
        self.network: Network = self.model.network
        self._latest: tuple[dict[str, Shape], Plan] | None = None

    @property
    def engine(self) -> str:
        """The engine that the model's owner most likely runs it in."""
        if not self.source.folds:
            return "torch"
        return "mxnet" if self.model.checkpoint.format == "mxnet" else "onnxruntime"

    def samples(self, options: Options) -> Samples:
        return load_samples(self.network.inputs, options.inputs, options.shape, options.image)

    def lowered(self, feeds: Feeds) -> Plan:
        """The plan for these shapes, with every branch still in it."""
        shapes = {name: value.shape for name, value in feeds.items()}
        if self._latest is None or self._latest[0] != shapes:
            self._latest = shapes, self._planned(self.network.lower(shapes))
            check_activation_sizes(self._latest[1], feeds)
        return self._latest[1]

    def plan(self, feeds: Feeds) -> Plan:
        plan = self.lowered(feeds)
        graph = inline_branches(plan.graph, feeds, plan.executor)
        return plan if graph is plan.graph else self._planned(graph, plan.executor)

    def _planned(self, graph: Graph, executor: Executor | None = None) -> Plan:
        return make_plan(tiled(graph) if self._tiles else graph, self.source.folds, executor)

    def surveys(self, samples: Sequence[Sample], lanes: int) -> Iterator[Survey]:
        for index, sample in enumerate(samples):
            stage = f"Counting on input {index + 1} of {len(samples)}" if len(samples) > 1 else "Counting"
            try:
                yield survey(self.plan(sample.feeds), sample.feeds, lanes, stage)
            except LayerlagError as error:
                raise LayerlagError(f"{self.source.name}, on {sample.source}: {error}") from None


@dataclass(frozen=True)
class WorstCase:
    """A model and the survey of its worst input."""

    subject: Subject
    samples: Samples
    counts: list[int]  # `subnormal_ops` of each sample
    sample: Sample
    survey: Survey

    def notes(self) -> list[str]:
        """What was assumed about the model and its inputs, and what those inputs could not show."""
        notes = [*self.subject.model.notes, *self.samples.notes]
        graph = self.survey.plan.graph
        if listed := sum(not graph.constants[name].is_part for name in graph.overridable):
            notes.append(
                f"The file lists {counted(listed, 'weight')} as inputs too, "
                "so onnxruntime can't fold or pack them."
            )
        if unreached := self._unreached():
            notes.append(
                "Tiny values in "
                f"{unreached[0]}{f' and {len(unreached) - 1} more' * (len(unreached) > 1)} lie in "
                "branches that no input took. Add an --input that takes them."
            )
        return notes

    def _unreached(self) -> list[str]:
        whole = self.subject.lowered(self.sample.feeds)
        if not any(step.op_type == "If" for step in whole.steps):
            return []
        tiny = {tensor for tensor, name in suspects(whole, whole).items() if stores_below(whole, name, TINY)}
        for sample in self.samples.samples:
            if tiny:
                plan = self.subject.plan(sample.feeds)
                tiny -= {tensor for step in plan.steps for tensor in plan.tensors(step)}
        return sorted(tiny)


def study(subject: Subject, samples: Samples, lanes: int) -> WorstCase:
    counts: list[int] = []
    worst: tuple[Sample, Survey] | None = None
    for sample, result in zip(samples.samples, subject.surveys(samples.samples, lanes), strict=True):
        counts.append(result.subnormal_ops)
        if worst is None or counts[-1] > worst[1].subnormal_ops:
            worst = sample, result
    assert worst is not None
    return WorstCase(subject, samples, counts, *worst)
