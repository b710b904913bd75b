"""The interface to a model that can be run and timed, whether in this process or in another.

An engine is a runtime, such as onnxruntime. "Fixed draws" are repeatable numbers that replace the results of
a graph's random operators, so that the outputs of two models can be compared.
"""

import copy
import faulthandler
import multiprocessing
import resource
import signal
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, Instance, RunSettings
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.engines.runner import CpuRunner, copied, outputs_of
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.differences import same_bits
from layerlag.diagnose.experiments.fixed_draws import copy_with_fixed_draws, with_fixed_draws
from layerlag.diagnose.formats.onnx.saving import SideFile, save
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds, shapes_of

Outputs = list[Any]
# The time limit for an empty or non-finite input. A NaN can keep a loop in a model from ending.
_MOST_SECONDS_ON_A_RISKY_INPUT = 60
# If the first run after a load takes longer than this, its warm-up cost is negligible.
_SECONDS_THAT_HIDE_A_COLD_START = 0.1
# Inputs run in groups of _INPUTS_HELD. An input larger than _MOST_BYTES_ON_A_THREAD never runs in parallel.
_INPUTS_HELD, _MOST_BYTES_ON_A_THREAD = 6, 4 << 20


class LoadedModel:
    """A model that loads on first use, and unloads after `with`. `outputs` and `seconds` raise CannotRun."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    def unload(self) -> None:
        """Frees the model's memory. It loads again when it is next used."""

    def outputs(self, feeds: Feeds) -> Outputs:
        raise NotImplementedError

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        """Runs the model once, with or without flush-to-zero, and returns the time that it took."""
        raise NotImplementedError

    def with_other_rounding(self, seed: int) -> "LoadedModel":
        """The model with the last bit of its weights changed at random, or itself if that can't be done."""
        return self

    def with_threads(self, threads: int, flush: bool) -> "LoadedModel":
        """The model on `threads` threads, for timing. `flush` sets flush-to-zero in its thread pool."""
        raise NotImplementedError

    def run_all(self, inputs: Sequence[CheckInput]) -> Iterator[Outputs | None]:
        """The outputs on each input, or None where the model refuses that input."""
        for each in inputs:
            outputs = None
            # A generated input can make a model ask for any amount of memory.
            with suppress(CannotRun) if each.kind == "given" else suppress(CannotRun, MemoryError):
                outputs = self._run(each)
            yield outputs

    def accepts(self, given: CheckInput) -> bool:
        return next(self.run_all([given])) is not None

    def _run(self, given: CheckInput) -> Outputs:
        """The outputs on one input. If it takes several calls, those of calls 1, 2, 4, ... and the last."""
        feeds, kept = given.feeds, []
        for step in range(1, given.steps + 1):
            outputs = self.outputs(feeds)
            kept += outputs if step.bit_count() == 1 or step == given.steps else []
            state = {name: np.array(outputs[at], feeds[name].dtype) for name, at in given.state.items()}
            feeds = {**feeds, **state}
        return kept


class LocalModel(LoadedModel):
    """A model in this process. It is reloaded whenever `key(feeds)` changes."""

    def __init__(
        self,
        load: Callable[[Feeds], AbstractContextManager[Instance]],
        key: Callable[[Feeds], Hashable] = lambda _: None,
    ) -> None:
        self._load, self._key, self._stack = load, key, ExitStack()
        self._loaded: tuple[Hashable, Instance] | None = None

    @staticmethod
    def of(instance: Instance) -> "LocalModel":
        """For an instance that the caller has loaded and will unload."""
        return LocalModel(lambda _: nullcontext(instance))

    def unload(self) -> None:
        self._loaded = None
        self._stack.close()

    def instance(self, feeds: Feeds) -> Instance:
        if self._loaded is None or self._loaded[0] != self._key(feeds):
            self.unload()
            self._loaded = self._key(feeds), self._stack.enter_context(self._load(feeds))
        return self._loaded[1]

    def outputs(self, feeds: Feeds) -> Outputs:
        return outputs_of(self.instance(feeds), feeds)

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        return CpuRunner.of(self.instance(feeds), feeds, flush).run()


