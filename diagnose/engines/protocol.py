"""The interface that every engine implements, and the plain data that passes through it.

An engine is a library that runs models, such as ONNX Runtime. A stall is an instruction that takes an Intel
CPU's slow path on a subnormal. Unless an engine is `simulated`, its stalls are counted with traps: each
floating-point exception interrupts the run, which is slow.
The FP mode is a thread's flush-to-zero setting.
A tiny value is nonzero and so small that a product of two underflows: below 1.08e-19 in float32. That
includes subnormals, except in a `Census`. In a run from `record_untrapped`, `tiny_from` and `exponents` use
the limit 2^-42.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from layerlag.diagnose.formats.source import FileSource, Source
from layerlag.diagnose.model.graph import Graph, rounded_weight
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.model.values import Feeds, shapes_of
from layerlag.kernels.census import Census
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.floatbits import clamp
from layerlag.kernels.fpmode import Flags
from layerlag.kernels.vector_math import Estimate


class CannotRun(Exception):
    """The engine refuses this layer, model or input. The message says why, as a clause."""


@dataclass(frozen=True)
class LayerCase:
    """One ONNX node with every value that it reads."""

    name: str
    node: onnx.NodeProto
    constants: Mapping[str, np.ndarray]
    feeds: Feeds
    opsets: Mapping[str, int] = field(default_factory=lambda: {"": 17})
    functions: tuple[onnx.FunctionProto, ...] = ()

    def operand(self, index: int) -> np.ndarray | None:
        """The node's input at `index`, or None where it has none."""
        name = self.node.input[index] if index < len(self.node.input) else ""
        return self.constants.get(name, self.feeds.get(name))

    def clamped(self, threshold: float) -> "LayerCase":
        """A copy in which every value of a magnitude below `threshold` is zero."""

        def clamped(value: Any) -> Any:
            return [*map(clamped, value)] if isinstance(value, list) else clamp(value, threshold)

        return replace(
            self,
            constants={name: clamped(value) for name, value in self.constants.items()},
            feeds={name: clamped(value) for name, value in self.feeds.items()},
        )


@dataclass(frozen=True)
class Job:
    """A whole model to load, for inputs of the shapes of `feeds`."""

    source: Source
    feeds: Feeds
    # For each tensor of the model's file to change: the magnitude below which its values become zero.
    thresholds: Mapping[str, float] = field(default_factory=dict)
    timed: bool = False  # whether its layers will be profiled
    for_timing: bool = False  # whether whole runs will be timed, so that speed matters more than memory
    low_memory: bool = False  # whether its activations are so large that memory matters more than speed
    threads: int = 1
    by_recipe: bool = False  # whether to load it with `Engine.load_by_recipe`
    lowered: Graph | None = None  # the model's ONNX graph, if the caller has already made it
    rounding_seed: int = 0  # unless it is 0, the last bit of each weight is changed at random
    fallback_reason: str = ""  # how the engine's default configuration failed, if the fallback is to be used

    @cached_property
    def model(self) -> Model:
        return self.source.open()

    def tensor(self, name: str) -> np.ndarray:
        """A stored tensor's values with this job's changes, for an engine that loads tensors one by one."""
        load = self.model.checkpoint.tensors[name].load
        values = rounded_weight(load, self.rounding_seed) if self.rounding_seed else load()
        return clamp(values, self.thresholds[name]) if name in self.thresholds else values

    def graph(self) -> Graph:
        """The model as an ONNX graph, with this job's changes to its weights."""
        if (graph := self.lowered) is None:
            assert self.model.network
            graph = self.model.network.lower(shapes_of(self.feeds))
        graph = graph.cleaned(self.thresholds)
        return graph.with_other_rounding(self.rounding_seed) if self.rounding_seed else graph


@dataclass(frozen=True)
class RunSettings:
    """Choices that a program makes when it loads an ONNX file. Most engines follow only `threads`."""

    threads: int = 1
    flush_workers: bool = True  # whether the threads other than the caller's run with flush-to-zero
    blocked_layout: bool = True  # whether channels may be stored in blocks of the CPU's vector size
    memory_pool: bool = True  # whether activations reuse the memory of earlier runs
    reuse_outputs: bool = False  # whether each run writes its outputs into the same arrays


@dataclass(frozen=True)
class EngineNode:
    """A node of the graph that an engine really runs, and the user's layer that its time is credited to."""

    name: str
    op_type: str
    seconds: float
    layer: str | None
    inserted: bool = False  # the engine added it for that layer, so its time is overhead


