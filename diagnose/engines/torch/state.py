"""Runs a user's module for inference, and leaves it as it was found."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.tensors import plain_tensors, stored_tensors, to_tensor
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.pools import one_thread


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Eval mode, no gradients, no flushing and one thread. Attributes, buffers and RNGs are then put back."""
    with torch.inference_mode(False), ExitStack() as stack:
        attributes = [tensor for part in module.modules() for tensor in plain_tensors(part).values()]
        for part in module.modules():
            _remember(part, stack)
        for buffer in (*module.buffers(), *attributes):
            stack.callback(_restore_values, buffer, buffer.detach().clone())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(torch.no_grad())
        stack.enter_context(one_thread())
        stack.enter_context(flush_mode(Flush.OFF))
        module.eval()
        yield


@contextmanager
def holding(module: Any, values: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Gives the named tensors other values for a while."""
    tensors = stored_tensors(module)
    originals = {name: as_array(tensors[name]).copy() for name in values}
    try:
        assign(module, values)
        yield
    finally:
        assign(module, originals)


def assign(module: Any, values: Mapping[str, np.ndarray]) -> None:
    """In the tensors' own memory, which views of them may share."""
    tensors = stored_tensors(module)
    # Inference mode may write to tensors made in any mode. Through .data, autograd sees no change.
    with torch.inference_mode():
        for name, value in values.items():
            tensors[name].data.copy_(to_tensor(value))


def _remember(part: Any, stack: ExitStack) -> None:
    # A forward pass may assign to anything: a cached state, a step counter, a buffer that it grows.
    for table in (vars(part), part._buffers, part._non_persistent_buffers_set):
        stack.callback(_refill, table, table.copy())


def _refill(table: Any, entries: Any) -> None:
    table.clear()
    table.update(entries)


def _restore_values(buffer: Any, values: Any) -> None:
    # Through .data, which autograd does not see: a graph that the user holds must stay usable.
    if buffer.shape != values.shape:
        buffer.data = values
    elif buffer.layout == torch.strided and not buffer.is_inference() and 0 not in buffer.stride():
        buffer.data.copy_(values)
