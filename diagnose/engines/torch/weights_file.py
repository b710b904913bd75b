"""Builds the module that `--module package.file:factory` names, and loads and saves its weights.

To clean a tensor is to zero its values whose magnitude is below that tensor's threshold.
"""

import importlib
import operator
import os
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.torch.live import describe_error
from layerlag.diagnose.engines.torch.snapshot import assign, temporary_values
from layerlag.diagnose.engines.torch.tensors import stored_tensors, to_tensor, unwrap
from layerlag.diagnose.formats import open_model, write_cleaned
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.diagnose.model.network import Model
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import clamp
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array

# A training checkpoint may hold several copies of the weights, such as a moving average. These prefixes
# usually mark the model itself.
_USUAL_PREFIXES = ("", "state_dict.", "model.", "model_state_dict.", "net.")
_IN_PLACE = "Call layerlag.diagnose.clean(module, inputs) after loading."


@dataclass(frozen=True)
class StoredModule:
    """A module, and the file that its weights came from."""

    module: Any
    weights: Model
    # The file's names for each of the module's tensors. A tied tensor may have several.
    keys: Mapping[str, list[str]]
    notes: list[str]


@contextmanager
def build_with_weights(factory: str, path: Path) -> Iterator[StoredModule]:
    """Runs the factory's code, since the user named it. No code in the weights file is ever run."""
    model = open_model(path)
    # What the user's code prints must not end up in a JSON report on stdout.
    with redirect_stdout(sys.stderr), flush_mode(Flush.OFF):
        module = _build(factory)
        yield _load(module, factory, model)


def _build(factory: str) -> Any:
    place, _, attribute = factory.rpartition(":")
    if not place or not attribute:
        raise LayerlagError(f"--module {factory} names no factory. Write it as package.file:factory.")
    is_file = place.endswith(".py")
    folder, name = (Path(place).parent, Path(place).stem) if is_file else (Path(), place)
    try:
        with _importing_from(folder):
            found = operator.attrgetter(attribute)(importlib.import_module(name))
            module = found if isinstance(found, torch.nn.Module) else found()
    except (Exception, SystemExit) as error:
        raise LayerlagError(
            f"--module {factory} could not be built: {describe_error(error)}. It must be importable from "
            "this folder, take no arguments and return a torch.nn.Module."
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise LayerlagError(f"--module {factory} gave a {type(module).__name__}. Return a torch.nn.Module.")
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    entries = [os.fspath(folder.resolve()), os.fspath(Path.cwd())]
    sys.path[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)


def _load(module: Any, factory: str, model: Model) -> StoredModule:
    checkpoint = model.checkpoint
    aliases = aliases_of(module)
    prefix = _prefix(checkpoint, [name for names in aliases.values() for name in names])
    keys = {
        first: [prefix + name for name in names if prefix + name in checkpoint.tensors]
        for first, names in aliases.items()
    }
    # Files from before torch 0.4.1, and many conversions, lack BatchNorm's `num_batches_tracked`.
    if missing := [name for name in keys if not keys[name] and not name.endswith("num_batches_tracked")]:
        raise LayerlagError(
            f"{checkpoint.path} has no {listed(missing)}, which {factory} needs. Give that module's weights."
        )
    used = {key for found in keys.values() for key in found}
    try:
        state = {key.removeprefix(prefix): to_tensor(checkpoint.tensors[key].load()) for key in sorted(used)}
        module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[:2][-1].strip().rstrip(".")
        raise LayerlagError(
            f"{checkpoint.path} doesn't fit {factory}: {reason}. Give that module's weights."
        ) from None
    notes = [f"The module's weights are the file's tensors under `{prefix}`."] if prefix else []
    if unused := [key for key in checkpoint.tensors if key.startswith(prefix) and key not in used]:
        notes.append(f"The module does not use the file's {listed(unused)}.")
    return StoredModule(module, model, keys, [*model.notes, *notes])


def aliases_of(module: Any) -> dict[str, list[str]]:
    """All the names of each tensor in the state dict, keyed by the first. Tied tensors have several."""
    groups: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            groups.setdefault(id(tensor), []).append(name)
    return {names[0]: names for names in groups.values()}


def _prefix(checkpoint: Checkpoint, names: list[str]) -> str:
    """The prefix that the file puts before the module's names, such as `state_dict.module.`."""
    longest = max(names, key=len, default="")
    candidates = {key.removesuffix(longest) for key in checkpoint.tensors if key.endswith(f".{longest}")}

    def rank(prefix: str) -> tuple[int, bool, int, str]:
        found = sum(prefix + name in checkpoint.tensors for name in names)
        return -found, prefix.removesuffix("module.") not in _USUAL_PREFIXES, len(prefix), prefix

    return min({*_USUAL_PREFIXES, *candidates}, key=rank)


def save_module(module: Any, thresholds: Mapping[str, float], path: Path | None) -> list[Path]:
    """Writes a cleaned state dict to `path`, or cleans the module itself if there is no path."""
    inner = unwrap(module)
    tensors = stored_tensors(inner)
    if path is None:
        assign(tensors, _cleaned_values(inner, thresholds))
        return []
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    _check_stored(thresholds, [name for name, item in tensors.items() if id(item) in saved], path)
    with temporary_values(tensors, _cleaned_values(inner, thresholds)), path.open("wb") as file:
        state = module.state_dict()
        if path.suffix == ".safetensors":
            copies = {name: item.clone(memory_format=torch.contiguous_format) for name, item in state.items()}
            file.write(safetensors.torch.save(copies, {"format": "pt"}))
            return [path]
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch's writer reports a full disk this way
            raise OSError(describe_error(error)) from None
    return [path]


def patch_weights(stored: StoredModule, thresholds: Mapping[str, float], path: Path | None) -> list[Path]:
    """Writes a cleaned copy of the module's weights file."""
    assert path
    _check_stored(thresholds, stored.keys, path)
    in_file = {key: threshold for name, threshold in thresholds.items() for key in stored.keys[name]}
    files = write_cleaned(stored.weights, in_file, path)
    check_written_values(stored.module, stored.keys, open_model(path).checkpoint.tensors, thresholds, path)
    return files


def check_written_values(
    module: Any,
    keys: Mapping[str, list[str]],
    written: Mapping[str, Tensor],
    thresholds: Mapping[str, float],
    path: Path,
) -> None:
    """Raises LayerlagError unless each tensor in `thresholds` was written as the module's, cleaned."""
    for name, expected in _cleaned_values(module, thresholds).items():
        for key in keys[name]:
            if written[key].load().astype(expected.dtype).tobytes() != expected.tobytes():
                raise LayerlagError(
                    f"{path.name} was not written: the module changes {key} as it loads it. {_IN_PLACE}"
                )


def _cleaned_values(module: Any, thresholds: Mapping[str, float]) -> dict[str, np.ndarray]:
    tensors = stored_tensors(module)
    return {name: clamp(as_array(tensors[name]), threshold) for name, threshold in thresholds.items()}


def _check_stored(changed: Mapping[str, float], in_the_file: Container[str], path: Path) -> None:
    if unstored := [name for name in changed if name not in in_the_file]:
        raise LayerlagError(
            f"{path.name} was not written: {unstored[0]} needs cleaning, and comes from the module's code, "
            f"not the file. {_IN_PLACE}"
        )
