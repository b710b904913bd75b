"""Uses the engine's profile to estimate how much time is at stake at each site of a rewrite.

A rewrite is a change to the graph, and a site is one place where it applies. A step is one node of the graph.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from layerlag.diagnose.engines.protocol import CannotRun, Job, Profile
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.experiments.fixed_draws import with_fixed_draws
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.trials import Trials
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.fpmode import Flush, flush_mode

# A profile has as many runs as fit into this many seconds, within the two limits.
_PROFILED_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.25, 2, 6
# A site affects the time of layers up to this many nodes away, as an engine fuses and reorders around it.
_REACH = 2
# All sites are kept if those that got slower add at most this fraction to the model's time.
_LEAST_LOSS = 0.015


def profiles(trials: Trials, graphs: Sequence[Graph]) -> list[Profile]:
    """Each graph's profile on the first input. The profiles are empty if the engine can't make them."""
    engine = load_engine(trials.original.files.engine)
    jobs = [
        Job(FileSource(Path()), trials.feeds, timed=True, lowered=with_fixed_draws(graph)) for graph in graphs
    ]
    runs = min(max(int(_PROFILED_SECONDS / trials.seconds), _FEWEST_RUNS), _MOST_RUNS)
    with suppress(CannotRun), ExitStack() as stack, flush_mode(Flush.ON):
        instances = [stack.enter_context(engine.load(job)) for job in jobs]
        for instance in instances * runs:
            instance.observe(trials.feeds)
        return [each.profile() or Profile({}) for each in instances]
    return [Profile({})] * len(graphs)


def share_of_time(profile: Profile, model: Structure, sites: Sequence[Site]) -> float:
    """The fraction of the model's time that a rewrite at `sites` can save at most. 1 if `profile` is empty.

    That is the time of the sites' layers, and of the layout conversions that the engine put near them.
    """
    conversions = defaultdict[str | None, float](float)
    for node in profile.nodes:
        conversions[node.layer] += node.seconds * node.inserted
    own = sum(profile.seconds.get(layer, 0.0) for layer in frozenset().union(*map(layers_of, sites)))
    nearby = sum(conversions[layer] for layer in _nearest_sites(model, sites))
    total = sum(profile.seconds.values()) + sum(conversions.values())
    return (own + nearby) / total if total else 1.0


def helpful_sites(trials: Trials, model: Structure, sites: Sequence[Site], changed: Graph) -> list[Site]:
    """Guesses where a rewrite helps, by profiling `model` and `changed`, which has it at all of `sites`."""
    before, after = (profile.seconds for profile in profiles(trials, [model.plan.graph, changed]))
    saved = [0.0] * len(sites)
    for layer, nearest in _nearest_sites(model, sites).items():
        for index in nearest:
            saved[index] += (before.get(layer, 0.0) - after.get(layer, 0.0)) / len(nearest)
    if -sum(min(seconds, 0.0) for seconds in saved) <= _LEAST_LOSS * sum(before.values()):
        return list(sites)
    return [site for site, seconds in zip(sites, saved, strict=True) if seconds > 0]


def layers_of(site: Site) -> frozenset[str]:
    """The layers whose time the rewrite is meant to lower at this site."""
    return frozenset(step.layer for step in site.focus or site.steps)


def _nearest_sites(model: Structure, sites: Sequence[Site]) -> dict[str, set[int]]:
    """For each layer in or near a site, the indices of the sites that are nearest to it."""
    edge = defaultdict[Step, set[int]](set)
    for index, site in enumerate(sites):
        for step in site.steps:
            edge[step].add(index)
    nearest = dict(edge)
    for _ in range(_REACH):
        inner, edge = edge, defaultdict(set)
        for step, indices in inner.items():
            producers = {
                model.plan.producers[name] for name in step.activations if name in model.plan.producers
            }
            for neighbour in producers.union(*map(model.readers, step.writes)) - nearest.keys():
                edge[neighbour] |= indices
        nearest |= edge
    layers = defaultdict[str, set[int]](set)
    for step, indices in nearest.items():
        layers[step.layer] |= indices
    return layers
