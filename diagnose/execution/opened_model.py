"""Opens a model for one engine, prepares its inputs, and makes the plan that runs it on a given input.

With `--state` or `--generate`, outputs are fed back as inputs, and a step here is one call of the model. The
worst step has the most stalls, which are instructions that take an Intel CPU's slow path on a subnormal.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from layerlag.diagnose.base.progress import announce, tracked
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, folds_weights, load_engine, require
from layerlag.diagnose.engines.runner import CpuRunner, can_trap
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan, check_activation_sizes, make_plan
from layerlag.diagnose.execution.steps import Executor
from layerlag.diagnose.execution.tiles import tiled
from layerlag.diagnose.execution.walk import Walk, inline_branches
from layerlag.diagnose.formats.hub import model_folder
from layerlag.diagnose.formats.registry import no_graph_step
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample, Samples, load_samples
from layerlag.diagnose.inputs.samples import Feedback
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.network import Network
from layerlag.diagnose.model.values import Feeds, Shape, SizeMismatch, shapes_of
from layerlag.kernels.errors import LayerlagError

_FILES: dict[str | None, str] = {"tflite": ".tflite", "ncnn": ".param and .bin"}

# If the hardware counted no stalls, about this many of the uncounted steps that meet subnormals are
# diagnosed.
_MOST_UNRANKED = 12
# An engine that crashes at this many input sizes is taken to crash at any.
_MOST_CRASHES = 3
# Counting one stall costs one trap. These limit the traps for all the steps together, and for one step.
_MOST_TRAPS, _MOST_IN_A_STEP = 5_000_000, 500_000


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
            return _with_later_steps(given, engine, outputs, options.fed_back, options.steps or 1)

    def _check_size(self, feeds: Feeds) -> None:
        """Raises SizeMismatch if the model can't run on inputs of this size."""
        if self.network.native_graph:
            self._check_size_in_engine(feeds)
        elif self.model.checkpoint.format == "onnx":  # only a run shows the shapes of an ONNX graph
            for _ in Walk(self.plan(feeds), feeds, "Trying an input size", on_skip=lambda _step, _why: None):
                pass
        else:
            self.lowered(feeds)

    def _check_size_in_engine(self, feeds: Feeds) -> None:
        try:
            with self.deployed() as engine:
                mismatch = engine.size_mismatch(feeds)
        except CannotRun:  # the engine can't load the model at any size, which the diagnosis reports
            return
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
            plan = self._planned(self.network.lower(shapes))
            check_activation_sizes(plan.graph, plan.constants, feeds)
            self._latest = shapes, plan
        return self._latest[1]

    def plan(self, feeds: Feeds) -> Plan:
        """The plan for this input, with each If replaced by the branch that the input takes."""
        plan = self.lowered(feeds)
        graph = inline_branches(plan.graph, feeds, plan.executor)
        return plan if graph is plan.graph else self._planned(graph, plan.executor)

    def deployed(self) -> Deployment:
        return Deployment(self.engine, self.source, lambda feeds: self.plan(feeds).graph)

    def _planned(self, graph: Graph, executor: Executor | None = None) -> Plan:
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
    # --flushed applies the printed recipe for flush-to-zero, which must then be for the engine that runs.
    is_away = options.flushed and opened.home_engine != opened.engine
    return OpenedModel(source, opened.engine, tiles) if is_away else opened


