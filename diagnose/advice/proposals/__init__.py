"""What a profile says of each rewrite, and the words for it. Nothing here is timed."""

from collections.abc import Sequence
from dataclasses import replace

from layerlag.diagnose.advice.outcome import Proposal
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.proposals import batchnorm, conversions, grouped, registered, widths
from layerlag.diagnose.rewrites.editor import Site

_OBSERVERS = [widths.propose, batchnorm.unfused, batchnorm.listed_weights, grouped.propose]
_OBSERVERS += [conversions.transposes, conversions.reorders]
# The passes that those speak for. Any other in the registry is proposed wherever it has sites.
_OBSERVED = {"cancel-transposes", "expand-prelu", "fold-scales", "pad-channels", "prune-channels"}
_OBSERVED |= {"prune-filters", "regroup-filters", "unlist-weights"}


def propose(model: Profiled) -> list[Proposal]:
    proposals = [each for observe in _OBSERVERS for each in observe(model)]
    proposals += registered.propose(model, _OBSERVED)
    proposals = [replace(each, sites=_clear_of_options(model, each)) for each in proposals]
    return [replace(each, hope=each.hope or model.hope_in(each.sites, each.rewrite)) for each in proposals]


def _clear_of_options(model: Profiled, proposal: Proposal) -> Sequence[Site]:
    """A profile takes an input with a default for a constant, which `optimize` won't."""
    if not (proposal.rewrite and model.plan.graph.options):
        return proposal.sites
    return [site for site in proposal.sites if not any(step.overridable for step in site.steps)]
