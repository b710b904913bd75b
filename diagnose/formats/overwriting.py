"""Refuses an output path (-o) where a loader would combine the new files with files that are already there.

layerlag deletes only the files that it replaces, so the user is asked to move the others.
"""

import filecmp
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from layerlag.diagnose.base.staging import check_destination
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.hub import WEIGHTS, files_under
from layerlag.diagnose.formats.identify import files_in
from layerlag.diagnose.formats.registry import FORMATS, is_named_like_a_model, sibling
from layerlag.kernels.errors import LayerlagError


def check_no_stale_files(staged: Sequence[Path], destination: Path) -> None:
    """Raise an error if the new files would clash with others in the folder of `destination`.

    `staged` are the new files of one model. They are in a temporary place, and are about to be moved into
    that folder.
    """
    written = {path.name for path in staged}
    others = [path for path in files_in(destination.parent) if path.name not in written]
    for new in staged:
        target = destination.with_name(new.name)
        preferred = WEIGHTS[: WEIGHTS.index(new.name)] if new.name in WEIGHTS else ()
        if stale := [path.name for path in others if path.name in preferred]:
            raise LayerlagError(
                f"{destination} was not written: Hugging Face's libraries would load {listed(stale)} from "
                "that folder instead. Move the old weights away, or choose another -o."
            )
        changes = target.is_file() and not filecmp.cmp(new, target, shallow=False)
        if changes and (stale := [path.name for path in others if _is_loaded_with(path, target)]):
            raise LayerlagError(
                f"{destination} was not written: it would replace {target.name}, which is also used by "
                f"{listed(stale)}. Move the old files away, or choose another -o."
            )


def _is_loaded_with(path: Path, other: Path) -> bool:
    """Whether a loader of `path` finds `other` by its name, as the graph or as the weights."""
    return any(
        (path.suffix in entry.suffixes and entry.graph_beside(path) == other)
        or (path.suffix.lower() == entry.text_suffix and sibling(path, ".bin") == other)
        for entry in FORMATS
    )


def check_folder_destination(
    path: Path, original: Path, read: Sequence[Path], force: bool, written: Sequence[Path] = ()
) -> None:
    """Check that a copy of the model folder `original` may be written to `path`.

    `read` lists the command's input files, which must not be overwritten. Even --force replaces a folder only
    if it looks like an earlier copy: it has weights, and it has no file that the new copy lacks, since a
    loader might pick such a file up. Hidden files, such as .git, are left alone.

    `written` lists the relative paths of the new files, if they are not those of `original`.
    """
    if reason := _why_not_a_folder_destination(path, original, read):
        raise LayerlagError(f"{path}: {reason}. Name the new folder with another -o.")
    written = written or [file.relative_to(original) for file in files_under(original)]
    held = [file.relative_to(path) for file in _visible_files(path)] if path.exists() else []
    if others := sorted(set(held).difference(written)):
        raise LayerlagError(
            f"{path} holds files that are not part of the new model: {listed(others, 3)}. They are never "
            "deleted, and could be loaded with the new files. Move them away, or choose another -o."
        )
    if held and not any(is_named_like_a_model(file, loosely=True) for file in held):
        raise LayerlagError(f"{path} holds no model, so its files are never replaced. Choose another -o.")
    for name in written:
        if os.path.lexists(path / name):
            check_destination(path / name, read, force)


def _why_not_a_folder_destination(path: Path, original: Path, read: Sequence[Path]) -> str | None:
    place, own = Path(os.path.realpath(path)), Path(os.path.realpath(original))
    links = [Path(os.path.realpath(file.parent), file.name) for file in read]
    taken = [own, Path.cwd(), *links, *map(Path, map(os.path.realpath, read))]
    if place.is_relative_to(own):
        return "it is the model's own folder, or inside it"
    if any(item.is_relative_to(place) for item in taken):
        return "it holds the working folder or a file that this command reads, so it is never replaced"
    if not place.parent.is_dir():
        return f"the folder {path.parent} does not exist"
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        return "it is a file or a link, and the new model is a folder"
    return None


def _visible_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth that are not hidden. A link to a folder is yielded, and not followed."""
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _visible_files(path) if path.is_dir() and not path.is_symlink() else [path]