@dataclass(frozen=True)
class Profile:
    """The time of each layer in one run of a whole model."""

    seconds: Mapping[str, float]  # of each layer that is not fused into another
    fused_into: Mapping[str, str] = field(default_factory=dict)
    nodes: Sequence[EngineNode] = ()
    dispatch: float | None = None  # the seconds that it takes to start a run and its nodes, where known


class TrapBudget(NamedTuple):
    """Limits on the number of traps in a run that is counted operator by operator.

    All operators together may use `shared` traps. After that, an operator that needs more than `each` has its
    count estimated from a sample.
    """

    shared: int
    each: int


class Stalls(NamedTuple):
    ops: int = 0
    traps: int = 0  # the traps that were used to count the stalls
    sampled: bool = False
    at_least: bool = False  # the traps ran out, so `ops` is a lower bound

    @property
    def is_exact(self) -> bool:
        return not (self.sampled or self.at_least)


class OperatorWork(NamedTuple):
    """The arithmetic and memory traffic of an operator, worked out from its shapes."""

    flops: int = 0
    multiply_adds: int = 0  # in matrix products and convolutions
    bytes: int = 0
    stored_bytes: int = 0  # the part of `bytes` that is weights
    cycles: float = 0.0  # of all work but the multiply-adds, if the data is in the core's cache


class UntrappedCall(NamedTuple):
    """A call of a library function whose stalls raise no trap, and so were estimated from its operands."""

    function: str  # such as "exp"
    estimate: Estimate
    is_float64: bool


@dataclass(frozen=True)
class OperatorRun:
    """One operator in a run that an engine recorded."""

    layer: str
    op: str  # the layer's type
    operator: str
    stalls: Stalls
    flags: Flags
    load: OperatorWork
    shape: tuple[int, ...]  # of the first output
    census: Census  # counts of the zero, tiny and subnormal values in all its outputs
    stored: tuple[str, ...]  # the stored tensors that it reads
    inputs: tuple[str, ...]  # the model's inputs that it reads
    tiny_from: tuple[int, ...]  # the positions of the earlier operators whose tiny outputs it reads
    # The number of its output values with each exponent. Given only if tiny values start in this operator.
    exponents: Mapping[int, int] = field(default_factory=dict)
    call: int = 0  # which call of the model it is in, if one run makes several
    untrapped: tuple[UntrappedCall, ...] = ()  # their stalls are not in `stalls`
    # If the operator did arithmetic on subnormals but raised no trap or flag, stalls may have been missed.
    # This is then the largest number of subnormals in any one of its operands and results. Otherwise it is 0.
    unexplained: int = 0


class Instance:
    """A loaded model. If `threads` is 1, it computes on the calling thread, in that thread's FP mode."""

    threads = 1
    is_warm = False  # true if it is known to have run, and so to have done its one-time set-up
    notes: Sequence[str] = ()  # sentences about the engine's settings that affect its count

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        """Runs the model and returns its outputs, or raises CannotRun.

        An override must do no NumPy arithmetic after the model has run, since that would clear the
        floating-point exception flags that the caller reads.
        """
        raise NotImplementedError

    def check_size(self, feeds: Feeds, most_products: float) -> None:
        """Raises CannotRun if the model can't run on inputs of this size. A SizeMismatch may be its cause.

        An engine that can stop between layers raises TooMuchWork after `most_products` multiply-adds.
        """
        self.infer(feeds)

    def reset(self) -> None:
        """Clears the state that earlier runs left in a stateful model. This is never timed."""

    def record(self, feeds: Feeds, budget: TrapBudget) -> Sequence[OperatorRun]:
        """Counts each operator's stalls in one run. Needs an engine with `records` or a `native_format`."""
        raise NotImplementedError

    def record_untrapped(self, feeds: Feeds) -> Sequence[OperatorRun]:
        """Like `record`, but it traps nothing and so counts no `stalls`. For an engine with `records`."""
        raise NotImplementedError

    def count_untrapped(self, feeds: Feeds) -> int:
        """Estimates the stalls of one run that raise no trap."""
        return 0

    def time_calls(self, feeds: Feeds) -> list[float]:
        """The seconds of each call in a run that generates tokens. For an engine with `records`."""
        raise NotImplementedError

    def observe(self, feeds: Feeds) -> None:
        """Makes one run whose layer times go into `profile`, if the engine can time its layers."""

    def profile(self) -> Profile | None:
        return None

    def measure_layers(self, feeds: Feeds, meter: Callable[[], float]) -> Mapping[str, float] | None:
        """How much `meter` grows during each layer of a run, or None if the engine can't stop in between."""
        return None


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A change that an engine can make to a model to speed it up, with the text for a finding about it."""

    code: str
    headline: str
    description: str
    change: str  # such as "converting the module to float32"
    fix: str
    command: str | None  # the line of code that makes the change; None if the source must be edited
    added_bytes: int  # the memory that trying it takes
    # In a model with a narrow float type: how far that type's rounding moves an output, as a fraction of the
    # output's largest value.
    type_error: float = 0.0
    load: Callable[[], Instance] | None = None  # makes a changed copy, if that is possible; raises CannotRun


class Runner(Protocol):
    """A layer or model, ready to run on one thread in one FP mode. Several may exist side by side."""

    def run(self) -> float:
        """Run once, leave the thread's FP mode as it was, and return the seconds taken."""

    def outputs(self) -> list[np.ndarray]:
        """The results of the last run."""

    def flags(self) -> Flags | None:
        """The floating-point exception flags that a run raises, or None if the device has none."""


