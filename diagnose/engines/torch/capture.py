"""A live module with its inputs, and the copy of it that the analysis worker reads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.engines.torch.calling import Arguments, tensors_of
from layerlag.diagnose.engines.torch.samples import module_samples
from layerlag.diagnose.engines.torch.source import ModuleSource, Trace
from layerlag.diagnose.engines.torch.state import evaluating
from layerlag.diagnose.engines.torch.tensors import stored_tensors, tensors_in
from layerlag.diagnose.engines.torch.tracing import trace
from layerlag.diagnose.inputs import ImageOptions, Inputs, Sample, Samples, Shapes
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.sighting import unobserved

# The modules that are being diagnosed, each under its source's `captured`.
LIVE: dict[Path, tuple[Any, Arguments]] = {}


@contextmanager
def capturing(
    module: Any, inputs: Inputs, shape: Shapes, image: ImageOptions, name: str | None = None
) -> Iterator[tuple[ModuleSource, Samples]]:
    module = unwrapped(module)
    name = name or type(module).__name__
    _check_can_run(module, name)
    with unobserved(), flush_mode(Flush.OFF), scratch_folder() as folder:
        announce(f"Tracing {name}")
        call, samples = module_samples(module, inputs, shape, image)
        by_shape = {tuple(map(np.shape, sample.feeds.values())): sample for sample in samples.samples}
        traces = [
            _trace(module, name, call, sample, folder / f"{index}.onnx")
            for index, sample in enumerate(by_shape.values())
        ]
        weights = _save_weights(module, traces, folder / "weights.safetensors")
        LIVE[weights] = module, call
        try:
            yield ModuleSource(name, weights, weights, traces), samples
        finally:
            del LIVE[weights]


def unwrapped(module: Any) -> Any:
    """The module inside torch.compile or a data-parallel wrapper."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def _check_can_run(module: Any, name: str) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise LayerlagError(
            f"{name} holds TorchScript, whose layers can't be watched. Give the module that it was made "
            "from, or export it to ONNX."
        )
    for key, tensor in stored_tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise LayerlagError(f"{name} has no values in {key} yet. Load its weights, or run it once.")
        if tensor.device.type != "cpu":
            raise LayerlagError(f"{name} has {key} on {tensor.device}. Call module.cpu() first.")
        if tensor.dtype == torch.bfloat16 and tensor.dim() > 1:
            raise LayerlagError(
                f"{name} has {key} in bfloat16, which the analysis can't run. Call module.float() first: "
                "it keeps every value, subnormals included."
            )


def _trace(module: Any, name: str, call: Arguments, sample: Sample, path: Path) -> Trace:
    try:
        with evaluating(module):
            outputs = tensors_in(call(module, tensors_of(sample.feeds)))
    except Exception as error:
        shapes = ", ".join(f"{key}: {value.dtype}{list(value.shape)}" for key, value in sample.feeds.items())
        raise LayerlagError(
            f"{name} can't run on {sample.source} ({shapes}): {summarise(error)}. Give inputs that it takes."
        ) from error
    if not outputs:
        raise LayerlagError(f"{name} returns no tensor. Wrap it in a module that returns its results.")
    try:
        with evaluating(module):
            return trace(module, call, sample.feeds, path)
    except Exception as error:
        raise LayerlagError(
            f"{name} can't be captured as a graph: {summarise(error)}. Give a submodule without that "
            "operation, or run the whole under layerlag.probes.count_subnormal_ops()."
        ) from error


def summarise(error: BaseException) -> str:
    first_line = re.split(r"\n|  \[Caused by| Please ", str(error).strip())[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")


def _save_weights(module: Any, traces: list[Trace], path: Path) -> Path:
    used = {name for entry in traces for name in entry.weights.values()}
    # safetensors refuses tensors that share memory, as the slices of a fused weight do.
    tensors = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in stored_tensors(module).items()
        if name in used
    }
    safetensors.torch.save_file(tensors, path)
    return path
