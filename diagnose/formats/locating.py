"""Finds a model's weights and graph from the path that the user gave: a file, a name prefix or a folder.

MXNet and Caffe keep the two in separate files, which are matched by file name, or else by tensor names.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.identify import (
    Folder,
    Identified,
    files_in,
    foreign_model,
    identify,
    is_folder,
    without_parts,
)
from layerlag.diagnose.formats.names import SHARD_NUMBER, is_named_like_an_epoch, series_key, training_order
from layerlag.diagnose.model.checkpoint import Role
from layerlag.kernels.errors import LayerlagError

# A weights file and a graph whose file names are unrelated belong together if the weights file holds at least
# this fraction of the tensors that the graph reads.
_LEAST_MATCHING_FRACTION = 0.5

_Names = frozenset[str]


def _find_graph(weights: Identified, pairing: "Pairing | None" = None) -> Identified | None:
    """The graph file with the conventional name, or else one in the same folder that reads these tensors."""
    if not weights.format.graph_naming:
        return None
    # If the file with the conventional name is damaged, identifying it raises an error.
    usual = weights.format.graph_beside(weights.path)
    if usual and usual != weights.path and os.path.lexists(usual) and (found := identify(usual)).is_graph:
        return found
    return (pairing or Pairing(Folder(files_in(weights.path.parent)))).graph_for(weights)


class Pairing:
    """Matches the weights files of one folder with its graph files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._named_graphs = {graph.path.name.casefold(): graph for graph in reversed(folder.graphs)}
        self._named_weights = defaultdict(list)
        for found in folder.weights:
            self._named_weights[found.format.graph_format, _usual_name(found)].append(found)
        self._graphs = cache(lambda name: _TensorNameIndex(g for g in folder.graphs if g.format.name == name))
        self._weights = cache(
            lambda name: _TensorNameIndex(w for w in folder.weights if w.format.graph_format == name)
        )
        self._words: Callable[[Identified], _Names] = cache(_words)
        self._digest = cache(lambda graph: hashlib.sha256(graph.path.read_bytes()).digest())

    def graph_for(self, weights: Identified) -> Identified | None:
        named = self._named_graphs.get(_usual_name(weights))
        if named and named.format.name == weights.format.graph_format:
            return named
        graphs = self._graphs(weights.format.graph_format)
        overlaps = graphs.overlaps(_tensor_names(weights)) if graphs.files else Counter()
        fitting = graphs.best({wanted: count / len(wanted) for wanted, count in overlaps.items()})
        merits = [_name_preference(self._words(weights), self._words(graph)) for graph in fitting]
        highest = max(merits, default=None)
        best = [graph for graph, merit in zip(fitting, merits, strict=True) if merit == highest]
        if any(self._digest(graph) != self._digest(best[0]) for graph in best[1:]):
            raise LayerlagError(
                f"Several graphs fit {weights.path}: {listed(graph.path.name for graph in best)}. "
                "Name one with --graph FILE."
            )
        return best[0] if best else None

    def weights_for(self, graph: Identified) -> list[Identified]:
        """The weights files that are named after the graph, or else those that hold most of its tensors."""
        if named := self._named_weights.get((graph.format.name, graph.path.name.casefold())):
            return named
        weights = self._weights(graph.format.name)
        wanted = _tensor_names(graph) if weights.files else frozenset()
        shares = {held: count / len(wanted) for held, count in weights.overlaps(wanted).items()}
        fitting = weights.best(shares)
        # Report damaged weights here. Otherwise the graph would run on random weights and hide the damage.
        for path, error in self._folder.errors.items() if not fitting else ():
            if path.name.lower().endswith(graph.format.suffixes):
                raise error
        return fitting


class _TensorNameIndex:
    """Looks files up by the names of their tensors.

    Files that have the same set of tensor names, such as the epochs of one training run, share an entry.
    """

    def __init__(self, files: Iterator[Identified]) -> None:
        self.files = list(files)
        self._errors: list[LayerlagError] = []
        self._positions: dict[_Names, list[int]] = defaultdict(list)
        for position, found in enumerate(self.files):
            try:
                self._positions[_tensor_names(found)].append(position)
            except LayerlagError as error:
                self._errors.append(error)
        self._entries: dict[str, list[_Names]] = defaultdict(list)
        for names in self._positions:
            for name in names:
                self._entries[name].append(names)

    def overlaps(self, names: _Names) -> Counter[_Names]:
        """For each indexed set of tensor names, how many of `names` it contains."""
        return Counter(chain.from_iterable(self._entries.get(name, ()) for name in names))

    def best(self, shares: Mapping[_Names, float]) -> list[Identified]:
        """The files whose tensor names match best. `shares` gives the matching fraction for each set.

        If no file matches well enough and some file could not be read, that file's error is raised.
        """
        highest = max([_LEAST_MATCHING_FRACTION, *shares.values()])
        chosen = [self._positions[names] for names, share in shares.items() if share == highest]
        if self._errors and not chosen:
            raise self._errors[0]
        return [self.files[position] for position in sorted(chain.from_iterable(chosen))]