class Engine:
    """A library that implements `load` to run whole models, `prepare` to run single layers, or both."""

    # Whether it flushes subnormals without being asked to.
    flushes = False
    # Python code that turns on flush-to-zero in this engine. Reports print it, and --flushed runs it.
    recipe = ""
    # Whether it folds BatchNorm and scales into the weights before them.
    folds = True
    # Whether layerlag simulates its kernels. Any other engine's stalls are counted with traps.
    simulated = False
    # Whether it can record a torch module's run: count its stalls operator by operator, with no ONNX graph.
    records = False
    # The file format that only this engine runs, and whether it also runs ONNX graphs.
    native_format: str | None = None
    takes_onnx = True
    # Whether one `load_file` serves inputs of every shape that the file allows.
    takes_any_shape = False
    # Whether several threads may run a model from `load_file` at the same time.
    is_thread_safe = False
    # The name of an engine that is this library in another common configuration. A diagnosis reports both.
    alternative: str | None = None
    # Whether it has a safer configuration, which `load` uses for a job with a `fallback_reason`.
    has_fallback = False

    def device(self) -> str:
        """Describes the device and library. If one is missing, a LayerlagError says how to install it."""
        raise NotImplementedError

    def recipe_for(self, file_format: str) -> str:
        return self.recipe

    def load(self, job: Job) -> AbstractContextManager[Instance]:
        raise CannotRun("it runs only single layers")

    @contextmanager
    def load_file(self, path: Path, feeds: Feeds, settings: RunSettings) -> Iterator[Instance]:
        """Loads an ONNX file as a user's program would."""
        with self.load(Job(FileSource(path), feeds, threads=settings.threads)) as instance:
            instance.threads = settings.threads
            yield instance

    def variants(self, source: Source, feeds: Feeds) -> Sequence[Variant]:
        """The changes that are worth trying on a model that is now loaded in this process."""
        return ()

    def load_by_recipe(self, job: Job) -> AbstractContextManager[Instance]:
        """Loads the model to run on `job.threads` threads, with flush-to-zero turned on only by `recipe`.

        This shows what a user gets by pasting the recipe. An override may load before it runs the recipe.
        """
        self.follow_recipe()
        return self.load(job)

    def follow_recipe(self, folder: Path | None = None, file_format: str = "onnx") -> dict[str, Any]:
        """Executes the recipe in `folder`, which holds the model, and returns its variables."""
        variables: dict[str, Any] = {}
        try:
            with chdir(folder) if folder else nullcontext():
                exec(self.recipe_for(file_format), variables)
        except Exception as error:
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise CannotRun(
                f"the code that turns on its flush-to-zero raised {type(error).__name__}: {cause}"
            ) from None
        return variables

    def convolution_timer(self, conv: Convolution, threads: int, repeats: int) -> Callable[[], float]:
        """A function that times `repeats` runs of the engine's bare convolution kernel, for `bench`."""
        raise CannotRun("its convolution kernel can't be timed alone")

    def prepare(self, case: LayerCase, flush: bool) -> Runner:
        """Makes one layer ready to run, doing all the setup that a timing should not include."""
        raise CannotRun("it runs only whole models")
