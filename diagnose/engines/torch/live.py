"""Runs, times and traces a torch module in the caller's process, and counts its subnormal operations.

Such a module is called live. Feeds are input arrays by name, and a sample is the feeds of one run. A job says
which weights to load the module with, and on how many threads.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.live_source import LIVE, ModuleSource, OpenAxes, Trace
from layerlag.diagnose.engines.protocol import CannotRun, Instance, Job, OperatorRun, Profile, TrapBudget
from layerlag.diagnose.engines.runner import clock_for
from layerlag.diagnose.engines.torch.arguments import Arguments
from layerlag.diagnose.engines.torch.layers import LayerClock, Observer, observe_layers
from layerlag.diagnose.engines.torch.recorder import Recorder
from layerlag.diagnose.engines.torch.snapshot import Snapshot, borrow, reachable_objects, temporary_values
from layerlag.diagnose.engines.torch.tensors import is_dense, stored_tensors, tensors_in
from layerlag.diagnose.engines.torch.tracing import trace
from layerlag.diagnose.engines.torch.training import Training
from layerlag.diagnose.engines.torch.untrapped import MklCalls
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape, shapes_of
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.trap.handlers import suspend_probes


@dataclass(frozen=True)
class LiveModule:
    module: Any
    name: str
    arguments: Arguments
    samples: Sequence[Sample]
    folder: Path  # a temporary folder for its traced ONNX files
    training: Training | None = None
    # Only for a module that layerlag built from a model folder: each tensor's name in the folder's files.
    names: Mapping[str, str] | None = None
    _traces: dict[int, Trace] = field(default_factory=dict)
    # Caches the last job's weights if it has a `rounding_seed`, which changes their last bits at random.
    rounded: dict[tuple, dict[str, np.ndarray]] = field(default_factory=dict)

    def borrow(self) -> AbstractContextManager[Snapshot]:
        """Readies the module for runs, and restores all of its state when the block ends."""
        trains = bool(self.training)
        # With `frozen`, parameters are not saved and restored. The user never sees a module that layerlag
        # built, so its parameters need restoring only after a training step.
        frozen = self.names is not None and not trains
        return borrow(self.module, self.arguments, self.training, training=trains, frozen=frozen)

    def input_tensors(self, feeds: Feeds) -> dict[str, Any]:
        return self.arguments.tensors(feeds, bool(self.training))

    def name_in_file(self, tensor: str) -> str:
        return (self.names or {}).get(tensor, tensor)

    def reset(self, snapshot: Snapshot) -> None:
        """Restores the state that the caller left the module in. A training step starts with no gradients."""
        snapshot.restore(thorough=bool(self.training and self.training.optimizer))
        if self.training:
            snapshot.drop_gradients()

    def run(self, tensors: Mapping[str, Any], observer: Observer | None = None) -> Any:
        """Returns the result of the forward pass. Call this only inside `borrow`."""
        if self.training:
            return self.training.step(lambda seen: self._forward(tensors, seen), observer)
        return self._forward(tensors, observer)

    def tensors(self) -> dict[str, Any]:
        """The dense, non-complex tensors by name: the module's own, its caches' and the optimiser's."""
        found = (
            (name, item)
            for name, item in reachable_objects({"": self.module})
            if isinstance(item, torch.Tensor) and item.dtype in (torch.float32, torch.float64, torch.bfloat16)
        )
        state = self.training.state(self.module) if self.training else {}
        named: dict[int, tuple[str, Any]] = {}
        for name, tensor in (*stored_tensors(self.module).items(), *state.items(), *found):
            if is_dense(tensor) and not tensor.is_complex():
                named.setdefault(id(tensor), (self.name_in_file(name), tensor))
        return dict(named.values())

    def trace(self, shapes: Mapping[str, Shape]) -> Trace:
        """The graph for analysis, traced on the last sample that has these shapes."""
        wanted = {name: tuple(shape) for name, shape in shapes.items()}
        for index, sample in reversed([*enumerate(self.samples)]):
            if shapes_of(sample.feeds) == wanted:
                if index not in self._traces:
                    self._traces[index] = self._trace(sample.feeds, self.folder / f"{index}.onnx")
                return self._traces[index]
        raise LayerlagError(f"it was not run on inputs of shape {wanted}. Pass such an input.")

    def export(self, feeds: Feeds, open_axes: OpenAxes) -> Trace:
        """The graph that `optimize` starts from.

        Tracing fixes each Python value that the module reads from a tensor, as in `if x.sum() > 0`. So the
        graph has extra outputs, which show whether another input would have changed such a value.
        """
        return self._trace(feeds, self.folder / "export.onnx", open_axes)

    def _forward(self, tensors: Mapping[str, Any], observer: Observer | None) -> Any:
        with observe_layers(self.module, observer) if observer else nullcontext():
            return self.arguments(self.module, tensors)

    def _trace(self, feeds: Feeds, path: Path, open_axes: OpenAxes | None = None) -> Trace:
        if not self.arguments.is_one_call:
            raise _cannot_trace("text generation calls it in a loop", "Leave out --generate")
        announce(f"Tracing {self.name}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules()):
            raise _cannot_trace("it contains TorchScript", "Give the Python module that it was made from")
        for key, tensor in stored_tensors(self.module).items():
            if tensor.dtype == torch.bfloat16 and tensor.dim() > 1:
                step = "Call module.float() first, which changes no value"
                raise _cannot_trace(f"{key} is in bfloat16", step)
        try:
            with borrow(self.module, self.arguments):
                made = trace(self.module, self.arguments, feeds, path, open_axes)
        except Exception as error:
            raise _cannot_trace(describe_error(error), "Give a submodule without that operation") from None
        stored = stored_tensors(self.module)
        for key in made.weights.values():
            if not is_dense(stored[key]) or stored[key].is_complex():
                kind = "complex" if stored[key].is_complex() else "sparse or quantised"
                raise _cannot_trace(f"{key} is a {kind} tensor", "Store it as a dense tensor of floats")
        # `skipped` lists layers that ran but left no node. In a Hugging Face or timm model, that only means
        # that their results are unused, so don't report that their weights went unchecked.
        if self.names is not None:
            made = replace(made, skipped=[replace(layer, has_weights=False) for layer in made.skipped])
        return replace(made, weights={value: self.name_in_file(name) for value, name in made.weights.items()})


def _cannot_trace(reason: str, step: str) -> LayerlagError:
    return LayerlagError(f"it can't be captured as a graph: {reason}. {step}.")


def describe_error(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    first_line = re.split(r"\n|  \[Caused by| Please ", str(error).strip())[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")


@contextmanager
def capture(
    module: Any,
    call: Arguments,
    samples: Samples,
    name: str,
    training: Training | None = None,
    names: Mapping[str, str] | None = None,
) -> Iterator[ModuleSource]:
    """Checks that the module runs on each sample, and saves a copy of its weights for worker processes.

    The source is valid until the block ends. For `names`, see `LiveModule`.
    """
    with suspend_probes(), flush_mode(Flush.OFF), scratch_folder() as folder:
        announce(f"Running {name}")
        live = LiveModule(module, name, call, samples.samples, folder, training, names)
        notes = [note for sample in samples.samples for note in _trial_run(live, sample)]
        tensors = live.tensors()
        weights = _save(tensors, folder / "weights.safetensors")
        state = tensors.keys() - {live.name_in_file(key) for key in stored_tensors(module)}
        LIVE[weights] = live
        try:
            yield ModuleSource(name, weights, weights, _input_specs(samples), state, notes=notes)
        finally:
            del LIVE[weights]


def _trial_run(live: LiveModule, sample: Sample) -> list[str]:
    """Raises LayerlagError if the module fails on the sample. Returns notes on a training step."""
    try:
        with live.borrow() as snapshot:
            live.reset(snapshot)
            result = live.run(live.input_tensors(sample.feeds))
    except LayerlagError as error:
        raise LayerlagError(f"{live.name} {error}") from None
    except Exception as error:
        shapes = ", ".join(f"{key}: {value.dtype}{list(value.shape)}" for key, value in sample.feeds.items())
        raise LayerlagError(
            f"{live.name} can't run on {sample.source} ({shapes or 'no tensor'}): {describe_error(error)}. "
            "Give inputs that it takes."
        ) from error
    return live.training.notes(live.module, result) if live.training else []


def _input_specs(samples: Samples) -> list[InputSpec]:
    first, *others = (sample.feeds for sample in samples.samples)
    return [
        InputSpec(name, x.dtype, x.shape if all(feeds[name].shape == x.shape for feeds in others) else None)
        for name, x in first.items()
    ]


def _save(tensors: Mapping[str, Any], path: Path) -> Path:
    # safetensors refuses tensors that share memory, as the slices of a fused weight do.
    users = Counter(item.untyped_storage().data_ptr() for item in tensors.values())
    copies = {
        name: item.detach().contiguous()
        if users[item.untyped_storage().data_ptr()] == 1
        else item.detach().clone(memory_format=torch.contiguous_format)
        for name, item in tensors.items()
    }
    safetensors.torch.save_file(copies, path)
    return path


@contextmanager
def load_instance(job: Job, source: ModuleSource) -> Iterator[Instance]:
    """Gives the module the job's weights until the block ends."""
    live = LIVE[source.captured]
    tensors = live.tensors()
    key = job.rounding_seed, source.weights, *job.thresholds.items()
    values = live.rounded.pop(key, None)
    live.rounded.clear()
    values = values or _changed_values(job, source, tensors)
    if job.rounding_seed:
        live.rounded[key] = values
    with temporary_values(tensors, values), live.borrow() as snapshot:
        if job.threads > 1:
            torch.set_num_threads(job.threads)  # `borrow` restores the caller's count
            # Threads keep the FP mode that they start in, so start them while flush-to-zero is off.
            torch.zeros(job.threads << 16)
        yield ModuleInstance(live, snapshot, tensors)


def _changed_values(job: Job, source: ModuleSource, own: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The job's tensors that differ from the module's own."""
    all_differ = job.rounding_seed or source.weights != source.captured
    names = job.model.checkpoint.tensors if all_differ else job.thresholds
    values = ((name, job.tensor(name)) for name in names)
    return {name: value for name, value in values if value.tobytes() != as_array(own[name]).tobytes()}


class ModuleInstance(Instance):
    """The module as an engine's loaded model. `reset` restores the state that the caller left it in."""

    def __init__(self, live: LiveModule, snapshot: Snapshot, stored: Mapping[str, Any]) -> None:
        self._live, self._snapshot, self._stored = live, snapshot, stored
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._feeds: Feeds | None = None  # of the last run
        self._next_inputs: dict[str, Any] | None = None  # fresh tensors of those feeds

    def reset(self) -> None:
        self._live.reset(self._snapshot)
        if self._feeds is not None:  # copy the inputs now, so that copying is not timed
            self._next_inputs = self._live.input_tensors(self._feeds)

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        return tensors_in(self._run(self._take_inputs(feeds)))

    def observe(self, feeds: Feeds) -> None:
        self.reset()
        self._run(self._take_inputs(feeds), clock := LayerClock())
        for layer, seconds in clock.seconds.items():
            self._seconds[layer].append(seconds)

    def time_calls(self, feeds: Feeds) -> list[float]:
        """The seconds of each step of text generation, from one call of the module to the next.

        The first step also includes whatever runs before the first call, such as an encoder.
        """
        self.reset()
        tensors, clock = self._take_inputs(feeds), clock_for(self.threads)
        starts = [clock()]
        with self._live.module.register_forward_pre_hook(lambda *_: starts.append(clock())):
            self._run(tensors)
        return [end - start for start, end in pairwise([starts[0], *starts[2:], clock()])]

    def profile(self) -> Profile:
        return Profile({name: statistics.median(runs) for name, runs in self._seconds.items()})

    def record(self, feeds: Feeds, budget: TrapBudget | None) -> list[OperatorRun]:
        self.reset()
        tensors = self._live.input_tensors(feeds)
        with Recorder(self._stored, tensors, budget) as recorder:
            self._run(tensors, recorder)
        return recorder.operations()

    def record_untrapped(self, feeds: Feeds) -> list[OperatorRun]:
        return self.record(feeds, None)

    def count_untrapped(self, feeds: Feeds) -> int:
        self.reset()
        tensors = self._live.input_tensors(feeds)
        with MklCalls() as mkl:
            self._run(tensors)
        return sum(call.estimate.total for call in mkl.calls)

    def _take_inputs(self, feeds: Feeds) -> dict[str, Any]:
        """Every run gets its own input tensors, since the module may write to them."""
        ready = self._next_inputs if feeds is self._feeds else None
        self._feeds, self._next_inputs = feeds, None
        return ready or self._live.input_tensors(feeds)

    def _run(self, tensors: Mapping[str, Any], observer: Observer | None = None) -> Any:
        try:
            return self._live.run(tensors, observer)
        except Exception as error:  # the module's own code may raise anything
            raise CannotRun(describe_error(error)) from None
