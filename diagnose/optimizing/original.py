"""Prepares the user's model for rewriting: an ONNX graph to start from, and a model to compare with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.engines.protocol import CannotRun, Instance, RunSettings
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.experiments.differences import same_bits
from layerlag.diagnose.experiments.fixed_draws import LEAST_OPSET
from layerlag.diagnose.experiments.loaded_model import (
    DeployedModel,
    LoadedModel,
    LocalModel,
    ModelFiles,
)
from layerlag.diagnose.formats.onnx.saving import checker_error
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.values import Feeds, shapes_of
from layerlag.diagnose.optimizing.dimensions import with_open_dimensions
from layerlag.diagnose.optimizing.interface import interface_for, with_output_types
from layerlag.diagnose.optimizing.torch_export import Export, exported
from layerlag.kernels.errors import LayerlagError


@dataclass(frozen=True)
class Original:
    graph: Graph
    files: ModelFiles  # writes variants of `graph` with the original's inputs and outputs
    model: LoadedModel
    baseline: str  # a description of `model`, for the report
    is_converted: bool = False  # whether `graph` was made from another format
    export: Export | None = None  # set if `model` is a torch module
    passes_checker: bool = True  # whether onnx's checker accepts `graph` before any rewrite
    notes: Sequence[str] = ()

    @property
    def is_export(self) -> bool:
        """Whether `model` is a torch module. Its export to ONNX may be faster even with no rewrite."""
        return self.export is not None


def prepare(opened: OpenedModel, sample: Sample, files: ModelFiles, allow_partial: bool = False) -> Original:
    """Converts the model to ONNX. Raises LayerlagError or CannotRun if rewrites of it can't be checked."""
    name, feeds = opened.source.name, sample.feeds
    if opened.network.seeded_weights:
        raise LayerlagError(f"{name} is a graph with no weights to optimize. Give the weights file.")
    original = _as_onnx(opened, sample, files, allow_partial)
    outputs = original.model.outputs(feeds)
    if _may_vary(original) and not same_bits(outputs, original.model.outputs(feeds)):
        raise LayerlagError(
            f"{name} gives different outputs on every run, so no rewrite can be checked. "
            "layerlag can make only ONNX's own random operators repeatable, from opset 9 on. "
            "Export it with those, or with its random values as inputs."
        )
    typed, reshaped = (
        original.files.with_interface(with_output_types(original.files.interface, outputs, forget_lengths))
        for forget_lengths in (False, True)
    )
    if not (objection := checker_error(typed.write(original.graph))):
        return replace(original, files=typed)
    if typed.interface == reshaped.interface or (objection := checker_error(reshaped.write(original.graph))):
        note = f"onnx's checker refuses the model even before any rewrite. It says: {objection}."
        return replace(original, files=typed, passes_checker=False, notes=[*original.notes, note])
    note = "The shapes that the file declared for its outputs were wrong, and are now dynamic."
    return replace(original, files=reshaped, notes=[*original.notes, note])


def _may_vary(original: Original) -> bool:
    """Whether two runs could differ. From LEAST_OPSET on, standard ONNX gets fixed random numbers."""
    opsets = original.graph.opsets
    return original.is_export or opsets.keys() != {""} or opsets[""] < LEAST_OPSET


def _as_onnx(opened: OpenedModel, sample: Sample, files: ModelFiles, allow_partial: bool) -> Original:
    source, network, engine, feeds = opened.source, opened.network, opened.engine, sample.feeds
    if source.is_live:
        module = OpenedModel(source)
        export = exported(module, sample, files)
        return Original(
            export.graph,
            files.with_interface(interface_for(export.graph, feeds)),
            DeployedModel(module.deployed()),  # runs on one thread
            f"the module in {module.engine}",
            is_converted=True,
            export=export,
            notes=export.notes,
        )
    graph = network.lower(shapes_of(feeds))
    notes = _missing_layers(source.name, graph, allow_partial)
    if network.onnx_header:
        files = files.with_interface(network.onnx_header)
        # Random operators get fixed numbers by their position. The user's file may list them in another order
        # than a rewritten graph does, or have unused ones, so such a model is saved again.
        file = files.load(graph, path=None if graph.random_nodes else network.path)
        return Original(graph, files, file, f"the original in {engine}", notes=notes)
    graph, fixed = with_open_dimensions(network, shapes_of(feeds))
    files, baseline = (
        files.with_interface(interface_for(graph, feeds)),
        f"its plain conversion to ONNX, in {engine}",
    )
    return Original(
        graph, files, _Conversion(network, files), baseline, is_converted=True, notes=notes + fixed
    )


def _missing_layers(name: str, graph: Graph, allow_partial: bool) -> list[str]:
    """Raises, or with `allow_partial` returns a note, if any layer has no ONNX form."""
    if not graph.skipped:
        return []
    count, first = (
        counted(len(graph.skipped), "layer"),
        f"{graph.skipped[0].layer}: {graph.skipped[0].reason}",
    )
    if not allow_partial:
        raise LayerlagError(
            f"{name} was not optimized: as ONNX it would lack {count}, so its outputs change ({first}). "
            f"To write the part that ends in {listed(graph.outputs)}, add --allow-partial."
        )
    return [
        f"The ONNX model lacks {count} of the original. The first is {first}. "
        f"Its outputs are {listed(graph.outputs)}."
    ]


class _Conversion(LocalModel):
    """An MXNet or Caffe network, converted to ONNX afresh for each input shape."""

    def __init__(
        self, network: Network, files: ModelFiles, rounding_seed: int = 0, settings: RunSettings | None = None
    ) -> None:
        super().__init__(self._load_for, key=lambda feeds: tuple(shapes_of(feeds).items()))
        self._network, self._files, self._seed, self._settings = network, files, rounding_seed, settings

    def with_other_rounding(self, seed: int) -> LoadedModel:
        return _Conversion(self._network, self._files, seed)

    def with_threads(self, threads: int, flush: bool) -> LoadedModel:
        return _Conversion(self._network, self._files, self._seed, RunSettings(threads, flush_workers=flush))

    @contextmanager
    def _load_for(self, feeds: Feeds) -> Iterator[Instance]:
        if not all(value.size for value in feeds.values()):
            raise CannotRun("layerlag can't convert the model for an input with an axis of length 0")
        try:
            graph = self._network.lower(shapes_of(feeds))
        except LayerlagError as error:
            raise CannotRun(str(error)) from None
        graph = graph.with_other_rounding(self._seed) if self._seed else graph
        with self._files.with_interface(interface_for(graph, feeds)).load(graph, self._settings) as model:
            yield model.instance(feeds)
