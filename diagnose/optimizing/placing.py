"""Tells the sites where a rewrite helps from those where it hurts, by one profile before and one after.

That is a guess, which a timing of the whole model must bear out.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from layerlag.diagnose.engines.protocol import Job
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.trials import Setting
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.fpmode import Flush, flush_mode

_RUNS = 6
# An engine fuses a layer with its neighbours, and converts layouts around it.
_REACH = 2
# Of the whole model's time. Leaving out sites that lose less than this together can't be timed.
_LEAST_LOSS = 0.015


def helpful_sites(setting: Setting, model: Structure, sites: Sequence[Site], changed: Graph) -> list[Site]:
    """`changed` has the rewrite at all of `sites`."""
    before, after = _layer_seconds(setting, [model.plan.graph, changed])
    saved = [0.0] * len(sites)
    for layer, nearest in _nearest_sites(model, sites).items():
        for index in nearest:
            saved[index] += (before.get(layer, 0.0) - after.get(layer, 0.0)) / len(nearest)
    if -sum(min(seconds, 0.0) for seconds in saved) <= _LEAST_LOSS * sum(before.values()):
        return list(sites)
    return [site for site, seconds in zip(sites, saved, strict=True) if seconds > 0]


def _layer_seconds(setting: Setting, graphs: Sequence[Graph]) -> list[Mapping[str, float]]:
    engine = load_engine(setting.engine)
    jobs = [Job(FileSource(Path()), setting.feeds, timed=True, lowered=graph) for graph in graphs]
    with ExitStack() as stack, flush_mode(Flush.ON):
        instances = [stack.enter_context(engine.load(job)) for job in jobs]
        for instance in instances * _RUNS:
            instance.observe(setting.feeds)
        return [profile.seconds if (profile := each.profile()) else Counter() for each in instances]


def _nearest_sites(model: Structure, sites: Sequence[Site]) -> dict[str, set[int]]:
    """For each layer in or near a site, the places in `sites` of the nearest."""
    edge = defaultdict[Step, set[int]](set)
    for index, site in enumerate(sites):
        for step in site.steps:
            edge[step].add(index)
    nearest = dict(edge)
    for _ in range(_REACH):
        inner, edge = edge, defaultdict(set)
        for step, indices in inner.items():
            for neighbour in _neighbours(model, step) - nearest.keys():
                edge[neighbour] |= indices
        nearest |= edge
    layers = defaultdict[str, set[int]](set)
    for step, indices in nearest.items():
        layers[step.layer] |= indices
    return layers


def _neighbours(model: Structure, step: Step) -> set[Step]:
    makers = {model.plan.producers[name] for name in step.activations if name in model.plan.producers}
    return makers.union(*map(model.readers, step.writes))
