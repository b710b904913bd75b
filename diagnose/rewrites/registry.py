"""Every rewrite by name. Each finds its sites in a structure, and each site knows its edit."""

from collections.abc import Callable
from dataclasses import dataclass

from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.rewrites import (
    blocking,
    dequantizing,
    einsum,
    folding,
    gates,
    interpolation,
    lifting,
    padding,
    powers,
    prelu,
    pruning,
    regrouping,
    shapes,
    shuffling,
    softmax,
    splitting,
    transposes,
    turning,
    unlisting,
    widening,
)
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.formulas import activations, normalization
from layerlag.diagnose.rewrites.merging import branches, duplicates, series, siblings
from layerlag.diagnose.rewrites.structure import Structure, structure_of


@dataclass(frozen=True)
class Rewrite:
    """Calling it gives its sites. Whether it gains is for the caller to time."""

    sites: Callable[[Structure], list[Site]]
    phrase: str  # for a report, as in "1.3× faster by ..."
    changes_precision: bool = False  # so the outputs move, and it is made only when asked for
    only_removes_work: bool = False  # so it may be timed together with others of its kind

    def __call__(self, model: Structure) -> list[Site]:
        return self.sites(model)


# In the order in which they best apply: each may open sites for those after it.
REWRITES: dict[str, Rewrite] = {
    "unlist-weights": Rewrite(
        unlisting.sites, "taking the weights out of the graph's inputs", only_removes_work=True
    ),
    "dequantize": Rewrite(dequantizing.sites, "running dynamic int8 in float32", changes_precision=True),
    "widen-half": Rewrite(widening.sites, "running float16 in float32", changes_precision=True),
    "fold-shapes": Rewrite(
        shapes.sites, "replacing arithmetic on shapes by constants", only_removes_work=True
    ),
    "share-duplicates": Rewrite(duplicates.sites, "computing repeated layers once", only_removes_work=True),
    "fuse-activations": Rewrite(
        activations.sites, "fusing activations that are spelled out in parts", only_removes_work=True
    ),
    "fuse-norms": Rewrite(normalization.sites, "fusing LayerNorm that is spelled out in parts"),
    "expand-powers": Rewrite(powers.sites, "writing Pow and LRN with products and square roots"),
    "einsum-as-matmul": Rewrite(einsum.sites, "writing Einsum as MatMul"),
    "expand-resize": Rewrite(interpolation.sites, "writing Resize as products"),
    "shuffle-as-gather": Rewrite(shuffling.sites, "writing each channel shuffle as one Gather"),
    "cancel-transposes": Rewrite(
        transposes.sites, "removing transposes that undo each other", only_removes_work=True
    ),
    "fold-scales": Rewrite(
        folding.sites, "folding scales and shifts into the neighbouring weights", only_removes_work=True
    ),
    "merge-branches": Rewrite(
        branches.sites, "adding parallel branches into one convolution", only_removes_work=True
    ),
    "merge-series": Rewrite(series.sites, "multiplying out consecutive linear layers"),
    "prune-channels": Rewrite(pruning.channel_sites, "removing the dead channels"),
    "prune-filters": Rewrite(pruning.filter_sites, "computing only the live filters"),
    "merge-siblings": Rewrite(siblings.sites, "running narrow convolutions of one input as one"),
    "split-filters": Rewrite(splitting.sites, "splitting convolutions instead of their outputs"),
    "pad-channels": Rewrite(padding.sites, "padding channel counts to whole vectors"),
    "regroup-filters": Rewrite(regrouping.sites, "regrouping the filters of grouped convolutions"),
    "lift-convolutions": Rewrite(lifting.sites, "writing one-dimensional convolutions in two dimensions"),
    "expand-prelu": Rewrite(prelu.sites, "writing PReLU with operators that have blocked kernels"),
    "keep-blocked": Rewrite(
        blocking.sites, "writing shifts and means with operators that have blocked kernels"
    ),
    "spread-gates": Rewrite(gates.sites, "enlarging squeeze-and-excite gates to keep the blocked layout"),
    "turn-short-axes": Rewrite(turning.sites, "slicing and joining along a long axis"),
    "expand-softmax": Rewrite(softmax.sites, "writing a two-class Softmax elementwise"),
}


def rewrite(name: str, graph: Graph, feeds: Feeds, lanes: int) -> Graph:
    """The pass at all of its sites. The result holds for every input, and not only for `feeds`."""
    model = structure_of(graph, feeds, lanes)
    return rewritten(model, REWRITES[name](model))
