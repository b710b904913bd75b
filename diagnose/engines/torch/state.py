"""Runs a user's module, and leaves it as it was found."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.holdings import Snapshot
from layerlag.diagnose.engines.torch.tensors import to_tensor
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.pools import one_thread


@contextmanager
def borrowing(module: Any, *others: Any, training: bool = False, frozen: bool = False) -> Iterator[Snapshot]:
    """Eagerly, unflushed and on one thread. Unless `training`, in eval mode and with no gradients.

    All that the module and the `others` hold is then put back. The snapshot can do so between runs too.
    """
    with torch.inference_mode(False), ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(one_thread())
        stack.enter_context(flush_mode(Flush.OFF))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not training:
            for part in module.modules():
                stack.callback(setattr, part, "training", getattr(part, "training", False))
            with suppress(NotImplementedError):  # one from torch.export has its mode built in
                module.eval()
        snapshot = Snapshot(module, *others, frozen=frozen)
        stack.callback(snapshot.restore)
        yield snapshot


@contextmanager
def holding(tensors: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Gives the named tensors other values for a while."""
    originals = {name: as_array(tensors[name]).copy() for name in values}
    try:
        assign(tensors, values)
        yield
    finally:
        assign(tensors, originals)


def assign(tensors: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
    """In the tensors' own memory, which views of them may share."""
    # Inference mode may write to tensors made in any mode. Through .data, autograd sees no change.
    with torch.inference_mode():
        for name, value in values.items():
            tensors[name].data.copy_(to_tensor(value))
