"""Every rewrite, by the name that reports show. To add one, write its file in passes/ and list it here."""

from collections.abc import Callable
from dataclasses import dataclass

from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.passes import (
    chain_pools,
    compute_in_float32,
    conv1d_to_conv2d,
    einsum_to_matmul,
    eliminate_transposes,
    expand_pow_and_softmax,
    expand_resize,
    fold_scales,
    fuse_activations,
    fuse_and_split_filters,
    fuse_layer_norm,
    fuse_linear_layers,
    keep_blocked_layout,
    prune_and_pad_channels,
    reshape_convolutions,
    simplify_graph,
    transpose_short_axis,
    unsigned_activations,
)
from layerlag.diagnose.rewrites.structure import Structure, structure_of


@dataclass(frozen=True)
class Rewrite:
    """Calling a rewrite returns its sites, the places where it applies, whether or not it gains there."""

    sites: Callable[[Structure], list[Site]]
    phrase: str  # for a report, as in "1.3× faster by ..."
    changes_precision: bool = False  # the outputs change, so the user must allow it
    only_removes_work: bool = False  # keep the rewrite without a measured gain, unless it is slower
    changes_nan: bool = False  # outputs may differ from the original's if the input holds a NaN
    caution: str = ""  # a note for the report of a model that has this rewrite

    def __call__(self, model: Structure) -> list[Site]:
        return self.sites(model)


# Rewrites are tried in this order, because each may create sites for the later ones.
REWRITES: dict[str, Rewrite] = {
    "unlist-weights": Rewrite(
        simplify_graph.initializer_sites,
        "taking the weights out of the graph's inputs",
        only_removes_work=True,
    ),
    "dequantize": Rewrite(
        compute_in_float32.dequantize_sites, "running dynamic int8 in float32", changes_precision=True
    ),
    "widen-half": Rewrite(
        compute_in_float32.float16_sites, "running float16 in float32", changes_precision=True
    ),
    "unsigned-activations": Rewrite(
        unsigned_activations.sites,
        "quantising the activations as uint8",
        changes_precision=True,
        caution="On a CPU without VNNI, sums of uint8 products can saturate. Check the outputs there.",
    ),
    "fold-shapes": Rewrite(
        simplify_graph.shape_sites, "replacing arithmetic on shapes by constants", only_removes_work=True
    ),
    "share-duplicates": Rewrite(
        simplify_graph.duplicate_sites, "computing repeated layers once", only_removes_work=True
    ),
    "fuse-activations": Rewrite(
        fuse_activations.sites, "fusing the parts of each activation function", only_removes_work=True
    ),
    "fuse-norms": Rewrite(fuse_layer_norm.sites, "fusing the parts of each LayerNorm"),
    "expand-powers": Rewrite(
        expand_pow_and_softmax.power_sites, "writing Pow and LRN with products and square roots"
    ),
    "einsum-as-matmul": Rewrite(einsum_to_matmul.sites, "writing Einsum as MatMul"),
    "chain-pools": Rewrite(
        chain_pools.sites, "computing each max pool from the next smaller one", changes_nan=True
    ),
    "point-as-matmul": Rewrite(
        reshape_convolutions.point_sites, "writing a ConvTranspose of one point as MatMul and Reshape"
    ),
    "expand-resize": Rewrite(expand_resize.sites, "writing Resize with vectorised operators"),
    "shuffle-as-gather": Rewrite(
        eliminate_transposes.shuffle_sites, "writing each channel shuffle as one Gather"
    ),
    "cancel-transposes": Rewrite(
        eliminate_transposes.sites, "removing transposes that undo each other", only_removes_work=True
    ),
    "fold-scales": Rewrite(
        fold_scales.sites, "folding scales and shifts into the neighbouring weights", only_removes_work=True
    ),
    "merge-branches": Rewrite(
        fuse_linear_layers.branch_sites,
        "adding parallel branches into one convolution",
        only_removes_work=True,
    ),
    "merge-series": Rewrite(fuse_linear_layers.series_sites, "merging consecutive linear layers into one"),
    "prune-channels": Rewrite(prune_and_pad_channels.channel_sites, "removing the dead channels"),
    "prune-filters": Rewrite(prune_and_pad_channels.filter_sites, "computing only the nonzero filters"),
    "merge-siblings": Rewrite(
        fuse_and_split_filters.sibling_sites, "running narrow convolutions of one input as one"
    ),
    "split-filters": Rewrite(
        fuse_and_split_filters.split_sites,
        "replacing a convolution and a Split with one convolution per part",
    ),
    "pad-channels": Rewrite(prune_and_pad_channels.padding_sites, "padding channel counts to whole vectors"),
    "regroup-filters": Rewrite(
        reshape_convolutions.regroup_sites, "regrouping the filters of grouped convolutions"
    ),
    "lift-convolutions": Rewrite(
        conv1d_to_conv2d.sites, "writing one-dimensional convolutions in two dimensions"
    ),
    "expand-prelu": Rewrite(
        keep_blocked_layout.prelu_sites, "writing PReLU with operators that need no layout conversion"
    ),
    "keep-blocked": Rewrite(
        keep_blocked_layout.sites,
        "writing bias additions and means with operators that need no layout conversion",
    ),
    "spread-gates": Rewrite(
        keep_blocked_layout.gate_sites,
        "resizing squeeze-and-excite gates to their feature maps to avoid layout conversions",
    ),
    "turn-short-axes": Rewrite(
        transpose_short_axis.sites, "transposing around Slice and Concat to copy whole rows"
    ),
    "expand-softmax": Rewrite(
        expand_pow_and_softmax.softmax_sites, "writing a two-class Softmax elementwise"
    ),
}


def rewrite(name: str, graph: Graph, feeds: Feeds, lanes: int) -> Graph:
    """Applies the rewrite at all its sites. The result is valid for inputs other than `feeds` too."""
    model = structure_of(graph, feeds, lanes)
    return rewritten(model, REWRITES[name](model))
