"""From files, prefixes, folders and globs to the checkpoints to scan."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from layerlag.diagnose.formats.folder import Folder, files_in, is_folder, without_parts
from layerlag.diagnose.formats.identify import Identified, identify
from layerlag.diagnose.formats.locating import named_graph, with_prefix
from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.formats.pairing import find_weights, graph_roles
from layerlag.diagnose.report.scan import Unreadable
from layerlag.kernels.errors import LayerlagError

_Folders = Callable[[Path], Folder]


@dataclass(frozen=True)
class Job:
    """One file to scan, and the graphs that may belong to it."""

    file: Identified
    graphs: tuple[Identified, ...] = ()
    # True where the user said that the one graph belongs to it.
    paired: bool = False


def discover(paths: Iterable[str], graph: Path | None = None) -> list[Job | Unreadable]:
    """In the order given, and in natural order within a folder or a glob. Each file comes once."""
    named = named_graph(graph) if graph else None
    folder_of = cache(lambda path: Folder(files_in(path)))
    found: dict[str, Job | Unreadable] = {}
    for text in paths:
        try:
            items = _expand(text, folder_of)
        except LayerlagError as error:
            items = [Unreadable(path=text, message=str(error))]
        for item in items:
            if named and isinstance(item, Job) and item.file.format.graph_format == named.format.name:
                item = Job(item.file, (named,), paired=True)
            found.setdefault(
                os.path.normpath(Path(item.file.path if isinstance(item, Job) else item.path).absolute()),
                item,
            )
    return _without_shards(list(found.values()))


def _expand(text: str, folder_of: _Folders) -> list[Job | Unreadable]:
    path = Path(text)
    if is_folder(text):
        items = list(_tree(path, folder_of))
    elif os.path.lexists(text):
        items = _file(identify(path), folder_of)
    elif matches := with_prefix(path) or _matching(text):
        items = _jobs(Folder(match for match in matches if not match.is_dir()), folder_of)
        items += [item for match in matches if match.is_dir() for item in _tree(match, folder_of)]
    else:
        cause = "matches no file" if glob.has_magic(text) else "does not exist"
        raise LayerlagError(f"{text} {cause}. Check the path.")
    if not items:
        raise LayerlagError(f"{text} holds no checkpoint that layerlag reads. Check the path.")
    return items


def _matching(pattern: str) -> list[Path]:
    # Path.glob takes no absolute pattern, and matches hidden files.
    names = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    return sorted(map(Path, names), key=natural_key)


def _file(found: Identified, folder_of: _Folders) -> list[Job | Unreadable]:
    if not found.is_graph:
        return [_job(found, folder_of)]
    weights = find_weights(found, folder_of(found.path.parent))
    return [Job(file, (found,), paired=True) for file in weights] or [Job(found)]


def _job(found: Identified, folder_of: _Folders) -> Job:
    return Job(found, tuple(folder_of(found.path.parent).graphs) if found.format.graph_naming else ())


def _jobs(folder: Folder, folder_of: _Folders) -> list[Job | Unreadable]:
    items: list[Job | Unreadable] = [_job(found, folder_of) for found in folder.weights]
    items += [Unreadable(path=str(path), message=str(error)) for path, error in folder.errors.items()]
    graphs: list[Job | Unreadable] = []
    for graph in folder.graphs:
        try:
            graph_roles(graph)
            graphs += [] if items else _file(graph, folder_of)
        except LayerlagError as error:
            graphs.append(Unreadable(path=str(graph.path), message=str(error)))
    return items + graphs


def _tree(root: Path, folder_of: _Folders) -> Iterator[Job | Unreadable]:
    """Follows links, once each, and leaves out hidden folders."""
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
        yield from _jobs(folder_of(path), folder_of)
        pending += sorted(
            (child for child in children if child.name[0] != "."), key=natural_key, reverse=True
        )


def _without_shards(items: list[Job | Unreadable]) -> list[Job | Unreadable]:
    kept = set(without_parts([item.file for item in items if isinstance(item, Job)]))
    return [item for item in items if isinstance(item, Unreadable) or item.file in kept]
