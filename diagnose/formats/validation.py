"""Checks on files that may be damaged or hostile, and the errors that these checks raise."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from layerlag.kernels.errors import LayerlagError

# The limits are far above what any real model needs.
MAX_TENSORS = 1_000_000
MAX_NODES = 1_000_000
MAX_NESTING = 32
MAX_RANK = 32  # the most that NumPy 1.26 allows
MAX_VALUES = 1 << 40
MAX_TEXT_BYTES = 100_000_000  # for a header, a graph in text, or an index
MAX_ACTIVATION_BYTES = 8 << 30  # for one input, activation or expanded sparse tensor


def check_limit(path: Path, what: str, amount: int, limit: int) -> None:
    """Refuse a file that declares more of `what` than the limit."""
    if amount > limit:
        raise LayerlagError(
            f"{path} declares {amount:,} {what}, and the limit is {limit:,}. "
            "It is probably damaged: download or export it again."
        )


def checked_shape(path: Path, name: str, dims: Sequence[int]) -> tuple[int, ...]:
    check_limit(path, f"axes for {name}", len(dims), MAX_RANK)
    # A length of 0 counts as 1, because NumPy refuses huge lengths even in an empty array.
    if any(length < 0 for length in dims) or math.prod(length or 1 for length in dims) > MAX_VALUES:
        raise damaged(path, f"{name} has the impossible shape {list(dims)}")
    return tuple(dims)


class MalformedField(ValueError):
    """A layer's field is missing or unreadable. The message is a clause: "its pad is not a number"."""

    def in_layer(self, path: Path, layer: str, op: str) -> LayerlagError:
        return damaged(path, f"layer {layer} ({op}) is malformed: {self}")


def damaged(path: Path, cause: str) -> LayerlagError:
    return LayerlagError(f"{path} is damaged: {cause}. Download or export it again.")


def unknown_type(path: Path, name: str, what: str) -> LayerlagError:
    return LayerlagError(
        f"{path}: {name} has the unknown {what}. Unless the file is damaged, the type is newer than this "
        "layerlag: upgrade it, or export the model with another type."
    )


def truncated(path: Path, what: str, end: int, size: int) -> LayerlagError:
    return LayerlagError(
        f"{path} is truncated, or declares a size that exceeds the file: {what} would end at byte {end:,} "
        f"of {size:,}. Download or export it again."
    )


_NOT_ASCII = bytes([0, *range(128, 256)])
_PLACEHOLDERS = (
    (r"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."),
    (r"(\.\./)*(\.git)?/annex/objects/", "a git-annex pointer, not the file itself. Run `git annex get`."),
    (
        r"\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML or XML page, such as a server's error page. Download the raw file again.",
    ),
)


class PlaceholderError(LayerlagError):
    """The file is what a failed download leaves: empty, a Git LFS pointer, or an error page."""


def ascii_of(head: bytes) -> str:
    """Decode `head` after dropping its NUL and non-ASCII bytes.

    A pattern for ASCII keywords then matches UTF-16 text too, and a `head` that ends in the middle of a
    character causes no error.
    """
    return head.translate(None, _NOT_ASCII).decode()


def check_not_placeholder(path: Path, head: bytes) -> None:
    if not head:
        raise PlaceholderError(f"{path} is empty. Download or export it again.")
    text = ascii_of(head)
    for pattern, what in _PLACEHOLDERS:
        if re.match(pattern, text, re.IGNORECASE):
            raise PlaceholderError(f"{path} is {what}")


def companion(model: Path, name: str, what: str) -> Path:
    """The path of a file that `model` refers to by `name`. It must exist, and pass `_stays_inside`."""
    relative = PureWindowsPath(name)  # reads either separator
    path = model.parent.joinpath(*relative.parts)
    if relative.anchor or ".." in relative.parts or not name.isprintable() or not _stays_inside(model, path):
        raise LayerlagError(
            f"{model} names the {what} {name!r}, which is outside the model's folder and will not be read. "
            "Export the model again with its files beside it."
        )
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raise LayerlagError(f"{model} needs the {what} {name!r}, which is missing. Put it in {model.parent}.")
    return path


def _stays_inside(model: Path, path: Path) -> bool:
    """Whether `path`, with links resolved, is in the model's folder, beside its target, or in its cache.

    The last two apply if `model` is a link. In a Hugging Face cache, a model's files are links into the
    repository's `blobs` folder. A blob may itself be a link into a store that all repositories share.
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
