"""Finds the graph that belongs to some weights, and the weights that belong to a graph."""

import re
from collections.abc import Collection, Mapping

from layerlag.diagnose.checkpoint import Role
from layerlag.diagnose.formats.folder import Folder, files_in
from layerlag.diagnose.formats.identify import Identified, identify
from layerlag.diagnose.formats.names import listed
from layerlag.kernels.errors import LayerlagError

# Files whose names differ are a pair if the weights hold at least this share of what the graph reads.
_PAIRED_SHARE = 0.5


def find_graph(weights: Identified, folder: Folder | None = None) -> Identified | None:
    """The graph of the usual name, or else the one beside the weights that reads their tensors."""
    if not (usual := weights.format.graph_beside(weights.path)):
        return None
    if usual.exists() and (found := identify(usual)).is_graph:
        return found
    folder = folder or Folder(files_in(weights.path.parent))
    graphs = [graph for graph in folder.graphs if graph.format.name == weights.format.graph_format]
    if named := [graph for graph in graphs if _are_named_alike(weights, graph)]:
        return named[0]
    stored = weights.format.weights.read(weights.path).tensors if graphs else {}
    shares = {graph: _share(graph, stored) for graph in graphs}
    ranks = {
        graph: (share, *_merit(weights, graph)) for graph, share in shares.items() if share >= _PAIRED_SHARE
    }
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
    shares = {found: _share(graph, found.format.weights.read(found.path).tensors) for found in candidates}
    least = max([_PAIRED_SHARE, *shares.values()])
    fitting = [found for found, share in shares.items() if share >= least]
    # Falling back to seeded weights would hide that the real ones are damaged.
    for path, error in folder.errors.items() if not fitting else ():
        if path.name.lower().endswith(graph.format.suffixes):
            raise error
    return fitting


def graph_roles(graph: Identified) -> Mapping[str, Role]:
    return graph.format.graphs.graph_tensors(graph.path)


def _are_named_alike(weights: Identified, graph: Identified) -> bool:
    usual = weights.format.graph_beside(weights.path)
    return usual is not None and usual.name.casefold() == graph.path.name.casefold()


def _share(graph: Identified, stored: Collection[str]) -> float:
    wanted = graph_roles(graph)
    return sum(name in stored for name in wanted) / max(len(wanted), 1)


def _merit(weights: Identified, graph: Identified) -> tuple[bool, bool, int]:
    """Among graphs that fit equally well: one for deployment, and one that shares the weights' name."""
    words = _words(graph)
    return "deploy" in words, not {"train", "trainval", "val"} & words, len(words & _words(weights))


def _words(found: Identified) -> set[str]:
    return set(re.split(r"[\W_]+", found.path.stem.casefold()))
