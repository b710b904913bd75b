"""Changes to the graph that may be faster. Each module has `propose(model)`, and times nothing."""

from layerlag.diagnose.explain.draft import Proposal
from layerlag.diagnose.explain.profiled import Profiled
from layerlag.diagnose.explain.proposals import (
    batchnorm,
    grouped,
    listed_weights,
    reorders,
    transposes,
    widths,
)

_PROPOSERS = (widths, batchnorm, listed_weights, grouped, transposes, reorders)


def propose(model: Profiled) -> list[Proposal]:
    return [proposal for proposer in _PROPOSERS for proposal in proposer.propose(model)]
