"""Runs a whole model, optimised, with only a few layers' weights in memory at a time."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from layerlag.diagnose.analysis.executor import Value
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import Step
from layerlag.diagnose.analysis.tiling import working_bytes
from layerlag.diagnose.engines import ort_session
from layerlag.diagnose.graph import Feeds, Graph, Lineage, values_read
from layerlag.diagnose.progress import tracked
from layerlag.kernels.fpmode import Flush, flush_mode

SEGMENT_BYTES = 12 << 20


class Shelf:
    """Values that wait on disk, so that more inputs take no more memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}

    def put(self, name: str, value: Value) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        self._paths[name] = Path(file.name)

    def get(self, name: str) -> Value:
        with self._paths[name].open("rb") as file:
            return pickle.load(file)

    def drop(self, name: str) -> None:
        self._paths.pop(name).unlink()


@dataclass(frozen=True)
class Outputs:
    shelf: Shelf
    names: Sequence[str]

    def load(self) -> list[Value]:
        return [self.shelf.get(name) for name in self.names]


@dataclass(frozen=True)
class _Segment:
    graph: Graph  # without inputs, whose shapes are known only as it runs
    reads: Sequence[str]
    frees: Sequence[str]  # the values that nothing later reads


def step_bytes(plan: Plan) -> dict[Step, int]:
    """The size of the stored weights behind each step."""
    lineage, constants = Lineage(plan.graph.nodes), plan.graph.constants
    sizes = {}
    for step in plan.steps:
        nodes = lineage.making(step.writes, given=step.activations)
        read = {name for node in nodes for name in values_read(node.proto)}
        sizes[step] = sum(working_bytes(constants[name]) for name in read if name in constants)
    return sizes


def run_in_segments(plan: Plan, samples: Sequence[Feeds], folder: Path, stage: str) -> list[Outputs | None]:
    """None for a sample that the model refuses. Raises CannotRun where the runtime rejects the model."""
    shelves = {index: Shelf(folder) for index in range(len(samples))}
    for index, feeds in enumerate(samples):
        for name, value in feeds.items():
            shelves[index].put(name, value)
    for segment in tracked(_segments(plan), stage):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            runner = _Runner(segment, Path(scratch))
            shelves = {index: shelf for index, shelf in shelves.items() if runner.advance(shelf)}
            del runner  # before the next one loads its weights
    return [Outputs(shelves[at], plan.graph.outputs) if at in shelves else None for at in range(len(samples))]


def _segments(plan: Plan) -> list[_Segment]:
    """Built from the last, so that each makes only what is read later."""
    graph, lineage = plan.graph, Lineage(plan.graph.nodes)
    given = {spec.name for spec in graph.inputs} | set(plan.producers)
    constant_outputs = [name for name in graph.outputs if name not in given]
    needed, segments = set(graph.outputs), []
    for steps in reversed(list(_groups(plan))):
        writes = [name for step in steps for name in step.writes]
        given.difference_update(writes)
        outputs = list(dict.fromkeys([*(name for name in writes if name in needed), *constant_outputs]))
        constant_outputs = []
        if outputs:
            nodes = lineage.making(outputs, given)
            reads = list(dict.fromkeys(n for node in nodes for n in values_read(node.proto) if n in given))
            part = replace(graph, nodes=nodes, inputs=[], outputs=outputs)
            segments.append(_Segment(part, reads, [name for name in reads if name not in needed]))
            needed.update(reads)
    return segments[::-1]


def _groups(plan: Plan) -> Iterator[list[Step]]:
    """A group ends only before a step with weights, so that what the engine fuses stays together."""
    group: list[Step] = []
    total = 0
    for step, size in step_bytes(plan).items():
        if size and total and total + size > SEGMENT_BYTES:
            yield group
            group, total = [], 0
        group.append(step)
        total += size
    yield group


class _Runner:
    def __init__(self, segment: _Segment, folder: Path) -> None:
        self._segment, self._folder = segment, folder
        self._inputs: object = None
        self._session: ort_session.Session = None

    def advance(self, shelf: Shelf) -> bool:
        """Replaces what the segment reads by what it makes. False where it refuses these values."""
        values = {name: shelf.get(name) for name in self._segment.reads}
        self._open(values)
        try:
            with flush_mode(Flush.OFF):
                results = self._session.run(None, {n: ort_session.as_feed(v) for n, v in values.items()})
        except Exception:
            return False
        for name, value in zip(self._segment.graph.outputs, results, strict=True):
            shelf.put(name, value)
        for name in self._segment.frees:
            shelf.drop(name)
        return True

    def _open(self, values: Mapping[str, Value]) -> None:
        inputs = [ort_session.describe_value(name, value, with_shape=True) for name, value in values.items()]
        if inputs != self._inputs:
            self._inputs, self._session = inputs, None  # it maps the file that is about to be rewritten
            path = ort_session.write_model(self._segment.graph, self._folder, inputs=inputs)
            self._session = ort_session.open_session(path, ort_session.session_options(hoard=False))
