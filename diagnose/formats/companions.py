"""Files that a model names: they must stay inside its folder, and a copy's are named after the copy."""

import os
from pathlib import Path, PureWindowsPath

from layerlag.kernels.errors import LayerlagError


def companion(model: Path, name: str, what: str) -> Path:
    """The existing file `name`, relative to `model`'s folder."""
    relative = PureWindowsPath(name)  # reads either separator
    path = model.parent.joinpath(*relative.parts)
    if relative.anchor or ".." in relative.parts or not name.isprintable() or not _stays_inside(model, path):
        raise LayerlagError(
            f"{model} names the {what} {name!r}, which is outside the model's folder and will not be read. "
            "Export the model again with its files beside it."
        )
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it is false for an overlong name
        raise LayerlagError(f"{model} needs the {what} {name!r}, which is missing. Put it in {model.parent}.")
    return path


def _stays_inside(model: Path, path: Path) -> bool:
    # In a Hugging Face cache, a model and its companions are all links into one folder of blobs.
    homes = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    target = Path(os.path.realpath(path))
    return target.is_relative_to(homes[0]) or target.parent == homes[1]
