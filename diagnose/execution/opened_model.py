"""Opens a model for one engine (runtime), and prepares its inputs and its plan.

A plan lists the ONNX operators that run for one input, after the folding that the engine would do.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, folds_weights, load_engine, require
from layerlag.diagnose.execution.feedback import next_token, with_later_steps
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan, check_activation_sizes, convolution_products, make_plan
from layerlag.diagnose.execution.steps import Executor
from layerlag.diagnose.execution.tiles import tiled
from layerlag.diagnose.execution.walk import Walk, inline_branches
from layerlag.diagnose.execution.work import work
from layerlag.diagnose.formats.hub import model_folder
from layerlag.diagnose.formats.registry import no_graph_step
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Samples, load_samples
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.values import Feeds, Shape, SizeMismatch, TooMuchWork, shapes_of
from layerlag.kernels.errors import LayerlagError

_FILES: dict[str | None, str] = {"tflite": ".tflite", "ncnn": ".param and .bin"}

# An engine that crashes at this many input sizes is taken to crash at any.
_MOST_CRASHES = 3


class OpenedModel:
    """A model, and the engine that it is analysed in. `deploy` names that engine if it is not the default.

    With `tiles`, plans split each large layer into several. That bounds memory, but changes the layer's time.
    """

    def __init__(self, source: Source, deploy: str | None = None, tiles: bool = False) -> None:
        announce(f"Reading {source.name}")
        self.source, self._deploy, self._tiles = source, deploy, tiles
        self.model = source.open()
        if self.model.network is None:
            if step := no_graph_step(self.model.checkpoint.format, self.model.checkpoint.path):
                raise LayerlagError(f"{source.name} was not run. {step}")
            paired = self.model.checkpoint.format in ("caffe", "mxnet")
            step = "Name its graph with --graph FILE" if paired else "Name its PyTorch model with --module"
            if folder := model_folder(self.model.checkpoint.path.parent):
                step = f"Give its folder, {folder.path}, or name its model with --module"
            raise LayerlagError(
                f"{source.name} holds weights and no graph, so there are no layers to run. "
                f"{step}, or use `layerlag scan`."
            )
        self.network: Network = self.model.network
        own_engine = self.network.engine if self.network.native_graph else None
        self.engine = deploy or source.engine or own_engine or DEFAULT_ENGINE
        self.check_runs_in(self.engine)
        # The engine that the user most likely runs it in, such as MXNet for an MXNet checkpoint.
        self.home_engine = deploy or self.network.engine or self.engine
        self.recipe = load_engine(self.home_engine).recipe_for(self.model.checkpoint.format)
        self.simulated = load_engine(self.engine).simulated
        self._latest: tuple[dict[str, Shape], Plan] | None = None
        self._crashes = 0

    def check_runs_in(self, name: str) -> None:
        engine, own = load_engine(name), self.network.engine
        if self.network.native_graph and engine.native_format != self.model.checkpoint.format:
            raise LayerlagError(
                f"{self.source.name} runs only in {own}, and not in {name}. "
                f"Leave out --deploy {name}, or give the model that this file was converted from."
            )
        if not self.network.native_graph and not engine.takes_onnx:
            raise LayerlagError(
                f"--deploy {name} runs only {_FILES[engine.native_format]} files. "
                f"Convert {self.source.name}, and give the converted file."
            )

    def with_source(self, source: Source) -> "OpenedModel":
        return OpenedModel(source, self._deploy, self._tiles)

    def samples(self, options: Options) -> Samples:
        given = options.inputs
        if not isinstance(given, Samples):
            given = load_samples(self.network.inputs, given, options.shape, options.image, self._check_size)
        if not options.fed_back:
            return given

        def graph_for(feeds: Feeds) -> Graph:  # later calls may take other branches
            return self.lowered(feeds).graph

        def outputs(feeds: Feeds) -> Sequence[str]:
            if self.network.native_graph:
                return list(self.network.native_graph.outputs)
            # A torch module's outputs have no names.
            return [] if self.source.is_live else graph_for(feeds).outputs

        with Deployment(self.engine, self.source, graph_for) as engine:
            return with_later_steps(given, engine, outputs, options.fed_back, options.steps or 1)

    def _check_size(self, feeds: Feeds, most_products: float) -> None:
        """Raises SizeMismatch if the model can't run on inputs of this size.

        Raises TooMuchWork, where that can be known, if a run takes over `most_products` multiply-adds.
        """
        if self.network.native_graph:
            self._check_size_in_engine(feeds, most_products)
        elif self.model.checkpoint.format == "onnx":  # only a run shows the shapes of an ONNX graph
            walk = Walk(self.plan(feeds), feeds, "Trying an input size", on_skip=lambda _step, _why: None)
            if any(done > most_products for done in accumulate(work(call).flops / 2 for call, _ in walk)):
                raise TooMuchWork
        else:
            plan = self.lowered(feeds)
            if most_products < math.inf and convolution_products(plan, feeds) > most_products:
                raise TooMuchWork

    def _check_size_in_engine(self, feeds: Feeds, most_products: float) -> None:
        try:
            with self.deployed() as engine:
                mismatch = engine.size_mismatch(feeds, most_products)
        except CannotRun:  # the engine can't load the model at any size, which the diagnosis reports
            return
        except TooMuchWork:
            raise
        except LayerlagError as crash:  # ncnn may crash on a size that doesn't fit
            self._crashes += 1
            if self._crashes >= _MOST_CRASHES:
                raise
            mismatch = SizeMismatch(str(crash))
        if mismatch:
            raise mismatch

    def lowered(self, feeds: Feeds) -> Plan:
        """The plan for inputs of these shapes, with both branches of every If. The latest plan is cached."""
        shapes = shapes_of(feeds)
        if self._latest is None or self._latest[0] != shapes:
            plan = self._make_plan(self.network.lower(shapes))
            check_activation_sizes(plan.graph, plan.constants, feeds)
            self._latest = shapes, plan
        return self._latest[1]

    def plan(self, feeds: Feeds) -> Plan:
        """The plan for this input, with each If replaced by the branch that the input takes."""
        plan = self.lowered(feeds)
        graph = inline_branches(plan.graph, feeds, plan.executor)
        return plan if graph is plan.graph else self._make_plan(graph, plan.executor)

    def deployed(self) -> Deployment:
        return Deployment(self.engine, self.source, lambda feeds: self.plan(feeds).graph)

    def _make_plan(self, graph: Graph, executor: Executor | None = None) -> Plan:
        return make_plan(tiled(graph) if self._tiles else graph, folds_weights(self.engine), executor)


def open_for_engine(
    source: Source, options: Options, tiles: bool = False, engine: str | None = None
) -> OpenedModel:
    """Opens the model for `engine` or else the first --deploy, and checks that every --deploy can run it."""
    opened = OpenedModel(source, engine or next(iter(options.deployed), None), tiles)
    for name in options.deployed[1:]:
        opened.check_runs_in(name)
    if opened.network.native_graph:
        require([opened.engine])
    # --flushed runs `home_engine`'s code for turning on flush-to-zero, so that must be the engine in use.
    needs_reopening = options.flushed and opened.home_engine != opened.engine
    return OpenedModel(source, opened.engine, tiles) if needs_reopening else opened


def with_cached_steps(source: Source, options: Options) -> Samples:
    """Implements `--generate` for an exported decoder whose key-value cache is among its inputs and outputs.

    Generates tokens from each prompt. Returns the inputs of the first call, and of the one that subnormals
    slow most.
    """
    opened, prompts = open_for_engine(source, options), options.inputs
    feeds = prompts.samples[0].feeds
    outputs = list(opened.lowered(feeds).graph.outputs)
    caches = {name: name.replace("past_key_values", "present") for name in feeds if "past_key_values" in name}
    if not caches or not {"logits", *caches.values()} <= {*outputs} or "encoder_hidden_states" in feeds:
        raise LayerlagError(
            f"--generate needs a decoder-only export with a cache (past_key_values in, present and logits "
            f"out), and {source.name} is not one. Give such a file, or the folder with torch's weights."
        )
    next_inputs = partial(next_token, outputs.index("logits"))
    with Deployment(opened.engine, source, lambda given: opened.lowered(given).graph) as engine:
        return with_later_steps(
            prompts, engine, lambda _: outputs, caches, (options.generate or 0) + 1, next_inputs
        )
