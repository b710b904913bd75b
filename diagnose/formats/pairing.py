"""Finds the graph that belongs to some weights, and the weights that belong to a graph."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from layerlag.diagnose.checkpoint import Role
from layerlag.diagnose.formats.folder import Folder, files_in
from layerlag.diagnose.formats.identify import Identified, identify
from layerlag.diagnose.formats.names import listed
from layerlag.kernels.errors import LayerlagError

# Files whose names differ are a pair if the weights hold at least this share of what the graph reads.
_PAIRED_SHARE = 0.5


def find_graph(weights: Identified, folder: Folder | None = None) -> Identified | None:
    """The graph of the usual name, or else the one beside the weights that reads their tensors."""
    if not weights.format.graph_naming:
        return None
    return _usual_graph(weights) or graph_among(
        weights, (folder or Folder(files_in(weights.path.parent))).graphs
    )


def graph_among(weights: Identified, candidates: Iterable[Identified]) -> Identified | None:
    graphs = [graph for graph in candidates if graph.format.name == weights.format.graph_format]
    if named := [graph for graph in graphs if _are_named_alike(weights, graph)]:
        return named[0]
    stored = weights.format.weights.read(weights.path).tensors if graphs else {}
    shares = _fitting(graphs, lambda graph: _share(graph, stored))
    ranks = {graph: (share, *_merit(weights, graph)) for graph, share in shares.items()}
    best = [graph for graph, rank in ranks.items() if rank == max(ranks.values())]
    if len({graph.path.read_bytes() for graph in best}) > 1:
        raise LayerlagError(
            f"Several graphs fit {weights.path}: {listed(graph.path.name for graph in best)}. "
            "Name one with --graph FILE."
        )
    return best[0] if best else None


def find_weights(graph: Identified, folder: Folder | None = None) -> list[Identified]:
    """The weights beside the graph that are named after it, or else those that fit it best."""
    folder = folder or Folder(files_in(graph.path.parent))
    candidates = [found for found in folder.weights if found.format.graph_format == graph.format.name]
    if named := [found for found in candidates if _are_named_alike(found, graph)]:
        return named
    shares = _fitting(candidates, lambda found: _share(graph, found.format.weights.read(found.path).tensors))
    fitting = [found for found, share in shares.items() if share == max(shares.values())]
    # Falling back to seeded weights would hide that the real ones are damaged.
    for path, error in folder.errors.items() if not fitting else ():
        if path.name.lower().endswith(graph.format.suffixes):
            raise error
    return fitting


def graph_roles(graph: Identified) -> Mapping[str, Role]:
    return graph.format.graphs.graph_tensors(graph.path)


def _usual_graph(weights: Identified) -> Identified | None:
    """Raises where the file of that name is damaged, since the weights would then pass for graphless."""
    usual = weights.format.graph_beside(weights.path)
    found = identify(usual) if usual and usual != weights.path and os.path.lexists(usual) else None
    return found if found and found.is_graph else None


def _are_named_alike(weights: Identified, graph: Identified) -> bool:
    usual = weights.format.graph_beside(weights.path)
    return usual is not None and usual.name.casefold() == graph.path.name.casefold()


def _fitting(
    candidates: Iterable[Identified], share: Callable[[Identified], float]
) -> dict[Identified, float]:
    """The candidates that fit, with their shares. A damaged one is an error only where no other fits."""
    shares, errors = {}, []
    for candidate in candidates:
        try:
            shares[candidate] = share(candidate)
        except LayerlagError as error:
            errors.append(error)
    fitting = {candidate: value for candidate, value in shares.items() if value >= _PAIRED_SHARE}
    if errors and not fitting:
        raise errors[0]
    return fitting


def _share(graph: Identified, stored: Collection[str]) -> float:
    wanted = graph_roles(graph)
    return sum(name in stored for name in wanted) / max(len(wanted), 1)


def _merit(weights: Identified, graph: Identified) -> tuple[bool, bool, int]:
    """Among graphs that fit equally well: one for deployment, and one that shares the weights' name."""
    words = _words(graph)
    return "deploy" in words, not {"train", "trainval", "val"} & words, len(words & _words(weights))


def _words(found: Identified) -> set[str]:
    return set(re.split(r"[\W_]+", found.path.stem.casefold()))