def graph_roles(graph: Identified) -> Mapping[str, Role]:
    return graph.format.graphs.graph_tensors(graph.path)


def _usual_name(weights: Identified) -> str:
    usual = weights.format.graph_beside(weights.path)
    return usual.name.casefold() if usual else ""


def _tensor_names(found: Identified) -> _Names:
    return frozenset(graph_roles(found) if found.is_graph else found.format.weights.read(found.path).tensors)


def _name_preference(weights: _Names, graph: _Names) -> tuple[bool, bool, int]:
    """A sort key for graphs that fit the weights equally well. The arguments are the words of file names.

    The best graph has "deploy" in its name. Next comes a name without "train" or "val", and then the name
    that shares the most words with the name of the weights file.
    """
    return "deploy" in graph, graph.isdisjoint(("train", "trainval", "val")), len(graph & weights)


def _words(found: Identified) -> _Names:
    return frozenset(re.split(r"[\W_]+", found.path.stem.casefold()))


@dataclass(frozen=True)
class Located:
    """A model's files. At least one of the two is set, and `graph` is None without a separate graph file."""

    weights: Identified | None
    graph: Identified | None
    notes: tuple[str, ...] = ()


def locate(path: Path, graph: Path | None = None) -> Located:
    named = named_graph(graph) if graph else None
    if is_folder(path):
        return _choose_among(path, Folder(files_in(path)), named)
    if not os.path.lexists(path) and (matches := with_prefix(path)):
        return _choose_among(path, Folder(matches), named)
    found = identify(path)
    if not found.is_graph:
        return _from_weights(found, named)
    return _from_graph(named or found)


def with_prefix(prefix: Path) -> list[Path]:
    """The files with this prefix. `net` matches `net-symbol.json`, `net-0010.params` and `net.onnx`."""
    # InsightFace's scripts name a checkpoint as `PREFIX,EPOCH`: `net,10` means `net-0010`.
    name = re.sub(r",(\d{1,9})$", lambda match: f"-{int(match[1]):04}", prefix.name)
    pattern = re.compile(rf"{re.escape(name)}(-symbol|-\d{{4,}}|_iter_\d+)?\.[^.]+", re.IGNORECASE)
    return [path for path in files_in(prefix.parent) if pattern.fullmatch(path.name)]


def named_graph(path: Path) -> Identified:
    """Identify the file that was given with --graph, and refuse it unless it holds only a graph."""
    found = identify(path)
    if found.format.text_suffix:
        raise LayerlagError(
            f"`scan` looks for the weights of {path} in {path.stem}.bin, in the same folder. "
            "Rename or move the weights file to match."
        )
    if not found.is_graph:
        raise LayerlagError(f"{path} holds weights. --graph takes an MXNet symbol file or a Caffe prototxt.")
    return found


def _from_weights(weights: Identified, graph: Identified | None, notes: tuple[str, ...] = ()) -> Located:
    if graph and graph.format.name != weights.format.graph_format:
        raise LayerlagError(
            f"{graph.path} is a graph in {graph.format.name} format, which can't run the "
            f"{weights.format.name} weights in {weights.path}. Leave out --graph, or name the right one."
        )
    if not graph:
        graph = _find_graph(weights)
        if graph and graph.path != weights.format.graph_beside(weights.path):
            notes = (*notes, f"Using the graph {graph.path.name}. To use another, add --graph FILE.")
    return Located(weights, graph, notes)


def _from_graph(graph: Identified) -> Located:
    folder = Folder(files_in(graph.path.parent))
    if not (candidates := Pairing(folder).weights_for(graph)):
        others = [found.path.name for found in folder.weights if found.format.name == graph.format.name]
        note = (
            f"Did not use {listed(others)}. A weights file must hold most of the tensors that "
            f"{graph.path.name} needs."
        )
        return Located(None, graph, (note,) if others else ())
    weights, notes = _latest(graph.path, candidates)
    return Located(weights, graph, notes)


