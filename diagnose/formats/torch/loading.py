"""`torch.load`, restricted so that it never runs a file's code."""

import re
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from layerlag.diagnose.formats.limits import damaged
from layerlag.kernels.errors import LayerlagError

# Training scripts often save these beside the weights: options, a best score, the state of a generator.
_BOOKKEEPING = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
)
# torch's list of allowed names belongs to the process.
_lock = threading.Lock()


class _Ignored:
    """Stands in for a bookkeeping object, so that none of its real code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load_weights_only(path: Path, zipped: bool, on_storage: Callable[[Any, str], Any]) -> Any:
    """A zip's values are mapped and never touched. A legacy stream's are read into memory."""
    stand_ins = [(_Ignored, name) for name in _BOOKKEEPING]
    with _lock, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(path, map_location=on_storage, weights_only=True, mmap=zipped)
        except (MemoryError, LayerlagError):
            raise
        except Exception as error:  # torch raises whatever the damage happens to provoke
            raise _explained(path, str(error)) from None


def _explained(path: Path, message: str) -> LayerlagError:
    if name := re.search(r"GLOBAL (\S+)", message):
        return LayerlagError(
            f"{path} needs {name[1]} to load, and layerlag never runs a file's code (weights_only). "
            "If you trust the file, load it yourself and save its state_dict() alone."
        )
    if "UntypedStorage' has no attribute 'dtype'" in message:
        return LayerlagError(
            f"{path} holds a newer type, such as float8, in PyTorch's legacy format, and torch.load can't "
            "read that back. Save it again without _use_new_zipfile_serialization=False."
        )
    if "EOF" in message or not message:
        return damaged(path, "it is truncated")
    if "Weights only load failed" in message:
        return LayerlagError(
            f"{path} is damaged, or holds more than tensors and plain containers, so torch.load refuses it "
            "with weights_only. If you trust the file, load it yourself and save its state_dict() alone."
        )
    return damaged(path, f"torch.load can't read it ({message.splitlines()[0][:160]})")
