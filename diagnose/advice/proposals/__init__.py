"""Changes to the graph that may be faster. Each module has `propose(model)`, and times nothing."""

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.proposals import (
    batchnorm,
    grouped,
    listed_weights,
    reorders,
    transposes,
    widths,
)
from layerlag.diagnose.rewrites.editor import Proposal

_PROPOSERS = (widths, batchnorm, listed_weights, grouped, transposes, reorders)


def propose(model: Profiled) -> list[Proposal]:
    return [proposal for proposer in _PROPOSERS for proposal in proposer.propose(model)]
