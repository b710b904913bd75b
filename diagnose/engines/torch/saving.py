"""Where a module's proven changes go: into the module, a state dict, or a copy of its weights file."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from layerlag.diagnose.engines.torch.capture import unwrapped
from layerlag.diagnose.engines.torch.live import summarise
from layerlag.diagnose.engines.torch.state import assign, holding
from layerlag.diagnose.engines.torch.stored import StoredModule
from layerlag.diagnose.engines.torch.tensors import stored_tensors
from layerlag.diagnose.formats import open_model, write_cleaned
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import clamp
from layerlag.probes.arrays import as_array

_IN_PLACE = "Call layerlag.diagnose.clean(module, inputs) after loading."


def save_module(module: Any, thresholds: Mapping[str, float], path: Path | None) -> list[Path]:
    """A state dict, with the module left as it is. With no `path`, the module itself is changed."""
    inner = unwrapped(module)
    if path is None:
        assign(stored_tensors(inner), _cleaned(inner, thresholds))
        return []
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    _check_stored(
        thresholds, [name for name, item in stored_tensors(inner).items() if id(item) in saved], path
    )
    with holding(stored_tensors(inner), _cleaned(inner, thresholds)), path.open("wb") as file:
        state = module.state_dict()
        if path.suffix == ".safetensors":
            copies = {name: item.clone(memory_format=torch.contiguous_format) for name, item in state.items()}
            file.write(safetensors.torch.save(copies, {"format": "pt"}))
            return [path]
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how its writer reports a full disk
            raise OSError(summarise(error)) from None
    return [path]


def patch_weights(stored: StoredModule, thresholds: Mapping[str, float], path: Path | None) -> list[Path]:
    """The weights file again. It must load as exactly the values that the proof ran on."""
    assert path
    _check_stored(thresholds, stored.keys, path)
    in_file = {key: threshold for name, threshold in thresholds.items() for key in stored.keys[name]}
    files = write_cleaned(stored.weights, in_file, path)
    check_holds_as_proven(stored.module, stored.keys, open_model(path).checkpoint.tensors, thresholds, path)
    return files


def check_holds_as_proven(
    module: Any,
    keys: Mapping[str, list[str]],
    written: Mapping[str, Tensor],
    thresholds: Mapping[str, float],
    path: Path,
) -> None:
    for name, proven in _cleaned(module, thresholds).items():
        for key in keys[name]:
            if written[key].load().astype(proven.dtype).tobytes() != proven.tobytes():
                raise LayerlagError(
                    f"{path.name} was not written: the module changes {key} as it loads it. {_IN_PLACE}"
                )


def _cleaned(module: Any, thresholds: Mapping[str, float]) -> dict[str, np.ndarray]:
    tensors = stored_tensors(module)
    return {name: clamp(as_array(tensors[name]), threshold) for name, threshold in thresholds.items()}


def _check_stored(changed: Mapping[str, float], in_the_file: Container[str], path: Path) -> None:
    if unstored := [name for name in changed if name not in in_the_file]:
        raise LayerlagError(
            f"{path.name} was not written: {unstored[0]} needs cleaning, and comes from the module's code, "
            f"not the file. {_IN_PLACE}"
        )
