"""Files that a model names: they must stay inside its folder, and a copy's are named after the copy."""

import os
import re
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
    """In a Hugging Face cache a model and its companions are links into the repository's folder of blobs.

    A blob there may be a link in its turn, into the store that all of the cache's repositories share.
    """
    folder, target = Path(os.path.realpath(model.parent)), Path(os.path.realpath(path))
    if target.is_relative_to(folder) or target.parent == Path(os.path.realpath(model)).parent:
        return True
    if not model.is_symlink():
        return False
    blobs = Path(os.path.realpath((folder / model.readlink()).parent))
    shared = re.fullmatch(r"(.*)/blobs/([0-9a-f]{2})/\2[0-9a-f]{62}", str(target))
    return blobs.name == "blobs" and (
        target.parent == blobs or bool(shared and Path(shared[1]) == blobs.parent.parent)
    )