def with_cached_steps(source: Source, options: Options) -> Samples:
    """Implements `--generate` for an exported decoder whose key-value cache is among its inputs and outputs.

    Generates tokens from the prompts in `options.inputs`, and returns the inputs of the first and worst
    calls.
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
    next_inputs = partial(_next_token, outputs.index("logits"))
    with Deployment(opened.engine, source, lambda given: opened.lowered(given).graph) as engine:
        return _with_later_steps(
            prompts, engine, lambda _: outputs, caches, (options.generate or 0) + 1, next_inputs
        )


def _next_token(logits: int, feeds: Feeds, outputs: Sequence[np.ndarray]) -> Feeds:
    tokens = outputs[logits][:, -1].argmax(axis=-1)[:, None]
    following: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "input_ids": lambda _: tokens,
        "attention_mask": lambda mask: np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
        "position_ids": lambda places: places[..., -1:] + 1,
        "token_type_ids": lambda types: types[:, -1:],
        "use_cache_branch": np.ones_like,
    }
    return {name: np.array(following[name](x), x.dtype) for name, x in feeds.items() if name in following}


def _with_later_steps(
    samples: Samples,
    engine: Deployment,
    outputs: Callable[[Feeds], Sequence[str]],
    state: Mapping[str, str],
    steps: int,
    next_inputs: Callable[[Feeds, Sequence[np.ndarray]], Feeds] | None = None,
) -> Samples:
    """Replaces each sample (one set of inputs) by the inputs of its first call and of its worst call.

    `state` maps each input to the output that feeds it, and `outputs` gives the names of all outputs.
    """
    first = samples.samples[0].feeds
    wiring = {name: _output_position(output, name, first, outputs(first)) for name, output in state.items()}
    chosen: list[Sample] = []
    try:
        for sample in samples.samples:
            chosen += _steps_of(sample, engine, Feedback(sample.feeds, steps, wiring, next_inputs))
    except CannotRun as error:
        raise LayerlagError(
            f"The state can't be fed back in {engine.engine}: {error}. Check that --state names each output "
            "with the input of its shape."
        ) from None
    notes = ["The state was fed back for one step only. Add --steps N to follow it."] if steps == 1 else []
    if unknown := sum(ops is None for sample in chosen if not sample.step for ops in sample.history):
        notes.append(f"{unknown:,} of the steps meet subnormals and were not counted by the hardware.")
    return replace(samples, samples=chosen, notes=[*samples.notes, *notes])


def _output_position(output: str, name: str, feeds: Feeds, outputs: Sequence[str]) -> int:
    if name not in feeds:
        raise LayerlagError(
            f"--state {output}={name}: the model has no input {name}. It has {listed(feeds)}."
        )
    if output not in outputs and not output.isdecimal():
        raise LayerlagError(
            f"--state {output}={name}: the model has no output {output}. "
            f"Give {f'one of {listed(outputs)}, or ' if outputs else ''}its position, from 0."
        )
    return outputs.index(output) if output in outputs else int(output)


def _steps_of(sample: Sample, engine: Deployment, feedback: Feedback) -> Iterator[Sample]:
    counts = engine.call(_count_steps, sample.feeds, feedback)
    worst = max(range(feedback.steps), key=lambda step: counts[step] or 0)
    unranked = [] if counts[worst] else [step for step, ops in enumerate(counts) if ops is None]
    chosen = {0, worst, *unranked[:: -(-len(unranked) // _MOST_UNRANKED) or 1], *unranked[-1:]}
    for step, feeds in engine.call(_feeds_at, sample.feeds, feedback, chosen).items():
        label = f"step {step} of {sample.source}"
        yield replace(
            sample, source=label, feeds=dict(feeds), step=step, history=tuple(counts), feedback=feedback
        )


def _count_steps(instance: Instance, _feeds: Feeds, feedback: Feedback) -> list[int | None]:
    """The stalls of each step. A step that meets subnormals but was not counted, to save time, has None."""
    counts: list[int | None] = []
    traps, due = _MOST_TRAPS, 0
    for step, (given, runner, _) in enumerate(fed_back_calls(instance, feedback)):
        if can_trap() and step >= due:
            counted = runner.count(_MOST_IN_A_STEP, _MOST_IN_A_STEP)
            counts.append(None if counted.capped and not counted.total else counted.total)
            cost = counted.total + counted.free
            traps = max(traps - cost, _MOST_IN_A_STEP)
            due = step + math.ceil((feedback.steps - step) * cost / traps)
        else:
            counts.append(None if runner.flags() else 0)
        if (trapped := counts[-1]) is not None:
            counts[-1] = trapped + instance.count_untrapped(given)
    return counts


def _feeds_at(
    instance: Instance, _feeds: Feeds, feedback: Feedback, steps: Collection[int]
) -> dict[int, Feeds]:
    calls = enumerate(fed_back_calls(instance, replace(feedback, steps=max(steps) + 1)))
    return {step: given for step, (given, *_) in calls if step in steps}


def fed_back_calls(
    instance: Instance, feedback: Feedback, flush: bool = False
) -> Iterator[tuple[Feeds, CpuRunner, float]]:
    """Makes each call, and yields its inputs, a runner that can repeat it, and the seconds that it took."""
    feeds, wiring, next_inputs = feedback.first, feedback.wiring, feedback.next_inputs
    for step in tracked(range(feedback.steps), "Feeding the state back"):
        runner = CpuRunner.of(instance, feeds, flush)
        try:
            seconds = runner.run()
            outputs = runner.outputs()
            state = {name: np.array(outputs[place], feeds[name].dtype) for name, place in wiring.items()}
        except IndexError:
            raise CannotRun(f"it has only {len(outputs)} outputs, numbered from 0") from None
        except CannotRun as error:
            raise CannotRun(f"step {step} failed ({error})") from None
        yield feeds, runner, seconds
        feeds = {**feeds, **state, **(next_inputs(feeds, outputs) if next_inputs else {})}