def _choose_among(path: Path, folder: Folder, graph: Identified | None) -> Located:
    """Choose the one model that the user most likely means among the files of a folder or a prefix."""
    candidates = without_parts(folder.weights)
    if any(_is_model(found) and not found.format.is_converted for found in candidates):
        candidates = [found for found in candidates if not found.format.is_converted]
    # Don't take one shard for the whole model. `without_parts` has left the shards among the candidates if
    # their index file is damaged or missing.
    whole = [found for found in candidates if not re.search(SHARD_NUMBER, found.path.name)]
    candidates = whole if whole or folder.errors else candidates
    pairing = Pairing(folder)
    if graph:
        candidates = pairing.weights_for(graph) or candidates
    # Prefer weights that have a graph, because saved inputs and activations often lie beside a model.
    runnable = [found for found in candidates if _is_runnable(found, pairing)] if len(candidates) > 1 else []
    candidates = runnable or [found for found in candidates if _is_model(found)] or candidates
    if folder.errors and not any(map(_is_model, candidates)):
        raise next(iter(folder.errors.values()))
    if folder.graphs and not graph and not runnable and not any(map(_is_model, candidates)):
        return _from_graph(_require_one(path, folder.graphs))
    if not candidates:
        if foreign := next(filter(None, map(foreign_model, [path, *folder.unidentified])), None):
            raise LayerlagError(foreign.refusal(path))
        raise LayerlagError(f"{path} holds no model that layerlag reads. Give the path of the model's file.")
    weights, notes = _latest(path, candidates)
    notes += tuple(f"Skipped a file: {error}" for error in folder.errors.values())
    located = _from_weights(weights, graph, notes)
    lone = [found for found in folder.graphs if found.format.name == weights.format.graph_format]
    # An MXNet file that was saved without names has tensors called 0, 1 and so on. It can't be the weights of
    # any graph, so start from the graph instead.
    if not located.graph and len(lone) == 1 and "".join(_tensor_names(weights)).isdecimal():
        return _from_graph(lone[0])
    # Use the folder's only graph even if it doesn't fit the weights. A later error then lists what differs.
    return Located(weights, lone[0], notes) if not located.graph and len(lone) == 1 else located


def _is_model(found: Identified) -> bool:
    """False for a file in NumPy's format that is named .npy or .npz, since it may well hold input data."""
    return found.format.is_model or found.path.suffix.lower() not in found.format.suffixes


def _is_runnable(found: Identified, pairing: Pairing) -> bool:
    if not found.format.graph_naming:
        return found.format.holds_graph
    try:
        return _find_graph(found, pairing) is not None
    except LayerlagError:
        return True  # the error is raised again if this file is chosen


def _latest(path: Path, candidates: list[Identified]) -> tuple[Identified, tuple[str, ...]]:
    """Choose the only candidate or, if all are epochs of one model, the last. Also returns a note on that."""
    if len(candidates) == 1 or not _are_epochs(candidates):
        return _require_one(path, candidates), ()
    last = max(candidates, key=lambda found: training_order(found.path))
    return last, (
        f"Using {last.path.name}, the last of {len(candidates)} checkpoints. To use another, give its path.",
    )


def _are_epochs(candidates: list[Identified]) -> bool:
    if len({series_key(found.path) for found in candidates}) > 1:
        return False
    # Files with separate graphs, such as `det1` and `det2`, are different models unless named like epochs.
    several_graphs = len({_own_graph(found) for found in candidates}) > 1
    if several_graphs and not is_named_like_an_epoch(candidates[0].path):
        return False
    try:
        # Compare shapes, because different models such as `resnet18` and `resnet50` also differ by a number.
        return _shapes(candidates[0]) == _shapes(candidates[-1])
    except LayerlagError:
        return True  # the error is raised again if the damaged file is chosen


def _shapes(found: Identified) -> list[tuple[int, ...]]:
    tensors = found.format.weights.read(found.path).tensors.values()
    return sorted(tensor.shape for tensor in tensors if tensor.role != "optimiser")


def _own_graph(found: Identified) -> Path | None:
    if found.format.holds_graph:
        return found.path
    beside = found.format.graph_beside(found.path)
    return beside if beside and beside.exists() else None


def _require_one(path: Path, candidates: list[Identified]) -> Identified:
    if len(candidates) > 1:
        names = listed(found.path.name for found in candidates)
        raise LayerlagError(f"{path} could mean several models: {names}. Give the path of one of them.")
    return candidates[0]
