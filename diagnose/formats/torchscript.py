"""Reads the tensors of a TorchScript file, also one for PyTorch Mobile's lite interpreter. Runs no code."""

from itertools import chain
from pathlib import Path

import numpy as np

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.names import uniquely_named
from layerlag.diagnose.formats.torch.pickles import pickled_dtypes_and_shapes, pickled_tensors
from layerlag.diagnose.formats.torch.storages import records
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.values import Shape

# TorchScript names its constants CONSTANTS.c0, CONSTANTS.c1 and so on. torch.jit.freeze turns a module's
# weights into such constants.
CONSTANT_PREFIX = "CONSTANTS.c"

write = archive.write_patched


def recognises(path: Path, head: bytes) -> bool:
    names = archive.member_names(path) if archive.first_member_name(head) else []
    return any(name.partition("/")[2] == "constants.pkl" for name in names)


def read(path: Path) -> Checkpoint:
    found = records(path)
    prefixes = {"data": "", "constants": CONSTANT_PREFIX}
    # Older files for the lite interpreter have a second copy of their constants, under bytecode/.
    if any(name.startswith("bytecode/") for name in found):
        prefixes["bytecode"] = "bytecode."
    tensors = chain.from_iterable(pickled_tensors(path, found, *pair) for pair in prefixes.items())
    return Checkpoint(path, "torchscript", uniquely_named(path, tensors))


def traced_inputs(path: Path) -> list[tuple[np.dtype, Shape]]:
    """The dtype and shape of each input that the module was traced with.

    Empty for a module that was scripted, frozen, or saved by an old version of torch.
    """
    member = records(path).get("traced_inputs.pkl")
    return pickled_dtypes_and_shapes(path, member) if member else []
