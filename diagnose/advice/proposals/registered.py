"""A proposal for any registered pass that has sites. One that has no words here gets general ones."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from layerlag.diagnose.advice.outcome import Proposal
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named
from layerlag.diagnose.rewrites.registry import REWRITES


class _Words(NamedTuple):
    code: str = "slow-operator"
    headline: str = "{op} runs in a slow form"
    told_from: float | None = None


_UNFUSED, _LAYOUT = "unfused-operators", "layout-conversion"
# A narrow type is there for speed, so it is news even where float32 merely keeps up.
_WORDS = {
    "dequantize": _Words("slow-dtype", "Dynamic int8 gains little or nothing over float32 here", 0.8),
    "widen-half": _Words("slow-dtype", "float16 gains nothing over float32 here", 0.9),
    "fold-shapes": _Words(_UNFUSED, "Shapes are computed anew in every run"),
    "share-duplicates": _Words(_UNFUSED, "The same layers are computed more than once"),
    "fuse-activations": _Words(_UNFUSED, "Activations are spelled out in parts"),
    "fuse-norms": _Words(_UNFUSED, "LayerNorm is spelled out in parts"),
    "merge-branches": _Words(_UNFUSED, "Parallel branches could be one convolution"),
    "merge-series": _Words(_UNFUSED, "Consecutive linear layers could be one"),
    "merge-siblings": _Words(_UNFUSED, "Narrow convolutions of one input could be one"),
    "split-filters": _Words(_LAYOUT, "Splitting channels takes the engine out of its blocked layout"),
    "keep-blocked": _Words(_LAYOUT, "Shifts and means take the engine out of its blocked layout"),
    "turn-short-axes": _Words(_LAYOUT, "Slices and joins run along a short axis"),
}


def propose(model: Profiled, without: Container[str]) -> Iterator[Proposal]:
    for name, rewrite in REWRITES.items():
        if name in without or not (sites := rewrite(model)):
            continue
        steps = [step for site in sites for step in site.focus or site.steps]
        words, layers = _WORDS.get(name, _Words()), model.costliest_first(steps)
        seconds = model.seconds_in(steps)
        headline = words.headline.format(
            op=max(steps, key=lambda step: model.seconds_in([step])).node.op[:40]
        )
        yield Proposal(
            words.code,
            headline,
            f"{headline}: {named(layers)} ({model.cost(seconds)}).",
            layers,
            fix=f"Change the model by {rewrite.phrase}.",
            hope=seconds if words.told_from else 0.0,
            quiet=True,
            rewrite=name,
            sites=sites,
            told_from=words.told_from,
        )