class OnnxModel(LocalModel):
    """An ONNX file in an engine, loaded as its users would load it."""

    def __init__(self, files: "ModelFiles", path: Path, graph: Graph, settings: RunSettings) -> None:
        engine = load_engine(files.engine)
        super().__init__(
            partial(engine.load_file, path, settings=settings),
            lambda feeds: None if engine.takes_any_shape else tuple(shapes_of(feeds).items()),
        )
        self.path, self.graph, self.settings, self._files = path, graph, settings, files
        self._rounded: dict[int, OnnxModel] = {}  # kept, so that each seed's weights are written only once

    def with_other_rounding(self, seed: int) -> LoadedModel:
        if seed not in self._rounded:
            self._rounded[seed] = self._files.load(self.graph.with_other_rounding(seed), self.settings)
        return self._rounded[seed]

    def with_threads(self, threads: int, flush: bool) -> "OnnxModel":
        settings = replace(self.settings, threads=threads, flush_workers=flush)
        return OnnxModel(self._files, self.path, self.graph, settings)

    def run_all(self, inputs: Sequence[CheckInput]) -> Iterator[Outputs | None]:
        """Runs two small inputs at a time, if the engine allows that."""
        in_turn = super().run_all
        is_safe = load_engine(self._files.engine).is_thread_safe and not self.settings.reuse_outputs
        for start in range(0, len(inputs), _INPUTS_HELD):
            some, found = inputs[start : start + _INPUTS_HELD], dict[CheckInput, Outputs | None]()
            if is_safe and len(together := [*filter(_can_run_on_a_thread, some)]) > 1:
                with suppress(CannotRun), ThreadPoolExecutor(2) as pool:
                    self.instance(together[0].feeds)  # loads the model once, for both threads
                    runs = pool.map(lambda each: next(in_turn([each])), together)
                    found = dict(zip(together, runs, strict=True))
            yield from (found.pop(each) if each in found else next(in_turn([each])) for each in some)

    def _run(self, given: CheckInput) -> Outputs:
        """Runs an empty or non-finite input in a child process, as onnxruntime's GRU can abort on one."""
        if not _is_risky(given):
            return super()._run(given)
        if self._loaded and self._loaded[0] != self._key(given.feeds):
            self.unload()  # otherwise the child would unload it, and delete files that are still in use
        receiver, sender = multiprocessing.Pipe(duplex=False)
        work = partial(self._run_in_child, given, receiver, sender)
        child = multiprocessing.get_context("fork").Process(target=work)
        with receiver:
            with sender:
                child.start()
            try:
                if not receiver.poll(_MOST_SECONDS_ON_A_RISKY_INPUT):
                    raise CannotRun("the engine hangs on this input")
                outputs = receiver.recv()
            except (EOFError, OSError):
                raise CannotRun("the engine crashes on this input") from None
            finally:
                child.kill()
                child.join()
        return super()._run(given) if outputs is None else outputs

    def _run_in_child(self, given: CheckInput, receiver: Connection, sender: Connection) -> None:
        """Sends the outputs, or None after an error, which the parent then gets by running the input too."""
        # If the parent is killed, as on Ctrl-C, the child must neither wait for a reader nor run for ever.
        receiver.close()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS_ON_A_RISKY_INPUT + 1)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        outputs = None
        with suppress(Exception):
            outputs = super()._run(given)
        with suppress(BrokenPipeError):
            sender.send(outputs)


def _is_risky(given: CheckInput) -> bool:
    return given.kind == "empty" or not given.is_finite


def _can_run_on_a_thread(given: CheckInput) -> bool:
    """A risky input needs a fork, which is unsafe beside other threads. A large one needs too much memory."""
    return not _is_risky(given) and sum(x.nbytes for x in given.feeds.values()) <= _MOST_BYTES_ON_A_THREAD


class ModelFiles:
    """Writes variants of one model into a temporary folder, where they share one file of weights.

    `interface` is an ONNX model with no nodes, which gives each variant its inputs, outputs and metadata.
    """

    def __init__(self, engine: str, folder: Path) -> None:
        self.engine, self.interface, self._folder = engine, onnx.ModelProto(), folder
        self.weights, self._numbers = SideFile(folder / "weights"), count()

    def with_interface(self, interface: onnx.ModelProto) -> "ModelFiles":
        other = copy.copy(self)
        other.interface = interface
        return other

    def write(self, graph: Graph) -> Path:
        """Writes the graph with fixed draws in place of any random ones. The file is not for the user."""
        save(with_fixed_draws(graph), self.interface, path := self._new_path(), self.weights)
        return path

    def load(self, graph: Graph, settings: RunSettings | None = None, path: Path | None = None) -> OnnxModel:
        """`path`, if given, already holds the graph. A graph with random operators runs with fixed draws."""
        if path and graph.random_nodes:
            copy_with_fixed_draws(path, graph, path := self._new_path())
        return OnnxModel(self, path or self.write(graph), graph, settings or RunSettings())

    def _new_path(self) -> Path:
        return self._folder / f"{next(self._numbers)}.onnx"


class DeployedModel(LoadedModel):
    """A model that may live in another process, as a torch module lives in the caller's."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def unload(self) -> None:
        self._deployment.__exit__()

    def outputs(self, feeds: Feeds) -> Outputs:
        if not (outputs := self._deployment.outputs(feeds)):
            raise CannotRun("it returns no tensor")
        return outputs

    def run_all(self, inputs: Sequence[CheckInput]) -> Iterator[Outputs | None]:
        """Sends a torch module several inputs in one call, since each call may copy all of its weights."""
        if not self._deployment.is_live:
            yield from super().run_all(inputs)
            return
        for start in range(0, len(inputs), _INPUTS_HELD):
            some = inputs[start : start + _INPUTS_HELD]
            yield from self._deployment.call(_run_all, some[0].feeds, some)

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        return self._deployment.call(_warm_seconds, feeds, flush)

    def with_other_rounding(self, seed: int) -> LoadedModel:
        return DeployedModel(self._deployment.with_job(rounding_seed=seed))

    def with_threads(self, threads: int, flush: bool) -> LoadedModel:
        return DeployedModel(self._deployment.on_threads(threads, flush))


def _run_all(instance: Instance, _: Feeds, inputs: Sequence[CheckInput]) -> list[Outputs | None]:
    return [outputs or None for outputs in LocalModel.of(instance).run_all(inputs)]


def _warm_seconds(instance: Instance, feeds: Feeds, flush: bool) -> float:
    """Times one run. A quick model gets a warm-up run first, since it may just have been loaded."""
    runner = CpuRunner.of(instance, feeds, flush)
    return first if (first := runner.run()) > _SECONDS_THAT_HIDE_A_COLD_START else runner.run()


def keeps_a_state(instance: Instance, feeds: Feeds) -> bool:
    """Whether the outputs on `feeds` depend on earlier calls. Run this through `Deployment.call`."""
    instance.reset()
    first, second = (copied(instance.infer(feeds)) for _ in range(2))
    with suppress(CannotRun):  # larger values reveal a state such as a running maximum
        instance.infer(
            {name: np.asarray(8 * x, x.dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}
        )
    return not (same_bits(first, second) and same_bits(first, copied(instance.infer(feeds))))
