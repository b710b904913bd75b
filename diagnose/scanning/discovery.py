"""Finds the checkpoints to scan, given files, file name prefixes, folders and glob patterns."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from layerlag.diagnose.formats.hub_download import fetch, is_hub_name
from layerlag.diagnose.formats.identify import (
    Folder,
    Identified,
    files_in,
    foreign_model,
    identify,
    is_folder,
    without_parts,
)
from layerlag.diagnose.formats.locating import Pairing, graph_roles, named_graph, with_prefix
from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.report.scan import ForeignModel, Unreadable
from layerlag.kernels.errors import LayerlagError


@dataclass(frozen=True)
class ScanJob:
    """One file to scan, and its graph."""

    file: Identified
    graph: Identified | None = None
    # True if the graph came from --graph, or was itself among the files to scan. A damaged graph is then an
    # error.
    user_chose_graph: bool = False
    why_no_graph: str | None = None  # the error from looking for its graph, if there was one


Item = ScanJob | Unreadable | ForeignModel


class _FolderCache:
    """Remembers each folder's listing, and which of its weights files go with which graph."""

    def __init__(self) -> None:
        self.listing = cache(lambda path: Folder(files_in(path)))
        self.pairing = cache(lambda path: Pairing(self.listing(path)))


def discover(paths: Iterable[str], graph: Path | None = None) -> list[Item]:
    """Lists each file once, in the order given. Within a folder or glob, numbers in names sort by value."""
    named = named_graph(graph) if graph else None
    folders = _FolderCache()
    found: dict[str, Item] = {}
    for text in paths:
        try:
            items = _expand(text, folders)
        except LayerlagError as error:
            items = [Unreadable(path=text, message=str(error))]
        for item in items:
            if named and isinstance(item, ScanJob) and item.file.format.graph_format == named.format.name:
                item = ScanJob(item.file, named, user_chose_graph=True)
            path = Path(item.file.path if isinstance(item, ScanJob) else item.path)
            found.setdefault(os.path.normpath(path.absolute()), item)
    return [_with_graph(item, folders) for item in _without_shards(list(found.values()))]


def _expand(text: str, folders: _FolderCache) -> list[Item]:
    if is_hub_name(text):
        text = str(fetch(text))
    path = Path(text)
    if is_folder(text):
        items = list(_jobs_in_tree(path, folders))
    elif os.path.lexists(text):
        items = _jobs_for_file(identify(path), folders)
    elif matches := with_prefix(path) or _glob(text):
        items = _jobs_in_folder(Folder(match for match in matches if not match.is_dir()), folders)
        items += [item for match in matches if match.is_dir() for item in _jobs_in_tree(match, folders)]
    else:
        cause = "matches no file" if glob.has_magic(text) else "does not exist"
        raise LayerlagError(f"{text} {cause}. Check the path.")
    if not items:
        raise LayerlagError(f"{text} holds no checkpoint that layerlag reads. Check the path.")
    return items


def _glob(pattern: str) -> list[Path]:
    # Path.glob is not used, because it refuses an absolute pattern and matches hidden files.
    names = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    return sorted(map(Path, names), key=natural_key)


def _jobs_for_file(found: Identified, folders: _FolderCache) -> list[Item]:
    weights = folders.pairing(found.path.parent).weights_for(found) if found.is_graph else []
    return [ScanJob(file, found, user_chose_graph=True) for file in weights] or [ScanJob(found)]


def _with_graph(item: Item, folders: _FolderCache) -> Item:
    if not isinstance(item, ScanJob) or item.graph or item.file.is_graph or not item.file.format.graph_naming:
        return item
    try:
        return ScanJob(item.file, folders.pairing(item.file.path.parent).graph_for(item.file))
    except (LayerlagError, OSError) as error:
        return ScanJob(item.file, why_no_graph=str(error))


def _jobs_in_folder(folder: Folder, folders: _FolderCache) -> list[Item]:
    items: list[Item] = [*map(_job, folder.weights)]
    items += [Unreadable(path=str(path), message=str(error)) for path, error in folder.errors.items()]
    graphs: list[Item] = []
    for graph in folder.graphs:
        try:
            graph_roles(graph)
            graphs += [] if items else _jobs_for_file(graph, folders)
        except LayerlagError as error:
            graphs.append(Unreadable(path=str(graph.path), message=str(error)))
    skipped = [
        ForeignModel(path=str(path), reason=foreign.what, next_step=foreign.step)
        for path in folder.unidentified
        if (foreign := foreign_model(path))
    ]
    return [*items, *graphs, *skipped]


def _job(found: Identified) -> Item:
    if (library := found.format.library) and not find_spec(library):
        step = f'In a clone of layerlag, run: pip install ".[{found.format.name}]"'
        return ForeignModel(path=str(found.path), reason=f"a file that needs {library}", next_step=step)
    return ScanJob(found)


def _jobs_in_tree(root: Path, folders: _FolderCache) -> Iterator[Item]:
    """Searches a folder recursively. Follows links, visits each folder once, and skips hidden folders."""
    pending, visited = [root], set()
    while pending:
        path = pending.pop()
        if (real := os.path.realpath(path)) in visited:
            continue
        visited.add(real)
        try:
            with os.scandir(path) as entries:
                children = [path / entry.name for entry in entries if is_folder(entry)]
        except OSError as error:
            yield Unreadable(path=str(path), message=f"{path} can't be listed: {error.strerror}.")
            continue
        yield from _jobs_in_folder(folders.listing(path), folders)
        visible = [child for child in children if child.name[0] != "."]
        pending += sorted(visible, key=natural_key, reverse=True)


def _without_shards(items: list[Item]) -> list[Item]:
    kept = set(without_parts([item.file for item in items if isinstance(item, ScanJob)]))
    return [item for item in items if not isinstance(item, ScanJob) or item.file in kept]
