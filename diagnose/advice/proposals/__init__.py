"""What a profile says of each rewrite, and the words for it. Nothing here is timed."""

from dataclasses import replace

from layerlag.diagnose.advice.outcome import Proposal
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.proposals import batchnorm, conversions, grouped, registered, widths

_OBSERVERS = [widths.propose, batchnorm.unfused, batchnorm.listed_weights, grouped.propose]
_OBSERVERS += [conversions.transposes, conversions.reorders]
# The passes that those speak for. Any other in the registry is proposed wherever it has sites.
_OBSERVED = {"cancel-transposes", "expand-prelu", "fold-scales", "pad-channels", "prune-channels"}
_OBSERVED |= {"prune-filters", "regroup-filters", "unlist-weights"}


def propose(model: Profiled) -> list[Proposal]:
    proposals = [each for observe in _OBSERVERS for each in observe(model)]
    proposals += registered.propose(model, _OBSERVED)
    return [replace(each, hope=each.hope or model.hope_in(each.sites, each.rewrite)) for each in proposals]
