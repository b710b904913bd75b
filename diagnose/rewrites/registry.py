"""Every rewrite by name. Each finds its sites in a structure, and each site knows its edit."""

from collections.abc import Callable

from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.rewrites import folding, padding, prelu, pruning, regrouping, transposes, unlisting
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.structure import Structure, structure_of

REWRITES: dict[str, Callable[[Structure], list[Site]]] = {
    "unlist-weights": unlisting.sites,
    "fold-scales": folding.sites,
    "cancel-transposes": transposes.sites,
    "prune-channels": pruning.channel_sites,
    "prune-filters": pruning.filter_sites,
    "pad-channels": padding.sites,
    "regroup-filters": regrouping.sites,
    "expand-prelu": prelu.sites,
}


def rewrite(name: str, graph: Graph, feeds: Feeds, lanes: int) -> Graph:
    """The pass at all of its sites. Only the shapes that `feeds` lead to are used."""
    model = structure_of(graph, feeds, lanes)
    return rewritten(model, REWRITES[name](model))
